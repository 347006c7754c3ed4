"""Turns an input at any position and scale into outward-facing points in the unit cube."""

from __future__ import annotations

import warnings
from dataclasses import dataclass

import numpy as np

from cupynn.apps.sdf.geometry import Cloud, Mesh
from cupynn.apps.sdf.sides.clouds import cloud_skin
from cupynn.apps.sdf.sides.meshes import mesh_skin
from cupynn.apps.sdf.sides.skin import Skin
from cupynn.apps.sdf.winding import CELLS, highest_near

SPAN = 0.8  # Of the unit cube, along the input's longest side.
MESH_SAMPLES = 200_000
SLAB = 0.02  # The thickness that a sheet gets.
THINNEST, THICKEST = 0.003, 0.08  # The first is the least that a fit can hold, and the second fills the cube's margin.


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
class Choices:
    """What only the user can know about the input. `fit_sdf` explains them."""

    keep_sides: bool = False
    keep_open: bool = False
    thickness: float | None = None


@dataclass(frozen=True)
class Shape:
    """What is fitted: the skin's patches, after its sheets and its thinnest walls were given some thickness."""

    points: np.ndarray
    normals: np.ndarray  # Unit length, outward.
    areas: np.ndarray
    thickness: np.ndarray  # Of the wall behind each point, or infinite if it is not thin.
    slender: np.ndarray  # Whether that wall is thin and stands clear of the bulk, unlike the tip of a wedge.
    skin: Skin
    transform: Transform

    @property
    def winding(self) -> np.ndarray:
        return self.skin.winding

    @property
    def is_hollow(self) -> bool:
        """Whether everything around the surface is solid, as for a room."""
        return bool(self.winding[0, 0, 0] > 0.5)


def normalise(geometry: Mesh | Cloud, choices: Choices | None = None, *, frame_strays: bool = False) -> Shape:
    """The same geometry always gives the same points, so a fit can be resumed.

    With `frame_strays`, even a cloud's most distant points are kept inside the unit cube.
    """
    rng, choices = np.random.default_rng(0), choices or Choices()
    sides = {"keep_sides": choices.keep_sides, "keep_open": choices.keep_open}
    if isinstance(geometry, Mesh):
        used = np.bincount(geometry.faces.ravel(), minlength=len(geometry.vertices)) > 0
        vertices, faces = geometry.vertices[used], (np.cumsum(used) - 1)[geometry.faces]
        transform = enclose(vertices)
        skin = mesh_skin(Mesh(transform.to_unit(vertices), faces), MESH_SAMPLES, rng, **sides)
    else:
        transform = enclose(geometry.points)
        if not frame_strays and (near := _without_distant(geometry, SPAN * transform.scale)) is not geometry:
            geometry, transform = near, enclose(near.points)
        skin = cloud_skin(Cloud(transform.to_unit(geometry.points), geometry.normals), rng, **sides)
    return _thickened(skin, transform, choices.thickness)


def enclose(points: np.ndarray) -> Transform:
    """Centres the points in the unit cube."""
    low, high = np.array([(column.min(), column.max()) for column in points.T]).T
    if not np.isfinite([low, high]).all():
        bad = np.count_nonzero(~np.isfinite(points).all(axis=1))
        raise ValueError(f"{bad:,} of the {len(points):,} points have a NaN or infinite coordinate")
    if max(-low.min(), high.max()) > 1e300:
        raise ValueError("the coordinates are too large: they pass 1e300")
    scale = float((high - low).max()) / SPAN
    if not scale:
        raise ValueError("the input has no surface: all its points are in one place")
    return Transform(tuple(((low + high - scale) / 2).tolist()), scale)


def _without_distant(cloud: Cloud, extent: float) -> Cloud:
    """A few points that lie further from the rest than those are long would leave them little room in the cube."""
    low, high = np.quantile(cloud.points[:: 1 + len(cloud.points) // 2**16], [0.005, 0.995], axis=0)
    length = (high - low).max()
    if not length or extent < 1.5 * length:
        return cloud
    near = ((cloud.points >= low - length) & (cloud.points <= high + length)).all(axis=1)
    if near.all():
        return cloud
    warnings.warn(
        f"{len(near) - near.sum():,} of the {len(near):,} points lie far from the rest, and were left out", stacklevel=2
    )
    return Cloud(cloud.points[near], None if cloud.normals is None else cloud.normals[near])


def _thickened(skin: Skin, transform: Transform, wanted: float | None) -> Shape:
    """A sheet gets a slab behind it. A wall that is too thin grows equally on both sides."""
    scale, sheets = transform.scale, skin.thickness == 0
    least = THINNEST if wanted is None else wanted / scale
    if not 0.99 * THINNEST <= least <= 1.01 * THICKEST:
        allowed = f"from {THINNEST * scale:.3g} to {THICKEST * scale:.3g}"
        raise ValueError(f"for an input of this size, the thickness must be {allowed}, got {wanted:g}")
    slender = np.isfinite(skin.thickness) & (sheets | (highest_near(skin.winding, skin.points) < 0.7))
    if skin.areas[slender].sum() < 5e-4 * skin.areas.sum():
        slender = sheets
    elif not slender[np.isfinite(skin.thickness)].all():  # A wall is slender down to its root.
        marked = np.zeros_like(skin.winding)
        marked[tuple(np.rint(skin.points[slender].T * CELLS).astype(np.intp))] = 1
        slender = np.isfinite(skin.thickness) & (highest_near(marked, skin.points, 4) > 0)
    grown = slender & ~sheets & (skin.thickness < least)
    share = skin.areas[grown].sum() / skin.areas.sum()
    if wanted is None and share > 5e-4:
        found = f"{share:.1%} of the surface is on walls about {np.median(skin.thickness[grown]) * scale:.2g} thick"
        limit = f"{least * scale:.3g}, the least thickness that a fit of this size can hold"
        if share > 0.5:
            raise ValueError(
                f"{found}, which is under {limit}; pass --thickness {2 * least * scale:.2g} to thicken them"
            )
        warnings.warn(f"{found}; they were thickened to {limit}", stacklevel=2)
    points = skin.points + np.where(grown, (least - skin.thickness) / 2, 0)[:, None] * skin.normals
    thickness = np.select([sheets, grown], [SLAB if wanted is None else least, least], skin.thickness)
    return Shape(points, skin.normals, skin.areas, thickness, slender, skin, transform)
