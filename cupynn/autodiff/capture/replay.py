"""Decides when a call is worth recording as a CUDA graph, and feeds new arguments to those that were."""

from __future__ import annotations

import sys
import weakref
from collections import OrderedDict
from collections.abc import Callable, Hashable
from itertools import repeat
from typing import Any, ClassVar, NamedTuple

import numpy as np

from cupynn.autodiff.array import Array
from cupynn.autodiff.capture.arguments import Arguments, Numbers, Work
from cupynn.autodiff.capture.family import Family
from cupynn.autodiff.capture.frozen import FIRST_REPLAYS, LONGEST_TRUST, MOST_SHORT_LIVES, Surroundings
from cupynn.autodiff.lazy import fusion
from cupynn.autodiff.lazy.layout import extent
from cupynn.autodiff.ops.conversion import to_device
from cupynn.autodiff.ops.inplace import assign
from cupynn.common.notices import Notices
from cupynn.runtime import notes
from cupynn.runtime.device import Device, Gpu, Graph, Memory
from cupynn.runtime.transfers import copy_many

MAX_SIGNATURES = 8  # Each may have a graph, and each graph has its own intermediate arrays.
_WORTHWHILE_REPLAYS = 32  # A graph that is dropped sooner has cost more than it saved.
_DISTRUST = 64  # How much longer an array must stay put, each time that it has moved from under a graph.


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

    def observe(self, gpu: Gpu, array: Array, owner: Any) -> bool:
        """Returns whether it is steady."""
        if self.pinned and owner is array._memory is self.owner():  # The very memory that the graph holds.
            self.streak += 1
            return True
        memory = array.memory
        place = (gpu.address(memory), memory.strides) if array.device is gpu else None
        # An address may also recur because the pool has reused it, unless its owner or a graph has held on to it.
        if place is not None and place == self.place and (self.pinned or self.owner() is not None):
            self.streak += 1
            return self.streak >= self.patience
        if self.pinned:
            self.pinned, self.patience = False, self.patience * _DISTRUST
        self.place, self.streak = place, 0
        self.owner = weakref.ref(owner) if type(owner).__weakrefoffset__ else lambda: None
        return False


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
        if self.resets or self.copied:
            self._refill(arguments)
        if arguments.numbers:
            self.numbers.set(arguments.numbers)
        self.graph.replay()
        self.replays += 1
        for write in self.written:
            write.counter[0] += 1
        return self.graph.result

    def _refill(self, arguments: Arguments) -> None:
        pairs = self.resets.copy()
        for index in self.copied:
            target, source = self.arrays[index], to_device(arguments.arrays[index], self.gpu)
            if source.memory.flags.c_contiguous:
                pairs.append((target.memory, source.memory))
            else:
                assign(target, source)
        copy_many(self.gpu, pairs)


class _Signature:
    def __init__(self, n_arrays: int) -> None:
        self.trackers = [_Tracker() for _ in range(n_arrays)]
        self.eager_runs = 0
        self.recording: _Recording | None = None


class Replayer:
    """A signature runs eagerly first, which compiles its kernels, and is recorded when it recurs.

    Only the latest signatures are remembered, so batches of ever-changing size get no graph. They go to a `Family`.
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
        self.families: dict[Hashable, Family] = {}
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
        if arguments.opaque:
            name = arguments.opaque.__name__
            self._warn_eager(
                f"a replay would not see changes in an argument of type {name}; pass arrays, numbers, dicts and tuples"
            )
        if arguments.opaque or self.disabled:
            return run_eagerly(work, arguments, self.gpu, self.float_type), False
        if self.own_era != self.era:
            self.own_era = self.era
            self.signatures.clear()
            self.families.clear()
        if self.surroundings:
            self._watch(self.surroundings)
        signature = self._look_up((arguments.signature, stream), len(arguments.arrays))
        recording = self._prepare(signature, work, arguments)
        if recording and recording.serves(arguments):
            return recording.replay(arguments), True
        if recording or self.gpu.capturing or fusion.is_deferring() or notes.thread.notes:
            return run_eagerly(work, arguments, self.gpu, self.float_type), False
        family = self._family(arguments, stream)
        result = family.run(work, arguments, self.calls, is_new=signature.eager_runs == 1)
        if (stale := family.stale) is not None:
            family.stale = None
            self._note_change(stale)
        return result, False

    def _family(self, arguments: Arguments, stream: int) -> Family:
        family = self.families.pop(key := (arguments.without_sizes(), stream), None)
        if family is None:
            if len(self.families) >= MAX_SIGNATURES:
                del self.families[next(iter(self.families))]
            family = Family(self.gpu, self.float_type, self.surroundings)
        self.families[key] = family
        return family

    def _prepare(self, signature: _Signature, work: Work, arguments: Arguments) -> _Recording | None:
        steady = list(map(_Tracker.observe, signature.trackers, repeat(self.gpu), arguments.arrays, arguments.owners))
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

    def _watch(self, surroundings: Surroundings) -> None:
        if not surroundings.changed():
            self.changes_in_a_row = 0
            return
        self.forget(keep=0)
        for family in self.families.values():
            family.forget()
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
        elif len(self.signatures) > 1:
            self.signatures.move_to_end(key)
        return signature

    def distrust(self) -> None:
        """The next use of each graph records it again, and that of each routine checks it."""
        for family in self.families.values():
            family.distrust()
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
            recording.due = self.calls + (1 if life < FIRST_REPLAYS else min(life, LONGEST_TRUST))
            if self.trusts and life >= FIRST_REPLAYS:
                recording.due = sys.maxsize
            return
        changed_twice = life == 1 and recording.changed_at > 0
        recording.changed_at = recording.recorded_at
        self.short_lives = self.short_lives + 1 if life <= 2 * LONGEST_TRUST else 0
        self._note_change(stale)
        if changed_twice or self.short_lives >= MOST_SHORT_LIVES:
            function, call, pass_it, _ = self.wording
            often = f"at every {call}" if changed_twice else "again and again"
            self.give_up(f"the {function} reads an outside value that changes {often}; {pass_it} instead")

    def _note_change(self, stale: int) -> None:
        self.distrust()
        function, call, pass_it, do_without = self.wording
        if stale:
            self.notices.warn(
                "stale",
                f"a value that the {function} reads from outside has changed, and up to {stale} captured "
                f"{call}{'s' * (stale > 1)} may have used the stale one; the new one is used from now on. To avoid "
                f"that, {pass_it}, or {do_without}",
            )

    def _host_random_state(self) -> object:
        return self.surroundings and self.surroundings.host_random_state()

    def give_up(self, reason: str) -> None:
        self.disabled = True
        self.families.clear()
        self.forget(keep=0)
        self._warn_eager(reason)

    def _warn_eager(self, reason: str) -> None:
        self.notices.warn(reason, f"this {self.wording.call} is not captured as a CUDA graph, and is slower: {reason}")
