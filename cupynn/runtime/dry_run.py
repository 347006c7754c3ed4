"""A GPU that is not there, to find out which kernels some work needs."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np

from cupynn.runtime.device import Device, Gpu, Graph, Launch, Limits, Shape, T
from cupynn.runtime.kernel import Kernel
from cupynn.runtime.transcript import Transcript

# The most shared memory that a block may have, by compute capability.
SHARED_KIB = {75: 64, 80: 163, 86: 99, 87: 163, 89: 99, 90: 227, 100: 227, 103: 227, 110: 227, 120: 99, 121: 99}


def typical_limits(capability: int, warpgroups: bool = False) -> Limits:
    return Limits(capability, 100, SHARED_KIB[capability] * 1024, 2**25, warpgroups)


class DryRun(Gpu):
    """Notes the kernels in `launched`, and runs none. Its memory is NumPy's, and no result means anything."""

    name = "dry run"

    def __init__(self, limits: Limits) -> None:
        self.limits = limits
        self.launched: list[Kernel] = []

    def zeros(self, shape: Shape, dtype: Any) -> np.ndarray:
        return np.zeros(shape, dtype)

    empty = zeros

    def upload(self, values: np.ndarray) -> np.ndarray:
        return np.array(values, order="C")

    def download(self, memory: np.ndarray) -> np.ndarray:
        return memory.copy()

    def address(self, memory: np.ndarray) -> int:
        return memory.ctypes.data if memory.size else 0

    def launch_all(self, launches: Sequence[Launch], stream: int | None = None) -> None:
        self.launched += [launch.kernel for launch in launches]

    @property
    def capturing(self) -> bool:
        return False

    def capture(self, work: Callable[[], T], successor_of: Graph[Any] | None = None) -> Graph[T]:
        return Graph(work(), lambda: None, Transcript(), keeps_alive=None)

    def is_empty(self, graph: Graph[Any]) -> bool:
        return True


@contextmanager
def compiling_for(device: Device, work: Callable[[Gpu], object]) -> Iterator[None]:
    """Begins to compile the kernels that `work` would need on `device`. If the block raises, that is called off."""
    with device.compiling_ahead():
        if isinstance(device, Gpu):
            work(dry_run := DryRun(device.limits))
            device.compile_soon(dry_run.launched)
        yield
