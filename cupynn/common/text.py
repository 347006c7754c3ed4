"""Turns the bytes of a user's file into text."""

from __future__ import annotations

import io
import json


def decode(data: bytes) -> str:
    """Reads UTF-8, -16 or -32 as `json.loads` does, and makes every line end a newline.

    Bytes of an older encoding become U+FFFD. Keywords and numbers are ASCII in every format that cupynn reads, so that
    spoils only comments and names. A statistical detector could take a short table of numbers for another script.
    """
    return io.TextIOWrapper(io.BytesIO(data), json.detect_encoding(data), errors="replace").read()
