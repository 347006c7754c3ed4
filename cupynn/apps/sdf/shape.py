"""Turns an input at any position and scale into outward-facing points in the unit cube."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from cupynn.apps.sdf.geometry import Cloud, Mesh, dot
from cupynn.apps.sdf.orient import consistent
from cupynn.apps.sdf.winding import interpolate, winding_numbers
from cupynn.apps.sdf.xyz import NO_NORMALS

SPAN = 0.8  # Of the unit cube, along the input's longest side.
MESH_SAMPLES = 200_000
VOXELS = 512  # Along each axis: two to a cell of the finest grid.
FEWEST_POINTS = 32
FLATNESS = 1e-3  # Thickness over length.
_NEIGHBOURS = 8
# The winding number on a surface is 1/2. It is -1/2 on one that is inside out, and 3/2 on one inside another part.
_INSIDE_OUT, _BURIED = -0.2, 1.3


@dataclass(frozen=True)
class Transform:
    """input = offset + scale * unit, where `unit` is what the field takes. A distance is `scale` times its value."""

    offset: tuple[float, ...]
    scale: float

    def to_unit(self, points: np.ndarray) -> np.ndarray:
        return (points - self.offset) / self.scale

    def to_input(self, points: np.ndarray) -> np.ndarray:
        return np.asarray(points, np.float64) * self.scale + self.offset


@dataclass(frozen=True)
class Shape:
    """Small patches of the surface, in random order."""

    points: np.ndarray
    normals: np.ndarray  # Unit length, outward.
    areas: np.ndarray
    winding: np.ndarray
    transform: Transform


def normalise(geometry: Mesh | Cloud) -> Shape:
    """The same geometry always gives the same points, so a fit can be resumed."""
    rng = np.random.default_rng(0)
    if isinstance(geometry, Mesh):
        used = np.bincount(geometry.faces.ravel(), minlength=len(geometry.vertices)) > 0
        vertices, faces = geometry.vertices[used], (np.cumsum(used) - 1)[geometry.faces]
        transform = enclose(vertices)
        return _outward(*_sample_mesh(Mesh(transform.to_unit(vertices), faces), rng), transform)
    transform = enclose(geometry.points)
    return _outward(*_sample_cloud(Cloud(transform.to_unit(geometry.points), geometry.normals), rng), transform)


def enclose(points: np.ndarray) -> Transform:
    """Centres the points in the unit cube."""
    if bad := np.count_nonzero(~np.isfinite(points).all(axis=1)):
        raise ValueError(f"{bad:,} of the {len(points):,} points have a NaN or infinite coordinate")
    low, high = points.min(axis=0), points.max(axis=0)
    if max(-low.min(), high.max()) > 1e300:
        raise ValueError("the coordinates are too large: they pass 1e300")
    scale = float((high - low).max()) / SPAN
    if not scale:
        raise ValueError("the input is flat: all its points are in one place")
    return Transform(tuple(((low + high - scale) / 2).tolist()), scale)


def _check_thickness(points: np.ndarray) -> None:
    centred = points - points.mean(axis=0)
    extents = np.ptp(centred @ np.linalg.eigh(centred.T @ centred)[1], axis=0)
    if extents.min() < FLATNESS * SPAN:
        raise ValueError(f"the input is flat: its thickness is under {FLATNESS:g} of its length, so it has no inside")


def sample_faces(mesh: Mesh, count: int, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Uniform points on the mesh, each with its normal and its face."""
    vectors = mesh.area_vectors()
    areas = np.linalg.norm(vectors, axis=1)
    if not areas.any():
        raise ValueError("the input is flat: none of its faces has any area")
    faces = rng.choice(len(areas), count, p=areas / areas.sum())
    points = np.einsum("nk,nkd->nd", rng.dirichlet(np.ones(3), count), mesh.vertices[mesh.faces[faces]])
    return points, vectors[faces] / areas[faces, None], faces


_Patches = tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]  # Points, normals, areas, and the part of each.


def _sample_mesh(mesh: Mesh, rng: np.random.Generator) -> _Patches:
    _check_thickness(mesh.vertices)
    mesh, parts = consistent(mesh)
    points, normals, faces = sample_faces(mesh, MESH_SAMPLES, rng)
    area = np.linalg.norm(mesh.area_vectors(), axis=1).sum()
    return points, normals, np.full(MESH_SAMPLES, area / MESH_SAMPLES), parts[faces]


def _sample_cloud(cloud: Cloud, rng: np.random.Generator) -> _Patches:
    with np.errstate(over="ignore"):
        lengths = np.linalg.norm(cloud.normals, axis=1)
    usable = np.flatnonzero(np.isfinite(lengths) & (lengths > 0))  # Estimators mark their failures with 0 or NaN.
    if 2 * len(usable) < len(lengths):
        raise ValueError(f"{NO_NORMALS}: {len(lengths) - len(usable):,} of {len(lengths):,} are zero or NaN")
    _check_thickness(cloud.points)
    # One point to a voxel bounds the work, and evens out clumps, whose points would seem to stand for no area.
    voxels = np.ravel_multi_index(tuple((cloud.points[usable].T * VOXELS).astype(np.intp)), (VOXELS,) * 3)
    chosen = rng.permutation(usable[np.unique(voxels, return_index=True)[1]])
    if len(chosen) < FEWEST_POINTS:
        raise ValueError(f"expected at least {FEWEST_POINTS} different points, got {len(chosen)}")
    return _measured(cloud.points[chosen], cloud.normals[chosen] / lengths[chosen, None])


def _measured(points: np.ndarray, normals: np.ndarray) -> _Patches:
    """Gives each point the area that its neighbours leave it, and drops the strays."""
    from scipy.spatial import KDTree

    distance, neighbour = KDTree(points).query(points, range(2, _NEIGHBOURS + 2), workers=-1)
    if np.mean(dot(normals, normals[neighbour[:, 0]]) < -0.7) > 0.35:
        raise ValueError("neighbouring normals point to opposite sides; orient them consistently, all out or all in")
    # A stray is lonely, as are the points of a sparse region, but unlike them it is off its neighbours' planes.
    lonely = np.flatnonzero(distance[:, -1] > 3 * np.median(distance[:, -1]))
    heights = dot(points[lonely, None] - points[neighbour[lonely]], normals[neighbour[lonely]])
    keep = np.ones(len(points), bool)
    keep[lonely] = np.mean(abs(heights) / distance[lonely], axis=1) < 0.25
    return points[keep], normals[keep], np.pi * distance[keep, -1] ** 2 / _NEIGHBOURS, np.zeros(keep.sum(), np.intp)


def _outward(
    points: np.ndarray, normals: np.ndarray, areas: np.ndarray, parts: np.ndarray, transform: Transform
) -> Shape:
    """Turns the whole, then any part that is still inside out (which a cavity is not), and drops buried points."""
    if areas @ dot(points - np.average(points, axis=0, weights=areas), normals) < 0:  # Three times the volume.
        normals = -normals
    winding = winding_numbers(points, areas[:, None] * normals)
    on_surface = interpolate(winding, points)
    inside_out = (np.bincount(parts, on_surface - _INSIDE_OUT) < 0)[parts]
    if inside_out.any():
        normals = np.where(inside_out[:, None], -normals, normals)
        winding = winding_numbers(points, areas[:, None] * normals)
        on_surface = interpolate(winding, points)
    # The lower quartile is at most 1/2, unless the surface is there several times over or noise has swollen the areas.
    excess = max(1.0, 2 * float(np.quantile(on_surface, 0.25)))
    keep = on_surface < _BURIED * excess
    return Shape(points[keep], normals[keep], areas[keep] / excess, winding / excess, transform)
