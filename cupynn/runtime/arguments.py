"""A kernel's arguments, by name.

A kernel takes one struct of 8-byte members. Python names each member, and from those names come both the packed bytes
and assertions that are compiled with the kernel. So a member that is missing, misplaced, misspelt or of the wrong kind
is a compile error, and cannot launch.
"""

from __future__ import annotations

import struct
from collections.abc import Iterator
from typing import Any

from cupynn.runtime.unknowns import Unknown, applied

Layout = Any  # A member's format for `struct.pack`, or a tuple of (name or index, layout) pairs.

_DOUBLE, _INT64 = struct.Struct("<d"), struct.Struct("<q")


class Struct:
    """A member is an int (for a pointer or an integer), a float (for a double), a `Struct`, or a list of those."""

    __slots__ = ("layout", "words")

    def __init__(self, /, **members: Any) -> None:
        self.words: list[int | float] = []
        self.layout: Layout = self._add(members.items())

    def _add(self, members: Any) -> Layout:
        layout = []
        for name, member in members:
            if type(member) is Struct:
                self.words += member.words
                layout.append((name, member.layout))
            elif type(member) is list:
                layout.append((name, self._add(enumerate(member))))
            else:
                self.words.append(member)
                layout.append((name, "d" if isinstance(member, float) else "q"))
        return tuple(layout)


def as_word(value: int | float) -> int:
    """For an `int64` member that holds either an integer or the bits of a double."""
    if type(value) is Unknown:
        return applied(as_word, [value])
    return _INT64.unpack(_DOUBLE.pack(value))[0] if isinstance(value, float) else value


def packer(layout: Layout) -> struct.Struct:
    return struct.Struct("<" + "".join(kind for _, kind in _words(layout)))


def assertions(layout: Layout, entry: str) -> str:
    """CUDA source that compiles only if the arguments of the kernel `entry` have this layout."""
    words = list(_words(layout))
    lines = [f"ARGUMENT({entry}, {path[1:]}, {index}, {int(kind == 'd')});" for index, (path, kind) in enumerate(words)]
    return "\n".join([*lines, f"ARGUMENT_COUNT({entry}, {len(words)});"])


def _words(layout: Layout, path: str = "") -> Iterator[tuple[str, str]]:
    if isinstance(layout, str):
        yield path, layout
        return
    for name, member in layout:
        yield from _words(member, f"{path}[{name}]" if isinstance(name, int) else f"{path}.{name}")
