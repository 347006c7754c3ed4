"""Wall time, memory and kernel time of a step."""

from __future__ import annotations

import gc
import statistics
import sys
import time
from collections import defaultdict
from collections.abc import Callable

import cupy

from benchmarks.rows import Step

STEPS, REPEATS = 20, 11


def _milliseconds_per_step(step: Step, count: int) -> float:
    start = time.perf_counter()
    for _ in range(count):
        step()
    cupy.cuda.runtime.deviceSynchronize()
    return 1e3 * (time.perf_counter() - start) / count


def _free_bytes() -> int:
    return int(cupy.cuda.runtime.memGetInfo()[0])


def wall_and_memory(set_up: Callable[[], Step]) -> dict[str, float]:
    """The median over runs of steps with one synchronisation each, and the most device memory that the row held."""
    step, least_free = set_up(), _free_bytes()
    for _ in range(STEPS):
        step()
        least_free = min(least_free, _free_bytes())
    wall = statistics.median(_milliseconds_per_step(step, STEPS) for _ in range(REPEATS))
    least_free = min(least_free, _free_bytes())
    del step
    release_memory()
    return {"wall_ms": wall, "peak_mib": (_free_bytes() - least_free) / 2**20}


def release_memory() -> None:
    gc.collect()
    cupy.get_default_memory_pool().free_all_blocks()
    if "torch" in sys.modules:
        sys.modules["torch"].cuda.empty_cache()


def kernel_times(step: Step) -> dict[str, list[float]]:
    """The microseconds of each launch of a step, by kernel. It uses PyTorch's profiler, which slows later launches."""
    from torch.profiler import DeviceType, ProfilerActivity, profile

    _milliseconds_per_step(step, STEPS)
    with profile(activities=[ProfilerActivity.CUDA]) as profiler:
        _milliseconds_per_step(step, STEPS)
    times = defaultdict(list)
    for event in sorted(profiler.events(), key=lambda event: event.time_range.start):
        if event.device_type == DeviceType.CUDA and not event.is_user_annotation:
            times[event.name].append(event.device_time)
    launches = {name: max(1, round(len(each) / STEPS)) for name, each in times.items()}
    return {name: [statistics.median(times[name][i::count]) for i in range(count)] for name, count in launches.items()}
