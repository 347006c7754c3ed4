"""Real spherical harmonics of a direction."""

from __future__ import annotations

import math
from dataclasses import dataclass
from functools import cache
from itertools import count

import numpy as np
from numpy.polynomial import Legendre, Polynomial

from cupynn.common.checks import integer
from cupynn.common.config import setting
from cupynn.fields.calculus.chunk import Chunk
from cupynn.fields.calculus.jets import Jet, Series, polynomial
from cupynn.fields.encodings.base import Constant, Encoded, Encoding, QuirkyConfig
from cupynn.runtime.source import Source


@dataclass(frozen=True)
class Harmonics(Encoding):
    begin: int
    degree: int

    @property
    def width(self) -> int:
        return self.degree**2

    @property
    def steepness(self) -> float:
        return self.degree**2

    def twin(self, chunk: Chunk) -> Encoded:
        """Each column is a polynomial in z times the real part of a polynomial in w = x + iy."""
        point = chunk.x[self.begin : self.begin + 3] * 2.0
        point += Jet(point.ring, {0: np.array(-1, point.real.dtype)})
        z, w = point[2], point[0] + point[1].map(lambda part: 1j * part)
        in_z, in_w = _harmonic_coefficients(self.degree)
        polar, azimuthal = Series(polynomial(in_z, z.real), z), Series(polynomial(in_w, w.real), w)
        height, around = polar.value(), azimuthal.value().map(np.real)

        def pull(g: Jet) -> None:
            if chunk.dx:
                d_w = (g * height * azimuthal.slope()).sum(0, keepdims=True)
                d_z = (g * around * polar.slope()).sum(0, keepdims=True)
                for axis, gradient in enumerate([d_w.map(np.real) * 2.0, d_w.map(np.imag) * -2.0, d_z * 2.0]):
                    chunk.add_dx(self.begin + axis, gradient)

        return height * around, pull

    def cuda_type(self, source: Source) -> str:
        source.include("fields/encodings/harmonics.cuh")
        bands, firsts, steps = range(self.degree), source.fresh_name("FIRST_BANDS"), source.fresh_name("STEPS")
        source.table("Real", firsts, [[_first_band(order)] for order in bands])
        source.table("LegendreStep", steps, [_legendre_step(band, order) for band in bands for order in bands])
        settings = source.settings(
            f"static DEVICE Real first_band(int order) {{ return {firsts}[order]; }}",
            f"static DEVICE LegendreStep step(int band, int order) {{ return {steps}[band * DEGREE + order]; }}",
            BEGIN=self.begin,
            DEGREE=self.degree,
        )
        return f"SphericalHarmonics<{settings}>"


def _first_band(order: int) -> float:
    """The factor of the azimuthal part in the lowest band that has this order."""
    squared = math.prod((2 * lower + 3) / (2 * lower + 2) for lower in range(order)) / (4 * math.pi)
    return (-1) ** order * math.sqrt(2 * squared if order else squared)


def _legendre_step(band: int, order: int) -> tuple[float, float]:
    """As `LegendreStep`."""
    own, next_one = (
        math.sqrt((each**2 - order**2) / (4 * each**2 - 1)) if each > order else 0 for each in (band, band + 1)
    )
    return (1 / next_one, own / next_one) if next_one else (0.0, 0.0)


@cache
def _harmonic_coefficients(degree: int) -> tuple[np.ndarray, np.ndarray]:
    in_z, in_w = np.zeros((degree, degree**2, 1)), np.zeros((degree, degree**2, 1), complex)
    columns = count()
    for band in range(degree):
        for m in range(-band, band + 1):
            a, column = abs(m), next(columns)
            norm = math.sqrt((2 * band + 1) / (4 * math.pi) * math.factorial(band - a) / math.factorial(band + a))
            legendre = Legendre.basis(band).convert(kind=Polynomial).deriv(a)
            in_z[: band - a + 1, column, 0] = (-1) ** a * norm * legendre.coef
            in_w[a, column] = 1 if m == 0 else math.sqrt(2) * (1 if m > 0 else -1j)
    return in_z, in_w


@dataclass(frozen=True, repr=False)
class SphericalHarmonics(QuirkyConfig):
    """An encoding of a direction into its `degree`² real spherical harmonics. It has no parameters.

    It reads three inputs x, and takes 2x - 1 as the direction, without normalising it. So for a unit vector d, pass
    (d + 1) / 2.

    Args:
        degree: The number of bands, from 1 to 8.
        formulas: "clean", or "tcnn" or "tcnn_jit" to match a checkpoint that tiny-cuda-nn trained without or with its
            JIT fusion.
        n_dims_to_encode: Inside a `Composite`, how many inputs this encoding reads. None takes what the others leave.
        dims_to_encode_begin: Inside a `Composite`, the first input that it reads. By default the next one.

    Example:
        >>> direction = cn.asarray([0.0, 0.0, 1.0])
        >>> cn.Field(3, encoding=cn.SphericalHarmonics(3))((direction + 1) / 2).shape
        (9,)
    """

    degree: int = setting(integer(1, 8), 4)

    _prefers_rows = False

    def _place(self, begin: int, n_dims: int, offset: int, row_major: bool) -> list[Encoding]:
        if n_dims != 3:
            raise ValueError(f"SphericalHarmonics takes 3 inputs, got {n_dims}")
        return [Harmonics(begin, self.degree)]

    def _padded(self, encodings: list[Encoding], columns: int) -> list[Encoding]:
        return [Constant(columns, 1.0), *encodings] if self.formulas == "tcnn" else super()._padded(encodings, columns)
