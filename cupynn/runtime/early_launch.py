"""Launches that may start while the kernel before them is finishing, which CuPy cannot ask for.

NVIDIA calls that a programmatic dependent launch. The kernel must itself wait for the earlier one before it touches
memory, as all of ours do when they are compiled for `FIRST_CAPABILITY` or later: see KERNEL in hardware.cuh.
"""

from __future__ import annotations

import ctypes
import struct
from collections.abc import Callable
from typing import Any

FIRST_CAPABILITY = 90
_FIRST_DRIVER = 12030  # Older ones cannot capture such a launch in a graph.
_PROGRAMMATIC_STREAM_SERIALIZATION = 6

_ATTRIBUTE = ctypes.create_string_buffer(struct.pack("<i4xi60x", _PROGRAMMATIC_STREAM_SERIALIZATION, 1))
_pack_config = struct.Struct("<7I4xQQI4x").pack  # CUlaunchConfig.


def early_launcher(library: Any, error_type: Callable[[int], Exception]) -> Callable[..., None] | None:
    """What takes the arguments of CuPy's `launchKernel`, or None if the driver in `library` is too old."""
    version, pointer = ctypes.c_int(), ctypes.c_void_p
    if library.cuDriverGetVersion(ctypes.byref(version)) or version.value < _FIRST_DRIVER:
        return None
    launch_with_config, attribute = library["cuLaunchKernelEx"], ctypes.addressof(_ATTRIBUTE)
    launch_with_config.argtypes = ctypes.c_char_p, pointer, pointer, pointer

    def launch(function: int, *arguments: int) -> None:
        config = _pack_config(*arguments[:-2], attribute, 1)
        if status := launch_with_config(config, function, *arguments[-2:]):
            raise error_type(status)

    return launch
