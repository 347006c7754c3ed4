"""From a grid's vertices to its entries, in wrapping uint32 arithmetic."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from functools import cache, reduce
from itertools import groupby

import numpy as np

from cupynn.fields.calculus import pcg
from cupynn.fields.encodings.grid.shape import GridShape, Level

PRIMES = (1958374283, 2654435761, 805459861, 3674653429, 2097192037, 1434869437, 2165219737)
XOR_FACTORS = {"Prime": PRIMES, "CoherentPrime": (1, *PRIMES[1:]), "ReversedPrime": PRIMES[::-1]}
BASE = 2531011
SEED = 1337  # Of the Rng hash and of stochastic interpolation, whatever the field's seed.


def parameter_indices(grid: GridShape, levels: Sequence[Level], vertices: np.ndarray) -> np.ndarray:
    """Of the first feature at each corner, as (corners, levels, rows). The last axis of the grid varies fastest.

    `vertices` is (n_dims, vertices along an axis, levels, rows).
    """
    n_dims, side, _, rows = vertices.shape
    indices = np.empty((side**n_dims, len(levels), rows), np.intp)
    first = 0
    for addressing, group in groupby(levels, lambda level: level.addressing):
        run = list(group)
        span = slice(first, first + len(run))
        if addressing == "first_entry":
            indices[:, span] = 0
        else:
            keys = (
                _hash(grid.hash, vertices[:, :, span]) if addressing == "hashed" else _dense(run, vertices[:, :, span])
            )
            indices[:, span] = _modulo(keys, [level.size for level in run])
        first = span.stop
    indices *= grid.n_features
    indices += np.array([level.offset for level in levels], np.intp)[:, None]
    return indices


def _dense(levels: Sequence[Level], vertices: np.ndarray) -> np.ndarray:
    strides = (_words([level.resolution**axis for level in levels]) for axis in range(len(vertices)))
    return _over_corners(np.add, map(np.multiply, vertices, strides))


def _hash(name: str, vertices: np.ndarray) -> np.ndarray:
    n_dims = len(vertices)
    if name == "Rng":
        shifted = (v.astype(np.uint64) << np.uint64(axis * (64 // n_dims)) for axis, v in enumerate(vertices))
        return random_words(_over_corners(np.bitwise_xor, shifted))
    if name == "BaseConvert":
        return _over_corners(np.add, (v * _words([BASE ** (n_dims - axis)]) for axis, v in enumerate(vertices)))
    return _over_corners(np.bitwise_xor, map(np.multiply, vertices, _words(XOR_FACTORS[name])))


def random_words(positions: np.ndarray) -> np.ndarray:
    """The outputs of PCG32 at uint64 `positions`, reached by one jump for each byte."""
    states = np.full(positions.shape, pcg.first_state(SEED), np.uint64)
    for byte in range(8):
        factors, increments = _byte_jumps(byte)
        digits = (positions >> np.uint64(8 * byte)).astype(np.uint8)
        states = states * factors[digits] + increments[digits]
    return pcg.outputs(states)


@cache
def _byte_jumps(byte: int) -> np.ndarray:
    return np.array([pcg.jump(digit << 8 * byte) for digit in range(256)], np.uint64).T.copy()


def _over_corners(operation: np.ufunc, terms: Iterable[np.ndarray]) -> np.ndarray:
    """Combines one term from each axis, in every way."""
    return reduce(lambda total, term: operation(total[:, None], term).reshape(-1, *term.shape[1:]), terms)


def _modulo(keys: np.ndarray, sizes: Sequence[int]) -> np.ndarray:
    if all(size & (size - 1) == 0 for size in sizes):
        return keys & _words([size - 1 for size in sizes])
    for level, size in enumerate(sizes):
        column = keys[:, level]
        column -= column // size * size  # NumPy vectorises division by a scalar, but not the remainder.
    return keys


def _words(values: Sequence[int]) -> np.ndarray:
    return np.array([value % 2**32 for value in values], np.uint32)[:, None]
