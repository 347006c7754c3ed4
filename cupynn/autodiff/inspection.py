"""The array API standard's questions about dtypes and devices."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

from cupynn.autodiff import dtypes
from cupynn.autodiff.array import Array
from cupynn.runtime import discovery
from cupynn.runtime.device import CPU, Device
from cupynn.runtime.discovery import DeviceLike, resolve

API_VERSION = "2024.12"
API_VERSIONS = "2021.12", "2022.12", "2023.12", API_VERSION

_KINDS = {
    "bool": "b",
    "signed integer": "i",
    "unsigned integer": "u",
    "integral": "iu",
    "real floating": "f",
    "complex floating": "",
    "numeric": "iuf",
}
_MAX_DIMENSIONS = 32  # NumPy 1's limit.


class FloatInfo(NamedTuple):
    bits: int
    eps: float
    max: float
    min: float
    smallest_normal: float
    tiny: float
    dtype: np.dtype


def _dtype_of(value: Any) -> np.dtype:
    return value.dtype if isinstance(value, Array | np.ndarray | np.generic) else dtypes.checked(value)


def finfo(type: Any, /) -> FloatInfo:
    """Gives the limits of a float dtype.

    Args:
        type: The dtype, or an array that has it.

    Returns:
        An object with `bits`, `eps`, `max`, `min`, `smallest_normal` (also as `tiny`) and `dtype`.

    Example:
        >>> cn.finfo(cn.float16).max
        65504.0
    """
    info = np.finfo(_dtype_of(type))
    eps, largest, tiny = float(info.eps), float(info.max), float(info.tiny)
    return FloatInfo(info.bits, eps, largest, -largest, tiny, tiny, info.dtype)


def iinfo(type: Any, /) -> np.iinfo[Any]:
    """Gives the limits of an integer dtype.

    Args:
        type: The dtype, or an array that has it.

    Returns:
        An object with `bits`, `max`, `min` and `dtype`.

    Example:
        >>> cn.iinfo(cn.int8).min
        -128
    """
    return np.iinfo(_dtype_of(type))


def result_type(*arrays_and_dtypes: Any) -> np.dtype:
    """Gives the dtype in which arithmetic on these would happen.

    Args:
        *arrays_and_dtypes: Arrays, dtypes and Python numbers. The numbers adapt to the others.

    Returns:
        The dtype.

    Example:
        >>> cn.result_type(cn.int8, cn.ones(1, cn.uint8), 7).name
        'int16'
    """
    if not arrays_and_dtypes:
        raise ValueError("expected at least one array or dtype")
    numbers: Any = [value for value in arrays_and_dtypes if value.__class__ in dtypes.DEFAULTS]
    return dtypes.promoted([_dtype_of(x) for x in arrays_and_dtypes if x.__class__ not in dtypes.DEFAULTS], numbers)


def can_cast(from_: Any, to: Any, /) -> bool:
    """Tests whether one dtype is promoted to another, as NumPy's "safe" casts are.

    Args:
        from_: A dtype, or an array that has it.
        to: A dtype.

    Returns:
        A Python bool.

    Example:
        >>> cn.can_cast(cn.uint8, cn.int16), cn.can_cast(cn.float64, cn.float32)
        (True, False)
    """
    return bool(np.can_cast(_dtype_of(from_), dtypes.checked(to)))


def isdtype(dtype: Any, kind: Any) -> bool:
    """Tests whether a dtype is of some kind.

    Args:
        dtype: The dtype.
        kind: A dtype, a tuple of kinds, or one of "bool", "signed integer", "unsigned integer", "integral",
            "real floating", "complex floating" and "numeric".

    Returns:
        A Python bool.

    Example:
        >>> cn.isdtype(cn.uint8, ("bool", "integral"))
        True
    """
    if isinstance(kind, tuple):
        return any(isdtype(dtype, each) for each in kind)
    if not isinstance(kind, str):
        return bool(np.dtype(dtype) == kind)
    if kind not in _KINDS:
        raise ValueError(f"expected a dtype or one of the kinds {', '.join(_KINDS)}, got {kind!r}")
    return np.dtype(dtype).kind in _KINDS[kind]


class NamespaceInfo:
    """What `cupynn.__array_namespace_info__()` gives. The standard describes its methods."""

    def capabilities(self) -> dict[str, Any]:
        return {"boolean indexing": True, "data-dependent shapes": True, "max dimensions": _MAX_DIMENSIONS}

    def default_device(self) -> Device:
        return resolve(None)

    def devices(self) -> list[Device]:
        return [CPU, *discovery.all_gpus()]

    def default_dtypes(self, *, device: DeviceLike = None) -> dict[str, Any]:
        resolve(device)
        return {"real floating": np.float32, "complex floating": None, "integral": np.int64, "indexing": np.int64}

    def dtypes(self, *, device: DeviceLike = None, kind: Any = None) -> dict[str, Any]:
        """float16 is not among the standard's."""
        resolve(device)
        listed = sorted(dtypes.SUPPORTED - {dtypes.FLOAT16}, key=lambda dtype: (dtype.kind, dtype.itemsize))
        return {dtype.name: dtype.type for dtype in listed if kind is None or isdtype(dtype, kind)}
