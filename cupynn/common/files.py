"""Replaces a file in one step, so that a failed write leaves the old one whole."""

from __future__ import annotations

import os
import shutil
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

PathLike = str | os.PathLike[str]

_PREFIX = ".cupynn-saving-"


def check_writable(folder: PathLike) -> None:
    """Raises `OSError` if no file can be made there. On Windows, `tempfile` would keep trying other names."""
    probe = Path(folder) / f".{uuid.uuid4().hex}"
    probe.touch(exist_ok=False)
    probe.unlink()


@contextmanager
def replacing(path: PathLike) -> Iterator[Path]:
    """Yields a path with the same suffix to write to. It replaces `path`, with its rights, if the block succeeds."""
    target = Path(os.path.realpath(path))  # A symbolic link keeps pointing at the file.
    if not target.parent.is_dir():
        raise FileNotFoundError(f"cannot write {path}: the folder {target.parent} does not exist")
    _remove_abandoned(target.parent)
    folder = target.with_name(_PREFIX + uuid.uuid4().hex)  # A folder, since writers make temporary files of their own.
    try:
        folder.mkdir(0o700)
    except OSError as error:
        raise type(error)(f"cannot save {path}: {error.strerror}") from error
    try:
        with _locking(folder):
            partial = folder / f"partial{target.suffix}"
            partial.touch()
            fresh = partial.stat()  # Some writers replace it by a file that only its owner can read.
            yield partial
            with open(partial, "rb+") as file:
                os.fsync(file.fileno())
            _set_rights(partial, target.stat() if target.exists() else fresh)
            os.replace(partial, target)
    finally:
        shutil.rmtree(folder, ignore_errors=True)


def _set_rights(path: Path, model: os.stat_result) -> None:
    """As far as this user and this file system allow."""
    with suppress(OSError, AttributeError):  # Windows has no owners.
        os.chown(path, -1, model.st_gid)
        os.chown(path, model.st_uid, -1)
    with suppress(OSError):
        path.chmod(model.st_mode)


@contextmanager
def _locking(folder: Path) -> Iterator[bool]:
    """Yields whether it got the folder's lock. The system releases that of a killed process."""
    from filelock import FileLock

    lock = FileLock(folder / "lock")
    with suppress(OSError, NotImplementedError):  # Another process has it, or the file system has no locks.
        lock.acquire(timeout=0)
    try:
        yield lock.is_locked
    finally:
        lock.release()


def _remove_abandoned(parent: Path) -> None:
    """What killed saves have left. A save that is under way has taken its lock before it made its file."""
    with suppress(OSError):
        for folder in {partial.parent for partial in parent.glob(f"{_PREFIX}*/partial*")}:
            with _locking(folder) as is_abandoned:
                pass
            if is_abandoned:
                shutil.rmtree(folder, ignore_errors=True)
