"""Decides when a step is worth recording as a CUDA graph, and feeds new arguments to those that were."""

from __future__ import annotations

import weakref
from collections import OrderedDict
from collections.abc import Callable, Hashable
from typing import Any

import numpy as np

from cupynn.autodiff import Array
from cupynn.autodiff.ops.inplace import assign
from cupynn.common.notices import Notices
from cupynn.runtime.device import Device, Gpu, Graph
from cupynn.training.capture.arguments import Arguments, Numbers
from cupynn.training.capture.frozen import Surroundings
from cupynn.training.kernels import copy_many

Work = Callable[[list[Any], dict[str, Any]], None]

MAX_SIGNATURES = 8  # Each may have a graph, and each graph has its own intermediate arrays.
_WORTHWHILE_REPLAYS = 32  # A graph that is dropped sooner has cost more than it saved.
_DISTRUST = 64  # How much longer an array must stay put, each time that it has moved from under a graph.
LONGEST_TRUST = 48  # Steps. Then the loss is recorded again, in case something that it reads has changed.
_FIRST_REPLAYS = 3  # Each of these is recorded, so that a value that changes at every step is never stale.
_MOST_SHORT_LIVES = 4  # Of graphs in a row. A loss that keeps changing would be stale for much of the time.


def run_eagerly(work: Work, arguments: Arguments, device: Device, float_type: np.dtype) -> None:
    arrays = [array.to_device(device) for array in arguments.arrays]
    work(*arguments.rebuilt(arrays, Numbers(arguments.numbers, device, float_type).arrays))


class _Tracker:
    """Follows one array argument from call to call. One that stays put is read where it is; any other is copied."""

    def __init__(self) -> None:
        self.place: Hashable = None
        self.owner: Callable[[], Any] = lambda: None
        self.streak, self.patience = 0, 1
        self.pinned = False  # Whether the graph reads the caller's memory.

    def observe(self, gpu: Gpu, array: Array, owner: Any) -> None:
        memory = array.memory
        place = (gpu.address(memory), memory.strides) if array.device is gpu else None
        # An address may also recur because the pool has reused it, unless its owner or a graph has held on to it.
        if place is not None and place == self.place and (self.pinned or self.owner() is not None):
            self.streak += 1
            return
        if self.pinned:
            self.pinned, self.patience = False, self.patience * _DISTRUST
        self.place, self.streak = place, 0
        self.owner = weakref.ref(owner) if type(owner).__weakrefoffset__ else lambda: None

    @property
    def steady(self) -> bool:
        return self.streak >= self.patience


class _Recording:
    """The graph for one placing of the arguments. A new one takes its place from time to time."""

    def __init__(self, arguments: Arguments, steady: list[bool], gpu: Gpu, float_type: np.dtype) -> None:
        self.gpu, self.steady, self.replays = gpu, steady, 0
        self.arrays = [
            arguments.lasting(index) if stays else Array(gpu.empty(array.shape, array.dtype), gpu)
            for index, (array, stays) in enumerate(zip(arguments.arrays, steady, strict=True))
        ]
        self.copied = [index for index, stays in enumerate(steady) if not stays]
        self.numbers = Numbers(arguments.numbers, gpu, float_type)
        self.recorded_at = self.changed_at = 0  # In replays.
        self.due = 0  # The step at which it is recorded again.

    def record(self, work: Work, arguments: Arguments, previous: Graph[None] | None = None) -> None:
        args, kwargs = arguments.rebuilt(self.arrays, self.numbers.arrays)
        self.graph = self.gpu.capture(lambda: work(args, kwargs), previous)
        self.recorded_at = self.replays

    def replay(self, arguments: Arguments) -> None:
        pairs = []
        for index in self.copied:
            target, source = self.arrays[index], arguments.arrays[index].to_device(self.gpu)
            if source.memory.flags.c_contiguous:
                pairs.append((target.memory, source.memory))
            else:
                assign(target, source)
        copy_many(self.gpu, pairs)
        self.numbers.set(arguments.numbers)
        self.graph.replay()
        self.replays += 1


class _Signature:
    def __init__(self, n_arrays: int) -> None:
        self.trackers = [_Tracker() for _ in range(n_arrays)]
        self.eager_runs = 0
        self.recording: _Recording | None = None


class Replayer:
    """A signature runs eagerly first, which compiles its kernels, and is recorded when it recurs.

    Only the latest signatures are remembered, so batches of ever-changing size stay eager and hold no memory.
    `loss` is None for a named loss, which reads nothing but its arguments.
    """

    def __init__(self, gpu: Gpu, float_type: np.dtype, loss: Callable[..., Any] | None, notices: Notices) -> None:
        self.gpu, self.float_type, self.notices = gpu, float_type, notices
        self.surroundings = None if loss is None else Surroundings(loss)
        self.signatures: OrderedDict[Hashable, _Signature] = OrderedDict()
        self.patience = 1  # Eager runs before a recording. It grows when recordings go to waste.
        self.steps = self.changes_in_a_row = self.short_lives = 0
        self.disabled = False

    def run(self, work: Work, arguments: Arguments) -> None:
        self.steps += 1
        if arguments.opaque:
            name = arguments.opaque.__name__
            self._warn_eager(
                f"a replay would not see changes in an argument of type {name}; pass arrays, numbers, dicts and tuples"
            )
        if arguments.opaque or self.disabled:
            run_eagerly(work, arguments, self.gpu, self.float_type)
            return
        self._watch_surroundings()
        signature = self._look_up(arguments)
        for tracker, array, owner in zip(signature.trackers, arguments.arrays, arguments.owners, strict=True):
            tracker.observe(self.gpu, array, owner)
        steady = [tracker.steady for tracker in signature.trackers]
        if signature.recording and signature.recording.steady == steady:
            if self.surroundings and self.steps >= signature.recording.due:
                self._record_again(signature, signature.recording, work, arguments)
            else:
                signature.recording.replay(arguments)
        elif signature.eager_runs < self.patience and not signature.recording:
            run_eagerly(work, arguments, self.gpu, self.float_type)
            signature.eager_runs += 1
        else:
            self._record(signature, steady, work, arguments)

    def _watch_surroundings(self) -> None:
        if not (self.surroundings and self.surroundings.changed()):
            self.changes_in_a_row = 0
            return
        self.forget(keep=0)
        self.changes_in_a_row += 1
        if self.changes_in_a_row == _WORTHWHILE_REPLAYS:
            self._warn_eager("the loss reads an outside variable that changes at every step; pass it to step instead")

    def _look_up(self, arguments: Arguments) -> _Signature:
        signature = self.signatures.get(arguments.signature)
        if signature is None:
            self.forget(keep=MAX_SIGNATURES - 1)
            signature = self.signatures[arguments.signature] = _Signature(len(arguments.arrays))
        else:
            self.signatures.move_to_end(arguments.signature)
        return signature

    def distrust(self) -> None:
        """The next use of each graph records it again."""
        for signature in self.signatures.values():
            if signature.recording:
                signature.recording.due = 0

    def forget(self, keep: int) -> None:
        while len(self.signatures) > keep:
            recording = self.signatures.popitem(last=False)[1].recording
            if recording and recording.replays < _WORTHWHILE_REPLAYS:
                self.patience = min(2 * self.patience, 4 * _WORTHWHILE_REPLAYS)

    def _record(self, signature: _Signature, steady: list[bool], work: Work, arguments: Arguments) -> None:
        signature.recording = None  # Its memory goes first.
        if self.surroundings:
            self.surroundings.survey()
        before = self._host_random_state()
        recording = _Recording(arguments, steady, self.gpu, self.float_type)
        recording.record(work, arguments)
        drew = self._host_random_state() != before
        if not drew:
            signature.recording = recording
            for tracker, stays in zip(signature.trackers, steady, strict=True):
                tracker.pinned = stays
        recording.replay(arguments)  # This once, numbers drawn on the host are fresh.
        if drew:
            self._give_up("the loss draws random numbers on the host, which a replay would repeat; use cupynn.random")

    def _record_again(self, signature: _Signature, recording: _Recording, work: Work, arguments: Arguments) -> None:
        """The new graph is used even if it looks the same, since another library's launches are in no transcript."""
        old, stale = recording.graph, recording.replays - recording.recorded_at - 1
        signature.recording = None  # In case the loss raises.
        recording.record(work, arguments, old)
        signature.recording, life = recording, recording.replays - recording.changed_at
        recording.replay(arguments)
        if recording.graph.transcript == old.transcript:
            recording.due = self.steps + (1 if life < _FIRST_REPLAYS else min(life, LONGEST_TRUST))
            return
        changed_twice = life == 1 and recording.changed_at > 0
        recording.changed_at = recording.recorded_at
        self.short_lives = self.short_lives + 1 if life <= 2 * LONGEST_TRUST else 0
        self.distrust()
        if stale:
            self.notices.warn(
                "stale",
                f"a value that the loss reads from outside has changed, and up to {stale} captured "
                f"step{'s' * (stale > 1)} may have used the stale one; the new one is used from now on. Pass such a "
                "value to step, or set capture=False",
            )
        if changed_twice or self.short_lives >= _MOST_SHORT_LIVES:
            often = "at every step" if changed_twice else "again and again"
            self._give_up(f"the loss reads an outside value that changes {often}; pass it to step instead")

    def _host_random_state(self) -> object:
        return self.surroundings and self.surroundings.host_random_state()

    def _give_up(self, reason: str) -> None:
        self.disabled = True
        self.forget(keep=0)
        self._warn_eager(reason)

    def _warn_eager(self, reason: str) -> None:
        self.notices.warn(reason, f"this step is not captured as a CUDA graph, and is slower: {reason}")
