"""Reductions. Each takes one axis, several, or None for all of them."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from cupynn.autodiff import dtypes, views
from cupynn.autodiff.array import Array, ArrayLike
from cupynn.autodiff.lazy import fusion
from cupynn.autodiff.lazy.expressions import MAX, MIN, Reduction
from cupynn.autodiff.ops import conversion, creation, elementwise, shapes, structure
from cupynn.autodiff.tape import Arrays, Derivatives, Operation, bind, detach, innermost
from cupynn.autodiff.views import Axes


class _Extreme(Operation):
    """The largest or smallest element. Ties share the gradient equally."""

    def __init__(self, reduction: Reduction, axes: tuple[int, ...]) -> None:
        self.reduction, self.axes = reduction, axes

    def apply(self, *inputs: Array) -> tuple[Array, ...]:
        return (fusion.reduce(self.reduction, inputs[0], self.axes, inputs[0].dtype),)

    def _weighted(self, factor: Array, x: Array, extreme: Array) -> Array:
        winners = _winners(x, shapes.expand_dims(extreme, self.axes))
        count = sum(winners, self.axes, dtype=dtypes.widened(x.dtype), keepdims=True)
        return elementwise.where(winners, (factor / count).astype(x.dtype), 0)

    def reverse(self, inputs: Arrays, outputs: Arrays, cotangents: Any, wanted: Sequence[bool]) -> Derivatives:
        return [self._weighted(shapes.expand_dims(cotangents[0], self.axes), inputs[0], outputs[0])]

    def forward(self, inputs: Arrays, outputs: Arrays, tangents: Any) -> Derivatives:
        return [sum(self._weighted(tangents[0], inputs[0], outputs[0]), self.axes)]

    def batched(self, size: int, inputs: Arrays, mapped: Sequence[bool]) -> Arrays:
        return bind(_Extreme(self.reduction, tuple([axis + 1 for axis in self.axes])), *inputs)


def _winners(x: Array, extreme: Array) -> Array:
    """Where `x` reaches its extreme. A NaN beats every number."""
    return (x == extreme) | (x != x)


def _prepared(x: ArrayLike, axis: Axes) -> tuple[Array, tuple[int, ...], int]:
    """The array, its axes in order, and how many elements each result stands for."""
    x = conversion.as_array(x)
    axes = tuple(sorted(views.as_axes(axis, x.ndim)))
    return x, axes, math.prod([x.shape[position] for position in axes])


def _finished(result: Array, axes: tuple[int, ...], keepdims: bool) -> Array:
    return shapes.expand_dims(result, axes) if keepdims else result


def sum(x: ArrayLike, /, axis: Axes = None, *, dtype: Any = None, keepdims: bool = False) -> Array:
    """Adds up elements.

    Args:
        x: An array of any shape.
        axis: The axis or axes to reduce. None reduces all of them.
        dtype: The type to convert the elements to, and of the result. By default floats keep theirs, and integers and
            booleans add up in 64 bits.
        keepdims: Whether the reduced axes stay in the result, with size 1.

    Returns:
        The sums, with the shape of `x` less the reduced axes.

    Example:
        >>> cn.sum(cn.asarray([[1, 2], [3, 4]]), axis=0).numpy().tolist()
        [4, 6]
    """
    x, axes, _ = _prepared(x, axis)
    total_type = dtypes.summed(x.dtype if dtype is None else dtypes.checked(dtype))
    if dtype is not None and x.dtype != dtypes.BOOL:
        x = x.astype(dtype)
    total = bind(structure.Sum(axes, total_type), x)[0]
    return _finished(total if dtype is None else total.astype(dtype), axes, keepdims)


def mean(x: ArrayLike, /, axis: Axes = None, *, keepdims: bool = False) -> Array:
    """Averages elements. The mean of no elements is NaN.

    Args:
        x: An array of any shape. Integers and booleans give float32.
        axis: The axis or axes to reduce. None reduces all of them.
        keepdims: Whether the reduced axes stay in the result, with size 1.

    Returns:
        The means, with the shape of `x` less the reduced axes.

    Example:
        >>> cn.mean(cn.asarray([[1, 2], [3, 4]]), axis=1).numpy().tolist()
        [1.5, 3.5]
    """
    x, axes, count = _prepared(x, axis)
    return _finished(bind(structure.Sum(axes, dtypes.floating(x.dtype), count), x)[0], axes, keepdims)


def var(x: ArrayLike, /, axis: Axes = None, *, correction: float = 0, ddof: float = 0, keepdims: bool = False) -> Array:
    """Computes the variance: the sum of squared deviations from the mean, divided by their count less `correction`.

    Args:
        x: An array of any shape. Integers and booleans give float32.
        axis: The axis or axes to reduce. None reduces all of them.
        correction: 0 for the variance of a population, and 1 for the unbiased estimate from a sample.
        ddof: NumPy's name for `correction`.
        keepdims: Whether the reduced axes stay in the result, with size 1.

    Returns:
        The variances, with the shape of `x` less the reduced axes.

    Example:
        >>> x = cn.asarray([1.0, 3.0])
        >>> float(cn.var(x)), float(cn.var(x, correction=1))
        (1.0, 2.0)
    """
    x = conversion.as_array(x)
    return _variance(x, axis, _either(correction, ddof), keepdims).astype(dtypes.floating(x.dtype))


def std(x: ArrayLike, /, axis: Axes = None, *, correction: float = 0, ddof: float = 0, keepdims: bool = False) -> Array:
    """Computes the standard deviation, which is the square root of `var`. Where it is zero, so is its gradient.

    Args:
        x: An array of any shape. Integers and booleans give float32.
        axis: The axis or axes to reduce. None reduces all of them.
        correction: What is taken from the count of elements before dividing by it: 0 for a population, 1 for a sample.
        ddof: NumPy's name for `correction`.
        keepdims: Whether the reduced axes stay in the result, with size 1.

    Returns:
        The deviations, with the shape of `x` less the reduced axes.

    Example:
        >>> round(float(cn.std(cn.asarray([1.0, 5.0]))), 3)
        2.0
    """
    x = conversion.as_array(x)
    return elementwise.root(_variance(x, axis, _either(correction, ddof), keepdims)).astype(dtypes.floating(x.dtype))


def _either(correction: float, ddof: float) -> float:
    if correction and ddof:
        raise ValueError("expected correction or ddof, not both")
    return correction or ddof


def _variance(x: Array, axis: Axes, correction: float, keepdims: bool) -> Array:
    x, axes, count = _prepared(x.astype(dtypes.widened(x.dtype)), axis)
    squares = sum(elementwise.square(x - mean(x, axes, keepdims=True)), axes, keepdims=keepdims)
    return squares / (1.0 * (count - correction) if count > correction else 0)


def prod(x: ArrayLike, /, axis: Axes = None, *, dtype: Any = None, keepdims: bool = False) -> Array:
    """Multiplies elements together. Every derivative is right even where elements are zero.

    Args:
        x: An array of any shape. Integers and booleans are multiplied in 64 bits.
        axis: The axis or axes to reduce. None reduces all of them.
        dtype: The type to convert the elements to, and of the result.
        keepdims: Whether the reduced axes stay in the result, with size 1.

    Returns:
        The products, with the shape of `x` less the reduced axes.

    Example:
        >>> cn.prod(cn.asarray([[1, 2], [3, 4]]), axis=1).numpy().tolist()
        [2, 12]
    """
    x, axes, count = _prepared(x if dtype is None else conversion.astype(x, dtype), axis)
    x = shapes.moveaxis(x.astype(dtypes.summed(x.dtype)), axes, range(len(axes)))
    factors = shapes.reshape(x, (count, *x.shape[len(axes) :]))
    product = creation.ones(factors.shape[1:], dtype=x.dtype, device=x.device)
    while len(factors):
        half = len(factors) // 2
        if len(factors) % 2:
            product = product * factors[-1]
        factors = factors[:half] * factors[half : 2 * half]
    return _finished(product if dtype is None else product.astype(dtype), axes, keepdims)


def _extreme(reduction: Reduction, x: ArrayLike, axis: Axes, keepdims: bool) -> Array:
    x, axes, count = _prepared(x, axis)
    if count == 0:
        raise ValueError(f"there is no {reduction.cuda.lower()} of no elements: got shape {x.shape} and axis {axis}")
    if x.traced:
        fusion.compute(innermost(x))  # Its gradient compares with x again, and fused kernels may round differently.
    return _finished(bind(_Extreme(reduction, axes), x)[0], axes, keepdims)


def max(x: ArrayLike, /, axis: Axes = None, *, keepdims: bool = False) -> Array:
    """Finds the largest element, or NaN if there is one. Ties share the gradient equally.

    Args:
        x: An array whose reduced axes are not empty.
        axis: The axis or axes to reduce. None reduces all of them.
        keepdims: Whether the reduced axes stay in the result, with size 1.

    Returns:
        The largest values, with the shape of `x` less the reduced axes.

    Example:
        >>> cn.max(cn.asarray([[1, 5], [3, 4]]), axis=1).numpy().tolist()
        [5, 4]
    """
    return _extreme(MAX, x, axis, keepdims)


def min(x: ArrayLike, /, axis: Axes = None, *, keepdims: bool = False) -> Array:
    """Finds the smallest element, or NaN if there is one. Ties share the gradient equally.

    Args:
        x: An array whose reduced axes are not empty.
        axis: The axis or axes to reduce. None reduces all of them.
        keepdims: Whether the reduced axes stay in the result, with size 1.

    Returns:
        The smallest values, with the shape of `x` less the reduced axes.

    Example:
        >>> cn.min(cn.asarray([[1, 5], [3, 4]]), axis=1).numpy().tolist()
        [1, 3]
    """
    return _extreme(MIN, x, axis, keepdims)


def _position(reduction: Reduction, x: ArrayLike, axis: int | None, keepdims: bool) -> Array:
    x, axes, count = _prepared(detach(conversion.as_array(x)), axis)
    fusion.compute(innermost(x))  # Both passes must see the very same values.
    winners = _winners(x, _extreme(reduction, x, axes, True))
    shape = [size if position in axes else 1 for position, size in enumerate(x.shape)]
    positions = shapes.reshape(creation.arange(count, device=x.device), shape)
    return min(elementwise.where(winners, positions, count), axes, keepdims=keepdims)


def argmax(x: ArrayLike, /, axis: int | None = None, *, keepdims: bool = False) -> Array:
    """Finds the position of the first largest element, or of the first NaN.

    Args:
        x: An array whose reduced axes are not empty.
        axis: The axis to search along. With None, the position is in the flattened array.
        keepdims: Whether the reduced axes stay in the result, with size 1.

    Returns:
        Integers, with the shape of `x` less the reduced axes.

    Example:
        >>> cn.argmax(cn.asarray([[1, 5], [4, 4]]), axis=1).numpy().tolist()
        [1, 0]
    """
    return _position(MAX, x, axis, keepdims)


def argmin(x: ArrayLike, /, axis: int | None = None, *, keepdims: bool = False) -> Array:
    """Finds the position of the first smallest element, or of the first NaN.

    Args:
        x: An array whose reduced axes are not empty.
        axis: The axis to search along. With None, the position is in the flattened array.
        keepdims: Whether the reduced axes stay in the result, with size 1.

    Returns:
        Integers, with the shape of `x` less the reduced axes.

    Example:
        >>> int(cn.argmin(cn.asarray([[3, 5], [1, 4]])))
        2
    """
    return _position(MIN, x, axis, keepdims)


def any(x: ArrayLike, /, axis: Axes = None, *, keepdims: bool = False) -> Array:
    """Tests whether some element is true, or not zero.

    Args:
        x: An array of any shape.
        axis: The axis or axes to reduce. None reduces all of them.
        keepdims: Whether the reduced axes stay in the result, with size 1.

    Returns:
        Booleans, with the shape of `x` less the reduced axes.

    Example:
        >>> cn.any(cn.asarray([[0, 1], [0, 0]]), axis=1).numpy().tolist()
        [True, False]
    """
    return sum(conversion.astype(x, dtypes.BOOL), axis, keepdims=keepdims) != 0


def all(x: ArrayLike, /, axis: Axes = None, *, keepdims: bool = False) -> Array:
    """Tests whether every element is true, or not zero.

    Args:
        x: An array of any shape.
        axis: The axis or axes to reduce. None reduces all of them.
        keepdims: Whether the reduced axes stay in the result, with size 1.

    Returns:
        Booleans, with the shape of `x` less the reduced axes.

    Example:
        >>> cn.all(cn.asarray([[1, 1], [0, 1]]), axis=1).numpy().tolist()
        [True, False]
    """
    return sum(elementwise.logical_not(x), axis, keepdims=keepdims) == 0
