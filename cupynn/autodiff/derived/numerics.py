"""Comparisons with a tolerance, and exponentials that do not overflow."""

from __future__ import annotations

import math

import numpy as np

from cupynn.autodiff import dtypes
from cupynn.autodiff.array import Array, ArrayLike
from cupynn.autodiff.lazy import fusion
from cupynn.autodiff.ops import conversion, elementwise, reductions
from cupynn.autodiff.ops.conversion import as_array
from cupynn.autodiff.ops.elementwise import where
from cupynn.autodiff.tape import detach
from cupynn.autodiff.views import Axes


def isclose(x1: ArrayLike, x2: ArrayLike, /, rtol: float = 1e-5, atol: float = 1e-8, equal_nan: bool = False) -> Array:
    """Tests `abs(x1 - x2) <= atol + rtol * abs(x2)` for each element. Equal infinities are close.

    Args:
        x1, x2: Arrays or numbers that broadcast together.
        rtol, atol: The relative and the absolute tolerance.
        equal_nan: Whether two NaNs are close.

    Returns:
        Booleans with the shape that both broadcast to.

    Example:
        >>> cn.isclose(cn.asarray([1.0, 1.1]), 1.000001).tolist()
        [True, False]
    """
    a, b = conversion.promote((x1, x2))
    a, b = (detach(x if x.dtype.kind == "f" else x.astype(dtypes.FLOAT64)) for x in (a, b))
    with fusion.deferred():
        close = (abs(a - b) <= atol + rtol * abs(b)) & elementwise.isfinite(b) | (a == b)
        return close | (a != a) & (b != b) if equal_nan else close


def allclose(x1: ArrayLike, x2: ArrayLike, /, rtol: float = 1e-5, atol: float = 1e-8, equal_nan: bool = False) -> bool:
    """Tests whether `isclose` holds everywhere. It waits for the GPU.

    Args:
        x1, x2: Arrays or numbers that broadcast together.
        rtol, atol: The relative and the absolute tolerance.
        equal_nan: Whether two NaNs are close.

    Returns:
        A Python bool.

    Example:
        >>> cn.allclose(cn.ones(3), 1.000001)
        True
    """
    return bool(reductions.all(isclose(x1, x2, rtol, atol, equal_nan)))


def array_equal(x1: ArrayLike, x2: ArrayLike, /, equal_nan: bool = False) -> bool:
    """Tests whether two arrays have the same shape and elements. It waits for the GPU.

    Args:
        x1, x2: The arrays.
        equal_nan: Whether two NaNs are equal.

    Returns:
        A Python bool.

    Example:
        >>> cn.array_equal(cn.arange(2), [0, 1])
        True
    """
    a, b = conversion.promote((x1, x2))
    return a.shape == b.shape and bool(reductions.all((a == b) | (a != a) & (b != b) if equal_nan else a == b))


def nan_to_num(x: ArrayLike, /, *, nan: float = 0.0, posinf: float | None = None, neginf: float | None = None) -> Array:
    """Replaces the elements that are not finite.

    Args:
        x: An array of any shape.
        nan: What a NaN becomes.
        posinf, neginf: What the infinities become, by default the largest and the lowest float of the dtype.

    Returns:
        A new array with the shape and dtype of `x`.

    Example:
        >>> cn.nan_to_num(cn.asarray([1.0, cn.nan, cn.inf]), posinf=9).tolist()
        [1.0, 0.0, 9.0]
    """
    x = as_array(x)
    if x.dtype.kind != "f":
        return conversion.copied(x)
    largest = float(np.finfo(x.dtype).max)
    with fusion.deferred():
        limit = where(x == math.inf, largest if posinf is None else posinf, x)
        return where(x != x, nan, where(x == -math.inf, -largest if neginf is None else neginf, limit))


def _shifted(x: ArrayLike, axis: Axes) -> tuple[Array, Array, np.dtype]:
    """exp(x - shift) and the shift, which is the largest element if that is finite, and the result's dtype."""
    x = as_array(x)
    wide = x.astype(dtypes.widened(x.dtype))
    largest = (reductions.max if x.size else reductions.sum)(detach(wide), axis, keepdims=True)
    shift = where(elementwise.isfinite(largest), largest, 0)
    return elementwise.exp(wide - shift), shift, dtypes.floating(x.dtype)


def logsumexp(x: ArrayLike, /, axis: Axes = None, *, keepdims: bool = False) -> Array:
    """Computes log(sum(exp(x))), without overflow.

    Args:
        x: An array of any shape.
        axis: The axis or axes to reduce. None reduces all of them.
        keepdims: Whether the reduced axes stay in the result, with size 1.

    Returns:
        Floats, with the shape of `x` less the reduced axes.

    Example:
        >>> round(float(cn.logsumexp(cn.asarray([1000.0, 1000.0]))), 2)
        1000.69
    """
    with fusion.deferred():
        terms, shift, dtype = _shifted(x, axis)
        total = reductions.sum(terms, axis, keepdims=keepdims)
        return (elementwise.log(total) + shift.reshape(total.shape)).astype(dtype)


def softmax(x: ArrayLike, /, axis: Axes = -1) -> Array:
    """Computes exp(x) / sum(exp(x)), without overflow.

    Args:
        x: An array of any shape.
        axis: The axis or axes along which the results add up to 1. As in JAX, the default is the last. None is all.

    Returns:
        Floats with the shape of `x`.

    Example:
        >>> cn.softmax(cn.asarray([[1000.0, 1000.0], [0.0, -cn.inf]])).tolist()
        [[0.5, 0.5], [1.0, 0.0]]
    """
    with fusion.deferred():
        terms, _, dtype = _shifted(x, axis)
        return (terms / reductions.sum(terms, axis, keepdims=True)).astype(dtype)


def deg2rad(x: ArrayLike, /) -> Array:
    """Converts angles from degrees to radians.

    Args:
        x: An array or a number.

    Returns:
        Floats with the shape of `x`.

    Example:
        >>> round(float(cn.deg2rad(180)), 4)
        3.1416
    """
    return elementwise.multiply(x, math.pi / 180)


def rad2deg(x: ArrayLike, /) -> Array:
    """Converts angles from radians to degrees.

    Args:
        x: An array or a number.

    Returns:
        Floats with the shape of `x`.

    Example:
        >>> round(float(cn.rad2deg(cn.pi)))
        180
    """
    return elementwise.multiply(x, 180 / math.pi)


def real(x: ArrayLike, /) -> Array:
    """Gives the real part. There are no complex arrays, so that is `x` itself.

    Args:
        x: An array of any shape.

    Returns:
        `x` as an `Array`.

    Example:
        >>> cn.real(cn.ones(1)).tolist()
        [1.0]
    """
    return as_array(x)


def conj(x: ArrayLike, /) -> Array:
    """Gives the complex conjugate. There are no complex arrays, so that is a copy of `x`.

    Args:
        x: An array of any shape.

    Returns:
        A new array with the values of `x`.

    Example:
        >>> cn.conj(cn.ones(1)).tolist()
        [1.0]
    """
    return +as_array(x)
