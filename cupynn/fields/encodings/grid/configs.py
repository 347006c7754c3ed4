"""The configs of grids, and the resolution, size and addressing of their levels.

Checkpoints depend on the last bit of this float32 arithmetic. Each function is computed in float64 and rounded once,
because the float32 functions of NumPy and of C libraries differ between machines.
"""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any, Literal

from cupynn.common import checks
from cupynn.common.checks import boolean, integer, one_of, optional, positive, power_of_two
from cupynn.common.config import setting
from cupynn.fields.encodings.base import Constant, Encoding, EncodingConfig, to_float32
from cupynn.fields.encodings.grid.encoding import Grid
from cupynn.fields.encodings.grid.shape import Level
from cupynn.fields.encodings.per_input import IdentityBasis
from cupynn.runtime.kernel import round_up


@dataclass(frozen=True, repr=False, kw_only=True)
class GridConfig(EncodingConfig):
    n_levels: int = setting(integer(1, checks.MAX_LEVELS), 16)
    n_features_per_level: int = setting(power_of_two(8), 2)
    base_resolution: int = setting(integer(1, 2**24), 16)
    per_level_scale: float | None = setting(positive, 2.0)
    max_resolution: int | None = setting(optional(integer(1, 2**31)), None, extension=True)
    interpolation: str = setting(one_of("Nearest", "Linear", "Smoothstep", "Cubic"), "Linear")
    stochastic_interpolation: bool = setting(boolean, False)
    include_input: bool = setting(boolean, False, extension=True)

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.max_resolution is None:
            return
        name = type(self).__name__
        if self.per_level_scale != type(self).per_level_scale:
            raise ValueError(f"{name} takes per_level_scale or max_resolution, not both")
        if self.max_resolution < self.base_resolution:
            allowed = f"at least its base_resolution, {self.base_resolution}"
            raise checks.refusal(f"{name}'s max_resolution", allowed, self.max_resolution)

    _prefers_rows = False

    @property
    def _alignment(self) -> int:
        return self.n_features_per_level

    def _place(self, begin: int, n_dims: int, offset: int, row_major: bool) -> list[Encoding]:
        if n_dims > checks.MAX_GRID_INPUTS:
            raise ValueError(f"{type(self).__name__} takes 1 to {checks.MAX_GRID_INPUTS} inputs, got {n_dims}")
        interpolation: Any = self.interpolation
        hash_: Any = self.hash if isinstance(self, HashGrid) else "CoherentPrime"
        levels, stochastic = _levels(self, n_dims, offset), self.stochastic_interpolation
        grid = Grid(begin, n_dims, self.n_features_per_level, levels, interpolation, hash_, stochastic)
        return [grid, IdentityBasis(begin, n_dims * self.include_input)]

    def _padded(self, encodings: list[Encoding], columns: int) -> list[Encoding]:
        return [*encodings, Constant(columns, float(self.include_input))]


@dataclass(frozen=True, repr=False, kw_only=True)
class HashGrid(GridConfig):
    """An encoding of trainable features on grids of rising resolution, whose fine levels are hashed into a table.

    It reads 1 to 7 coordinates between 0 and 1, and gives `n_levels * n_features_per_level` features.

    Args:
        n_levels: The number of levels, from 1 to 128.
        n_features_per_level: The features that each level gives: 1, 2, 4 or 8.
        base_resolution: The resolution of the coarsest level.
        per_level_scale: The factor by which the resolution grows from one level to the next.
        max_resolution: The resolution of the finest level. Give it in place of `per_level_scale`, which it then sets.
        interpolation: "Nearest", "Linear", "Smoothstep" or "Cubic". Smoothstep has a continuous gradient, and Cubic a
            continuous second derivative too, which a loss on the Laplacian needs.
        stochastic_interpolation: Sends each point's first-order parameter gradient to one random corner of its cell,
            instead of to all. It is for Linear and Smoothstep only.
        include_input: Appends the coordinates to the features.
        log2_hashmap_size: A level has at most 2 to this power entries. One with more vertices is hashed.
        hash: The hash function: "CoherentPrime", "Prime", "ReversedPrime", "BaseConvert" or "Rng".
        n_dims_to_encode: Inside a `Composite`, how many inputs this encoding reads. None takes what the others leave.
        dims_to_encode_begin: Inside a `Composite`, the first input that it reads. By default the next one.

    Example:
        >>> grid = cn.HashGrid(n_levels=4, max_resolution=128, log2_hashmap_size=10)
        >>> cn.Field(3, encoding=grid).n_output_dims
        8
    """

    log2_hashmap_size: int = setting(integer(0, 31), 19)
    hash: str = setting(one_of("Prime", "CoherentPrime", "ReversedPrime", "BaseConvert", "Rng"), "CoherentPrime")


@dataclass(frozen=True, repr=False, kw_only=True)
class DenseGrid(GridConfig):
    """An encoding of trainable features on grids of rising resolution, with an entry for every vertex.

    It reads 1 to 7 coordinates between 0 and 1, and gives `n_levels * n_features_per_level` features. A level's size is
    its resolution to the power of the number of coordinates, so use a `HashGrid` for fine levels in three dimensions.

    Args:
        n_levels: The number of levels, from 1 to 128.
        n_features_per_level: The features that each level gives: 1, 2, 4 or 8.
        base_resolution: The resolution of the coarsest level.
        per_level_scale: The factor by which the resolution grows from one level to the next. By default, the one that
            gives the finest level a resolution of 256.
        max_resolution: The resolution of the finest level. Give it in place of `per_level_scale`, which it then sets.
        interpolation: "Nearest", "Linear", "Smoothstep" or "Cubic". Smoothstep has a continuous gradient, and Cubic a
            continuous second derivative too, which a loss on the Laplacian needs.
        stochastic_interpolation: Sends each point's first-order parameter gradient to one random corner of its cell,
            instead of to all. It is for Linear and Smoothstep only.
        include_input: Appends the coordinates to the features.
        n_dims_to_encode: Inside a `Composite`, how many inputs this encoding reads. None takes what the others leave.
        dims_to_encode_begin: Inside a `Composite`, the first input that it reads. By default the next one.

    Example:
        >>> field = cn.Field(2, encoding=cn.DenseGrid(n_levels=2, base_resolution=4, per_level_scale=2))
        >>> {name: view.shape for name, view in field.views().items()}
        {'grid0.level0': (16, 2), 'grid0.level1': (64, 2)}
    """

    per_level_scale: float | None = setting(optional(positive), None)


@dataclass(frozen=True, repr=False, kw_only=True)
class TiledGrid(GridConfig):
    """An encoding of trainable features on grids of rising resolution, which wrap around tables of the coarsest's size.

    It reads 1 to 7 coordinates between 0 and 1, and gives `n_levels * n_features_per_level` features.

    Args:
        n_levels: The number of levels, from 1 to 128.
        n_features_per_level: The features that each level gives: 1, 2, 4 or 8.
        base_resolution: The resolution of the coarsest level.
        per_level_scale: The factor by which the resolution grows from one level to the next.
        max_resolution: The resolution of the finest level. Give it in place of `per_level_scale`, which it then sets.
        interpolation: "Nearest", "Linear", "Smoothstep" or "Cubic". Smoothstep has a continuous gradient, and Cubic a
            continuous second derivative too, which a loss on the Laplacian needs.
        stochastic_interpolation: Sends each point's first-order parameter gradient to one random corner of its cell,
            instead of to all. It is for Linear and Smoothstep only.
        include_input: Appends the coordinates to the features.
        n_dims_to_encode: Inside a `Composite`, how many inputs this encoding reads. None takes what the others leave.
        dims_to_encode_begin: Inside a `Composite`, the first input that it reads. By default the next one.

    Example:
        >>> field = cn.Field(2, encoding=cn.TiledGrid(n_levels=2, base_resolution=4))
        >>> {name: view.shape for name, view in field.views().items()}
        {'grid0.level0': (16, 2), 'grid0.level1': (16, 2)}
    """


def _levels(grid: GridConfig, n_dims: int, offset: int) -> tuple[Level, ...]:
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
