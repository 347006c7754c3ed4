"""A kernel's identity, and its assembled source."""

from __future__ import annotations

import re
import struct
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path

import numpy as np

import kernels_cu
from cupynn.runtime.arguments import Layout, assertions, packer

SOURCE_ROOT = Path(kernels_cu.__file__).parent
GENERATED_HEADER = "generated.cuh"
HARDWARE_HEADER = "hardware.cuh"

_SHARED_HEADERS = "common.cuh", HARDWARE_HEADER, "scalars.cuh"  # The first includes the others.
_INCLUDE = re.compile(r'#include "([^"]+)"')
_C_TYPES = {
    "bool": "bool",
    "int8": "signed char",
    "int16": "short",
    "int32": "int",
    "int64": "int64",
    "uint8": "unsigned char",
    "uint16": "unsigned short",
    "uint32": "uint32",
    "uint64": "uint64",
    "float16": "Half",
    "bfloat16": "BFloat16",
    "float32": "float",
    "float64": "double",
}


@dataclass(frozen=True, eq=False)
class Kernel:
    """One specialisation of an entry point in `kernels_cu`.

    Kernels compare by identity, so that a launch never hashes source text. Make each in a cached function.
    """

    file: str
    entry: str
    generated: str = ""  # The text that stands in for `#include "generated.cuh"`.
    threads: int = 256  # Known to the source as THREADS.
    shared_bytes: int = 0  # Known to it as SHARED_BYTES.
    warpgroups: bool = False  # Whether it uses the products that only sm_90a has.
    namespace: str = ""  # For all but the shared headers, so that a model's constants and types are never global.
    layout: Layout = None  # Of the arguments that it is launched with, which its source then asserts.

    def source(self, hardware: str | None = None) -> str:
        """The whole translation unit. `hardware` replaces the text of the hardware header.

        Headers are inlined because CuPy's cache key does not cover included files. The comments' symbols are left out
        because CuPy writes the source to a file in the locale's encoding.
        """
        launch = f"constexpr int THREADS = {self.threads}, SHARED_BYTES = {self.shared_bytes};"
        shared = inline(_SHARED_HEADERS[0], {} if hardware is None else {HARDWARE_HEADER: hardware}, set())
        checks = "" if self.layout is None else f'#line 1 "arguments"\n{assertions(self.layout, self.entry)}'
        own = in_namespace(self.namespace, self.file, self.generated, checks)
        return f"{launch}\n{shared}\n{own}".encode("ascii", "replace").decode()


def in_namespace(name: str, file: str, generated: str, appended: str = "") -> str:
    """`file` with its headers inlined, but for those that every kernel starts with. An empty name is the global one.

    One kernel can hold several of these, each with constants and types of its own.
    """
    text = f"{inline(file, {GENERATED_HEADER: generated}, set(_SHARED_HEADERS))}\n{appended}\n"
    return f"namespace {name} {{\n{text}}}\n" if name else text


@cache
def with_arguments(kernel: Kernel, layout: Layout) -> tuple[Kernel, struct.Struct]:
    """The kernel that asserts this layout, and what packs arguments in it."""
    return replace(kernel, layout=layout), packer(layout)


def inline(name: str, texts: dict[str, str], seen: set[str]) -> str:
    if name in seen:
        return ""
    seen.add(name)
    text = texts[name] if name in texts else (SOURCE_ROOT / name).read_text(encoding="utf-8")
    lines = [f'#line 1 "{name}"']
    for number, line in enumerate(text.splitlines(), 1):
        if include := _INCLUDE.match(line):
            lines += [inline(include[1], texts, seen), f'#line {number + 1} "{name}"']
        else:
            lines.append("" if line == "#pragma once" else line)
    return "\n".join(lines)


@cache
def c_type(dtype: np.dtype | str) -> str:
    """The name in CUDA source of a NumPy type, or of "bfloat16"."""
    return _C_TYPES[dtype if isinstance(dtype, str) else np.dtype(dtype).name]


def constants(**values: bool | int | float) -> str:
    """Declares each value as a `constexpr` of its own type."""
    return "".join(f"constexpr auto {name} = {literal(value)};\n" for name, value in values.items())


def literal(value: bool | int | float) -> str:
    """A number as CUDA source. Anything else is refused, so no text from a user's file reaches the compiler."""
    if isinstance(value, bool):
        return "true" if value else "false"
    if isinstance(value, int):
        return str(value) if abs(value) < 2**31 else f"{value}LL"
    if isinstance(value, float) and np.isfinite(value):
        return repr(float(value))
    raise ValueError(f"expected a finite number for CUDA source, got {value!r}")


def ceil_div(count: int, step: int) -> int:
    return -(-count // step)


def round_up(count: int, step: int) -> int:
    return ceil_div(count, step) * step


def power_of_two_from(least: int) -> int:
    return 1 << (least - 1).bit_length()
