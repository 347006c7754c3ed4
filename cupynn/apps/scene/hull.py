"""The visual hull of an object on a transparent background: the space that its outlines leave for it."""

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
    clearance: np.ndarray  # (height, width): the distance in pixels to the object, or to a pixel that is masked out.


def outlines(frames: Sequence[Frame]) -> list[Outline]:
    """Those of some varied views, or none if the pictures are opaque. A few stray transparent pixels do not count."""
    from scipy.ndimage import distance_transform_edt

    views = [frames[index] for index in varied(frames, _VIEWS)]
    views = [frame for frame in views if may_be_transparent(frame)]
    empties = [
        (pixels[..., 3] <= _NOISE) & (True if mask is None else mask) for pixels, mask in thumbnails(views, _PIXELS)
    ]
    if 2 * sum(empty.mean() > 0.02 for empty in empties) < min(len(frames), _VIEWS):
        return []
    clearances = [np.full(empty.shape, np.inf) if empty.all() else distance_transform_edt(empty) for empty in empties]
    return list(map(Outline, views, clearances))


def carve(views: Sequence[Outline], centre: np.ndarray, half_side: float) -> np.ndarray | None:
    """The lowest and highest corner of a box around what the views leave of a cube, or None if they leave nothing."""
    box = centre + np.array([[-half_side], [half_side]])
    for _ in range(_PASSES):
        cell = (box[1] - box[0]) / _CELLS
        middles = box[0] + cell * (np.indices((_CELLS,) * 3).transpose(1, 2, 3, 0) + 0.5)
        solid = _solid(views, middles, float(np.linalg.norm(cell)) / 2)
        if not solid.any():
            return None
        box = np.array([middles[solid].min(axis=0) - cell / 2, middles[solid].max(axis=0) + cell / 2])
    return box


def _solid(views: Sequence[Outline], middles: np.ndarray, radius: float) -> np.ndarray:
    """A view says nothing of cells outside its picture, so a cropped object stays whole.

    Space that few views see is hardly carved, so it counts only where it joins what many see. Many views outvote one,
    since a matte may be wrong.
    """
    from scipy.ndimage import binary_propagation

    hits, misses = np.zeros((2, _CELLS**3), int)
    for view in views:
        left = np.flatnonzero(misses < 2)
        touches, clear = _verdict(view, middles.reshape(-1, 3)[left], radius)
        hits[left] += touches
        misses[left] += clear
    hits, misses = hits.reshape(middles.shape[:3]), misses.reshape(middles.shape[:3])
    possible = (hits >= 2) & (misses <= (hits >= _VIEWS // 2))
    core = possible & (2 * hits >= hits[possible].max(initial=0))
    return binary_propagation(core, np.ones((3, 3, 3), bool), possible)


def _verdict(view: Outline, middles: np.ndarray, radius: float) -> tuple[np.ndarray, np.ndarray]:
    """Which balls touch the outline, and which lie wholly in the picture's empty part."""
    height, width = view.clearance.shape
    across, down, depth = project(view.frame, middles)
    x, y = np.nan_to_num(across * width, nan=-1), np.nan_to_num(down * height, nan=-1)
    inset = np.minimum(np.minimum(x, width - x), np.minimum(y, height - y))
    focal = max(view.frame.focal[0] * width, view.frame.focal[1] * height)
    reach = radius * focal / np.maximum(depth, radius) + 1
    touches = view.clearance[y.clip(0, height - 1).astype(int), x.clip(0, width - 1).astype(int)] <= reach
    return touches & (inset > reach), ~touches & (inset > reach)
