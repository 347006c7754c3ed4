"""The one way that steps are timed, ours and the peers'."""

from __future__ import annotations

import statistics
import time
from collections.abc import Callable
from typing import Any, NamedTuple

STEPS = 20  # In a run, which ends with one synchronisation.
FEWEST_RUNS = 5


class Work(NamedTuple):
    step: Callable[[], Any]
    wait: Callable[[], Any]  # Returns once the steps so far have finished.


def milliseconds_per_step(work: Work, count: int = STEPS) -> float:
    start = time.perf_counter()
    for _ in range(count):
        work.step()
    work.wait()
    return 1e3 * (time.perf_counter() - start) / count


def wall_times(*works: Work, seconds: float = 0.25, steps: int = STEPS) -> list[float]:
    """Each one's median over runs, after one to warm up. They take turns, so that a slow spell of the host hits all."""
    rounds, start = [[milliseconds_per_step(work, steps) for work in works]], time.perf_counter()
    while len(rounds) <= FEWEST_RUNS or time.perf_counter() - start < seconds:
        rounds.append([milliseconds_per_step(work, steps) for work in works])
    return [statistics.median(runs) for runs in zip(*rounds[1:], strict=True)]
