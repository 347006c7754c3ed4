"""Splits a call's arguments into arrays and numbers, which a replay can change, and the rest, which it cannot."""

from __future__ import annotations

import struct
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from enum import Enum
from functools import cache
from typing import Any

import numpy as np

from cupynn.autodiff import dtypes
from cupynn.autodiff.array import Array, Number
from cupynn.autodiff.ops.conversion import from_dlpack
from cupynn.autodiff.ops.random import Generator
from cupynn.common import trees
from cupynn.runtime.device import Device
from cupynn.runtime.transfers import write_words

Work = Callable[[list[Any], dict[str, Any]], Any]


class DeviceState:
    """An object that changes only in memory on its device, which a replay reads afresh. A field is one."""


@dataclass(frozen=True)
class Static:
    """An argument that reaches the function as it is. Each value has a graph of its own."""

    value: Hashable
    kind: type  # 1, 1.0 and True are equal.


_CONSTANT_TYPES = (bool, np.bool_, str, bytes, Enum, np.dtype, Device, DeviceState, Generator)
_ARRAY, _FLOAT, _INTEGER, _CONSTANT = range(4)
_ONLY_ARRAYS = {Array}


@cache
def _layout_of(n_arrays: int) -> trees.Layout:
    return trees.flatten((*range(n_arrays), None))[1]


class Arguments:
    """Calls with equal `signature`s launch the same kernels.

    Numbers of the `static` types count as constants. With None, NumPy's scalars count as Python's numbers too.
    """

    def __init__(self, args: Sequence[Any], kwargs: dict[str, Any], static: tuple[type, ...] | None = None) -> None:
        self._static = static
        self.arrays: list[Array] = []  # Wherever the caller had them.
        self.owners: list[Any] = []  # For each, an object that keeps its memory from being reused.
        self.are_foreign: list[bool] = []  # Whether each is another library's.
        self.numbers: list[int | float] = []
        self.opaque: type | None = None  # Of an argument that might change unseen.
        if not kwargs and set(map(type, args)) == _ONLY_ARRAYS:  # The usual call, on which the host's time counts.
            self.arrays, self.are_foreign, described = list(args), [False] * len(args), []
            for array in args:
                self.owners.append(array._memory if array._pending is None else array.memory)
                described.append((_ARRAY, array.shape, array.dtype))
            self.signature = _layout_of(len(args)), tuple(described)
            return
        # A subclass of a container may hold more than its items, so it is opaque.
        leaves, layout = trees.flatten((*args, kwargs or None), subclasses=False)
        self.signature = layout, tuple(map(self._describe_leaf, leaves))

    def _describe_leaf(self, value: Any) -> tuple[Any, ...]:
        if isinstance(value, Array):
            return self._describe_array(value, value.memory, False)
        if isinstance(value, _CONSTANT_TYPES):
            return _CONSTANT, value
        if type(value) is Static:
            return _CONSTANT, value.value, value.kind
        if self._static is not None and isinstance(value, np.generic):  # Unlike a Python number, it has a dtype.
            return self._describe_leaf(np.asarray(value))
        if isinstance(value, self._static or ()):
            return _CONSTANT, value, repr(value)  # It tells 1 from 1.0, and 0.0 from -0.0.
        if isinstance(value, float | np.floating):
            self.numbers.append(float(value))
            return (_FLOAT,)
        if isinstance(value, int | np.integer):
            self.numbers.append(int(value))
            return (_INTEGER,)
        if hasattr(value, "__dlpack_device__"):
            return self._describe_array(from_dlpack(value), value, True)
        self.opaque = type(value)
        return _CONSTANT, value

    def _describe_array(self, array: Array, owner: Any, is_foreign: bool) -> tuple[Any, ...]:
        self.are_foreign.append(is_foreign)
        self.arrays.append(array)
        self.owners.append(owner)
        return _ARRAY, array.shape, array.dtype

    def without_sizes(self) -> Hashable:
        """The signature, with only the number of each array's axes."""
        layout, leaves = self.signature
        return layout, *[(_ARRAY, len(leaf[1]), leaf[2]) if leaf[0] == _ARRAY else leaf for leaf in leaves]

    def lasting(self, index: int) -> Array:
        """An array to keep. Another library's is borrowed again, since its stream waits when the first loan ends."""
        return from_dlpack(self.owners[index]) if self.are_foreign[index] else self.arrays[index]

    def rebuilt(self, arrays: Sequence[Array], numbers: Sequence[Any]) -> tuple[list[Any], dict[str, Any]]:
        """The same arguments, with these in place of the arrays and numbers."""
        next_array, next_number = iter(arrays).__next__, iter(numbers).__next__
        supplies = {_ARRAY: next_array, _FLOAT: next_number, _INTEGER: next_number}
        layout, descriptions = self.signature
        leaves = [leaf[1] if leaf[0] == _CONSTANT else supplies[leaf[0]]() for leaf in descriptions]
        *args, kwargs = trees.unflatten(layout, leaves)
        return args, kwargs or {}


class Numbers:
    """Python numbers as arrays without axes, in one piece of memory that a single launch refills.

    Without a `float_type`, they are all floats, and each is a `Number`.
    """

    def __init__(self, values: Sequence[int | float], device: Device, float_type: np.dtype | None) -> None:
        self.device = device
        self.arrays: list[Array] = []
        self._bytes = b""
        if not values:
            return
        kind, float_type = (Number, dtypes.FLOAT64) if float_type is None else (Array, float_type)
        types = [float_type if isinstance(value, float) else dtypes.INT64 for value in values]
        self._layout = struct.Struct("<" + "".join({"f": "f4x", "d": "d"}.get(dtype.char, "q") for dtype in types))
        self._words = device.empty((len(values),), np.int64)
        self.arrays = [kind(self._words[i : i + 1].view(dtype)[0, ...], device) for i, dtype in enumerate(types)]
        self.set(values)

    def set(self, values: Sequence[int | float]) -> None:
        if not values:
            return
        try:
            packed = self._layout.pack(*values)
        except (OverflowError, struct.error):
            raise ValueError(f"a number among the arguments is too large for the device: {values}") from None
        if packed != self._bytes:
            self._bytes = b""
            write_words(self.device, self._words, memoryview(packed).cast("q").tolist())
            self._bytes = packed
