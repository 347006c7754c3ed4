"""Computes a gradient in two ways, from one run of the user's function.

Each array that depends on a replaced operation gets a shadow: the value that it would have had with the replacement.
The function's Python code and its random draws happen once, and its own results are what they would have been anyway.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple

from cupynn.autodiff import tape
from cupynn.autodiff.array import Array
from cupynn.autodiff.ops import inplace
from cupynn.autodiff.tape import Arrays, Derivatives, Node, Operation


class _Shadow(NamedTuple):
    value: Array
    writes: int  # Of the array. Once that is overwritten, the shadow no longer applies.
    reference: weakref.ref[Array]


class Shadows:
    """`replace` gives an operation's replacement, or the operation itself. Shadows of gradients go to `other_sinks`."""

    def __init__(self, replace: Callable[[Operation], Operation], sinks: Arrays, other_sinks: Arrays) -> None:
        self.replace = replace
        self.ran_out_of_memory = False  # Then the shadows mean nothing, and the function goes on without them.
        self._sinks = {id(sink): other for sink, other in zip(sinks, other_sinks, strict=True)}
        self._shadows: dict[int, _Shadow] = {}

    @contextmanager
    def active(self) -> Iterator[None]:
        tape.thread.runner = self
        try:
            yield
        finally:
            tape.thread.runner = None
            self._shadows.clear()

    def of(self, array: Any) -> Any:
        """Its shadow, or else itself."""
        shadow = self._shadows.get(id(array))
        return shadow.value if shadow and shadow.writes == array._writes[0] else array

    def apply(self, operation: Operation, inputs: Arrays) -> tuple[Array, ...]:
        other, others = self.replace(operation), list(map(self.of, inputs))
        if other is operation and all(a is b for a, b in zip(inputs, others, strict=True)):
            return self._both(lambda: operation.apply(*inputs), None)
        return self._both(lambda: operation.apply(*inputs), lambda: other.apply(*others))

    def reverse_into(self, node: Node, cotangents: Derivatives, wanted: Sequence[bool], sinks: Derivatives) -> Any:
        operation, values = node.operation, (node.inputs, node.outputs, cotangents)
        if type(operation).reverse_into is Operation.reverse_into:  # Its rule is made of operations.
            return operation.reverse(*values, wanted)
        others: Any = [list(map(self.of, arrays)) for arrays in values]
        others += wanted, [self._sinks.get(id(sink)) for sink in sinks]
        return self._both(
            lambda: operation.reverse_into(*values, wanted, sinks),
            lambda: self.replace(operation).reverse_into(*others),
        )

    def accumulate(self, sink: Array, gradient: Array) -> None:
        other = self.of(gradient)
        self._both(lambda: inplace.accumulate(sink, gradient), lambda: inplace.accumulate(self._sinks[id(sink)], other))

    def _both(self, run: Callable[[], Any], run_other: Callable[[], Any] | None) -> Any:
        tape.thread.runner = None  # An operation may be made of others.
        try:
            results = run()
            if run_other and not self.ran_out_of_memory:
                self._cast(results, run_other)
            return results
        finally:
            tape.thread.runner = self

    def _cast(self, results: Derivatives | None, run_other: Callable[[], Any]) -> None:
        shadows = self._shadows
        try:
            others = run_other()
        except MemoryError:
            self.ran_out_of_memory = True
            shadows.clear()
            return
        for array, other in zip(results or (), others or (), strict=True):
            if array is not None and other is not None:
                reference = weakref.ref(array, partial(shadows.pop, id(array)))
                shadows[id(array)] = _Shadow(other, array._writes[0], reference)
