"""The activations. Each is one record in `ACTIVATIONS`, one twin here, and one struct in activations.cuh.

A twin yields the value and then the derivatives at real points, and stops if the rest are zero. None gives a NaN for a
finite input.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from itertools import count, islice
from math import log2, pi

import numpy as np
from numpy.polynomial import Polynomial

from cupynn.fields.calculus.jets import Derivatives, horner


def identity(x: np.ndarray, _: float) -> Derivatives:
    yield x
    yield np.ones((), x.dtype)


def relu(x: np.ndarray, _: float) -> Derivatives:
    yield _positive_part(x)
    yield (x > 0).astype(x.dtype)


def leaky_relu(x: np.ndarray, _: float) -> Derivatives:
    slope = np.maximum(x > 0, x.dtype.type(0.01))
    yield slope * x
    yield slope


def exponential(x: np.ndarray, _: float) -> Derivatives:
    value = np.exp(x)
    while True:
        yield value


def sine(x: np.ndarray, omega: float) -> Derivatives:
    largest = np.finfo(x.dtype).max
    angle = np.clip(omega * x, -largest, largest)
    yield (even := np.sin(angle))
    yield (odd := omega * np.cos(angle))
    while True:
        yield (even := -omega * omega * even)
        yield (odd := -omega * omega * odd)


def sigmoid(x: np.ndarray, _: float) -> Derivatives:
    return _logistic(x, 1.0)


def tanh(x: np.ndarray, _: float) -> Derivatives:
    yield np.tanh(x)
    for derivative in islice(_logistic(x, 2.0), 1, None):  # tanh x = 2σ(2x) - 1
        yield 2 * derivative


def softplus(x: np.ndarray, beta: float) -> Derivatives:
    yield _positive_part(x) + np.log1p(np.exp(-beta * np.abs(x))) * (1 / beta)
    yield from _logistic(x, beta)


def silu(x: np.ndarray, _: float) -> Derivatives:
    near = np.clip(x, -1e3, 1e3)  # Further out σ is flat in every precision, and ∞·0 would be NaN.
    logistic = _logistic(x, 1.0)
    previous = next(logistic)
    yield np.maximum(x, near) * previous
    for order, derivative in enumerate(logistic, 1):
        yield near * derivative + order * previous
        previous = derivative


def gelu(x: np.ndarray, _: float) -> Derivatives:
    """x·Φ(x), where Φ is the normal distribution function."""
    from scipy.special import ndtr  # SciPy is slow to import.

    near = np.clip(x, -1e3, 1e3)
    previous, current = ndtr(near), np.exp(-0.5 * near * near) * (2 * pi) ** -0.5
    yield np.maximum(x, near) * previous
    for order in count(1):  # Differentiate Φ″ = -x·Φ′ for the next one.
        yield near * current + order * previous
        previous, current = current, -near * current - (order - 1) * previous


def squareplus(x: np.ndarray, _: float) -> Derivatives:
    """(x + r)/2 with r² = x² + 0.04."""
    near = np.clip(x, -1e18, 1e18)  # Its square is finite in float32.
    square = near * near + 0.04
    root = np.sqrt(square)
    excess = 0.02 / (root + np.abs(near))  # (r - |x|)/2, without the cancellation.
    yield _positive_part(x) + excess
    yield (_positive_part(near) + excess) / root
    previous, current = np.zeros((), x.dtype), 0.02 / square / root
    for n in count():  # Differentiate r²·f‴ = -3x·f″, n times.
        yield current
        previous, current = current, (-(2 * n + 3) * near * current - n * (n + 2) * previous) / square


def _positive_part(x: np.ndarray) -> np.ndarray:
    return np.maximum(x, np.zeros(x.shape[-1:], x.dtype))  # Three times as fast as with a scalar.


def _logistic(x: np.ndarray, beta: float) -> Derivatives:
    """σ(βx). Each derivative is σ(βx)·σ(-βx), which keeps its digits in both tails, times a polynomial in σ."""
    rising = 1 / (1 + np.exp(-beta * x))
    yield rising
    slope = beta * rising / (1 + np.exp(beta * x))
    yield slope
    for order in count(2):
        yield slope * horner((_logistic_factor(order) * beta ** (order - 1)).coef.tolist(), rising)


@cache
def _logistic_factor(order: int) -> Polynomial:
    """σ⁽ⁿ⁾/σ′, as a polynomial in σ."""
    return Polynomial([1]) if order == 1 else (Polynomial([0, 1, -1]) * _logistic_factor(order - 1)).deriv()


def _always(value: float) -> Callable[[float], float]:
    return lambda _: value


@dataclass(frozen=True)
class ActivationKind:
    """Each function here takes the activation's parameter last. `cuda/half_range.py` uses the facts about range."""

    name: str  # In configs, and of its struct in kernels_cu/fields/activations.cuh.
    twin: Callable[[np.ndarray, float], Derivatives]
    bits_per_layer: Callable[[float], float]  # log₂ of how much a layer of Xavier weights flattens a slope.
    through_zero: bool = False  # Whether f(0) = 0, so that small inputs give small values.
    curvature: Callable[[float], float] = _always(1.0)  # The size of f″ beside f′.
    # Only for a ramp such as ReLU. A soft one is a parabola at the scale of the unit cube, so a start as a sphere
    # magnifies the cube by this much.
    magnification: Callable[[float], float] | None = None
    parameter: str | None = None  # Its name, if there is one. The struct is then a template.


# Small inputs see a smooth ramp's middle, where its slope is 1/2.
_KINDS = [
    ActivationKind("None", identity, _always(0.0), through_zero=True),
    ActivationKind("ReLU", relu, _always(0.5), through_zero=True, magnification=_always(1)),
    ActivationKind("LeakyReLU", leaky_relu, _always(0.5), through_zero=True, magnification=_always(1)),
    ActivationKind("Exponential", exponential, _always(0.0)),
    ActivationKind(
        "Sine",
        sine,
        lambda omega: max(-log2(omega), 0.0),
        through_zero=True,
        curvature=lambda omega: omega,
        parameter="omega",
    ),
    ActivationKind("Sigmoid", sigmoid, _always(2.0)),
    ActivationKind("SiLU", silu, _always(1.0), through_zero=True, magnification=_always(16)),
    ActivationKind("GELU", gelu, _always(1.0), through_zero=True, magnification=_always(16)),
    ActivationKind("Squareplus", squareplus, _always(1.0), magnification=_always(4)),
    ActivationKind(
        "Softplus",
        softplus,
        _always(1.0),
        curvature=lambda beta: beta / 4,
        magnification=lambda beta: min(max(40 / beta, 1), 40),
        parameter="beta",
    ),
    ActivationKind("Tanh", tanh, _always(0.25), through_zero=True),
]
ACTIVATIONS = {kind.name: kind for kind in _KINDS}
