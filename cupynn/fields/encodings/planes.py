"""K-Planes: a 2-D grid for each pair of inputs, with their features multiplied."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import reduce
from itertools import accumulate, combinations, product
from operator import add, mul
from typing import Any

import numpy as np

from cupynn.common import checks
from cupynn.common.config import setting
from cupynn.fields.calculus import pcg
from cupynn.fields.calculus.chunk import Chunk
from cupynn.fields.calculus.jets import Jet, concatenate
from cupynn.fields.encodings.base import Constant, Encoded, Encoding, EncodingConfig, Piece, Table, pieces
from cupynn.runtime.source import Source

_CORNERS = list(product((0, 1), repeat=2))


@dataclass(frozen=True)
class PlaneProduct(Encoding):
    """A level's table is indexed by the pair, the vertex along its second input, that along its first, the feature."""

    name = "planes"

    begin: int
    n_dims: int
    resolutions: tuple[int, ...]
    n_features: int
    offset: int

    @property
    def pairs(self) -> list[tuple[int, int]]:
        return list(combinations(range(self.n_dims), 2))

    @property
    def width(self) -> int:
        return len(self.resolutions) * self.n_features

    @property
    def steepness(self) -> float:
        return max(self.resolutions) - 1

    @property
    def corners(self) -> int:
        return len(_CORNERS) * len(self.pairs)

    @property
    def is_product(self) -> bool:
        return len(self.pairs) > 1

    @property
    def tables(self) -> Sequence[Table]:
        shapes = [(len(self.pairs), side, side, self.n_features) for side in self.resolutions]
        offsets = accumulate(map(math.prod, shapes), initial=self.offset)
        return [Table(at, shape, f"resolution {shape[1]:,}") for at, shape in zip(offsets, shapes, strict=False)]

    def initial_values(self, seed: int) -> Iterator[Piece]:
        """K-Planes starts three planes in [0.1, 0.5]. The power keeps the size of their product for any number."""
        for start, length in pieces(sum(table.size for table in self.tables)):
            draws = pcg.uniform(seed, self.offset + start, length).astype(np.float64)
            yield self.offset + start, ((0.1 + 0.4 * draws) ** (3 / len(self.pairs))).astype(np.float32)

    def twin(self, chunk: Chunk) -> Encoded:
        active = self.tables[: chunk.active_levels(len(self.tables))]
        levels = [_Level(self, table, chunk) for table in active]
        unused = np.zeros((self.width - len(levels) * self.n_features, chunk.rows), chunk.x.real.dtype)

        def pull(g: Jet) -> None:
            for number, level in enumerate(levels):
                level.pull(g[number * self.n_features : (number + 1) * self.n_features])

        features = [reduce(mul, level.planes) for level in levels]
        return concatenate(chunk.x.ring, [*features, Jet(chunk.x.ring, {0: unused})]), pull

    def cuda_type(self, source: Source) -> str:
        source.include("fields/encodings/planes.cuh")
        levels = source.fresh_name("LEVELS")
        source.table("PlanesLevel", levels, [(table.offset, table.shape[1]) for table in self.tables])
        settings = source.settings(
            f"static constexpr int ALIGNMENT = table_alignment({self.n_features}, {self.offset}LL);",
            f"static DEVICE PlanesLevel level(int l) {{ return {levels}[l]; }}",
            BEGIN=self.begin,
            DIMS=self.n_dims,
            FEATURES=self.n_features,
            LEVELS=len(self.resolutions),
        )
        return f"Planes<{settings}>"


class _Axis:
    """Where the rows lie along one input: their cell, the weights of its two vertices, and the second one's slope."""

    def __init__(self, x: Jet, side: int) -> None:
        inside = np.clip(x.real, 0, 1)
        self.cell = np.minimum(np.nan_to_num(inside * (side - 1)).astype(np.int64), side - 2)
        self.slope = (inside == x.real) * x.real.dtype.type(side - 1)
        fraction = (inside.astype(np.float64) * (side - 1) - self.cell).astype(inside.dtype)  # Rounded once.
        rest = x.nilpotent * self.slope
        self.weights = Jet(x.ring, {0: 1 - fraction}) + rest * -1.0, Jet(x.ring, {0: fraction}) + rest


class _Level:
    """The planes of one resolution on NumPy. Values are (features, rows)."""

    def __init__(self, encoding: PlaneProduct, table: Table, chunk: Chunk) -> None:
        self._encoding, self._table, self._chunk = encoding, table, chunk
        self._axes = [_Axis(chunk.x[encoding.begin + d], table.shape[1]) for d in range(encoding.n_dims)]
        self.planes = [self._interpolate(pair) for pair in range(len(encoding.pairs))]

    def _corners(self, pair: int) -> Iterator[tuple[np.ndarray, tuple[int, int], Jet, Jet]]:
        """Each one's parameter indices, its steps along the two inputs, and its weights along them."""
        _, side, _, n_features = self._table.shape
        first, second = (self._axes[d] for d in self._encoding.pairs[pair])
        for i, j in _CORNERS:
            entry = (pair * side + second.cell + j) * side + first.cell + i
            indices = self._table.offset + entry * n_features + np.arange(n_features)[:, None]
            yield indices, (i, j), first.weights[i], second.weights[j]

    def _interpolate(self, pair: int) -> Jet:
        return reduce(add, (self._chunk.params[indices] * (u * v) for indices, _, u, v in self._corners(pair)))

    def pull(self, g: Jet) -> None:
        chunk = self._chunk
        for pair, inputs in enumerate(self._encoding.pairs):
            d_plane = reduce(mul, self.planes[:pair] + self.planes[pair + 1 :], g)
            for indices, steps, u, v in self._corners(pair):
                for k, shares in d_plane.product(u * v, np.multiply, chunk.dparams).parts.items():
                    np.add.at(chunk.dparams[k], indices.ravel(), shares.astype(chunk.dparams[k].dtype).ravel())
                if chunk.dx:
                    d_weight = (d_plane * chunk.params[indices]).sum(0, keepdims=True)
                    for d, step, other in zip(inputs, steps, (v, u), strict=True):
                        slope = self._axes[d].slope * (2 * step - 1)
                        chunk.add_dx(self._encoding.begin + d, d_weight * other * slope)


def _check_resolutions(key: str, value: Any) -> tuple[int, ...]:
    value = value.tolist() if isinstance(value, np.ndarray) else value
    if not (isinstance(value, list | tuple | range) and 1 <= len(value) <= checks.MAX_LEVELS):
        raise checks.refusal(key, f"a list of 1 to {checks.MAX_LEVELS} numbers, such as (64, 128, 256)", value)
    return tuple(checks.integer(2, 2**16)(f"each of {key}", side) for side in value)


@dataclass(frozen=True, repr=False)
class Planes(EncodingConfig):
    """The K-Planes encoding: a trainable 2-D grid for each pair of inputs, at each of several resolutions.

    It reads 2 to 7 coordinates between 0 and 1. At each resolution it interpolates every plane linearly, and multiplies
    their features. That gives `len(resolutions) * n_features` features. A coordinate outside [0, 1] reads the border.

    Args:
        resolutions: For each level, the number of vertices along a side of a plane, from 2 to 65,536.
        n_features: The features that each level gives. A multiple of 4 is fastest.
        n_dims_to_encode: Inside a `Composite`, how many inputs this encoding reads. None takes what the others leave.
        dims_to_encode_begin: Inside a `Composite`, the first input that it reads. By default the next one.

    Example:
        >>> field = cn.Field(3, encoding=cn.Planes(resolutions=(8, 16), n_features=4))
        >>> field([0.1, 0.5, 0.9]).shape, field.views()["planes0.level1"].shape
        ((8,), (3, 16, 16, 4))
    """

    resolutions: Sequence[int] = setting(_check_resolutions, (64, 128, 256))
    n_features: int = setting(checks.integer(1, checks.MAX_COLUMNS), 16)

    def _place(self, begin: int, n_dims: int, offset: int, row_major: bool) -> list[Encoding]:
        if not 2 <= n_dims <= checks.MAX_GRID_INPUTS:
            raise ValueError(f"Planes takes 2 to {checks.MAX_GRID_INPUTS} inputs, got {n_dims}")
        return [PlaneProduct(begin, n_dims, tuple(self.resolutions), self.n_features, offset)]

    def _padded(self, encodings: list[Encoding], columns: int) -> list[Encoding]:
        return [*encodings, Constant(columns, 0.0)]
