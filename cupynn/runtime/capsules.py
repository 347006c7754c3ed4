"""The two fields of a DLPack capsule that NumPy and CuPy give no way to set: its element type and its flags."""

from __future__ import annotations

import ctypes
from typing import Any

UNSIGNED, BFLOAT, BOOL = 1, 4, 6  # DLDataTypeCode.
_IS_COPIED = 1 << 1

_name = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(("PyCapsule_GetName", ctypes.pythonapi))
_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


class _Tensor(ctypes.Structure):
    """The start of a DLTensor, and so of a DLManagedTensor."""

    _fields_ = (
        ("data", ctypes.c_void_p),
        ("device", ctypes.c_int32 * 2),
        ("ndim", ctypes.c_int32),
        ("type_code", ctypes.c_uint8),
    )


class _Versioned(ctypes.Structure):
    """The start of a DLManagedTensorVersioned."""

    _fields_ = (
        ("version", ctypes.c_uint32 * 2),
        ("manager", ctypes.c_void_p),
        ("deleter", ctypes.c_void_p),
        ("flags", ctypes.c_uint64),
        ("tensor", _Tensor),
    )


def _versioned(capsule: Any) -> _Versioned | None:
    name = _name(capsule)
    return _Versioned.from_address(_pointer(capsule, name)) if name == b"dltensor_versioned" else None


def tensor(capsule: Any) -> _Tensor:
    """Its `type_code` may be assigned, until a consumer has taken the capsule."""
    versioned = _versioned(capsule)
    return _Tensor.from_address(_pointer(capsule, b"dltensor")) if versioned is None else versioned.tensor


def mark_copied(capsule: Any) -> None:
    """A capsule from before DLPack 1.0 has no flags."""
    if (versioned := _versioned(capsule)) is not None:
        versioned.flags |= _IS_COPIED
