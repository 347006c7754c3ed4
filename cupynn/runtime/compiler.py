"""NVRTC, as CuPy calls it: which one is there, what it can target, and compiling with or without a GPU."""

from __future__ import annotations

import ctypes
import gc
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from importlib.metadata import Distribution, distributions
from types import FrameType, SimpleNamespace
from typing import Any, TextIO

import cupy

from cupynn.runtime import disk_cache
from cupynn.runtime.kernel import Kernel

Version = tuple[int, int]

OLDEST_CUPY: Version = (13, 0)
OLDEST_NVRTC: Version = (12, 1)

# Warpgroup products need the target sm_90a. CuPy appends sm_90, and an older NVRTC refuses to be given both.
_FIRST_NVRTC_WITH_WARPGROUPS: Version = (12, 9)
_FIRST_CUPY_PAST_HOPPER: Version = (13, 4)  # Older ones compile for sm_90, which a newer card cannot run.
_FIRST_NVRTC_FOR: dict[int, Version] = {100: (12, 8), 120: (12, 8), 103: (12, 9), 121: (12, 9), 110: (13, 0)}


def dotted(version: Version) -> str:
    return f"{version[0]}.{version[1]}"


def cupy_version() -> Version:
    major, minor = cupy.__version__.split(".")[:2]
    return int(major), int(minor)


@cache
def nvrtc_version() -> Version:
    """Loads NVRTC. Raises `RuntimeError` if that fails, or if it or CuPy is too old."""
    if cupy_version() < OLDEST_CUPY:
        raise RuntimeError(f"its version is {cupy.__version__}, and cupynn needs {OLDEST_CUPY[0]} or newer")
    try:
        if cupy_version() < (14, 0):
            _use_wheels(cupy.cuda.runtime.runtimeGetVersion() // 1000)
        version: Version = cupy.cuda.nvrtc.getVersion()
    except (ImportError, OSError, RuntimeError) as error:
        raise RuntimeError(f"it cannot load NVRTC, the CUDA compiler: {error}") from error
    if version < OLDEST_NVRTC:
        raise RuntimeError(f"its compiler is NVRTC {dotted(version)}, and cupynn needs {dotted(OLDEST_NVRTC)} or newer")
    return version


def _wheel_name(component: str, cuda_major: int) -> str:
    return f"nvidia-cuda-{component}" + (f"-cu{cuda_major}" if cuda_major < 13 else "")


def _wheel(component: str, cuda_major: int) -> Distribution | None:
    return next(iter(distributions(name=_wheel_name(component, cuda_major))), None)


def _use_wheels(cuda_major: int) -> None:
    """CuPy 13 asks the system for NVRTC by name, which finds pip's copy only once that is loaded."""
    compiler, runtime = _wheel("nvrtc", cuda_major), _wheel("runtime", cuda_major)
    for file in compiler and compiler.files or ():
        if "nvrtc" in file.name and {".so", ".dll"} & set(file.suffixes) and ".alt" not in file.suffixes:
            ctypes.CDLL(str(file.locate()))
    # Our kernels include no header, but CuPy refuses to compile until it knows of a folder of them. Setting CUDA_PATH
    # instead would mislead PyTorch's extensions, which take that folder for a whole toolkit.
    for file in runtime and runtime.files or ():
        if file.name == "cuda_runtime.h" and cupy.cuda.get_cuda_path() is None:
            cupy._environment._cuda_path = os.path.dirname(os.path.dirname(file.locate()))


def has_warpgroups(capability: int) -> bool:
    """Whether kernels for such a card can use Hopper's warpgroup products. Without them they use `mma.sync`."""
    return capability == 90 and nvrtc_version() >= _FIRST_NVRTC_WITH_WARPGROUPS


def check_target(card: str, capability: int) -> None:
    """Raises unless the installed compiler makes code that `card` can run."""
    version, described = nvrtc_version(), f"{card} has compute capability {capability / 10}"
    if capability not in cupy.cuda.nvrtc.getSupportedArchs():
        needed = max(_FIRST_NVRTC_FOR.get(capability, version), (version[0], version[1] + 1))
        install = f'pip install --upgrade "{_wheel_name("nvrtc", needed[0])}>={dotted(needed)}"'
        if needed[0] > version[0]:
            install = f'uninstall CuPy, and then pip install "cupy-cuda{needed[0]}x[ctk]"'
        raise RuntimeError(
            f"{described}, which is newer than the CUDA compiler, NVRTC {dotted(version)}; run: {install} "
            "(PyTorch's wheels pin their NVRTC, so with PyTorch, install one that is built for this card)"
        )
    if capability > 90 and cupy_version() < _FIRST_CUPY_PAST_HOPPER:
        install = f'pip install "cupy-cuda12x>={dotted(_FIRST_CUPY_PAST_HOPPER)},<14"'
        raise RuntimeError(f"{described}, which is newer than CuPy {cupy.__version__}; run: {install}")


def options(kernel: Kernel, capability: int) -> tuple[str, ...]:
    """CuPy adds `-arch` and `--device-as-default-execution-space`, and NVRTC before 12.9 refuses a repeated option."""
    ours = "--std=c++17", f"-DCAPABILITY={capability}"
    return (*ours, "-arch=sm_90a") if kernel.warpgroups else ours  # It survives the sm_90 that follows it.


@contextmanager
def _keeping_locale() -> Iterator[None]:
    """NVRTC 12.1 and 12.4, unlike 12.8, leave their thread in the C locale, where Python opens text files as ASCII."""
    if sys.platform != "linux":
        yield
        return
    use_locale = ctypes.CFUNCTYPE(ctypes.c_void_p, ctypes.c_void_p)(("uselocale", ctypes.CDLL(None)))
    before = use_locale(None)
    try:
        yield
    finally:
        use_locale(before)


@_keeping_locale()
def load(kernel: Kernel, capability: int) -> Any:
    """The `cupy.RawKernel`, on the current device. CuPy's disk cache has checksums, and its files appear atomically."""

    def build() -> Any:
        return cupy.RawModule(code=kernel.source(), options=options(kernel, capability)).get_function(kernel.entry)

    try:
        return build()
    except OSError as error:
        disk_cache.forgo(error)
        return build()


def is_compiling() -> bool:
    """Whether NVRTC is at work in any thread. CuPy also gives it an empty file, only to learn its version."""
    return any(
        frame.f_code.co_name == "compile"
        and frame.f_globals is vars(cupy.cuda.compiler)
        and (frame.f_back or frame).f_code.co_name != "_preprocess"
        for frame in _running_frames()
    )


def _running_frames() -> list[FrameType]:
    """Python 3.11 can deadlock if it collects garbage while it lists them."""
    collects = gc.isenabled()
    try:
        gc.disable()
        return list(sys._current_frames().values())
    finally:
        if collects:
            gc.enable()


@contextmanager
def without_gpu() -> Iterator[None]:
    """Lets `compile_only` run, in any thread. Meanwhile this process must compile nothing else.

    It goes through the code behind `cupy.RawModule`, so that NVRTC gets the very options that it would on a card. Only
    the two steps that need a driver are left out: noting which device is current, and loading the result.
    """
    from unittest import mock

    nvrtc_version()
    steps = cupy.cuda.compiler

    class UnloadedModule(cupy.cuda.function.Module):
        def load(self, binary: bytes) -> None:
            pass

    with (
        mock.patch.object(steps, "_get_arch_for_options_for_nvrtc", steps._get_arch_for_options_for_nvrtc.__wrapped__),
        mock.patch.object(steps, "function", SimpleNamespace(Module=UnloadedModule)),
        mock.patch.dict(os.environ, CUPY_CACHE_IN_MEMORY="1"),
    ):
        yield


@_keeping_locale()
def compile_only(kernel: Kernel, capability: int, *extra_options: str, log: TextIO | None = None) -> None:
    """Raises if `kernel` does not compile for such a card. Call it inside `without_gpu`."""
    cupy._core.core.compile_with_cache(
        kernel.source(),
        options(kernel, capability) + extra_options,
        arch=str(capability),
        prepend_cupy_headers=False,
        log_stream=log,
    )
