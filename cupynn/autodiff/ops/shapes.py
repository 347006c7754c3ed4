"""Operations that move elements without changing them, and the sum that undoes a broadcast."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence

import numpy as np

from cupynn.autodiff import views
from cupynn.autodiff.array import Array, ArrayLike
from cupynn.autodiff.ops import conversion, structure
from cupynn.autodiff.ops.structure import Assemble, sliced
from cupynn.autodiff.tape import bind
from cupynn.autodiff.views import Axes, Slicing
from cupynn.runtime.stand_in import span, taken


def broadcast_to(x: ArrayLike, /, shape: int | Sequence[int]) -> Array:
    """Repeats an array along new leading axes and along its axes of size 1, without copying it.

    Args:
        x: The array to repeat.
        shape: The shape of the result. Each axis of `x`, counted from the last, must have that size or size 1.

    Returns:
        A view of `x` with that shape.

    Example:
        >>> cn.broadcast_to(cn.arange(3), (2, 3)).numpy().tolist()
        [[0, 1, 2], [0, 1, 2]]
    """
    x, shape = conversion.as_array(x), views.as_shape(shape)
    views.check_broadcast(x.shape, shape)
    return structure.broadcast(x, shape)


def reshape(x: ArrayLike, /, shape: int | Sequence[int], *, copy: bool | None = None) -> Array:
    """Gives the same elements, in C order, another shape.

    Args:
        x: An array of any shape.
        shape: The new sizes. One of them may be -1, which takes what the others leave.
        copy: True always gives new memory, and False raises `ValueError` where a view is not possible.

    Returns:
        A view if `x` is contiguous, else a copy.

    Example:
        >>> cn.reshape(cn.arange(6), (-1, 2)).numpy().tolist()
        [[0, 1], [2, 3], [4, 5]]
    """
    x, asked = conversion.as_array(x), views.as_integers(shape)
    known = math.prod([size for size in asked if size != -1])
    shape = tuple([x.size // known if size == -1 and known else size for size in asked])
    if asked.count(-1) > 1 or math.prod(shape) != x.size or any(size < 0 for size in shape):
        raise ValueError(f"cannot reshape an array of shape {x.shape} to {asked}")
    if copy is False and not (x.traced or views.is_contiguous(x.memory) or views.with_unit_axes(x.shape, shape)):
        raise ValueError("only a contiguous array can be reshaped without a copy")
    return structure.reshaped(conversion.copied(x) if copy else x, shape)


def with_axis(x: ArrayLike, axis: int | None) -> tuple[Array, int]:
    """The array and the axis to work along, counted from the start. As in NumPy, None flattens the array."""
    array = reshape(x, -1) if axis is None else conversion.as_array(x)
    return array, views.as_axis(0 if axis is None else axis, array.ndim)


def expand_dims(x: ArrayLike, /, axis: int | Sequence[int] = 0) -> Array:
    """Inserts axes of size 1.

    Args:
        x: An array of any shape.
        axis: The position, or positions, that the new axes have in the result.

    Returns:
        A view of `x`.

    Example:
        >>> cn.expand_dims(cn.ones((2, 3)), axis=-1).shape
        (2, 3, 1)
    """
    x = conversion.as_array(x)
    ndim = x.ndim + len(views.as_integers(axis))
    axes, sizes = views.as_axes(axis, ndim), iter(x.shape)
    return sliced(x, Slicing([None if position in axes else span(next(sizes)) for position in range(ndim)]))


def squeeze(x: ArrayLike, /, axis: Axes = None) -> Array:
    """Removes axes of size 1.

    Args:
        x: An array of any shape.
        axis: The axis or axes to remove. One of another size raises `ValueError`. None removes all of size 1.

    Returns:
        A view of `x`.

    Example:
        >>> cn.squeeze(cn.ones((1, 3, 1)), axis=-1).shape
        (1, 3)
    """
    x = conversion.as_array(x)
    axes = views.as_axes([at for at, size in enumerate(x.shape) if size == 1] if axis is None else axis, x.ndim)
    if any(x.shape[position] != 1 for position in axes):
        raise ValueError(f"can only squeeze axes of size 1, got axis {axis} of shape {x.shape}")
    return sliced(x, Slicing([0 if position in axes else span(size) for position, size in enumerate(x.shape)]))


def permute_dims(x: ArrayLike, /, axes: Sequence[int]) -> Array:
    """Puts all the axes in a new order.

    Args:
        x: An array of any shape.
        axes: Every axis of `x`, once each.

    Returns:
        A view whose axis i is axis `axes[i]` of `x`.

    Example:
        >>> cn.permute_dims(cn.ones((2, 3, 4)), (2, 0, 1)).shape
        (4, 2, 3)
    """
    x = conversion.as_array(x)
    order = views.as_axes(axes, x.ndim)
    if len(order) != x.ndim:
        raise ValueError(f"expected an order for all {x.ndim} axes, got {axes}")
    return structure.permuted(x, order)


def matrix_transpose(x: ArrayLike, /) -> Array:
    """Transposes a matrix, or each matrix of a batch, as `x.mT` does.

    Args:
        x: An array of shape (..., M, N).

    Returns:
        A view of shape (..., N, M).

    Example:
        >>> cn.matrix_transpose(cn.ones((5, 2, 3))).shape
        (5, 3, 2)
    """
    return moveaxis(x, -1, -2)


def moveaxis(x: ArrayLike, source: int | Sequence[int], destination: int | Sequence[int], /) -> Array:
    """Moves some axes to new positions. The others keep their order.

    Args:
        x: An array of any shape.
        source: The axis or axes to move.
        destination: The position of each of them in the result.

    Returns:
        A view of `x`.

    Example:
        >>> cn.moveaxis(cn.ones((2, 3, 4)), 0, -1).shape
        (3, 4, 2)
    """
    x = conversion.as_array(x)
    old, new = views.as_axes(source, x.ndim), views.as_axes(destination, x.ndim)
    if len(old) != len(new):
        raise ValueError(f"expected as many destinations as sources, got {destination} for {source}")
    others = (axis for axis in range(x.ndim) if axis not in old)
    return permute_dims(x, [old[new.index(axis)] if axis in new else next(others) for axis in range(x.ndim)])


def flip(x: ArrayLike, /, axis: Axes = None) -> Array:
    """Reverses the order of the elements along some axes.

    Args:
        x: An array of any shape.
        axis: The axis or axes to reverse. None reverses all of them.

    Returns:
        A view with the shape of `x`.

    Example:
        >>> cn.flip(cn.asarray([[1, 2], [3, 4]]), axis=1).numpy().tolist()
        [[2, 1], [4, 3]]
    """
    x = conversion.as_array(x)
    axes = views.as_axes(axis, x.ndim)
    return sliced(x, Slicing([taken(size, np.s_[:: -1 if at in axes else 1]) for at, size in enumerate(x.shape)]))


def joinable(arrays: Sequence[ArrayLike]) -> list[Array]:
    if len(arrays) == 0:
        raise ValueError("expected at least one array to join")
    return conversion.promote(list(arrays))


def concat(arrays: Sequence[ArrayLike], /, axis: int | None = 0) -> Array:
    """Joins arrays along an existing axis.

    Args:
        arrays: A list or tuple of one or more arrays, whose shapes differ only along `axis`.
        axis: The axis to join along. With None, the arrays are flattened first.

    Returns:
        An array with their common dtype, whose size along `axis` is the sum of theirs.

    Example:
        >>> cn.concat([cn.ones((4, 3)), cn.ones((4, 2))], axis=-1).shape
        (4, 5)
    """
    parts = joinable(arrays)
    if axis is None:
        parts, axis = [reshape(part, -1) for part in parts], 0
    first = parts[0].shape
    axis = views.as_axis(axis, len(first))
    before, after = first[:axis], first[axis + 1 :]
    if any(part.ndim != len(first) or part.shape != (*before, part.shape[axis], *after) for part in parts):
        raise ValueError(f"expected shapes that differ only along axis {axis}, got {[part.shape for part in parts]}")
    edges = [0, *itertools.accumulate(part.shape[axis] for part in parts)]
    shape = (*before, edges[-1], *after)
    regions = [views.along(shape, axis, span(stop, start)) for start, stop in itertools.pairwise(edges)]
    return bind(Assemble(shape, regions), *parts)[0]


def stack(arrays: Sequence[ArrayLike], /, axis: int = 0) -> Array:
    """Joins arrays of one shape along a new axis.

    Args:
        arrays: A list or tuple of one or more arrays, all of the same shape.
        axis: The position of the new axis in the result.

    Returns:
        An array with their common dtype, and one more axis, of size `len(arrays)`.

    Example:
        >>> cn.stack([cn.zeros(4), cn.ones(4)], axis=-1).shape
        (4, 2)
    """
    return structure.stack(joinable(arrays), axis)


def unstack(x: ArrayLike, /, axis: int = 0) -> tuple[Array, ...]:
    """Splits an array along one axis, which undoes `stack`.

    Args:
        x: An array with at least one axis.
        axis: The axis to split along.

    Returns:
        A tuple with a view for each position along `axis`. The views lack that axis.

    Example:
        >>> u, v = cn.unstack(cn.asarray([[1, 2], [3, 4]]), axis=-1)
        >>> u.numpy().tolist(), v.numpy().tolist()
        ([1, 3], [2, 4])
    """
    return tuple(moveaxis(x, axis, 0))


def meshgrid(*arrays: ArrayLike, indexing: str = "xy") -> list[Array]:
    """Gives the coordinates of every point of a lattice.

    Args:
        *arrays: The coordinates along each axis, as vectors of lengths N1, N2, N3 and so on.
        indexing: "ij" gives results of shape (N1, N2, N3, ...). "xy" swaps the first two axes, as for a picture whose
            rows are y.

    Returns:
        A list with one view for each of `arrays`, all of the same shape.

    Example:
        >>> x, y = cn.meshgrid(cn.linspace(0, 1, 4), cn.linspace(0, 1, 3))
        >>> cn.stack([x, y], axis=-1).shape
        (3, 4, 2)
    """
    if indexing not in ("xy", "ij"):
        raise ValueError(f'expected the indexing "xy" or "ij", got {indexing!r}')
    lines = [reshape(line, -1) for line in joinable(arrays)] if arrays else []
    shape = [line.size for line in lines]
    grids = [
        broadcast_to(reshape(line, (line.size, *[1] * (len(lines) - 1 - axis))), shape)
        for axis, line in enumerate(lines)
    ]
    return [moveaxis(grid, 0, 1) for grid in grids] if indexing == "xy" and len(grids) > 1 else grids
