"""cupynn's files: safetensors, with one JSON header that names the kind of file and its version."""

from __future__ import annotations

import json
import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from cupynn.common import checks
from cupynn.common.files import PathLike, replacing

_HEADER_KEY = "cupynn"
_MAX_HEADER_BYTES = 2**24
_KINDS = {"b": "BOOL", "f": "F{bits}", "i": "I{bits}", "u": "U{bits}"}


@dataclass(frozen=True)
class Contents:
    """An open file. Tensors are read only on request."""

    header: dict[str, Any]  # As written, with "format" and "version".
    _file: Any

    @property
    def names(self) -> list[str]:
        return list(self._file.keys())

    def entry(self, key: str, kind: Any = object) -> Any:
        """A value of the header, which must be an instance of `kind`."""
        if key not in self.header:
            raise ValueError(f"its header lacks {key!r}")
        if not isinstance(self.header[key], kind):
            raise checks.refusal(
                f"its header's {key!r}", f"of type {getattr(kind, '__name__', kind)}", self.header[key]
            )
        return self.header[key]

    def tensor(self, name: str, shape: tuple[int, ...], dtype: Any) -> np.ndarray:
        """Checks the shape and dtype before reading anything."""
        if name not in self.names:
            raise ValueError(f"it lacks the tensor {name!r}")
        stored, dtype = self._file.get_slice(name), np.dtype(dtype)
        found = stored.get_dtype(), tuple(stored.get_shape())
        expected = _KINDS[dtype.kind].format(bits=8 * dtype.itemsize), tuple(shape)
        if found != expected:
            raise ValueError(
                "expected {!r} to be {} of shape {}, but it is {} of shape {}".format(name, *expected, *found)
            )
        return self._file.get_tensor(name)


def write(
    path: PathLike, kind: str, version: int, header: Mapping[str, Any], tensors: Mapping[str, np.ndarray]
) -> None:
    """Replaces the file in one step. `header` holds what JSON can, and NumPy scalars and arrays."""
    from safetensors import SafetensorError
    from safetensors.numpy import save_file

    try:
        text = json.dumps({"format": kind, "version": version, **header}, default=_jsonable)
    except (TypeError, ValueError, RecursionError) as error:
        raise ValueError(f"cannot save {path}: its metadata is not JSON-able: {error}") from None
    if len(text) > _MAX_HEADER_BYTES:
        raise ValueError(
            f"cannot save {path}: its metadata takes {len(text):,} bytes; the limit is {_MAX_HEADER_BYTES:,}"
        )
    if Path(path).is_dir():
        raise IsADirectoryError(f"cannot save {path}: it is a folder")
    with replacing(path) as partial:
        try:
            save_file(
                {name: np.asarray(values, order="C") for name, values in tensors.items()}, partial, {_HEADER_KEY: text}
            )
        except (OSError, SafetensorError) as error:
            raise OSError(f"cannot save {path}: {getattr(error, 'strerror', None) or error}") from error


@contextmanager
def reading(path: PathLike, kind: str, newest_version: int) -> Iterator[Contents]:
    """Opens a file of that kind. Any `ValueError`, those of the block too, comes out naming the file."""
    from safetensors import SafetensorError, safe_open

    with open(path, "rb") as raw:  # Python's errors for a missing or unreadable file are the clear ones.
        start, size = raw.read(9), os.fstat(raw.fileno()).st_size
    try:
        try:
            file = safe_open(os.fspath(path), framework="numpy")
        except (SafetensorError, OSError) as error:
            raise ValueError(_diagnosis(start, size, error)) from None
        with file:
            yield _checked(Contents(_header(file), file), kind, newest_version)
    except ValueError as error:
        raise ValueError(f"cannot load {path}: {error}") from None


def _jsonable(value: object) -> Any:
    if isinstance(value, np.generic | np.ndarray):
        return value.tolist()
    raise TypeError(f"it holds a value of type {type(value).__name__}")


def _diagnosis(start: bytes, size: int, error: Exception) -> str:
    if not size:
        return "the file is empty"
    if start.startswith(b"version h"):
        return "it is a Git LFS pointer; run `git lfs pull` to fetch the file itself"
    if start[8:] == b"{":
        return f"the file is cut off or damaged at {size:,} bytes ({error})"
    return "it is not a safetensors file"


def _header(file: Any) -> dict[str, Any]:
    text = (file.metadata() or {}).get(_HEADER_KEY)
    if text is None:
        raise ValueError("it is a safetensors file that cupynn did not write")
    if len(text) > _MAX_HEADER_BYTES:
        raise ValueError(f"its header takes {len(text):,} bytes; the limit is {_MAX_HEADER_BYTES:,}")
    try:
        header = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise ValueError(f"its header is damaged ({error})") from None
    if not isinstance(header, dict):
        raise checks.refusal("its header", "a JSON object", header)
    return header


def _checked(contents: Contents, kind: str, newest_version: int) -> Contents:
    if (found := contents.entry("format", str)) != kind:
        raise ValueError(f"it holds a {found[:50]}, not a {kind}")
    version = checks.integer(1, 2**31)("its format version", contents.entry("version"))
    if version > newest_version:
        raise ValueError(
            f"its format version is {version}, and this cupynn reads up to {newest_version}; upgrade cupynn"
        )
    return contents
