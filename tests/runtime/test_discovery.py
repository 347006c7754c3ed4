"""Machines whose GPU cannot be used, played by a mock of the driver and of CuPy."""

import ctypes
import functools
import os
import subprocess
import sys
import warnings
from types import SimpleNamespace

import pytest

from cupynn.runtime import discovery
from cupynn.runtime.device import CPU
from cupynn.runtime.driver import Driver

ASK_THE_DRIVER = discovery.driver.__wrapped__
INSTALL = 'pip install "cupy-cuda12x[ctk]"'


@pytest.fixture
def driver(monkeypatch, tmp_path):
    """A CUDA 12 driver that nothing has looked at yet."""
    monkeypatch.setenv("CUPY_CACHE_DIR", os.environ.get("CUPY_CACHE_DIR", str(tmp_path)))
    monkeypatch.setattr(discovery, "driver", lambda: Driver(12))
    monkeypatch.setattr(discovery.np, "__version__", "2.1.0")
    for name in ("gpu", "gpu_problem", "_gpu_by_default"):
        monkeypatch.setattr(discovery, name, functools.cache(getattr(discovery, name).__wrapped__))


def assert_falls_back(*phrases):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        assert discovery.resolve(None) is discovery.resolve(None) is CPU
    with pytest.raises(RuntimeError) as refusal:
        discovery.resolve("cuda")
    (warning,) = caught
    assert all(phrase in str(warning.message) and phrase in str(refusal.value) for phrase in phrases)


def answer(value):
    if isinstance(value, Exception):
        raise value
    return value


@pytest.fixture
def install(monkeypatch):
    """Puts a mock of CuPy in the place of the real one."""
    cuda = pytest.importorskip("cupynn.runtime.cuda")

    def install(version="14.2.0", count=1, nvrtc=(12, 9), capability=90):
        properties = {"name": b"Some GPU", "major": capability // 10, "minor": capability % 10}
        properties |= dict.fromkeys(["multiProcessorCount", "sharedMemPerBlockOptin", "l2CacheSize"], 1)
        runtime = SimpleNamespace(
            getDeviceCount=lambda: answer(count),
            getDevice=lambda: 0,
            getDeviceProperties=lambda index: properties,
            runtimeGetVersion=lambda: 12000,
        )
        compiler = SimpleNamespace(
            getVersion=lambda: answer(nvrtc), getSupportedArchs=lambda: [75, 90, *[100, 120] * (nvrtc >= (12, 8))]
        )
        cupy = SimpleNamespace(__version__=version, cuda=SimpleNamespace(runtime=runtime, nvrtc=compiler))
        for module in cuda, cuda.compiler:
            monkeypatch.setattr(module, "cupy", cupy)
        monkeypatch.setattr(cuda.compiler, "_use_wheels", lambda major: None)
        monkeypatch.setattr(cuda.compiler, "nvrtc_version", cuda.compiler.nvrtc_version.__wrapped__)

    return install


@pytest.mark.parametrize(
    ("stack", "warpgroups"),
    [
        ({}, True),
        ({"version": "13.0.0", "nvrtc": (12, 1)}, False),
        ({"nvrtc": (12, 8)}, False),
        ({"version": "13.4.1", "nvrtc": (12, 8), "capability": 120}, False),
    ],
)
def test_a_sound_installation_gives_the_gpu(install, driver, stack, warpgroups):
    install(**stack)
    gpu = discovery.resolve(None)
    assert (gpu.model, gpu.limits.warpgroups) == ("Some GPU", warpgroups)


@pytest.mark.parametrize(
    ("fault", "phrases"),
    [
        ({"capability": 70}, ["Some GPU has compute capability 7.0", "7.5 (Turing) or newer", 'device="cpu"']),
        ({"version": "12.3.0"}, ["12.3.0", "13 or newer", INSTALL]),
        ({"count": RuntimeError("cudaErrorInsufficientDriver")}, ["CUDA 12 driver", "InsufficientDriver", INSTALL]),
        ({"nvrtc": RuntimeError("no libnvrtc.so.12")}, ["cannot load NVRTC", "libnvrtc.so.12", INSTALL]),
        ({"nvrtc": (13, 0)}, ["CUDA 12 driver", "compiles for CUDA 13", INSTALL]),
        ({"version": "13.6.0", "nvrtc": (11, 8)}, ["NVRTC 11.8", "12.1 or newer", INSTALL]),
        ({"nvrtc": (12, 4), "capability": 120}, ["12.0", "NVRTC 12.4", '"nvidia-cuda-nvrtc-cu12>=12.8"']),
        ({"capability": 110}, ["11.0", "NVRTC 12.9", '"cupy-cuda13x[ctk]"']),
        ({"version": "13.3.0", "capability": 120}, ["newer than CuPy 13.3.0", '"cupy-cuda12x>=13.4,<14"']),
    ],
)
def test_an_unfit_gpu_or_cupy_is_explained_once(install, driver, fault, phrases):
    install(**fault)
    assert_falls_back(*phrases)


@pytest.mark.parametrize(("numpy", "command"), [("2.0.0", INSTALL), ("1.26.4", '"cupy-cuda12x<14" nvidia-cuda-nvrtc')])
def test_a_gpu_without_cupy(driver, monkeypatch, numpy, command):
    monkeypatch.setattr(discovery.np, "__version__", numpy)
    monkeypatch.setitem(sys.modules, "cupy", None)
    monkeypatch.delitem(sys.modules, "cupynn.runtime.cuda", raising=False)
    monkeypatch.delattr("cupynn.runtime.cuda", raising=False)
    assert_falls_back("CuPy is not installed", command)


def mock_driver(monkeypatch, version, status, name=None):
    def write(value):
        return lambda *arguments: setattr(arguments[-1]._obj, "value", value) or 0

    library = SimpleNamespace(cuInit=lambda flags: status, cuDeviceGetCount=write(1), cuGetErrorName=write(name))
    library.cuDriverGetVersion = write(version)
    monkeypatch.setattr(ctypes, "CDLL", lambda name: library)
    monkeypatch.setattr(discovery, "driver", ASK_THE_DRIVER)


@pytest.mark.parametrize(
    ("version", "status", "name", "phrases"),
    [
        (11080, 0, None, ["CUDA 11", "update the driver", "525"]),
        (12040, 803, b"CUDA_ERROR_SYSTEM_DRIVER_MISMATCH", ["803 (CUDA_ERROR_SYSTEM_DRIVER_MISMATCH)", "reboot"]),
        (12040, 999, b"CUDA_ERROR_UNKNOWN", ["999 (CUDA_ERROR_UNKNOWN)", "nvidia_uvm"]),
        (0, 1234, None, ["failed to start, with error 1234;", "nvidia-smi"]),
    ],
)
def test_a_driver_that_is_old_or_does_not_start(driver, monkeypatch, version, status, name, phrases):
    mock_driver(monkeypatch, version, status, name)
    assert_falls_back(*phrases)


@pytest.mark.filterwarnings("error")
def test_a_driver_without_a_gpu_is_no_fault(driver, monkeypatch):
    mock_driver(monkeypatch, 12040, 100)
    assert discovery.resolve(None) is CPU and discovery.gpu_problem() == "no NVIDIA GPU was found"


def test_a_cache_folder_that_cannot_be_made(tmp_path):
    """Not even root can make a folder inside a file. Without a GPU, this still has to import CuPy."""
    pytest.importorskip("cupy")
    (tmp_path / "file").touch()
    script = """
import sys, cupynn as cn
from cupynn.runtime import discovery
from cupynn.runtime.driver import Driver
driver = Driver(discovery.driver().version or 13)
discovery.driver = lambda: driver
total = cn.sum(cn.asarray([1.0, 2.0]) * 2)
print(float(total), total.device, "cupy" in sys.modules)
"""
    environment = {**os.environ, "CUPY_CACHE_DIR": str(tmp_path / "file" / "cache"), "CUPY_CACHE_IN_MEMORY": "0"}
    result = subprocess.run([sys.executable, "-c", script], env=environment, capture_output=True, text=True)
    assert result.stdout.split() == ["6.0", "cpu" if discovery.gpu_problem() else "cuda:0", "True"], result.stderr
    assert "set CUPY_CACHE_DIR to a folder that you can write to" in result.stderr
