"""The two kinds of input, in their own coordinates, and the built-in one."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np


@dataclass(frozen=True)
class Mesh:
    vertices: np.ndarray  # (V, 3) float64.
    faces: np.ndarray  # (F, 3) indices.

    def area_vectors(self) -> np.ndarray:
        """Each face's normal, times its area."""
        a, b, c = (self.vertices.take(corner, axis=0) for corner in self.faces.T)
        return np.cross(b - a, c - a) / 2


@dataclass(frozen=True)
class Cloud:
    points: np.ndarray  # (N, 3) float64.
    normals: np.ndarray | None = None  # (N, 3), of any length.


def dot(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """Along the last axis."""
    return np.einsum("...i,...i", a, b)


def unit(vectors: np.ndarray) -> np.ndarray:
    """Along the last axis. A zero stays zero."""
    return vectors / np.maximum(np.sqrt(dot(vectors, vectors)), 1e-300)[..., None]


def spans(counts: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """For runs of these lengths laid end to end: the run that each item is in, and its place in that run."""
    run = np.repeat(np.arange(len(counts)), counts)
    return run, np.arange(len(run)) - (np.cumsum(counts) - counts)[run]


def gear(teeth: int = 8, thickness: float = 0.5) -> Mesh:
    """A gear around the y axis: one hole, flat and curved faces, and sharp edges of both kinds."""
    tooth = [0.75] * 6 + [0.875] + [1.0] * 4 + [0.875]
    count = teeth * len(tooth)
    angle = 2 * np.pi * np.arange(count) / count
    rim, bore = np.tile(tooth, teeth), np.full(count, 0.38)
    profile = [(bore, -thickness / 2), (rim, -thickness / 2), (rim, thickness / 2), (bore, thickness / 2)]
    rings = [np.column_stack([r * np.cos(angle), np.full(count, y), r * np.sin(angle)]) for r, y in profile]
    here = np.arange(len(rings) * count).reshape(len(rings), count)
    above, beside, across = np.roll(here, -1, 0), np.roll(here, -1, 1), np.roll(here, (-1, -1), (0, 1))
    faces = np.stack([here, above, across, here, across, beside], axis=-1)
    return Mesh(np.concatenate(rings), faces.reshape(-1, 3))
