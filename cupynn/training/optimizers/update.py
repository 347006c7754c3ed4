"""What the updates of all optimizers share."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any, Generic, NamedTuple, TypeVar

import numpy as np

from cupynn.runtime.arguments import Struct
from cupynn.runtime.device import Blocks, Gpu, Memory, Shape
from cupynn.runtime.kernel import Kernel
from cupynn.runtime.transfers import striding_blocks
from cupynn.training.kernels import specialise
from cupynn.training.optimizers.base import Optimizer
from cupynn.training.optimizers.clock import Clock, StepState
from cupynn.training.optimizers.spans import Span

Settings = TypeVar("Settings", bound=Optimizer)


@dataclass
class Slot:
    """An optimizer in its place in a nest."""

    optimizer: Any
    index: int  # Of its schedule and its state.
    begin: int  # Its share of all the model's parameters.
    end: int
    children: list[Slot] = field(default_factory=list)

    @property
    def rated(self) -> Slot:
        """The outermost optimizer, from this one inwards, that has a learning rate."""
        return self if hasattr(self.optimizer, "learning_rate") else self.children[0].rated


class InferenceWeights(NamedTuple):
    """Where the inference weights of a span are."""

    span: Span
    weights: Memory
    after: int  # Until so many steps have been applied they are empty, and the span's own weights serve.


Build = Callable[[Slot, Span], "Update[Any]"]


class Update(ABC, Generic[Settings]):
    """One optimizer's state for one span. A step leaves the span's gradient zero."""

    consumes_gradient = True  # Otherwise the nested update does.

    def __init__(self, slot: Slot, span: Span, clock: Clock, build: Build) -> None:
        self.settings: Settings = slot.optimizer
        self.index, self.span, self.clock, self.device = slot.index, span, clock, clock.device
        self.state: dict[str, Memory] = {}  # All that a checkpoint needs. It starts as zeros.
        self.nested: list[Update[Any]] = []
        self.prepare(slot, build)

    def prepare(self, slot: Slot, build: Build) -> None:
        """Allocates the state, and builds the nested updates."""

    @abstractmethod
    def launch(self, gpu: Gpu) -> None:
        """Queues the kernels, which find out for themselves whether the step is due."""

    @abstractmethod
    def compute(self, state: StepState) -> None:
        """The same in NumPy, for a step that is due and not skipped."""

    def step(self) -> None:
        if isinstance(self.device, Gpu):
            self.launch(self.device)
            return
        state, spoiled = self.clock.state(self.index), self.clock.spoiled
        if state.due and not spoiled:
            self.compute(state)
        if self.consumes_gradient and (state.period == 1 if spoiled else state.due):
            self.span.gradient.fill(0)

    def after_step(self) -> None:
        """Work for the host, which no graph holds. It is called only if a subclass has it."""

    def sources(self) -> list[InferenceWeights]:
        """Together they cover the span."""
        nested = [source for update in self.nested for source in update.sources()]
        return nested or [InferenceWeights(self.span, self.span.weights, 0)]

    def walk(self) -> Iterator[Update[Any]]:
        yield self
        for update in self.nested:
            yield from update.walk()

    def keep(self, name: str, dtype: Any = None, shape: Shape | None = None) -> Memory:
        """New state, by default shaped like the weights."""
        self.state[name] = self.device.zeros(shape or (self.span.size,), dtype or self.span.dtype)
        return self.state[name]

    def launch_on(self, gpu: Gpu, kernel: Kernel, blocks: Blocks, span: Span | None = None, **arguments: Any) -> None:
        """For a kernel whose first argument is the `Span` of clock.cuh. By default that is this update's own."""
        span, (clock, state) = span or self.span, self.clock.addresses(gpu, self.index)
        weights, gradient = gpu.address(span.weights), gpu.address(span.gradient)
        described = Struct(clock=clock, state=state, weights=weights, gradient=gradient, size=span.size)
        gpu.launch(kernel, blocks, span=described, **arguments)

    def launch_elementwise(self, gpu: Gpu, entry: str, span: Span, **arguments: int | float) -> None:
        kernel = specialise("elementwise.cu", entry, span.dtype)
        self.launch_on(gpu, kernel, striding_blocks(gpu, span.size), span, **arguments)


class GroupedUpdate(Update[Settings]):
    """Its kernels give a row of blocks to each group of the span."""

    def prepare(self, slot: Slot, build: Build) -> None:
        table = [(group.begin, group.end, group.rows) for group in self.span.groups]
        self.groups = self.device.upload(np.array(table, np.int64))

    def row_length(self, gpu: Gpu) -> int:
        """Blocks for each group."""
        return striding_blocks(gpu, max(group.end - group.begin for group in self.span.groups) // 16)

    def rows_of(self, length: int) -> Blocks:
        return length, len(self.span.groups)


def decayed(weights: np.ndarray, rate: Any, settings: Any) -> np.ndarray:
    if settings.relative_decay:
        weights = weights * (1 - rate * settings.relative_decay)
    return weights - np.copysign(rate * settings.absolute_decay, weights) if settings.absolute_decay else weights


def logarithm(decay: float) -> float:
    """Finite even for zero, and then still low enough that its exponential is zero."""
    return math.log(decay) if decay else -1000.0


def safe_epsilon(epsilon: float, beta2: float, dtype: np.dtype) -> float:
    """No less than a gradient whose square underflows, since that would be divided by `epsilon` alone."""
    return max(epsilon, math.sqrt(float(np.finfo(dtype).tiny) / (1 - beta2)))
