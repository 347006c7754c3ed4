"""Values, gradients and Laplacians as calls of a field, for any array library that can record a call."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from functools import lru_cache
from typing import Any, Generic, TypeVar

from cupynn.common import checks
from cupynn.fields.calculus.numbers import REAL, Algebra
from cupynn.fields.call import MAX_SLOPES, Pass
from cupynn.fields.rule import Call
from cupynn.fields.spec.model import Model
from cupynn.runtime.kernel import ceil_div

A = TypeVar("A", bound=Any)


class Queries(ABC, Generic[A]):
    """One field at the points x, of shape (..., n_inputs). `x` and `params` have the model's dtype."""

    def __init__(self, model: Model, x: A, params: A) -> None:
        shape = tuple(x.shape)
        if not shape or shape[-1] != model.n_inputs:
            raise ValueError(f"expected points of shape (..., {model.n_inputs}), got {shape}")
        self.model, self.params, self.batch_shape = model, params, shape[:-1]
        self.x = x if len(shape) == 2 else x.reshape((math.prod(shape[:-1]), model.n_inputs))

    @abstractmethod
    def apply(self, call: Call, *inputs: A) -> Sequence[A]:
        """Runs the call and records it."""

    @abstractmethod
    def one_hot(self, index: int, width: int) -> A:
        """A constant of shape (len(self.x), width) whose rows share their memory."""

    @abstractmethod
    def stack(self, arrays: Sequence[A], axis: int) -> A: ...

    def value(self) -> A:
        return self._unflatten(self.apply(_evaluate(self.model, REAL, (0,), (0,)), self.x, self.params)[0])

    def value_and_grad(self, output: int | None) -> tuple[A, A]:
        y, grad = self._value_and_grad(self._checked_output(output))
        return self._unflatten(y), self._unflatten(grad)

    def value_grad_laplacian(self, output: int | None, axes: Iterable[int] | None) -> tuple[A, A, A]:
        output, axes = self._checked_output(output), self._checked_axes(axes)
        covers_all = len(axes) == self.model.n_inputs
        n_groups = ceil_div(len(axes), MAX_SLOPES)
        values, halves = [], []
        slopes: list[A] = []
        for group in range(n_groups):
            members = axes[group * len(axes) // n_groups : (group + 1) * len(axes) // n_groups]
            size = len(members) + 2
            wanted = tuple(range(size)) if covers_all else (size - 1,)
            call = _evaluate(self.model, Algebra(slopes=len(members)), wanted, tuple(range(size - 1)))
            directions = [self.one_hot(axis, self.model.n_inputs) for axis in members]
            parts = self.apply(call, self.x, *directions, self.params)
            values.append(parts[0])
            slopes += parts[1:-1]
            halves.append(_column(parts[-1], output))
        if covers_all:
            y, grad = values[0], self.stack([_column(slope, output) for slope in slopes], -1)
        else:
            y, grad = self._value_and_grad(output)
        return self._unflatten(y), self._unflatten(grad), self._unflatten(2 * sum(halves[1:], halves[0]))

    def _value_and_grad(self, output: int | None) -> tuple[A, A]:
        model = self.model
        if output is not None:
            y, grad = self.apply(_pullback(model), self.x, self.params, self.one_hot(output, model.n_outputs))
            return y, grad
        if 0 < model.n_outputs <= model.n_inputs:
            rows = [self._value_and_grad(index) for index in range(model.n_outputs)]
            return rows[0][0], self.stack([grad for _, grad in rows], 1)
        call = _evaluate(model, REAL.with_epsilon(), (0, 1), (0, 1))  # A pass for each input is then less work.
        columns = [
            self.apply(call, self.x, self.one_hot(axis, model.n_inputs), self.params) for axis in range(model.n_inputs)
        ]
        return columns[0][0], self.stack([slope for _, slope in columns], -1)

    def _unflatten(self, array: A) -> A:
        return array if len(self.batch_shape) == 1 else array.reshape((*self.batch_shape, *array.shape[1:]))

    def _checked_output(self, output: int | None) -> int | None:
        return None if output is None else _index("output", output, self.model.n_outputs)

    def _checked_axes(self, axes: Iterable[int] | None) -> Sequence[int]:
        if axes is None:
            return range(self.model.n_inputs)
        listed = list(axes) if isinstance(axes, Iterable) else [axes]
        checked = sorted({_index("each of axes", axis, self.model.n_inputs) for axis in listed})
        if not checked or len(checked) < len(listed):
            raise checks.refusal("axes", "one or more different inputs", listed)
        return checked


def _index(key: str, index: int, count: int) -> int:
    """Negative indices count from the end."""
    if type(index) is int and 0 <= index < count:
        return index
    if not count:
        raise checks.refusal(key, "None for a field without outputs", index)
    return checks.integer(-count, count - 1)(key, index) % count


def _column(array: A, output: int | None) -> A:
    if output is None:
        return array
    return array.reshape(array.shape[:1]) if array.shape[1] == 1 else array[:, output]  # A reshape reverses for free.


@lru_cache(maxsize=1024)
def _evaluate(model: Model, algebra: Algebra, y: tuple[int, ...], x: tuple[int, ...]) -> Call:
    return Call(Pass(model, algebra, y), x)


@lru_cache(maxsize=1024)
def _pullback(model: Model) -> Call:
    return Call(Pass(model, REAL, y=(0,), dx=(0,)), g=(0,))
