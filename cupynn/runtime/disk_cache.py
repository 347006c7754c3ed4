"""CuPy's folder of compiled kernels, and how a process goes on when that cannot be used."""

from __future__ import annotations

import os
import warnings


def folder() -> str | None:
    """None if kernels are kept in memory only."""
    if os.environ.get("CUPY_CACHE_IN_MEMORY") == "1":
        return None
    return _setting()


def _setting() -> str:
    return os.environ.get("CUPY_CACHE_DIR", os.path.expanduser(os.path.join("~", ".cupy", "kernel_cache")))


def prepare() -> None:
    """Call it before importing CuPy, whose import fails if it can neither find nor make the folder."""
    try:
        os.makedirs(_setting(), exist_ok=True)
    except OSError as error:
        forgo(error)
        os.environ["CUPY_CACHE_DIR"] = os.path.dirname(__file__)  # Any folder that exists: it is never touched.


def forgo(error: OSError) -> None:
    if unusable := folder():
        os.environ["CUPY_CACHE_IN_MEMORY"] = "1"
        warnings.warn(
            f"cannot use the kernel cache {unusable} ({error.strerror or error}), so every run compiles its kernels "
            "again; set CUPY_CACHE_DIR to a folder that you can write to",
            stacklevel=2,
        )
