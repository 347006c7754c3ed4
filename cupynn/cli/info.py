"""`cupynn info`."""

from __future__ import annotations

import platform
from collections.abc import Iterator

import click

from cupynn._version import __version__
from cupynn.runtime import disk_cache
from cupynn.runtime.discovery import driver, gpu, gpu_problem


@click.command()
def info() -> None:
    """Print versions, the device and the kernel cache's folder."""
    describe_installation()


def describe_installation() -> None:
    for name, value in (*_versions(), *_devices()):
        click.echo(f"{name + ':':14}{value}")


def _versions() -> Iterator[tuple[str, str]]:
    yield "cupynn", __version__
    yield "Python", f"{platform.python_version()} ({platform.system()} {platform.machine()})"
    yield "NumPy", _installed("numpy")
    yield "CuPy", _installed("cupy", "cupy-cuda11x", "cupy-cuda12x", "cupy-cuda13x")
    yield "NVRTC", _compiler()
    yield "PyTorch", _installed("torch")


def _installed(*names: str) -> str:
    """From the packages' records, since importing them is slow, and may be the very thing that is broken."""
    from importlib.metadata import distributions

    found = {(name, package.version) for name in names for package in distributions(name=name)}
    shown = [f"{version} ({name})" if len(names) > 1 else version for name, version in sorted(found)]
    return ", ".join(shown) or "not installed"


def _compiler() -> str:
    """The one that CuPy loads, which need not be a package."""
    disk_cache.prepare()
    try:
        from cupynn.runtime import compiler

        return compiler.dotted(compiler.nvrtc_version())
    except (ImportError, RuntimeError):
        return "none that CuPy can use"


def _devices() -> Iterator[tuple[str, str]]:
    yield "Driver", f"CUDA {driver().version}" if driver().version else "none"
    if problem := gpu_problem():
        yield "Device", f"cpu ({problem})"
        yield "Kernel cache", "none (nothing is compiled for the CPU)"
        return
    from cupynn.runtime import cuda

    for index in range(cuda.device_count()):
        try:
            device = gpu(index)
        except RuntimeError as error:
            yield "Device", f"cuda:{index} cannot be used ({error})"
        else:
            assert isinstance(device, cuda.Cuda)
            yield "Device", f"{device} ({device.model}, sm_{device.limits.capability})"
    yield "Kernel cache", disk_cache.folder() or "none (kernels are kept in memory)"
