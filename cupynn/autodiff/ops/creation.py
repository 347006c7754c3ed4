"""Makes new arrays."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from cupynn.autodiff import dtypes, views
from cupynn.autodiff.array import Array, ArrayLike
from cupynn.autodiff.lazy import fusion
from cupynn.autodiff.ops import structure
from cupynn.autodiff.ops.conversion import as_array, asarray, copied, promote
from cupynn.runtime import notes
from cupynn.runtime.device import Device
from cupynn.runtime.discovery import DeviceLike, resolve
from cupynn.runtime.kernel import ceil_div, power_of_two_from
from cupynn.runtime.unknowns import pinned

_ROW = 1024
_LONG = _ROW**2 // 16


def empty(shape: int | Sequence[int], dtype: Any = None, *, device: DeviceLike = None) -> Array:
    """Makes an array without setting its elements.

    Args:
        shape: The size of each axis, or one integer for a vector.
        dtype: The element type, by default float32.
        device: "cpu", "cuda" or "cuda:N". By default the GPU if there is one, else the CPU.

    Returns:
        A new array with arbitrary contents.

    Example:
        >>> cn.empty((2, 3)).shape
        (2, 3)
    """
    device = resolve(device)
    return Array(device.empty(views.as_shape(shape), _or_float32(dtype)), device)


def _or_float32(dtype: Any) -> np.dtype:
    return dtypes.FLOAT32 if dtype is None else dtypes.checked(dtype)


def full(shape: int | Sequence[int], fill_value: Any, dtype: Any = None, *, device: DeviceLike = None) -> Array:
    """Makes an array with one number everywhere.

    Args:
        shape: The size of each axis, or one integer for a vector.
        fill_value: The number, or an array that broadcasts to `shape`.
        dtype: The element type. By default it follows `fill_value`: float32 for a float, and int64 for an integer.
        device: "cpu", "cuda" or "cuda:N". By default the GPU if there is one, else the CPU.

    Returns:
        A new array of that shape.

    Example:
        >>> cn.full(3, 0.5).numpy().tolist()
        [0.5, 0.5, 0.5]
    """
    if not isinstance(fill_value, int | float | np.generic):
        values, shape = asarray(fill_value, dtype, device), views.as_shape(shape)
        views.check_broadcast(values.shape, shape)
        return copied(structure.broadcast(values, shape))
    if dtype is None:
        dtype = dtypes.DEFAULTS.get(fill_value.__class__, type(fill_value))
    return fusion.full(fill_value, views.as_shape(shape), dtypes.checked(dtype), resolve(device))


def zeros(shape: int | Sequence[int], dtype: Any = None, *, device: DeviceLike = None) -> Array:
    """Makes an array of zeros.

    Args:
        shape: The size of each axis, or one integer for a vector.
        dtype: The element type, by default float32.
        device: "cpu", "cuda" or "cuda:N". By default the GPU if there is one, else the CPU.

    Returns:
        A new array of that shape.

    Example:
        >>> cn.zeros((1, 2)).numpy().tolist()
        [[0.0, 0.0]]
    """
    return full(shape, 0.0, dtype=dtype, device=device)


def ones(shape: int | Sequence[int], dtype: Any = None, *, device: DeviceLike = None) -> Array:
    """Makes an array of ones.

    Args:
        shape: The size of each axis, or one integer for a vector.
        dtype: The element type, by default float32.
        device: "cpu", "cuda" or "cuda:N". By default the GPU if there is one, else the CPU.

    Returns:
        A new array of that shape.

    Example:
        >>> cn.ones(2, dtype=cn.int32).numpy().tolist()
        [1, 1]
    """
    return full(shape, 1.0, dtype=dtype, device=device)


def empty_like(x: ArrayLike, /, dtype: Any = None, *, device: DeviceLike = None) -> Array:
    """Makes an array shaped like another, without setting its elements.

    Args:
        x: The array whose shape to take.
        dtype: The element type, by default that of `x`.
        device: "cpu", "cuda" or "cuda:N". By default that of `x`.

    Returns:
        A new array in C order, with arbitrary contents.

    Example:
        >>> cn.empty_like(cn.ones((2, 3))).shape
        (2, 3)
    """
    x = as_array(x)
    return empty(x.shape, dtype=x.dtype if dtype is None else dtype, device=device or x.device)


def full_like(x: ArrayLike, /, fill_value: Any, dtype: Any = None, *, device: DeviceLike = None) -> Array:
    """Makes an array shaped like another, with one number everywhere.

    Args:
        x: The array whose shape to take.
        fill_value: The number, which is converted to the result's dtype.
        dtype: The element type, by default that of `x`.
        device: "cpu", "cuda" or "cuda:N". By default that of `x`.

    Returns:
        A new array with the shape of `x`.

    Example:
        >>> cn.full_like(cn.ones(2), 7).numpy().tolist()
        [7.0, 7.0]
    """
    x = as_array(x)
    return full(x.shape, fill_value, dtype=x.dtype if dtype is None else dtype, device=device or x.device)


def zeros_like(x: ArrayLike, /, dtype: Any = None, *, device: DeviceLike = None) -> Array:
    """Makes an array of zeros, shaped like another.

    Args:
        x: The array whose shape to take.
        dtype: The element type, by default that of `x`.
        device: "cpu", "cuda" or "cuda:N". By default that of `x`.

    Returns:
        A new array with the shape of `x`.

    Example:
        >>> cn.zeros_like(cn.arange(3)).numpy().tolist()
        [0, 0, 0]
    """
    return full_like(x, 0, dtype=dtype, device=device)


def ones_like(x: ArrayLike, /, dtype: Any = None, *, device: DeviceLike = None) -> Array:
    """Makes an array of ones, shaped like another.

    Args:
        x: The array whose shape to take.
        dtype: The element type, by default that of `x`.
        device: "cpu", "cuda" or "cuda:N". By default that of `x`.

    Returns:
        A new array with the shape of `x`.

    Example:
        >>> cn.ones_like(cn.zeros(2)).numpy().tolist()
        [1.0, 1.0]
    """
    return full_like(x, 1, dtype=dtype, device=device)


def arange(
    start: float, /, stop: float | None = None, step: float = 1, dtype: Any = None, *, device: DeviceLike = None
) -> Array:
    """Makes evenly spaced values with a given step.

    Args:
        start: The first value. If it is given alone, it is `stop`, and the values begin at 0.
        stop: The end, which is not included.
        step: The distance between values, which may be negative.
        dtype: The element type. By default int64 if all three numbers are integers, else float32.
        device: "cpu", "cuda" or "cuda:N". By default the GPU if there is one, else the CPU.

    Returns:
        An array with one axis.

    Example:
        >>> cn.arange(3).numpy().tolist()
        [0, 1, 2]
        >>> cn.arange(1, 2, 0.25).numpy().tolist()
        [1.0, 1.25, 1.5, 1.75]
    """
    if stop is None and start.__class__ is int and step == 1 and start > (0 if notes.thread.notes else _LONG):
        return _counted(start, resolve(device)).astype(dtypes.INT64 if dtype is None else dtype)
    given = (0, start, step) if stop is None else (start, stop, step)
    numbers: list[Any] = [x.item() if isinstance(x, Array) else x for x in given]
    is_whole = dtype is not None and np.dtype(dtype).kind in "iu" and isinstance(numbers[2], int)
    values = np.arange(*numbers, dtype=dtype if is_whole else None)
    return asarray(values, _or_float32(dtype) if values.dtype.kind == "f" else dtype, device)


def _counted(count: Any, device: Device) -> Array:
    """From two short uploads, since the device adds far faster than the host sends. Similar counts upload the same."""
    rows = ceil_div(count, _ROW)
    starts = asarray(_ROW * np.arange(pinned(power_of_two_from(rows)), dtype=np.int64)[:, None], device=device)
    return structure.reshaped(starts[:rows] + arange(0, _ROW, device=device), (rows * _ROW,))[:count]


def linspace(
    start: ArrayLike,
    stop: ArrayLike,
    /,
    num: int = 50,
    *,
    dtype: Any = None,
    device: DeviceLike = None,
    endpoint: bool = True,
) -> Array:
    """Makes a given number of evenly spaced values.

    Args:
        start: The first value. It may be an array, and the result is then differentiable in it.
        stop: The end of the range, which may be an array too.
        num: How many values to make.
        dtype: The element type, by default float32.
        device: "cpu", "cuda" or "cuda:N". By default the GPU if there is one, else the CPU.
        endpoint: Whether `stop` is the last value. If not, the values end one step before it.

    Returns:
        An array of shape (num,), followed by the shape that `start` and `stop` broadcast to.

    Example:
        >>> cn.linspace(0, 1, 3).numpy().tolist()
        [0.0, 0.5, 1.0]
    """
    if isinstance(start, Array) or isinstance(stop, Array):
        first, last = promote((start, stop), floating=True)
        shares = linspace(0, 1, num, dtype=first.dtype, device=first.device, endpoint=endpoint)
        shares = shares[(..., *[None] * max(first.ndim, last.ndim))]
        return asarray(first * (1 - shares) + last * shares, dtype, device)
    return asarray(np.linspace(start, stop, num, endpoint=endpoint), _or_float32(dtype), device)


def eye(
    n_rows: int, n_cols: int | None = None, /, k: int = 0, dtype: Any = None, *, device: DeviceLike = None
) -> Array:
    """Makes a matrix with ones on one diagonal, and zeros elsewhere.

    Args:
        n_rows: The number of rows.
        n_cols: The number of columns, by default `n_rows`.
        k: Which diagonal. 0 is the main one, and positive numbers are above it.
        dtype: The element type, by default float32.
        device: "cpu", "cuda" or "cuda:N". By default the GPU if there is one, else the CPU.

    Returns:
        An array of shape (n_rows, n_cols).

    Example:
        >>> cn.eye(2, 3, k=1).numpy().tolist()
        [[0.0, 1.0, 0.0], [0.0, 0.0, 1.0]]
    """
    return asarray(np.eye(n_rows, n_cols, k, _or_float32(dtype)), device=device)
