"""The part of an input that faces the air, with the solid behind it, the lids of its holes, and its sheets."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from cupynn.apps.sdf.geometry import dot
from cupynn.apps.sdf.sides.lines import TOUCHING
from cupynn.apps.sdf.winding import BLUR, CELLS, highest_near, winding_numbers

_THICK = 0.03  # Thicker walls are not measured.
_PROBES = 30_000


@dataclass(frozen=True)
class Skin:
    """Small patches of the surface in the unit cube, in random order."""

    points: np.ndarray
    normals: np.ndarray  # Unit length, toward the air.
    areas: np.ndarray
    thickness: np.ndarray  # Of the wall behind each: 0 for a sheet, and infinite if it is not thin.
    winding: np.ndarray
    lids: np.ndarray  # Rows of a point and its normal, on the surfaces that close the holes.
    buried: np.ndarray  # The input's points that lie inside the solid.
    turned: bool = False  # Whether the input faced inward, and no longer does.
    seen_only: bool = False  # Whether it is an open scan whose sides had to be guessed.

    @property
    def lid_share(self) -> float:
        """The area of the lids, over that of the rest. Marching cubes gives about 1.3 vertices to a cell's face."""
        return len(self.lids) / (1.3 * CELLS**2) / float(self.areas.sum())


def one_sidedness(normals: np.ndarray, areas: np.ndarray) -> float:
    """0 for a closed surface, 1/2 for half of a sphere, and 1 for a flat sheet."""
    return float(np.linalg.norm(areas @ normals) / max(areas.sum(), 1e-300))


def skin(
    points: np.ndarray,
    normals: np.ndarray,
    areas: np.ndarray,
    *,
    buried: np.ndarray,
    sheets: np.ndarray,
    doubtful: np.ndarray,
    beyond: int,
    winding: np.ndarray | None = None,
) -> Skin:
    """`sheets` marks the points known to enclose nothing, and `doubtful` those that may not.

    `beyond` is the winding number far away: 1 around a room, and else 0. `winding` is that of all the points.
    """

    def solid(chosen: np.ndarray) -> np.ndarray:
        return beyond + winding_numbers(points[chosen], areas[chosen, None] * normals[chosen])

    gaps = np.full(len(points), np.inf) if sheets.all() else wall_gaps(points, normals)
    thickness = np.where(gaps > TOUCHING, gaps, np.inf)
    winding = solid(~sheets) if winding is None or sheets.any() else winding
    if doubtful.any():
        # The number is near 0 in front of a solid and 1 behind it. Around a sheet it goes from -1/2 to 1/2.
        highest, lowest = highest_near(winding, points), -highest_near(-winding, points)
        loose = doubtful & np.isinf(thickness) & (highest < 0.6) & ((lowest < -0.15) | (highest < 0.3))
        if areas[loose].sum() > 0.005 * areas.sum():  # Fewer are the tips of spikes.
            sheets = sheets | loose
            winding = solid(~sheets)
    lids = _lids(points, areas, winding) if doubtful.any() else np.empty((0, 6))
    return Skin(points, normals, areas, np.where(sheets, 0, thickness), winding, lids, buried)


def wall_gaps(points: np.ndarray, normals: np.ndarray) -> np.ndarray:
    """How far behind each point a surface lies that faces the other way: negative if it is in front, else infinite."""
    from scipy.ndimage import maximum_filter
    from scipy.spatial import KDTree

    # In six dimensions, the nearest point to one that is turned over is close to it and opposite to it.
    tree = KDTree(np.hstack([points[:_PROBES], _THICK * normals[:_PROBES]]), balanced_tree=False)
    gaps = np.full(len(points), np.inf)

    def measure(rows: np.ndarray) -> None:
        turned = np.hstack([points[rows], -_THICK * normals[rows]])
        distance, partner = tree.query(turned, distance_upper_bound=_THICK, workers=-1)
        rows, partner = rows[np.isfinite(distance)], partner[np.isfinite(distance)]
        facing = dot(normals[rows], normals[partner]) < -0.8
        rows, partner = rows[facing], partner[facing]
        gaps[rows] = dot(points[rows] - points[partner], normals[rows] - normals[partner]) / 2

    measure(np.arange(tree.n))
    cells, found = (points.T * CELLS).astype(np.intp), np.zeros((CELLS + 1,) * 3, bool)
    found[tuple(cells[:, np.isfinite(gaps)])] = True
    measure(tree.n + np.flatnonzero(maximum_filter(found, 3)[tuple(cells[:, tree.n :])]))
    return gaps


def _lids(points: np.ndarray, areas: np.ndarray, winding: np.ndarray) -> np.ndarray:
    """Where the winding number is 1/2, far from any point."""
    from scipy.spatial import KDTree
    from skimage.measure import marching_cubes

    if not winding.min() < 0.5 < winding.max():
        return np.empty((0, 6))
    corners, _, normals, _ = marching_cubes(winding, 0.5)
    distance, nearest = KDTree(points[: 2 * _PROBES], balanced_tree=False).query(corners / CELLS)
    radii = np.sqrt(areas[nearest] * max(1, len(points) / (2 * _PROBES)) / np.pi)
    return np.hstack([corners / CELLS, normals])[distance > BLUR + 2 * radii]
