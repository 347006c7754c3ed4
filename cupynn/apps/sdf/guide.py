"""A rough signed distance on a lattice, which tells the field what to be away from the surface."""

from __future__ import annotations

import numpy as np

from cupynn.apps.sdf.shape import Shape
from cupynn.apps.sdf.winding import CELLS, interpolate

_COARSEST = 32
_BAND = 2.5  # Cells on each side of the surface that are worked out anew at each finer level.
_DISKS = 50_000  # A k-d tree is slow to search from afar when its points are dense.
_VOTERS = 8
_BLUR = 1.5 / CELLS  # Closer to the surface than this, the winding number cannot be trusted.


def rough_distance(shape: Shape, cells: int) -> np.ndarray:
    """On the (cells + 1)³ lattice of the unit cube, indexed [x, y, z]. `cells` is a power of two, 32 or more."""
    from scipy.spatial import KDTree

    disks = _disks(shape)
    disks = np.concatenate([disks, _lids(disks, shape.winding)])
    tree = KDTree(disks[:, :3], leafsize=64, balanced_tree=False)
    volume = np.zeros((_COARSEST + 1,) * 3, np.float32)
    while True:
        level = len(volume) - 1
        near = abs(volume) < _BAND / level
        queries = np.argwhere(near) / level
        volume[near] = _signed_distance(queries, disks[tree.query(queries, _VOTERS, workers=-1)[1]], shape.winding)
        if level >= cells:
            return volume
        volume = _doubled(volume)


def _disks(shape: Shape) -> np.ndarray:
    """Rows of centre, normal and radius, which together have the surface's area."""
    areas = shape.areas[:_DISKS] * max(1, len(shape.areas) / _DISKS)
    return np.column_stack([shape.points[:_DISKS], shape.normals[:_DISKS], np.sqrt(areas / np.pi)]).astype(np.float32)


def _lids(disks: np.ndarray, winding: np.ndarray) -> np.ndarray:
    """Disks that close the surface's holes, where the winding number is 1/2 far from any point."""
    from scipy.spatial import KDTree
    from skimage.measure import marching_cubes

    if winding.max() <= 0.5:
        return disks[:0]
    corners, _, normals, _ = marching_cubes(winding, 0.5)
    distance, nearest = KDTree(disks[:, :3], balanced_tree=False).query(corners / CELLS)
    far = distance > _BLUR + 2 * disks[nearest, 6]
    return np.column_stack([corners / CELLS, normals, np.full(len(corners), 0.6 / CELLS, np.float32)])[far]


def _signed_distance(queries: np.ndarray, nearest: np.ndarray, winding: np.ndarray) -> np.ndarray:
    """The distance to the first of each query's disks. All vote on the side; far away the winding number decides."""
    offsets = queries.astype(np.float32)[:, None] - nearest[..., :3]
    heights = np.einsum("nkd,nkd->nk", offsets, nearest[..., 3:6])
    height, radius = heights[:, 0], nearest[:, 0, 6]
    sideways = np.linalg.norm(offsets[:, 0] - height[:, None] * nearest[:, 0, 3:6], axis=1)
    distance = np.hypot(height, np.maximum(sideways - radius, 0))
    votes = heights / (np.einsum("nkd,nkd->nk", offsets, offsets) + nearest[..., 6] ** 2) ** 2
    turns, doubt = interpolate(winding, queries), np.maximum(_BLUR, radius)
    # Beside a sharp edge the vote can go to the wrong face. Behind a real one, the winding number is well above zero.
    behind, enclosed = (votes.sum(axis=1) < 0) & ((turns > 0.15) | (distance < _BLUR / 5)), turns > 0.5
    # A sheet encloses nothing. It gets a back, so that it becomes a thin closed slab.
    slab = np.maximum(-distance, distance - 1.5 * doubt)
    return np.select([enclosed & (behind | (distance > doubt)), behind], [-distance, slab], distance)


def _doubled(volume: np.ndarray) -> np.ndarray:
    """Twice the cells on each axis, by linear interpolation."""
    for _ in range(3):
        finer = np.empty((2 * len(volume) - 1, *volume.shape[1:]), volume.dtype)
        finer[::2], finer[1::2] = volume, (volume[:-1] + volume[1:]) / 2
        volume = finer.transpose(1, 2, 0)
    return np.ascontiguousarray(volume)
