"""The skin of a point cloud: of a solid if the points enclose one, and else of a scan, which is all sheets."""

from __future__ import annotations

import warnings
from dataclasses import replace

import numpy as np

from cupynn.apps.sdf.geometry import Cloud, dot
from cupynn.apps.sdf.sides.normals import agree, estimate, stand_on_surface, voxels
from cupynn.apps.sdf.sides.skin import Skin, one_sidedness, skin, wall_gaps
from cupynn.apps.sdf.winding import BLUR, highest_near, interpolate, winding_numbers

VOXELS = 512  # Along each axis: two to a cell of the finest grid.
FEWEST_POINTS = 32
_NEIGHBOURS = 8
_ONE_SIDED = 0.42
_BURIED = 1.3  # The winding number on a surface is 1/2, and 3/2 on one that is inside another part.


def cloud_skin(cloud: Cloud, rng: np.random.Generator, *, keep_sides: bool, keep_open: bool) -> Skin:
    """`cloud` lies in the unit cube."""
    points, normals, given = _thinned(cloud, rng)
    if keep_sides and not given:
        raise ValueError("the points have no normals, so they have no sides to keep")
    points, normals, areas, group = _measured(points, normals, given)
    if group is not None and not keep_sides:
        normals = _outward(points, normals, areas, group)
    inward = bool(areas @ dot(points - np.average(points, axis=0, weights=areas), normals) < 0)
    one_sided = one_sidedness(normals, areas) > _ONE_SIDED
    is_room = not one_sided and group is not None and not keep_sides
    if not one_sided and (is_room or not keep_open):
        facing = -normals if inward and not keep_sides else normals
        found = _solid(points, facing, areas, int(inward and keep_sides), may_turn=group is None and not keep_sides)
        # A scanner sees nothing inside a solid. Outward normals vouch for one, though, if it is not all gaps.
        is_backed = np.count_nonzero(found.thickness) > 0.96 * len(points)
        is_solid = found.lid_share < 0.6 if group is None and not inward else is_backed and found.lid_share < 0.1
        if is_solid and not keep_open:
            return replace(found, turned=inward and not keep_sides)
        is_room &= not is_backed
    if is_room and group is not None:
        normals = _facing(points, normals, group, np.median(cloud.points[:: 1 + len(cloud.points) // 2**16], axis=0))
    everywhere = np.ones(len(points), bool)
    found = skin(points, normals, areas, buried=points[:0], sheets=everywhere, doubtful=~everywhere, beyond=0)
    return replace(found, seen_only=not given)


def _thinned(cloud: Cloud, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray, bool]:
    """Points in random order, their unit normals, and whether those are the file's own."""
    if cloud.normals is not None:
        with np.errstate(over="ignore", invalid="ignore"):
            lengths = np.sqrt(dot(cloud.normals, cloud.normals))
        usable = np.flatnonzero(np.isfinite(lengths) & (lengths > 0))  # Estimators mark their failures with 0 or NaN.
        if 2 * len(usable) >= len(lengths) and stand_on_surface(cloud.points, cloud.normals, usable):
            # One point to a voxel bounds the work, and evens out clumps, whose points would seem to stand for no area.
            chosen = rng.permutation(usable[np.unique(voxels(cloud.points, VOXELS)[usable], return_index=True)[1]])
            if len(chosen) < FEWEST_POINTS:
                raise ValueError(f"expected at least {FEWEST_POINTS} different points, got {len(chosen)}")
            return cloud.points[chosen], cloud.normals[chosen] / lengths[chosen, None], True
        if len(usable):
            warnings.warn(
                "most of the file's normals are missing or do not fit its points, so all were estimated", stacklevel=2
            )
    points, normals = estimate(cloud.points, FEWEST_POINTS)
    order = rng.permutation(len(points))
    return points[order], normals[order], False


def _measured(
    points: np.ndarray, normals: np.ndarray, given: bool
) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray | None]:
    """Drops the strays, gives each point the area that its neighbours leave it, and makes their normals agree.

    The last result is each point's connected group, or None if the given normals were left as they are.
    """
    from scipy.spatial import KDTree

    distance, neighbour = KDTree(points).query(points, range(2, _NEIGHBOURS + 2), workers=-1)
    # A stray is lonely, as are the points of a sparse region, but unlike them it is off its neighbours' planes.
    lonely = np.flatnonzero(distance[:, -1] > 3 * np.median(distance[:, -1]))
    heights = dot(points[lonely, None] - points[neighbour[lonely]], normals[neighbour[lonely]])
    keep = np.ones(len(points), bool)
    keep[lonely] = np.mean(abs(heights) / distance[lonely], axis=1) < 0.25
    for _ in range(3):  # By chance, one may seem to lie on the planes of other strays.
        keep[lonely] &= keep[neighbour[lonely]].mean(axis=1) > 0.6
    agreed = agree(points, normals * keep[:, None], neighbour, given=given)
    points, normals, areas = points[keep], normals[keep], np.pi * distance[keep, -1] ** 2 / _NEIGHBOURS
    if not agreed or (given and _enclose_solids(points, normals, areas)):
        return points, normals, areas, None
    return points, agreed[0][keep], areas, agreed[1][keep]


def _enclose_solids(points: np.ndarray, normals: np.ndarray, areas: np.ndarray) -> bool:
    """Neighbours also disagree where parts cross or touch. Then the winding number still has one sign."""
    winding = winding_numbers(points, areas[:, None] * normals)
    winding *= np.sign(winding.sum())
    return bool(winding.max() > 0.8 and np.sum(winding < -0.25) < 1e-3 * np.sum(winding > 0.5))


def _outward(points: np.ndarray, normals: np.ndarray, areas: np.ndarray, group: np.ndarray) -> np.ndarray:
    """Each group faces away from its own centre, except that the scraps of a one-sided scan face as its bulk does."""

    def sums(values: np.ndarray) -> np.ndarray:
        return np.column_stack([np.bincount(group, areas * column) for column in values.T])

    sizes = np.maximum(np.bincount(group, areas), 1e-300)
    centres, facing = sums(points) / sizes[:, None], sums(normals) / sizes[:, None]
    signs = np.where(np.bincount(group, areas * dot(points - centres[group], normals)) < 0, -1, 1)
    is_scrap, bulk = np.linalg.norm(facing, axis=1) > _ONE_SIDED, np.argmax(sizes)
    if is_scrap[bulk] and sizes[bulk] > sizes.sum() / 2:
        away = facing @ facing[bulk] * signs[bulk]
    else:
        away = dot(centres - np.average(points, axis=0, weights=areas), facing)
    return normals * np.where(is_scrap & (away != 0), np.sign(away), signs)[group, None]


def _facing(points: np.ndarray, normals: np.ndarray, group: np.ndarray, scanner: np.ndarray) -> np.ndarray:
    """Each group faces the scanner, which stood where the points are densest."""
    votes = np.bincount(group, np.sign(dot(scanner - points, normals)))
    return np.where(votes[group, None] < 0, -normals, normals)


def _solid(points: np.ndarray, normals: np.ndarray, areas: np.ndarray, beyond: int, *, may_turn: bool) -> Skin:
    winding = winding_numbers(points, areas[:, None] * normals)
    on_surface = interpolate(winding, points)
    if may_turn and winding.min() < -0.8 and winding.max() > 0.8:  # One body faces inward, as a mirrored copy does.
        inward = (on_surface < 0) & (highest_near(-winding, points, 4) > 0.6)
        if one_sidedness(normals[inward], areas[inward]) < 0.1:
            normals = np.where(inward[:, None], -normals, normals)
            winding = winding_numbers(points, areas[:, None] * normals)
            on_surface = interpolate(winding, points)
    # The lower quartile is at most 1/2, unless the surface is there several times over or noise has swollen the areas.
    excess = max(1.0, 2 * float(np.quantile(on_surface, 0.25)))
    on_surface = beyond + on_surface / excess
    in_front = beyond + interpolate(winding, points + BLUR * normals) / excess
    keep = (on_surface < _BURIED) & ((on_surface < 1.05) | (in_front < 0.8))
    if (between := np.flatnonzero(keep & (on_surface > 0.55))).size:  # Two parts that touch, or the sides of a slit.
        keep[between] = abs(wall_gaps(points[between], normals[between])) > 0.5 / VOXELS
    everywhere = np.ones(keep.sum(), bool)
    return skin(
        points[keep],
        normals[keep],
        areas[keep] / excess,
        buried=points[~keep],
        sheets=~everywhere,
        doubtful=everywhere,
        beyond=beyond,
        winding=beyond + winding / excess,
    )
