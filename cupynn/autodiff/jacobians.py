"""Whole matrices of derivatives, from one run of a function and one batched walk over its tape."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

from cupynn.autodiff.array import Array
from cupynn.autodiff.batching import vectorised
from cupynn.autodiff.ops import creation, shapes
from cupynn.autodiff.tape import Arrays
from cupynn.autodiff.transforms import Function, Recording, filled, record
from cupynn.common import trees

_FEW_OUTPUTS = 64  # Up to so many, a row for each costs little, and needs no derivative of the backward pass.


def _rows(pull: Callable[[list[Any]], Arrays], ends: Arrays) -> list[list[Array]]:
    """For each of `ends`, what the linear map `pull` makes of all its unit arrays, which lie along leading axes."""
    blocks = []
    for position, end in enumerate(ends):
        units = creation.eye(end.size, dtype=end.dtype, device=end.device).reshape(end.size, *end.shape)

        def pull_one(unit: Array, position: int = position) -> Arrays:
            return pull([unit if other == position else None for other in range(len(ends))])

        blocks.append([x.reshape((*end.shape, *x.shape[1:])) for x in vectorised(pull_one, end.size, [units], [True])])
    return blocks


def _blocks(recording: Recording) -> list[list[Array]]:
    """By output and then by input."""
    inputs, outputs = recording.inputs, recording.outputs

    def pull(cotangents: Sequence[Any]) -> Arrays:
        return filled(inputs, recording.pull(cotangents, release=False))

    if sum(y.size for y in outputs) <= max(sum(x.size for x in inputs), _FEW_OUTPUTS):
        return _rows(pull, outputs)
    # The backward pass is linear in its cotangents, so its own backward pass gives a column for each input.
    zeros = [creation.zeros_like(y) for y in outputs]
    transposed = Recording(pull, zeros, zeros)
    columns = _rows(lambda tangents: filled(outputs, transposed.pull(tangents, release=False)), inputs)
    return [
        [shapes.moveaxis(block[at], range(x.ndim), range(-x.ndim, 0)) for x, block in zip(inputs, columns, strict=True)]
        for at in range(len(outputs))
    ]


def jacobian(function: Function, argnums: int | Sequence[int] = 0, has_aux: bool = False) -> Function:
    """Makes a function that returns the derivative of every result of `function` in every element of an argument.

    For one small Jacobian at each of many points, write `function` for one point and use `vmap(jacobian(function))`.

    Args:
        function: Returns a float array, or nested dicts, tuples and lists of them.
        argnums: The position of the argument to differentiate. A sequence of positions gives a tuple of Jacobians.
        has_aux: Whether `function` returns `(result, aux)`, where `aux` is anything else that you want back.

    Returns:
        A function with the same arguments, which returns an array whose shape is the result's and then the argument's,
        or `(jacobian, aux)` with `has_aux`. For nested values, each array of the result holds the argument's structure.

    Example:
        >>> cn.jacobian(lambda x: x * x[0])(cn.asarray([2.0, 3.0])).tolist()
        [[4.0, 0.0], [3.0, 2.0]]
    """

    @functools.wraps(function, updated=())
    def differentiated(*args: Any, **kwargs: Any) -> Any:
        recording = record(function, argnums, has_aux, args, kwargs)
        for y in recording.outputs:
            if y.dtype.kind != "f":
                raise TypeError(f"a Jacobian needs a function that returns floats, got {y.dtype}")
        rows = [trees.unflatten(recording.layout, row) for row in _blocks(recording)]
        result = trees.rebuild(recording.value, rows if isinstance(argnums, Sequence) else [row[0] for row in rows])
        return (result, *recording.aux) if has_aux else result

    return differentiated


def hessian(function: Function, argnums: int | Sequence[int] = 0, has_aux: bool = False) -> Function:
    """Makes a function that returns all second derivatives of `function`. It is the `jacobian` of the `jacobian`.

    Args:
        function: Returns a float array, usually a scalar.
        argnums: The position of the argument to differentiate. A sequence of positions gives tuples of tuples.
        has_aux: Whether `function` returns `(result, aux)`, where `aux` is anything else that you want back.

    Returns:
        A function with the same arguments, which returns an array whose shape is the result's and then the argument's
        twice, or `(hessian, aux)` with `has_aux`.

    Example:
        >>> cn.hessian(lambda x: x[0] ** 2 * x[1])(cn.asarray([2.0, 3.0])).tolist()
        [[6.0, 4.0], [4.0, 0.0]]
    """
    return jacobian(jacobian(function, argnums, has_aux), argnums, has_aux)
