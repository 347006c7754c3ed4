"""Records operations, and walks the record backwards. It knows no calculus: the operations bring their own rules.

A transform starts a `Trace` and boxes its arguments in `Tracer`s. Under nested transforms the boxes nest, with the
latest trace outside. `bind` takes off one box, runs the operation on what was inside, and lets that trace record it.
Rules use `bind` too, so the earlier traces see them run, and that is all that higher orders need.
"""

from __future__ import annotations

import heapq
import itertools
import threading
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, Protocol

from cupynn.autodiff.array import Array, promise
from cupynn.autodiff.lazy import fusion
from cupynn.runtime.device import Memory

Arrays = Sequence[Array]
Derivatives = Sequence[Array | None]  # None is a zero.

_clock = itertools.count()  # Orders traces, and nodes. It is all that threads share.


class TraceError(TypeError):
    """Going on would silently lose a gradient."""


class Operation:
    """Anything on the tape. An instance holds the static settings, and arrays come as arguments."""

    def apply(self, *inputs: Array) -> tuple[Array, ...]:
        """The outputs, from untraced inputs."""
        raise NotImplementedError

    def reverse(self, inputs: Arrays, outputs: Arrays, cotangents: Derivatives, wanted: Sequence[bool]) -> Derivatives:
        """The gradient of each wanted input, computed by taped operations."""
        raise NotImplementedError

    def forward(self, inputs: Arrays, outputs: Arrays, tangents: Derivatives) -> Derivatives:
        """The tangent of each output, computed by taped operations."""
        raise NotImplementedError

    def reverse_into(
        self, inputs: Arrays, outputs: Arrays, cotangents: Derivatives, wanted: Sequence[bool], sinks: Derivatives
    ) -> Derivatives:
        """Like `reverse`, with nothing traced. It may add input i's gradient to `sinks[i]`, and give None for it."""
        return self.reverse(inputs, outputs, cotangents, wanted)

    def residuals(self, inputs: Arrays, outputs: Arrays, wanted: Sequence[bool]) -> tuple[Arrays, Arrays]:
        """What the tape keeps for `reverse`. Leaving a value out frees its memory sooner."""
        return inputs, outputs

    def batched(self, size: int, inputs: Arrays, mapped: Sequence[bool]) -> Arrays | None:
        """For `vmap`. The `mapped` inputs, and all outputs, have a leading axis of that size. None asks for a loop."""
        return None


class Runner(Protocol):
    """Runs this thread's untraced operations in their stead. `shadows.py` has the only one."""

    def apply(self, operation: Operation, inputs: Arrays) -> tuple[Array, ...]: ...

    def reverse_into(self, node: Node, cotangents: Derivatives, wanted: Sequence[bool], sinks: Derivatives) -> Any: ...

    def accumulate(self, sink: Array, gradient: Array) -> None: ...


class _Thread(threading.local):
    runner: Runner | None = None
    traces: tuple[Trace, ...] = ()  # Those that are running, earliest first.


thread = _Thread()


class Linear(Operation):
    """A linear map of one array. It is its own forward derivative, and its transpose needs no values."""

    def transpose(self, cotangent: Array, source: Array) -> Array:
        """`source` is the input's outline."""
        raise NotImplementedError

    def reverse(self, inputs: Arrays, outputs: Arrays, cotangents: Any, wanted: Sequence[bool]) -> Derivatives:
        return [self.transpose(cotangents[0], inputs[0])]

    def forward(self, inputs: Arrays, outputs: Arrays, tangents: Any) -> Derivatives:
        return bind(self, *tangents)

    def residuals(self, inputs: Arrays, outputs: Arrays, wanted: Sequence[bool]) -> tuple[Arrays, Arrays]:
        return [outline(inputs[0])], ()


def outline(array: Array) -> Array:
    """The shape, dtype and device of `array`, without its values."""
    return promise(array.shape, array.dtype, array.device, None)


class Tracer(Array):
    """`value`, as `trace` sees it. `link` is its tangent in a forward trace, and its `Origin` in a reverse one."""

    __slots__ = ("link", "trace", "value")
    traced = True

    def __init__(self, value: Array, trace: Trace, link: Any) -> None:
        self.shape, self.dtype, self.device, self._writes = value.shape, value.dtype, value.device, value._writes
        self.value, self.trace, self.link = value, trace, link

    @property
    def memory(self) -> Memory:
        self.trace.check_running()
        raise TraceError(
            "this array is being differentiated, and using its values outside cupynn's operations (as NumPy, DLPack "
            "or a float, or by writing in place) would lose its gradient; call cupynn.stop_gradient on it first, or "
            "give the code that needs the values a derivative with cupynn.custom_vjp"
        )

    def detached(self) -> Array:
        return detach(self.value)


def detach(array: Array) -> Array:
    """The same values, as a constant for every derivative."""
    return array.detached() if isinstance(array, Tracer) else array


def innermost(array: Array) -> Array:
    """The plain array inside all the boxes. Under `vmap` it has more axes."""
    while isinstance(array, Tracer):
        array = array.value
    return array


class Trace(ABC):
    """One run of a function under a transform, for the length of a `with` block."""

    def __init__(self) -> None:
        self.level, self.running = next(_clock), True

    def __enter__(self) -> Any:
        thread.traces += (self,)
        return self

    def __exit__(self, *error: object) -> None:
        self.running, thread.traces = False, thread.traces[:-1]

    def check_running(self) -> None:
        if not self.running:
            raise TraceError(
                "this array escaped from a function that was being differentiated, so its gradient is gone; return "
                "it from that function (with has_aux=True), or call cupynn.stop_gradient on it"
            )

    def unbox(self, arrays: Arrays) -> tuple[list[Array], list[Any]]:
        """The values inside this trace's boxes, and their links. Other arrays stay as they are, with None."""
        values, links = list(arrays), [None] * len(arrays)
        for position, array in enumerate(arrays):
            if isinstance(array, Tracer):
                if not array.trace.running:
                    array.trace.check_running()
                if array.trace is self:
                    values[position], links[position] = array.value, array.link
        return values, links

    @abstractmethod
    def process(self, operation: Operation, inputs: Arrays) -> tuple[Array, ...]:
        """Runs an operation of which this is the latest trace."""


class DerivativeTrace(Trace):
    @abstractmethod
    def link(self, operation: Operation, inputs: Arrays, links: list[Any], outputs: Arrays) -> Sequence[Any]:
        """The link of each output, from those of the inputs."""

    def process(self, operation: Operation, inputs: Arrays) -> tuple[Array, ...]:
        values, links = self.unbox(inputs)
        return self.record(operation, values, links, bind(operation, *values))

    def record(self, operation: Operation, inputs: Arrays, links: list[Any], outputs: Arrays) -> tuple[Array, ...]:
        boxed = list(outputs)
        for position, link in enumerate(self.link(operation, inputs, links, outputs)):
            if link is not None and (y := outputs[position]).dtype.kind == "f":
                boxed[position] = Tracer(y, self, link)
        return tuple(boxed)


def latest_trace(arrays: Derivatives) -> Trace | None:
    latest = None
    for array in arrays:
        if isinstance(array, Tracer) and (latest is None or array.trace.level > latest.level):
            latest = array.trace
    return latest


def bind(operation: Operation, *inputs: Array) -> tuple[Array, ...]:
    """Runs `operation`, and records it in every trace that its inputs belong to."""
    trace = latest_trace(inputs)
    if trace is None:
        return operation.apply(*inputs) if thread.runner is None else thread.runner.apply(operation, inputs)
    return trace.process(operation, inputs)


class ForwardTrace(DerivativeTrace):
    def link(self, operation: Operation, inputs: Arrays, links: list[Any], outputs: Arrays) -> Derivatives:
        return operation.forward(inputs, outputs, links)


class Leaf:
    """An argument of the differentiated function. With a `sink`, its gradient is added there rather than returned."""

    __slots__ = ("sink",)

    def __init__(self, sink: Array | None = None) -> None:
        self.sink = sink


class Node:
    """One recorded operation. It holds no box of its own trace, so the tape has no reference cycles."""

    __slots__ = ("inputs", "n_outputs", "operation", "outputs", "origins", "time", "wanted", "writes")

    def __init__(self, operation: Operation, inputs: Arrays, origins: list[Origin | None], outputs: Arrays) -> None:
        self.operation, self.origins, self.n_outputs, self.time = operation, origins, len(outputs), next(_clock)
        self.wanted = [origin is not None for origin in origins]
        self.inputs, self.outputs = operation.residuals(inputs, outputs, self.wanted)
        self.writes = self._count_writes()

    def _count_writes(self) -> int:
        total = 0
        for array in (*self.inputs, *self.outputs):
            total += array._writes[0]
        return total

    def pull(self, cotangents: Derivatives) -> Derivatives:
        if self._count_writes() != self.writes:
            raise TraceError("an array that this gradient depends on was overwritten in place after it was used")
        wanted = self.wanted
        if Leaf not in map(type, self.origins):
            return self.operation.reverse(self.inputs, self.outputs, cotangents, wanted)
        sinks = [origin.sink if isinstance(origin, Leaf) else None for origin in self.origins]
        if (
            any([sink is not None for sink in sinks])
            and latest_trace((*self.inputs, *self.outputs, *cotangents)) is None
        ):
            for sink in sinks:
                if sink is not None:
                    fusion.writable(sink)
            if thread.runner is not None:
                return thread.runner.reverse_into(self, cotangents, wanted, sinks)
            return self.operation.reverse_into(self.inputs, self.outputs, cotangents, wanted, sinks)
        return self.operation.reverse(self.inputs, self.outputs, cotangents, wanted)

    def release(self) -> None:
        del self.operation, self.inputs, self.outputs, self.origins


Origin = Leaf | tuple[Node, int]  # Where a value came from: an argument, or a node's output.


class ReverseTrace(DerivativeTrace):
    def link(self, operation: Operation, inputs: Arrays, links: list[Any], outputs: Arrays) -> list[Origin]:
        node = Node(operation, inputs, links, outputs)
        return [(node, 0)] if len(outputs) == 1 else [(node, position) for position in range(len(outputs))]


class _Walk:
    """The cotangents that have arrived so far. The latest node that has any is sure to have all of them."""

    def __init__(self) -> None:
        self.waiting: list[tuple[int, Node]] = []
        self.cotangents: dict[Node, list[Array | None]] = {}
        self.gradients: dict[Leaf, Array] = {}

    def send(self, origins: Sequence[Origin | None], cotangents: Derivatives) -> None:
        for origin, cotangent in zip(origins, cotangents, strict=True):
            if origin is None or cotangent is None:
                continue
            if isinstance(origin, Leaf):
                self.gradients[origin] = _plus(self.gradients.get(origin), cotangent)
                continue
            node, position = origin
            arrived = self.cotangents.get(node)
            if arrived is None:
                arrived = self.cotangents[node] = [None] * node.n_outputs
                heapq.heappush(self.waiting, (-node.time, node))
            arrived[position] = _plus(arrived[position], cotangent)


def _plus(total: Array | None, term: Array) -> Array:
    return term if total is None else total + term


def backward(origins: Sequence[Origin | None], cotangents: Derivatives, *, release: bool) -> dict[Leaf, Array]:
    """The gradient of every leaf that the cotangents reach. With `release`, it frees the tape as it goes."""
    walk = _Walk()
    walk.send(origins, cotangents)
    while walk.waiting:
        _, node = heapq.heappop(walk.waiting)
        parents, gradients = node.origins, node.pull(walk.cotangents.pop(node))
        if release:
            node.release()
        walk.send(parents, gradients)
        del gradients
    return walk.gradients
