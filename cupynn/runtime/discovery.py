"""Finds devices by name, and says what to do when the GPU cannot be used."""

from __future__ import annotations

import re
import warnings
from functools import cache

import numpy as np

from cupynn.runtime import disk_cache
from cupynn.runtime.device import CPU, Device, Gpu
from cupynn.runtime.driver import driver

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


def all_gpus() -> list[Gpu]:
    if gpu_problem():
        return []
    from cupynn.runtime import cuda

    return list(map(gpu, range(cuda.device_count())))


def has_gpu() -> bool:
    """Whether this machine has one, usable or not."""
    return bool(driver().version or driver().failure)


def install_command(driver_version: int) -> str:
    """CuPy 14 would replace a NumPy before 2, which older PyTorch needs."""
    if np.lib.NumpyVersion(np.__version__) < "2.0.0":
        return 'pip install "cupy-cuda12x<14" nvidia-cuda-nvrtc-cu12 nvidia-cuda-runtime-cu12'
    return f'pip install "cupy-cuda{min(driver_version, 13)}x[ctk]"'


@cache
def gpu_problem() -> str | None:
    """Why no GPU can be used, with the remedy; None if one can."""
    version, failure, _ = driver()
    if failure or not version:
        return failure or "no NVIDIA GPU was found"
    if version < 12:
        return (
            f"the NVIDIA driver supports CUDA {version}, and cupynn needs 12 or newer; update the driver to version "
            "525 or newer, under which a PyTorch for CUDA 11 goes on working"
        )
    install = install_command(version)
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
    if problem and has_gpu():
        warnings.warn(f"cupynn is running on the CPU: {problem}", stacklevel=2)
    return problem is None
