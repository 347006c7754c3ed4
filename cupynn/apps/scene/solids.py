"""Shapes that rays can be cast at. Arrays of vectors are (3, n), which keeps each coordinate contiguous."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

import numpy as np

Span = tuple[np.ndarray, np.ndarray]  # Where each ray enters and leaves. NaN, or out of order, if it misses.


def vector(x: float, y: float, z: float) -> np.ndarray:
    return np.array([[x], [y], [z]], np.float32)


def dot(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    return np.einsum("in,in->n", a, b)


def _round_span(origins: np.ndarray, rays: np.ndarray) -> Span:
    """In the unit ball, or for two coordinates the unit disc."""
    a, b = dot(rays, rays), dot(origins, rays)
    root = np.sqrt(b * b - a * (dot(origins, origins) - 1))
    return (-b - root) / a, (-b + root) / a


def _flat_span(origins: np.ndarray, rays: np.ndarray) -> Span:
    """Within ±1 in every coordinate."""
    middle, half = -origins / rays, 1 / abs(rays)
    return (middle - half).max(axis=0), (middle + half).min(axis=0)


@dataclass(frozen=True)
class Solid:
    """A unit shape that has been stretched, turned about z, and moved."""

    round_axes: int  # 3 for a ball, 2 for an upright cylinder, and 0 for a box.
    centre: tuple[float, float, float]
    radii: tuple[float, float, float]
    paint: Callable[[np.ndarray], np.ndarray]  # From points of the unit shape to linear RGB.
    gloss: float = 0.3
    turn: float = 0.0

    @cached_property
    def _to_unit(self) -> np.ndarray:
        cos, sin = math.cos(self.turn), math.sin(self.turn)
        return np.array([[cos, sin, 0], [-sin, cos, 0], [0, 0, 1]], np.float32) / vector(*self.radii)

    def local(self, points: np.ndarray) -> np.ndarray:
        return self._to_unit @ (points - vector(*self.centre))

    def cast(self, origins: np.ndarray, rays: np.ndarray) -> np.ndarray:
        """The distance to the surface along each ray, or infinity."""
        origins, rays, k = self.local(origins), self._to_unit @ rays, self.round_axes
        with np.errstate(all="ignore"):
            enter, leave = _round_span(origins[:k], rays[:k]) if k else _flat_span(origins, rays)
            if k == 2:
                low, high = _flat_span(origins[k:], rays[k:])
                enter, leave = np.maximum(enter, low), np.minimum(leave, high)
        return np.where((enter > 0) & (enter < leave), enter, np.float32(np.inf))

    def near(self, origins: np.ndarray, rays: np.ndarray) -> np.ndarray:
        """The indices of the rays, of length 1, whose lines cross a ball around the solid."""
        offsets = vector(*self.centre) - origins
        squared = self.radii[0] ** 2 + sum(radius**2 for radius in self.radii[max(1, self.round_axes) :])
        return np.flatnonzero(dot(offsets, offsets) - dot(offsets, rays) ** 2 < squared)

    def normals(self, local: np.ndarray) -> np.ndarray:
        """They turn a little before an edge, so that it catches the light as if it were rounded."""
        k = self.round_axes
        squares = local * local
        squares[:k] = squares[:k].sum(axis=0)
        normals = self._to_unit.T @ (local * np.exp(24 * (squares - 1)))
        return normals / np.sqrt(dot(normals, normals))
