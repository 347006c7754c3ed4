"""Launches that wait for the compiler, while the host goes on and finds the next kernels to compile.

To the program, a launch that waits here is like one that waits on the GPU. Three rules keep it so:

- Whatever else uses the device's memory or streams calls `catch_up` first.
- No memory that a launch may use is freed. So new memory can be cleared, filled or given to another library at once.
- No launch waits if it uses memory that another library knows, since we cannot see what that library does.
"""

from __future__ import annotations

import sys
import threading
from collections import deque
from collections.abc import Callable, Collection, Sequence
from typing import Any

from cupynn.runtime.device import Launch
from cupynn.runtime.loader import Loader

MOST_IDLE_BYTES = 2**30  # That only waiting launches need. Beyond this the host waits too.
_SWEEP_BYTES = 2**22  # Allocated between two searches for such memory.


class Backlog:
    """Of one thread's launches on one stream, while it `is_open`. `issue` makes a launch whose kernel is loaded.

    A *block* is the object that owns an allocation, with its `ptr` and `size`. `arguments` has the pointers of those
    that the work is given. Their values count as fixed, as they do for a graph, even if they are another library's.
    """

    def __init__(
        self, loader: Loader, issue: Callable[[Launch], None], stream: Any, arguments: Collection[int]
    ) -> None:
        self._loader, self._issue, self._stream, self._arguments = loader, issue, stream, arguments
        self.is_open = True
        self._thread, self._lock = threading.get_ident(), threading.RLock()
        self._waiting: deque[Launch] = deque()
        self._is_late = False  # Whether a launch has waited since the host last caught up.
        self._blocks: dict[int, Any] = {}
        self._unswept_bytes = 0

    def takes(self, launches: Sequence[Launch], stream: int) -> bool:
        """Makes them now or later. If it cannot, the caller must catch up and make them."""
        with self._lock:
            if not (self.is_open and stream == self._stream.ptr and threading.get_ident() == self._thread):
                return False
            launches = [launch for launch in launches if launch.x and launch.y and launch.z]
            self._loader.start([launch.kernel for launch in launches])
            is_ready = self._loader.is_done if self._waiting else self._loader.is_quick
            self._waiting += launches
            while self._waiting and is_ready(self._waiting[0].kernel):
                self._issue_first()
            self._is_late |= bool(self._waiting)
            return True

    def hold(self, block: Any, is_shared: bool) -> None:
        """Launches are about to use it."""
        with self._lock:
            self.is_open = self.is_open and (not is_shared or block.ptr in self._arguments)
            if self.is_open:
                self._blocks[id(block)] = block

    def make_room(self, size: int) -> None:
        """Before an allocation: frees the blocks that nothing else needs."""
        with self._lock:
            self._unswept_bytes += size
            if self._unswept_bytes < _SWEEP_BYTES:
                return
            self._unswept_bytes, idle = 0, _only_in(self._blocks)
            if sum(self._blocks[key].size for key in idle) > MOST_IDLE_BYTES:
                self.catch_up()
            if not self._waiting:
                for key in idle:
                    self._blocks.pop(key, None)

    def catch_up(self) -> None:
        """Makes the waiting launches, and waits for them: an event that was meant to follow them has come too soon."""
        with self._lock:
            if self._waiting or self._is_late:
                self._loader.start([launch.kernel for launch in self._waiting])  # Some may have been cancelled.
                while self._waiting:
                    self._issue_first()
                self._stream.synchronize()
                self._is_late = False
            if not self.is_open:
                self._blocks.clear()

    def _issue_first(self) -> None:
        """Ctrl-C during the wait loses nothing. After a launch has failed, the later ones would work on rubbish."""
        try:
            self._loader.result(self._waiting[0].kernel)
        except Exception:
            self._waiting.clear()
            raise
        try:
            self._issue(self._waiting.popleft())
        except BaseException:
            self._waiting.clear()
            raise


def _only_in(values: dict[int, Any]) -> list[int]:
    """The keys of the values that nothing else refers to. CuPy's blocks allow no weak references."""
    values[0] = object()  # It shows what such a value's count is in this version of Python.
    try:
        counts = {key: sys.getrefcount(values[key]) for key in values}
    finally:
        del values[0]
    alone = counts.pop(0)
    return [key for key, count in counts.items() if count == alone]
