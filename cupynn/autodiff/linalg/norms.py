"""Norms of vectors and of matrices."""

from __future__ import annotations

import math

from cupynn.autodiff import dtypes, views
from cupynn.autodiff.array import Array, ArrayLike
from cupynn.autodiff.lazy import fusion
from cupynn.autodiff.linalg import decompositions
from cupynn.autodiff.ops import conversion, elementwise, reductions, shapes
from cupynn.autodiff.views import Axes


def vector_norm(x: ArrayLike, /, axis: Axes = None, *, keepdims: bool = False, ord: float = 2) -> Array:
    """Computes the lengths of vectors. The gradient at a zero vector is zero, not NaN.

    Args:
        x: An array of any shape.
        axis: The axis or axes that hold each vector. With None, all of `x` is one vector.
        keepdims: Whether the reduced axes stay in the result, with size 1.
        ord: The order of the norm. 2 is the Euclidean length, `inf` the largest size, and 0 counts what is not zero.

    Returns:
        Floats, with the shape of `x` less those axes.

    Example:
        >>> cn.linalg.vector_norm(cn.asarray([[3.0, -4.0]]), axis=-1, ord=1).numpy().tolist()
        [7.0]
    """
    if isinstance(ord, str) or math.isnan(ord):
        raise ValueError(f"expected a number as the order of a vector's norm, got {ord!r}")
    x = conversion.as_array(x)
    with fusion.deferred():
        return _norm(x.astype(dtypes.widened(x.dtype)), axis, keepdims, float(ord)).astype(dtypes.floating(x.dtype))


def _norm(x: Array, axis: Axes, keepdims: bool, order: float) -> Array:
    if order == 2:
        return elementwise.root(reductions.sum(elementwise.square(x), axis, keepdims=keepdims))
    if math.isinf(order) and x.size:
        return (reductions.max if order > 0 else reductions.min)(abs(x), axis, keepdims=keepdims)
    if order == 0:
        return reductions.sum(x != 0, axis, dtype=x.dtype, keepdims=keepdims)
    total = reductions.sum(abs(x) ** order, axis, keepdims=keepdims)
    return (
        total
        if order == 1
        else elementwise.where(total == 0, 0, elementwise.where(total == 0, 1, total) ** (1 / order))
    )


def norm(x: ArrayLike, /, ord: float | str | None = None, axis: Axes = None, keepdims: bool = False) -> Array:
    """Computes a norm, with NumPy's order of arguments. The gradient at a zero vector is zero, not NaN.

    Args:
        x: An array of any shape.
        ord: None or "fro" for the root of the sum of squares, or the Frobenius norm over two axes. Other orders are
            those of `vector_norm` over one axis, and of `matrix_norm` over two.
        axis: The axis or axes to reduce. None reduces all of them.
        keepdims: Whether the reduced axes stay in the result, with size 1.

    Returns:
        Floats, with the shape of `x` less those axes.

    Example:
        >>> round(float(cn.linalg.norm(cn.asarray([3.0, 4.0]))), 3)
        5.0
        >>> cn.linalg.norm(cn.ones((100, 3)), axis=-1).shape
        (100,)
    """
    x = conversion.as_array(x)
    if ord is None or ord == "fro":
        return vector_norm(x, axis, keepdims=keepdims)
    axes = views.as_axes(axis, x.ndim)
    if len(axes) > 2:
        raise ValueError(f"a norm of order {ord!r} is over one axis or two, got {len(axes)}")
    if len(axes) < 2:
        return vector_norm(x, axis, keepdims=keepdims, ord=ord)  # type: ignore[arg-type]
    result = matrix_norm(shapes.moveaxis(x, axes, (-2, -1)), ord=ord)
    return shapes.expand_dims(result, axes) if keepdims else result


def matrix_norm(x: ArrayLike, /, *, keepdims: bool = False, ord: float | str | None = "fro") -> Array:
    """Computes the norms of matrices.

    Args:
        x: Matrices of shape (..., M, N).
        keepdims: Whether the last two axes stay in the result, with size 1.
        ord: "fro" for the root of the sum of squares, or "nuc" for the sum of the singular values. 1, 2 and `inf` give
            the largest column sum, singular value and row sum, and their negatives the smallest.

    Returns:
        Floats of shape (...).

    Example:
        >>> float(cn.linalg.matrix_norm(cn.asarray([[1, -2], [3, 4]]), ord=1))
        6.0
    """
    (a,) = conversion.promote([x], floating=True)
    if ord is None or ord == "fro":
        return vector_norm(a, (-2, -1), keepdims=keepdims)
    if ord not in ("nuc", 1, -1, 2, -2, math.inf, -math.inf):
        raise ValueError(f'expected "fro", "nuc", ±1, ±2 or ±inf as the order of a matrix\'s norm, got {ord!r}')
    parts = decompositions.svdvals(a) if ord in ("nuc", 2, -2) else reductions.sum(abs(a), -2 if ord in (1, -1) else -1)
    combine = reductions.sum if isinstance(ord, str) or not a.size else reductions.max if ord > 0 else reductions.min
    return combine(parts, -1)[(..., *[None] * 2 * keepdims)]
