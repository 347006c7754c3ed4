"""All the allocations and launches of some work, as one formula of its arguments' sizes and addresses."""

from __future__ import annotations

from collections.abc import Generator, Sequence
from typing import Any, NamedTuple

import numpy as np

from cupynn.runtime.device import Launch, Memory, Shape
from cupynn.runtime.kernel import round_up
from cupynn.runtime.notes import Block, Notes, Sketch
from cupynn.runtime.unknowns import applied, sample

_ALIGNMENT = 512  # Of a block, as from CuPy's pool.
_SIZE_BITS = 3  # That an arena's size keeps, so that the pool can hand the same memory out again for other sizes.


class _Needs(NamedTuple):
    sizes: list[int]  # Of each block.
    offsets: list[int]  # In the arena, for those that are there.
    arena_bytes: int
    results: list[tuple[int, Shape, np.dtype]]  # Each is a block with memory of its own.


class Begun(NamedTuple):
    """A routine that has accepted some sizes. It serves one call of `run` or `agrees`."""

    needs: _Needs
    rest: Generator[Any, Any, None]

    def launches(self, addresses: list[int]) -> list[Launch] | None:
        try:
            return self.rest.send(addresses)
        except Exception:  # A condition has failed, or the work's own arithmetic, which will raise again as it runs.
            return None


class Routine:
    """`inputs` are the sketch's unknown numbers. `results` are whole blocks of it, which outlive the work."""

    def __init__(self, sketch: Sketch, inputs: Any, results: Sequence[Any]) -> None:
        self.gpu, self.borrowed, blocks = sketch.gpu, list(sketch.borrowed.values()), sketch.blocks
        self.values = {number: block.values for number, block in enumerate(blocks) if block.values is not None}
        self.uploads: dict[int, Memory] = {}
        outlines: Any = [(sketch.number_of(memory), memory.shape, memory.dtype) for memory in results]
        apart = {*self.values, *[number for number, _, _ in outlines]}
        if None in apart:
            raise TypeError("a result is not an array of its own")
        needs = _Needs([block.size for block in blocks], *_arena(blocks, apart), outlines)
        self._formula = sketch.script.generator(inputs, needs, [block.address for block in blocks], sketch.launches)

    def begin(self, numbers: Sequence[int]) -> Begun | None:
        """None if the work would branch differently for these."""
        rest = self._formula(numbers)
        try:
            return Begun(next(rest), rest)
        except Exception:
            return None

    def run(self, begun: Begun) -> list[Memory] | None:
        """The results, or None if nothing was launched after all."""
        gpu, needs, address = self.gpu, begun.needs, self.gpu.address
        try:
            arena = gpu.empty((needs.arena_bytes,), np.uint8)
            results = [gpu.empty(shape, dtype) for _, shape, dtype in needs.results]
            if len(self.uploads) < len(self.values):
                self.uploads = {number: gpu.upload(values) for number, values in self.values.items()}
        except MemoryError:  # Separate blocks may still fit.
            return None
        start = address(arena)
        addresses = [start + offset for offset in needs.offsets]
        for number, memory in self.uploads.items():
            addresses[number] = address(memory)
        for (number, _, _), memory in zip(needs.results, results, strict=True):
            addresses[number] = address(memory)
        if (launches := begun.launches(addresses)) is None:
            return None
        for memory in self.borrowed:
            address(memory)  # Memory that another library has lent must learn that it is in use.
        gpu.launch_all(launches)
        return results

    def agrees(self, begun: Begun, notes: Notes, results: Sequence[Memory]) -> bool | None:
        """Whether it would have done what a real run did, at that run's addresses. None if it would not have run."""
        blocks = notes.blocks
        uploads = {number: block.values.tobytes() for number, block in enumerate(blocks) if block.values is not None}
        if (
            notes.flaw
            or begun.needs.sizes != [block.size for block in blocks]
            or begun.needs.results != [(notes.number_of(memory), memory.shape, memory.dtype) for memory in results]
            or uploads != {number: values.tobytes() for number, values in self.values.items()}
        ):
            return False
        launches = begun.launches([block.address for block in blocks])
        if launches is None:
            return None
        return launches == notes.launches or _by_value(launches) == _by_value(notes.launches)


def _by_value(launches: list[Launch]) -> list[Any]:
    """A cache may have dropped a kernel, and made it again."""
    return [(vars(kernel), *rest) for kernel, *rest in launches]


def _arena(blocks: list[Block], apart: set[int]) -> tuple[list[int], int]:
    """Each block's offset, and the whole size. Blocks that never exist at the same time share a slot."""
    slots: list[dict[int, Block]] = []
    for number, block in sorted(enumerate(blocks), key=lambda pair: -sample(pair[1].size)):
        if number in apart:
            continue
        free = (slot for slot in slots if all(map(block.is_apart_in_time, slot.values())))
        if (slot := next(free, None)) is None:
            slots.append(slot := {})
        slot[number] = block
    offsets, end = [0] * len(blocks), 0
    for slot in slots:
        for number in slot:
            offsets[number] = end
        end += round_up(applied(max, [0, *[block.size for block in slot.values()]]), _ALIGNMENT)
    return offsets, applied(_with_room, [end])


def _with_room(size: int) -> int:
    return round_up(size, 1 << max(size.bit_length() - _SIZE_BITS, 0))
