"""Sines and cosines for differential equations: random Fourier features, and the harmonics of a period."""

from __future__ import annotations

import math
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise

import numpy as np

from cupynn.common import checks
from cupynn.common.config import setting
from cupynn.fields.activations import sine
from cupynn.fields.calculus import pcg
from cupynn.fields.calculus.chunk import Chunk
from cupynn.fields.calculus.jets import Derivatives, Jet, Series
from cupynn.fields.encodings.base import Encoded, Encoding, EncodingConfig
from cupynn.fields.encodings.per_input import BASES, PerInput
from cupynn.runtime.source import Source

MOST_FOURIER_INPUTS = 64  # A thread holds them all.
MOST_FOURIER_ENTRIES = 8192  # Of all a field's matrices together. They take half of a GPU's constant memory.
MOST_HARMONICS = 1024

_FIRST_DRAW = 2 * checks.MAX_PARAMS  # Past all that initial parameters draw from a stream of the same seed.


def _waves(half_turns: np.ndarray, rates: np.ndarray | float) -> Derivatives:
    """Of sin(πh) and cos(πh), where h grows at `rates`. From (..., n, rows) to (..., 2n, rows)."""
    *leading, count, rows = half_turns.shape
    reduced = half_turns - 2 * np.rint(half_turns / 2)  # Exact.
    for order, (value, slope) in enumerate(pairwise(sine(reduced, math.pi))):
        speed = rates**order
        yield np.stack([value * speed, slope * (speed / math.pi)], axis=-2).reshape(*leading, 2 * count, rows)


@dataclass(frozen=True)
class FourierFeatures(Encoding):
    begin: int
    n_dims: int
    n_waves: int
    scale: float
    seed: int

    @cached_property
    def matrix(self) -> np.ndarray:
        """B, (n_waves, n_dims) in float32.

        Files hold only the seed, so B must have the same bits everywhere. A sum of twelve uniform draws is close to
        normal, has the variance 1, and is exact in float64. The usual ways need a logarithm, which C libraries round
        differently.
        """
        draws = pcg.uniform(self.seed, _FIRST_DRAW, 12 * self.n_waves * self.n_dims)
        normal = draws.reshape(self.n_waves, self.n_dims, 12).sum(-1, dtype=np.float64) - 6
        return (normal * self.scale).astype(np.float32)

    @property
    def width(self) -> int:
        return 2 * self.n_waves

    @property
    def steepness(self) -> float:
        return 2 * math.pi * float(np.abs(self.matrix).max())

    def twin(self, chunk: Chunk) -> Encoded:
        rates = 2 * self.matrix.astype(chunk.x.real.dtype)
        half_turns = chunk.x[self.begin : self.begin + self.n_dims].map(lambda part: rates @ part)
        series = Series(_waves(half_turns.real, 1.0), half_turns.map(lambda part: part.repeat(2, axis=0)))

        def pull(g: Jet) -> None:
            if chunk.dx:
                terms, by_column = g.product(series.slope(), np.multiply, chunk.dx), rates.repeat(2, axis=0)
                chunk.add_dx(self.begin, terms.map(lambda part: by_column.T @ part))

        return series.value(), pull

    def cuda_type(self, source: Source) -> str:
        source.include("fields/encodings/fourier.cuh")
        matrix = source.fresh_name("MATRIX")
        source.table(f"FourierRow<{self.n_dims}>", matrix, self.matrix.tolist())
        entry = f"static DEVICE Real entry(int wave, int d) {{ return {matrix}[wave].at[d]; }}"
        return f"Fourier<{source.settings(entry, BEGIN=self.begin, DIMS=self.n_dims, WAVES=self.n_waves)}>"


def _check_even(key: str, value: object) -> int:
    count = checks.integer(2, checks.MAX_COLUMNS)(key, value)
    if count % 2:
        raise checks.refusal(key, "even, since a sine and a cosine come together", value)
    return count


_check_size = checks.real_that("from 1e-15 to 1e15", lambda value: 1e-15 <= value <= 1e15)


@dataclass(frozen=True, repr=False)
class Fourier(EncodingConfig):
    """Random Fourier features: sin(2π b·x) and cos(2π b·x) for each row b of a random matrix, which is not trained.

    It has no parameters. With a field's `bounds`, x is the point in the unit cube.

    Args:
        n_features: The number of features, sines and cosines together. It is even.
        scale: The standard deviation of the matrix's entries, in cycles across the unit cube. A larger one fits finer
            detail, and is less smooth between the points that it was trained on.
        seed: Decides the matrix, which is the same on every device. The field's own `seed` does not change it.
        n_dims_to_encode: Inside a `Composite`, how many inputs this encoding reads. None takes what the others leave.
        dims_to_encode_begin: Inside a `Composite`, the first input that it reads. By default the next one.

    Example:
        >>> cn.Field(2, encoding=cn.Fourier(n_features=64, scale=5.0)).n_output_dims
        64
    """

    n_features: int = setting(_check_even, 128)
    scale: float = setting(_check_size, 2.0)
    seed: int = setting(checks.seed, 0)

    def _place(self, begin: int, n_dims: int, offset: int, row_major: bool) -> list[Encoding]:
        if n_dims > MOST_FOURIER_INPUTS:
            raise ValueError(f"Fourier takes at most {MOST_FOURIER_INPUTS} inputs, got {n_dims}")
        return [FourierFeatures(begin, n_dims, self.n_features // 2, self.scale, self.seed)]


def check_fourier_entries(encoding: Encoding) -> None:
    count = sum(leaf.n_waves * leaf.n_dims for leaf in encoding.leaves() if isinstance(leaf, FourierFeatures))
    if count > MOST_FOURIER_ENTRIES:
        raise ValueError(
            f"Fourier's n_features times its inputs may be at most {2 * MOST_FOURIER_ENTRIES:,} in one field, got "
            f"{2 * count:,}"
        )


@dataclass(frozen=True)
class PeriodicBasis(PerInput):
    reads_given_x = True  # Mapping x first would round it, and x + period differently.

    period: float
    n_harmonics: int

    @property
    def count(self) -> int:
        return 2 * self.n_harmonics

    @property
    def steepness(self) -> float:
        return 2 * math.pi * self.n_harmonics / self.period

    def derivatives(self, x: np.ndarray) -> Derivatives:
        period = x.dtype.type(self.period)
        rest = np.fmod(x, period)  # Exact.
        rest = np.where(rest < 0, rest + period, rest)
        rates = np.arange(1, self.n_harmonics + 1, dtype=x.dtype)[:, None] * (2 / period)
        return _waves(rest * rates, rates)

    def basis_type(self, source: Source) -> str:
        return source.template(BASES, "Periodic", self.n_harmonics, source.number(self.period))


@dataclass(frozen=True, repr=False)
class Periodic(EncodingConfig):
    """An encoding that makes a field exactly periodic in the inputs that only it reads, with all its derivatives.

    It gives sin(2πkx / period) and cos(2πkx / period) of each input x, for k from 1 to `n_harmonics`, and has no
    parameters. Alone it applies to every input. Put it in a `Composite` to choose some.

    Args:
        period: In the units of the points that you pass. A field's `bounds` do not change it.
        n_harmonics: The number of multiples of the lowest frequency, up to 1,024.
        n_dims_to_encode: Inside a `Composite`, how many inputs this encoding reads. None takes what the others leave.
        dims_to_encode_begin: Inside a `Composite`, the first input that it reads. By default the next one.

    Example:
        Periodic in space, but not in time:

        >>> encoding = cn.Composite([cn.Periodic(period=2.0, n_dims_to_encode=1), cn.Identity()])
        >>> field = cn.Field(2, 1, encoding, cn.MLP(16, 1, "Tanh"), bounds=([-1, 0], [1, 5]))
        >>> field([-1.0, 3.0]).item() == field([1.0, 3.0]).item()
        True
    """

    period: float = setting(_check_size, 2.0)
    n_harmonics: int = setting(checks.integer(1, MOST_HARMONICS), 1)

    def _place(self, begin: int, n_dims: int, offset: int, row_major: bool) -> list[Encoding]:
        return [PeriodicBasis(begin, n_dims, self.period, self.n_harmonics)]
