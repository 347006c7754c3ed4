"""Running sums and products, and the differences that undo them."""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import Any

from cupynn.autodiff import dtypes, views
from cupynn.autodiff.array import Array, ArrayLike
from cupynn.autodiff.ops import conversion, creation, indexing, ordering, shapes
from cupynn.autodiff.ops.conversion import as_array


def _scanned(
    scan: Callable[[Array], Array], x: ArrayLike, axis: int | None, dtype: Any, initial: int | None = None
) -> Array:
    x = as_array(x)
    x = x.astype(dtypes.summed(x.dtype) if dtype is None else dtype)
    if x.dtype == dtypes.BOOL:
        raise TypeError("expected an integer or float dtype to accumulate in, got bool")
    x, axis = shapes.with_axis(x, axis)
    rows = scan(shapes.moveaxis(x, axis, -1))
    if initial is not None:
        rows = shapes.concat([creation.full((*rows.shape[:-1], 1), initial, x.dtype, device=x.device), rows], -1)
    return shapes.moveaxis(rows, -1, axis)


def _vector_or_axis(x: ArrayLike, axis: int | None) -> Array:
    x = as_array(x)
    if axis is None and x.ndim > 1:
        raise ValueError(f"an array of shape {x.shape} needs an axis; cumsum and cumprod flatten it instead")
    return x


def cumulative_sum(
    x: ArrayLike, /, axis: int | None = None, *, dtype: Any = None, include_initial: bool = False
) -> Array:
    """Computes running sums along one axis. Floats are added in float64, in the same order on every run.

    Args:
        x: An array with at least one axis.
        axis: The axis to run along. Only a vector may leave it out.
        dtype: The type of the elements and the result. By default floats keep theirs, and the others take 64 bits.
        include_initial: Whether a zero comes first, which makes the axis one longer.

    Returns:
        The sums, with the shape of `x`.

    Example:
        >>> cn.cumulative_sum(cn.asarray([1, 2, 3]), include_initial=True).tolist()
        [0, 1, 3, 6]
    """
    return _scanned(ordering.running_sum, _vector_or_axis(x, axis), axis, dtype, 0 if include_initial else None)


def cumulative_prod(
    x: ArrayLike, /, axis: int | None = None, *, dtype: Any = None, include_initial: bool = False
) -> Array:
    """Computes running products along one axis. Every derivative is right even where elements are zero.

    Args:
        x: An array with at least one axis.
        axis: The axis to run along. Only a vector may leave it out.
        dtype: The type of the elements and the result. By default floats keep theirs, and the others take 64 bits.
        include_initial: Whether a one comes first, which makes the axis one longer.

    Returns:
        The products, with the shape of `x`.

    Example:
        >>> cn.cumulative_prod(cn.asarray([2, 3, 4]), include_initial=True).tolist()
        [1, 2, 6, 24]
    """
    return _scanned(ordering.running_product, _vector_or_axis(x, axis), axis, dtype, 1 if include_initial else None)


def cumsum(x: ArrayLike, /, axis: int | None = None, dtype: Any = None) -> Array:
    """NumPy's spelling of `cumulative_sum`.

    Args:
        x: An array of any shape.
        axis: The axis to run along. With None, `x` is flattened first.
        dtype: The type of the elements and the result.

    Returns:
        The running sums.

    Example:
        >>> cn.cumsum(cn.asarray([[1, 2], [3, 4]])).tolist()
        [1, 3, 6, 10]
    """
    return _scanned(ordering.running_sum, x, axis, dtype)


def cumprod(x: ArrayLike, /, axis: int | None = None, dtype: Any = None) -> Array:
    """NumPy's spelling of `cumulative_prod`.

    Args:
        x: An array of any shape.
        axis: The axis to run along. With None, `x` is flattened first.
        dtype: The type of the elements and the result.

    Returns:
        The running products.

    Example:
        >>> cn.cumprod(cn.asarray([[1, 2], [3, 4]]), axis=1).tolist()
        [[1, 2], [3, 12]]
    """
    return _scanned(ordering.running_product, x, axis, dtype)


def diff(x: ArrayLike, /, n: int = 1, axis: int = -1, prepend: ArrayLike = None, append: ArrayLike = None) -> Array:
    """Subtracts each element from the next one along an axis. For booleans it says whether the two differ.

    Args:
        x: An array with at least one axis.
        n: How many times to do that.
        axis: The axis to work along.
        prepend: A number, or an array that is joined to the start of that axis first.
        append: The same for its end.

    Returns:
        An array that is `n` shorter along `axis` than the joined one.

    Example:
        >>> cn.diff(cn.asarray([1, 4, 9]), prepend=0).tolist()
        [1, 3, 5]
    """
    if operator.index(n) < 0:
        raise ValueError(f"expected an order of at least 0, got {n}")
    x = as_array(x)
    axis = views.as_axis(axis, x.ndim)
    parts = conversion.promote([part for part in (prepend, x, append) if part is not None])
    if len(parts) > 1:
        edge = (*x.shape[:axis], 1, *x.shape[axis + 1 :])
        x = shapes.concat([part if part.ndim else shapes.broadcast_to(part, edge) for part in parts], axis)
    for _ in range(n):
        later, earlier = (indexing.index_axis(x, axis, part) for part in (slice(1, None), slice(-1)))
        x = later != earlier if x.dtype == dtypes.BOOL else later - earlier
    return x
