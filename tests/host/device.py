"""A GPU played by the host: the real kernel source, compiled by g++, with NumPy arrays as its memory."""

import ctypes
import hashlib
import os
import platform
import subprocess
import tempfile
from dataclasses import replace
from functools import cache
from pathlib import Path

import numpy as np

from cupynn.common.files import replacing
from cupynn.runtime.device import CaptureError, Gpu, Graph, Limits
from cupynn.runtime.transcript import Transcript

HERE = Path(__file__).parent
BUILDS = Path(tempfile.gettempdir()) / f"cupynn-host-builds-{os.getuid()}"
FLAGS = ["-std=c++17", "-shared", "-fPIC", "-fno-strict-aliasing", "-ffp-contract=off", "-U_FORTIFY_SOURCE", "-w"]
FLAGS += ["-mf16c", "-mfma"] * (platform.machine() == "x86_64")
GUARD_BYTES = 256

# Few multiprocessors, so that persistent blocks loop even on small batches.
HOPPER = Limits(capability=90, multiprocessors=2, shared_bytes=227 * 1024, l2_bytes=50 * 2**20, warpgroups=True)


def _build(source, *flags, mode=ctypes.RTLD_LOCAL):
    key = hashlib.sha1(repr((source, FLAGS, flags, (HERE / "threads.h").read_text())).encode()).hexdigest()
    library = BUILDS / f"{key}.so"
    if not library.exists():
        BUILDS.mkdir(exist_ok=True)
        with replacing(library) as partial:
            command = ["g++", *FLAGS, f"-I{HERE}", "-pipe", "-x", "c++", "-", *flags, "-o", partial]
            built = subprocess.run(command, input=source, capture_output=True, text=True)
            if built.returncode:
                raise RuntimeError(f"g++ failed:\n{built.stderr[:6000]}")
    return ctypes.PyDLL(str(library), mode)  # PyDLL keeps the GIL: the scheduler's state is global.


@cache
def _scheduler():
    source = (HERE / "threads.cpp").read_text() + (HERE / "products.cpp").read_text()
    launch = _build(source, "-O3", mode=ctypes.RTLD_GLOBAL).twin_launch
    launch.restype = ctypes.c_char_p
    return launch


@cache
def _compiled(kernel, capability):
    _scheduler()
    # Kernels are small and run on little data, so compiling costs more than running.
    library = _build(
        kernel.source(hardware=(HERE / "hardware.h").read_text()),
        "-Og",
        "-fvisibility-inlines-hidden",
        "-fno-exceptions",
        "-fno-asynchronous-unwind-tables",
        "-nostdlib",  # Linking those would take a third of the time, and this process has them loaded already.
        "-lgcc",
        f"-DCAPABILITY={capability}",
    )
    return library[f"run_{kernel.entry}"]


class _Allocation(np.ndarray):
    """Bytes between two guards."""

    def intact(self):
        return bytes(self[:GUARD_BYTES]) == bytes(self[-GUARD_BYTES:]) == b"\xff" * GUARD_BYTES


class HostGpu(Gpu):
    """New memory is poisoned with NaN, and successive launches run their blocks and warps in opposite orders."""

    name = "host"

    def __init__(self, limits=HOPPER):
        self.limits = limits
        self.launched = []  # Every kernel, in order.
        self._addressed = []
        self._recording = None

    def empty(self, shape, dtype):
        size = int(np.prod(shape)) * np.dtype(dtype).itemsize
        allocation = _Allocation(size + 2 * GUARD_BYTES, np.uint8)
        allocation.fill(0xFF)
        memory = np.ndarray(shape, dtype, allocation, GUARD_BYTES)
        if self.capturing:
            self._transcript.allocated(memory.ctypes.data, size)
        return memory

    def zeros(self, shape, dtype):
        memory = self.empty(shape, dtype)
        if self.capturing:
            self._transcript.zeroed(memory.ctypes.data, memory.nbytes)
        self._run(lambda: memory.fill(0))
        return memory

    def upload(self, values):
        memory = self.empty(values.shape, values.dtype)
        memory[...] = values
        if self.capturing:
            self._transcript.uploaded(memory, memory.ctypes.data, values)
        return memory

    def download(self, memory):
        if self.capturing:
            raise CaptureError
        assert memory.flags.c_contiguous
        return memory.copy()

    def address(self, memory):
        self._addressed.append(memory)
        return memory.ctypes.data if memory.size else 0  # As from CuPy and PyTorch.

    def launch_all(self, launches, stream=None):
        addressed, self._addressed = self._addressed, []
        if self.capturing:
            self._transcript.launched(launches)
        for kernel, *grid, packed in launches:
            if 0 not in grid:
                self._launch(kernel, grid, packed, addressed)

    def _launch(self, kernel, grid, packed, addressed):
        assert grid[0] < 2**31 and max(grid[1:]) < 2**16 and kernel.threads % 32 == 0
        assert kernel.shared_bytes <= self.limits.shared_bytes
        function = _compiled(kernel, self.limits.capability)

        def run():
            self.launched.append(kernel)
            backwards = len(self.launched) % 2
            failure = _scheduler()(function, packed, *map(int, grid), kernel.threads, kernel.shared_bytes, backwards)
            assert failure is None, f"{kernel.entry}: {failure.decode()}"
            for memory in addressed:
                while isinstance(memory, np.ndarray) and not isinstance(memory, _Allocation):
                    memory = memory.base
                assert not isinstance(memory, _Allocation) or memory.intact(), f"{kernel.entry} wrote out of bounds"

        self._run(run)

    def _run(self, action):
        if self.capturing:
            self._recording.append(action)
        else:
            action()

    @property
    def capturing(self):
        return self._recording is not None

    def capture(self, work, successor_of=None):
        self._transcript = Transcript()
        actions = self._recording = []
        try:
            result = work()
        finally:
            self._recording = None

        def replay():
            for action in actions:
                action()

        return Graph(result, replay, self._transcript, keeps_alive=actions)

    def is_empty(self, graph):
        return not graph.keeps_alive


def older(gpu, capability, **limits):
    """The real GPU, held to the instructions of an older generation."""
    held = type(gpu)(gpu.index)
    capability = min(capability, gpu.limits.capability)
    warpgroups = gpu.limits.warpgroups and capability == 90
    held.limits = replace(gpu.limits, capability=capability, warpgroups=warpgroups, **limits)
    return held
