"""The operations along the last axis from which scans, sorts, searches and masks are made."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial

import numpy as np

from cupynn.autodiff import dtypes
from cupynn.autodiff.array import Array, ArrayLike
from cupynn.autodiff.lazy import rows
from cupynn.autodiff.ops import conversion, creation, shapes, structure
from cupynn.autodiff.tape import Arrays, Linear, Operation, bind, detach
from cupynn.runtime.device import CaptureError, Gpu


class _AlongRows(Operation):
    """It has no derivative, and treats leading axes as a batch."""

    def __init__(self, function: Callable[..., Array]) -> None:
        self.function = function

    def apply(self, *inputs: Array) -> tuple[Array, ...]:
        return (self.function(*inputs),)

    def batched(self, size: int, inputs: Arrays, mapped: Sequence[bool]) -> Arrays:
        is_one_row_for_all = not mapped[0] and inputs[0].ndim == 1
        return bind(self, *(inputs if is_one_row_for_all else structure.all_mapped(size, inputs, mapped)))


class _RunningSum(Linear, _AlongRows):
    def transpose(self, cotangent: Array, source: Array) -> Array:
        return shapes.flip(running_sum(shapes.flip(cotangent, -1)), -1)


def running_sum(x: Array) -> Array:
    return bind(_RunningSum(partial(rows.scan, multiplies=False)), x)[0]


def running_product(x: Array) -> Array:
    """To be differentiated, it is made of log₂ n products. Unlike a rule that divides, that is right at zeros too."""
    if detach(x) is x:
        return bind(_AlongRows(partial(rows.scan, multiplies=True)), x)[0]
    products, distance = x.astype(dtypes.FLOAT64), 1
    while distance < x.shape[-1]:
        later = products[..., distance:] * products[..., :-distance]
        products, distance = shapes.concat([products[..., :distance], later], -1), 2 * distance
    return products.astype(x.dtype)


def order_of(x: Array, descending: bool = False) -> Array:
    return bind(_AlongRows(partial(rows.order, descending=descending)), detach(x))[0]


def insertion_points(ordered: Array, keys: Array, right: bool = False) -> Array:
    """For a sorted vector and keys of its dtype."""
    return bind(_AlongRows(partial(rows.search, right=right)), detach(ordered), detach(keys))[0]


def read_size(count: Array, cause: str) -> int:
    """The size of a result that depends on values. It waits for the GPU."""
    advice = "keep the size fixed, with cupynn.where for instance"
    if count.traced:
        raise TypeError(f"under vmap, {cause} would give each member of the batch a size of its own; {advice}")
    if isinstance(count.device, Gpu) and count.device.capturing:
        raise CaptureError(
            f"{cause} gives a result whose size depends on the data, which a replay cannot follow", advice
        )
    return int(count)


def true_positions(mask: Array, cause: str) -> tuple[Array, ...]:
    """As `numpy.nonzero`, of booleans with at least one axis."""
    if not (isinstance(mask.device, Gpu) or mask.traced):
        return tuple(
            [Array(positions.astype(np.int64, copy=False), mask.device) for positions in mask.memory.nonzero()]
        )
    counts = running_sum(mask.reshape(-1).astype(dtypes.INT64))
    total = read_size(counts[-1], cause) if mask.size else 0
    flat, positions = insertion_points(counts, creation.arange(total, device=mask.device), right=True), []
    for size in mask.shape[:0:-1]:
        positions.append(flat % size)
        flat = flat // size
    return flat, *positions[::-1]


def nonzero(x: ArrayLike, /) -> tuple[Array, ...]:
    """Finds the elements that are true, or not zero. It waits for the GPU, since their number decides the shape.

    Args:
        x: An array with at least one axis.

    Returns:
        A tuple with a vector of positions for each axis, in C order.

    Example:
        >>> [axis.tolist() for axis in cn.nonzero(cn.asarray([[0, 5], [7, 0]]))]
        [[0, 1], [1, 0]]
    """
    mask = conversion.astype(x, dtypes.BOOL)
    if not mask.ndim:
        raise ValueError("nonzero needs an array with at least one axis")
    return true_positions(mask, "nonzero")
