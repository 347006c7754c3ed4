"""Values and derivatives as requests of a field, for any array library that can record a primitive.

Each function takes the field's request for its values, and that request's inputs: the points, of shape
(..., n_inputs), then the parameters, then `max_level` if there is one, and then `count` if there is one.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from functools import lru_cache
from typing import Any, NamedTuple, TypeVar

from cupynn.common import checks
from cupynn.fields.calculus.numbers import REAL, Algebra
from cupynn.fields.primitive import FIELD
from cupynn.fields.request import MAX_SLOPES, Request
from cupynn.runtime.kernel import ceil_div
from cupynn.runtime.primitive import Primitive

A = TypeVar("A", bound=Any)

MOST_COUNTED = 2**31 - 1  # A count is an int32.
# An axis whose direction is this short gives its slope exactly, and adds only 1e-120 of its second derivative to a
# Laplacian. So one pass gives the whole gradient with the Laplacian over some axes. Only float64 has the range.
_SHORT = 2.0**-200


class Library(NamedTuple):
    """What is needed of our arrays or of PyTorch's."""

    apply: Callable[[Primitive, Request, Sequence[Any]], Sequence[Any]]
    one_hot: Callable[..., Any]  # From x, an index, a width and perhaps a value: constant rows, one for each of x's.
    stack: Callable[[Any, int], Any]
    broadcast_to: Callable[[Any, tuple[int, ...]], Any]


def value(library: Library, request: Request, x: A, *rest: A) -> A:
    return _like(x, library.apply(FIELD, request, (_rows(request, x), *rest))[0])


def value_and_grad(library: Library, request: Request, x: A, *rest: A, output: int | None) -> tuple[A, A]:
    y, grad = _value_and_grad(library, request, _rows(request, x), rest, _checked_output(request, output))
    return _like(x, y), _like(x, grad)


def value_grad_laplacian(
    library: Library, request: Request, x: A, *rest: A, output: int | None, axes: Iterable[int] | None
) -> tuple[A, A, A]:
    rows, n_inputs = _rows(request, x), request.model.n_inputs
    output, axes = _checked_output(request, output), _checked_axes(axes, n_inputs)
    covers_all = len(axes) == n_inputs
    if not covers_all and n_inputs <= MAX_SLOPES and request.model.dtype == "float64":
        y, grad, laplacian = _in_one_pass(library, request, rows, rest, output, axes)
        return _like(x, y), _like(x, grad), _like(x, laplacian)
    n_groups = ceil_div(len(axes), MAX_SLOPES)
    values, halves = [], []
    slopes: list[A] = []
    for group in range(n_groups):
        members = axes[group * len(axes) // n_groups : (group + 1) * len(axes) // n_groups]
        directions = [library.one_hot(rows, axis, n_inputs) for axis in members]
        parts = library.apply(FIELD, _laplacian(request, len(members), covers_all), (rows, *directions, *rest))
        values.append(parts[0])
        slopes += parts[1:-1]
        halves.append(_column(parts[-1], output))
    if covers_all:
        y, grad = values[0], library.stack([_column(slope, output) for slope in slopes], -1)
    else:
        y, grad = _value_and_grad(library, request, rows, rest, output)
    return _like(x, y), _like(x, grad), _like(x, 2 * sum(halves[1:], halves[0]))


def _in_one_pass(
    library: Library, request: Request, rows: A, rest: Sequence[A], output: int | None, axes: Sequence[int]
) -> tuple[A, A, A]:
    n_inputs = request.model.n_inputs
    lengths = [1.0 if axis in axes else _SHORT for axis in range(n_inputs)]
    directions = [library.one_hot(rows, axis, n_inputs, length) for axis, length in enumerate(lengths)]
    y, *slopes, half = library.apply(FIELD, _laplacian(request, n_inputs, True), (rows, *directions, *rest))
    grad = library.stack([_column(slope, output) / length for slope, length in zip(slopes, lengths, strict=True)], -1)
    return y, grad, 2 * _column(half, output)


def value_grad_hessian(library: Library, request: Request, x: A, *rest: A, output: int | None) -> tuple[A, A, A]:
    """Each point takes a row for each axis, and moves along that axis by ε. Its gradient's ε part is a Hessian's row.

    One row in the Laplacian's number type would give them all too. But training would then be of the third order,
    which leaves 16 bits, and one derivative fewer could be taken of the result.
    """
    points, output = _rows(request, x), _checked_output(request, output)
    (n_points, n_inputs), n_outputs = points.shape, request.model.n_outputs
    if not n_outputs:
        raise ValueError("this field has no outputs, so it has no Hessian")
    rows, (params, *constants) = _repeated(library, points, n_inputs), rest
    axes = library.stack([library.one_hot(points, axis, n_inputs) for axis in range(n_inputs)], 1).reshape(rows.shape)
    if request.levels_by_row:
        constants[0] = _repeated(library, constants[0], n_inputs)
    if request.has_count:
        if n_points * n_inputs > MOST_COUNTED:
            raise ValueError(f"with a count, a Hessian takes at most {MOST_COUNTED // n_inputs:,} points of this field")
        constants[-1] = constants[-1].clip(0, n_points) * n_inputs

    def of_output(index: int) -> list[A]:
        g = library.one_hot(rows, index, n_outputs)
        parts = library.apply(FIELD, _hessian_row(request), (rows, axes, params, g, *constants))
        y, grad, hessian = (part.reshape((n_points, n_inputs, part.shape[1])) for part in parts)
        return [y[:, 0], grad[:, 0], 0.5 * (hessian + hessian.mT)]  # Rounding alone would leave it unsymmetric.

    if output is None:
        values, grads, hessians = zip(*map(of_output, range(n_outputs)), strict=True)
        return _like(x, values[0]), _like(x, library.stack(grads, 1)), _like(x, library.stack(hessians, 1))
    y, grad, hessian = of_output(output)
    return _like(x, y), _like(x, grad), _like(x, hessian)


def _repeated(library: Library, rows: A, times: int) -> A:
    """The copies of a row are consecutive, so those in use still come first."""
    count, width = rows.shape
    return library.broadcast_to(rows[:, None], (count, times, width)).reshape((count * times, width))


def _value_and_grad(library: Library, request: Request, x: A, rest: Sequence[A], output: int | None) -> tuple[A, A]:
    n_inputs, n_outputs = request.model.n_inputs, request.model.n_outputs
    if output is not None:
        g = library.one_hot(x, output, n_outputs)
        y, grad = library.apply(FIELD, pullback(request), (x, rest[0], g, *rest[1:]))
        return y, grad
    if 0 < n_outputs <= n_inputs:
        by_output = [_value_and_grad(library, request, x, rest, index) for index in range(n_outputs)]
        return by_output[0][0], library.stack([grad for _, grad in by_output], 1)
    directions = [library.one_hot(x, axis, n_inputs) for axis in range(n_inputs)]  # A pass for each is less work.
    by_input = [library.apply(FIELD, _slope(request), (x, direction, *rest)) for direction in directions]
    return by_input[0][0], library.stack([slope for _, slope in by_input], -1)


@lru_cache(maxsize=1024)
def counted(request: Request) -> Request:
    return replace(request, has_count=True)


@lru_cache(maxsize=1024)
def with_levels_by_row(request: Request) -> Request:
    if not request.has_max_level:
        raise ValueError("this field has no grid, so it takes no max_level")
    return replace(request, levels_by_row=True)


def level_column(x: A, levels: A, broadcast_to: Callable[[A, tuple[int, ...]], A]) -> A:
    """A query's `max_level`, with a row for each of the points `x`."""
    points, found = tuple(x.shape[:-1]), tuple(levels.shape)
    if found not in ((), points, (*points, 1)):
        raise ValueError(
            f"expected a max_level that is one number, or of shape {points} or {(*points, 1)}, got {found}"
        )
    column = math.prod(points), 1
    return levels.reshape(column) if found else broadcast_to(levels, column)


def checked_count(count: object) -> int:
    return checks.integer(0, MOST_COUNTED)("count", count)


@lru_cache(maxsize=1024)
def pullback(request: Request) -> Request:
    return replace(request, dx=(0,), g=(0,))


@lru_cache(maxsize=1024)
def _slope(request: Request) -> Request:
    return replace(request, algebra=REAL.with_epsilon(), y=(0, 1), x=(0, 1))


@lru_cache(maxsize=1024)
def _hessian_row(request: Request) -> Request:
    return replace(request, algebra=REAL.with_epsilon(), x=(0, 1), dx=(0, 1), g=(0,))


@lru_cache(maxsize=1024)
def _laplacian(request: Request, n_axes: int, with_slopes: bool) -> Request:
    parts = tuple(range(n_axes + 2))
    return replace(request, algebra=Algebra(slopes=n_axes), y=parts if with_slopes else parts[-1:], x=parts[:-1])


def _rows(request: Request, x: A) -> A:
    shape, n_inputs = x.shape, request.model.n_inputs
    if not shape or shape[-1] != n_inputs:
        raise ValueError(f"expected points of shape (..., {n_inputs}), got {tuple(shape)}")
    return x if len(shape) == 2 else x.reshape((math.prod(shape[:-1]), n_inputs))


def _like(x: A, rows: A) -> A:
    """With the leading axes of the points `x`."""
    return rows if len(x.shape) == 2 else rows.reshape((*x.shape[:-1], *rows.shape[1:]))


def _checked_output(request: Request, output: int | None) -> int | None:
    return None if output is None else _index("output", output, request.model.n_outputs)


def _checked_axes(axes: Iterable[int] | None, n_inputs: int) -> Sequence[int]:
    if axes is None:
        return range(n_inputs)
    listed = list(axes) if isinstance(axes, Iterable) else [axes]
    checked = sorted({_index("each of axes", axis, n_inputs) for axis in listed})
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
