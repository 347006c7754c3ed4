"""Normals for a point cloud: estimating them, and making neighbours agree on which side is out."""

from __future__ import annotations

import numpy as np

from cupynn.apps.sdf.geometry import dot, unit
from cupynn.apps.sdf.sides.signs import by_majority

_NEIGHBOURS = 14
_LATTICES = 384, 192, 96, 48  # Cells along each axis.
_ROWS_AT_ONCE = 2**16


def voxels(points: np.ndarray, cells: int) -> np.ndarray:
    """The number of the cell that each point of the unit cube is in."""
    keys = np.zeros(len(points), np.int32)
    for column in points.T:
        keys = keys * cells + (column * cells).astype(np.int32)
    return keys


def estimate(points: np.ndarray, fewest: int) -> tuple[np.ndarray, np.ndarray]:
    """Points, and their normals up to sign: those of the planes through their neighbours.

    The points in each cell of a lattice are averaged. It is the finest lattice on which neighbourhoods are flat, rather
    than lumps of noise or pieces of one scan line.
    """
    for cells in _LATTICES:
        cell = np.unique(voxels(points, cells), return_inverse=True)[1]
        means = np.column_stack([np.bincount(cell, column) for column in points.T]) / np.bincount(cell)[:, None]
        if len(means) < fewest:
            if cells == _LATTICES[0]:
                raise ValueError(f"expected at least {fewest} different points, got {len(means)}")
            break
        points = means
        normals, is_flat = _planes(points)
        flat = is_flat.mean()
        if flat > 0.6:
            return points, normals
    if flat < 0.25:
        raise ValueError(
            f"the points have no normals, and only {flat:.0%} of them lie in a plane with their neighbours: they "
            "fill a volume, follow a line, or are too few for their shape"
        )
    return points, normals


def stand_on_surface(points: np.ndarray, normals: np.ndarray, rows: np.ndarray) -> bool:
    """False if the normals in `rows` clearly do not: they may be one vector for every point, or another quantity."""
    rows = rows[:: 1 + len(rows) // 2**13]
    rows = rows[np.unique(voxels(points[rows], 96), return_index=True)[1]]
    if len(rows) < 200:
        return True
    estimated, is_flat = _planes(points[rows])
    cosines, is_constant = abs(dot(estimated, unit(normals[rows]))), not np.ptp(normals[rows], axis=0).any()
    return bool(is_flat.mean() < 0.5 or np.mean(cosines[is_flat] > 0.8) > (0.95 if is_constant else 0.5))


def _planes(points: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Each neighbourhood's normal, and whether it is flat."""
    from scipy.spatial import KDTree

    tree, normals, spreads = KDTree(points, balanced_tree=False), np.empty_like(points), np.empty_like(points)
    for first in range(0, len(points), _ROWS_AT_ONCE):
        rows = slice(first, first + _ROWS_AT_ONCE)
        near = points[tree.query(points[rows], _NEIGHBOURS, workers=-1)[1]]
        near -= near.mean(axis=1, keepdims=True)
        spreads[rows], axes = np.linalg.eigh(near.transpose(0, 2, 1) @ near)
        normals[rows] = axes[..., 0]
    return normals, (spreads[:, 0] < 0.12 * spreads[:, 1]) & (spreads[:, 1] > 0.1 * spreads[:, 2])


def agree(points: np.ndarray, normals: np.ndarray, neighbours: np.ndarray, *, given: bool) -> tuple[np.ndarray, ...]:
    """Normals that agree with their neighbours, and the group of each point; or nothing, if `given` ones already do."""
    if given:
        votes = _votes(points, normals, neighbours[:_ROWS_AT_ONCE], given)  # The points are in random order.
        if -votes[votes < 0].sum() <= 1e-4 * abs(votes).sum():
            return ()
    votes = _votes(points, normals, neighbours, given)
    conflict = -votes[votes < 0].sum()
    rows = np.repeat(np.arange(len(points)), neighbours.shape[1])
    turn, group = by_majority(rows, neighbours.ravel(), votes.ravel(), len(points))
    votes[turn[:, None] != turn[neighbours]] *= -1
    if given and (-votes[votes < 0].sum() > 0.5 * conflict or turn.mean() < 0.002):
        return ()
    return np.where(turn[:, None], -normals, normals), group


def _votes(points: np.ndarray, normals: np.ndarray, neighbours: np.ndarray, given: bool) -> np.ndarray:
    """From -1 to 1 for each neighbour of the first points: how sure it is that the two normals agree."""
    places, mine = points[: len(neighbours)], normals[: len(neighbours)]
    votes, gaps = np.empty((2, *neighbours.shape), np.float32)
    for column, other in enumerate(neighbours.T):
        way, theirs = unit(points.take(other, axis=0) - places), normals.take(other, axis=0)
        cosine, here, there = dot(mine, theirs), dot(mine, way), dot(theirs, way)
        # On a smooth surface or across an edge, one normal is the other's mirror image in the plane between the two.
        # A neighbour straight above may be noise or the far side of a wall, so it has little say.
        mirrored = cosine - 2 * here * there
        votes[:, column] = mirrored * (mirrored * (1 - np.maximum(here**2, there**2))) ** 2
        gaps[:, column] = np.where(cosine < -0.7, there - here, np.nan)
    opposite = np.isfinite(gaps)
    if given and opposite.any() and abs(np.mean(np.sign(gaps[opposite]) * (abs(gaps[opposite]) > 0.01))) > 0.8:
        votes[opposite] = 0  # Each lies behind the other, so they are the two sides of a thin wall.
    return votes
