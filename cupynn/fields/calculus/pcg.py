"""PCG32, the random stream behind tiny-cuda-nn's initial values, read from any position."""

from __future__ import annotations

from collections.abc import Iterator
from functools import cache

import numpy as np

_MULTIPLIER, _INCREMENT, _MASK = 6364136223846793005, 3, 2**64 - 1
_CHUNK = 1 << 14  # The temporaries of one chunk stay in the processor's cache.


def jump(steps: int) -> tuple[int, int]:
    """(a, c) such that `steps` steps take a state s to a·s + c."""
    a, c, power_a, power_c = 1, 0, _MULTIPLIER, _INCREMENT
    while steps:
        if steps & 1:
            a, c = (a * power_a) & _MASK, (c * power_a + power_c) & _MASK
        power_a, power_c = (power_a * power_a) & _MASK, (power_c * power_a + power_c) & _MASK
        steps >>= 1
    return a, c


def first_state(seed: int) -> int:
    return ((seed + _INCREMENT) * _MULTIPLIER + _INCREMENT) & _MASK


def outputs(states: np.ndarray) -> np.ndarray:
    """The uint32 output of each uint64 state."""
    word, rotation = ((states ^ (states >> 18)) >> 27).astype(np.uint32), (states >> 59).astype(np.uint32)
    return (word >> rotation) | (word << (-rotation & 31))


@cache
def _jumps(stride: int) -> tuple[np.ndarray, np.ndarray]:
    """`jump(i * stride)` for each i of a chunk."""
    a, c = np.ones(1, np.uint64), np.zeros(1, np.uint64)
    while len(a) < _CHUNK:
        far_a, far_c = map(np.uint64, jump(len(a) * stride))
        a, c = np.concatenate([a, a * far_a]), np.concatenate([c, c * far_a + far_c])
    return a, c


def _states(seed: int, position: int, stride: int) -> Iterator[np.ndarray]:
    a, c = jump(position)
    state = (a * first_state(seed) + c) & _MASK
    (near_a, near_c), (a, c) = _jumps(stride), jump(_CHUNK * stride)
    while True:
        yield near_a * np.uint64(state) + near_c
        state = (a * state + c) & _MASK


def uniform(seed: int, position: int, count: int, stride: int = 1) -> np.ndarray:
    """The float32 values in [0, 1) at `position`, `position + stride` and so on."""
    result = np.empty(count, np.float32)
    for start, states in zip(range(0, count, _CHUNK), _states(seed, position, stride), strict=False):
        result[start : start + _CHUNK] = (outputs(states[: count - start]) >> 9).view(np.int32)
    result *= np.float32(2.0**-23)
    return result
