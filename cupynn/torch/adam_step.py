"""Runs the trainer's Adam, as its kernel or as its twin, on tensors."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import lru_cache
from typing import Any, NamedTuple, NoReturn

import numpy as np
import torch
from torch import Tensor

from cupynn.runtime.device import CPU, Gpu, Launch, Limits, Memory, Shape
from cupynn.runtime.transfers import write_words
from cupynn.torch import backend, queue
from cupynn.torch.spec import read
from cupynn.training.optimizers.adam import Adam, AdamUpdate, counter_type
from cupynn.training.optimizers.clock import GivenClock
from cupynn.training.optimizers.spans import Group, Span, field_groups
from cupynn.training.optimizers.update import Slot

NUMPY_DTYPES: dict[torch.dtype, np.dtype] = {torch.float32: np.dtype("float32"), torch.float64: np.dtype("float64")}
# The update's names for its state, and PyTorch's. Only "step" is not cast to the parameter's dtype when it is loaded.
_KEYS = {"first_moments": "exp_avg", "second_moments": "exp_avg_sq", "param_steps": "step"}


class Task(NamedTuple):
    """The step of one parameter. All of its tensors have one shape and one device."""

    settings: Adam
    spec: str | None  # Of the field whose parameters these are.
    weights: Tensor
    gradient: Tensor
    state: Mapping[str, Tensor]  # Contiguous and aligned, with `state_dtypes`.


@lru_cache(maxsize=256)
def state_dtypes(settings: Adam, dtype: torch.dtype) -> dict[str, torch.dtype]:
    is_short = counter_type(settings, NUMPY_DTYPES.get(dtype, np.dtype("float32"))).itemsize == 2
    return {"exp_avg": dtype, "exp_avg_sq": dtype, "step": torch.int16 if is_short else torch.int32}


def take(rate: float | Tensor, tasks: Sequence[Task], clocks: dict[torch.device, Tensor]) -> None:
    """`clocks` keeps a few words on each GPU from step to step, so that the launches stay the same."""
    opened = set()
    for task in tasks:
        weights, gradient = (backend.with_memory(each).contiguous() for each in (task.weights, task.gradient))
        tensors = weights, gradient, *[task.state[key] for key in _KEYS.values()]
        target = queue.current(weights)
        if target is None:
            _compute(task, float(rate), tensors)
        else:
            if (device := weights.device) not in opened:
                clocks[device] = _open_step(target, clocks.get(device), rate)
                opened.add(device)
            form = target.limits, task.settings, task.spec, weights.numel(), weights.dtype
            target.launch_all(_launches(*form, clocks[device].data_ptr(), *map(Tensor.data_ptr, tensors)))
        if weights is not task.weights:
            task.weights.copy_(weights)
        torch.autograd.graph.increment_version(task.weights)  # So that a backward pass through the old values fails.


def _compute(task: Task, rate: float, tensors: Sequence[Tensor]) -> None:
    *arrays, counts = [tensor.detach().view(-1).numpy() for tensor in tensors]
    with np.errstate(all="ignore"):  # As on a GPU, a gradient that is not finite shows in the parameters.
        _Update(task.settings, task.spec, GivenClock(CPU, rate), *arrays, counts.view(f"u{counts.itemsize}")).step()


def _open_step(target: queue.TorchQueue, clock: Tensor | None, rate: float | Tensor) -> Tensor:
    if clock is None:
        with torch.inference_mode(False):
            clock = target.empty((len(GivenClock.words(0.0)),), "int64")
    is_on_gpu = isinstance(rate, Tensor) and rate.is_cuda
    target.launch_all(_writing(target.limits, clock.data_ptr(), 0.0 if is_on_gpu else float(rate)))
    if isinstance(rate, Tensor) and is_on_gpu:
        clock.view(torch.float64)[GivenClock.RATE_WORD].copy_(rate.reshape(()))
    return clock


@lru_cache(maxsize=64)
def _writing(limits: Limits, clock: int, rate: float) -> list[Launch]:
    notes = _Notes(limits)
    write_words(notes, _Place(clock, (), np.dtype("int64")), GivenClock.words(rate))
    return notes.launches


@lru_cache(maxsize=4096)  # In a loop the allocator hands out the same addresses again.
def _launches(
    limits: Limits, settings: Adam, spec: str | None, size: int, dtype: torch.dtype, clock: int, *addresses: int
) -> list[Launch]:
    notes, real = _Notes(limits), NUMPY_DTYPES[dtype]
    dtypes = *[real] * 4, counter_type(settings, real)
    places = [_Place(address, (size,), kind) for address, kind in zip(addresses, dtypes, strict=True)]
    _Update(settings, spec, GivenClock(notes, address=clock), *places).step()
    return notes.launches


class _Update(AdamUpdate):
    """Its state is given to it."""

    consumes_gradient = False  # In PyTorch, that is left to `zero_grad`.

    def __init__(
        self, settings: Adam, spec: str | None, clock: Any, weights: Memory, gradient: Memory, *state: Memory
    ) -> None:
        self._given, size = dict(zip(_KEYS, state, strict=True)), weights.shape[0]
        span = Span("params", 0, 0, weights, gradient, _groups(spec, size))
        super().__init__(Slot(settings, 0, 0, size), span, clock, _unused)

    def keep(self, name: str, dtype: Any = None, shape: Shape | None = None) -> Memory:
        return self._given[name]


@lru_cache(maxsize=1024)
def _groups(spec: str | None, size: int) -> tuple[Group, ...]:
    if spec is None or read(spec).model.n_params != size:
        return (Group("array", 0, size),)
    return field_groups(read(spec).model)


def _unused(*_: Any, **__: Any) -> NoReturn:
    raise TypeError("an update of tensors can only launch kernels on the memory that it was given")


class _Place(NamedTuple):
    """A tensor's memory, as much of it as a launch needs."""

    address: int
    shape: Shape
    dtype: np.dtype


class _Notes(Gpu):
    """A device that only notes its launches, for PyTorch's stream to run."""

    name, capturing = "notes", False
    empty = zeros = upload = download = capture = _unused

    def __init__(self, limits: Limits) -> None:
        self.limits = limits
        self.launches: list[Launch] = []

    def address(self, memory: _Place) -> int:
        return memory.address

    def launch_all(self, launches: Sequence[Launch], stream: int | None = None) -> None:
        self.launches += launches
