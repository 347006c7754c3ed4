"""Machines whose GPU cannot be used, played by a mock of the driver and of CuPy."""

import functools
import os
import subprocess
import sys
import warnings
from types import SimpleNamespace

import pytest

from cupynn.runtime import discovery
from cupynn.runtime.device import CPU

INSTALL = 'pip install "cupy-cuda12x[ctk]"'


@pytest.fixture
def driver(monkeypatch, tmp_path):
    """A CUDA 12 driver that nothing has looked at yet."""
    monkeypatch.setenv("CUPY_CACHE_DIR", os.environ.get("CUPY_CACHE_DIR", str(tmp_path)))
    monkeypatch.setattr(discovery, "driver_version", lambda: 12)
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


def mock_cupy(version="14.2.0", count=1, nvrtc=(12, 9), major=9):
    properties = {"name": b"Some GPU", "major": major, "minor": 0}
    properties |= dict.fromkeys(["multiProcessorCount", "sharedMemPerBlockOptin", "l2CacheSize"], 1)
    runtime = SimpleNamespace(
        getDeviceCount=lambda: answer(count), getDevice=lambda: 0, getDeviceProperties=lambda index: properties
    )
    compiler = SimpleNamespace(getVersion=lambda: answer(nvrtc))
    return SimpleNamespace(__version__=version, cuda=SimpleNamespace(runtime=runtime, nvrtc=compiler))


@pytest.fixture
def cuda():
    return pytest.importorskip("cupynn.runtime.cuda")


def test_a_sound_installation_gives_the_gpu(cuda, driver, monkeypatch):
    monkeypatch.setattr(cuda, "cupy", mock_cupy())
    assert discovery.resolve(None).model == "Some GPU"


@pytest.mark.parametrize(
    ("fault", "phrases"),
    [
        ({"major": 7}, ["Some GPU has compute capability 7.0", "7.5 (Turing) or newer", 'device="cpu"']),
        ({"version": "13.6.0"}, ["13.6.0", "14 or newer", INSTALL]),
        ({"count": RuntimeError("cudaErrorInsufficientDriver")}, ["CUDA 12 driver", "InsufficientDriver", INSTALL]),
        ({"nvrtc": RuntimeError("no libnvrtc.so.12")}, ["cannot load NVRTC", "libnvrtc.so.12", INSTALL]),
        ({"nvrtc": (13, 0)}, ["CUDA 12 driver", "compiles for CUDA 13", INSTALL]),
    ],
)
def test_an_unfit_gpu_or_cupy_is_explained_once(cuda, driver, monkeypatch, fault, phrases):
    monkeypatch.setattr(cuda, "cupy", mock_cupy(**fault))
    assert_falls_back(*phrases)


def test_a_gpu_without_cupy(driver, monkeypatch):
    monkeypatch.setitem(sys.modules, "cupy", None)
    monkeypatch.delitem(sys.modules, "cupynn.runtime.cuda", raising=False)
    monkeypatch.delattr("cupynn.runtime.cuda", raising=False)
    assert_falls_back("CuPy is not installed", INSTALL)


def test_an_old_driver(driver, monkeypatch):
    monkeypatch.setattr(discovery, "driver_version", lambda: 11)
    assert_falls_back("CUDA 11", "update the driver")


@pytest.mark.usefixtures("cuda")
def test_a_cache_folder_that_cannot_be_made(tmp_path):
    """Not even root can make a folder inside a file. Without a GPU, this still has to import CuPy."""
    (tmp_path / "file").touch()
    script = """
import sys, cupynn as cn
from cupynn.runtime import discovery
version = discovery.driver_version() or 13
discovery.driver_version = lambda: version
total = cn.sum(cn.asarray([1.0, 2.0]) * 2)
print(float(total), total.device, "cupy" in sys.modules)
"""
    environment = {**os.environ, "CUPY_CACHE_DIR": str(tmp_path / "file" / "cache"), "CUPY_CACHE_IN_MEMORY": "0"}
    result = subprocess.run([sys.executable, "-c", script], env=environment, capture_output=True, text=True)
    assert result.stdout.split() == ["6.0", "cpu" if discovery.gpu_problem() else "cuda:0", "True"], result.stderr
    assert "set CUPY_CACHE_DIR to a folder that you can write to" in result.stderr
