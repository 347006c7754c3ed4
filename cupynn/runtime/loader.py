"""Compiles kernels side by side, and tells the user when that takes a while."""

from __future__ import annotations

import os
import sys
import time
from collections.abc import Callable, Iterable
from concurrent.futures import Future, ThreadPoolExecutor, wait
from typing import Any, ClassVar

from cupynn.runtime import disk_cache
from cupynn.runtime.kernel import Kernel

MOST_THREADS = 16  # The largest kernels take 200 MB each, and a step has two or three of those.
QUIET_SECONDS = 2.0
_POLL_SECONDS = 0.005


class Loader:
    """Runs `load` on other threads, each of which first runs `set_up`.

    `is_compiling` says whether the compiler is at work. Loading a kernel from the disk cache can be slow too, if the
    driver waits for the GPU, but that is no reason to say that we compile.
    """

    waited: ClassVar[float] = 0.0  # Seconds that this process has stood still for the compiler.
    has_told: ClassVar[bool] = False

    def __init__(
        self, load: Callable[[Kernel], Any], is_compiling: Callable[[], bool], set_up: Callable[[], None] | None = None
    ) -> None:
        self._load, self._is_compiling = load, is_compiling
        self._pool = ThreadPoolExecutor(min(os.cpu_count() or 1, MOST_THREADS), "cupynn-compile", set_up)
        self._futures: dict[Kernel, Future[Any]] = {}

    def start(self, kernels: Iterable[Kernel]) -> None:
        for kernel in kernels:
            self._future(kernel)

    def _future(self, kernel: Kernel) -> Future[Any]:
        future = self._futures.get(kernel)
        if future is None or future.cancelled():
            try:
                future = self._pool.submit(self._load, kernel)
            except RuntimeError:  # Python starts no thread once the main one has ended.
                future = Future()
                future.set_result(self._load(kernel))
            self._futures[kernel] = future
        return future

    def is_done(self, kernel: Kernel) -> bool:
        return self._future(kernel).done()

    def is_quick(self, kernel: Kernel) -> bool:
        """Waits for a kernel that comes from the disk cache, but not for the compiler."""
        future = self._future(kernel)
        while not (future.done() or self._is_compiling()):
            wait([future], _POLL_SECONDS)
        return future.done()

    def result(self, kernel: Kernel) -> Any:
        """What `load` returns or raises. After a failure, the next call tries again."""
        try:
            while not (future := self._future(kernel)).done() or future.cancelled():
                self._wait_a_little(future)
        except KeyboardInterrupt:
            self.cancel()
            raise
        if future.exception():
            self._futures.pop(kernel, None)
        return future.result()

    def finish(self) -> None:
        """Waits until no thread is loading."""
        for future in list(self._futures.values()):
            while not future.done():
                self._wait_a_little(future)

    def cancel(self) -> None:
        """Drops the work that has not begun, which Python would otherwise do before it exits."""
        for future in list(self._futures.values()):
            future.cancel()

    def _wait_a_little(self, future: Future[Any]) -> None:
        began, is_compiling = time.monotonic(), self._is_compiling()
        wait([future], 10 * _POLL_SECONDS)
        if is_compiling:
            Loader.waited += time.monotonic() - began
            if Loader.waited >= QUIET_SECONDS and not Loader.has_told:
                Loader.has_told = True
                _tell()


def _tell() -> None:
    if sys.stderr is None:
        return
    folder = disk_cache.folder()
    kept = f" They are kept in {folder}, so the next run will start sooner." if folder else ""
    over_a_progress_bar = "\r\x1b[K" if sys.stderr.isatty() else ""
    print(f"{over_a_progress_bar}cupynn is compiling GPU kernels.{kept}", file=sys.stderr, flush=True)
