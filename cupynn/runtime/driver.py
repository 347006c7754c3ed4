"""NVIDIA's driver, asked directly, so that CuPy is not needed to say why a GPU cannot be used."""

from __future__ import annotations

import ctypes
from functools import cache
from typing import Any, NamedTuple

_NO_DEVICE = 100  # Also what an empty CUDA_VISIBLE_DEVICES gives.
_REMEDIES = {
    3: "a process that was forked after CUDA started cannot use it, so start processes with spawn",
    34: "the libcuda that was loaded is the toolkit's stub, so take the stubs folder off LD_LIBRARY_PATH",
    802: "start the nvidia-fabricmanager service",
    803: "its library and its kernel module differ in version, so reboot, or remove a container's cuda-compat package",
    804: "this GPU cannot use the cuda-compat package, so remove that, or update the driver",
    999: "this often follows a suspend or an update, so reload the nvidia_uvm module, or reboot",
}


class Driver(NamedTuple):
    version: int = 0  # The major CUDA version that it supports, or 0 if there is no driver or no GPU.
    failure: str | None = None  # Why it does not start.
    library: Any = None


@cache
def driver() -> Driver:
    for name in ("libcuda.so.1", "nvcuda.dll"):
        try:
            library = ctypes.CDLL(name)
        except OSError:
            continue
        version, count = ctypes.c_int(), ctypes.c_int()
        library.cuDriverGetVersion(ctypes.byref(version))
        status = library.cuInit(0) or library.cuDeviceGetCount(ctypes.byref(count))
        if status and status != _NO_DEVICE:
            return Driver(version.value // 1000, _start_failure(library, status))
        return Driver(version.value // 1000 if count.value else 0, None, library)
    return Driver()


def _start_failure(library: ctypes.CDLL, status: int) -> str:
    name = ctypes.c_char_p()
    library.cuGetErrorName(status, ctypes.byref(name))
    error = f"error {status} ({name.value.decode()})" if name.value else f"error {status}"
    return f"the NVIDIA driver failed to start, with {error}; {_REMEDIES.get(status, 'see whether nvidia-smi works')}"
