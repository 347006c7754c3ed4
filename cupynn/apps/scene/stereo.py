"""Asks the pictures how far away the scene is, where the cameras alone cannot tell.

Poses have no unit, so a row of parallel cameras could face a coin or a mountain. And a ring of cameras that look out
at a room has the same poses as a ring around an object, read in the wrong convention. So one small picture is laid
over a neighbour's as if the scene were a wall, at each of many depths, and their correlation is measured.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from cupynn.apps.scene.frames import Frame
from cupynn.apps.scene.geometry import distances, project, unlikeness, varied
from cupynn.apps.scene.pictures import thumbnails

_PAIRS = 10
_PIXELS = 48
_DEPTHS = 64
_PARALLAX = 0.15  # Radians between the views of a pair: enough to measure, and little enough to match.


class View(NamedTuple):
    frame: Frame
    detail: np.ndarray  # (height, width): grey, less its blur.

    def reversed(self) -> View:
        """As if the pose had OpenCV's axes."""
        return self._replace(frame=replace(self.frame, pose=self.frame.pose * [1, -1, -1, 1]))


class Match(NamedTuple):
    correlation: float
    depth: float


def neighbours(frames: Sequence[Frame]) -> list[tuple[View, View]]:
    """Pairs of views from different places. Blank pictures are left out."""
    places = np.array([frame.pose[:, 3] for frame in frames])
    chosen = []
    for index in varied(frames, _PAIRS):
        misfit = np.where(distances(places, places[index]) > 0, abs(unlikeness(frames, index) - _PARALLAX), np.inf)
        chosen += [frames[index], frames[int(np.argmax(misfit <= misfit.min() + 1e-6))]]
    views = [
        View(frame, _detail(pixels)) for frame, (pixels, _) in zip(chosen, thumbnails(chosen, _PIXELS), strict=True)
    ]
    pairs = zip(views[::2], views[1::2], strict=True)
    return [pair for pair in pairs if all(view.detail.std() > 1e-3 and min(view.detail.shape) > 2 for view in pair)]


def _detail(pixels: np.ndarray) -> np.ndarray:
    from scipy.ndimage import gaussian_filter

    grey = pixels[..., :3].mean(axis=-1) * pixels[..., 3] / 255**2
    return gaussian_filter(grey, 0.7) - gaussian_filter(grey, 4)


def match(first: View, second: View, depths: np.ndarray | None = None) -> Match:
    """The best of `depths`, which by default reach from as near as the views can overlap to as far as they can tell."""
    frame = first.frame
    if depths is None:
        baseline = distances(frame.pose[:, 3], second.frame.pose[:, 3])
        widest = 0.75 / min(frame.focal) + distances(frame.pose[:, 2], second.frame.pose[:, 2])
        depths = baseline / (widest * ((np.arange(_DEPTHS) + 2) / (_DEPTHS + 1)) ** 1.5)
    height, width = first.detail.shape
    down, across = (np.indices((height, width))[:, 1:-1, 1:-1].reshape(2, -1) + 0.5) / [[height], [width]]
    x, y = (across - frame.centre[0]) / frame.focal[0], (down - frame.centre[1]) / frame.focal[1]
    rays = np.column_stack([x, -y, -np.ones_like(x)]) @ frame.pose[:, :3].T
    walls = frame.pose[:, 3] + depths[:, None, None] * rays
    correlations = _correlations(_sampled(first, walls[0]), _sampled(second, walls))
    return Match(float(correlations.max()), float(depths[correlations.argmax()]))


def _sampled(view: View, points: np.ndarray) -> np.ndarray:
    """NaN outside the picture."""
    from scipy.ndimage import map_coordinates

    height, width = view.detail.shape
    across, down, _ = project(view.frame, points)
    places = np.nan_to_num([down * height - 0.5, across * width - 0.5], nan=-1).clip(-1, max(height, width))
    return map_coordinates(view.detail, places, order=1, cval=np.nan)


def _correlations(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Along the last axis. A small overlap can match by chance, so it scores less."""
    shared = np.isfinite(first + second)
    a, b = np.where(shared, first, 0), np.where(shared, second, 0)
    norms = np.sqrt((a * a).sum(axis=-1) * (b * b).sum(axis=-1))
    return (a * b).sum(axis=-1) / np.maximum(norms, 1e-9) * np.sqrt(np.minimum(1, 2 * shared.mean(axis=-1)))
