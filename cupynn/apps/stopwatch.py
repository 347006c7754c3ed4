"""The time that the device spends on a fit's steps, although the host runs ahead of it."""

from __future__ import annotations

import time
from collections import deque
from collections.abc import Callable

from cupynn.runtime.device import Device, Gpu

WARM_UP = 2  # Steps. They compile the kernels and capture the graph, and are not timed.
_MARK_INTERVAL, _MARKS = 8, 4  # The host stays far enough ahead to record a step again while the device works.


class Stopwatch:
    def __init__(self, device: Device, earlier: float) -> None:
        self._device, self._earlier = device, earlier
        self._marks: deque[tuple[int, Callable[[], None]]] = deque()
        self._steps, self._began, self._seconds_a_step = -WARM_UP, 0.0, 0.0

    @property
    def seconds(self) -> float:
        """An estimate for when the steps so far have finished, with the time of earlier runs."""
        return self._earlier + max(self._steps, 0) * self._seconds_a_step

    def note_step(self) -> None:
        self._steps += 1
        if self._steps == 0:
            self._device.synchronize()
            self._began = time.perf_counter()
        elif self._steps > 0 and (self._steps <= _MARK_INTERVAL or not isinstance(self._device, Gpu)):
            self.settle()
        elif self._steps > 0 and self._steps % _MARK_INTERVAL == 0:
            self._marks.append((self._steps, self._device.mark()))
            if len(self._marks) >= _MARKS:
                self._wait(*self._marks.popleft())

    def settle(self) -> None:
        """Waits for the device, which makes `seconds` exact."""
        if self._steps > 0:
            self._wait(self._steps, self._device.synchronize)

    def _wait(self, steps: int, wait: Callable[[], None]) -> None:
        wait()
        self._seconds_a_step = (time.perf_counter() - self._began) / steps
