"""Keeps the trainers of several processes in step. How they talk to each other is the reducer's business."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Protocol, runtime_checkable

from cupynn.autodiff import Array
from cupynn.autodiff.ops.inplace import assign
from cupynn.runtime.device import Memory
from cupynn.training.optimizers.nest import Nest


@runtime_checkable
class Reducer(Protocol):
    """Both methods overwrite contiguous arrays, after the work on the current stream and before what follows on it."""

    def broadcast(self, arrays: Sequence[Array]) -> None:
        """With the first rank's values."""

    def average(self, arrays: Sequence[Array]) -> None:
        """With their mean over the ranks."""


class SharedUpdate:
    """The part of a step after the backward pass. It stays outside the graph, which cannot record every reducer."""

    def __init__(self, reducer: Reducer, nest: Nest, total: Memory | None) -> None:
        """`total` is where the backward pass adds up its loss, if it has a place of its own."""
        self.reducer, self.nest, device = reducer, nest, nest.clock.device
        self.loss = Array(device.zeros((1,), nest.clock.dtype) if total is None else total, device)
        self.sums = [*[Array(buffer, device) for buffer in nest.buffers], self.loss]

    def keep(self, loss: Memory) -> None:
        if loss is not self.loss.memory:
            assign(self.loss, Array(loss, self.loss.device))

    def finish(self) -> None:
        """The check for a non-finite gradient comes after the mean, so all ranks skip the same steps."""
        self.reducer.average(self.sums)
        self.nest.step(self.loss.memory, clear_loss=True)
