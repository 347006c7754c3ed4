"""The real GPU: CuPy's memory, streams and graphs."""

from __future__ import annotations

import ctypes
import math
import threading
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from dataclasses import dataclass, field
from functools import cached_property, partial
from itertools import starmap
from operator import attrgetter
from typing import Any

import cupy
import numpy as np

from cupynn.runtime import compiler, notes
from cupynn.runtime.backlog import Backlog
from cupynn.runtime.device import Allocation, CaptureError, Gpu, Graph, Launch, Limits, Memory, Recurring, Shape, T
from cupynn.runtime.driver import driver
from cupynn.runtime.kernel import Kernel
from cupynn.runtime.leases import Keeper, Lease, Loan, pytorch_stream
from cupynn.runtime.loader import Loader
from cupynn.runtime.plan import Plan
from cupynn.runtime.transcript import Transcript

OLDEST_CAPABILITY = 75
_DEFAULT_SHARED_BYTES = 48 * 1024  # A kernel must ask for more than this.
_STREAM_PER_THREAD = 2  # This handle names another stream in each thread.
_ALREADY_CURRENT = nullcontext()
_current_index = cupy.cuda.runtime.getDevice
_launch_kernel = cupy.cuda.driver.launchKernel
_pointer_of = attrgetter("data.ptr")
_capture_lock = threading.RLock()  # Freeing memory waits for the whole device, which could spoil a capture.


class _GraphMemory:
    """A pool that only a graph and its successors draw from. It reuses a block only on the stream that freed it."""

    def __init__(self) -> None:
        self.pool, self.stream = cupy.cuda.MemoryPool(), cupy.cuda.Stream(non_blocking=True)


@dataclass(eq=False)
class _Capture:
    """All that a graph needs: its own memory, and the older arrays that its launches use."""

    memory: _GraphMemory
    keeper: Keeper
    transcript: Transcript = field(default_factory=Transcript)
    own: set[int] = field(default_factory=set)
    borrowed: list[Memory] = field(default_factory=list)
    graph: Any = None
    stream: Any = None  # Of the latest replay.

    def allocate(self, size: int) -> Any:
        pointer = self.memory.pool.malloc(size and size + 1)
        self.own.add(pointer.ptr)
        self.transcript.allocated(pointer.ptr, size)
        return pointer

    def replay(self) -> None:
        self.stream = cupy.cuda.get_current_stream()
        self.graph.launch(self.stream)

    def __del__(self) -> None:
        if self.stream is not None:
            self.keeper.hold((self.graph, self.borrowed), 0, [self.stream])


class _ThreadState(threading.local):
    capture: _Capture | None = None
    has_context = False

    def __init__(self) -> None:
        self.parameter = ctypes.c_char_p()
        self.parameters = ctypes.addressof(self.parameter)  # The driver wants a list of pointers.


class Cuda(Gpu):
    def __init__(self, index: int) -> None:
        self.index, self.name = index, f"cuda:{index}"
        properties = cupy.cuda.runtime.getDeviceProperties(index)
        self.model: str = properties["name"].decode()
        capability = 10 * properties["major"] + properties["minor"]
        if capability < OLDEST_CAPABILITY:
            raise RuntimeError(
                f"{self.model} has compute capability {capability / 10}, and cupynn needs "
                f'{OLDEST_CAPABILITY / 10} (Turing) or newer; use device="cpu"'
            )
        compiler.check_target(self.model, capability)
        self.limits = Limits(
            capability=capability,
            multiprocessors=properties["multiProcessorCount"],
            shared_bytes=properties["sharedMemPerBlockOptin"],
            l2_bytes=properties["l2CacheSize"],
            warpgroups=compiler.has_warpgroups(capability),
        )
        self._functions: dict[Kernel, Any] = {}
        self._thread = _ThreadState()
        self._graph_pools: list[tuple[weakref.ref[_GraphMemory], Any]] = []
        self._keeper = Keeper(index)
        # A thread that went back to device 0 after each load would make a context there.
        self._loader = Loader(self.load, compiler.is_compiling, lambda: cupy.cuda.runtime.setDevice(index))
        self._backlog: Backlog | None = None
        self._backlog_lock = threading.Lock()  # For assigning it.
        self._shared: set[int] = set()  # The pointers of allocations that another library knows, or once knew.

    def current(self) -> AbstractContextManager[Any]:
        """Makes this CuPy's current device for a `with` block."""
        return _ALREADY_CURRENT if _current_index() == self.index else cupy.cuda.Device(self.index)

    def empty(self, shape: Shape, dtype: Any) -> Memory:
        if _current_index() != self.index:  # Every call comes here, and a `with` block costs as much as this test.
            with cupy.cuda.Device(self.index):
                return self.empty(shape, dtype)
        try:
            if (backlog := self._backlog) is None:
                return cupy.ndarray(shape, dtype)
            backlog.make_room(math.prod(shape) * np.dtype(dtype).itemsize)
            memory = cupy.ndarray(shape, dtype)
            self._shared.discard(memory.data.mem.ptr)
            return memory
        except MemoryError:
            if self.capturing:
                raise
        self._end_backlog()
        self.release_unused()  # CuPy has tried its own cache, but knows nothing of dropped graphs.
        return cupy.ndarray(shape, dtype)

    def allocate(self, types: Sequence[tuple[Shape, str]], scratch_bytes: int) -> Allocation:
        """Every call of a field comes here. New memory is never borrowed, and scratch memory need not be an array."""
        if self._thread.capture is None and self._backlog is None and _current_index() == self.index:
            try:
                arrays = list(starmap(cupy.ndarray, types))
                scratch = cupy.cuda.alloc(scratch_bytes) if scratch_bytes else None
                return arrays, scratch, [0 if scratch is None else scratch.ptr, *map(_pointer_of, arrays)]
            except MemoryError:
                arrays = []  # `empty` knows what else to free.
        return super().allocate(types, scratch_bytes)

    def zeros(self, shape: Shape, dtype: Any) -> Memory:
        memory = self.empty(shape, dtype)
        with self.current():
            memory.data.memset_async(0, memory.nbytes, cupy.cuda.get_current_stream())
        if capture := self._thread.capture:
            capture.transcript.zeroed(memory.data.ptr, memory.nbytes)
        return memory

    def upload(self, values: np.ndarray) -> Memory:
        values = np.asarray(values, order="C")
        with self.current():
            if not (capture := self._thread.capture):
                return _copy_to_device(values, self.empty(values.shape, values.dtype))
            # The copy happens now, beside the capture, into memory that no recorded launch will reuse.
            with cupy.cuda.using_allocator(), self._aside:
                pointer = cupy.cuda.alloc(values.nbytes and values.nbytes + 1)
                memory = _copy_to_device(values, cupy.ndarray(values.shape, values.dtype, pointer))
                self._aside.synchronize()
            capture.transcript.uploaded(memory, pointer.ptr, values)
            return memory

    @cached_property
    def _aside(self) -> Any:
        return cupy.cuda.Stream(non_blocking=True)

    def download(self, memory: Memory) -> np.ndarray:
        if self.capturing:
            raise CaptureError
        self._catch_up()
        with self.current():
            values = memory.get()
        self._keeper.collect()
        return values

    def owns(self, values: Any) -> bool:
        if type(values) is not cupy.ndarray or values.data.device_id != self.index:
            return False
        self.share(values)  # The caller is about to use it.
        return True

    def share(self, memory: Memory) -> Memory:
        """Notes that code other than ours can reach it."""
        self._shared.add(memory.data.mem.ptr)
        return memory

    def synchronize(self) -> None:
        self._catch_up()
        with self.current():
            cupy.cuda.get_current_stream().synchronize()
        self._keeper.collect()

    def mark(self) -> Callable[[], None]:
        self._catch_up()
        with self.current():
            return cupy.cuda.get_current_stream().record().synchronize

    def address(self, memory: Memory) -> int:
        capture, pointer = self._thread.capture, memory.data
        if capture is not None:
            if pointer.mem.ptr not in capture.own:
                capture.borrowed.append(memory)
        elif type(pointer.mem) is Lease:
            with self.current():
                pointer.mem.note(cupy.cuda.get_current_stream())
        if (backlog := self._backlog) is not None:
            backlog.hold(pointer.mem, type(pointer.mem) is Lease or pointer.mem.ptr in self._shared)
        return pointer.ptr

    def is_direct(self) -> bool:
        return self._backlog is None and self._thread.capture is None and notes.thread.notes is None

    def run_directly(self, plan: Plan, first: int, others: Sequence[int]) -> Memory:
        """`Plan.run`, `allocate` and `launch_all` in one, which saves a third of the Python in a small call."""
        if _current_index() != self.index or not self._thread.has_context:
            return super().run_directly(plan, first, others)
        try:
            output = cupy.ndarray(*plan.outputs[0])
            scratch = cupy.cuda.alloc(plan.scratch_bytes) if plan.scratch_bytes else None
        except MemoryError:
            output = None
        if output is None:  # `empty` knows what else to free.
            return super().run_directly(plan, first, others)
        places = False, False, 0, 0 if scratch is None else scratch.ptr, output.data.ptr, first, *others
        if (launches := plan.remembered.get(places)) is None:
            plan.work_out(self, places)
            return output
        device, stream, calls, _parameters = launches.prepared
        if device is self and stream == cupy.cuda.get_current_stream().ptr:
            for call in calls:
                _launch_kernel(*call)
        else:
            self.launch_all(launches)
        return output

    def allocated(self, memory: Memory) -> bool:
        return type(memory.data.mem) is not Lease

    def stream(self) -> int:
        return cupy.cuda.get_current_stream().ptr

    def borrow(self, producer: Any) -> Memory:
        """Shares its memory, after its pending work, and keeps that valid until our own work on it is done."""
        with self.current():
            memory = cupy.from_dlpack(producer)
            return Lease(memory, self._keeper, pytorch_stream(self.index)).view() if memory.size else memory

    def lend(self, memory: Memory) -> Memory:
        self._end_backlog()
        self.share(memory)
        theirs = pytorch_stream(self.index)
        if theirs is None or self.capturing or not memory.size:
            return memory
        with self.current():
            ours = cupy.cuda.get_current_stream()
            if theirs.ptr != ours.ptr and not theirs.is_capturing():
                theirs.wait_event(ours.record())  # PyTorch ignores the stream that `__cuda_array_interface__` names.
        loan = Loan(memory, self._keeper, ours)
        loan.note(theirs)
        return loan.view()

    def launch_all(self, launches: Sequence[Launch], stream: int | None = None) -> None:
        if _current_index() != self.index:
            with cupy.cuda.Device(self.index):
                return self.launch_all(launches, stream)
        thread = self._thread
        if not thread.has_context:
            cupy.cuda.runtime.setDevice(self.index)
            thread.has_context = True
        if (backlog := self._backlog) is not None:
            # Launches on another library's stream use its memory too, which we cannot hold.
            if stream is None and backlog.takes(launches, cupy.cuda.get_current_stream().ptr):
                return
            self._catch_up()
        if stream is None:
            stream = cupy.cuda.get_current_stream().ptr
        if thread.capture is not None:
            thread.capture.transcript.launched(launches)
        if type(launches) is Recurring:
            device, its_stream, calls, _parameters = launches.prepared
            if device is not self or its_stream != stream:
                _, _, calls, _parameters = launches.prepared = self._prepared(launches, stream)
            for call in calls:
                _launch_kernel(*call)
            return
        for kernel, x, y, z, parameter in launches:
            if x and y and z:
                function = self._functions.get(kernel) or self._load_among(launches, kernel, stream)
                thread.parameter.value = parameter
                # Calling the function itself would take three times as long.
                _launch_kernel(
                    function.ptr, x, y, z, kernel.threads, 1, 1, kernel.shared_bytes, stream, thread.parameters, 0
                )

    def _prepared(self, launches: Sequence[Launch], stream: int) -> tuple[Any, ...]:
        calls, parameters = [], []
        for kernel, x, y, z, parameter in launches:
            if x and y and z:
                function = self._functions.get(kernel) or self._load_among(launches, kernel, stream)
                parameters.append(ctypes.c_char_p(parameter))
                pointers = ctypes.addressof(parameters[-1])
                calls.append((function.ptr, x, y, z, kernel.threads, 1, 1, kernel.shared_bytes, stream, pointers, 0))
        return self, stream, calls, parameters

    def _load_among(self, launches: Sequence[Launch], kernel: Kernel, stream: int) -> Any:
        if cupy.cuda.runtime.streamIsCapturing(stream):  # What a new thread does as it starts might spoil the capture.
            return self.load(kernel)
        self.compile_soon([launch.kernel for launch in launches if launch.x and launch.y and launch.z])
        return self._loader.result(kernel)

    def compile_soon(self, kernels: Iterable[Kernel]) -> None:
        self._loader.start(kernels)

    def load(self, kernel: Kernel) -> Any:
        """Compiles it, ahead of its first launch. Several threads may do so at once."""
        with self.current():
            function = compiler.load(kernel, self.limits.capability)
            if kernel.shared_bytes > _DEFAULT_SHARED_BYTES:
                function.max_dynamic_shared_size_bytes = kernel.shared_bytes
            return self._functions.setdefault(kernel, function.kernel)

    @contextmanager
    def compiling_ahead(self, arguments: Iterable[Memory] = ()) -> Iterator[None]:
        """If the work raises, its launches stay in the backlog until the device is next used."""
        backlog = self._new_backlog(arguments)
        if backlog is None:
            yield
            return
        try:
            with self._backlog_lock:
                self._backlog = self._backlog or backlog  # Another thread may have been quicker.
            yield
        except BaseException:
            self._loader.cancel()
            raise
        finally:
            backlog.is_open = False
        self._catch_up()

    def _new_backlog(self, arguments: Iterable[Memory]) -> Backlog | None:
        if self.capturing or ((older := self._backlog) is not None and older.is_open):
            return None
        self._catch_up()
        with self.current():
            stream = cupy.cuda.get_current_stream()
            if stream.ptr == _STREAM_PER_THREAD or stream.is_capturing():
                return None
        pointers = {memory.data.mem.ptr for memory in arguments if is_memory(memory)}
        return Backlog(self._loader, partial(self._launch_late, stream.ptr), stream, pointers)

    def _launch_late(self, stream: int, launch: Launch) -> None:
        """From whichever thread catches up."""
        _, _, calls, _parameters = self._prepared([launch], stream)
        with self.current():
            cupy.cuda.runtime.setDevice(self.index)
            for call in calls:
                _launch_kernel(*call)

    def _catch_up(self) -> None:
        if (backlog := self._backlog) is None:
            return
        is_over = not backlog.is_open
        backlog.catch_up()
        with self._backlog_lock:
            if is_over and self._backlog is backlog:
                self._backlog = None

    def _end_backlog(self) -> None:
        if (backlog := self._backlog) is not None:
            backlog.is_open = False
            self._catch_up()

    @property
    def capturing(self) -> bool:
        return self._thread.capture is not None

    def capture(self, work: Callable[[], T], successor_of: Graph[Any] | None = None) -> Graph[T]:
        self._end_backlog()
        self._loader.finish()  # Loading a kernel may wait for the whole device.
        with _capture_lock, self.current():
            capture = _Capture(successor_of.keeps_alive.memory if successor_of else self._graph_memory(), self._keeper)
            with capture.memory.stream as stream, cupy.cuda.using_allocator(capture.allocate):
                try:
                    self._thread.capture = capture
                    stream.begin_capture()
                    result = work()
                except BaseException:
                    with suppress(RuntimeError):  # That the capture is spoiled must not hide the cause.
                        stream.end_capture()
                    raise
                finally:
                    self._thread.capture = None
                capture.graph = stream.end_capture()

        def replay() -> None:
            if self._backlog is not None:
                self._catch_up()
            with self.current():
                capture.replay()

        return Graph(result, replay, capture.transcript, keeps_alive=capture)

    def is_empty(self, graph: Graph[Any]) -> bool:
        handle, count = ctypes.c_void_p(graph.keeps_alive.graph.graph), ctypes.c_size_t()
        return not (driver().library.cuGraphGetNodes(handle, None, ctypes.byref(count)) or count.value)

    def _graph_memory(self) -> _GraphMemory:
        self.release_unused()  # The graph's pool cannot reuse the blocks that uncaptured runs left cached.
        memory = _GraphMemory()
        self._graph_pools.append((weakref.ref(memory), memory.pool))
        return memory

    def release_unused(self) -> None:
        """Returns to the driver the memory that no array and no graph needs."""
        self._keeper.collect()
        with _capture_lock, self.current():
            cupy.get_default_memory_pool().free_all_blocks()
            for user, pool in self._graph_pools:
                if user() is None:
                    pool.free_all_blocks()
            self._graph_pools = [(user, pool) for user, pool in self._graph_pools if user() or pool.total_bytes()]

    def reserved_bytes(self) -> int:
        """The memory that CuPy holds on this device, for arrays, for graphs and in its cache."""
        with self.current():
            pools = [cupy.get_default_memory_pool(), *[pool for _, pool in self._graph_pools]]
            return sum(pool.total_bytes() for pool in pools)


def _copy_to_device(values: np.ndarray, memory: Memory) -> Memory:
    if values.size:
        stream = cupy.cuda.get_current_stream()
        memory.set(values, stream)
        if cupy.cuda.pinned_memory.is_memory_pinned(values.ctypes.data):
            stream.synchronize()  # The copy has not read it yet, and the caller may refill it.
    return memory


def check_installation(driver_version: int) -> None:
    """Raises unless CuPy can reach the GPU, and compile for its driver. It makes no CUDA context."""
    major, _ = compiler.nvrtc_version()
    if major > driver_version:
        raise RuntimeError(f"it compiles for CUDA {major}")
    device_count()


def device_count() -> int:
    return int(cupy.cuda.runtime.getDeviceCount())


def current_index() -> int:
    return int(cupy.cuda.runtime.getDevice())


def is_memory(array: Any) -> bool:
    return isinstance(array, cupy.ndarray)
