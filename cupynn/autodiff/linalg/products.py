"""Products of vectors, matrices and tensors."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from cupynn.autodiff import dtypes, views
from cupynn.autodiff.array import Array, ArrayLike
from cupynn.autodiff.lazy import fusion, products
from cupynn.autodiff.ops import conversion, reductions, shapes, structure
from cupynn.autodiff.tape import Arrays, Derivatives, Operation, bind, outline
from cupynn.runtime.device import Gpu

_SMALL_SIDE = 8  # A batch of such matrices would leave nearly all of each of the matrix kernel's tiles empty.


class _Matmul(Operation):
    """(rows, depth) by (depth, columns), or a batch of each along one leading axis."""

    def apply(self, *inputs: Array) -> tuple[Array, ...]:
        left, right = inputs
        if isinstance(left.device, Gpu):
            if (
                len(left.shape) == 3
                and max(*left.shape[1:], right.shape[2]) <= _SMALL_SIDE
                and left.dtype != dtypes.FLOAT16
            ):
                with fusion.deferred():
                    return (reductions.sum(left[:, :, None] * right.mT[:, None], -1, dtype=left.dtype),)
            return (products.matmul(left.device, left, right),)
        # NumPy has no fast product for float16.
        working = dtypes.FLOAT32 if left.dtype == dtypes.FLOAT16 else left.dtype
        with np.errstate(all="ignore"):
            product = np.matmul(left.memory, right.memory, dtype=working).astype(left.dtype, copy=False)
        return (Array(product, left.device),)

    def reverse(self, inputs: Arrays, outputs: Arrays, cotangents: Any, wanted: Sequence[bool]) -> Derivatives:
        (left, right), (cotangent,) = inputs, cotangents
        return [
            bind(self, cotangent, structure.transposed(right))[0] if wanted[0] else None,
            bind(self, structure.transposed(left), cotangent)[0] if wanted[1] else None,
        ]

    def forward(self, inputs: Arrays, outputs: Arrays, tangents: Any) -> Derivatives:
        (left, right), (left_tangent, right_tangent) = inputs, tangents
        if left_tangent is None or right_tangent is None:
            return [left @ right_tangent if left_tangent is None else left_tangent @ right]
        return [left_tangent @ right + left @ right_tangent]

    def residuals(self, inputs: Arrays, outputs: Arrays, wanted: Sequence[bool]) -> tuple[Arrays, Arrays]:
        return [x if needed else outline(x) for x, needed in zip(inputs, reversed(wanted), strict=True)], ()

    def batched(self, size: int, inputs: Arrays, mapped: Sequence[bool]) -> Arrays:
        left, right = inputs
        return [(right.mT @ left.mT).mT if left.ndim == 2 and not mapped[0] else left @ right]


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
    if left.dtype.kind == "b":
        raise TypeError("matmul is not defined for bool")
    if len(left.shape) == len(right.shape) == 2 and left.shape[1] == right.shape[0]:
        return bind(_Matmul(), left, right)[0]
    if not left.ndim or not right.ndim or left.shape[-1] != right.shape[-min(right.ndim, 2)]:
        raise ValueError(f"cannot multiply matrices of shapes {left.shape} and {right.shape}")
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


def tensordot(x1: ArrayLike, x2: ArrayLike, /, axes: int | Sequence[Any] = 2) -> Array:
    """Multiplies two arrays, and sums over pairs of their axes.

    Args:
        x1, x2: Arrays whose paired axes have equal sizes.
        axes: A number n pairs the last n axes of `x1` with the first n of `x2`. Two lists pair the axes that they name.

    Returns:
        An array with the other axes of `x1`, and then those of `x2`.

    Example:
        >>> cn.tensordot(cn.ones((2, 3, 4)), cn.ones((4, 5)), axes=1).shape
        (2, 3, 5)
    """
    left, right = conversion.promote((x1, x2))
    first, second = axes if isinstance(axes, Sequence) else (range(-axes, 0), range(axes))
    first, second = views.as_axes(first, left.ndim), views.as_axes(second, right.ndim)
    sizes = [left.shape[axis] for axis in first]
    if sizes != [right.shape[axis] for axis in second]:
        raise ValueError(f"the axes {first} of shape {left.shape} do not match the axes {second} of {right.shape}")
    left, right = shapes.moveaxis(left, first, range(-len(sizes), 0)), shapes.moveaxis(right, second, range(len(sizes)))
    before, after, depth = left.shape[: left.ndim - len(sizes)], right.shape[len(sizes) :], math.prod(sizes)
    return (left.reshape(math.prod(before), depth) @ right.reshape(depth, math.prod(after))).reshape((*before, *after))


def dot(x1: ArrayLike, x2: ArrayLike, /) -> Array:
    """NumPy's product: that of `matmul` for vectors and matrices, and a plain one with a single number.

    Args:
        x1, x2: The arrays. The sum is over the last axis of `x1`, and the second last or only axis of `x2`.

    Returns:
        An array with the other axes of `x1`, and then those of `x2`.

    Example:
        >>> int(cn.dot([1, 2], [3, 4]))
        11
    """
    left, right = conversion.promote((x1, x2))
    return tensordot(left, right, (-1, -min(right.ndim, 2))) if left.ndim and right.ndim else left * right


def outer(x1: ArrayLike, x2: ArrayLike, /) -> Array:
    """Multiplies every element of one vector with every element of another.

    Args:
        x1, x2: Vectors of lengths M and N. Other arrays are flattened.

    Returns:
        An array of shape (M, N).

    Example:
        >>> cn.outer([1, 2], [1, 10]).tolist()
        [[1, 10], [2, 20]]
    """
    left, right = conversion.promote((x1, x2))
    return left.reshape(-1, 1) * right.reshape(-1)
