"""Linear systems, inverses and determinants."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.linalg import LinAlgError

from cupynn.autodiff import dtypes, views
from cupynn.autodiff.array import Array, ArrayLike
from cupynn.autodiff.lazy import fusion
from cupynn.autodiff.linalg import factors
from cupynn.autodiff.linalg.operation import Factorisation, identity_like, matrices
from cupynn.autodiff.ops import conversion, creation, reductions, shapes
from cupynn.autodiff.ops.conversion import as_array
from cupynn.autodiff.tape import Arrays, Derivatives

_LARGEST_BY_MINORS = 6  # The minors of such a matrix take 25 times its memory.


class SlogdetResult(NamedTuple):
    sign: Array
    logabsdet: Array


def _push_solve(a: Array, b: Array, x: Array, da: Array | None, db: Array | None) -> Derivatives:
    change: Any = db if da is None else -(da @ x) if db is None else db - da @ x
    return _solve(a, change)


def _push_det(a: Array, determinant: Array, da: Array) -> Derivatives:
    cofactors = _cofactors(a) if a.shape[-1] <= _LARGEST_BY_MINORS else determinant[..., None, None] * inv(a).mT
    return [reductions.sum(cofactors * da, (-2, -1))]


def _cofactors(a: Array) -> Array:
    """Unlike an inverse, they exist for a singular matrix too."""
    size = a.shape[-1]
    others = np.array([[other for other in range(size) if other != left_out] for left_out in range(size)])
    signs = conversion.asarray(1 - np.indices((size, size)).sum(0) % 2 * 2, a.dtype, a.device)
    return signs * det(a[..., others[:, None, :, None], others[None, :, None, :]])


class _Solve(Factorisation):
    """Its forward derivative is a solve itself, so transposing that would never end."""

    def reverse(self, inputs: Arrays, outputs: Arrays, cotangents: Any, wanted: Sequence[bool]) -> Derivatives:
        (db,) = _solve(inputs[0].mT, cotangents[0])
        return [-(db @ outputs[0].mT) if wanted[0] else None, db if wanted[1] else None]


_solve = _Solve(factors.solve, _push_solve)
_det = Factorisation(factors.det, _push_det)
_slogdet = Factorisation(factors.slogdet, lambda a, _, __, da: [None, reductions.sum(inv(a).mT * da, (-2, -1))])


def solve(x1: ArrayLike, x2: ArrayLike, /) -> Array:
    """Solves `x1 @ result == x2`. A singular matrix gives NaNs.

    Args:
        x1: Matrices of shape (..., N, N).
        x2: One vector (N,), or matrices of shape (..., N, K). For a vector for each matrix, pass `b[..., None]`.

    Returns:
        Floats of shape (..., N) or (..., N, K), with the leading axes broadcast.

    Example:
        >>> cn.linalg.solve(cn.asarray([[2.0, 0.0], [1.0, 1.0]]), [4.0, 3.0]).tolist()
        [2.0, 1.0]
    """
    a, b = conversion.promote((x1, x2), floating=True)
    a = matrices(a, square=True)
    if b.shape[-2:][:1] != a.shape[-1:]:
        raise ValueError(f"cannot solve matrices of shape {a.shape} for {b.shape}; vectors need a last axis of size 1")
    if b.ndim == 1:
        return solve(a, b[:, None])[..., 0]
    batch = views.common_shape(a.shape[:-2], b.shape[:-2])
    return _solve(*[shapes.broadcast_to(x, batch + x.shape[-2:]) for x in (a, b)])[0]


def inv(x: ArrayLike, /) -> Array:
    """Inverts matrices. A singular one gives NaNs.

    Args:
        x: Matrices of shape (..., N, N).

    Returns:
        Floats with the shape of `x`.

    Example:
        >>> cn.linalg.inv(cn.asarray([[2.0, 4.0], [2.0, 2.0]])).tolist()
        [[-0.5, 1.0], [0.5, -0.5]]
    """
    a = matrices(x, square=True)
    return solve(a, identity_like(a))


def det(x: ArrayLike, /) -> Array:
    """Computes determinants. Up to 6 × 6, every derivative is right at a singular matrix too. Past that it is NaN.

    Args:
        x: Matrices of shape (..., N, N).

    Returns:
        Floats of shape (...).

    Example:
        >>> float(cn.linalg.det(cn.asarray([[1, 2], [3, 4]])))
        -2.0
    """
    a = matrices(x, square=True)
    if a.shape[-1] > 3:
        return _det(a)[0]
    if not a.shape[-1]:
        return creation.ones(a.shape[:-2], a.dtype, device=a.device)
    with fusion.deferred():  # Written out, it is one kernel.
        wide = a.astype(dtypes.FLOAT64)
        return _expanded([[wide[..., i, j] for j in range(a.shape[-1])] for i in range(a.shape[-1])]).astype(a.dtype)


def _expanded(rows: list[list[Array]]) -> Array:
    """Along the first column."""
    if len(rows) == 1:
        return +rows[0][0]
    terms = [row[0] * _expanded([other[1:] for other in rows if other is not row]) for row in rows]
    return terms[0] - terms[1] + terms[2] if terms[2:] else terms[0] - terms[1]


def slogdet(x: ArrayLike, /) -> SlogdetResult:
    """Computes determinants as a sign and a logarithm, which does not overflow.

    Args:
        x: Matrices of shape (..., N, N).

    Returns:
        A named tuple of `sign` and `logabsdet`, each of shape (...). A singular matrix gives 0 and -inf.

    Example:
        >>> [round(float(part), 3) for part in cn.linalg.slogdet(cn.asarray([[1, 2], [3, 4]]))]
        [-1.0, 0.693]
    """
    return SlogdetResult(*_slogdet(matrices(x, square=True)))


def matrix_power(x: ArrayLike, n: int, /) -> Array:
    """Multiplies each matrix with itself.

    Args:
        x: Matrices of shape (..., N, N).
        n: The number of factors. A negative one takes the inverse.

    Returns:
        An array with the shape of `x`.

    Example:
        >>> cn.linalg.matrix_power(cn.asarray([[1, 1], [0, 1]]), 5).tolist()
        [[1, 5], [0, 1]]
    """
    a = as_array(x)
    if a.ndim < 2 or a.shape[-1] != a.shape[-2]:
        raise LinAlgError(f"expected a square matrix or a batch of them, got shape {a.shape}")
    if operator.index(n) < 0:
        return matrix_power(inv(a), -n)
    if n < 2:
        return conversion.copied(a if n else shapes.broadcast_to(identity_like(a), a.shape))
    even = matrix_power(a @ a, n // 2)
    return even @ a if n % 2 else even
