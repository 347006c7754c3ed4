"""Goes through a long text in pieces, so that its lines and words are never all in memory at once."""

from __future__ import annotations

import re
from collections.abc import Iterator

_PIECE = 2**20  # Characters.


def pieces(text: str, start: int = 0) -> Iterator[str]:
    """Each ends where a line does."""
    while start < len(text):
        end = text.find("\n", start + _PIECE) + 1 or len(text)
        yield text[start:end]
        start = end


def statements(text: str, start: int = 0) -> Iterator[list[str]]:
    """The words of each line that has any, in lower case and without comments."""
    for piece in pieces(text, start):
        yield from filter(None, map(str.split, re.sub("#.*", "", piece).lower().splitlines()))


def is_number(word: str) -> bool:
    try:
        float(word)
    except ValueError:
        return False
    return True
