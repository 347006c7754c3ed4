"""`array[key]`: slices are views, and index arrays gather."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from cupynn.autodiff import determinism, dtypes, views
from cupynn.autodiff.array import Array, ArrayLike
from cupynn.autodiff.lazy import fusion
from cupynn.autodiff.ops import conversion, inplace, shapes, structure
from cupynn.autodiff.tape import Arrays, Derivatives, Operation, bind, outline
from cupynn.runtime.device import CPU, Gpu, Shape


class _Indexed(Operation):
    """Linear in its first input. The others index the leading axes."""

    def forward(self, inputs: Arrays, outputs: Arrays, tangents: Any) -> Derivatives:
        return bind(self, tangents[0], *inputs[1:])

    def residuals(self, inputs: Arrays, outputs: Arrays, wanted: Sequence[bool]) -> tuple[Arrays, Arrays]:
        return [outline(inputs[0]), *inputs[1:]], ()


class _Gather(_Indexed):
    def apply(self, *inputs: Array) -> tuple[Array, ...]:
        return (fusion.gather(inputs[0], inputs[1:]),)

    def reverse(self, inputs: Arrays, outputs: Arrays, cotangents: Any, wanted: Sequence[bool]) -> Derivatives:
        source, *indices = inputs
        return [*bind(_ScatterAdd(source.shape), cotangents[0], *indices), *[None] * len(indices)]

    def reverse_into(
        self, inputs: Arrays, outputs: Arrays, cotangents: Any, wanted: Sequence[bool], sinks: Any
    ) -> Derivatives:
        if sinks[0].dtype == dtypes.FLOAT16:
            return self.reverse(inputs, outputs, cotangents, wanted)
        determinism.scatter_add(sinks[0].memory, cotangents[0], inputs[1:])
        return [None] * len(inputs)


class _ScatterAdd(_Indexed):
    def __init__(self, shape: Shape) -> None:
        self.shape = shape

    def apply(self, *inputs: Array) -> tuple[Array, ...]:
        values, *indices = inputs
        total = values.device.zeros(self.shape, dtypes.widened(values.dtype))
        determinism.scatter_add(total, values, indices)
        return (Array(total, values.device).astype(values.dtype),)

    def reverse(self, inputs: Arrays, outputs: Arrays, cotangents: Any, wanted: Sequence[bool]) -> Derivatives:
        return [*bind(_Gather(), cotangents[0], *inputs[1:]), *[None] * (len(inputs) - 1)]


def _entry(entry: Any) -> Any:
    """None, an ellipsis, a slice, an int, or an Array of integers or booleans."""
    if entry is None or entry is ... or type(entry) in (slice, int):
        return entry
    if isinstance(entry, np.integer):
        return int(entry)
    if isinstance(entry, list | tuple | range):
        entry = conversion.asarray(entry, None if len(entry) else dtypes.INT64, CPU)
    elif hasattr(entry, "__dlpack_device__"):
        entry = conversion.from_dlpack(entry)
    if not isinstance(entry, Array) or entry.dtype.kind == "f" or (entry.dtype.kind == "b" and not entry.ndim):
        found = f"an array of {entry.dtype} with shape {entry.shape}" if isinstance(entry, Array) else repr(entry)
        raise IndexError(f"expected an integer, a slice, None, ... or an array of integers or booleans, got {found}")
    return entry


def _is_mask(entry: Any) -> bool:
    return isinstance(entry, Array) and entry.dtype.kind == "b"


def _check_bounds(low: int, high: int, axis: int, size: int) -> None:
    if low < -size or high >= size:
        raise IndexError(f"index {high if high >= size else low} is out of bounds for axis {axis} with size {size}")


def _placed(indices: Array, array: Array, axis: int) -> Array:
    """`indices` on the array's device, checked if they are on the host."""
    size = array.shape[axis]
    if indices.size and not isinstance(indices.device, Gpu):
        _check_bounds(int(indices.memory.min()), int(indices.memory.max()), axis, size)
    elif indices.size and size == 0:
        raise IndexError(f"cannot take elements from axis {axis}, which is empty")
    return indices.to_device(array.device)


def _parse(array: Array, entries: list[Any]) -> tuple[views.Slicing, dict[int, Array]]:
    """The basic part of a key, and the index arrays for the axes of the view that it gives."""
    used = sum(entry.ndim if _is_mask(entry) else entry is not None and entry is not ... for entry in entries)
    ellipses = sum(entry is ... for entry in entries)
    if used > array.ndim or ellipses > 1:
        raise IndexError(f"too many indices or ellipses for an array of shape {array.shape}")
    basic: list[int | range | None] = []
    gathers: dict[int, Array] = {}
    axis = 0
    for entry in entries if ellipses else [*entries, ...]:
        if entry is None:
            basic.append(None)
            continue
        for part in [slice(None)] * (array.ndim - used) if entry is ... else _unmasked(entry, array.shape[axis:]):
            whole = range(array.shape[axis])
            if isinstance(part, Array):
                gathers[sum(not isinstance(earlier, int) for earlier in basic)] = _placed(part, array, axis)
            elif isinstance(part, int):
                _check_bounds(part, part, axis, len(whole))
            basic.append(whole if isinstance(part, Array) else whole[part])
            axis += 1
    return views.Slicing(basic), gathers


def _unmasked(entry: Any, shape: Shape) -> list[Any]:
    """A mask becomes an index array for each of its axes. The host must read it, to know the result's shape."""
    if not _is_mask(entry):
        return [entry]
    if entry.shape != shape[: entry.ndim]:
        raise IndexError(f"expected a mask of shape {shape[: entry.ndim]}, got {entry.shape}")
    return [Array(positions, CPU) for positions in np.nonzero(np.asarray(entry))]


def _entries(key: Any) -> list[Any]:
    return [_entry(entry) for entry in (key if isinstance(key, tuple) else (key,))]


def index(array: Array, key: Any) -> Array:
    entries = _entries(key)
    slicing, gathers = _parse(array, entries)
    if not gathers:
        return structure.sliced(array, slicing)
    # Without a needless view between them, the gradient can go straight into a parameter's sink.
    source = array if slicing.shape == array.shape and not slicing.reverses else structure.sliced(array, slicing)
    source = shapes.moveaxis(source, list(gathers), range(len(gathers)))
    ndim = len(views.common_shape(*[indices.shape for indices in gathers.values()]))
    result = bind(_Gather(), source, *gathers.values())[0]
    # As in NumPy: the indices' axes stay in place if the indices, integers included, are adjacent, and else go first.
    advanced = [position for position, entry in enumerate(entries) if isinstance(entry, Array | int)]
    start = min(gathers) if advanced[-1] - advanced[0] == len(advanced) - 1 else 0
    return shapes.moveaxis(result, range(ndim), range(start, start + ndim))


def set_slice(array: Array, key: Any, value: ArrayLike) -> None:
    slicing, gathers = _parse(array, _entries(key))
    if gathers:
        raise IndexError("only integers and slices can be assigned to; for a mask, use cupynn.where")
    inplace.assign(structure.sliced(array, slicing), value)


def take(x: ArrayLike, indices: ArrayLike, /, axis: int | None = None) -> Array:
    """Picks elements by their positions along one axis. It is differentiable in `x`.

    Args:
        x: An array of any shape.
        indices: Integers of any shape. Negative ones count from the end. One that is out of range raises `IndexError`
            if `indices` is on the host, and takes the nearest end of the axis if it is on a GPU.
        axis: The axis to pick along. With None, `x` is flattened first.

    Returns:
        An array with the shape of `x`, in which that axis is replaced by the axes of `indices`.

    Example:
        >>> cn.take(cn.asarray([[1, 2, 3], [4, 5, 6]]), [2, 0], axis=1).numpy().tolist()
        [[3, 1], [6, 4]]
    """
    x = shapes.reshape(x, -1) if axis is None else conversion.as_array(x)
    return x[(*[slice(None)] * views.as_axis(axis or 0, x.ndim), indices)]
