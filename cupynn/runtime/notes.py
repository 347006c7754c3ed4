"""Notes of what some work asks of a GPU: taken while the work runs, or in place of running it.

Arrays know their device by its identity, so no other object can play it. While notes are taken, the device's own
methods are therefore covered by ones that tell the notes, if it is this thread that calls them.
"""

from __future__ import annotations

import itertools
import math
import threading
import weakref
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np

from cupynn.runtime.device import Allocation, Gpu, Launch, Launcher, Memory, Shape, T
from cupynn.runtime.kernel import ceil_div
from cupynn.runtime.stand_in import StandIn
from cupynn.runtime.transfers import clearing
from cupynn.runtime.unknowns import Script

_SPOILING = "download", "synchronize", "mark", "lend", "borrow", "capture"
_COVERED = *_SPOILING, "empty", "zeros", "lasting_zeros", "upload", "allocate", "address", "launch_all"
_SPOILED = "it reads an array on the host, or shares one with another library"
_FAR_ADDRESS, _FAR_APART = 2**60, 2**44

_lock = threading.Lock()
# The threads that take notes, the covers, and the attributes that lie beneath those.
_covers: dict[Gpu, tuple[set[int], dict[str, Any], dict[str, Any]]] = {}


class _Thread(threading.local):
    notes: Notes | None = None
    is_sketching = False  # Whether sizes and addresses may be unknown.


thread = _Thread()


class Block:
    """One allocation. Its `life` is its birth and its death, by a clock that counts those."""

    def __init__(self, memory: Memory, address: int, clock: Iterator[int], values: np.ndarray | None) -> None:
        self.address, self.size, self.values = address, memory.nbytes, values  # It has values if it was uploaded.
        self.life = life = [next(clock), math.inf]
        self.memory = weakref.ref(memory, lambda _: life.__setitem__(1, next(clock)))

    def is_apart_in_time(self, other: Block) -> bool:
        return self.life[1] < other.life[0] or other.life[1] < self.life[0]


class Notes:
    """Of work that really runs. `kept_zeros` serves all of its calls of `lasting_zeros`."""

    def __init__(self, gpu: Gpu, kept_zeros: Memory) -> None:
        self.gpu, self.kept_zeros, self.stream = gpu, kept_zeros, 0
        self.blocks: list[Block] = []
        self.launches: list[Launch] = []
        self.flaw: str | None = None  # Why the notes are not all that the work did.
        self._clock = itertools.count()

    def take(self, work: Callable[[], T]) -> T:
        """Ctrl-C could skip the exit of a context manager, and a sketch would then swallow all launches."""
        try:
            _cover(self.gpu)
            self.stream, thread.notes, thread.is_sketching = self.gpu.stream(), self, isinstance(self, Sketch)
            return work()
        finally:
            thread.notes, thread.is_sketching = None, False
            _uncover(self.gpu)

    def _really(self, name: str, *arguments: Any, **keywords: Any) -> Any:
        thread.notes = None
        try:
            return getattr(self.gpu, name)(*arguments, **keywords)
        finally:
            thread.notes = self

    def spoil(self, name: str, *arguments: Any, **keywords: Any) -> Any:
        self.flaw = _SPOILED
        return self._really(name, *arguments, **keywords)

    def _noted(self, memory: Memory, values: np.ndarray | None = None) -> Memory:
        self.blocks.append(Block(memory, self.address(memory), self._clock, values))
        return memory

    def empty(self, shape: Shape, dtype: Any) -> Memory:
        return self._noted(self._really("empty", shape, dtype))

    def zeros(self, shape: Shape, dtype: Any) -> Memory:
        return self._cleared(self._noted(self._really("zeros", shape, dtype)))

    def _cleared(self, memory: Memory) -> Memory:
        """It is a whole allocation, which has room for its size rounded up to four bytes."""
        self.launches.append(clearing(self.address(memory), ceil_div(memory.nbytes, 4), "float32"))
        return memory

    def lasting_zeros(self, count: int) -> Memory:
        return self.kept_zeros if count <= self.kept_zeros.size else self.zeros((count,), np.int32)

    def upload(self, values: np.ndarray) -> Memory:
        return self._noted(self._really("upload", values), np.array(values, order="C"))

    def allocate(self, types: Sequence[tuple[Shape, str]], scratch_bytes: int) -> Allocation:
        return Launcher.allocate(self.gpu, types, scratch_bytes)

    def address(self, memory: Memory) -> int:
        return self._really("address", memory)

    def launch_all(self, launches: Sequence[Launch], stream: int | None = None) -> None:
        self._note_launches(launches, stream)
        self._really("launch_all", launches, stream)

    def _note_launches(self, launches: Sequence[Launch], stream: int | None) -> None:
        if stream is not None or self.gpu.stream() != self.stream:
            self.flaw = "it uses another stream"
        self.launches += launches

    def number_of(self, memory: Memory) -> int | None:
        """Among the blocks, if it is the whole of one."""
        return next((number for number, block in enumerate(self.blocks) if block.memory() is memory), None)


class Sketch(Notes):
    """Of work that only pretends to run, on stand-ins. Each block's address is a late input of `script`."""

    def __init__(self, gpu: Gpu, kept_zeros: Memory, script: Script) -> None:
        super().__init__(gpu, kept_zeros)
        self.script = script
        self.borrowed: dict[int, Memory] = {}  # The real memory that it uses.

    def spoil(self, name: str, *arguments: Any, **keywords: Any) -> Any:
        self.flaw = _SPOILED
        raise TypeError(self.flaw)

    def _stand_in(self, shape: Shape, dtype: Any) -> StandIn:
        return StandIn(self.script.unknown(_FAR_ADDRESS + _FAR_APART * len(self.blocks), is_late=True), shape, dtype)

    def empty(self, shape: Shape, dtype: Any) -> Memory:
        return self._noted(self._stand_in(shape, dtype))

    def zeros(self, shape: Shape, dtype: Any) -> Memory:
        return self._cleared(self.empty(shape, dtype))

    def upload(self, values: np.ndarray) -> Memory:
        values = np.array(values, order="C")
        return self._noted(self._stand_in(values.shape, values.dtype), values)

    def address(self, memory: Memory) -> int:
        if type(memory) is StandIn:
            return memory.address
        address = self._really("address", memory)
        self.borrowed[id(memory)] = memory
        return address

    def launch_all(self, launches: Sequence[Launch], stream: int | None = None) -> None:
        self._note_launches(launches, stream)


def standing_in(memory: Memory) -> StandIn:
    """For a view of unknown size. Only a thread that is sketching has such sizes."""
    if type(memory) is StandIn:
        return memory
    assert thread.notes is not None
    return StandIn(thread.notes.address(memory), memory.shape, memory.dtype, memory.strides)


def _cover(gpu: Gpu) -> None:
    """This and `_uncover` each make good what an interrupted call of the other has left."""
    with _lock:
        if gpu not in _covers:
            covers = {name: partial(_covered, gpu, name, getattr(gpu, name, None)) for name in _COVERED}
            _covers[gpu] = set(), covers, {name: vars(gpu)[name] for name in _COVERED if name in vars(gpu)}
        takers, covers, _ = _covers[gpu]
        takers.add(threading.get_ident())
        vars(gpu).update(covers)


def _uncover(gpu: Gpu) -> None:
    with _lock:
        if gpu not in _covers:
            return
        takers, covers, beneath = _covers[gpu]
        takers.discard(threading.get_ident())
        if not takers:
            for name in covers:
                vars(gpu).pop(name, None)
            vars(gpu).update(beneath)
            del _covers[gpu]


def _covered(gpu: Gpu, name: str, own: Any, *arguments: Any, **keywords: Any) -> Any:
    notes = thread.notes
    if notes is None or notes.gpu is not gpu:
        return own(*arguments, **keywords)
    if name in _SPOILING:
        return notes.spoil(name, *arguments, **keywords)
    return getattr(notes, name)(*arguments, **keywords)
