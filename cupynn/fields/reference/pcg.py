"""The PCG32 generator, read at any positions of its stream."""

from __future__ import annotations

from functools import cache

import numpy as np

MULTIPLIER, INCREMENT = 6364136223846793005, 3


def pcg32(seed: int, positions: np.ndarray) -> np.ndarray:
    """The uint32 outputs at uint64 `positions`."""
    state = np.full(positions.shape, ((seed + INCREMENT) * MULTIPLIER + INCREMENT) % 2**64, np.uint64)
    for byte, (multipliers, increments) in enumerate(_jumps()):
        digits = positions >> np.uint64(8 * byte)
        if not digits.any():
            break
        digits = digits.astype(np.uint8)
        state = state * multipliers[digits] + increments[digits]
    word, turn = ((state ^ (state >> 18)) >> 27).astype(np.uint32), (state >> 59).astype(np.uint32)
    return (word >> turn) | (word << (-turn & 31))


@cache
def _jumps() -> np.ndarray:
    """[byte, :, digit] holds the a and c for which state·a + c is digit·256^byte steps ahead."""
    table = np.empty((8, 2, 256), np.uint64)
    step_a, step_c = MULTIPLIER, INCREMENT
    for byte in range(8):
        a, c = 1, 0
        for digit in range(256):
            table[byte, :, digit] = a, c
            a, c = a * step_a % 2**64, (c * step_a + step_c) % 2**64
        step_a, step_c = a, c
    return table
