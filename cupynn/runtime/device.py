"""What the layers above need from a device. `Cpu` is NumPy; `cuda.py` has the real GPU."""

from __future__ import annotations

import struct
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from functools import cache
from itertools import starmap
from typing import Any, Generic, NamedTuple, Protocol, TypeVar

import numpy as np

from cupynn.runtime.arguments import Struct
from cupynn.runtime.kernel import Kernel, with_arguments
from cupynn.runtime.transcript import Transcript
from cupynn.runtime.unknowns import Refusal, applied

Memory = Any  # A strided array on some device. NumPy's and CuPy's have the same methods for making views.
Shape = tuple[int, ...]
Blocks = int | tuple[int, ...]
T = TypeVar("T")
# New arrays, whatever keeps some scratch memory alive, and the addresses of that memory and then of the arrays.
Allocation = tuple[list[Memory], object, list[int]]


class CaptureError(RuntimeError):
    """The host tried to read a value while the work that computes it was only being recorded."""

    def __init__(
        self,
        cause: str = "an array's value was read on the host (by float(), if, print, .numpy() or the like)",
        advice: str = "keep the value on the device",
    ) -> None:
        self.cause, self.advice = cause, advice

    def __str__(self) -> str:
        return (
            f"while a step was being captured, {self.cause}; {self.advice}, or do without capture: pass capture=False "
            "to Trainer, or leave out jit"
        )


@dataclass(frozen=True)
class Limits:
    """The facts about a GPU that choose a kernel's shape."""

    capability: int  # 90 for sm_90.
    multiprocessors: int
    shared_bytes: int  # The most that one block may have.
    l2_bytes: int
    warpgroups: bool  # Whether the card has Hopper's warpgroup products, and the compiler can reach them.


class Launch(NamedTuple):
    """A launch in the form that is quickest to repeat."""

    kernel: Kernel
    x: int  # The numbers of blocks.
    y: int
    z: int
    parameter: bytes

    @classmethod
    def of(cls, kernel: Kernel, blocks: Blocks, arguments: Struct) -> Launch:
        x, y, z = (*blocks, 1, 1)[:3] if isinstance(blocks, tuple) else (blocks, 1, 1)
        kernel, packer = with_arguments(kernel, arguments.layout)
        return cls(kernel, x, y, z, applied(packer.pack, arguments.words))


class Recurring(list[Launch]):
    """Launches that will be made again and again, and never change. A device may leave its own form of them here."""

    prepared: Any = None, None, (), None  # The device, the stream, the driver's arguments, and what those point to.


class Form:
    """A launch whose first `blanks` words, which are addresses and numbers, are filled in each time that it is made."""

    __slots__ = ("_launch", "_pack", "_rest")

    def __init__(self, launch: Launch, blanks: int) -> None:
        self._launch, self._rest = launch[:-1], applied(_after_words, (launch.parameter, blanks))
        self._pack = _words_packer(blanks)

    def filled(self, words: Sequence[int]) -> tuple[Launch]:
        """For `launch_all`."""
        try:
            packed = self._pack(*words)
        except Refusal as refusal:
            refusal.excuse()
            packed = applied(self._pack, words)
        return (tuple.__new__(Launch, (*self._launch, packed + self._rest)),)  # Quicker than `Launch()`.


def _after_words(parameter: bytes, count: int) -> bytes:
    return parameter[8 * count :]


@cache
def _words_packer(count: int) -> Callable[..., bytes]:
    return struct.Struct(f"<{count}q").pack


class Launcher(ABC):
    """Gives a queue the rest of its methods, from the abstract ones."""

    @abstractmethod
    def empty(self, shape: Shape, dtype: Any) -> Memory: ...

    @abstractmethod
    def address(self, memory: Memory) -> int: ...

    def allocate(self, types: Sequence[tuple[Shape, str]], scratch_bytes: int) -> Allocation:
        arrays = list(starmap(self.empty, types))
        scratch = self.empty((scratch_bytes,), "uint8") if scratch_bytes else None
        return arrays, scratch, [0 if scratch is None else self.address(scratch), *map(self.address, arrays)]

    def launch(self, kernel: Kernel, blocks: Blocks, /, **arguments: Any) -> None:
        """`arguments` are the members of the kernel's struct, in its order and as `Struct` takes them."""
        self.launch_all([Launch.of(kernel, blocks, Struct(**arguments))])

    @abstractmethod
    def launch_all(self, launches: Sequence[Launch]) -> None: ...


class Queue(Protocol):
    """Allocates memory and launches kernels in order. A `Gpu` is one; the PyTorch bridge has its own."""

    limits: Limits

    def empty(self, shape: Shape, dtype: Any) -> Memory: ...

    def zeros(self, shape: Shape, dtype: Any) -> Memory: ...

    def allocate(self, types: Sequence[tuple[Shape, str]], scratch_bytes: int) -> Allocation: ...

    def address(self, memory: Memory) -> int: ...

    def strides(self, memory: Memory) -> Shape: ...

    def launch(self, kernel: Kernel, blocks: Blocks, /, **arguments: Any) -> None: ...

    def launch_all(self, launches: Sequence[Launch]) -> None: ...


@dataclass(frozen=True)
class Graph(Generic[T]):
    """Recorded launches. `result` is what the recorded function returned: each replay overwrites its memory."""

    result: T
    replay: Callable[[], None]
    transcript: Transcript
    keeps_alive: Any


class Device(ABC):
    """Owns memory. There is one object for each device, so devices compare by identity."""

    name: str

    def __repr__(self) -> str:
        return self.name

    @abstractmethod
    def empty(self, shape: Shape, dtype: Any) -> Memory: ...

    @abstractmethod
    def zeros(self, shape: Shape, dtype: Any) -> Memory: ...

    @abstractmethod
    def upload(self, values: np.ndarray) -> Memory:
        """A contiguous copy of `values` on this device."""

    @abstractmethod
    def download(self, memory: Memory) -> np.ndarray:
        """The values on the host, once computed. On a GPU, `memory` must be contiguous."""

    def owns(self, values: object) -> bool:
        """Whether `values` is an array of this device's own library, on this device."""
        return False

    def synchronize(self) -> None:  # noqa: B027 (the CPU has nothing to wait for)
        """Waits for the work on the current stream."""

    def mark(self) -> Callable[[], None]:
        """Returns what waits for the work that is on the current stream now, and for no later work."""
        return lambda: None

    def compiling_ahead(self, arguments: Iterable[Memory] = ()) -> AbstractContextManager[None]:
        """For a `with` block around the first run of some work, so that its kernels compile side by side.

        Meanwhile, no other library may write to the work's `arguments`, or read what the work writes to them.
        """
        return nullcontext()


class Cpu(Device):
    name = "cpu"

    def empty(self, shape: Shape, dtype: Any) -> np.ndarray:
        return np.empty(shape, dtype)

    def zeros(self, shape: Shape, dtype: Any) -> np.ndarray:
        return np.zeros(shape, dtype)

    def upload(self, values: np.ndarray) -> np.ndarray:
        return np.array(values, order="C")

    def download(self, memory: np.ndarray) -> np.ndarray:
        return memory

    def owns(self, values: object) -> bool:
        return type(values) is np.ndarray


class Gpu(Device, Launcher):
    """A device that runs the kernels of `kernels_cu`."""

    limits: Limits

    @abstractmethod
    def address(self, memory: Memory) -> int:
        """The pointer to the first element, for a launch. A graph being captured keeps that memory alive."""

    def is_direct(self) -> bool:
        """Whether a launch may now use the address of memory that this device `allocated` without asking again."""
        return False

    def run_directly(self, plan: Any, first: int, others: Sequence[int]) -> Memory:
        """The only output of a `Plan`, from its inputs' addresses. It may be called only if the device `is_direct`."""
        return plan.run(self, (first, *others))[0][0]

    def allocated(self, memory: Memory) -> bool:
        """Whether it is certain that the memory is not on loan from another library."""
        return False

    def stream(self) -> int:
        """Identifies the current stream."""
        return 0

    def compile_soon(self, kernels: Iterable[Kernel]) -> None:
        """Begins to compile them on other threads, and returns at once."""

    def lend(self, memory: Memory) -> Memory:
        """A view for another library. Once that is gone, the memory is still not reused before their work is done."""
        return memory

    def strides(self, memory: Memory) -> Shape:
        """In elements. Libraries differ in the stride of an axis of size 1, so here it is always as in C order."""
        size, shape = memory.itemsize, memory.shape
        strides = [stride // size for stride in memory.strides]
        if 1 in shape:
            for axis in reversed(range(len(shape))):
                if shape[axis] == 1:
                    strides[axis] = strides[axis + 1] * shape[axis + 1] if axis + 1 < len(shape) else 1
        return tuple(strides)

    def lasting_zeros(self, count: int) -> Memory:
        """At least so many int32, for a kernel that leaves them zero. So no replay has to clear them."""
        return self.upload(np.zeros(count, np.int32)) if self.capturing else self.zeros((count,), np.int32)

    @abstractmethod
    def launch_all(self, launches: Sequence[Launch], stream: int | None = None) -> None:
        """Queues them on the current stream, or on another library's `stream`. No blocks means no launch."""

    @property
    @abstractmethod
    def capturing(self) -> bool:
        """Whether this thread is inside `capture`."""

    @abstractmethod
    def capture(self, work: Callable[[], T], successor_of: Graph[Any] | None = None) -> Graph[T]:
        """Records the launches of `work` without running them.

        What `work` allocates belongs to the graph, what it uploads is frozen, and a download raises `CaptureError`.
        A successor takes over the memory of a graph that will not be replayed again, and does not wait for the device.
        """

    def is_empty(self, graph: Graph[Any]) -> bool:
        """Whether it is certain that nothing was recorded, not even by another library."""
        return False


CPU = Cpu()
