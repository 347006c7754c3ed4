"""What a capture recorded, in a form that tells whether another capture would do the same."""

from __future__ import annotations

from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from cupynn.runtime.kernel import Kernel

_ALLOCATED, _UPLOADED, _ZEROED, _LAUNCHED = range(4)


class Transcript:
    """Two are equal if they differ only in where their own allocations happen to lie."""

    def __init__(self) -> None:
        self._events: list[tuple[Any, ...]] = []
        self.uploads: list[Any] = []  # The memory that the host filled once, and that no replay fills again.

    def allocated(self, address: int, size: int) -> None:
        """The byte after it must belong to no other allocation, since a launch may point there."""
        self._events.append((_ALLOCATED, address, size))

    def uploaded(self, memory: Any, address: int, values: np.ndarray) -> None:
        self.uploads.append(memory)
        self._events.append((_UPLOADED, address, values.nbytes, values.tobytes()))

    def zeroed(self, address: int, size: int) -> None:
        self._events.append((_ZEROED, address, size))

    def launched(self, launches: Iterable[tuple[Kernel, int, int, int, bytes]]) -> None:
        self._events += [(_LAUNCHED, *launch) for launch in launches]

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Transcript):
            return NotImplemented
        return self._events == other._events or list(self._relative()) == list(other._relative())

    def _relative(self) -> Iterator[Any]:
        allocations = _Allocations()
        for kind, *details in self._events:
            if kind == _LAUNCHED:
                kernel, *blocks, parameter = details
                yield vars(kernel), blocks, list(map(allocations.place, memoryview(parameter).cast("q")))
                continue
            address, size, *contents = details
            if kind != _ZEROED and size:
                allocations.add(address, size)
            yield kind, size and allocations.place(address), size, contents


class _Allocations:
    """Those made so far, without the ones whose memory a later one has taken over."""

    def __init__(self) -> None:
        self.starts: list[int] = []
        self.ends: list[int] = []
        self.numbers: list[int] = []
        self.count = 0

    def add(self, address: int, size: int) -> None:
        overlapping = slice(bisect_right(self.ends, address), bisect_left(self.starts, address + size))
        self.starts[overlapping], self.ends[overlapping] = [address], [address + size]
        self.numbers[overlapping] = [self.count]
        self.count += 1

    def place(self, word: int) -> int | tuple[int, int]:
        """An allocation's number and an offset, or else `word` itself."""
        index = bisect_right(self.starts, word) - 1
        return (self.numbers[index], word - self.starts[index]) if index >= 0 and word <= self.ends[index] else word
