"""Keeps memory that two libraries share from being reused while work on it is still queued.

An allocator reuses a block at once, in the order of its own stream. It knows nothing of the other library's streams.
"""

from __future__ import annotations

import ctypes
import sys
import threading
from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache
from typing import Any

import cupy

from cupynn.runtime.device import Memory
from cupynn.runtime.driver import driver

Stream = Any  # CuPy's.

MOST_HELD_BYTES = 2**28  # Beyond this the host waits, so that running ahead of the GPU cannot fill its memory.
_RELAXED_CAPTURE = 2


@dataclass(eq=False)
class _Held:
    owner: object
    size: int
    streams: list[Stream]  # Those that have no event yet.
    events: list[Any]


class Keeper:
    """Holds on to objects of one device until the work that was queued on some streams is done."""

    def __init__(self, index: int) -> None:
        self.index = index
        self.held: deque[_Held] = deque()
        self._collecting = threading.Lock()

    def hold(self, owner: object, size: int, streams: Iterable[Stream], follower: Stream | None = None) -> None:
        """`follower` is the stream on which the memory will be written next. It waits too. Finalizers may call this."""
        if sys.is_finalizing():
            return
        with self._queries():
            held = _Held(owner, size, list(streams), [])
            _record_events(held, follower)
            if held.streams or held.events:
                self.held.append(held)
        self.collect()

    def collect(self) -> None:
        """Lets go of what is done."""
        done = []  # Dropped on return, since their finalizers may come back here.
        if not (self.held and self._collecting.acquire(blocking=False)):
            return
        try:
            with self._queries():
                while self.held and self._is_done(self.held[0]):
                    done.append(self.held.popleft())
        finally:
            self._collecting.release()

    def _is_done(self, oldest: _Held) -> bool:
        _record_events(oldest, None)
        if sum(held.size for held in list(self.held)) - oldest.size > MOST_HELD_BYTES:
            for event in oldest.events:
                event.synchronize()
        return not oldest.streams and all(event.done for event in oldest.events)

    @contextmanager
    def _queries(self) -> Iterator[None]:
        """Otherwise, asking about any stream would spoil a capture of PyTorch's, in whichever thread that runs."""
        exchange, mode = driver().library.cuThreadExchangeStreamCaptureMode, ctypes.c_int(_RELAXED_CAPTURE)
        exchange(ctypes.byref(mode))
        try:
            with cupy.cuda.Device(self.index):
                yield
        finally:
            exchange(ctypes.byref(mode))


def _record_events(held: _Held, follower: Stream | None) -> None:
    """A stream that is being captured must wait for its turn. A later event covers its earlier work too."""
    for stream in [stream for stream in held.streams if not stream.is_capturing()]:
        held.streams.remove(stream)
        if not stream.done:
            held.events.append(stream.record(cupy.cuda.Event(disable_timing=True)))
            if follower is not None and follower.ptr != stream.ptr and not follower.is_capturing():
                follower.wait_event(held.events[-1])


class Lease(cupy.cuda.UnownedMemory):
    """Stands in for an array's storage. When its last view goes, the array is held until `streams` are done with it."""

    def __init__(self, memory: Memory, keeper: Keeper, follower: Stream | None) -> None:
        self.memory, self.keeper, self.follower = memory, keeper, follower
        self.streams: dict[int, Stream] = {}
        reaches = [(size - 1) * stride for size, stride in zip(memory.shape, memory.strides, strict=True)]
        start = memory.data.ptr + sum(reach for reach in reaches if reach < 0)
        super().__init__(start, sum(map(abs, reaches)) + memory.itemsize, None, keeper.index)

    def view(self) -> Memory:
        memory = self.memory
        pointer = cupy.cuda.MemoryPointer(self, memory.data.ptr - self.ptr)
        return cupy.ndarray(memory.shape, memory.dtype, pointer, memory.strides)

    def note(self, stream: Stream | None) -> None:
        if stream is not None:
            self.streams[stream.ptr] = stream

    def __del__(self) -> None:
        if self.streams:
            self.keeper.hold(self.memory, self.size, self.streams.values(), self.follower)


class Loan(Lease):
    """Of our memory. PyTorch cannot tell its owner which streams use it, so the last current one counts as well."""

    def __del__(self) -> None:
        if not sys.is_finalizing():
            self.note(pytorch_stream(self.keeper.index))
            self.streams.pop(self.follower.ptr, None)  # type: ignore[union-attr]
            super().__del__()


def pytorch_stream(index: int) -> Stream | None:
    """Its current one, if it uses the GPU. Unlike any stream that DLPack names, this is never destroyed."""
    torch_cuda = sys.modules.get("torch.cuda")
    if torch_cuda is None or not torch_cuda.is_initialized():
        return None
    return foreign_stream(torch_cuda.current_stream(index).cuda_stream, index)


@dataclass(frozen=True)
class _StreamHandle:
    pointer: int

    def __cuda_stream__(self) -> tuple[int, int]:
        return 0, self.pointer


@cache
def foreign_stream(pointer: int, device_index: int) -> Stream:
    """Another library's stream as CuPy's. The device tells apart the default streams, whose pointers are all null."""
    if not hasattr(cupy.cuda.Stream, "from_external"):  # CuPy 13.
        return cupy.cuda.ExternalStream(pointer, device_index)
    return cupy.cuda.Stream.from_external(_StreamHandle(pointer))
