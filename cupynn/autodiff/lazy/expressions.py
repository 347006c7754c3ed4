"""Values that have not been computed. Their operands are arrays, which may be pending in turn."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any

import numpy as np

from cupynn.autodiff import dtypes
from cupynn.autodiff.array import Array, promise
from cupynn.autodiff.views import Slicing, View
from cupynn.runtime.device import Device, Shape


@dataclass(frozen=True, eq=False)
class Function:
    """A scalar function on both back ends. `cuda` is an expression in {0}, {1} and so on."""

    numpy: Callable[..., Any]
    cuda: str


ADD = Function(np.add, "plus({0}, {1})")


@cache
def cast(dtype: np.dtype) -> Function:
    return Function(lambda values: values.astype(dtype), "{0}")


@dataclass(frozen=True, eq=False)
class Reduction:
    """`cuda` names a struct in arrays/reductions.cuh, and `pair` does the same for two values."""

    numpy: np.ufunc
    cuda: str
    pair: Function


SUM = Reduction(np.add, "Sum", ADD)
MAX = Reduction(np.maximum, "Max", Function(np.maximum, "largest({0}, {1})"))
MIN = Reduction(np.minimum, "Min", Function(np.minimum, "smallest({0}, {1})"))


class Expression:
    __slots__ = ("most_steps", "operands", "steps")

    operands: Sequence[Array]
    most_steps: int  # Of the kernel that would compute it. It is quick to find, but may count a shared step twice.
    steps: frozenset[object] | None  # A token for each step, once an exact count has been needed.

    def __init__(self, operands: Sequence[Array]) -> None:
        self.operands, self.most_steps, self.steps = operands, 1, None


class Constant(Expression):
    """The same number everywhere. Kernels take it as an argument."""

    __slots__ = ("value",)

    def __init__(self, value: np.generic) -> None:
        self.operands, self.most_steps, self.steps, self.value = (), 1, None, value


class Applied(Expression):
    """A function of operands that broadcast."""

    __slots__ = ("function",)

    def __init__(self, function: Function, operands: Sequence[Array]) -> None:
        self.operands, self.most_steps, self.steps, self.function = operands, 1, None, function


class Viewed(Expression):
    """A view of one pending operand. Once computed, it shares that operand's memory like any other view."""

    __slots__ = ("view",)

    def __init__(self, view: View, base: Array) -> None:
        self.operands, self.most_steps, self.steps, self.view = (base,), 1, None, view


class Gathered(Expression):
    """`operands[0][operands[1:]]`. The indices end in unit axes, so that they broadcast to the result."""

    __slots__ = ()


class Assembled(Expression):
    """Zeros, with each operand added to its region. A region of None is the whole, and can only come first."""

    __slots__ = ("regions",)

    def __init__(self, regions: Sequence[Slicing | None], pieces: Sequence[Array]) -> None:
        super().__init__(pieces)
        self.regions = regions


def constant(value: Any, shape: Shape, dtype: np.dtype, device: Device) -> Array:
    """An operand that takes no memory."""
    return promise(shape, dtype, device, Constant(dtypes.scalar(value, dtype)))


def underlying(array: Array) -> Array:
    """The array that a pending view looks at. Any other array is its own."""
    while type(array._pending) is Viewed:
        array = array._pending.operands[0]
    return array
