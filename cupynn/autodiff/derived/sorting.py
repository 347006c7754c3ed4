"""Sorting and searching, and the statistics and sets that follow from an order."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from cupynn.autodiff import dtypes, views
from cupynn.autodiff.array import Array, ArrayLike
from cupynn.autodiff.ops import conversion, elementwise, indexing, ordering, shapes
from cupynn.autodiff.ops.conversion import as_array
from cupynn.autodiff.ops.elementwise import where
from cupynn.autodiff.views import Axes


def argsort(x: ArrayLike, /, axis: int | None = -1, *, descending: bool = False, stable: bool = True) -> Array:
    """Finds the positions that sort an array along one axis. A NaN counts as larger than every number.

    Args:
        x: An array with at least one axis.
        axis: The axis to sort along. With None, `x` is flattened first.
        descending: Whether the largest element comes first.
        stable: It has no effect, since equal elements always keep their order.

    Returns:
        Integers with the shape of `x`, for `take_along_axis`.

    Example:
        >>> cn.argsort(cn.asarray([3, 1, 2])).tolist()
        [1, 2, 0]
    """
    x, axis = shapes.with_axis(x, axis)
    return shapes.moveaxis(ordering.order_of(shapes.moveaxis(x, axis, -1), bool(descending)), -1, axis)


def sort(x: ArrayLike, /, axis: int | None = -1, *, descending: bool = False, stable: bool = True) -> Array:
    """Sorts a copy of an array along one axis. Each element's gradient goes back to where it came from.

    Args:
        x: An array with at least one axis. A NaN counts as larger than every number.
        axis: The axis to sort along. With None, `x` is flattened first.
        descending: Whether the largest element comes first.
        stable: It has no effect, since equal elements always keep their order.

    Returns:
        An array with the shape of `x`.

    Example:
        >>> cn.sort(cn.asarray([3, 1, 2]), descending=True).tolist()
        [3, 2, 1]
    """
    x, axis = shapes.with_axis(x, axis)
    return indexing.take_along_axis(x, argsort(x, axis, descending=descending), axis)


def searchsorted(x1: ArrayLike, x2: ArrayLike, /, side: str = "left", sorter: ArrayLike = None) -> Array:
    """Finds where values would go in a sorted vector. For a vector of each row's own, use `vmap`.

    Args:
        x1: A vector in ascending order.
        x2: The values to place, of any shape.
        side: "left" places a value before the elements that equal it, and "right" after them.
        sorter: The positions that sort `x1`, if it is not sorted itself.

    Returns:
        Integers from 0 to `len(x1)`, with the shape of `x2`.

    Example:
        >>> cn.searchsorted(cn.asarray([1.0, 2.0, 4.0]), [0.5, 2.0, 3.0]).tolist()
        [0, 1, 2]
    """
    if side not in ("left", "right"):
        raise ValueError(f'expected the side "left" or "right", got {side!r}')
    ordered, keys = conversion.promote((x1, x2))
    if ordered.ndim != 1:
        raise ValueError(f"expected a vector to search, got shape {ordered.shape}")
    return ordering.insertion_points(ordered if sorter is None else ordered[sorter], keys, side == "right")


def quantile(x: ArrayLike, /, q: Any, axis: Axes = None, *, keepdims: bool = False) -> Array:
    """Finds the value below which a share of the elements lie, by linear interpolation. Any NaN gives NaN.

    Args:
        x: An array whose reduced axes are not empty.
        q: The share, from 0 to 1, or a list of shares.
        axis: The axis or axes to reduce. None reduces all of them.
        keepdims: Whether the reduced axes stay in the result, with size 1.

    Returns:
        Floats with the shape of `q`, followed by that of `x` less the reduced axes.

    Example:
        >>> cn.quantile(cn.asarray([4, 0, 8]), [0.25, 1]).tolist()
        [2.0, 8.0]
    """
    x, shares = as_array(x), np.asarray(q, np.float64)
    if not ((shares >= 0) & (shares <= 1)).all():
        raise ValueError(f"expected quantiles from 0 to 1, got {q}")
    axes = views.as_axes(axis, x.ndim)
    count, lines = math.prod([x.shape[at] for at in axes]), shapes.moveaxis(x, axes, range(len(axes)))
    if not count:
        raise ValueError(f"there is no quantile of no elements: got shape {x.shape} and axis {axis}")
    ordered = sort(lines.reshape(count, *lines.shape[len(axes) :]), 0).astype(dtypes.floating(x.dtype))

    def at(position: float) -> Array:
        low, share = int(position), position % 1
        value = ordered[low] * (1 - share) + ordered[low + 1] * share if share else ordered[low]
        value = where(elementwise.isnan(ordered[-1]), math.nan, value)
        return shapes.expand_dims(value, axes) if keepdims else value

    results = shapes.stack([at(share * (count - 1)) for share in shares.ravel().tolist()])
    return results.reshape((*shares.shape, *results.shape[1:]))


def percentile(x: ArrayLike, /, q: Any, axis: Axes = None, *, keepdims: bool = False) -> Array:
    """Computes `quantile` for shares in percent.

    Args:
        x: An array whose reduced axes are not empty.
        q: The share, from 0 to 100, or a list of shares.
        axis: The axis or axes to reduce. None reduces all of them.
        keepdims: Whether the reduced axes stay in the result, with size 1.

    Returns:
        Floats with the shape of `q`, followed by that of `x` less the reduced axes.

    Example:
        >>> float(cn.percentile(cn.asarray([4, 0, 8]), 75))
        6.0
    """
    return quantile(x, np.asarray(q) / 100, axis, keepdims=keepdims)


def median(x: ArrayLike, /, axis: Axes = None, *, keepdims: bool = False) -> Array:
    """Finds the middle element, or the mean of the middle two. Any NaN gives NaN.

    Args:
        x: An array whose reduced axes are not empty.
        axis: The axis or axes to reduce. None reduces all of them.
        keepdims: Whether the reduced axes stay in the result, with size 1.

    Returns:
        Floats with the shape of `x` less the reduced axes.

    Example:
        >>> float(cn.median(cn.asarray([7, 1, 2, 4])))
        3.0
    """
    return quantile(x, 0.5, axis, keepdims=keepdims)


def interp(x: ArrayLike, xp: ArrayLike, fp: ArrayLike, /, left: ArrayLike = None, right: ArrayLike = None) -> Array:
    """Evaluates the straight lines between some points. It is differentiable in all its arguments.

    Args:
        x: Where to evaluate, of any shape.
        xp: The points' positions, as a vector in ascending order.
        fp: Their values.
        left: The result before the first point, by default that point's value.
        right: The same after the last point.

    Returns:
        Floats with the shape of `x`.

    Example:
        >>> cn.interp([-1.0, 0.5, 3.0], [0, 1, 2], [0, 10, 30]).tolist()
        [0.0, 5.0, 30.0]
    """
    x, xp, fp = conversion.promote((x, xp, fp), floating=True)
    if xp.ndim != 1 or xp.shape != fp.shape or not xp.size:
        raise ValueError(f"expected xp and fp to be vectors of one length, not zero, got {xp.shape} and {fp.shape}")
    high = elementwise.clip(ordering.insertion_points(xp, x, right=True), min(1, len(xp) - 1), len(xp) - 1)
    low, inside = elementwise.maximum(high - 1, 0), elementwise.clip(x, xp[0], xp[-1])
    width = xp[high] - xp[low]
    share = where(width == 0, 1, elementwise.ratio(inside - xp[low], width))
    line = fp[low] * (1 - share) + fp[high] * share
    return where(
        x < xp[0], fp[0] if left is None else left, where(x > xp[-1], fp[-1] if right is None else right, line)
    )
