"""Finds devices by name, and says what to do when the GPU cannot be used."""

from __future__ import annotations

import ctypes
import re
import warnings
from functools import cache

from cupynn.runtime import disk_cache
from cupynn.runtime.device import CPU, Device, Gpu

DeviceLike = Device | str | None


def resolve(device: DeviceLike) -> Device:
    """The device for "cpu", "cuda" or "cuda:N". None is the current GPU if there is one, else the CPU."""
    if isinstance(device, Device):
        return device
    if device is None:
        return resolve("cuda") if _gpu_by_default() else CPU
    if str(device) == "cpu":
        return CPU
    match = re.fullmatch(r"cuda(?::(\d+))?", str(device))
    if not match:
        raise ValueError(f'expected the device "cpu", "cuda" or "cuda:N", got {device!r}')
    if problem := gpu_problem():
        raise RuntimeError(f"cannot use the device {str(device)!r}: {problem}")
    from cupynn.runtime import cuda

    return gpu(int(match[1]) if match[1] else cuda.current_index())


@cache
def gpu(index: int) -> Gpu:
    if problem := gpu_problem():
        raise RuntimeError(f"cannot use the device 'cuda:{index}': {problem}")
    from cupynn.runtime import cuda

    if index >= cuda.device_count():
        raise ValueError(f"there is no device cuda:{index}; this machine has {cuda.device_count()} GPU(s)")
    return cuda.Cuda(index)


@cache
def driver_version() -> int | None:
    """The major CUDA version that the driver supports, or None without a driver and a GPU."""
    for name in ("libcuda.so.1", "nvcuda.dll"):
        try:
            driver = ctypes.CDLL(name)
        except OSError:
            continue
        version, count = ctypes.c_int(), ctypes.c_int()
        if driver.cuInit(0) or driver.cuDeviceGetCount(ctypes.byref(count)) or not count.value:
            return None
        driver.cuDriverGetVersion(ctypes.byref(version))
        return version.value // 1000
    return None


@cache
def gpu_problem() -> str | None:
    """Why no GPU can be used, with the remedy; None if one can."""
    version = driver_version()
    if version is None:
        return "no NVIDIA GPU was found"
    if version < 12:
        return f"the NVIDIA driver supports CUDA {version}, and cupynn needs 12 or newer; update the driver"
    install = f'pip install "cupy-cuda{min(version, 13)}x[ctk]"'
    disk_cache.prepare()
    try:
        from cupynn.runtime import cuda

        cuda.check_installation(version)
    except ModuleNotFoundError:
        return f"this machine has a GPU, but CuPy is not installed; run: {install}"
    except (ImportError, OSError, RuntimeError) as error:
        reason = " ".join(str(error).split())[:200]
        return f"CuPy does not work with this CUDA {version} driver ({reason}); uninstall it and run: {install}"
    return None


@cache  # So that the warning appears once.
def _gpu_by_default() -> bool:
    problem = gpu_problem()
    if problem is None:
        try:
            resolve("cuda")
        except RuntimeError as error:  # This one GPU is too old, though another may serve.
            problem = str(error)
    if problem and driver_version() is not None:
        warnings.warn(f"cupynn is running on the CPU: {problem}", stacklevel=2)
    return problem is None
