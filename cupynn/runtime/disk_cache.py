"""CuPy's folder of compiled kernels, and how a process goes on when that cannot be used."""

from __future__ import annotations

import os
import sys
import warnings
from types import ModuleType

from cupynn.common.files import check_writable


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
        if sys.platform == "win32":  # Elsewhere CuPy's own attempt to write fails at once, and is caught then.
            check_writable(_setting())
    except OSError as error:
        forgo(error)
        os.environ["CUPY_CACHE_DIR"] = os.path.dirname(__file__)  # Any folder that exists: it is never touched.


def move(path: str | None) -> None:
    """Keeps kernels in that folder from now on, or with None, only in memory. Child processes do the same."""
    if path is not None:
        check_writable(path)
        os.environ["CUPY_CACHE_DIR"] = os.path.abspath(path)
        if cupy := sys.modules.get("cupy"):
            _reread_setting(cupy)
    os.environ["CUPY_CACHE_IN_MEMORY"] = str(int(path is None))


def _reread_setting(cupy: ModuleType) -> None:
    """CuPy 13 reads CUPY_CACHE_DIR for each kernel, but CuPy 14 only when it is imported."""
    if int(cupy.__version__.partition(".")[0]) >= 14:
        cupy.cuda.compiler._set_kernel_cache_backend(cupy.cuda.compiler._DiskKernelCacheBackend())


def forgo(error: OSError) -> None:
    if unusable := folder():
        os.environ["CUPY_CACHE_IN_MEMORY"] = "1"
        warnings.warn(
            f"cannot use the kernel cache {unusable} ({error.strerror or error}), so every run compiles its kernels "
            "again; set CUPY_CACHE_DIR to a folder that you can write to",
            stacklevel=2,
        )
