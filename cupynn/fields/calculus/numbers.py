"""The number types that a field is computed over. The choice of type is the choice of derivative."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import TypeVar

T = TypeVar("T")
Number = Sequence[T | None]  # One array for each component. None is a zero that is never stored or multiplied.


@dataclass(frozen=True)
class Algebra:
    """The reals, optionally extended to carry a Laplacian, and then by `duals` independent ε's with ε² = 0.

    With `slopes` = D > 0 the base has the components 1, e_1 … e_D, ω, where e_i·e_j = δ_ij·ω and ω·e_i = ω² = 0.
    Then f(x + Σ e_i·v_i) = f + Σ e_i·∂f/∂v_i + ω·½Δf. Each ε doubles the list: first the old components, then
    each of them times ε.
    """

    slopes: int = 0
    duals: int = 0

    @cached_property
    def base_size(self) -> int:
        return self.slopes + 2 if self.slopes else 1

    @cached_property
    def size(self) -> int:
        return self.base_size << self.duals

    @property
    def order(self) -> int:
        """The highest derivative that the type carries: a product of more non-real factors is zero."""
        return 2 * bool(self.slopes) + self.duals

    def with_epsilon(self) -> Algebra:
        return Algebra(self.slopes, self.duals + 1)

    def product(self, left: int, right: int) -> int | None:
        """The component that two components multiply to, or None for zero."""
        (left_set, a), (right_set, b) = divmod(left, self.base_size), divmod(right, self.base_size)
        if left_set & right_set or (a and b and (a != b or a > self.slopes)):
            return None
        return (left_set | right_set) * self.base_size + (self.slopes + 1 if a and b else a + b)

    def flip(self, component: int) -> int:
        """The one component whose product with this one is the last, or top, component."""
        subset, base = divmod(component, self.base_size)
        partner = base if 0 < base <= self.slopes else self.base_size - 1 - base
        return (subset ^ ((1 << self.duals) - 1)) * self.base_size + partner


REAL = Algebra()
