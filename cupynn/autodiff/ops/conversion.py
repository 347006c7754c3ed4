"""Turns whatever a caller has into an Array, and moves arrays between dtypes and devices."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from cupynn.autodiff import dtypes, tape
from cupynn.autodiff.array import Array, ArrayLike, Number
from cupynn.autodiff.lazy import fusion
from cupynn.autodiff.lazy.expressions import cast, constant
from cupynn.autodiff.ops import structure
from cupynn.runtime import notes
from cupynn.runtime.device import CPU, Device, Gpu
from cupynn.runtime.discovery import DeviceLike, resolve
from cupynn.runtime.dlpack import borrow

_STRONG = Array, tape.Tracer  # Unlike a `Number`, they keep their dtype.


class _Cast(tape.Linear):
    def __init__(self, dtype: np.dtype) -> None:
        self.dtype = dtype

    def apply(self, *inputs: Array) -> tuple[Array, ...]:
        return (fusion.apply(cast(self.dtype), inputs, self.dtype),)

    def transpose(self, cotangent: Array, source: Array) -> Array:
        return astype(cotangent, source.dtype)

    def batched(self, size: int, inputs: tape.Arrays, mapped: Sequence[bool]) -> tape.Arrays:
        return tape.bind(self, *inputs)


class _Copy(tape.Linear):
    """Into new memory in C order."""

    def __init__(self, device: Device) -> None:
        self.device = device

    def apply(self, *inputs: Array) -> tuple[Array, ...]:
        (source,) = inputs
        if source.device is not self.device:
            return (Array(self.device.upload(fusion.on_host(source)), self.device),)
        return (fusion.copied(source),)

    def transpose(self, cotangent: Array, source: Array) -> Array:
        return to_device(cotangent, source.device)

    def batched(self, size: int, inputs: tape.Arrays, mapped: Sequence[bool]) -> tape.Arrays:
        return tape.bind(self, *inputs)


def astype(x: ArrayLike, dtype: Any, /, *, copy: bool = False, device: DeviceLike = None) -> Array:
    """Converts an array's elements to another type. A conversion between float types is differentiable.

    Args:
        x: An array of any shape.
        dtype: The new type, such as `cupynn.float16` or "float16".
        copy: Whether to give new memory even if nothing changes.
        device: Where the result is, by default where `x` is.

    Returns:
        `x` if it has that dtype and device, else a converted copy.

    Example:
        >>> cn.astype(cn.arange(3), cn.float32).numpy().tolist()
        [0.0, 1.0, 2.0]
    """
    dtype = dtypes.checked(dtype)
    array = _typed(x, dtype) if type(x) is Number else as_array(x)
    if copy or device is not None:
        return asarray(array, dtype, device, copy=copy or None)
    if dtype == array.dtype:
        return array
    return tape.bind(_Cast(dtype), array if dtype.kind == "f" else tape.detach(array))[0]


def to_device(array: Array, device: DeviceLike) -> Array:
    device = resolve(device)
    return array if array.device is device else tape.bind(_Copy(device), array)[0]


def copied(array: Array) -> Array:
    return tape.bind(_Copy(array.device), array)[0]


class CopyNeeded(BufferError, ValueError):
    """The array API standard names both errors for a `copy=False` that cannot be met."""


def from_dlpack(x: Any, /, *, device: DeviceLike = None, copy: bool | None = None) -> Array:
    """Takes another library's array, and shares its memory where that is possible.

    Args:
        x: Anything that speaks DLPack, such as a NumPy, CuPy, PyTorch or JAX array. Detach a tensor that requires a
            gradient first.
        device: "cpu", "cuda" or "cuda:N". By default the result stays where `x` is, even if that is the CPU.
        copy: True always gives new memory, and False raises `BufferError` where a copy is needed. None copies only
            where it must.

    Returns:
        An `Array` with the shape and dtype of `x`. Arrays have no bfloat16, so that becomes float32, which is exact and
        is a copy.

    Example:
        >>> values = np.zeros(2)
        >>> shared = cn.from_dlpack(values)
        >>> values[0] = 5
        >>> shared.numpy().tolist()
        [5.0, 0.0]
    """
    array, is_copy = (x, False) if isinstance(x, Array) else _borrowed(x)
    result = array if device is None else to_device(array, device)
    is_copy = is_copy or result is not array
    if copy is False and is_copy:
        raise CopyNeeded(f"this {type(x).__name__} cannot become {result.dtype} on {result.device} without a copy")
    return copied(result) if copy and not is_copy else result


def _borrowed(x: Any) -> tuple[Array, bool]:
    """And whether it had to be copied."""
    memory, device, is_bfloat16, is_copy = borrow(x)
    if is_bfloat16:  # It is the upper half of a float32.
        return Array((astype(Array(memory, device), np.uint32) << 16).memory.view(np.float32), device), True
    return Array(_native(memory) if device is CPU else memory, device), is_copy or not memory.dtype.isnative


def _native(values: np.ndarray) -> np.ndarray:
    if type(values) is not np.ndarray and np.ma.isMaskedArray(values):
        raise TypeError("a masked array would lose its mask; call its filled() method first")
    return np.asarray(values, None if values.dtype.isnative else values.dtype.newbyteorder("="))


def asarray(obj: ArrayLike, /, dtype: Any = None, device: DeviceLike = None, *, copy: bool | None = None) -> Array:
    """Makes an `Array`, which shares the memory of `obj` where the dtype and the device allow.

    Args:
        obj: A number, an `Array`, another library's array, or nested lists of those.
        dtype: The element type. By default arrays keep theirs, Python floats become float32, and Python integers int64.
        device: "cpu", "cuda" or "cuda:N". By default an `Array` or another library's GPU array stays where it is, and
            other data goes to the GPU if there is one.
        copy: True always gives new memory, and False raises `ValueError` where the dtype or the device needs a copy.
            None copies only where it must.

    Returns:
        An `Array` with the shape and values of `obj`.

    Example:
        >>> a = cn.asarray([[1.0, 2.0, 3.0]])
        >>> a.shape, a.dtype == cn.float32
        ((1, 3), True)
    """
    dtype = None if dtype is None else dtypes.checked(dtype)
    if type(obj) is Number:
        obj = as_array(obj) if dtype is None else astype(obj, dtype)
    if notes.thread.notes and obj.__class__ in dtypes.DEFAULTS and copy is not False:  # It may be an unknown size.
        return fusion.full(obj, (), dtype or dtypes.DEFAULTS[obj.__class__], resolve(device))
    if isinstance(obj, list | tuple) and (inner := _first_array(obj)) is not None:
        home, beside = inner.device if device is None else device, as_array(inner)
        items = [_item(item, dtype, beside, home) for item in obj]
        return asarray(structure.stack(promote(items), 0), dtype)
    if hasattr(obj, "__dlpack_device__"):
        original = from_dlpack(obj, copy=False if copy is False else None)
    else:
        original = Array(_host_values(obj, dtype), CPU)
    if device is None and (original is obj or original.device is not CPU):
        device = original.device
    result = to_device(original if dtype is None else astype(original, dtype), device)
    if copy is False and result is not original:
        raise ValueError(
            f"cannot go from {original.dtype} on {original.device} to {result.dtype} on {result.device} without a copy"
        )
    return copied(result) if copy and result is original else result


def as_operand(values: ArrayLike, dtype: np.dtype, device: Device) -> Array:
    """`asarray`, in one step for values that are already what a kernel needs."""
    if isinstance(values, Array):
        if values.device is device and values.dtype == dtype:
            return values
    elif device.owns(values) and values.dtype == dtype:
        return Array(values, device)
    return asarray(values, dtype, device)


def _first_array(nested: Any) -> Array | None:
    for item in nested:
        found = _first_array(item) if isinstance(item, list | tuple) else item
        if isinstance(found, Array):
            return found
    return None


def _item(item: ArrayLike, dtype: np.dtype | None, beside: Array, device: DeviceLike) -> Array:
    if isinstance(item, int | float) and not isinstance(item, np.generic):
        return fusion.full(item, (), dtype or dtypes.promoted([beside.dtype], [item]), resolve(device))
    return asarray(item, dtype, device)


def _host_values(obj: Any, dtype: np.dtype | None) -> np.ndarray:
    values = _native(np.asarray(obj))
    if values.dtype.kind not in "biuf":
        found = f"{type(obj).__name__}, which NumPy reads as {values.dtype}"
        raise TypeError(f"expected an array, a real number or nested lists of them, got {found}")
    if dtype is not None:
        return np.asarray(obj, dtype)
    return values.astype(dtypes.FLOAT32) if values.dtype == dtypes.FLOAT64 and _is_untyped(obj) else values


def _is_untyped(obj: Any) -> bool:
    return all(map(_is_untyped, obj)) if isinstance(obj, list | tuple) else type(obj) in dtypes.DEFAULTS


def as_array(x: ArrayLike, device: Device | None = None) -> Array:
    """Only what is not an Array yet goes to `device`."""
    if not isinstance(x, Array):
        return asarray(x, device=device)
    return _typed(x, dtypes.FLOAT32) if type(x) is Number else x


def _typed(number: Array, dtype: np.dtype) -> Array:
    return tape.bind(_Cast(dtype), number)[0]


def operand(x: ArrayLike, dtype: np.dtype, device: Device) -> Array:
    """`x` as an input of one operation. A number takes no memory."""
    if isinstance(x, int | float | np.generic):
        return constant(x, (), dtype, device)
    return astype(x, dtype) if isinstance(x, Array) and x.device is device else asarray(x, dtype, device)


def common_device(values: Sequence[Any]) -> Device:
    """That of the Arrays among `values`, else that of another library's GPU array, else the default."""
    device = None
    for value in values:
        if isinstance(value, Array):
            if device is not None and value.device is not device:
                raise ValueError(f"expected arrays on one device, got {device} and {value.device}; use to_device")
            device = value.device
    if device is not None:
        return device
    foreign = [from_dlpack(value).device for value in values if hasattr(value, "__dlpack_device__")]
    return next((device for device in foreign if isinstance(device, Gpu)), None) or resolve(None)


def promote(values: Sequence[ArrayLike], *, floating: bool = False, device: Device | None = None) -> list[Array]:
    """The inputs of one operation, with a common device and dtype."""
    first, last = values[0], values[-1]
    # Nearly every operator ends here: a float array meets one like it, or a Python number.
    if len(values) <= 2 and device is None and type(first) in _STRONG and first.dtype.kind == "f":
        if type(last) in _STRONG and last.dtype is first.dtype and last.device is first.device:
            return list(values)
        if last.__class__ in dtypes.DEFAULTS:
            return [first, constant(last, (), first.dtype, first.device)]
    device = device or common_device(values)
    given = [x if isinstance(x, Array | int | float | np.generic) else asarray(x, device=device) for x in values]
    typed = [x.dtype for x in given if isinstance(x, Array | np.generic) and type(x) is not Number]
    numbers: Any = [0.0 if type(x) is Number else x for x in given if type(x) is Number or not hasattr(x, "dtype")]
    dtype = dtypes.promoted(typed, [0.0] if floating else numbers)
    if dtype not in dtypes.SUPPORTED:
        dtypes.checked(dtype)
    return [x if isinstance(x, Array) and x.dtype == dtype else operand(x, dtype, device) for x in given]
