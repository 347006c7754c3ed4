"""The sizes and places of a grid's levels."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True)
class Level:
    scale: float  # A float32 value. The position in cells is fma(scale, x, 0.5).
    resolution: int  # The stride of dense addressing.
    size: int  # Entries. Every index is taken modulo this.
    offset: int  # Of the first entry's first feature.
    addressing: Literal["dense", "hashed", "first_entry"]


@dataclass(frozen=True)
class GridShape:
    """`Cubic` weighs the vertices c - 1 … c + 2 of each axis with the uniform B-spline; c is the cell."""

    begin: int
    n_dims: int
    n_features: int
    levels: tuple[Level, ...]
    interpolation: Literal["Nearest", "Linear", "Smoothstep", "Cubic"]
    hash: Literal["Prime", "CoherentPrime", "ReversedPrime", "BaseConvert", "Rng"]
    stochastic: bool  # Changes only the parameter gradient over the reals, and only for Linear and Smoothstep.

    @property
    def width(self) -> int:
        return len(self.levels) * self.n_features
