"""Linear algebra on batches of matrices, which lie along the last two axes."""

from __future__ import annotations

from typing import Any

from numpy.linalg import LinAlgError

from cupynn.autodiff.array import Array, ArrayLike
from cupynn.autodiff.derived import diagonals
from cupynn.autodiff.linalg.decompositions import cholesky, eigh, eigvalsh, matrix_rank, pinv, qr, svd, svdvals
from cupynn.autodiff.linalg.norms import matrix_norm, norm, vector_norm
from cupynn.autodiff.linalg.products import cross, matmul, outer, tensordot, vecdot
from cupynn.autodiff.linalg.solving import det, inv, matrix_power, slogdet, solve
from cupynn.autodiff.missing import refusal
from cupynn.autodiff.ops.shapes import matrix_transpose

__all__ = [
    "LinAlgError", "cholesky", "cross", "det", "diagonal", "eigh", "eigvalsh", "inv", "matmul", "matrix_norm",
    "matrix_power", "matrix_rank", "matrix_transpose", "norm", "outer", "pinv", "qr", "slogdet", "solve", "svd",
    "svdvals", "tensordot", "trace", "vecdot", "vector_norm",
]  # fmt: skip

__getattr__ = refusal("cupynn.linalg", __all__)


def diagonal(x: ArrayLike, /, *, offset: int = 0) -> Array:
    """Takes a diagonal of each matrix.

    Args:
        x: Matrices of shape (..., M, N).
        offset: Which diagonal. 0 is the main one, and positive numbers are above it.

    Returns:
        An array with the diagonal in place of the last two axes.

    Example:
        >>> cn.linalg.diagonal(cn.ones((5, 3, 3))).shape
        (5, 3)
    """
    return diagonals.diagonal(x, offset, -2, -1)


def trace(x: ArrayLike, /, *, offset: int = 0, dtype: Any = None) -> Array:
    """Adds up a diagonal of each matrix.

    Args:
        x: Matrices of shape (..., M, N).
        offset: Which diagonal. 0 is the main one, and positive numbers are above it.
        dtype: The type of the result, as for `sum`.

    Returns:
        An array of shape (...).

    Example:
        >>> cn.linalg.trace(cn.ones((2, 3, 3))).tolist()
        [3.0, 3.0]
    """
    return diagonals.trace(x, offset, -2, -1, dtype)
