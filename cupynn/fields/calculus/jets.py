"""Arrays of numbers from an `Algebra`, and scalar functions of them."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cache
from itertools import islice
from typing import Any

import numpy as np

from cupynn.fields.calculus.numbers import Algebra

# f, f′, f″ … at real points. It ends where all the rest are zero.
Derivatives = Iterator[np.ndarray]
Bilinear = Callable[[np.ndarray, np.ndarray], np.ndarray]


@dataclass(frozen=True)
class Ring:
    """The part of an algebra that some wanted components depend on. Nothing outside it is ever computed."""

    components: frozenset[int]
    products: dict[tuple[int, int], int]
    order: int


@cache
def ring_for(algebra: Algebra, wanted: frozenset[int]) -> Ring:
    every = range(algebra.size)
    table = {(i, j): k for i in every for j in every if (k := algebra.product(i, j)) is not None}
    components = frozenset(i for (i, _), k in table.items() if k in wanted)
    return Ring(components, {pair: k for pair, k in table.items() if k in components}, algebra.order)


@dataclass(frozen=True, slots=True)
class Jet:
    """One array for each component that is not zero. Jets share arrays, so nothing writes to them."""

    ring: Ring
    parts: dict[int, np.ndarray]

    @staticmethod
    def of(ring: Ring, number: Sequence[np.ndarray | None]) -> Jet:
        return Jet(ring, {k: part for k, part in enumerate(number) if part is not None and k in ring.components})

    @property
    def real(self) -> np.ndarray:
        return self.parts[0]

    @property
    def nilpotent(self) -> Jet:
        """Everything but the real part."""
        return Jet(self.ring, {k: part for k, part in self.parts.items() if k})

    def only(self, components: Collection[int]) -> Jet:
        return Jet(self.ring, {k: part for k, part in self.parts.items() if k in components})

    def map(self, linear: Callable[[np.ndarray], np.ndarray]) -> Jet:
        return Jet(self.ring, {k: linear(part) for k, part in self.parts.items()})

    def __getitem__(self, index: Any) -> Jet:
        return self.map(lambda part: part[index])

    def reshape(self, *shape: int) -> Jet:
        return self.map(lambda part: part.reshape(shape))

    def sum(self, axis: int | tuple[int, ...], keepdims: bool = False) -> Jet:
        return self.map(lambda part: part.sum(axis, keepdims=keepdims))

    def broadcast(self, *shape: int) -> Jet:
        return self.map(lambda part: part if part.shape == shape else np.broadcast_to(part, shape))

    def __add__(self, other: Jet) -> Jet:
        parts = dict(self.parts)
        for k, part in other.parts.items():
            parts[k] = parts[k] + part if k in parts else part
        return Jet(self.ring, parts)

    def __mul__(self, other: Jet | np.ndarray | float) -> Jet:
        return self.product(other, np.multiply) if isinstance(other, Jet) else self.map(lambda part: part * other)

    def product(self, other: Jet, bilinear: Bilinear, wanted: Collection[int] | None = None) -> Jet:
        """Extends any product of real arrays to jets. `bilinear` must return a new array."""
        parts: dict[int, np.ndarray] = {}
        for i, left in self.parts.items():
            for j, right in other.parts.items():
                k = self.ring.products.get((i, j))
                if k is None or (wanted is not None and k not in wanted):
                    continue
                term = bilinear(left, right)
                if k in parts:
                    term = np.add(term, parts[k], out=term if term.shape == parts[k].shape else None)
                parts[k] = term
        return Jet(self.ring, parts)


def concatenate(ring: Ring, jets: Sequence[Jet], axis: int = 0) -> Jet:
    """Each jet must have a real part, which gives the shape of its missing components."""
    if len(jets) == 1:
        return jets[0]
    present = sorted({k for jet in jets for k in jet.parts})
    blocks = {k: [jet.parts[k] if k in jet.parts else np.zeros_like(jet.real) for jet in jets] for k in present}
    return Jet(ring, {k: np.concatenate(arrays, axis) for k, arrays in blocks.items()})


class Series:
    """A scalar function at a + n, by its Taylor series about the real point a. It ends because n is nilpotent."""

    def __init__(self, derivatives: Iterable[np.ndarray], argument: Jet) -> None:
        self._source = iter(derivatives)
        self._derivatives: list[np.ndarray] = []
        self._terms = [argument.nilpotent]  # n, n²/2!, n³/3! …

    def value(self) -> Jet:
        return self._sum(0)

    def slope(self) -> Jet:
        return self._sum(1)

    def _sum(self, first: int) -> Jet:
        ring = self._terms[0].ring
        if not self._has_derivative(first):
            return Jet(ring, {})
        total = Jet(ring, {0: self._derivatives[first]})
        for power in range(1, ring.order + 1):
            if not self._terms[0].parts or not self._has_derivative(first + power):
                break
            total += self._term(power) * self._derivatives[first + power]
        return total

    def _has_derivative(self, order: int) -> bool:
        self._derivatives += islice(self._source, max(order + 1 - len(self._derivatives), 0))
        return order < len(self._derivatives)

    def _term(self, power: int) -> Jet:
        if power > len(self._terms):
            self._terms.append(self._term(power - 1) * self._terms[0] * (1 / power))
        return self._terms[power - 1]


def polynomial(coefficients: np.ndarray, x: np.ndarray) -> Derivatives:
    """Σ coefficients[k]·x^k. Each coefficient is an array that broadcasts against `x`."""
    terms = list(coefficients.astype(x.dtype))
    while terms:
        yield horner(terms, x)
        terms = [k * term for k, term in enumerate(terms) if k]


def horner(coefficients: Sequence[Any], x: np.ndarray) -> np.ndarray:
    value = coefficients[-1]
    for coefficient in coefficients[-2::-1]:
        value = value * x
        value += coefficient
    return value
