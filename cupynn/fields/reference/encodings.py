"""Each encoding is one function, which returns its features and what to do with their gradient."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import cache, reduce
from itertools import count, pairwise
from operator import add, mul
from typing import Any

import numpy as np
from numpy.polynomial import Legendre, Polynomial

from cupynn.fields.calculus.jets import Derivatives, Jet, Series, concatenate, polynomial
from cupynn.fields.reference.activations import sine
from cupynn.fields.reference.chunk import Chunk, Pullback
from cupynn.fields.reference.grid import grid
from cupynn.fields.spec import model

Encoded = tuple[Jet, Pullback]
BLOB_INTEGRAL = np.array([8, 15, 0, -10, 0, 3]) / 16  # The coefficients of OneBlob's C(u), for |u| ≤ 1.


def encode(node: model.Encoding, chunk: Chunk) -> Encoded:
    """The features are (node.width, rows)."""
    features, pull = ENCODINGS[type(node)](node, chunk)
    return features.broadcast(node.width, chunk.rows), pull


def _each_input(derivatives: Callable[[Any, np.ndarray], Derivatives]) -> Callable[[Any, Chunk], Encoded]:
    """Makes an encoding of a function from x (n_dims, 1, rows) to the derivatives of (n_dims, columns, rows)."""

    def encoding(node: Any, chunk: Chunk) -> Encoded:
        x = chunk.x[node.begin : node.begin + node.n_dims, None]
        series = Series(derivatives(node, x.real), x)
        features = series.value()

        def pull(g: Jet) -> None:
            if chunk.dx:
                terms = g.reshape(*features.real.shape).product(series.slope(), np.multiply, chunk.dx)
                chunk.add_dx(node.begin, terms.sum(1))

        return features.reshape(node.width, chunk.rows), pull

    return encoding


@_each_input
def identity(node: model.Identity, x: np.ndarray) -> Derivatives:
    return polynomial(np.array([node.offset, node.scale]), x)


@_each_input
def frequency(node: model.Frequency, x: np.ndarray) -> Derivatives:
    octaves = np.exp2(np.arange(node.n_frequencies)).astype(x.dtype)[:, None]
    half_turns = x * octaves
    half_turns -= 2 * np.rint(half_turns / 2)  # Exact, so high octaves are as accurate as low ones.
    for order, (value, slope) in enumerate(pairwise(sine(half_turns, math.pi))):
        pairs = np.stack([value, slope / math.pi], axis=2) * octaves[..., None] ** order
        yield pairs.reshape(node.n_dims, 2 * node.n_frequencies, x.shape[-1])


@_each_input
def triangle_wave(node: model.TriangleWave, x: np.ndarray) -> Derivatives:
    k = np.arange(node.n_frequencies)[:, None]
    rate = np.exp2(k - 1).astype(x.dtype)
    turns = rate * x  # Exact. Whole turns go first, so that adding the phase loses nothing at high octaves.
    phase = turns - np.floor(turns) + (k % 4 / 4).astype(x.dtype)
    phase -= np.floor(phase)
    yield 4 * np.abs(phase - 0.5) - 1
    yield np.copysign(4 * rate, phase - 0.5)


@_each_input
def one_blob(node: model.OneBlob, x: np.ndarray) -> Derivatives:
    n, bins = node.n_bins, np.arange(node.n_bins)
    right = bins - bins % node.wrap + (bins + 1) % node.wrap if node.wrap else bins + 1
    edges = np.arange(n + 1) + n * np.arange(-1, 2)[:, None]  # In bins, for the blob and its two periodic images.
    u = edges.astype(x.dtype)[:, None, :, None] - n * x
    for order, images in enumerate(polynomial(BLOB_INTEGRAL, np.clip(u, -1, 1))):
        integral = (images * (np.abs(u) < 1) if order else images).sum(0) * float(-n) ** order
        columns = integral[:, right] - integral[:, :n]
        if node.wrap and not order:
            columns[:, -1] += 1
        yield columns


def spherical_harmonics(node: model.SphericalHarmonics, chunk: Chunk) -> Encoded:
    """Each column is a polynomial in z times the real part of a polynomial in w = x + iy."""
    point = chunk.x[node.begin : node.begin + 3] * 2.0
    point += Jet(point.ring, {0: np.array(-1, point.real.dtype)})
    z, w = point[2], point[0] + point[1].map(lambda part: 1j * part)
    in_z, in_w = _harmonic_coefficients(node.degree)
    polar, azimuthal = Series(polynomial(in_z, z.real), z), Series(polynomial(in_w, w.real), w)
    height, around = polar.value(), azimuthal.value().map(np.real)

    def pull(g: Jet) -> None:
        if chunk.dx:
            d_w = (g * height * azimuthal.slope()).sum(0, keepdims=True)
            d_z = (g * around * polar.slope()).sum(0, keepdims=True)
            for axis, gradient in enumerate([d_w.map(np.real) * 2.0, d_w.map(np.imag) * -2.0, d_z * 2.0]):
                chunk.add_dx(node.begin + axis, gradient)

    return height * around, pull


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


def constant(node: model.Constant, chunk: Chunk) -> Encoded:
    return Jet(chunk.x.ring, {0: np.full((node.width, chunk.rows), node.value, chunk.x.real.dtype)}), lambda g: None


def concatenation(node: model.Concatenation, chunk: Chunk) -> Encoded:
    if not node.children:
        return constant(model.Constant(0, 0.0), chunk)
    features, pulls = zip(*(encode(child, chunk) for child in node.children), strict=True)

    def pull(g: Jet) -> None:
        for child, pull_child in zip(node.children, pulls, strict=True):
            pull_child(g[: child.width])
            g = g[child.width :]

    return concatenate(chunk.x.ring, features), pull


def reduction(node: model.Reduction, chunk: Chunk) -> Encoded:
    features, pulls = zip(*(encode(child, chunk) for child in node.children), strict=True)
    is_sum = node.operation == "Sum"

    def pull(g: Jet) -> None:
        for index, pull_child in enumerate(pulls):
            pull_child(g if is_sum else reduce(mul, features[:index] + features[index + 1 :], g))

    return reduce(add if is_sum else mul, features), pull


ENCODINGS: dict[type, Callable[[Any, Chunk], Encoded]] = {
    model.Grid: grid,
    model.Identity: identity,
    model.Frequency: frequency,
    model.TriangleWave: triangle_wave,
    model.OneBlob: one_blob,
    model.SphericalHarmonics: spherical_harmonics,
    model.Constant: constant,
    model.Concatenation: concatenation,
    model.Reduction: reduction,
}
