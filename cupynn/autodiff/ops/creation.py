"""Makes new arrays."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from cupynn.autodiff import dtypes, views
from cupynn.autodiff.array import Array, ArrayLike
from cupynn.autodiff.lazy import fusion
from cupynn.autodiff.ops.conversion import as_array, asarray
from cupynn.runtime.discovery import DeviceLike, resolve


def empty(shape: int | Sequence[int], *, dtype: Any = None, device: DeviceLike = None) -> Array:
    """New memory with arbitrary contents, float32 by default."""
    device = resolve(device)
    return Array(device.empty(views.as_shape(shape), _or_float32(dtype)), device)


def _or_float32(dtype: Any) -> np.dtype:
    return dtypes.FLOAT32 if dtype is None else dtypes.checked(dtype)


def full(shape: int | Sequence[int], fill_value: Any, *, dtype: Any = None, device: DeviceLike = None) -> Array:
    """A new array with one number everywhere."""
    if not isinstance(fill_value, int | float | np.generic):
        raise TypeError(f"expected a number to fill with, got {type(fill_value).__name__}; see broadcast_to")
    if dtype is None:
        dtype = dtypes.DEFAULTS.get(type(fill_value), type(fill_value))
    return fusion.full(fill_value, views.as_shape(shape), dtypes.checked(dtype), resolve(device))


def zeros(shape: int | Sequence[int], *, dtype: Any = None, device: DeviceLike = None) -> Array:
    """A new array of zeros, float32 by default."""
    return full(shape, 0.0, dtype=dtype, device=device)


def ones(shape: int | Sequence[int], *, dtype: Any = None, device: DeviceLike = None) -> Array:
    """A new array of ones, float32 by default."""
    return full(shape, 1.0, dtype=dtype, device=device)


def empty_like(x: ArrayLike, /, *, dtype: Any = None, device: DeviceLike = None) -> Array:
    """New memory in C order, with the shape of `x`, and by default its dtype and device."""
    x = as_array(x)
    return empty(x.shape, dtype=x.dtype if dtype is None else dtype, device=device or x.device)


def full_like(x: ArrayLike, /, fill_value: Any, *, dtype: Any = None, device: DeviceLike = None) -> Array:
    """One number everywhere, with the shape of `x`, and by default its dtype and device."""
    x = as_array(x)
    return full(x.shape, fill_value, dtype=x.dtype if dtype is None else dtype, device=device or x.device)


def zeros_like(x: ArrayLike, /, *, dtype: Any = None, device: DeviceLike = None) -> Array:
    """Zeros with the shape of `x`, and by default its dtype and device."""
    return full_like(x, 0, dtype=dtype, device=device)


def ones_like(x: ArrayLike, /, *, dtype: Any = None, device: DeviceLike = None) -> Array:
    """Ones with the shape of `x`, and by default its dtype and device."""
    return full_like(x, 1, dtype=dtype, device=device)


def arange(
    start: float, /, stop: float | None = None, step: float = 1, *, dtype: Any = None, device: DeviceLike = None
) -> Array:
    """Evenly spaced values in [start, stop), computed on the host."""
    values = np.arange(0, start, step) if stop is None else np.arange(start, stop, step)
    return asarray(values, _or_float32(dtype) if values.dtype.kind == "f" else dtype, device)


def linspace(
    start: float, stop: float, /, num: int, *, dtype: Any = None, device: DeviceLike = None, endpoint: bool = True
) -> Array:
    """`num` evenly spaced values, computed on the host."""
    return asarray(np.linspace(start, stop, num, endpoint=endpoint), _or_float32(dtype), device)


def eye(
    n_rows: int, n_cols: int | None = None, /, *, k: int = 0, dtype: Any = None, device: DeviceLike = None
) -> Array:
    """Ones on diagonal `k`, and zeros elsewhere."""
    return asarray(np.eye(n_rows, n_cols, k, _or_float32(dtype)), device=device)
