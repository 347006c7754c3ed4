"""Lets `y = field(x)` and `grad(y, x, create_graph=True)` share one backward pass.

They are two nodes of PyTorch's graph, and each would scatter into the tables. But together they are one call that gives
both y and Jᵀg, and their gradients go along the same edges. So if the engine is going to run both, the first to run
leaves its cotangents to the second. No edge joins them, so either may still be run, or freed, without the other.
"""

from __future__ import annotations

import weakref
from collections.abc import Sequence
from dataclasses import replace
from functools import lru_cache
from typing import Any, NamedTuple

from torch import Tensor

from cupynn.torch import internals
from cupynn.torch.calls import BoundCall, bind

Cotangents = Sequence[Tensor | None]


class Share(NamedTuple):
    """What one of the nodes brings to the pass."""

    inputs: Sequence[Tensor]
    cotangents: Cotangents


@lru_cache(maxsize=256)
def _as_one(values: BoundCall, pullback: BoundCall) -> BoundCall:
    call = pullback.call
    return bind(pullback.spec, call._replace(pass_=replace(call.pass_, y=values.call.pass_.y)))


class Pair:
    def __init__(self, values: Any, pullback: Any) -> None:
        self.bound = _as_one(values.bound, pullback.bound)
        self.n_shared = len(self.bound.call.x) + len(self.bound.call.params)  # The inputs that both nodes have.
        self.values, self.pullback = weakref.ref(values), weakref.ref(pullback)
        self.left: dict[int, Share] = {}  # By the backward pass that is running.

    def take(self, node: Any, own: Share) -> Share | None:
        """Both nodes' shares as one, if the other has left its own."""
        other = self.left.pop(internals.running_task(), None)
        if other is None:
            return None
        values, pullback = (own, other) if node is self.values() else (other, own)
        return Share(pullback.inputs, (*values.cotangents, *pullback.cotangents))

    def leave(self, node: Any, own: Share) -> bool:
        """Leaves a share for the other node, if that is yet to run. Some shared gradient must be wanted."""
        other = self.pullback() if node is self.values() else self.values()
        if other is None or not internals.is_sure_to_run(other):
            return False
        task = internals.running_task()
        self.left[task] = own
        internals.after_backward(lambda: self._check_taken(task))
        return True

    def _check_taken(self, task: int) -> None:
        if self.left.pop(task, None) is not None:
            raise RuntimeError("PyTorch skipped a node that it said it would run, so a field's gradient is incomplete")


def join(values: Any, pullback: Any) -> None:
    """`pullback` is the node that the backward pass of `values` has just recorded. A node has one partner for life."""
    if values.pair is not None and values.pair.pullback() is not None:
        return
    pair = Pair(values, pullback)
    # Saved-tensor hooks may hand back other tensors, and a leaf may have been frozen since.
    shared, n_g = slice(-pair.n_shared, None), len(pair.bound.call.g)
    if values.next_functions[shared] == pullback.next_functions[:-n_g][shared]:
        values.pair = pullback.pair = pair
