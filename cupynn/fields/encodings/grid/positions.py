"""Where a point lies in a grid, to the last bit of what the kernels compute."""

from __future__ import annotations

import numpy as np


def locate(scale: np.ndarray, x: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The cell of fma(scale, x, 0.5), as a saturated int32 read as uint32, and the fraction within it."""
    position = _position_32(scale, x) if x.dtype == np.float32 else _position_64(scale, x)
    floor = np.floor(position)
    cell = floor
    if not (np.abs(floor) < 2**31).all():
        cell = np.clip(np.nan_to_num(floor.astype(np.float64)), -(2**31), 2**31 - 1)
    return cell.astype(np.int32).view(np.uint32), position - floor


# NumPy has no fused multiply-add. But if the exact result is first rounded to odd, with some bits to spare, then
# rounding it again is the same as rounding once.


def _position_32(scale: np.ndarray, x: np.ndarray) -> np.ndarray:
    product = scale.astype(np.float64) * x.astype(np.float64)
    total = product + 0.5
    error = product - (total - 0.5)  # Exact up to 2⁵², far past the last cell.
    return _round_to_odd(total, error).astype(np.float32)


def _position_64(scale: np.ndarray, x: np.ndarray) -> np.ndarray:
    high = (x.view(np.int64) & -(1 << 24)).view(np.float64)  # A scale has 24 bits, so both products are exact.
    product, product_error = _two_sum(scale * high, scale * (x - high))
    total, total_error = _two_sum(product, 0.5)
    position = total + _round_to_odd(*_two_sum(total_error, product_error))
    return np.where(np.isfinite(position), position, scale * x)


def _two_sum(a: np.ndarray, b: np.ndarray | float) -> tuple[np.ndarray, np.ndarray]:
    """a + b, and exactly what rounding it lost."""
    total = a + b
    from_b = total - a
    return total, (a - (total - from_b)) + (b - from_b)


def _round_to_odd(total: np.ndarray, error: np.ndarray) -> np.ndarray:
    """Replaces each inexact `total` by the neighbour of total + error whose last bit is set."""
    inexact = np.flatnonzero(np.abs(error) > 0)
    rounded = total.flat[inexact]
    neighbour = np.nextafter(rounded, np.copysign(np.inf, error.flat[inexact]))
    total.flat[inexact] = np.where(rounded.view(np.int64) & 1, rounded, neighbour)
    return total
