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
    """The matrix product over the last two axes. The others broadcast, and a vector acts as a row or a column."""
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
    """The dot product along one axis. The others broadcast."""
    left, right = (shapes.moveaxis(x, axis, -1) for x in conversion.promote((x1, x2)))
    if left.shape[-1] != right.shape[-1]:
        raise ValueError(f"expected vectors of one length, got {left.shape[-1]} and {right.shape[-1]}")
    with fusion.deferred():
        return reductions.sum(left * right, -1)


def cross(x1: ArrayLike, x2: ArrayLike, /, axis: int = -1) -> Array:
    """The cross product along an axis of size 3. The others broadcast."""
    a, b = (shapes.unstack(x, axis) for x in conversion.promote((x1, x2)))
    if len(a) != 3 or len(b) != 3:
        raise ValueError(f"expected vectors of length 3, got {len(a)} and {len(b)}")
    return shapes.stack([a[i - 2] * b[i - 1] - a[i - 1] * b[i - 2] for i in range(3)], axis)


def vector_norm(x: ArrayLike, /, axis: Axes = None, *, keepdims: bool = False, ord: float = 2) -> Array:
    """The `ord`-norm of the elements along `axis`, for `ord` from 1 to infinity. Its gradient at zero is zero."""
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
    """`vector_norm` with NumPy's arguments. Over two axes it is the Frobenius norm."""
    x = conversion.as_array(x)
    if ord is None or ord == "fro":
        return vector_norm(x, axis, keepdims=keepdims)
    if len(views.as_axes(axis, x.ndim)) > 1:
        raise ValueError(f"the only matrix norm is Frobenius, got ord={ord!r}; pass one axis, or use vector_norm")
    return vector_norm(x, axis, keepdims=keepdims, ord=ord)  # type: ignore[arg-type]
