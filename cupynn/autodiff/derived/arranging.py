"""Repeats, shifts, pads, splits and joins arrays."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from cupynn.autodiff import dtypes, views
from cupynn.autodiff.array import Array, ArrayLike
from cupynn.autodiff.ops import conversion, creation, indexing, ordering, reductions, shapes, structure
from cupynn.autodiff.ops.conversion import as_array
from cupynn.autodiff.ops.elementwise import where
from cupynn.autodiff.views import Axes
from cupynn.runtime.device import CPU
from cupynn.runtime.discovery import DeviceLike

_PAD_MODES = "constant", "edge", "reflect", "symmetric", "wrap"


def array(obj: ArrayLike, /, dtype: Any = None, *, copy: bool | None = True, device: DeviceLike = None) -> Array:
    """Makes an `Array` with memory of its own. Apart from that it is `asarray`.

    Args:
        obj: A number, an `Array`, another library's array, or nested lists of those.
        dtype: The element type. By default arrays keep theirs, Python floats become float32, and Python integers int64.
        copy: As for `asarray`.
        device: "cpu", "cuda" or "cuda:N", with the default of `asarray`.

    Returns:
        An `Array` with the shape and values of `obj`.

    Example:
        >>> cn.array([[1, 2], [3, 4]]).shape
        (2, 2)
    """
    return conversion.asarray(obj, dtype, device, copy=copy)


def copy(x: ArrayLike, /) -> Array:
    """Copies an array into new memory, in C order. Gradients flow back through the copy.

    Args:
        x: An array of any shape.

    Returns:
        The copy.

    Example:
        >>> cn.ones(2).copy().tolist()
        [1.0, 1.0]
    """
    return conversion.asarray(x, copy=True)


def ravel(x: ArrayLike, /) -> Array:
    """Lines all the elements up, in C order.

    Args:
        x: An array of any shape.

    Returns:
        A vector, which is a view if `x` is contiguous.

    Example:
        >>> cn.ravel(cn.ones((2, 3))).shape
        (6,)
    """
    return shapes.reshape(x, -1)


def transpose(x: ArrayLike, /, axes: Sequence[int] | None = None) -> Array:
    """NumPy's spelling of `permute_dims`.

    Args:
        x: An array of any shape.
        axes: Every axis of `x`, in the new order. None reverses them.

    Returns:
        A view of `x`.

    Example:
        >>> cn.transpose(cn.ones((2, 3, 4))).shape
        (4, 3, 2)
    """
    x = as_array(x)
    return shapes.permute_dims(x, range(x.ndim)[::-1] if axes is None else axes)


def swapaxes(x: ArrayLike, /, axis1: int, axis2: int) -> Array:
    """Exchanges two axes.

    Args:
        x: An array of any shape.
        axis1, axis2: The two axes.

    Returns:
        A view of `x`.

    Example:
        >>> cn.swapaxes(cn.ones((2, 3, 4)), 0, -1).shape
        (4, 3, 2)
    """
    x = as_array(x)
    first, second = views.as_axis(axis1, x.ndim), views.as_axis(axis2, x.ndim)
    return shapes.permute_dims(x, [{first: second, second: first}.get(axis, axis) for axis in range(x.ndim)])


def broadcast_arrays(*arrays: ArrayLike) -> list[Array]:
    """Gives arrays the shape that they all broadcast to.

    Args:
        *arrays: The arrays. Each keeps its dtype.

    Returns:
        A list of views.

    Example:
        >>> [x.shape for x in cn.broadcast_arrays(cn.ones((2, 1)), cn.ones(3))]
        [(2, 3), (2, 3)]
    """
    given = [as_array(x, conversion.common_device(arrays)) for x in arrays]
    return [structure.broadcast(x, views.common_shape(*[x.shape for x in given])) for x in given]


def _with_axes(x: Array, ndim: int) -> Array:
    return x[(None,) * max(ndim - x.ndim, 0)]


def atleast_1d(x: ArrayLike, /) -> Array:
    """Turns a single number into a vector.

    Args:
        x: An array of any shape, or a number.

    Returns:
        A view with at least one axis.

    Example:
        >>> cn.atleast_1d(2.0).shape
        (1,)
    """
    return _with_axes(as_array(x), 1)


def atleast_2d(x: ArrayLike, /) -> Array:
    """Turns a number or a vector into a matrix of one row.

    Args:
        x: An array of any shape, or a number.

    Returns:
        A view with at least two axes.

    Example:
        >>> cn.atleast_2d([1, 2]).shape
        (1, 2)
    """
    return _with_axes(as_array(x), 2)


def hstack(arrays: Sequence[ArrayLike], /) -> Array:
    """Joins vectors end to end, and other arrays along their second axis.

    Args:
        arrays: A list or tuple of one or more arrays.

    Returns:
        An array with their common dtype.

    Example:
        >>> cn.hstack([cn.ones((4, 3)), cn.ones((4, 1))]).shape
        (4, 4)
    """
    parts = [_with_axes(part, 1) for part in shapes.joinable(arrays)]
    return shapes.concat(parts, min(parts[0].ndim - 1, 1))


def vstack(arrays: Sequence[ArrayLike], /) -> Array:
    """Joins arrays along their first axis. A vector counts as one row.

    Args:
        arrays: A list or tuple of one or more arrays.

    Returns:
        An array with their common dtype.

    Example:
        >>> cn.vstack([cn.ones((4, 3)), cn.ones(3)]).shape
        (5, 3)
    """
    return shapes.concat([_with_axes(part, 2) for part in shapes.joinable(arrays)])


def column_stack(arrays: Sequence[ArrayLike], /) -> Array:
    """Joins matrices side by side. A vector counts as one column.

    Args:
        arrays: A list or tuple of one or more arrays.

    Returns:
        An array with their common dtype.

    Example:
        >>> cn.column_stack([cn.ones((4, 3)), cn.ones(4)]).shape
        (4, 4)
    """
    return shapes.concat([part if part.ndim > 1 else part.reshape(-1, 1) for part in shapes.joinable(arrays)], 1)


def array_split(x: ArrayLike, /, sections: int | Sequence[int], axis: int = 0) -> list[Array]:
    """Cuts an array into pieces along one axis.

    Args:
        x: An array with at least one axis.
        sections: The number of pieces, of which the first ones may be one longer, or the positions to cut at.
        axis: The axis to cut along.

    Returns:
        A list of views.

    Example:
        >>> [piece.tolist() for piece in cn.array_split(cn.arange(5), 2)]
        [[0, 1, 2], [3, 4]]
    """
    x = as_array(x)
    axis = views.as_axis(axis, x.ndim)
    if np.ndim(sections):
        cuts = list(views.as_integers(sections))
    elif (count := views.as_integers(sections)[0]) > 0:
        size, longer = divmod(x.shape[axis], count)
        cuts = [piece * size + min(piece, longer) for piece in range(1, count)]
    else:
        raise ValueError(f"expected at least one section, got {sections}")
    return [indexing.index_axis(x, axis, slice(*ends)) for ends in zip([None, *cuts], [*cuts, None], strict=True)]


def split(x: ArrayLike, /, sections: int | Sequence[int], axis: int = 0) -> list[Array]:
    """Cuts an array into equal pieces, or at given positions, along one axis.

    Args:
        x: An array with at least one axis.
        sections: The number of pieces, which must divide the axis, or the positions to cut at.
        axis: The axis to cut along.

    Returns:
        A list of views.

    Example:
        >>> [piece.shape for piece in cn.split(cn.ones((8, 4)), [3], axis=1)]
        [(8, 3), (8, 1)]
    """
    pieces = array_split(x, sections, axis)
    if not np.ndim(sections) and pieces[0].shape != pieces[-1].shape:
        raise ValueError(f"{sections} equal pieces do not make up axis {axis}; array_split allows unequal ones")
    return pieces


def roll(x: ArrayLike, /, shift: int | Sequence[int], axis: Axes = None) -> Array:
    """Shifts elements along some axes. Those that leave at the end come back in at the start.

    Args:
        x: An array of any shape.
        shift: By how many places, or one such number for each axis.
        axis: The axis or axes. With None, the elements move in C order.

    Returns:
        A new array with the shape of `x`.

    Example:
        >>> cn.roll(cn.arange(4), 1).tolist()
        [3, 0, 1, 2]
    """
    x = as_array(x)
    if axis is None:
        return roll(x.reshape(-1), shift, 0).reshape(x.shape)
    shifts, axes = np.broadcast_arrays(np.array(views.as_integers(shift), int), np.array(views.as_integers(axis), int))
    for places, each in zip(shifts.tolist(), axes.tolist(), strict=True):
        along = views.as_axis(each, x.ndim)
        cut = -places % max(x.shape[along], 1)
        x = shapes.concat([indexing.index_axis(x, along, part) for part in (slice(cut, None), slice(cut))], along)
    return x if axes.size else copy(x)


def tile(x: ArrayLike, /, repetitions: int | Sequence[int]) -> Array:
    """Lays copies of a whole array next to each other.

    Args:
        x: An array of any shape.
        repetitions: The number of copies along each of the last axes. If there are more numbers, `x` gets more axes.

    Returns:
        A new array.

    Example:
        >>> cn.tile(cn.asarray([1, 2]), (2, 2)).tolist()
        [[1, 2, 1, 2], [1, 2, 1, 2]]
    """
    counts = views.as_shape(repetitions)
    x = _with_axes(as_array(x), len(counts))
    pairs = list(zip((1,) * (x.ndim - len(counts)) + counts, x.shape, strict=True))
    spread = shapes.broadcast_to(x[(None, slice(None)) * x.ndim], [size for pair in pairs for size in pair])
    return copy(spread).reshape([count * size for count, size in pairs])


def repeat(x: ArrayLike, /, repeats: ArrayLike, axis: int | None = None) -> Array:
    """Repeats each element along one axis.

    Args:
        x: An array of any shape.
        repeats: How many times, or a vector with a number for each element. For one on a GPU, the host waits.
        axis: The axis to repeat along. With None, `x` is flattened first.

    Returns:
        A new array.

    Example:
        >>> cn.repeat(cn.asarray([1, 2]), [3, 1]).tolist()
        [1, 1, 1, 2]
    """
    x, axis = shapes.with_axis(x, axis)
    before, size, after = x.shape[:axis], x.shape[axis], x.shape[axis + 1 :]
    if isinstance(repeats, int | np.integer):
        spread = shapes.broadcast_to(shapes.expand_dims(x, axis + 1), (*before, size, int(repeats), *after))
        return copy(spread).reshape((*before, size * repeats, *after))
    counts = as_array(repeats, CPU)
    if counts.dtype.kind == "f" and counts.size:
        raise TypeError(f"expected integers as the numbers of repeats, got {counts.dtype}")
    counts = shapes.broadcast_to(counts.astype(dtypes.INT64), size)
    total = ordering.read_size(where(reductions.any(counts < 0), -1, reductions.sum(counts)), "repeat")
    if total < 0:
        raise ValueError("the numbers of repeats cannot be negative")
    ends = ordering.running_sum(counts).to_device(x.device)
    return indexing.take(x, ordering.insertion_points(ends, creation.arange(total, device=x.device), right=True), axis)


def pad(x: ArrayLike, /, pad_width: Any, mode: str = "constant", *, constant_values: Any = 0) -> Array:
    """Adds elements before and after each axis.

    Args:
        x: An array of any shape.
        pad_width: How many: one number, a pair (before, after), or such a pair for each axis.
        mode: "constant", "edge", "reflect", "symmetric" or "wrap", as in NumPy.
        constant_values: The numbers for "constant", in the form of `pad_width`.

    Returns:
        A new array.

    Example:
        >>> cn.pad(cn.asarray([1, 2, 3]), (2, 1), "reflect").tolist()
        [3, 2, 1, 2, 3, 2]
    """
    x, widths = as_array(x), np.asarray(pad_width)
    if mode not in _PAD_MODES:
        raise ValueError(f"expected one of the modes {', '.join(_PAD_MODES)}, got {mode!r}")
    if widths.dtype.kind not in "iu":
        raise TypeError(f"expected integers as pad_width, got {pad_width!r}")
    pairs, fills = (np.broadcast_to(each, (x.ndim, 2)).tolist() for each in (widths, constant_values))
    for axis, (pair, values) in enumerate(zip(pairs, fills, strict=True)):
        if mode != "constant":
            x = indexing.take(x, np.pad(np.arange(x.shape[axis]), pair, mode), axis)  # type: ignore[call-overload]
        elif any(pair):
            sizes = [(*x.shape[:axis], width, *x.shape[axis + 1 :]) for width in pair]
            ends = [creation.full(*each, x.dtype, device=x.device) for each in zip(sizes, values, strict=True)]
            x = shapes.concat([ends[0], x, ends[1]], axis)
    return x if widths.any() else copy(x)
