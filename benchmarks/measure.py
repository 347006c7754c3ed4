"""Wall time, memory and kernel time of a step."""

from __future__ import annotations

import gc
import statistics
import sys
from collections import defaultdict

import cupy

from benchmarks import rows, torch_rows
from benchmarks.rows import Step
from benchmarks.timing import STEPS, Work, milliseconds_per_step, wall_times
from cupynn.runtime.cuda import Cuda
from cupynn.runtime.discovery import resolve

ROWS = rows.ROWS | torch_rows.ROWS


def on_gpu(step: Step) -> Work:
    return Work(step, cupy.cuda.runtime.deviceSynchronize)


def _gpu() -> Cuda:
    gpu = resolve("cuda")
    assert isinstance(gpu, Cuda)
    return gpu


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
