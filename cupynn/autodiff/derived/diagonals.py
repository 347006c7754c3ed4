"""The diagonals and triangles of matrices."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from cupynn.autodiff.array import Array, ArrayLike
from cupynn.autodiff.ops import creation, reductions, shapes
from cupynn.autodiff.ops.conversion import as_array
from cupynn.autodiff.ops.elementwise import where


def _triangle(x: ArrayLike, keeps: Callable[[Array, Array], Array]) -> Array:
    """`keeps` takes each element's row and column."""
    x = as_array(x)
    if x.ndim < 2:
        raise ValueError(f"expected a matrix or a batch of them, got shape {x.shape}")
    rows, columns = (creation.arange(size, device=x.device) for size in x.shape[-2:])
    return where(keeps(rows[:, None], columns), x, False)


def tril(x: ArrayLike, /, k: int = 0) -> Array:
    """Sets the elements above a diagonal to zero.

    Args:
        x: An array of shape (..., M, N).
        k: The last diagonal to keep. 0 is the main one, and positive numbers are above it.

    Returns:
        A new array with the shape of `x`.

    Example:
        >>> cn.tril(cn.asarray([[1, 2], [3, 4]])).tolist()
        [[1, 0], [3, 4]]
    """
    return _triangle(x, lambda row, column: column - row <= k)


def triu(x: ArrayLike, /, k: int = 0) -> Array:
    """Sets the elements below a diagonal to zero.

    Args:
        x: An array of shape (..., M, N).
        k: The first diagonal to keep. 0 is the main one, and positive numbers are above it.

    Returns:
        A new array with the shape of `x`.

    Example:
        >>> cn.triu(cn.asarray([[1, 2], [3, 4]]), 1).tolist()
        [[0, 2], [0, 0]]
    """
    return _triangle(x, lambda row, column: column - row >= k)


def diagonal(x: ArrayLike, /, offset: int = 0, axis1: int = 0, axis2: int = 1) -> Array:
    """Takes a diagonal. As in NumPy, the first two axes are the default; `linalg.diagonal` uses the last two.

    Args:
        x: An array with at least two axes.
        offset: Which diagonal. 0 is the main one, and positive numbers are above it.
        axis1, axis2: The axes of the rows and of the columns.

    Returns:
        An array without those two axes, and with the diagonal as its last.

    Example:
        >>> cn.diagonal(cn.asarray([[1, 2], [3, 4]])).tolist()
        [1, 4]
    """
    x = shapes.moveaxis(x, (axis1, axis2), (-2, -1))
    (rows, columns), row, column = x.shape[-2:], max(-offset, 0), max(offset, 0)
    count = max(min(rows - row, columns - column), 0)
    return x.reshape(*x.shape[:-2], rows * columns)[..., row * columns + column :: columns + 1][..., :count]


def trace(x: ArrayLike, /, offset: int = 0, axis1: int = 0, axis2: int = 1, dtype: Any = None) -> Array:
    """Adds up a diagonal. As in NumPy, the first two axes are the default; `linalg.trace` uses the last two.

    Args:
        x: An array with at least two axes.
        offset: Which diagonal. 0 is the main one, and positive numbers are above it.
        axis1, axis2: The axes of the rows and of the columns.
        dtype: The type of the result, as for `sum`.

    Returns:
        An array without those two axes.

    Example:
        >>> int(cn.trace(cn.asarray([[1, 2], [3, 4]])))
        5
    """
    return reductions.sum(diagonal(x, offset, axis1, axis2), -1, dtype=dtype)


def diag(x: ArrayLike, /, k: int = 0) -> Array:
    """Makes a matrix with a vector on a diagonal, or takes a matrix's diagonal.

    Args:
        x: A vector or a matrix.
        k: Which diagonal. 0 is the main one, and positive numbers are above it.

    Returns:
        A square matrix for a vector, and a vector for a matrix.

    Example:
        >>> cn.diag(cn.asarray([1, 2])).tolist()
        [[1, 0], [0, 2]]
    """
    x = as_array(x)
    if x.ndim not in (1, 2):
        raise ValueError(f"expected a vector or a matrix, got shape {x.shape}")
    if x.ndim == 2:
        return diagonal(x, k)
    line = shapes.concat([x, creation.zeros(abs(k), x.dtype, device=x.device)])
    return _triangle(shapes.broadcast_to(line[:, None] if k > 0 else line, (len(line),) * 2), lambda i, j: j - i == k)
