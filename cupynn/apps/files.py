"""The user's files and folders: reading them, and refusing them in one line."""

from __future__ import annotations

import importlib
import re
import unicodedata
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from types import ModuleType

from cupynn.common.files import PathLike, check_writable
from cupynn.common.text import decode

MOST_BYTES = 2**33  # Of one input file, also once it is unpacked.


class FitError(ValueError):
    """The `ValueError` that the functions of `cupynn.apps` raise when a job cannot go ahead.

    Args:
        message: Names the file or setting, and the cause. Several lines are joined into one.

    Example:
        >>> from cupynn.apps import FitError, fit_sdf
        >>> try:
        ...     fit_sdf("missing.ply", out="result", device="cpu")
        ... except FitError as error:
        ...     print(error)
        missing.ply: No such file or directory
    """

    def __init__(self, message: str) -> None:
        super().__init__(" ".join(filter(None, map(str.strip, message.splitlines()))))


@contextmanager
def blaming(path: PathLike) -> Iterator[None]:
    """Turns a `ValueError` or `OSError` into a `FitError` that names `path`."""
    try:
        yield
    except (OSError, ValueError) as error:
        cause = getattr(error, "strerror", None) or str(error)
        named = re.match(rf"(cannot \w+ )?{re.escape(str(path))}[:,] ", cause)
        raise FitError(cause if named else f"{path}: {cause}") from error


@contextmanager
def refusing() -> Iterator[None]:
    """Turns a `ValueError` or `OSError` that already names its file or its frame into a `FitError`."""
    try:
        yield
    except (OSError, ValueError) as error:
        raise FitError(str(error)) from error


@contextmanager
def parsing(kind: str) -> Iterator[None]:
    """Wraps another library's parser, which reports a damaged file with an exception of any type."""
    try:
        yield
    except MemoryError:
        raise
    except Exception as error:
        raise ValueError(f"cannot be read as {kind} ({str(error)[:200] or type(error).__name__})") from error


def optional_library(name: str, kind: str) -> ModuleType:
    try:
        return importlib.import_module(name)
    except ImportError as error:
        raise ValueError(f'reading {kind} needs {name}; run: pip install "cupynn[formats]"') from error


def check_size(count: int, most: int, what: str) -> None:
    if count > most:
        raise ValueError(f"it has {count:,} {what}, and the limit is {most:,}")


def read_bytes(path: PathLike) -> bytes:
    if Path(path).exists() and not Path(path).is_file():
        raise ValueError("expected a file, not a folder, a pipe or a device")
    check_size(Path(path).stat().st_size, MOST_BYTES, "bytes")
    data = Path(path).read_bytes()
    if not data or data.isspace():
        raise ValueError("the file is empty")
    if data.startswith(b"version https://git-lfs"):
        raise ValueError("this is a Git LFS pointer, not the file itself; run `git lfs pull`")
    return data


def plain_text(data: bytes) -> str:
    """With typographic digits, spaces and minus signs made plain."""
    text = decode(data).rstrip("\0\x1a")  # Padding, and DOS's end-of-file mark.
    if "\0" in text:
        raise ValueError("expected text, but the file holds binary data")
    return unicodedata.normalize("NFKC", text).replace("\u2212", "-")


def text_lines(data: bytes) -> list[str]:
    """The lines of `plain_text`, without surrounding space."""
    return [line.strip() for line in plain_text(data).splitlines()]


def prepare_folder(folder: Path, names: Iterable[str], source: PathLike | None) -> None:
    """Makes the folder and checks that `names` can be written there, so that no training is lost to it."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
        check_writable(folder)
    except FileExistsError as error:
        raise FitError(f"{folder}: cannot write the results here: it is a file, not a folder") from error
    except OSError as error:
        raise FitError(f"{folder}: cannot write the results here: {error.strerror}") from error
    for path in (folder / name for name in names):
        if path.is_dir():
            raise FitError(f"{path}: cannot write this result: a folder has its name")
        if source is not None and path.exists() and path.samefile(source):
            raise FitError(f"{path}: the results would overwrite this input; choose another output folder")
