"""Matrix products and norms."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from cupynn.autodiff import dtypes, views
from cupynn.autodiff.array import Array, ArrayLike
from cupynn.autodiff.lazy import fusion, products
from cupynn.autodiff.ops import conversion, elementwise, reductions, shapes
from cupynn.autodiff.tape import Arrays, Derivatives, Operation, bind, outline
from cupynn.autodiff.views import Axes
from cupynn.runtime.device import Gpu

__all__ = ["cross", "matmul", "norm", "vecdot", "vector_norm"]


class _Matmul(Operation):
    """(rows, depth) by (depth, columns), or a batch of each along one leading axis."""

    def apply(self, *inputs: Array) -> tuple[Array, ...]:
        left, right = inputs
        if isinstance(left.device, Gpu):
            return (products.matmul(left.device, left, right),)
        # NumPy has no fast product for float16.
        working = dtypes.FLOAT32 if left.dtype == dtypes.FLOAT16 else left.dtype
        with np.errstate(all="ignore"):
            product = np.matmul(left.memory, right.memory, dtype=working).astype(left.dtype, copy=False)
        return (Array(product, left.device),)

    def reverse(self, inputs: Arrays, outputs: Arrays, cotangents: Any, wanted: Sequence[bool]) -> Derivatives:
        (left, right), (cotangent,) = inputs, cotangents
        return [cotangent @ right.mT if wanted[0] else None, left.mT @ cotangent if wanted[1] else None]

    def forward(self, inputs: Arrays, outputs: Arrays, tangents: Any) -> Derivatives:
        (left, right), (left_tangent, right_tangent) = inputs, tangents
        if left_tangent is None or right_tangent is None:
            return [left @ right_tangent if left_tangent is None else left_tangent @ right]
        return [left_tangent @ right + left @ right_tangent]

    def residuals(self, inputs: Arrays, outputs: Arrays, wanted: Sequence[bool]) -> tuple[Arrays, Arrays]:
        return [x if needed else outline(x) for x, needed in zip(inputs, reversed(wanted), strict=True)], ()


def matmul(x1: ArrayLike, x2: ArrayLike, /) -> Array:
    """Multiplies matrices, as `x1 @ x2` does.

    Args:
        x1: An array of shape (..., M, K). A vector (K,) acts as one row.
        x2: An array of shape (..., K, N). A vector (K,) acts as one column.

    Returns:
        An array of shape (..., M, N), whose leading axes are broadcast. It lacks M or N where that input was a vector.

    Example:
        >>> cn.matmul(cn.ones((5, 2, 3)), cn.ones((3, 4))).shape
        (5, 2, 4)
    """
    left, right = conversion.promote((x1, x2))
    if not left.ndim or not right.ndim or left.shape[-1] != right.shape[-min(right.ndim, 2)]:
        raise ValueError(f"cannot multiply matrices of shapes {left.shape} and {right.shape}")
    if left.dtype == dtypes.BOOL:
        raise TypeError("matmul is not defined for bool")
    if right.ndim == 1:
        return matmul(left, right[:, None])[..., 0]
    if left.ndim == 1:
        return matmul(left[None], right)[..., 0, :]
    if right.ndim == 2:  # One tall product, whose gradient needs no matrix for each batch entry.
        rows = shapes.reshape(left, (math.prod(left.shape[:-1]), left.shape[-1]))
        return shapes.reshape(bind(_Matmul(), rows, right)[0], (*left.shape[:-1], right.shape[-1]))
    batch = views.common_shape(left.shape[:-2], right.shape[:-2])
    stacks = [
        shapes.broadcast_to(x, batch + x.shape[-2:]).reshape(math.prod(batch), *x.shape[-2:]) for x in (left, right)
    ]
    return shapes.reshape(bind(_Matmul(), *stacks)[0], (*batch, left.shape[-2], right.shape[-1]))


def vecdot(x1: ArrayLike, x2: ArrayLike, /, axis: int = -1) -> Array:
    """Computes dot products along one axis.

    Args:
        x1, x2: Arrays with the same size along `axis`. Their other axes broadcast.
        axis: The axis that holds the vectors.

    Returns:
        An array without that axis.

    Example:
        >>> cn.vecdot(cn.asarray([[1.0, 2.0], [3.0, 4.0]]), cn.asarray([10.0, 1.0])).numpy().tolist()
        [12.0, 34.0]
    """
    left, right = (shapes.moveaxis(x, axis, -1) for x in conversion.promote((x1, x2)))
    if left.shape[-1] != right.shape[-1]:
        raise ValueError(f"expected vectors of one length, got {left.shape[-1]} and {right.shape[-1]}")
    with fusion.deferred():
        return reductions.sum(left * right, -1)


def cross(x1: ArrayLike, x2: ArrayLike, /, axis: int = -1) -> Array:
    """Computes cross products along one axis.

    Args:
        x1, x2: Arrays of size 3 along `axis`. Their other axes broadcast.
        axis: The axis that holds the vectors.

    Returns:
        An array with the products along that axis.

    Example:
        >>> cn.linalg.cross([1, 0, 0], [0, 1, 0]).numpy().tolist()
        [0, 0, 1]
    """
    a, b = (shapes.unstack(x, axis) for x in conversion.promote((x1, x2)))
    if len(a) != 3 or len(b) != 3:
        raise ValueError(f"expected vectors of length 3, got {len(a)} and {len(b)}")
    return shapes.stack([a[i - 2] * b[i - 1] - a[i - 1] * b[i - 2] for i in range(3)], axis)


def vector_norm(x: ArrayLike, /, axis: Axes = None, *, keepdims: bool = False, ord: float = 2) -> Array:
    """Computes the lengths of vectors. The gradient at a zero vector is zero, not NaN.

    Args:
        x: An array of any shape.
        axis: The axis or axes that hold each vector. With None, all of `x` is one vector.
        keepdims: Whether the reduced axes stay in the result, with size 1.
        ord: The order of the norm, from 1 to `math.inf`. 2 is the Euclidean length.

    Returns:
        Floats, with the shape of `x` less those axes.

    Example:
        >>> cn.linalg.vector_norm(cn.asarray([[3.0, -4.0]]), axis=-1, ord=1).numpy().tolist()
        [7.0]
    """
    if isinstance(ord, str) or not ord >= 1:
        raise ValueError(f"expected a norm's order from 1 to infinity, got {ord!r}")
    x = conversion.as_array(x)
    with fusion.deferred():
        return _norm(x.astype(dtypes.widened(x.dtype)), axis, keepdims, float(ord)).astype(dtypes.floating(x.dtype))


def _norm(x: Array, axis: Axes, keepdims: bool, order: float) -> Array:
    if order == 2:
        return elementwise.root(reductions.sum(elementwise.square(x), axis, keepdims=keepdims))
    if order == math.inf and x.size:
        return reductions.max(abs(x), axis, keepdims=keepdims)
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
        ord: None or "fro" for the root of the sum of squares, which over two axes is the Frobenius norm. Over a single
            axis, it may also be a number from 1 to `math.inf`.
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
    if len(views.as_axes(axis, x.ndim)) > 1:
        raise ValueError(f"the only matrix norm is Frobenius, got ord={ord!r}; pass one axis, or use vector_norm")
    return vector_norm(x, axis, keepdims=keepdims, ord=ord)  # type: ignore[arg-type]
