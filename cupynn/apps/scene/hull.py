"""The visual hull of an object on a transparent background: the space that its outlines leave for it.

A view says nothing of what lies outside its picture, so a cropped object stays whole. But then space that few views
see is hardly carved. Such space is kept only as far as the opaque pixels cannot be explained without it.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from cupynn.apps.scene.frames import Frame
from cupynn.apps.scene.geometry import project, varied
from cupynn.apps.scene.pictures import may_be_transparent, thumbnails

_VIEWS = 24
_PIXELS = 128
_CELLS = 32
_PASSES = 3
_NOISE = 2  # The largest alpha, of 255, that is still empty.


class Outline(NamedTuple):
    frame: Frame
    opaque: np.ndarray  # (height, width) bool.
    clearance: np.ndarray  # The distance in pixels to the nearest one that is not known to be empty.

    @property
    def emptiness(self) -> float:
        return float(np.mean(self.clearance > 0))

    @property
    def is_enclosed(self) -> bool:
        """Ground under a cut-out sky runs off the picture. A round picture leaves only its corners empty."""
        border = np.concatenate([self.opaque[[0, -1]], self.opaque[:, [0, -1]]], axis=None)
        return bool(border.mean() < 0.3 and self.emptiness > 0.25)


class _Discs(NamedTuple):
    """Balls as a view sees them, in pixels."""

    pixels: tuple[np.ndarray, np.ndarray]  # The rows and columns nearest to their middles.
    inset: np.ndarray  # From the middle to the picture's edge. It is negative outside.
    radius: np.ndarray


def outlines(frames: Sequence[Frame]) -> list[Outline]:
    """Those of some varied views, or none if the pictures are opaque. A few stray transparent pixels do not count."""
    views = [frames[index] for index in varied(frames, _VIEWS)]
    candidates = [frame for frame in views if may_be_transparent(frame)]
    found = [_outline(frame, *small) for frame, small in zip(candidates, thumbnails(candidates, _PIXELS), strict=True)]
    return found if 2 * sum(view.emptiness > 0.02 for view in found) >= len(views) else []


def _outline(frame: Frame, pixels: np.ndarray, mask: np.ndarray | None) -> Outline:
    from scipy.ndimage import distance_transform_edt

    used = True if mask is None else mask
    empty = (pixels[..., 3] <= _NOISE) & used
    clearance = np.full(empty.shape, np.inf) if empty.all() else distance_transform_edt(empty)
    return Outline(frame, ~empty & used, clearance)


def carve(views: Sequence[Outline], centre: np.ndarray, half_side: float) -> np.ndarray | None:
    """The lowest and highest corner of a box around what the views leave of a cube, or None if they leave nothing."""
    box = centre + np.array([[-half_side], [half_side]])
    for _ in range(_PASSES):
        cell = (box[1] - box[0]) / _CELLS
        middles = box[0] + cell * (np.indices((_CELLS,) * 3).reshape(3, -1).T + 0.5)
        solid = middles[_solid(views, middles, float(np.linalg.norm(cell)) / 2)]
        if not len(solid):
            return None
        box = np.array([solid.min(axis=0) - cell / 2, solid.max(axis=0) + cell / 2])
    return box


def _solid(views: Sequence[Outline], middles: np.ndarray, radius: float) -> np.ndarray:
    """The cells with the votes that the outlines need, and those that join them and have over half as many."""
    from scipy.ndimage import binary_propagation

    votes = _votes(views, middles, radius)
    needs = sorted(_votes_needed(view, middles[votes > 0], votes[votes > 0], radius) for view in views)
    needed = max(2, min(needs[len(views) > _VIEWS // 2], votes.max()))
    grid = votes.reshape((_CELLS,) * 3)
    return binary_propagation(grid >= needed, np.ones((3, 3, 3), bool), 2 * grid > needed).ravel()


def _votes(views: Sequence[Outline], middles: np.ndarray, radius: float) -> np.ndarray:
    """How many outlines each cell touches, or 0 if it is seen to be empty. Many views outvote one bad matte."""
    hits, misses = np.zeros((2, len(middles)), int)
    for view in views:
        left = np.flatnonzero(misses < 2)
        discs = _discs(view, middles[left], radius)
        touches = view.clearance[discs.pixels] <= discs.radius
        hits[left] += touches & (discs.inset > 0)
        misses[left] += ~touches & (discs.inset > discs.radius)
    return hits * ((hits >= 2) & (misses <= (hits > 0.8 * _VIEWS)))


def _votes_needed(view: Outline, middles: np.ndarray, votes: np.ndarray, radius: float) -> int:
    """The most that can be asked of cells, if they are still to cover the view's opaque pixels."""
    from scipy.ndimage import maximum_filter

    discs = _discs(view, middles, radius)
    inside = discs.inset > 0
    if not inside.any():
        return _VIEWS
    best = np.zeros(view.opaque.shape, int)
    np.maximum.at(best, discs.pixels, votes * inside)
    best = maximum_filter(best, 2 * int(np.median(discs.radius[inside])) + 1)
    return int(best[view.opaque & (best > 0)].min(initial=_VIEWS))


def _discs(view: Outline, middles: np.ndarray, radius: float) -> _Discs:
    height, width = view.opaque.shape
    across, down, depth = project(view.frame, middles)
    x, y = np.fmax(across * width, -1), np.fmax(down * height, -1)
    inset = np.minimum(np.minimum(x, width - x), np.minimum(y, height - y))
    focal = max(view.frame.focal[0] * width, view.frame.focal[1] * height)
    pixels = y.clip(0, height - 1).astype(int), x.clip(0, width - 1).astype(int)
    return _Discs(pixels, inset, radius * focal / np.maximum(depth, radius) + 1)
