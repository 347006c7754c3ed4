"""Memory and ranges whose sizes and addresses may be unknown."""

from __future__ import annotations

import math
import operator
from collections.abc import Sequence
from types import SimpleNamespace
from typing import Any, NoReturn

import numpy as np

from cupynn.runtime.device import Shape
from cupynn.runtime.unknowns import Unknown, as_integer


class UnknownRange:
    """Like `range`, with unknown ends."""

    def __init__(self, start: int, stop: int, step: int = 1) -> None:
        self.start, self.step = start, step
        self.length = max(stop - start if step == 1 else -((start - stop) // step), 0)

    def __getitem__(self, position: int) -> int:
        return self.start + self.step * (position + self.length if position < 0 else position)


def span(stop: int, start: int = 0) -> Any:
    """`range(start, stop)`."""
    return UnknownRange(start, stop) if type(stop) is Unknown or type(start) is Unknown else range(start, stop)


def taken(size: int, part: slice) -> Any:
    """`range(size)[part]`."""
    if Unknown not in (type(size), type(part.start), type(part.stop)):
        return range(size)[part]
    step = 1 if part.step is None else operator.index(part.step)
    low, high = (0, size) if step > 0 else (-1, size - 1)

    def clipped(end: Any, default: int) -> int:
        if end is None:
            return default
        return max(end + size, low) if (end := as_integer(end)) < 0 else min(end, high)

    first, last = (low, high) if step > 0 else (high, low)
    return UnknownRange(clipped(part.start, first), clipped(part.stop, last), step)


def length(entry: range | UnknownRange) -> int:
    return len(entry) if isinstance(entry, range) else entry.length


class StandIn:
    """It has no values. Like an array it can give views, which keep their `base` alive."""

    def __init__(self, address: int, shape: Shape, dtype: Any, strides: Shape | None = None, base: Any = None) -> None:
        self.address, self.shape, self.dtype, self.base = address, tuple(shape), np.dtype(dtype), base
        self.itemsize, self.ndim, self.size = self.dtype.itemsize, len(shape), math.prod(shape)
        self.strides = self._c_strides() if strides is None else strides

    def __array__(self, *arguments: Any, **keywords: Any) -> NoReturn:
        raise TypeError("the values of an array were needed on the host")

    def __len__(self) -> int:
        return self.shape[0]

    @property
    def nbytes(self) -> int:
        return self.size * self.itemsize

    @property
    def flags(self) -> SimpleNamespace:
        axes = zip(self.shape, self.strides, self._c_strides(), strict=True)
        return SimpleNamespace(
            c_contiguous=all(ours is usual or size == 1 or ours == usual for size, ours, usual in axes) or not self.size
        )

    def _c_strides(self) -> Shape:
        return tuple([math.prod(self.shape[axis + 1 :]) * self.itemsize for axis in range(self.ndim)])

    def _view(self, shape: Sequence[int], strides: Sequence[int] | None, offset: int = 0) -> StandIn:
        steps = None if strides is None else tuple(strides)
        return StandIn(self.address + offset, tuple(shape), self.dtype, steps, self)

    def reshape(self, shape: int | Shape) -> StandIn:
        if not self.flags.c_contiguous:
            raise TypeError("only contiguous memory can be reshaped without a copy")
        asked = shape if isinstance(shape, tuple) else (shape,)
        known = math.prod([size for size in asked if size != -1])
        return self._view([self.size // known if size == -1 else size for size in asked], None)

    def transpose(self, axes: Sequence[int]) -> StandIn:
        return self._view([self.shape[axis] for axis in axes], [self.strides[axis] for axis in axes])

    def broadcast(self, shape: Shape) -> StandIn:
        strides = [0 if size == 1 else stride for size, stride in zip(self.shape, self.strides, strict=True)]
        return self._view(shape, [0] * (len(shape) - self.ndim) + strides)

    def __getitem__(self, key: Any) -> StandIn:
        """A basic index that is in bounds. An ellipsis can only come last."""
        entries = key if isinstance(key, tuple) else (key,)
        shape, strides, offset, axis = [], [], 0, 0
        for entry in entries[:-1] if entries and entries[-1] is ... else entries:
            if entry is None:
                shape.append(1)
                strides.append(0)
                continue
            size, stride = self.shape[axis], self.strides[axis]
            if type(entry) in (slice, UnknownRange):
                run = taken(size, entry) if type(entry) is slice else entry
                shape.append(length(run))
                strides.append(stride * run.step)
                offset += stride * run.start
            else:
                offset += stride * (entry + size if as_integer(entry) < 0 else entry)
            axis += 1
        return self._view([*shape, *self.shape[axis:]], [*strides, *self.strides[axis:]], offset)
