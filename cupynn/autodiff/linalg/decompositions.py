"""Cholesky's, the eigenvalue, the QR and the singular value decomposition, and what is made of them.

Each `_push` gives the tangents of the factors from the tangent `da` of the matrix.
"""

from __future__ import annotations

import functools
from typing import Any, NamedTuple

import numpy as np

from cupynn.autodiff.array import Array, ArrayLike
from cupynn.autodiff.derived.diagonals import diagonal, tril, triu
from cupynn.autodiff.linalg import factors
from cupynn.autodiff.linalg.operation import Factorisation, identity_like, matrices
from cupynn.autodiff.linalg.solving import inv
from cupynn.autodiff.ops import conversion, creation, reductions, shapes
from cupynn.autodiff.ops.elementwise import where
from cupynn.autodiff.tape import Arrays, Derivatives, detach


class EighResult(NamedTuple):
    eigenvalues: Array
    eigenvectors: Array


class QRResult(NamedTuple):
    Q: Array
    R: Array


class SVDResult(NamedTuple):
    U: Array
    S: Array
    Vh: Array


def _symmetric(x: ArrayLike, upper: bool) -> Array:
    """From one triangle, as in NumPy."""
    a = matrices(x, square=True)
    a = a.mT if upper else a
    return tril(a) + triu(a.mT, 1)


def _over_gaps(numerators: Array, values: Array) -> Array:
    """Element (i, j) divided by values[j] - values[i], and zeros on the diagonal."""
    on_diagonal = identity_like(values) != 0
    return where(on_diagonal, 0, numerators / where(on_diagonal, 1, values[..., None, :] - values[..., None]))


def _with_complement(basis: Array, d_first: Array) -> Array:
    """The tangent of an orthogonal matrix, from that of its first columns. The others turn no more than they must."""
    first, rest = basis[..., : d_first.shape[-1]], basis[..., d_first.shape[-1] :]
    return shapes.concat([d_first, -(first @ (d_first.mT @ rest))], -1) if rest.shape[-1] else d_first


def _push_cholesky(a: Array, lower: Array, da: Array) -> Derivatives:
    inverse = inv(lower)
    change = inverse @ da @ inverse.mT
    return [lower @ (tril(change) - 0.5 * identity_like(a) * change)]


def _push_eigh(a: Array, values: Array, vectors: Array, da: Array) -> Derivatives:
    change = vectors.mT @ da @ vectors
    return diagonal(change, 0, -2, -1), vectors @ _over_gaps(change, values)


def _push_qr(a: Array, basis: Array, r: Array, da: Array) -> Derivatives:
    q, scaled = basis[..., : a.shape[-1]], da @ inv(r)
    change = q.mT @ scaled
    upper = triu(change) + tril(change, -1).mT
    return _with_complement(basis, scaled - q @ upper), upper @ r


def _push_svd(a: Array, basis: Array, values: Array, v: Array, da: Array) -> Derivatives:
    u, across, down = basis[..., : a.shape[-1]], values[..., None, :], values[..., None]
    change = u.mT @ da @ v
    du = u @ _over_gaps(change * across + change.mT * down, values * values)
    if a.shape[-2] > a.shape[-1]:
        du = du + (da @ v - u @ change) / across
    dv = v @ _over_gaps(change * down + change.mT * across, values * values)
    return _with_complement(basis, du), diagonal(change, 0, -2, -1), dv


_cholesky = Factorisation(factors.cholesky, _push_cholesky)
_eigh = Factorisation(factors.eigh, _push_eigh)


def cholesky(x: ArrayLike, /, *, upper: bool = False) -> Array:
    """Finds the lower triangular L for which `L @ L.mT` is `x`. A matrix that is not positive definite gives NaNs.

    Args:
        x: Symmetric matrices of shape (..., N, N). Only the lower triangle is read, and gets a gradient.
        upper: Whether to read the upper triangle instead, and to return `L.mT`.

    Returns:
        Floats with the shape of `x`.

    Example:
        >>> cn.linalg.cholesky(cn.asarray([[4, 2], [2, 10]])).tolist()
        [[2.0, 0.0], [1.0, 3.0]]
    """
    (lower,) = _cholesky(_symmetric(x, upper))
    return lower.mT if upper else lower


def eigh(x: ArrayLike, /, UPLO: str = "L") -> EighResult:
    """Finds the eigenvalues and eigenvectors of symmetric matrices.

    Where eigenvalues are equal, the eigenvectors have no derivative, and a gradient through them is not finite.

    Args:
        x: Symmetric matrices of shape (..., N, N).
        UPLO: "L" or "U", for the triangle that is read and gets a gradient.

    Returns:
        A named tuple of the `eigenvalues` (..., N), in ascending order, and the `eigenvectors` (..., N, N), as columns.
        The largest element of each eigenvector is positive.

    Example:
        >>> cn.linalg.eigh(cn.asarray([[2, 1], [1, 2]])).eigenvalues.round(3).tolist()
        [1.0, 3.0]
    """
    if UPLO not in ("L", "U", "l", "u"):
        raise ValueError(f'expected "L" or "U" as UPLO, got {UPLO!r}')
    return EighResult(*_eigh(_symmetric(x, UPLO in "Uu")))


def eigvalsh(x: ArrayLike, /, UPLO: str = "L") -> Array:
    """Finds the eigenvalues of symmetric matrices.

    Args:
        x: Symmetric matrices of shape (..., N, N).
        UPLO: "L" or "U", for the triangle that is read and gets a gradient.

    Returns:
        Floats of shape (..., N), in ascending order.

    Example:
        >>> cn.linalg.eigvalsh(cn.diag([3.0, 2.0])).tolist()
        [2.0, 3.0]
    """
    return eigh(x, UPLO).eigenvalues


def qr(x: ArrayLike, /, mode: str = "reduced") -> QRResult:
    """Factorises each matrix into one with orthonormal columns and an upper triangular one.

    Args:
        x: Matrices of shape (..., M, N). With K = min(M, N), a derivative needs K independent first columns.
        mode: "reduced" or "complete".

    Returns:
        A named tuple of `Q` (..., M, K) and `R` (..., K, N). With "complete", K is M.

    Example:
        >>> [factor.shape for factor in cn.linalg.qr(cn.ones((5, 3, 2)))]
        [(5, 3, 2), (5, 2, 2)]
    """
    if mode not in ("reduced", "complete"):
        raise ValueError(f'expected the mode "reduced" or "complete", got {mode!r}')
    a = matrices(x)
    rows, columns = a.shape[-2:]
    q, r = Factorisation(functools.partial(factors.qr, complete=mode == "complete"), _push_qr)(a[..., :rows])
    if rows < columns:
        r = shapes.concat([r, q.mT @ a[..., rows:]], -1)
    elif q.shape[-1] > columns:
        r = shapes.concat([r, creation.zeros_like(a[..., columns:, :])], -2)
    return QRResult(q, r)


def svd(x: ArrayLike, /, full_matrices: bool = True, compute_uv: bool = True) -> Any:
    """Factorises each matrix as `U @ diag(S) @ Vh`, where U and Vh are orthogonal.

    Where singular values are equal, their vectors have no derivative, and a gradient through them is not finite.

    Args:
        x: Matrices of shape (..., M, N). Let K be min(M, N).
        full_matrices: Whether U and Vh are square. If not, they have K columns and K rows.
        compute_uv: If False, the result is S alone.

    Returns:
        A named tuple of `U`, `S` and `Vh`. S has shape (..., K), and is in descending order.

    Example:
        >>> cn.linalg.svd(cn.asarray([[0, -2], [3, 0]])).S.tolist()
        [3.0, 2.0]
    """
    a = matrices(x)
    is_wide = a.shape[-2] < a.shape[-1]
    compute = functools.partial(factors.svd, complete=full_matrices and compute_uv)
    u, values, v = Factorisation(compute, _push_svd)(a.mT if is_wide else a)
    return values if not compute_uv else SVDResult(v, values, u.mT) if is_wide else SVDResult(u, values, v.mT)


def svdvals(x: ArrayLike, /) -> Array:
    """Finds the singular values of matrices.

    Args:
        x: Matrices of shape (..., M, N).

    Returns:
        Floats of shape (..., min(M, N)), in descending order.

    Example:
        >>> cn.linalg.svdvals(cn.diag([2.0, -3.0])).tolist()
        [3.0, 2.0]
    """
    return svd(x, compute_uv=False)


def _threshold(a: Array, values: Array, rtol: ArrayLike) -> Array:
    """At or below it a singular value counts as zero."""
    rtol = max(a.shape[-2:]) * float(np.finfo(a.dtype).eps) if rtol is None else rtol
    return detach(values[..., :1]) * conversion.asarray(rtol, a.dtype, a.device)[..., None]


def matrix_rank(x: ArrayLike, /, *, rtol: ArrayLike = None) -> Array:
    """Counts the singular values that are not negligible.

    Args:
        x: Matrices of shape (..., M, N).
        rtol: The share of the largest singular value that is negligible, by default max(M, N) times the dtype's eps.

    Returns:
        Integers of shape (...).

    Example:
        >>> int(cn.linalg.matrix_rank(cn.ones((3, 3))))
        1
    """
    a = detach(matrices(x))
    values = svdvals(a)
    return reductions.sum(values > _threshold(a, values, rtol), -1)


def _pseudoinverse(a: Array, rtol: Array) -> Arrays:
    u, values, vh = svd(a, full_matrices=False)
    return [(vh.mT * where(values > values[..., :1] * rtol[..., 0], 1 / values, 0)[..., None, :]) @ u.mT]


def _push_pinv(a: Array, rtol: Array, p: Array, da: Array, _: None) -> Derivatives:
    """Golub and Pereyra's, at a constant rank. Unlike one through `svd`, it holds where singular values are equal."""
    left, right = p @ p.mT @ da.mT, da.mT @ p.mT @ p
    return [left - left @ a @ p + right - p @ a @ right - p @ da @ p]


def pinv(x: ArrayLike, /, *, rtol: ArrayLike = None) -> Array:
    """Computes pseudoinverses, with which `pinv(a) @ b` solves a problem of least squares.

    Args:
        x: Matrices of shape (..., M, N).
        rtol: The share of the largest singular value that is negligible, by default max(M, N) times the dtype's eps.

    Returns:
        Floats of shape (..., N, M).

    Example:
        >>> cn.linalg.pinv(cn.asarray([[1.0], [1.0]])).round(3).tolist()
        [[0.5, 0.5]]
    """
    a = matrices(x)
    shares = _threshold(a, creation.ones((*a.shape[:-2], 1), a.dtype, device=a.device), rtol)
    a = shapes.broadcast_to(a, shares.shape[:-1] + a.shape[-2:])
    return Factorisation(_pseudoinverse, _push_pinv)(a, detach(shares)[..., None])[0]
