"""Decides when a call is worth recording as a CUDA graph, and feeds new arguments to those that were."""

from __future__ import annotations

import sys
import weakref
from collections import OrderedDict
from collections.abc import Callable, Hashable
from typing import Any, ClassVar, NamedTuple

import numpy as np

from cupynn.autodiff.array import Array
from cupynn.autodiff.capture.arguments import Arguments, Numbers
from cupynn.autodiff.capture.frozen import Surroundings
from cupynn.autodiff.lazy import fusion
from cupynn.autodiff.lazy.layout import extent
from cupynn.autodiff.ops.conversion import to_device
from cupynn.autodiff.ops.inplace import assign
from cupynn.common.notices import Notices
from cupynn.runtime.device import Device, Gpu, Graph, Memory
from cupynn.runtime.transfers import copy_many

Work = Callable[[list[Any], dict[str, Any]], Any]

MAX_SIGNATURES = 8  # Each may have a graph, and each graph has its own intermediate arrays.
_WORTHWHILE_REPLAYS = 32  # A graph that is dropped sooner has cost more than it saved.
_DISTRUST = 64  # How much longer an array must stay put, each time that it has moved from under a graph.
LONGEST_TRUST = 48  # Calls. Then the function is recorded again, in case something that it reads has changed.
_FIRST_REPLAYS = 3  # Each of these is recorded, so that a value that changes at every call is never stale.
_MOST_SHORT_LIVES = 4  # Of graphs in a row. A function that keeps changing would be stale for much of the time.


class Wording(NamedTuple):
    """What the warnings call things."""

    function: str
    call: str
    pass_it: str  # How to hand over a value that changes.
    do_without: str


def run_eagerly(work: Work, arguments: Arguments, device: Device, float_type: np.dtype | None) -> Any:
    arrays = [to_device(array, device) for array in arguments.arrays]
    return work(*arguments.rebuilt(arrays, Numbers(arguments.numbers, device, float_type).arrays))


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

    def __init__(self, arguments: Arguments, steady: list[bool], gpu: Gpu, float_type: np.dtype | None) -> None:
        self.gpu, self.steady, self.replays = gpu, steady, 0
        self.arrays = [
            arguments.lasting(index) if stays else Array(gpu.empty(array.shape, array.dtype), gpu)
            for index, (array, stays) in enumerate(zip(arguments.arrays, steady, strict=True))
        ]
        self.copied = [index for index, stays in enumerate(steady) if not stays]
        self.numbers = Numbers(arguments.numbers, gpu, float_type)
        self.recorded_at = self.changed_at = 0  # In replays.
        self.due = 0  # The call at which it is recorded again.

    def record(self, work: Work, arguments: Arguments, previous: Graph[Any] | None = None) -> None:
        args, kwargs = arguments.rebuilt(self.arrays, self.numbers.arrays)
        with fusion.noting_changes() as (self.written, lent):
            self.graph = self.gpu.capture(lambda: work(args, kwargs), previous)
        self.recorded_at = self.replays
        self.writes_a_copy = any(self._writes_to(self.arrays[index]) for index in self.copied)
        # What the call uploads and then changes must start from the host's values at every replay.
        changed = [each for each in self.graph.transcript.uploads if self._reaches(self.written + lent, each)]
        self.resets = [(each, self.gpu.empty(each.shape, each.dtype)) for each in changed]
        copy_many(self.gpu, [(original, each) for each, original in self.resets])

    def _writes_to(self, array: Array) -> bool:
        return array.device is self.gpu and self._reaches(self.written, array.memory)

    def _reaches(self, writes: list[fusion.Write], memory: Memory) -> bool:
        if not memory.size:
            return False
        start, stop = extent(self.gpu, memory)
        return any(start < write.stop and write.start < stop for write in writes)

    def serves(self, arguments: Arguments) -> bool:
        """A copy cannot stand in for an argument that the call changes."""
        if not (self.written and self.copied):
            return True
        return not self.writes_a_copy and not any(self._writes_to(arguments.arrays[index]) for index in self.copied)

    def replay(self, arguments: Arguments) -> Any:
        pairs = self.resets.copy()
        for index in self.copied:
            target, source = self.arrays[index], to_device(arguments.arrays[index], self.gpu)
            if source.memory.flags.c_contiguous:
                pairs.append((target.memory, source.memory))
            else:
                assign(target, source)
        copy_many(self.gpu, pairs)
        self.numbers.set(arguments.numbers)
        self.graph.replay()
        self.replays += 1
        for write in self.written:
            write.counter[0] += 1
        return self.graph.result


class _Signature:
    def __init__(self, n_arrays: int) -> None:
        self.trackers = [_Tracker() for _ in range(n_arrays)]
        self.eager_runs = 0
        self.recording: _Recording | None = None


class Replayer:
    """A signature runs eagerly first, which compiles its kernels, and is recorded when it recurs.

    Only the latest signatures are remembered, so batches of ever-changing size stay eager and hold no memory.
    `function` is None if the work reads nothing but its arguments. If it `trusts`, none of the program's code runs
    between two calls unless `distrust` is called, so a graph that has lasted its first replays is kept.
    """

    era: ClassVar[int] = 0

    def __init__(
        self,
        gpu: Gpu,
        float_type: np.dtype | None,
        function: Callable[..., Any] | None,
        notices: Notices,
        wording: Wording,
        trusts: bool = False,
    ) -> None:
        self.trusts = trusts
        self.gpu, self.float_type, self.notices, self.wording = gpu, float_type, notices, wording
        self.surroundings = None if function is None else Surroundings(function)
        self.signatures: OrderedDict[Hashable, _Signature] = OrderedDict()
        self.patience = 1  # Eager runs before a recording. It grows when recordings go to waste.
        self.calls = self.changes_in_a_row = self.short_lives = 0
        self.disabled, self.own_era = False, self.era

    @classmethod
    def outdate_all(cls) -> None:
        """For a change that any graph may depend on, and none can see."""
        cls.era += 1

    def run(self, work: Work, arguments: Arguments, stream: int = 0) -> tuple[Any, bool]:
        """What `work` returns, and whether that belongs to a graph, whose next replay will overwrite it.

        Calls on different streams may overlap, so each `stream` has its own graphs.
        """
        self.calls += 1
        recording = self._prepare(work, arguments, stream)
        if recording and recording.serves(arguments):
            return recording.replay(arguments), True
        return run_eagerly(work, arguments, self.gpu, self.float_type), False

    def _prepare(self, work: Work, arguments: Arguments, stream: int) -> _Recording | None:
        if arguments.opaque:
            name = arguments.opaque.__name__
            self._warn_eager(
                f"a replay would not see changes in an argument of type {name}; pass arrays, numbers, dicts and tuples"
            )
        if arguments.opaque or self.disabled:
            return None
        if self.own_era != self.era:
            self.own_era = self.era
            self.signatures.clear()
        self._watch_surroundings()
        signature = self._look_up((arguments.signature, stream), len(arguments.arrays))
        for tracker, array, owner in zip(signature.trackers, arguments.arrays, arguments.owners, strict=True):
            tracker.observe(self.gpu, array, owner)
        steady = [tracker.steady for tracker in signature.trackers]
        recording = signature.recording
        if recording and recording.steady == steady:
            if self.surroundings and self.calls >= recording.due and recording.serves(arguments):
                self._record_again(signature, recording, work, arguments)
            return recording
        if signature.eager_runs < self.patience and not recording:
            signature.eager_runs += 1
            return None
        del recording
        return self._record(signature, steady, work, arguments)

    def _watch_surroundings(self) -> None:
        if not (self.surroundings and self.surroundings.changed()):
            self.changes_in_a_row = 0
            return
        self.forget(keep=0)
        self.changes_in_a_row += 1
        if self.changes_in_a_row == _WORTHWHILE_REPLAYS:
            function, call, pass_it, _ = self.wording
            self._warn_eager(
                f"the {function} reads an outside variable that changes at every {call}; {pass_it} instead"
            )

    def _look_up(self, key: Hashable, n_arrays: int) -> _Signature:
        signature = self.signatures.get(key)
        if signature is None:
            self.forget(keep=MAX_SIGNATURES - 1)
            signature = self.signatures[key] = _Signature(n_arrays)
        else:
            self.signatures.move_to_end(key)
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

    def _record(self, signature: _Signature, steady: list[bool], work: Work, arguments: Arguments) -> _Recording:
        signature.recording = None  # Its memory goes first.
        if self.surroundings:
            self.surroundings.survey()
        before = self._host_random_state()
        recording = _Recording(arguments, steady, self.gpu, self.float_type)
        recording.record(work, arguments)
        if self._host_random_state() == before:
            signature.recording = recording
            for tracker, stays in zip(signature.trackers, steady, strict=True):
                tracker.pinned = stays
        else:  # This once, the numbers are fresh.
            drawn = "draws random numbers on the host, which a replay would repeat; use cupynn.random"
            self.give_up(f"the {self.wording.function} {drawn}")
        return recording

    def _record_again(self, signature: _Signature, recording: _Recording, work: Work, arguments: Arguments) -> None:
        """The new graph is used even if it looks the same, since another library's launches are in no transcript."""
        old, stale = recording.graph, recording.replays - recording.recorded_at - 1
        signature.recording = None  # In case the function raises.
        recording.record(work, arguments, old)
        signature.recording, life = recording, recording.replays - recording.changed_at
        if recording.graph.transcript == old.transcript:
            recording.due = self.calls + (1 if life < _FIRST_REPLAYS else min(life, LONGEST_TRUST))
            if self.trusts and life >= _FIRST_REPLAYS:
                recording.due = sys.maxsize
            return
        changed_twice = life == 1 and recording.changed_at > 0
        recording.changed_at = recording.recorded_at
        self.short_lives = self.short_lives + 1 if life <= 2 * LONGEST_TRUST else 0
        self.distrust()
        function, call, pass_it, do_without = self.wording
        if stale:
            self.notices.warn(
                "stale",
                f"a value that the {function} reads from outside has changed, and up to {stale} captured "
                f"{call}{'s' * (stale > 1)} may have used the stale one; the new one is used from now on. To avoid "
                f"that, {pass_it}, or {do_without}",
            )
        if changed_twice or self.short_lives >= _MOST_SHORT_LIVES:
            often = f"at every {call}" if changed_twice else "again and again"
            self.give_up(f"the {function} reads an outside value that changes {often}; {pass_it} instead")

    def _host_random_state(self) -> object:
        return self.surroundings and self.surroundings.host_random_state()

    def give_up(self, reason: str) -> None:
        self.disabled = True
        self.forget(keep=0)
        self._warn_eager(reason)

    def _warn_eager(self, reason: str) -> None:
        self.notices.warn(reason, f"this {self.wording.call} is not captured as a CUDA graph, and is slower: {reason}")
