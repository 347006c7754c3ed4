"""The element types of arrays, and how they combine."""

from __future__ import annotations

from typing import Any

import numpy as np

from cupynn.runtime.unknowns import Unknown, applied

BOOL, INT64 = np.dtype(np.bool_), np.dtype(np.int64)
FLOAT16, FLOAT32, FLOAT64 = np.dtype(np.float16), np.dtype(np.float32), np.dtype(np.float64)
SUPPORTED = frozenset(map(np.dtype, "? i1 i2 i4 i8 u1 u2 u4 u8 f2 f4 f8".split()))

# What a Python number becomes when no array decides for it.
DEFAULTS: dict[type, np.dtype] = {bool: BOOL, int: INT64, float: FLOAT32}


def checked(dtype: Any) -> np.dtype:
    try:
        result = np.dtype(dtype)
    except TypeError:
        result = None
    if result is None or result not in SUPPORTED:
        raise TypeError(f"expected the dtype bool, an integer, float16, float32 or float64, got {result or dtype}")
    return result


def scalar(value: Any, dtype: np.dtype) -> np.generic:
    """NumPy 1 would wrap an integer that does not fit."""
    if type(value) is Unknown:
        return applied(scalar, (value, dtype))
    if dtype.kind in "iu" and isinstance(value, int) and not np.iinfo(dtype).min <= value <= np.iinfo(dtype).max:
        raise OverflowError(f"Python integer {value} out of bounds for {dtype}")
    return dtype.type(value)


def promoted(dtypes: list[np.dtype], numbers: list[float]) -> np.dtype:
    """NumPy's common type. Python `numbers` take on the arrays' type, unless they are of a higher kind."""
    result = dtypes[0] if dtypes else BOOL
    for dtype in dtypes:
        if dtype is not result:
            result = np.promote_types(result, dtype)
    if result.kind == "f":
        return result
    if any(isinstance(number, float) for number in numbers):
        return FLOAT32
    return INT64 if result.kind == "b" and not all(isinstance(number, bool) for number in numbers) else result


def floating(dtype: np.dtype) -> np.dtype:
    return dtype if dtype.kind == "f" else FLOAT32


def widened(dtype: np.dtype) -> np.dtype:
    """The type for intermediate results that would overflow float16."""
    return dtype if dtype == FLOAT64 else FLOAT32


def summed(dtype: np.dtype) -> np.dtype:
    return dtype if dtype.kind == "f" else np.dtype(np.uint64) if dtype.kind == "u" else INT64
