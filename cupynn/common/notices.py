"""Warnings that come once for each trainer or module, and point at the user's line."""

from __future__ import annotations

import sys
import warnings
from types import FrameType

_LIBRARIES = ("cupynn", "torch")


class Notices:
    def __init__(self) -> None:
        self.given: set[str] = set()

    def warn(self, topic: str, message: str) -> None:
        if topic in self.given:
            return
        self.given.add(topic)
        frame: FrameType | None = sys._getframe()
        depth = 1
        while frame and frame.f_back and frame.f_globals.get("__name__", "").partition(".")[0] in _LIBRARIES:
            frame, depth = frame.f_back, depth + 1
        warnings.warn(message, stacklevel=depth)
