"""Factorises untraced, finite float64 matrices of shape (count, rows, columns): by arrays/factor.cu, or by NumPy.

A matrix that has no such factors gives NaNs. To raise an error instead, the host would have to wait for the GPU.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from cupynn.autodiff.array import Array
from cupynn.autodiff.derived.diagonals import diagonal
from cupynn.autodiff.lazy import fusion
from cupynn.autodiff.ops import elementwise, indexing, ordering, reductions, shapes
from cupynn.autodiff.tape import Arrays
from cupynn.runtime.arguments import Struct
from cupynn.runtime.device import CPU, Gpu
from cupynn.runtime.kernel import Kernel, ceil_div

LARGEST_SIDE = 128  # On a GPU. One thread does all of a matrix's work, which grows with the cube of this.
_THREADS = 64  # Small blocks spread a small batch over more multiprocessors.


@functools.cache
def _kernel(entry: str) -> Kernel:
    return Kernel("arrays/factor.cu", entry, threads=_THREADS)


def _launch(entry: str, first: Array, second: Array | int = 0) -> tuple[Array, Array]:
    """What the kernel makes of copies of the two. A number as `second` is the side of a new square matrix."""
    gpu, count = first.device, len(first)
    assert isinstance(gpu, Gpu)
    memories = [
        gpu.empty((x, x, count), np.float64) if isinstance(x, int) else fusion.copied(shapes.moveaxis(x, 0, -1)).memory
        for x in (first, second)
    ]
    one, other = (Struct(values=gpu.address(x), rows=x.shape[0], columns=x.shape[1]) for x in memories)
    gpu.launch(_kernel(entry), ceil_div(count, _THREADS), first=one, second=other, count=count)
    return shapes.moveaxis(Array(memories[0], gpu), -1, 0), shapes.moveaxis(Array(memories[1], gpu), -1, 0)


def _on_host(function: Callable[..., Any], *inputs: Array) -> list[Array]:
    with np.errstate(all="ignore"):
        results = function(*[x.memory for x in inputs])
    return [Array(x, CPU) for x in (results if isinstance(results, tuple) else [results])]


def _or_nan(function: Callable[..., np.ndarray], *batches: np.ndarray) -> np.ndarray:
    """NumPy refuses a whole batch for one bad matrix, so halve it until that one is alone."""
    try:
        return function(*batches)
    except np.linalg.LinAlgError:
        if len(batches[0]) == 1:
            return np.full_like(batches[-1], np.nan)
    return np.concatenate(
        [_or_nan(function, *half) for half in zip(*[np.array_split(x, 2) for x in batches], strict=True)]
    )


def _diagonal(matrices: Array) -> Array:
    return diagonal(matrices, 0, 1, 2)


def _columns(matrices: Array, order: Array) -> Array:
    return indexing.take_along_axis(matrices, order[:, None], 2)


def _signs(values: Array) -> Array:
    return elementwise.copysign(1, values)


def _leading_signs(vectors: Array) -> Array:
    """Of each column's first element that is about the largest. Making those positive makes the devices agree."""
    sizes = abs(vectors)
    leaders = reductions.argmax(sizes > 0.999 * reductions.max(sizes, 1, keepdims=True), 1, keepdims=True)
    return _signs(indexing.take_along_axis(vectors, leaders, 1))


def solve(a: Array, b: Array) -> Arrays:
    return (
        _on_host(functools.partial(_or_nan, np.linalg.solve), a, b)
        if a.device is CPU
        else _launch("eliminate", a, b)[1:]
    )


def det(a: Array) -> Arrays:
    if a.device is CPU:
        return _on_host(np.linalg.det, a)
    return [reductions.prod(_diagonal(_launch("eliminate", a, a[:, :, :0])[0]), 1)]


def slogdet(a: Array) -> Arrays:
    if a.device is CPU:
        return _on_host(np.linalg.slogdet, a)
    pivots = _diagonal(_launch("eliminate", a, a[:, :, :0])[0])
    return reductions.prod(elementwise.sign(pivots), 1), reductions.sum(elementwise.log(abs(pivots)), 1)


def cholesky(a: Array) -> Arrays:
    return (
        _on_host(functools.partial(_or_nan, np.linalg.cholesky), a) if a.device is CPU else _launch("cholesky", a)[:1]
    )


def eigh(a: Array) -> Arrays:
    if a.device is CPU:
        values, vectors = _on_host(np.linalg.eigh, a)
    else:
        diagonalised, vectors = _launch("diagonalise", a, a.shape[1])
        values = _diagonal(diagonalised)
        order = ordering.order_of(values)
        values, vectors = indexing.take_along_axis(values, order), _columns(vectors, order)
    return values, vectors * _leading_signs(vectors) if a.size else vectors


def qr(a: Array, complete: bool) -> Arrays:
    """Of matrices that are not wide. R is square, and with `complete` so is Q."""
    rows, columns = a.shape[1:]
    if a.device is CPU:
        q, r = _on_host(lambda x: tuple(np.linalg.qr(x, "complete" if complete else "reduced")), a)
    else:
        r, reflections = _launch("triangulate", a, rows)
        q = reflections.mT
    return q if complete else q[:, :, :columns], r[:, :columns]


def svd(a: Array, complete: bool) -> Arrays:
    """U, the singular values and V, of matrices that are not wide. With `complete`, U is square."""
    columns = a.shape[2]
    if a.device is CPU:
        u, values, right = _on_host(lambda x: tuple(np.linalg.svd(x, complete)), a)
        right = right.mT
    else:
        turned, right = _launch("orthogonalise", a, columns)
        sizes = elementwise.ratio(turned, reductions.max(abs(turned), (1, 2), keepdims=True)) if a.size else turned
        order = ordering.order_of(reductions.sum(sizes * sizes, 1), descending=True)
        u, triangle = qr(_columns(turned, order), complete)  # This also finds directions for columns that are zero.
        signed = _diagonal(triangle)
        values, right = abs(signed), _columns(right, order) * _signs(signed)[:, None]
        values = indexing.take_along_axis(values, ordering.order_of(values, descending=True))  # Ties, up to rounding.
    if not a.size:
        return u, values, right
    signs = _leading_signs(right)
    return shapes.concat([u[:, :, :columns] * signs, u[:, :, columns:]], 2), values, right * signs
