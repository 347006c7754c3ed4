"""Our CUDA source as a part of somebody else's, which shares no name or macro with it and needs no option."""

from __future__ import annotations

import re

from cupynn.runtime.kernel import GENERATED_HEADER, HARDWARE_HEADER, inline

PREFIX = "cupynn_"

_NOT_CODE = re.compile(r" *//.*|^#line .*", re.MULTILINE)
_STRING_OR_CAPITALISED = re.compile(r'("[^"\n]*")|\b([A-Z]\w*)')
_DEFINITION = re.compile(r"^#define (\w+)", re.MULTILINE)

# Deliberate wrapping (68) and unused names (177, 550) would fill the user's log with warnings.
_OPENING = """\
#if __cplusplus < 201703L
#error "cupynn's source needs C++17, which is the default from CuPy 14 on. Give RawModule options=('--std=c++17',)"
#endif
#pragma nv_diagnostic push
#pragma nv_diag_suppress 68, 177, 550"""
_CLOSING = "#pragma nv_diagnostic pop"

# What `Kernel` gets from its launch and its options. Embedded code never asks for the size of a block.
_SETTINGS = """\
#ifdef __CUDA_ARCH__
#define CAPABILITY (__CUDA_ARCH__ / 10)
#else
#define CAPABILITY 0
#endif
constexpr int THREADS = 0;"""


def embedded(namespace: str, file: str, generated: str, hardware: str | None = None) -> str:
    """`file` with all its headers, in a namespace. `hardware` replaces the text of the hardware header.

    Macros ignore namespaces, and NVRTC cannot set one aside. So every capitalised name in the code gets a prefix. Then
    a user's `#define WIDTH 800` cannot reach in, and our `DEVICE` does not replace theirs.
    """
    texts = {GENERATED_HEADER: generated} | ({} if hardware is None else {HARDWARE_HEADER: hardware})
    seen: set[str] = set()
    source = "\n".join([_SETTINGS, inline("common.cuh", texts, seen), inline(file, texts, seen)])
    code = _STRING_OR_CAPITALISED.sub(lambda found: found[1] or PREFIX + found[2], _NOT_CODE.sub("", source))
    endings = [f"#undef {macro}" for macro in dict.fromkeys(_DEFINITION.findall(code))]
    lines = [_OPENING, f"namespace {namespace} {{", *filter(None, code.splitlines()), "}", *endings, _CLOSING]
    return "\n".join(lines) + "\n"
