"""The generalised winding number: 1 inside a surface and 0 outside, passing smoothly between them across a hole."""

from __future__ import annotations

from itertools import product

import numpy as np

CELLS = 64
BLUR = 1.5 / CELLS  # Closer to the surface than this, the winding number cannot be trusted.
_GREEN_AT_ZERO = 0.2527  # Of the Laplacian on a cubic lattice.


def winding_numbers(points: np.ndarray, area_vectors: np.ndarray) -> np.ndarray:
    """On the (CELLS + 1)³ lattice of the unit cube, blurred over about a cell.

    The number's gradient is minus the field of normals, so it solves a Poisson equation, here by convolution.
    """
    from scipy import fft

    if not len(points):
        return np.zeros((CELLS + 1,) * 3, np.float32)
    divergence = sum(np.gradient(part, axis=axis) for axis, part in enumerate(_spread(points, area_vectors)))
    padded = (2 * CELLS,) * 3  # So that the convolution does not wrap around.
    squares = np.square(np.arange(CELLS + 1, dtype=np.float32))
    radius = np.sqrt(squares[:, None, None] + squares[:, None] + squares)
    green = 1 / np.maximum(4 * np.pi * radius, 1 / _GREEN_AT_ZERO)
    # The kernel is even, so its transform is the cosine transform of one octant.
    folded = np.minimum(np.arange(2 * CELLS), 2 * CELLS - np.arange(2 * CELLS))
    spectrum = fft.rfftn(np.float32(CELLS**2) * divergence, padded) * fft.dctn(green, 1)[folded][:, folded]
    return fft.irfftn(spectrum, padded)[: CELLS + 1, : CELLS + 1, : CELLS + 1].copy()


def _spread(points: np.ndarray, vectors: np.ndarray) -> np.ndarray:
    """Shares each vector among the eight lattice points around it."""
    shape = (CELLS + 1,) * 3
    fraction, cell = np.modf(np.clip(points.T, 0, 1 - 1e-9) * CELLS)
    base, weights = np.ravel_multi_index(tuple(cell.astype(np.intp)), shape), (1 - fraction, fraction)
    total = np.zeros((3, (CELLS + 1) ** 3), np.float32)
    for x, y, z in product((0, 1), repeat=3):
        index, weight = base + np.ravel_multi_index((x, y, z), shape), weights[x][0] * weights[y][1] * weights[z][2]
        for part, component in zip(total, vectors.T, strict=True):
            part += np.bincount(index, weight * component, len(part))
    return total.reshape(3, *shape)


def interpolate(volume: np.ndarray, points: np.ndarray) -> np.ndarray:
    """A volume that spans the unit cube, at `points` (N, 3)."""
    from scipy.ndimage import map_coordinates

    return map_coordinates(volume, points.T * (len(volume) - 1), order=1, mode="nearest")


def highest_near(winding: np.ndarray, points: np.ndarray, cells: int = 2) -> np.ndarray:
    """The largest value within about so many cells of each point."""
    from scipy.ndimage import maximum_filter

    return maximum_filter(winding, 2 * cells + 1)[tuple(np.rint(np.clip(points.T, 0, 1) * CELLS).astype(np.intp))]
