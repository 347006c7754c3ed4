"""Distinct values, and counts. Most of these wait for the GPU, since the values decide a result's size."""

from __future__ import annotations

import itertools
import math
from typing import Any, NamedTuple

from cupynn.autodiff import dtypes
from cupynn.autodiff.array import Array, ArrayLike
from cupynn.autodiff.ops import conversion, creation, ordering, reductions, shapes
from cupynn.autodiff.ops.conversion import as_array
from cupynn.autodiff.tape import detach
from cupynn.autodiff.views import Axes


class UniqueAll(NamedTuple):
    values: Array
    indices: Array
    inverse_indices: Array
    counts: Array


class UniqueCounts(NamedTuple):
    values: Array
    counts: Array


class UniqueInverse(NamedTuple):
    values: Array
    inverse_indices: Array


def _distinct(items: Array, nans_are_equal: bool = False) -> UniqueAll:
    """Of the slices along the first axis."""
    count, keys = len(items), detach(items).reshape(len(items), math.prod(items.shape[1:]))
    order = creation.arange(count, device=items.device)
    for column in reversed(range(keys.shape[1])):  # Stable sorts, from the least significant column.
        order = order[ordering.order_of(keys[order, column])]
    later, earlier = keys[order[1:]], keys[order[:-1]]
    differs = (later != earlier) & ((later == later) | (earlier == earlier) | (not nans_are_equal))
    is_first = shapes.concat([creation.ones(min(count, 1), bool, device=items.device), reductions.any(differs, 1)])
    (starts,) = ordering.true_positions(is_first, "unique")
    groups = ordering.running_sum(is_first.astype(dtypes.INT64)) - 1
    edges = shapes.concat([starts, creation.full(1, count, device=items.device)])
    return UniqueAll(items[order[starts]], order[starts], groups[ordering.order_of(order)], edges[1:] - edges[:-1])


def unique_all(x: ArrayLike, /) -> UniqueAll:
    """Finds the distinct elements, in ascending order. Each NaN is distinct.

    Args:
        x: An array of any shape.

    Returns:
        A named tuple of the `values`; the `indices` of their first occurrences in the flattened `x`; `inverse_indices`,
        for which `values[inverse_indices]` is `x`; and the `counts`.

    Example:
        >>> [part.tolist() for part in cn.unique_all(cn.asarray([7, 5, 7]))]
        [[5, 7], [1, 0], [1, 0, 1], [1, 2]]
    """
    x = as_array(x)
    found = _distinct(x.reshape(-1))
    return found._replace(inverse_indices=found.inverse_indices.reshape(x.shape))


def unique_counts(x: ArrayLike, /) -> UniqueCounts:
    """Finds the distinct elements, and how often each occurs.

    Args:
        x: An array of any shape.

    Returns:
        A named tuple of the `values` and `counts` of `unique_all`.

    Example:
        >>> cn.unique_counts(cn.asarray([7, 5, 7])).counts.tolist()
        [1, 2]
    """
    found = unique_all(x)
    return UniqueCounts(found.values, found.counts)


def unique_inverse(x: ArrayLike, /) -> UniqueInverse:
    """Finds the distinct elements, and which of them each element is.

    Args:
        x: An array of any shape.

    Returns:
        A named tuple of the `values` and `inverse_indices` of `unique_all`.

    Example:
        >>> cn.unique_inverse(cn.asarray([7, 5, 7])).inverse_indices.tolist()
        [1, 0, 1]
    """
    found = unique_all(x)
    return UniqueInverse(found.values, found.inverse_indices)


def unique_values(x: ArrayLike, /) -> Array:
    """Finds the distinct elements, in ascending order. Each NaN is distinct.

    Args:
        x: An array of any shape.

    Returns:
        A vector. Its gradient goes to each value's first occurrence.

    Example:
        >>> cn.unique_values(cn.asarray([7, 5, 7])).tolist()
        [5, 7]
    """
    return unique_all(x).values


def unique(
    x: ArrayLike,
    /,
    return_index: bool = False,
    return_inverse: bool = False,
    return_counts: bool = False,
    axis: int | None = None,
) -> Any:
    """NumPy's spelling of `unique_all`. Here all NaNs count as one value.

    Args:
        x: An array of any shape.
        return_index: Whether to return the position of each value's first occurrence.
        return_inverse: Whether to return which value each element is.
        return_counts: Whether to return how often each value occurs.
        axis: With an axis, whole slices along it are compared, such as the rows of a list of points.

    Returns:
        The distinct values in ascending order, or a tuple of them and what else was asked for.

    Example:
        >>> cn.unique(cn.asarray([[1, 2], [0, 3], [1, 2]]), axis=0).tolist()
        [[0, 3], [1, 2]]
    """
    x = as_array(x)
    if axis is None:
        values, indices, inverse, counts = _distinct(x.reshape(-1), nans_are_equal=True)
        inverse = inverse.reshape(x.shape)
    else:
        values, indices, inverse, counts = _distinct(shapes.moveaxis(x, axis, 0))
        values = shapes.moveaxis(values, 0, axis)
    extras = list(itertools.compress((indices, inverse, counts), (return_index, return_inverse, return_counts)))
    return (values, *extras) if extras else values


def count_nonzero(x: ArrayLike, /, axis: Axes = None, *, keepdims: bool = False) -> Array:
    """Counts the elements that are true, or not zero.

    Args:
        x: An array of any shape.
        axis: The axis or axes to reduce. None reduces all of them.
        keepdims: Whether the reduced axes stay in the result, with size 1.

    Returns:
        Integers, with the shape of `x` less the reduced axes.

    Example:
        >>> int(cn.count_nonzero(cn.asarray([0.0, 2.0, -1.0])))
        2
    """
    return reductions.sum(conversion.astype(x, dtypes.BOOL), axis, keepdims=keepdims)


def argwhere(x: ArrayLike, /) -> Array:
    """Lists the positions that `nonzero` finds, one in each row.

    Args:
        x: An array with at least one axis.

    Returns:
        Integers of shape (count, x.ndim).

    Example:
        >>> cn.argwhere(cn.asarray([[0, 5], [0, 0]])).tolist()
        [[0, 1]]
    """
    return shapes.stack(ordering.nonzero(x), 1)
