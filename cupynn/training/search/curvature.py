"""Estimates of the inverse Hessian, learnt from steps and from the changes of the gradient over them.

Their state starts as zeros, and every choice is made on the device. So a call takes the same launches whatever it does.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple, Protocol

import numpy as np

import cupynn.autodiff as ad
from cupynn.autodiff import Array
from cupynn.runtime.device import Shape

Keep = Callable[[str, Shape, np.dtype], Array]

_FLOAT64 = np.dtype("float64")
_ELEMENTS_AT_ONCE = 2**22  # Of the dense matrix, so that its update needs no second one.


class Pair(NamedTuple):
    """In float64. If it is not to be learnt, its values are still finite, and `curvature` is positive."""

    step: Array
    change: Array  # Of the gradient.
    curvature: Array  # The product of those two.
    expected: Array  # The curvature that the estimate would give that step.


class Estimate(Protocol):
    def times(self, vector: Array) -> Array:
        """It means nothing before the first pair."""

    def learn(self, pair: Pair, learns: Array, is_first: Array) -> None:
        """A first pair replaces all that was learnt before."""


class Dense:
    def __init__(self, size: int, self_scaled: bool, keep: Keep) -> None:
        self.matrix, self.self_scaled = keep("inverse_hessian", (size, size), _FLOAT64), self_scaled

    def times(self, vector: Array) -> Array:
        return self.matrix @ vector

    def learn(self, pair: Pair, learns: Array, is_first: Array) -> None:
        step, change, curvature, expected = pair
        size, restarts = len(step), learns & is_first
        start = curvature / (change @ change)  # The multiple of the identity that a first pair updates.
        image = ad.where(is_first, start * change, self.times(change))
        weight = change @ image
        learns = learns & (weight > 0)
        expected = ad.where(is_first, (step @ step) / start, expected)
        scale, share = _self_scaling(expected / curvature, weight / curvature, size) if self.self_scaled else (1.0, 1.0)
        vectors = ad.stack([image, step / curvature - image / weight, step])
        factors = ad.stack([-scale / weight, scale * share * weight, 1 / curvature])[:, None]
        left, right = ad.where(learns, factors * vectors, 0).T, ad.where(learns, vectors, 0)
        scale, places = ad.where(learns, scale * ad.ones_like(weight), 1), ad.arange(size, device=step.device)
        for first in range(0, size, count := max(1, _ELEMENTS_AT_ONCE // size)):
            rows = slice(first, first + count)
            old = ad.where(restarts, start * (places[rows, None] == places), self.matrix[rows])
            self.matrix[rows] = scale * old + left[rows] @ right


def _self_scaling(b: Array, h: Array, size: int) -> tuple[Array, Array]:
    """The factor 1 / τ of the old matrix, and the Broyden parameter φ, in the notation of Urbán et al. (2025)."""
    a = ad.maximum(b * h - 1, 1e-14)
    least = ad.clip(h / ((1 + a) * (1 + ad.sqrt(a / (1 + a)))), 1e-12, 1)  # h (1 - √(a / (1 + a))), without cancelling.
    theta = ad.maximum((least - 1) / a, ad.minimum(1 / least, (1 - b) / b))
    sigma, rho = 1 + theta * a, ad.minimum(1 / b, 1)
    root = sigma ** (1 / (1 - max(size, 2)))
    tau = ad.where(theta <= 0, ad.minimum(rho * root, sigma), rho * ad.minimum(root, 1 / theta))
    return 1 / tau, (1 - theta) / sigma


class Limited:
    """The compact form of Byrd, Nocedal and Schnabel (1994), which takes six products, whatever the number of pairs.

    It needs the inverse of the triangle of products of a step with the same or a later change. A new pair adds a column
    to that inverse, and leaving out the oldest removes a row. So the pairs can lie in a ring, and nothing is solved.
    """

    def __init__(self, size: int, n_pairs: int, dtype: np.dtype, keep: Keep) -> None:
        self.steps, self.changes = (keep(name, (n_pairs, size), dtype) for name in ("steps", "changes"))
        self.inverse = keep("inverse_products", (n_pairs, n_pairs), _FLOAT64)
        self.scale, self.slot = keep("scale", (1,), _FLOAT64), keep("slot", (1,), np.dtype("int64"))

    def times(self, vector: Array) -> Array:
        first = self.inverse @ _product(self.steps, vector)
        rest = self.scale * (vector - _product(self.changes.T, first))
        return rest + _product(self.steps.T, (first - _product(self.changes, rest)) @ self.inverse)

    def learn(self, pair: Pair, learns: Array, is_first: Array) -> None:
        # Both are scaled so that their product is 1, which keeps small ones from underflowing in float32.
        step, change = (vector / ad.sqrt(pair.curvature) for vector in pair[:2])
        is_new = ad.arange(len(self.steps), device=step.device) == self.slot
        kept = ad.where(is_first | is_new[:, None] | is_new, 0, self.inverse)
        column = ad.where(is_new, 1, -(kept @ _product(self.steps, change)))
        self.inverse[...] = ad.where(learns, ad.where(is_new, column[:, None], kept), self.inverse)
        self.scale[...] = ad.where(learns, 1 / (change @ change), self.scale)
        for ring, vector in (self.steps, step), (self.changes, change):
            ring[self.slot] = ad.where(learns, vector, ring[self.slot]).astype(ring.dtype)
        self.slot[...] = (self.slot + learns) % len(self.steps)


def _product(matrix: Array, vector: Array) -> Array:
    return (matrix @ vector.astype(matrix.dtype)).astype(_FLOAT64)
