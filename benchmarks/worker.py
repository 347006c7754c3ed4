"""A second process, for work that may crash, hang or leave something behind."""

from __future__ import annotations

import faulthandler
import multiprocessing
import os
from collections.abc import Callable
from concurrent.futures import BrokenExecutor, ProcessPoolExecutor
from contextlib import suppress
from typing import Any, TypeVar

T = TypeVar("T")

DEADLINE_SECONDS = 120


def _within(deadline: float, function: Callable[..., T], *arguments: Any) -> T:
    faulthandler.dump_traceback_later(deadline, exit=True)
    try:
        return function(*arguments)
    finally:
        faulthandler.cancel_dump_traceback_later()


class Worker:
    """The process starts at the first call, and again at the first after `close`."""

    def __init__(self, deadline: float = DEADLINE_SECONDS) -> None:
        self._deadline = deadline
        self._process: ProcessPoolExecutor | None = None

    def call(self, function: Callable[..., T], *arguments: Any) -> T:
        self._process = self._process or ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))
        return self._process.submit(_within, self._deadline, function, *arguments).result()

    def close(self) -> None:
        """Skips the process's exit handlers.

        They would wait on a GPU context that may be broken. And when CuPy's releases the context, CUPTI may call back
        into what is left of PyTorch's profiler, which then frees its buffers twice.
        """
        if self._process is not None:
            with suppress(BrokenExecutor):
                self._process.submit(os._exit, 0)
            self._process.shutdown()
            self._process = None
