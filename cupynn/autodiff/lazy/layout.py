"""Where a kernel's threads find their elements. The twin of `Space` in arrays/space.cuh."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

from cupynn.runtime.arguments import Struct
from cupynn.runtime.device import Gpu, Memory, Shape
from cupynn.runtime.kernel import ceil_div, round_up

QUAD = 4  # A thread takes this many neighbours along the last axis.
NARROW_LIMIT = 2**30  # Below it, counts and offsets fit 32 bits, with room for a loop's last step.

Placement = tuple[Shape, Shape, int]  # An operand's shape, its strides in bytes, and the size of an element.


class Axis(NamedTuple):
    size: int
    strides: tuple[int, ...]  # One for each operand, in elements.


def placement(memory: Memory) -> Placement:
    return memory.shape, memory.strides, memory.itemsize


def in_c_order(shape: Shape, itemsize: int) -> Placement:
    return shape, tuple([itemsize * math.prod(shape[axis + 1 :]) for axis in range(len(shape))]), itemsize


def axes_of(shape: Shape, operands: Sequence[Placement]) -> list[Axis]:
    """The axes of `shape`, with the operands broadcast to it."""
    rows = [
        [0] * (len(shape) - len(sizes))
        + [0 if size == 1 else step // item for size, step in zip(sizes, strides, strict=True)]
        for sizes, strides, item in operands
    ]
    return [Axis(size, tuple([row[axis] for row in rows])) for axis, size in enumerate(shape)]


def collapsed(axes: Sequence[Axis]) -> list[Axis]:
    """Drops unit axes, and joins neighbours that every operand walks as one."""
    result: list[Axis] = []
    for axis in axes:
        if axis.size == 1:
            continue
        if result and result[-1].strides == tuple([stride * axis.size for stride in axis.strides]):
            axis = Axis(result.pop().size * axis.size, axis.strides)
        result.append(axis)
    return result


def rank_for(*spaces: Sequence[Axis]) -> int:
    """Rounded up, because a spare axis costs a few instructions and a specialisation costs a compile."""
    return round_up(max(1, *map(len, spaces)), 2)


def needs_64_bits(axes: Sequence[Axis]) -> bool:
    reach = sum((axis.size + QUAD) * max(map(abs, axis.strides), default=0) for axis in axes)
    return max(reach, math.prod(axis.size for axis in axes)) >= NARROW_LIMIT


def space(axes: Sequence[Axis], rank: int, n_operands: int, width: int) -> tuple[int, Struct]:
    """The number of points, which are runs of `width` elements, and the `Space` of them."""
    padded = [*[Axis(1, (0,) * n_operands)] * (rank - len(axes)), *axes]
    sizes = [*[axis.size for axis in padded[:-1]], ceil_div(padded[-1].size, width)]
    points, strides = math.prod(sizes), [list(axis.strides) for axis in padded]
    divisors = [_divisor(size) for size in sizes[1:]]
    return points, Struct(points=points, row_length=padded[-1].size, inner_sizes=divisors, strides=strides)


def _divisor(size: int) -> Struct:
    """Granlund and Montgomery's multiplier and shift, which divide any number below 2^31 by `size`."""
    shift = (size - 1).bit_length()
    return Struct(size=size, multiplier=(((1 << shift) - size) << 32) // size + 1, shift=shift)


def extent(device: Gpu, memory: Memory) -> tuple[int, int]:
    start = device.address(memory)
    if memory.flags.c_contiguous:
        return start, start + memory.nbytes
    reaches = [(size - 1) * stride for size, stride in zip(memory.shape, memory.strides, strict=True)]
    return start + sum(min(reach, 0) for reach in reaches), start + sum(
        max(reach, 0) for reach in reaches
    ) + memory.itemsize


def overlap(device: Gpu, first: Memory, second: Memory) -> bool:
    """Whether the two may share a byte."""
    if not (first.size and second.size):
        return False
    return meet(extent(device, first), extent(device, second))


def meet(first: tuple[int, int], second: tuple[int, int]) -> bool:
    """Whether each extent starts before the other stops. It is one comparison, so a formula holds in either order."""
    return (first[0] - second[1]) & (second[0] - first[1]) < 0
