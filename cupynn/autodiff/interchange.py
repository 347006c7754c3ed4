"""Hands arrays to other libraries and to pickle."""

from __future__ import annotations

from typing import Any

import numpy as np

from cupynn.autodiff.array import Array
from cupynn.autodiff.lazy import fusion
from cupynn.autodiff.ops import conversion
from cupynn.runtime import dlpack
from cupynn.runtime.device import CPU, Gpu, Memory
from cupynn.runtime.discovery import gpu_problem

_DLPACK_HOST = (1, 0)


def to_numpy(array: Array, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
    memory = array.memory
    if not isinstance(array.device, Gpu):
        if copy is False and dtype is not None and dtype != array.dtype:
            raise ValueError(f"an array of {array.dtype} cannot become one of {np.dtype(dtype)} without a copy")
        return np.array(memory, dtype) if copy else np.asarray(memory, dtype)
    if copy is False:
        raise ValueError(f"an array on {array.device} cannot become a NumPy array without a copy")
    return np.asarray(fusion.on_host(array), dtype)


def _lent(array: Array) -> Memory:
    device = array.device
    return device.lend(fusion.lendable(device, array)) if isinstance(device, Gpu) else array.memory


def to_dlpack(array: Array, stream: Any, max_version: Any, dl_device: Any, copy: bool | None) -> Any:
    home = tuple(array.__dlpack_device__())
    target = home if dl_device is None else tuple(dl_device)
    if target != home and (target != _DLPACK_HOST or copy is False):
        raise BufferError(f"cannot share an array on {array.device} with the DLPack device {target}")
    if target != home:
        return dlpack.lend(to_numpy(array), None, max_version, is_copy=True)
    can_share = dlpack.can_lend(array.memory, max_version)
    if copy is False and not can_share:
        raise BufferError("cannot share a read-only array without DLPack 1.0 and NumPy 2.1; allow a copy")
    if copy is None:  # PyTorch aborts on a negative stride.
        copy = not can_share or any(stride < 0 for stride in array.memory.strides)
    return dlpack.lend(_lent(conversion.copied(array) if copy else array), stream, max_version, copy)


def cuda_array_interface(array: Array) -> dict[str, Any]:
    if not isinstance(array.device, Gpu):
        raise AttributeError("an array on the CPU has no __cuda_array_interface__")
    array._loan = _lent(array)  # The consumer holds on to the array itself.
    interface = array._loan.__cuda_array_interface__
    # A consumer waits on the host for the stream named here, which a capture forbids.
    return {**interface, "stream": None} if array.device.capturing else interface


def unpickle(values: np.ndarray, device: str) -> Array:
    """Pickles name this function. An array from a GPU comes back on the CPU where there is none."""
    return conversion.asarray(values, device=CPU if device == CPU.name or gpu_problem() else device)
