"""Replays calls whose arrays have new sizes each time, which no graph can do.

Such a call is run once on unknown sizes, which gives a `Routine`. Real runs then check that: at once, on its first few
uses, and from time to time, as a graph is recorded again.
"""

from __future__ import annotations

import logging
import math
from typing import Any

import numpy as np

from cupynn.autodiff.array import Array
from cupynn.autodiff.capture import sketching
from cupynn.autodiff.capture.arguments import Arguments, Numbers, Work
from cupynn.autodiff.capture.frozen import FIRST_REPLAYS, LONGEST_TRUST, MOST_SHORT_LIVES, Surroundings
from cupynn.autodiff.capture.reach import Reach
from cupynn.autodiff.capture.sketching import Call, Results, Sketched
from cupynn.autodiff.ops.conversion import to_device
from cupynn.runtime.device import Gpu, Graph
from cupynn.runtime.notes import Notes
from cupynn.runtime.routine import Begun

MOST_ROUTINES = 16  # Each serves the sizes for which the call takes the same branches.
FIRST_PATIENCE = 8  # New sizes before the first routine, which costs as much as ten calls. Fewer sizes get graphs.
_LATER_PATIENCE, _MOST_PATIENCE = 2, 128
_ZEROS_PER_MULTIPROCESSOR = 4

_log = logging.getLogger("cupynn.sizes")


class _Entry:
    def __init__(self, sketched: Sketched, calls: int) -> None:
        self.routine, self.counters, self.layout = sketched
        self.born, self.due = calls, 0  # In calls. When it is due, a real run checks it.
        self.checks = self.unchecked = 0  # Those that it has passed, and its replays since the last.


class Family:
    """Calls that differ only in the sizes of their arrays."""

    def __init__(self, gpu: Gpu, float_type: np.dtype | None, surroundings: Surroundings | None) -> None:
        self.gpu, self.float_type, self.surroundings = gpu, float_type, surroundings
        self.stale: int | None = None  # Once a check has found a change: the replays that may have missed it.
        self.entries: list[_Entry] = []
        self.first_numbers: list[int] = []
        self.varying: set[int] = set()  # The positions of the numbers that have differed from those.
        self.misses = self.short_lives = self.sketches = 0
        self.patience: float = FIRST_PATIENCE
        self.rehearsed: list[int] | None = None  # The numbers of a real run that had nothing to rule a routine out.
        self._reach: Reach | None = None  # As it was before the last rehearsal.
        self._numbers: Numbers | None = None
        self._zeros: Any = None
        self._graph: Graph[Any] | None = None

    def forget(self) -> None:
        self.entries, self.misses = [], 0
        self.rehearsed = self._reach = self._numbers = None  # The function may have kept one of those numbers.

    def distrust(self) -> None:
        for entry in self.entries:
            entry.due = 0

    def run(self, work: Work, arguments: Arguments, calls: int, is_new: bool) -> Any:
        """`is_new` says that these sizes have not come lately."""
        if self._reach and self._reach.changed():
            if self.rehearsed and not self.entries:
                self._decline("it changes or reads an outside value that keeps changing", patience=_MOST_PATIENCE)
            elif self.entries:
                _log.info("a function of changing sizes needs a new formula, because an outside value has changed")
            self.forget()
        gpu = self.gpu
        arrays = [array if array.device is gpu else to_device(array, gpu) for array in arguments.arrays]
        numbers = sketching.numbers_of(gpu, arrays)
        for entry in self.entries:
            if (begun := entry.routine.begin(numbers)) is None:
                continue
            call = self._call(work, arguments)
            if calls >= entry.due:
                return self._check(entry, begun, call, arrays, calls)
            if (memories := entry.routine.run(begun)) is not None:
                entry.unchecked += 1
                for counter in entry.counters:
                    counter[0] += 1
                return entry.layout and Results([Array(memory, gpu) for memory in memories], *entry.layout)
        if not (is_new and self._is_time(numbers) and all(array.size for array in arrays)):
            return work(*arguments.rebuilt(arrays, Numbers(arguments.numbers, gpu, self.float_type).arrays))
        call = self._call(work, arguments)
        if self.rehearsed is None:
            return self._rehearse(call, arrays, numbers)
        return self._derive(self._sketch(call, arrays, self.rehearsed), call, arrays, numbers, calls)

    def _call(self, work: Work, arguments: Arguments) -> Call:
        """Python's numbers reach every run in the same memory."""
        if self._numbers is None:
            self._zeros = self.gpu.zeros((_ZEROS_PER_MULTIPROCESSOR * self.gpu.limits.multiprocessors,), np.int32)
            self._numbers = Numbers(arguments.numbers, self.gpu, self.float_type)
        numbers = self._numbers
        numbers.set(arguments.numbers)
        return lambda arrays: work(*arguments.rebuilt(arrays, numbers.arrays))

    def _is_time(self, numbers: list[int]) -> bool:
        self.first_numbers = self.first_numbers or numbers
        self.varying.update(at for at, first in enumerate(self.first_numbers) if numbers[at] != first)
        self.misses += 1
        return self.misses > self.patience

    def _rehearse(self, call: Call, arrays: list[Array], numbers: list[int]) -> Results | None:
        """A real run finds most of what rules a routine out, and spares the program a run on stand-ins."""
        notes, surroundings = Notes(self.gpu, self._zeros), self.surroundings
        if surroundings:
            surroundings.survey()
            self._reach = Reach(surroundings.function)
        before = surroundings and surroundings.host_random_state()
        results = sketching.rehearse(notes, call, arrays)
        if surroundings and surroundings.host_random_state() != before:
            notes.flaw = "it draws random numbers on the host"
        elif self._reach and self._reach.has_source:
            notes.flaw = "it uses an iterator, a queue, a file or a generator of random numbers on the host"
        if notes.flaw:
            self._decline(notes.flaw, patience=_MOST_PATIENCE)
        else:
            self.rehearsed = numbers
        return results

    def _derive(
        self, sketched: Sketched | str, call: Call, arrays: list[Array], numbers: list[int], calls: int
    ) -> Results | None:
        """The real run comes last, so whatever the call stores is real afterwards."""
        if isinstance(sketched, str):
            self._decline(sketched)
            return call(arrays)
        entry = _Entry(sketched, calls)
        if (begun := entry.routine.begin(numbers)) is None:  # Its first check must wait for sizes that it serves.
            entry.checks, results = -1, call(arrays)
        else:
            results = sketching.run_with_notes(notes := Notes(self.gpu, self._zeros), call, arrays)
            if not _agrees(entry, begun, notes, results):
                self._decline(notes.flaw or "two runs of it have differed")
                return results
        self.entries = [*self.entries[1 - MOST_ROUTINES :], entry]
        return results

    def _sketch(self, call: Call, arrays: list[Array], numbers: list[int]) -> Sketched | str:
        """Inside a capture, which keeps another library's launches from running, and shows whether there were any.

        The `numbers` are the rehearsal's. At new sizes the call might fill a cache, which would then keep a stand-in.
        """
        self.misses, self.rehearsed, self.sketches = 0, None, self.sketches + 1
        self.patience = min(_LATER_PATIENCE << self.sketches // 2, _MOST_PATIENCE)
        gpu = self.gpu
        try:
            self._graph = gpu.capture(
                lambda: sketching.sketched(gpu, self._zeros, call, arrays, numbers, self.varying), self._graph
            )
        except RuntimeError as error:
            return f"it has spoiled a capture: {error}"
        return self._graph.result if gpu.is_empty(self._graph) else "it launches another library's kernels"

    def _check(self, entry: _Entry, begun: Begun, call: Call, arrays: list[Array], calls: int) -> Results | None:
        results = sketching.run_with_notes(notes := Notes(self.gpu, self._zeros), call, arrays)
        agrees, life = _agrees(entry, begun, notes, results), calls - entry.born
        if agrees:
            entry.checks, entry.unchecked = entry.checks + 1, 0
            entry.due = calls + (1 if entry.checks < FIRST_REPLAYS else min(life, LONGEST_TRUST))
        elif agrees is not None:
            self.stale = sum(each.unchecked for each in self.entries)
            self.forget()
            self.short_lives = self.short_lives + 1 if life <= 2 * LONGEST_TRUST else 0
            if self.short_lives >= MOST_SHORT_LIVES:
                self._decline("it reads an outside value that changes again and again")
        return results

    def _decline(self, reason: str, patience: float = math.inf) -> None:
        self.misses, self.patience = 0, patience
        _log.info("a function whose arrays keep changing size runs in Python at every call, because %s", reason)


def _agrees(entry: _Entry, begun: Begun, notes: Notes, results: Results | None) -> bool | None:
    is_alike = entry.layout == (results and (results.layout,))
    return is_alike and entry.routine.agrees(begun, notes, sketching.memories_of(results))
