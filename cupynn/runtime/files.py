"""Replaces a file in one step, so that a failed write leaves the old one whole."""

from __future__ import annotations

import os
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

PathLike = str | os.PathLike[str]


def check_writable(folder: PathLike) -> None:
    """Raises `OSError` if no file can be made there. On Windows, `tempfile` would keep trying other names."""
    probe = Path(folder) / f".{uuid.uuid4().hex}"
    probe.touch(exist_ok=False)
    probe.unlink()


@contextmanager
def replacing(path: PathLike) -> Iterator[Path]:
    """Yields a path beside `path`, with the same suffix, to write to. It replaces `path` if the block succeeds."""
    target = Path(os.path.realpath(path))  # A symbolic link keeps pointing at the file.
    if not target.parent.is_dir():
        raise FileNotFoundError(f"cannot write {path}: the folder {target.parent} does not exist")
    partial = target.with_name(f".{uuid.uuid4().hex}{target.suffix}")
    try:
        yield partial
        with open(partial, "rb+") as file:
            os.fsync(file.fileno())
        os.replace(partial, target)
    finally:
        partial.unlink(missing_ok=True)
