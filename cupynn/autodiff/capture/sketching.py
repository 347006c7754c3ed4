"""Runs a call in the two ways that a routine needs: for real with notes, and on unknown sizes."""

from __future__ import annotations

import builtins
import sys
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from cupynn.autodiff.array import Array
from cupynn.autodiff.lazy import fusion
from cupynn.runtime.device import Gpu, Memory
from cupynn.runtime.notes import Notes, Sketch
from cupynn.runtime.routine import Routine
from cupynn.runtime.stand_in import StandIn
from cupynn.runtime.unknowns import Script, pinned, sample

Call = Callable[[list[Array]], Any]  # It returns None or `Results`.


class Results(NamedTuple):
    arrays: list[Array]  # Each is a whole allocation of its own.
    layout: Any


def memories_of(results: Results | None) -> list[Memory]:
    return [array.memory for array in results.arrays] if results else []


def numbers_of(gpu: Gpu, arrays: Sequence[Array]) -> list[int]:
    """The inputs of a routine."""
    numbers: list[int] = []
    for array in arrays:
        memory = array.memory
        numbers += gpu.address(memory), *array.shape, *memory.strides
    return numbers


def run_with_notes(notes: Notes, call: Call, arrays: list[Array]) -> Results | None:
    return notes.take(lambda: call(arrays))


def rehearse(notes: Notes, call: Call, arrays: list[Array]) -> Results | None:
    """Notes a flaw too if the call keeps an array, which a routine would never fill."""
    before = _references(arrays)
    results = run_with_notes(notes, call, arrays)
    alive = sum(block.memory() is not None for block in notes.blocks)
    if alive > len(memories_of(results)) or _references(arrays) > before:
        notes.flaw = notes.flaw or "it keeps an array"
    return results


def _references(arrays: list[Array]) -> int:
    """Every view of an array holds its counter."""
    return sum(sys.getrefcount(array) + sys.getrefcount(array._writes) for array in arrays)


class Sketched(NamedTuple):
    routine: Routine
    counters: list[list[int]]  # Of the arrays that it writes to.
    layout: Any  # Of the results, in a tuple, or None without them.


def sketched(
    gpu: Gpu, kept_zeros: Memory, call: Call, arrays: list[Array], numbers: list[int], varying: set[int]
) -> Sketched | str:
    """Or why there is no routine. The stand-ins are like `arrays`, but have `numbers`, unknown where `varying`."""
    script = Script()
    try:
        outcome: Sketched | str = _sketched(Sketch(gpu, kept_zeros, script), call, arrays, numbers, varying)
    except Exception as error:  # If the fault is the call's own, its real run will raise it again.
        outcome = script.refusals[0] if script.refusals else f"it raised {error!r}"
    finally:
        fusion.forget_pending()
        is_kept = script.release()
    return "it keeps a size" if is_kept and not isinstance(outcome, str) else outcome


def _sketched(sketch: Sketch, call: Call, arrays: list[Array], numbers: list[int], varying: set[int]) -> Sketched | str:
    gpu = sketch.gpu
    inputs = sketch.script.unknown(tuple(numbers))
    stand_ins, start = [], 0
    for array in arrays:
        end = start + 1 + 2 * array.ndim
        sizes = tuple([inputs[at] if at in varying else pinned(inputs[at]) for at in range(start + 1, end)])
        stand_ins.append(Array(StandIn(inputs[start], sizes[: array.ndim], array.dtype, sizes[array.ndim :]), gpu))
        start = end
    with fusion.noting_changes() as changes:
        results = sketch.take(lambda: _with_unknown_lengths(call, stand_ins))
    if sketch.flaw or changes.lent:
        return sketch.flaw or "it shares an array with another library"
    uploads = [(sample(b.address), sample(b.address) + b.size) for b in sketch.blocks if b.values is not None]
    if any(array._writes[0] for array in stand_ins) or any(
        begin <= sample(write.start) < end for write in changes.written for begin, end in uploads
    ):
        return "it writes to an argument, or to an array from the host"
    counters = list({id(write.counter): write.counter for write in changes.written}.values())
    return Sketched(Routine(sketch, inputs, memories_of(results)), counters, results and (results.layout,))


def _with_unknown_lengths(call: Call, stand_ins: list[Array]) -> Results | None:
    """Python lets `__len__` return only a real integer. What stands in for `len` gives all else the usual answer."""
    usual = builtins.len

    def length(value: Any, /) -> int:
        return value.shape[0] if issubclass(type(value), Array) and value.shape else usual(value)

    try:
        builtins.len = length
        return call(stand_ins)
    finally:
        builtins.len = usual
