"""Lets the calls that read one table add their gradients into one tensor, within a backward pass.

Left to autograd, each call clears a gradient of the whole table, and the engine adds those up. Here every call but the
last keeps its gradient back, and the last hands over the total. The graph is the usual one, and the table's own node
waits for all of the calls in any case, so its hooks and DistributedDataParallel see what they always do.
"""

from __future__ import annotations

import threading
import weakref
from collections import defaultdict
from collections.abc import Hashable
from dataclasses import dataclass
from functools import lru_cache, partial
from typing import Any

from torch import Tensor

from cupynn.runtime.primitive import Primitive
from cupynn.torch import internals

Node = Any  # The `ctx` of an autograd function, with its `primitive` and its `request`.


@dataclass(eq=False)
class Total:
    """The gradient in one tensor, from the calls of one backward pass that run on one stream."""

    calls_left: int
    value: Tensor | None = None

    def leave(self) -> Tensor | None:
        """Ends a call's turn. The last gets the only reference, so that `.grad` can take the tensor without a copy."""
        self.calls_left -= 1
        if self.calls_left:
            return None
        value, self.value = self.value, None
        return value


Share = tuple[int, Total]  # Which of a call's inputs the total is for.

_streams: dict[weakref.ref[Node], int] = {}  # Of the calls that may share. The engine runs each on its stream again.
_passes: dict[int, weakref.ref[_Pass]] = {}  # By the engine's number for them.
_lock = threading.Lock()  # One pass has a thread for each GPU.


def enrol(node: Node, like: Tensor) -> None:
    """Notes a call that is being recorded, on the device of `like`."""
    if (kind := type(node)).register_hook is not _register_hook:
        kind.register_hook = _register_hook
    _streams[weakref.ref(node, _withdraw)] = internals.raw_stream(like.get_device()) if like.is_cuda else 0


def _withdraw(reference: weakref.ref[Node], pop: Any = _streams.pop) -> None:  # Bound early, to outlive the module.
    pop(reference, None)


def _register_hook(node: Node, hook: Any) -> Any:
    """A hook on a call's node may read or replace that call's own gradient, so the call keeps to itself."""
    _withdraw(weakref.ref(node))
    return super(type(node), node).register_hook(hook)


def share_of(node: Node) -> Share | None:
    """For a call whose backward is starting. If it gets a share it must `leave` that, even with nothing to add."""
    if internals.running_node() is not node:
        return None
    running = _running_pass(node) if len(_streams) > 1 or _passes else None
    if not internals.may_keep_graph():
        _streams.pop(weakref.ref(node), None)
    return running.shares.pop(node, None) if running else None


def _running_pass(node: Node) -> _Pass | None:
    number = internals.backward_pass()
    with _lock:
        if reference := _passes.get(number):
            return reference()
        if len(_streams) < 2 or number < 0:
            return None
        running = _Pass(node)
        _passes[number] = weakref.ref(running, partial(_passes.pop, number))
        return running


class _Pass:
    """The totals of one backward pass. It is made by the first call that runs, so that all the others are to come."""

    def __init__(self, first: Node) -> None:
        groups: dict[Hashable, list[tuple[Node, int]]] = defaultdict(list)
        for reference, stream in _streams.copy().items():
            node = reference()
            if node is not None and (node is first or internals.will_surely_run(node)):
                position, kind = _table(node.primitive, node.request)
                if kind and node.needs_input_grad[1 + position]:
                    edge = node.next_functions[1 + position - len(node.needs_input_grad)]
                    groups[edge, kind, stream].append((node, position))
        totals = [(Total(len(calls)), calls) for calls in groups.values() if len(calls) > 1]
        self.totals = [total for total, _ in totals]
        self.shares = {node: (position, total) for total, calls in totals for node, position in calls}
        internals.after_backward_pass(self.check)  # The engine alone keeps this alive, so a failed pass leaves nothing.

    def check(self) -> None:
        if any(total.value is not None for total in self.totals):
            raise RuntimeError("PyTorch left out a call of a field that it had announced, so a gradient is incomplete")


@lru_cache(maxsize=1024)
def _table(primitive: Primitive, request: Any) -> tuple[int, Hashable]:
    """The position and the type of the first input that has a fixed size and could be a sink, or else no type."""
    for position, kind in enumerate(primitive.signature(request).inputs):
        if kind.aligned and all(isinstance(size, int) for size in kind.shape):
            return position, kind
    return 0, None
