"""Turns one row of the table in `elementwise` into a taped operation."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from typing import Any

from cupynn.autodiff import dtypes
from cupynn.autodiff.array import Array, ArrayLike
from cupynn.autodiff.lazy import fusion
from cupynn.autodiff.lazy.expressions import Function
from cupynn.autodiff.ops import conversion, docstrings, shapes, structure
from cupynn.autodiff.tape import Arrays, Derivatives, Operation, bind, detach, outline, thread

# The kinds of dtype that a function takes. Only FLOAT converts the others; the rest refuse them.
ANY, NUMBER, BITS, INTEGER, FLOAT = "biuf", "iuf", "biu", "iu", "f"

# A partial derivative, times its first parameter. The others say by name what it reads, and only that is kept for it.
Partial = Callable[..., Array]
_POSITIONS = {"a": 0, "b": 1, "c": 2, "out": -1}


class Pointwise(Operation):
    """A function of each element of its broadcast inputs. With no partials, it is piecewise constant."""

    def __init__(
        self, name: str, function: Function, partials: Sequence[Partial | None], takes: str, gives_bool: bool = False
    ) -> None:
        self.name, self.function, self.partials = name, function, partials
        self.takes, self.gives_bool = takes, gives_bool
        self.reads = [_reads(partial) for partial in partials]
        flags = itertools.product((False, True), repeat=len(partials))
        self.kept = {wanted: set().union(*itertools.compress(self.reads, wanted)) for wanted in flags}

    def __call__(self, *values: ArrayLike) -> Array:
        inputs = conversion.promote(values, floating=self.takes == FLOAT)
        if inputs[0].dtype.kind not in self.takes:
            raise TypeError(f"{self.name} is not defined for {inputs[0].dtype}")
        return bind(self, *(inputs if self.partials else map(detach, inputs)))[0]

    def apply(self, *inputs: Array) -> tuple[Array, ...]:
        return (fusion.apply(self.function, inputs, dtypes.BOOL if self.gives_bool else inputs[-1].dtype),)

    def _partial(self, position: int, factor: Array, values: Arrays) -> Array:
        partial = self.partials[position]
        assert partial is not None
        return partial(factor, *map(values.__getitem__, self.reads[position]))

    def reverse(self, inputs: Arrays, outputs: Arrays, cotangents: Any, wanted: Sequence[bool]) -> Derivatives:
        values = (*inputs, *outputs)
        gradients: list[Array | None] = [None] * len(inputs)
        for position, x in enumerate(inputs):
            if wanted[position]:
                gradients[position] = structure.sum_to(self._partial(position, cotangents[0], values), x.shape)
        return gradients

    def forward(self, inputs: Arrays, outputs: Arrays, tangents: Derivatives) -> Derivatives:
        values = (*inputs, *outputs)
        terms = [self._partial(at, tangent, values) for at, tangent in enumerate(tangents) if tangent is not None]
        return [shapes.broadcast_to(sum(terms[1:], terms[0]), outputs[0].shape)]

    def residuals(self, inputs: Arrays, outputs: Arrays, wanted: Sequence[bool]) -> tuple[Arrays, Arrays]:
        read = self.kept[tuple(wanted)]
        return [x if at in read else outline(x) for at, x in enumerate(inputs)], outputs if -1 in read else ()

    def batched(self, size: int, inputs: Arrays, mapped: Sequence[bool]) -> Arrays:
        return bind(self, *structure.all_aligned(inputs, mapped))


def _reads(partial: Partial | None) -> list[int]:
    if partial is None:
        return []
    return [_POSITIONS[name] for name in partial.__code__.co_varnames[1 : partial.__code__.co_argcount]]


def _named(function: Any, operation: Pointwise) -> Any:
    function.__name__ = function.__qualname__ = name = operation.name
    function.__module__ = "cupynn.autodiff.ops.elementwise"
    function.__doc__ = docstrings.elementwise(
        name, function.__code__.co_argcount, operation.takes, operation.gives_bool
    )
    return function


def unary(
    name: str, numpy: Callable[..., Any], cuda: str, *partials: Partial, takes: str = FLOAT, gives_bool: bool = False
) -> Callable[[ArrayLike], Array]:
    operation = Pointwise(name, Function(numpy, cuda), partials, takes, gives_bool)

    def function(x: ArrayLike, /) -> Array:
        return operation(x)

    return _named(function, operation)


def binary(
    name: str, numpy: Callable[..., Any], cuda: str, *partials: Partial, takes: str = FLOAT, gives_bool: bool = False
) -> Callable[[ArrayLike, ArrayLike], Array]:
    return binary_from(name, Function(numpy, cuda), *partials, takes=takes, gives_bool=gives_bool)


def binary_from(
    name: str, scalar: Function, *partials: Partial, takes: str = FLOAT, gives_bool: bool = False
) -> Callable[[ArrayLike, ArrayLike], Array]:
    operation = Pointwise(name, scalar, partials, takes, gives_bool)

    def function(x1: ArrayLike, x2: ArrayLike, /) -> Array:
        # Two plain arrays of one type need no conversion and no tape. On small arrays, the host's time counts.
        if type(x1) is Array is type(x2) and x1.dtype is x2.dtype and x1.device is x2.device:
            if x1.dtype.kind in takes and thread.runner is None:
                return fusion.apply(scalar, (x1, x2), dtypes.BOOL if gives_bool else x1.dtype)
        return operation(x1, x2)

    return _named(function, operation)
