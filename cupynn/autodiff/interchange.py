"""Hands arrays to other libraries and to pickle."""

from __future__ import annotations

from typing import Any

import numpy as np

from cupynn.autodiff import creation, fusion, inplace
from cupynn.autodiff.array import Array
from cupynn.runtime.device import CPU, Gpu, Memory
from cupynn.runtime.discovery import gpu_problem

_DLPACK_HOST = (1, 0)


def to_numpy(array: Array, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
    memory = array.memory
    if not isinstance(array.device, Gpu):
        return np.array(memory, dtype, copy=copy)
    if copy is False:
        raise ValueError(f"an array on {array.device} cannot become a NumPy array without a copy")
    return np.asarray(array.device.download(inplace.contiguous(array).memory), dtype)


def _lent(array: Array) -> Memory:
    """The memory, for a borrower who may write to it or launch a kernel on it."""
    memory = array.memory
    if isinstance(array.device, Gpu):
        fusion.settle(memory, array.device)
        array.device.address(memory)  # A graph being captured now keeps it alive.
    return memory


def to_dlpack(array: Array, options: dict[str, Any]) -> Any:
    """The memory's own library orders the consumer's `stream` after the current one, which runs our kernels."""
    options = {name: value for name, value in options.items() if value is not None}
    copy, home = options.pop("copy", None), tuple(array.__dlpack_device__())
    target = tuple(options.pop("dl_device", home))
    backwards = any(stride < 0 for stride in array.memory.strides)  # PyTorch aborts on a negative stride.
    if target != home and (target != _DLPACK_HOST or copy is False):
        raise BufferError(f"cannot share an array on {array.device} with the DLPack device {target}")
    if target != home:
        return to_numpy(array).__dlpack__(max_version=options.get("max_version"))
    return _lent(creation.copied(array) if copy or (backwards and copy is None) else array).__dlpack__(**options)


def cuda_array_interface(array: Array) -> dict[str, Any]:
    if not isinstance(array.device, Gpu):
        raise AttributeError("an array on the CPU has no __cuda_array_interface__")
    interface = _lent(array).__cuda_array_interface__
    # A consumer waits on the host for the stream named here, which a capture forbids.
    return {**interface, "stream": None} if array.device.capturing else interface


def unpickle(values: np.ndarray, device: str) -> Array:
    """Pickles name this function. An array from a GPU comes back on the CPU where there is none."""
    return creation.asarray(values, device=CPU if device == CPU.name or gpu_problem() else device)
