"""`array[key]`: slices are views, and index arrays gather."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from cupynn.autodiff import determinism, dtypes, views
from cupynn.autodiff.array import Array, ArrayLike
from cupynn.autodiff.lazy import fusion
from cupynn.autodiff.ops import conversion, creation, elementwise, inplace, ordering, shapes, structure
from cupynn.autodiff.tape import Arrays, Derivatives, Operation, bind, innermost, outline
from cupynn.runtime.device import CPU, Gpu, Shape
from cupynn.runtime.stand_in import span, taken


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

    def batched(self, size: int, inputs: Arrays, mapped: Sequence[bool]) -> Arrays:
        members, *indices = _with_members(size, inputs[1:], mapped[1:])
        return bind(self, inputs[0], *[members] * mapped[0], *indices)


def _with_members(size: int, indices: Arrays, mapped: Sequence[bool]) -> list[Array]:
    """The indices, after one more that picks each member of a `vmap`'s batch."""
    return structure.all_aligned([creation.arange(size, device=indices[0].device), *indices], [True, *mapped])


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

    def batched(self, size: int, inputs: Arrays, mapped: Sequence[bool]) -> Arrays:
        values = structure.all_mapped(size, inputs[:1], mapped[:1])
        return bind(_ScatterAdd((size, *self.shape)), *values, *_with_members(size, inputs[1:], mapped[1:]))


def _entry(entry: Any) -> Any:
    """None, an ellipsis, a slice, an int, or an Array of integers or booleans."""
    if entry is None or entry is ... or entry.__class__ in (slice, int):
        return entry
    if isinstance(entry, np.integer):
        return int(entry)
    if isinstance(entry, bool | np.bool_):
        return conversion.asarray(entry, device=CPU)
    if isinstance(entry, list | tuple | range):
        entry = conversion.asarray(entry, None if len(entry) else dtypes.INT64, CPU)
    elif hasattr(entry, "__dlpack_device__"):
        entry = conversion.from_dlpack(entry)
    if not isinstance(entry, Array) or entry.dtype.kind == "f":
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
        values = innermost(indices).memory
        if values.size:  # A `vmap` may have no members.
            _check_bounds(int(values.min()), int(values.max()), axis, size)
    elif indices.size and size == 0:
        raise IndexError(f"cannot take elements from axis {axis}, which is empty")
    return indices.to_device(array.device)


def _parse(array: Array, entries: list[Any]) -> tuple[views.Slicing, dict[int, Array]]:
    """The basic part of a key, and the index arrays for the axes of the view that it gives."""
    used = sum(entry.ndim if _is_mask(entry) else entry is not None and entry is not ... for entry in entries)
    ellipses = sum(entry is ... for entry in entries)
    if used > array.ndim or ellipses > 1:
        raise IndexError(f"too many indices or ellipses for an array of shape {array.shape}")
    basic: list[views.Entry | None] = []
    gathers: dict[int, Array] = {}
    axis = 0
    for entry in entries if ellipses else [*entries, ...]:
        if entry is None:
            basic.append(None)
            continue
        for part in [slice(None)] * (array.ndim - used) if entry is ... else _unmasked(entry, array.shape[axis:]):
            size = array.shape[axis]
            if isinstance(part, Array):
                gathers[sum(not isinstance(earlier, int) for earlier in basic)] = _placed(part, array, axis)
                basic.append(span(size))
            elif isinstance(part, int):
                _check_bounds(part, part, axis, size)
                basic.append(part + size if part < 0 else part)
            else:
                basic.append(taken(size, part))
            axis += 1
    return views.Slicing(basic), gathers


def _unmasked(entry: Any, shape: Shape) -> list[Any]:
    """A mask becomes an index array for each of its axes."""
    if not _is_mask(entry):
        return [entry]
    if entry.shape != shape[: entry.ndim]:
        raise IndexError(f"expected a mask of shape {shape[: entry.ndim]}, got {entry.shape}")
    return list(ordering.true_positions(entry, "a boolean mask"))


def _entries(key: Any) -> list[Any]:
    return [_entry(entry) for entry in (key if isinstance(key, tuple) else (key,))]


def _without_lone_mask(array: Array, entries: list[Any]) -> tuple[Array, list[Any]]:
    """A mask without axes adds an axis, of size 1 or 0."""
    if not any([_is_mask(entry) and not entry.ndim for entry in entries]):
        return array, entries
    if len(entries) > 1:
        raise IndexError("a single boolean cannot be combined with other indices")
    return array[None], [entries[0][None]]


def _indexed_first(array: Array, slicing: views.Slicing, gathers: dict[int, Array]) -> Array:
    """Without a needless view between them, a gradient can go straight into a parameter's sink."""
    source = array if slicing.shape == array.shape and not slicing.reverses else structure.sliced(array, slicing)
    return shapes.moveaxis(source, list(gathers), range(len(gathers)))


def _place_of_indices(entries: list[Any], gathers: dict[int, Array]) -> tuple[Shape, int]:
    """Their shape, and its first axis in the result: in place if they are adjacent, integers included, else first."""
    advanced = [position for position, entry in enumerate(entries) if isinstance(entry, Array | int)]
    try:
        shape = views.common_shape(*[indices.shape for indices in gathers.values()])
    except ValueError as error:
        raise IndexError(f"among the index arrays: {error}") from None
    return shape, min(gathers) if advanced[-1] - advanced[0] == len(advanced) - 1 else 0


def index(array: Array, key: Any) -> Array:
    array, entries = _without_lone_mask(array, _entries(key))
    slicing, gathers = _parse(array, entries)
    if not gathers:
        return structure.sliced(array, slicing)
    shape, start = _place_of_indices(entries, gathers)
    result = bind(_Gather(), _indexed_first(array, slicing, gathers), *gathers.values())[0]
    return shapes.moveaxis(result, range(len(shape)), range(start, start + len(shape)))


def index_axis(array: Array, axis: int, entry: Any) -> Array:
    """Indexes that axis alone, which is counted from the start."""
    return index(array, (*[slice(None)] * axis, entry))


def assign(array: Array, key: Any, value: ArrayLike) -> None:
    array, entries = _without_lone_mask(array, _entries(key))
    if len(entries) == 1 and _is_mask(entries[0]) and _assign_where(array, entries[0], value):
        return
    slicing, gathers = _parse(array, entries)
    if not gathers:
        inplace.assign(structure.sliced(array, slicing), value)
        return
    target, (shape, start) = _indexed_first(array, slicing, gathers), _place_of_indices(entries, gathers)
    rest = target.shape[len(gathers) :]
    values = inplace.fitted(value, array, (*rest[:start], *shape, *rest[start:]))
    values = shapes.moveaxis(values, range(start, start + len(shape)), range(len(shape)))
    if isinstance(array.device, Gpu) and _varies(value) and not all(map(_is_mask_or_basic, entries)):
        values = _last_of_repeats(values, list(gathers.values()), shape, target.shape)
    inplace.put(target, list(gathers.values()), values)


def _varies(value: ArrayLike) -> bool:
    return not isinstance(value, int | float | np.generic)


def _is_mask_or_basic(entry: Any) -> bool:
    return _is_mask(entry) or not isinstance(entry, Array)


def _assign_where(array: Array, mask: Array, value: ArrayLike) -> bool:
    """A value that is the same for every chosen element needs no count of them, so the host does not wait."""
    value = value if isinstance(value, Array) else conversion.operand(value, array.dtype, array.device)
    rest = array.shape[mask.ndim :]
    if mask.shape != array.shape[: mask.ndim] or value.ndim > len(rest):
        return False
    views.check_broadcast(value.shape, rest)
    chosen = mask.to_device(array.device)[(..., *[None] * len(rest))]
    inplace.assign(array, elementwise.where(chosen, value.to_device(array.device).astype(array.dtype), array))
    return True


def _last_of_repeats(values: Array, indices: Arrays, shape: Shape, sizes: Shape) -> Array:
    """Threads write in no fixed order. So all that write to one place get the value that NumPy would leave there."""
    place: Any = 0
    for positions, size in zip(indices, sizes, strict=False):
        positions = positions.astype(dtypes.INT64)
        place = place * size + elementwise.clip(
            elementwise.where(positions < 0, positions + size, positions), 0, size - 1
        )
    places = shapes.broadcast_to(place, shape).reshape(-1)
    order = ordering.order_of(places)
    last = order[ordering.insertion_points(places[order], places, right=True) - 1]
    return values.reshape(len(places), *values.shape[len(shape) :])[last].reshape(values.shape)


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
    picked = index_axis(*shapes.with_axis(x, axis), indices)
    return conversion.copied(picked) if isinstance(indices, int | np.integer) else picked  # That was a view.


def take_along_axis(x: ArrayLike, indices: ArrayLike, /, axis: int | None = -1) -> Array:
    """Picks other positions along one axis for each line of `x`, such as those that `argsort` gives.

    Args:
        x: An array of any shape.
        indices: Integers with as many axes as `x`. Their other axes broadcast with those of `x`.
        axis: The axis to pick along. With None, `x` is flattened first.

    Returns:
        An array whose size along `axis` is that of `indices`.

    Example:
        >>> cn.take_along_axis(cn.asarray([[1, 2], [3, 4]]), [[1], [0]]).numpy().tolist()
        [[2], [3]]
    """
    x, axis = shapes.with_axis(x, axis)
    indices = _entry(indices)
    if not isinstance(indices, Array) or _is_mask(indices):
        raise IndexError("expected an array of integers as the indices")
    if indices.ndim != x.ndim:
        raise ValueError(f"expected indices with {x.ndim} axes, as the array has, got shape {indices.shape}")

    def every(other: int) -> Array:
        return creation.arange(x.shape[other], device=x.device)[(..., *[None] * (x.ndim - 1 - other))]

    return x[tuple([indices if other == axis else every(other) for other in range(x.ndim)])]
