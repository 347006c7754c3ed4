"""The arrays that a field supplies for itself: constant rows, and the numbers of levels and of rows in use."""

from __future__ import annotations

import numbers
from functools import lru_cache

import numpy as np

from cupynn.autodiff import primitives, views
from cupynn.autodiff.array import Array, ArrayLike
from cupynn.autodiff.lazy import fusion
from cupynn.autodiff.ops import conversion, creation, elementwise, inplace, shapes
from cupynn.common import checks
from cupynn.fields.queries import Library, checked_count, level_column
from cupynn.runtime.device import Device
from cupynn.runtime.unknowns import cached


class MaxLevel:
    """The number of levels in use. The memory of its `array` never moves, so that captured graphs see changes."""

    def __init__(self, value: float, dtype: np.dtype, device: Device) -> None:
        self.value, self.array = value, Array(device.upload(np.array([value], dtype)), device)

    def change(self, value: float) -> None:
        """A tape may hold the old array for a derivative, so that gets a copy of the old value."""
        old = self.array
        self.value, self.array = value, Array(old.memory, old.device)
        old._memory = fusion.copied(self.array).memory
        inplace.assign(self.array, value)


def as_levels(max_level: ArrayLike, x: Array) -> Array:
    """A column with one for each of the points `x`."""
    if isinstance(max_level, numbers.Number):
        levels = creation.full((), checks.max_level("max_level", max_level), dtype=x.dtype, device=x.device)
    else:
        levels = conversion.as_operand(max_level, x.dtype, x.device)
    return level_column(x, levels, shapes.broadcast_to)


def as_count(count: ArrayLike, device: Device) -> Array:
    """One int32 on the device."""
    if isinstance(count, numbers.Number):
        return creation.full((1,), checked_count(count), dtype=np.int32, device=device)
    array = conversion.asarray(count, device=device)
    if array.dtype.kind not in "iu" or array.size != 1:
        raise ValueError(f"expected a count that is one integer, got {array.dtype} of shape {array.shape}")
    if array.dtype != np.int32:  # A plain cast would wrap around.
        array = elementwise.clip(array.astype(np.float64), 0, 2**31 - 1).astype(np.int32)
    return array.reshape(1)


def _one_hot(x: Array, index: int, width: int, value: float = 1.0) -> Array:
    return _repeated(x.device, x.dtype, index, width, value, x.shape[0])


@cached
def _repeated(device: Device, dtype: np.dtype, index: int, width: int, value: float, batch: int) -> Array:
    row = _among_zeros(device, dtype, width, value).memory[width - 1 - index : 2 * width - 1 - index]
    return Array(views.broadcast(row, (batch, width)), device)


@lru_cache(maxsize=256)
def _among_zeros(device: Device, dtype: np.dtype, width: int, value: float) -> Array:
    """Every one-hot row of that width is a slice of this, so one upload serves them all."""
    return Array(device.upload(np.where(np.arange(2 * width - 1) == width - 1, value, 0).astype(dtype)), device)


ARRAYS = Library(primitives.apply, _one_hot, shapes.stack, shapes.broadcast_to)
