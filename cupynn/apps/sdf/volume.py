"""Signed distances on lattices of the unit cube, indexed [x, y, z]."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

import cupynn as cn
from cupynn.apps.lattice import evaluate

_ROWS_AT_ONCE = 2**16


def sample(field: cn.Field, side: int) -> np.ndarray:
    """At all side³ points."""
    planes = np.linspace([0, 0, 0], [1, 0, 0], side)
    within = np.indices((1, side, side)).reshape(3, -1).T / (side - 1)
    volume = np.empty((side, side**2, 1), np.float32)
    for part, values in evaluate(field, planes, within):
        volume[part] = values
    return volume.reshape(side, side, side)


def refined(volume: np.ndarray, distance: Callable[[np.ndarray], np.ndarray], band: float) -> np.ndarray:
    """With twice the cells on each axis: from `distance` within `band` new cells of the surface, else interpolated."""
    cells = 2 * (len(volume) - 1)
    finer = np.empty((cells + 1,) * 3, volume.dtype)
    finer[::2, ::2, ::2] = volume
    for view in (finer[::2, ::2].T, finer[::2].swapaxes(0, 1), finer):
        np.add(view[:-1:2], view[2::2], out=view[1::2])
        view[1::2] /= 2
    flat = finer.reshape(-1)
    near = np.flatnonzero((flat < band / cells) & (flat > -band / cells))
    for first in range(0, len(near), _ROWS_AT_ONCE):
        rows = near[first : first + _ROWS_AT_ONCE]
        flat[rows] = distance(np.column_stack(np.unravel_index(rows, finer.shape)) / cells)
    return finer
