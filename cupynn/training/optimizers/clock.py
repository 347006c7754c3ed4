"""Step counts, learning rates and the record of losses, kept where a captured step can advance them."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from cupynn.runtime.device import Device, Gpu, Memory
from cupynn.runtime.kernel import ceil_div, constants
from cupynn.runtime.primitive import VECTOR_BYTES
from cupynn.runtime.transfers import striding_blocks, write_words
from cupynn.training.kernels import specialise
from cupynn.training.optimizers.schedules import Schedule

PAGE_SIZE = 1024
RECENT_STEPS = 128
_LOADS = 4
_STEPS, _SKIPPED, _STEP, _SKIPPED_BEFORE, _SPOILED_STEP, _LOSSES = range(6)  # The members of clock.cuh's Clock.
_STATE_BYTES = 32


class StepState(NamedTuple):
    """What one optimizer of a nest does in a step that is not skipped."""

    rate: float
    step: int  # Its own count, from 1.
    period: int
    due: bool


class Alarm(NamedTuple):
    """While `flag` is zero, the backward pass vouches for the gradient's elements from `begin` up to `end`."""

    flag: Memory
    begin: int
    end: int


def largest_gradient(dtype: np.dtype) -> float:
    """Beyond this a square overflows, which would ruin a second moment as surely as an infinite gradient."""
    return 1e19 if dtype == np.float32 else 1e154


class Clock:
    """Each step writes its loss to the next cell of a page, so handing out a fresh result takes no launch."""

    def __init__(self, device: Device, schedules: Sequence[Schedule], dtype: np.dtype) -> None:
        self.device, self.dtype = device, dtype
        self.schedules = list(schedules)
        self.steps = 0  # The host's copy.
        self.spoiled = False  # On the CPU only.
        self.page = device.empty((0,), dtype)
        self._page_number: int | None = None
        self._page_start = 0  # The first cell that has been written.
        self._earlier = device.empty((0,), dtype)  # The losses before that.
        self._counters = device.zeros((_LOSSES + 1,), np.int64)
        self._table = device.upload(np.array(schedules, np.float64))
        self._states = device.empty((len(schedules), _STATE_BYTES // 8), np.int64)

    def set_schedule(self, index: int, schedule: Schedule) -> None:
        write_words(self.device, self._table[index], [float(value) for value in schedule])
        self.schedules[index] = schedule

    def rate(self, index: int, applied: int) -> float:
        """The learning rate of optimizer `index`, after `applied` steps that were not skipped."""
        if index < 0:
            return 1.0
        return self.schedules[index].factor(applied) * self.rate(self.schedules[index].parent, applied)

    def read(self) -> tuple[int, int]:
        """The steps so far, and how many of them were skipped. It waits for the device."""
        counters = self.device.download(self._counters)
        return int(counters[_STEPS]), int(counters[_SKIPPED])

    def recent_losses(self) -> np.ndarray:
        """Those of the last steps. It waits for the device."""
        parts = [self._earlier]
        if self._page_number is not None:
            parts.append(self.page[self._page_start : self.steps - self._page_number * PAGE_SIZE])
        return np.concatenate([self.device.download(part[-RECENT_STEPS:]) for part in parts])[-RECENT_STEPS:]

    def set(self, steps: int, skipped: int, recent_losses: Sequence[float] = ()) -> None:
        write_words(self.device, self._counters, [steps, skipped, 0, 0, 0])
        self._earlier = self.device.upload(np.array(recent_losses, self.dtype))
        self.steps, self._page_number = steps, None

    def next_cell(self) -> Memory:
        """Where the coming step will leave its loss. Call it before each step, outside any capture."""
        number, cell = divmod(self.steps, PAGE_SIZE)
        if number != self._page_number:
            if self._page_number is not None:  # Only a page that was begun late is too short to serve alone.
                is_short = self._page_start > PAGE_SIZE - RECENT_STEPS
                self._earlier = self.device.upload(self.recent_losses()) if is_short else self.page
            self._page_start = cell
            self.page = self.device.zeros((PAGE_SIZE,), self.dtype)
            if isinstance(self.device, Gpu):
                write_words(self.device, self._counters[_LOSSES:], [self.device.address(self.page)])
            self._page_number = number
        return self.page[cell, ...]

    def inspect(
        self, gradients: Sequence[Memory], loss: Memory, *, clear_loss: bool, alarm: Alarm | None = None
    ) -> None:
        """Opens a step: records `loss`, which has the clock's dtype, and decides whether the step is skipped."""
        if isinstance(self.device, Gpu):
            for gradient in gradients:
                self._launch(self.device, gradient, loss if gradient.dtype == self.dtype else None, clear_loss, alarm)
            return
        self.spoiled = not all(_sound(gradient) for gradient in gradients)
        steps, skipped = self.read()
        self.page[steps % PAGE_SIZE] = loss.item()
        self._counters[:_SPOILED_STEP] = steps + 1, skipped + self.spoiled, steps + 1, skipped

    def _launch(self, gpu: Gpu, gradient: Memory, loss: Memory | None, clear_loss: bool, alarm: Alarm | None) -> None:
        generated = constants(PAGE_SIZE=PAGE_SIZE, LOADS=_LOADS, LARGEST_GRADIENT=largest_gradient(gradient.dtype))
        n_vectors, width = gradient.nbytes // VECTOR_BYTES, VECTOR_BYTES // gradient.itemsize
        first, end = (ceil_div(alarm.begin, width), alarm.end // width) if alarm else (0, 0)
        gpu.launch(
            specialise("inspect.cu", "inspect", gradient.dtype, generated),
            1 + striding_blocks(gpu, ceil_div(n_vectors, _LOADS)),
            clock=gpu.address(self._counters),
            schedules=gpu.address(self._table),
            states=gpu.address(self._states),
            n_states=len(self.schedules),
            gradient=gpu.address(gradient),
            n_vectors=n_vectors,
            alarm=gpu.address(alarm.flag) if alarm else 0,
            first_table=first,
            n_in_tables=max(end - first, 0),
            loss=0 if loss is None else gpu.address(loss),
            clear_loss=int(clear_loss),
        )

    def addresses(self, gpu: Gpu, index: int) -> tuple[int, int]:
        """Of the counters, and of the state of optimizer `index`."""
        return gpu.address(self._counters), gpu.address(self._states) + index * _STATE_BYTES

    def state_on_gpu(self, index: int) -> tuple[Memory, ...]:
        """Where `inspect` leaves that optimizer's rate, count and `due`, and the step and the last spoiled one."""
        state = self._states[index]
        places = (
            (state.view(np.float64), 0),
            (state, 1),
            (state, 3),
            (self._counters, _STEP),
            (self._counters, _SPOILED_STEP),
        )
        return tuple(memory[at, ...] for memory, at in places)

    def state(self, index: int) -> StepState:
        """On the CPU, the state of optimizer `index` in the step that `inspect` opened."""
        applied = int(self._counters[_STEP] - 1 - self._counters[_SKIPPED_BEFORE])
        period = self.schedules[index].period
        return StepState(self.rate(index, applied), applied // period + 1, period, (applied + 1) % period == 0)


@dataclass(frozen=True)
class GivenClock:
    """Stands in for a `Clock` where the caller sets the rate of a lone optimizer, and no step is skipped."""

    device: Device
    rate: float = 0.0  # On the CPU.
    address: int = 0  # On a GPU, that of the `words`.

    spoiled = False
    RATE_WORD = _LOSSES + 1

    @staticmethod
    def words(rate: float) -> list[int | float]:
        """clock.cuh's Clock in its first step, and then a StepState that is due."""
        return [*[int(member == _STEP) for member in range(_LOSSES + 1)], rate, 1, 1, 1]

    def addresses(self, gpu: Gpu, index: int) -> tuple[int, int]:
        return self.address, self.address + 8 * self.RATE_WORD

    def state(self, index: int) -> StepState:
        return StepState(self.rate, 1, 1, True)


def _sound(gradient: np.ndarray) -> bool:
    limit = largest_gradient(gradient.dtype)
    return bool(-limit < gradient.min(initial=0) and gradient.max(initial=0) < limit)
