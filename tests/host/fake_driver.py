"""The real `Cuda` class over a driver that the host plays, with a compiler that finishes when a test lets it.

Its arrays are CuPy's own, in host memory. Like CuPy's pool, its allocator hands out a freed block again at once.
"""

import ctypes
import threading
from collections import defaultdict
from contextlib import nullcontext
from types import SimpleNamespace

import numpy as np
import pytest

from tests.host.device import HOPPER, _compiled, _scheduler

PATIENCE = 60  # Seconds, after which a test that would hang fails.


class Compiler:
    """Between `stall` and `resume`, no kernel finishes. It resumes by itself as soon as the host stands still."""

    def __init__(self):
        self.waits, self.fault = [], None
        self._may_finish, self._building = threading.Event(), threading.Lock()
        self.resume()

    def stall(self):
        self._may_finish.clear()

    def resume(self):
        self._may_finish.set()

    def is_compiling(self):
        return not self._may_finish.is_set()

    def load(self, kernel, capability):
        assert self._may_finish.wait(PATIENCE)
        with self._building:
            return SimpleNamespace(kernel=SimpleNamespace(ptr=(kernel, _compiled(kernel, capability))))

    def watch(self, loader):
        """Notes in `waits` the kernels that had been asked for, each time that the host waits for a stalled one."""
        wait = loader._wait_a_little

        def noting(future):
            if self.is_compiling():
                self.waits.append([kernel.entry for kernel in loader._futures])
                if self.fault:
                    fault, self.fault = self.fault, None
                    raise fault
                self.resume()
            wait(future)

        loader._wait_a_little = noting


def on_host(memory):
    """What another library would see of a CuPy array."""
    interface = {"shape": memory.shape, "typestr": memory.dtype.str, "strides": memory.strides, "version": 3}
    return np.asarray(SimpleNamespace(__array_interface__=interface | {"data": (memory.data.ptr, False)}))


def _launch(function, x, y, z, threads, _y, _z, shared_bytes, stream, parameters, extra):
    if Stream.captured is not None:
        Stream.captured += 1
        return
    kernel, run = function
    parameter = ctypes.c_void_p.from_address(parameters)
    assert _scheduler()(run, parameter, int(x), int(y), int(z), threads, shared_bytes, 0) is None, kernel.entry


class Stream(nullcontext):
    """A capture only counts the launches, in `graph`, and a replay makes none."""

    ptr, captured = 0, None

    def __init__(self, non_blocking=False):
        super().__init__(self)

    def is_capturing(self):
        return False

    def synchronize(self):
        pass

    def begin_capture(self):
        Stream.captured = 0

    def end_capture(self):
        count, Stream.captured = Stream.captured, None
        return SimpleNamespace(graph=count, launch=lambda stream: None)


def _count_nodes(graph, nodes, count):
    count._obj.value = graph.value or 0
    return 0


def _allocator(cupy):
    free = defaultdict(list)

    class Block(cupy.cuda.UnownedMemory):
        def __init__(self, size):
            self.storage = free[size].pop() if free[size] else np.full(size + 256, 0xFF, np.uint8)
            super().__init__(-(-self.storage.ctypes.data // 256) * 256, size, None, 0)

        def __del__(self):
            free[self.size].append(self.storage)

    return lambda size: cupy.cuda.MemoryPointer(Block(size), 0)


def fake_cuda(monkeypatch):
    """A device, and its compiler. Its graphs cannot be replayed."""
    cupy = pytest.importorskip("cupy")
    from cupynn.runtime import cuda

    alloc, compiler = _allocator(cupy), Compiler()

    class Memory(cupy.ndarray):
        def __new__(cls, shape, dtype, pointer=None, strides=None, **cupys):
            pointer = pointer or alloc(int(np.prod(shape)) * np.dtype(dtype).itemsize)
            return super().__new__(cls, shape, dtype, pointer, strides, **cupys)

        def get(self):
            return on_host(self).copy()

        def set(self, values, stream=None):
            on_host(self)[...] = values

    def zeros(self, shape, dtype):
        memory = self.empty(shape, dtype)
        on_host(memory)[...] = 0
        return memory

    properties = defaultdict(int, name=b"fake", major=8)
    stream, pool = Stream(), SimpleNamespace(free_all_blocks=lambda: None, total_bytes=lambda: 0)
    runtime = SimpleNamespace(
        getDeviceProperties=lambda index: properties, setDevice=lambda index: None, streamIsCapturing=lambda ptr: False
    )
    driver = SimpleNamespace(
        alloc=alloc,
        get_current_stream=lambda: stream,
        pinned_memory=SimpleNamespace(is_memory_pinned=lambda address: False),
        runtime=runtime,
        Stream=Stream,
        MemoryPool=lambda: pool,
        using_allocator=nullcontext,
    )
    monkeypatch.setattr(
        cuda, "cupy", SimpleNamespace(ndarray=Memory, cuda=driver, get_default_memory_pool=lambda: pool)
    )
    monkeypatch.setattr(cuda, "driver", lambda: SimpleNamespace(library=SimpleNamespace(cuGraphGetNodes=_count_nodes)))
    monkeypatch.setattr(cuda, "_current_index", lambda: 0)
    monkeypatch.setattr(cuda, "_launch_kernel", _launch)
    monkeypatch.setattr(cuda, "pytorch_stream", lambda index: None)
    monkeypatch.setattr(cuda.Cuda, "zeros", zeros)
    monkeypatch.setattr(cuda.compiler, "load", compiler.load)
    monkeypatch.setattr(cuda.compiler, "is_compiling", compiler.is_compiling)
    gpu = cuda.Cuda(0)
    gpu.limits = HOPPER  # So that it shares its builds with `HostGpu`.
    compiler.watch(gpu._loader)
    return gpu, compiler
