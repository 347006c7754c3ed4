"""Borrows another library's array without a copy. (Exporting is `Memory.__dlpack__`.)"""

from __future__ import annotations

from typing import Any

import numpy as np

from cupynn.runtime.device import CPU, Device, Memory
from cupynn.runtime.discovery import gpu

_CPU, _CUDA, _PINNED_HOST, _MANAGED = 1, 2, 3, 13


def borrow(producer: Any) -> tuple[Memory, Device]:
    """A view of `producer`'s memory, which keeps it alive, and the device that it is on."""
    if isinstance(producer, np.ndarray):
        return producer, CPU
    if not hasattr(producer, "__dlpack_device__"):
        raise TypeError(f"expected an array that supports DLPack, got {type(producer).__name__}")
    is_tensor = hasattr(producer, "resolve_neg")
    if is_tensor:
        producer = producer.resolve_neg()  # DLPack has no flag for PyTorch's lazy negation, and would drop the sign.
    kind, index = producer.__dlpack_device__()
    if kind in (_CPU, _PINNED_HOST):
        view = np.from_dlpack(producer)
        # With an older PyTorch or NumPy, DLPack cannot say that a tensor is writable.
        return producer.numpy() if is_tensor and not view.flags.writeable else view, CPU
    if kind not in (_CUDA, _MANAGED):
        raise ValueError(f"expected an array on the CPU or a CUDA device, got DLPack device type {int(kind)}")
    device = gpu(index)
    from cupynn.runtime import cuda

    assert isinstance(device, cuda.Cuda)
    return cuda.from_dlpack(producer, device), device
