"""Encodings whose every column is a function of one input."""

from __future__ import annotations

import math
from abc import abstractmethod
from dataclasses import dataclass
from itertools import pairwise
from typing import ClassVar

import numpy as np

from cupynn.common import checks
from cupynn.common.checks import integer, power_of_two, real
from cupynn.common.config import setting
from cupynn.fields.activations import sine
from cupynn.fields.calculus.chunk import Chunk
from cupynn.fields.calculus.jets import Derivatives, Jet, Series, polynomial
from cupynn.fields.encodings.base import Encoded, Encoding, EncodingConfig, QuirkyConfig, to_float32
from cupynn.runtime.source import Source

BASES = "fields/encodings/bases.cuh"
BLOB_INTEGRAL = np.array([8, 15, 0, -10, 0, 3]) / 16  # The coefficients of OneBlob's C(u), for |u| ≤ 1.


@dataclass(frozen=True)
class PerInput(Encoding):
    """A basis of `count` functions, applied to each of `n_dims` inputs from `begin` on."""

    reads_given_x: ClassVar[bool] = False  # Whether it ignores a field's bounds.

    begin: int
    n_dims: int

    @property
    @abstractmethod
    def count(self) -> int: ...

    @abstractmethod
    def derivatives(self, x: np.ndarray) -> Derivatives:
        """From x (n_dims, 1, rows) to the derivatives of (n_dims, count, rows)."""

    @abstractmethod
    def basis_type(self, source: Source) -> str:
        """As `cuda_type`, for its struct in bases.cuh."""

    @property
    def width(self) -> int:
        return self.n_dims * self.count

    def twin(self, chunk: Chunk) -> Encoded:
        inputs, add_dx = (chunk.given_x, chunk.add_given_dx) if self.reads_given_x else (chunk.x, chunk.add_dx)
        x = inputs[self.begin : self.begin + self.n_dims, None]
        series = Series(self.derivatives(x.real), x)
        features = series.value()

        def pull(g: Jet) -> None:
            if chunk.dx:
                terms = g.reshape(*features.real.shape).product(series.slope(), np.multiply, chunk.dx)
                add_dx(self.begin, terms.sum(1))

        return features.reshape(self.width, chunk.rows), pull

    def cuda_type(self, source: Source) -> str:
        arguments = self.begin, self.n_dims, self.basis_type(source), self.reads_given_x
        return source.template("fields/encodings/per_input.cuh", "PerInput", *arguments)


@dataclass(frozen=True)
class IdentityBasis(PerInput):
    scale: float = 1.0
    offset: float = 0.0

    @property
    def count(self) -> int:
        return 1

    @property
    def steepness(self) -> float:
        return abs(self.scale)

    def derivatives(self, x: np.ndarray) -> Derivatives:
        return polynomial(np.array([self.offset, self.scale]), x)

    def basis_type(self, source: Source) -> str:
        return source.template(BASES, "Identity", source.number(self.scale), source.number(self.offset))


@dataclass(frozen=True, repr=False)
class Identity(EncodingConfig):
    """An encoding that gives `x * scale + offset` for each input x. It has no parameters.

    Args:
        scale: The factor for every input.
        offset: What is added after that.
        n_dims_to_encode: Inside a `Composite`, how many inputs this encoding reads. None takes what the others leave.
        dims_to_encode_begin: Inside a `Composite`, the first input that it reads. By default the next one.

    Example:
        >>> cn.Field(2, encoding=cn.Identity(scale=2, offset=-1))([0.0, 0.75]).numpy().tolist()
        [-1.0, 0.5]
    """

    scale: float = setting(real, 1.0)
    offset: float = setting(real, 0.0)

    def _place(self, begin: int, n_dims: int, offset: int, row_major: bool) -> list[Encoding]:
        return [IdentityBasis(begin, n_dims, to_float32(self.scale), to_float32(self.offset))]


@dataclass(frozen=True)
class FrequencyBasis(PerInput):
    n_frequencies: int

    @property
    def count(self) -> int:
        return 2 * self.n_frequencies

    @property
    def steepness(self) -> float:
        return math.pi * 2.0 ** (self.n_frequencies - 1)

    def derivatives(self, x: np.ndarray) -> Derivatives:
        octaves = np.exp2(np.arange(self.n_frequencies)).astype(x.dtype)[:, None]
        half_turns = x * octaves
        half_turns -= 2 * np.rint(half_turns / 2)  # Exact, so high octaves are as accurate as low ones.
        for order, (value, slope) in enumerate(pairwise(sine(half_turns, math.pi))):
            pairs = np.stack([value, slope / math.pi], axis=2) * octaves[..., None] ** order
            yield pairs.reshape(self.n_dims, 2 * self.n_frequencies, x.shape[-1])

    def basis_type(self, source: Source) -> str:
        return source.template(BASES, "Frequency", self.n_frequencies)


@dataclass(frozen=True, repr=False)
class Frequency(EncodingConfig):
    """NeRF's positional encoding: sin(2^k πx) and cos(2^k πx) of each input x, for each k below `n_frequencies`.

    It gives `2 * n_frequencies` features for each input, and has no parameters.

    Args:
        n_frequencies: The number of octaves, up to 64.
        n_dims_to_encode: Inside a `Composite`, how many inputs this encoding reads. None takes what the others leave.
        dims_to_encode_begin: Inside a `Composite`, the first input that it reads. By default the next one.

    Example:
        >>> cn.Field(3, encoding=cn.Frequency(4)).n_output_dims
        24
    """

    n_frequencies: int = setting(integer(0, checks.MAX_FREQUENCIES), 12)

    def _place(self, begin: int, n_dims: int, offset: int, row_major: bool) -> list[Encoding]:
        return [FrequencyBasis(begin, n_dims, self.n_frequencies)]


@dataclass(frozen=True)
class TriangleWaveBasis(PerInput):
    n_frequencies: int

    @property
    def count(self) -> int:
        return self.n_frequencies

    @property
    def steepness(self) -> float:
        return math.pi * 2.0 ** (self.n_frequencies - 1)

    def derivatives(self, x: np.ndarray) -> Derivatives:
        k = np.arange(self.n_frequencies)[:, None]
        rate = np.exp2(k - 1).astype(x.dtype)
        turns = rate * x  # Exact. Whole turns go first, so that adding the phase loses nothing at high octaves.
        phase = turns - np.floor(turns) + (k % 4 / 4).astype(x.dtype)
        phase -= np.floor(phase)
        yield 4 * np.abs(phase - 0.5) - 1
        yield np.copysign(4 * rate, phase - 0.5)

    def basis_type(self, source: Source) -> str:
        return source.template(BASES, "TriangleWave", self.n_frequencies)


@dataclass(frozen=True, repr=False)
class TriangleWave(EncodingConfig):
    """An encoding into triangle waves between -1 and 1, each with twice the frequency of the one before.

    It gives `n_frequencies` features for each input, and has no parameters.

    Args:
        n_frequencies: The number of octaves, up to 64.
        n_dims_to_encode: Inside a `Composite`, how many inputs this encoding reads. None takes what the others leave.
        dims_to_encode_begin: Inside a `Composite`, the first input that it reads. By default the next one.

    Example:
        >>> cn.Field(3, encoding=cn.TriangleWave(4)).n_output_dims
        12
    """

    n_frequencies: int = setting(integer(0, checks.MAX_FREQUENCIES), 12)

    def _place(self, begin: int, n_dims: int, offset: int, row_major: bool) -> list[Encoding]:
        return [TriangleWaveBasis(begin, n_dims, self.n_frequencies)]


@dataclass(frozen=True)
class OneBlobBasis(PerInput):
    """With `wrap` = g > 0, bin k's right edge is the left edge of bin k - k % g + (k + 1) % g, plus 1 in the last bin.

    That is what tiny-cuda-nn computes when it stores samples row by row. Zero gives the clean formula.
    """

    n_bins: int
    wrap: int

    @property
    def count(self) -> int:
        return self.n_bins

    @property
    def steepness(self) -> float:
        return self.n_bins

    def derivatives(self, x: np.ndarray) -> Derivatives:
        n, bins = self.n_bins, np.arange(self.n_bins)
        right = bins - bins % self.wrap + (bins + 1) % self.wrap if self.wrap else bins + 1
        edges = np.arange(n + 1) + n * np.arange(-1, 2)[:, None]  # In bins, for the blob and its two periodic images.
        u = edges.astype(x.dtype)[:, None, :, None] - n * x
        for order, images in enumerate(polynomial(BLOB_INTEGRAL, np.clip(u, -1, 1))):
            integral = (images * (np.abs(u) < 1) if order else images).sum(0) * float(-n) ** order
            columns = integral[:, right] - integral[:, :n]
            if self.wrap and not order:
                columns[:, -1] += 1
            yield columns

    def basis_type(self, source: Source) -> str:
        return source.template(BASES, "OneBlob", self.n_bins, self.wrap)


@dataclass(frozen=True, repr=False)
class OneBlob(QuirkyConfig):
    """An encoding that spreads each input over the nearest of `n_bins` bins, as a smooth one-hot code.

    The bins cover the range from 0 to 1, and wrap around. It gives `n_bins` features for each input, and has no
    parameters.

    Args:
        n_bins: The number of bins, a power of two up to 4,096.
        formulas: "clean", or "tcnn" or "tcnn_jit" to match a checkpoint that tiny-cuda-nn trained without or with its
            JIT fusion.
        n_dims_to_encode: Inside a `Composite`, how many inputs this encoding reads. None takes what the others leave.
        dims_to_encode_begin: Inside a `Composite`, the first input that it reads. By default the next one.

    Example:
        >>> cn.Field(2, encoding=cn.OneBlob(8)).n_output_dims
        16
    """

    n_bins: int = setting(power_of_two(4096), 16)

    def _place(self, begin: int, n_dims: int, offset: int, row_major: bool) -> list[Encoding]:
        wrap = min(self.n_bins, 32) if row_major and self.formulas == "tcnn" else 0
        return [OneBlobBasis(begin, n_dims, self.n_bins, wrap)]
