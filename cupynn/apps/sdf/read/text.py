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


def without_comments(text: str) -> str:
    return re.sub("#.*", "", text) if "#" in text else text


def statements(text: str) -> Iterator[list[str]]:
    """The words of each line that has any, in lower case and without comments."""
    for piece in pieces(text):
        yield from filter(None, map(str.split, without_comments(piece).lower().splitlines()))


def is_number(word: str) -> bool:
    try:
        float(word)
    except ValueError:
        return False
    return True
