"""A rough signed distance on a lattice, which tells the field what to be away from the surface."""

from __future__ import annotations

import numpy as np

from cupynn.apps.sdf.shape import Shape
from cupynn.apps.sdf.volume import refined
from cupynn.apps.sdf.winding import BLUR, CELLS, interpolate

_COARSEST = 32
_BAND = 2.5  # Cells on each side of the surface that are worked out anew at each finer level.
_DISKS = 50_000  # A k-d tree is slow to search from afar when its points are dense.
_VOTERS = 8


def rough_distance(shape: Shape, cells: int) -> np.ndarray:
    """On the (cells + 1)³ lattice of the unit cube, indexed [x, y, z]. `cells` is a power of two, 32 or more."""
    from scipy.spatial import KDTree

    disks = _disks(shape)
    tree = KDTree(disks[:, :3], leafsize=64, balanced_tree=False)

    def distance(queries: np.ndarray) -> np.ndarray:
        return _signed_distance(queries, disks[tree.query(queries, _VOTERS, workers=-1)[1]], shape.winding)

    lattice = np.indices((_COARSEST + 1,) * 3).reshape(3, -1).T / _COARSEST
    volume = distance(lattice).astype(np.float32).reshape((_COARSEST + 1,) * 3)
    while len(volume) <= cells:
        volume = refined(volume, distance, _BAND)
    return volume


def _disks(shape: Shape) -> np.ndarray:
    """Rows of centre, normal, radius and the thickness of a slender wall. They cover the surface and its lids."""
    areas, lids = shape.areas[:_DISKS] * max(1, len(shape.areas) / _DISKS), shape.skin.lids
    walls = np.where(shape.slender, shape.thickness, np.inf)[:_DISKS]
    surface = np.column_stack([shape.points[:_DISKS], shape.normals[:_DISKS], np.sqrt(areas / np.pi), walls])
    return np.vstack([surface, np.hstack([lids, np.tile([0.6 / CELLS, np.inf], (len(lids), 1))])]).astype(np.float32)


def _signed_distance(queries: np.ndarray, nearest: np.ndarray, winding: np.ndarray) -> np.ndarray:
    """The distance to the first of each query's disks. All vote on the side; far away the winding number decides."""
    offsets = queries.astype(np.float32)[:, None] - nearest[..., :3]
    heights = np.einsum("nkd,nkd->nk", offsets, nearest[..., 3:6])
    height, radius, wall = heights[:, 0], nearest[:, 0, 6], nearest[:, 0, 7]
    sideways = np.linalg.norm(offsets[:, 0] - height[:, None] * nearest[:, 0, 3:6], axis=1)
    distance = np.hypot(height, np.maximum(sideways - radius, 0))
    # Further behind a disk than its wall is thick, a point is outside again.
    votes = np.maximum(heights, -nearest[..., 7] - heights)
    votes /= (np.einsum("nkd,nkd->nk", offsets, offsets) + nearest[..., 6] ** 2) ** 2
    turns, doubt = interpolate(winding, queries), np.maximum(BLUR, radius)
    # Beside a sharp edge the vote can go to the wrong face. Behind a real one, the winding number is well above zero.
    behind = (votes.sum(axis=1) < 0) & ((turns > 0.15) | (distance < BLUR / 5))
    inside = np.where(turns > 0.5, behind | (distance > doubt), behind & (distance < 0.75 * doubt))
    solid = np.where(inside, -distance, distance)

    # The winding number does not see a slender wall. Its disks are the tops of short columns, which overlap.
    through = np.maximum(height, -wall - height)
    beside = sideways - 3 * radius - 0.3 * abs(height)
    column = np.where(beside > 0, np.hypot(np.maximum(through, 0), beside), through)
    column = np.where(height > 0, distance, np.maximum(column, distance - wall))
    column = np.where((turns > 0.5) & behind, np.minimum(column, solid), column)  # Its root is in the bulk.
    return np.where(np.isinf(wall) | ((turns > 0.5) & (distance > doubt)), solid, column)
