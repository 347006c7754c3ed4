"""The NumPy twin of arrays/random.cu: Philox4x32-10 (Salmon et al., 2011), and the distributions drawn from it."""

from __future__ import annotations

import numpy as np

from cupynn.autodiff import dtypes

_LOW_HALF, _HALF = np.uint64(0xFFFFFFFF), np.uint64(32)
_MULTIPLIERS = np.uint64(0xD2511F53), np.uint64(0xCD9E8D57)
_KEY_STEPS = 0x9E3779B9, 0xBB67AE85


def words(seed: int, first: int, count: int) -> np.ndarray:
    """Four 32-bit words for each of `count` counters, held as uint64."""
    counters = np.uint64(first) + np.arange(count, dtype=np.uint64)
    a, b, c, d = counters & _LOW_HALF, counters >> _HALF, np.zeros_like(counters), np.zeros_like(counters)
    for round_ in range(10):
        low_key, high_key = (
            np.uint64((half + round_ * step) % 2**32) for half, step in zip((seed, seed >> 32), _KEY_STEPS, strict=True)
        )
        left, right = a * _MULTIPLIERS[0], c * _MULTIPLIERS[1]
        a, b, c, d = (right >> _HALF) ^ b ^ low_key, right & _LOW_HALF, (left >> _HALF) ^ d ^ high_key, left & _LOW_HALF
    return np.stack([a, b, c, d], axis=1).reshape(-1)


def values_per_counter(dtype: np.dtype) -> int:
    return 4 if dtype in (dtypes.FLOAT16, dtypes.FLOAT32) else 2


def _pairs(bits: np.ndarray) -> np.ndarray:
    return bits[0::2] | bits[1::2] << _HALF


def _fractions(bits: np.ndarray, dtype: np.dtype) -> np.ndarray:
    """In [0, 1), as float64."""
    return (_pairs(bits) >> np.uint64(11)) * 2.0**-53 if dtype == dtypes.FLOAT64 else (bits >> np.uint64(8)) * 2.0**-24


def uniform(bits: np.ndarray, dtype: np.dtype, low: float, width: float, top: float) -> np.ndarray:
    return np.minimum((_fractions(bits, dtype) * width + low).astype(dtypes.widened(dtype)), top)


def normal(bits: np.ndarray, dtype: np.dtype, mean: float, deviation: float) -> np.ndarray:
    fractions = _fractions(bits, dtype).astype(dtypes.widened(dtype))
    radius, angle = np.sqrt(-2 * np.log(1 - fractions[0::2])), 2 * np.pi * fractions[1::2]
    return np.stack([radius * np.cos(angle), radius * np.sin(angle)], axis=1).reshape(-1) * deviation + mean


def integers(bits: np.ndarray, dtype: np.dtype, low: int, width: int) -> np.ndarray:
    """`low` and `width` are taken modulo 2^64, where a width of 0 is the whole range."""
    return np.uint64(low % 2**64) + (_pairs(bits) % np.uint64(width % 2**64) if width else _pairs(bits))
