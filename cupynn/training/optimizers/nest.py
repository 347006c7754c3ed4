"""An optimizer and those nested in it, at work on a model's parameters."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np

from cupynn.runtime.device import Device, Memory
from cupynn.training.optimizers.base import UPDATES, Optimizer
from cupynn.training.optimizers.clock import Alarm, Clock
from cupynn.training.optimizers.schedules import CosineDecay, LearningRate, Schedule
from cupynn.training.optimizers.spans import Group, Span, allocate_gradients
from cupynn.training.optimizers.update import InferenceWeights, Slot, Update
from cupynn.training.optimizers.wrappers import Batched, Composite, ExponentialDecay, Wrapper


class Nest:
    """A backward pass adds to `gradients`; `step` then applies them, and leaves them zero."""

    def __init__(
        self, optimizer: Optimizer, device: Device, parameters: Mapping[str, tuple[Memory, tuple[Group, ...]]]
    ) -> None:
        """`parameters` are flat, and are updated in place."""
        self.buffers, gradients = allocate_gradients(device, [weights for weights, _ in parameters.values()])
        self.gradients = dict(zip(parameters, gradients, strict=True))
        spans, position = [], 0
        for name, (weights, groups) in parameters.items():
            if weights.size:
                spans.append(Span(name, 0, position, weights, self.gradients[name], groups))
            position += weights.size
        if not spans:
            raise ValueError("the model has no parameters to train")

        self.slots: list[Slot] = []  # By index.
        schedules: list[Schedule] = []
        root = self._add_slot(optimizer, schedules, Schedule(parent=-1, period=1), 0, position)
        self.clock = Clock(device, schedules, np.result_type(*[span.dtype for span in spans]))
        self.rated = root.rated
        self.updates = [self._build(root, span) for span in spans]
        self.assigned_rate: LearningRate | None = None  # In place of the optimizer's own.
        self.before_update: Callable[[], None] | None = None  # May change the gradients, once they are inspected.

    def _add_slot(self, optimizer: Any, schedules: list[Schedule], schedule: Schedule, begin: int, end: int) -> Slot:
        slot = Slot(optimizer, len(self.slots), begin, end)
        self.slots.append(slot)
        schedules.append(_own_schedule(optimizer, schedule))
        period = schedule.period * (optimizer.batch_size_multiplier if isinstance(optimizer, Batched) else 1)
        for child, child_begin, child_end in _children(optimizer, begin, end):
            slot.children.append(self._add_slot(child, schedules, Schedule(slot.index, period), child_begin, child_end))
        return slot

    def _build(self, slot: Slot, span: Span) -> Update[Any]:
        update = UPDATES[type(slot.optimizer)]
        return update(slot, span, self.clock, self._build) if update else self._build(slot.children[0], span)

    def step(self, loss: Memory, *, clear_loss: bool = False, alarm: Alarm | None = None) -> None:
        """Records `loss` in the clock's page, and updates the parameters unless a gradient is not finite."""
        self.clock.inspect(self.buffers, loss, clear_loss=clear_loss, alarm=alarm)
        if self.before_update:
            self.before_update()
        for update in reversed(self.updates):  # What was inspected last is still in the cache.
            update.step()

    def walk(self) -> Iterator[Update[Any]]:
        return (update for outermost in self.updates for update in outermost.walk())

    def state(self) -> dict[str, Memory]:
        return {
            f"{update.index}.{update.span.name}.{key}": memory
            for update in self.walk()
            for key, memory in update.state.items()
        }

    def sources(self) -> list[InferenceWeights]:
        return [source for update in self.updates for source in update.sources()]

    def applied_steps(self) -> int:
        steps, skipped = self.clock.read()
        return steps - skipped

    def learning_rate(self) -> float:
        """Of the next step."""
        return self.clock.rate(self.rated.index, self.applied_steps())

    @property
    def decay_steps(self) -> float:
        """For how many steps the learning rate is set to fall: none if it is constant, infinitely many if unknown."""
        rate = self.rated.optimizer.learning_rate if self.assigned_rate is None else self.assigned_rate
        if isinstance(rate, CosineDecay):
            return rate.steps
        decays = any(isinstance(slot.optimizer, ExponentialDecay) for slot in self.slots)
        return math.inf if decays or self.assigned_rate is not None else 0

    def set_learning_rate(self, rate: LearningRate) -> None:
        """A number becomes the next step's rate, whatever decay has done so far."""
        decays = any(isinstance(slot.optimizer, ExponentialDecay) for slot in self.slots[: self.rated.index])
        if decays and not isinstance(rate, CosineDecay):
            factor = self.clock.rate(self.rated.index - 1, self.applied_steps())
            if not (factor and math.isfinite(rate / factor)):
                raise ValueError("cannot set the learning rate: ExponentialDecay's factor has reached zero")
            rate /= factor
        self.assign_rate(rate)

    def assign_rate(self, rate: LearningRate | None) -> None:
        """Replaces the rate that decay starts from. None goes back to the optimizer's own."""
        slot = self.rated
        schedule = self.clock.schedules[slot.index].with_rate(slot.optimizer.learning_rate if rate is None else rate)
        self.clock.set_schedule(slot.index, schedule)
        self.assigned_rate = rate


def _own_schedule(optimizer: Optimizer, schedule: Schedule) -> Schedule:
    if hasattr(optimizer, "learning_rate"):
        return schedule.with_rate(optimizer.learning_rate)
    if isinstance(optimizer, ExponentialDecay):
        return schedule._replace(
            **{key: getattr(optimizer, key) for key in Schedule._fields if key.startswith("decay")}
        )
    return schedule


def check_shares(optimizer: Optimizer, n_params: int) -> None:
    """Raises if a Composite, at any depth, does not fit a model of that size."""
    for child, begin, end in _children(optimizer, 0, n_params):
        check_shares(child, end - begin)


def _children(optimizer: Optimizer, begin: int, end: int) -> Iterator[tuple[Optimizer, int, int]]:
    """Each nested optimizer, and where its parameters begin and end."""
    if isinstance(optimizer, Wrapper):
        yield optimizer.nested, begin, end
    elif isinstance(optimizer, Composite):
        total = sum(optimizer.n_params_to_optimize)
        if not 0 < total <= end - begin:
            raise ValueError(
                f"Composite's n_params_to_optimize must add up to between 1 and {end - begin:,}, got {total:,}"
            )
        for child, size in zip(optimizer.nested, optimizer.n_params_to_optimize, strict=True):
            yield child, begin, begin + size
            begin += size
