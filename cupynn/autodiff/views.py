"""Shapes and axes, and the three ways to look at memory without copying it."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from cupynn.runtime.device import Memory, Shape
from cupynn.runtime.notes import standing_in
from cupynn.runtime.stand_in import StandIn, UnknownRange, span
from cupynn.runtime.unknowns import Unknown, as_integer, cached

Axes = int | Sequence[int] | None
Entry = int | range | UnknownRange


def as_integers(value: Any) -> tuple[int, ...]:
    if type(value) is int:  # Asking NumPy whether that is iterable takes longer than all the rest.
        return (value,)
    try:
        return tuple(map(as_integer, value)) if np.iterable(value) else (as_integer(value),)
    except TypeError:
        raise TypeError(f"expected an integer or a sequence of integers, got {value!r}") from None


def as_shape(value: Any) -> Shape:
    shape = as_integers(value)
    if any(size < 0 for size in shape):
        raise ValueError(f"a shape cannot have negative sizes, got {shape}")
    return shape


def as_axis(axis: int, ndim: int) -> int:
    if not -ndim <= operator.index(axis) < ndim:
        raise getattr(np, "exceptions", np).AxisError(axis, ndim)  # It moved in NumPy 1.25.
    return operator.index(axis) % ndim


def as_axes(axes: Axes, ndim: int) -> tuple[int, ...]:
    """Non-negative and distinct, in the order given. None is all of them."""
    if axes is None:
        return tuple(range(ndim))
    result = tuple([as_axis(axis, ndim) for axis in as_integers(axes)])
    if len(set(result)) < len(result):
        raise ValueError(f"an axis is repeated in {axes}")
    return result


@cached
def common_shape(*shapes: Shape) -> Shape:
    common = [1] * max(map(len, shapes), default=0)
    for shape in shapes:
        for axis, size in enumerate(shape, len(common) - len(shape)):
            if common[axis] == 1:
                common[axis] = size
            elif size not in (1, common[axis]):
                raise ValueError(f"cannot broadcast the shapes {' and '.join(map(str, shapes))} together")
    return tuple(common)


def check_broadcast(shape: Shape, target: Shape) -> None:
    pairs = zip(reversed(shape), reversed(target), strict=False)
    if len(shape) > len(target) or any(size not in (1, wanted) for size, wanted in pairs):
        raise ValueError(f"cannot broadcast the shape {shape} to {target}")


def broadcast(memory: Memory, shape: Shape) -> Memory:
    if memory.shape == shape:
        return memory
    if type(memory) is StandIn or Unknown in map(type, shape):
        return standing_in(memory).broadcast(shape)
    return np.broadcast_to(memory, shape)  # NumPy hands CuPy's arrays to CuPy.


@dataclass(frozen=True)
class Broadcasting:
    shape: Shape

    def of(self, memory: Memory) -> Memory:
        return broadcast(memory, self.shape)


@dataclass(frozen=True)
class Permutation:
    shape: Shape
    axes: tuple[int, ...]

    def of(self, memory: Memory) -> Memory:
        return memory.transpose(self.axes)


class Slicing:
    """A basic index, in bounds: an integer or a range for each axis of the source, and None for each new axis."""

    __slots__ = ("_is_unknown", "_key", "entries", "shape")

    def __init__(self, entries: Sequence[Entry | None]) -> None:
        shape: list[int] = []
        key: list[Any] = []
        self._is_unknown = False
        for entry in entries:
            if type(entry) is range:
                shape.append(len(entry))
                key.append(_as_slice(entry))
                continue
            if entry is None or type(entry) is UnknownRange:
                shape.append(1 if entry is None else entry.length)
            self._is_unknown |= type(entry) in (Unknown, UnknownRange)
            key.append(entry)
        # The ellipsis keeps NumPy from turning a single element into a scalar.
        self.entries, self.shape, self._key = entries, tuple(shape), (*key, ...)

    def of(self, memory: Memory) -> Memory:
        return (standing_in(memory) if self._is_unknown else memory)[self._key]

    @property
    def reverses(self) -> bool:
        return any(isinstance(entry, range | UnknownRange) and entry.step < 0 for entry in self.entries)

    def may_overlap(self, other: Slicing) -> bool:
        if 0 in self.shape or 0 in other.shape:
            return False
        pairs = zip(self._bounds(), other._bounds(), strict=True)
        return all(low <= other_high and other_low <= high for (low, high), (other_low, other_high) in pairs)

    def _bounds(self) -> list[list[int]]:
        used = [entry for entry in self.entries if entry is not None]
        return [[entry, entry] if isinstance(entry, int) else sorted((entry[0], entry[-1])) for entry in used]


View = Broadcasting | Permutation | Slicing


def _as_slice(entry: range) -> slice:
    return slice(entry.start, entry.stop if entry.stop >= 0 else None, entry.step) if entry else slice(0, 0)


def along(shape: Shape, axis: int, entry: Entry) -> Slicing:
    """Takes `entry` from one axis, and all of the others."""
    return Slicing([entry if position == axis else span(size) for position, size in enumerate(shape)])


@cached
def with_unit_axes(source: Shape, target: Shape) -> Slicing | None:
    """The reshape from `source` to `target`, if it only adds and removes axes of size 1."""
    if [size for size in source if size != 1] != [size for size in target if size != 1]:
        return None
    entries: list[Entry | None] = []
    remaining = list(reversed(source))
    for size in target:
        while size != 1 and remaining.pop() == 1:
            entries.append(0)
        entries.append(None if size == 1 else span(size))
    return Slicing([*entries, *[0] * len(remaining)])


def is_contiguous(memory: Memory) -> bool:
    return memory.flags.c_contiguous
