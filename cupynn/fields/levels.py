"""The resolution, size and addressing of a grid's levels.

Checkpoints depend on the last bit of this float32 arithmetic. Each function is computed in float64 and rounded once,
because the float32 functions of NumPy and of C libraries differ between machines.
"""

from __future__ import annotations

import math
from typing import Literal

import numpy as np

from cupynn.common import checks
from cupynn.fields.spec.config import GridConfig, HashGrid, TiledGrid
from cupynn.fields.spec.model import Level
from cupynn.runtime.kernel import round_up


def to_float32(value: float) -> float:
    return float(np.float32(value))


def grid_levels(grid: GridConfig, n_dims: int, offset: int) -> tuple[Level, ...]:
    """The levels of a grid whose parameters start at `offset`."""
    levels = []
    for growth in _growths(grid):
        # tiny-cuda-nn sizes a level on the host, with two roundings, and addresses it on the GPU, with one.
        finest = growth * grid.base_resolution
        size = _size(grid, math.ceil(to_float32(to_float32(finest) - 1)) + 1, n_dims)
        scale = to_float32(finest - 1)
        resolution = math.ceil(scale) + 1
        levels.append(Level(scale, resolution, size, offset, _addressing(grid, resolution**n_dims, size)))
        offset += size * grid.n_features_per_level
    return tuple(levels)


def _per_level_scale(grid: GridConfig) -> float:
    steps = max(grid.n_levels - 1, 1)
    if grid.max_resolution is not None:
        return to_float32(math.exp(math.log(grid.max_resolution / grid.base_resolution) / steps))
    if grid.per_level_scale is not None:
        return to_float32(grid.per_level_scale)
    return to_float32(math.exp(to_float32(to_float32(math.log(to_float32(256 / grid.base_resolution))) / steps)))


def _growths(grid: GridConfig) -> list[float]:
    """Each level's resolution over the first one's."""
    scale = _per_level_scale(grid)
    octaves = [to_float32(level * to_float32(math.log2(scale))) for level in range(grid.n_levels)]
    last = math.log2(grid.base_resolution) + octaves[-1]
    if not -16 <= last <= math.log2(checks.MAX_RESOLUTION) - 1e-6:
        raise ValueError(
            f"{type(grid).__name__}'s last resolution, base_resolution * per_level_scale^(n_levels - 1), must be "
            f"from 2^-16 to below 2^32, got {grid.base_resolution} * {scale:g}^{grid.n_levels - 1} = 2^{last:.1f}"
        )
    return [to_float32(2.0**octave) for octave in octaves]


def _size(grid: GridConfig, resolution: int, n_dims: int) -> int:
    size = round_up(min(resolution**n_dims, 2**31 - 1), 8)
    if isinstance(grid, HashGrid):
        return min(size, 2**grid.log2_hashmap_size)
    return min(size, grid.base_resolution**n_dims) if isinstance(grid, TiledGrid) else size


def _addressing(grid: GridConfig, n_vertices: int, size: int) -> Literal["dense", "hashed", "first_entry"]:
    if isinstance(grid, HashGrid) and n_vertices > size:
        return "hashed"
    return "dense" if n_vertices < 2**32 else "first_entry"
