"""Wall time, memory and kernel time of a step."""

from __future__ import annotations

import gc
import os
import statistics
import sys
from collections import defaultdict
from dataclasses import replace

import cupy

from benchmarks import torch_rows
from cupynn.apps.bench import rows
from cupynn.apps.bench.rows import Step
from cupynn.apps.bench.timing import STEPS, Work, milliseconds_per_step, wall_times
from cupynn.runtime.cuda import Cuda
from cupynn.runtime.discovery import resolve
from cupynn.runtime.dry_run import SHARED_KIB

ROWS = rows.ROWS | torch_rows.ROWS
BYTES_FOR_A_ROW = 2 * 2**30  # The most that its process takes of the card.


def on_gpu(step: Step) -> Work:
    return Work(step, cupy.cuda.runtime.deviceSynchronize)


def _gpu() -> Cuda:
    gpu = resolve("cuda")
    assert isinstance(gpu, Cuda)
    return gpu


def _imitate(capability: int) -> None:
    """Kernels then have that card's instructions and shared memory, but still run on this one."""
    gpu = _gpu()
    if capability > gpu.limits.capability:
        raise ValueError(f"{gpu.model} cannot imitate a newer card")
    shared_bytes = min(gpu.limits.shared_bytes, SHARED_KIB[capability] * 1024)
    gpu.limits = replace(gpu.limits, capability=capability, shared_bytes=shared_bytes, warpgroups=False)


if "BENCHMARK_CAPABILITY" in os.environ:
    _imitate(int(os.environ["BENCHMARK_CAPABILITY"]))


def processes_at_once() -> int:
    return max(1, min(os.cpu_count() or 1, cupy.cuda.runtime.memGetInfo()[0] // BYTES_FOR_A_ROW))


def check(row: str) -> float:
    return ROWS[row].check()


def reserved_bytes() -> int:
    return _gpu().reserved_bytes() + (sys.modules["torch"].cuda.memory_reserved() if "torch" in sys.modules else 0)


def release_memory() -> None:
    gc.collect()
    _gpu().release_unused()
    if "torch" in sys.modules:
        sys.modules["torch"].cuda.empty_cache()


def wall_ms(step: Step) -> float:
    return wall_times(on_gpu(step))[0]


def peak_mib(row: str) -> float:
    """The most memory that the allocators hold. It needs a process of its own, whose pools start empty."""
    step, peak = ROWS[row].set_up(), reserved_bytes()
    for _ in range(STEPS):
        step()
        peak = max(peak, reserved_bytes())
    return peak / 2**20


def kernel_times(row: str) -> dict[str, list[float]]:
    """The microseconds of each launch of a step, by kernel. It needs a `Worker`: the profiler slows later launches."""
    release_memory()
    return launch_times(ROWS[row].set_up())


def launch_times(step: Step) -> dict[str, list[float]]:
    from torch.profiler import DeviceType, ProfilerActivity, profile

    milliseconds_per_step(on_gpu(step))
    with profile(activities=[ProfilerActivity.CUDA]) as profiler:
        milliseconds_per_step(on_gpu(step))
    times = defaultdict(list)
    for event in sorted(profiler.events(), key=lambda event: event.time_range.start):
        if event.device_type == DeviceType.CUDA and not event.is_user_annotation:
            times[event.name].append(event.device_time)
    launches = {name: max(1, round(len(each) / STEPS)) for name, each in times.items()}
    return {name: [statistics.median(times[name][i::count]) for i in range(count)] for name, count in launches.items()}
