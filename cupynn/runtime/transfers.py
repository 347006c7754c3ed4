"""Small transfers that take one launch, and never wait."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cache, lru_cache

from cupynn.runtime.arguments import Struct, as_word
from cupynn.runtime.device import Device, Form, Gpu, Launch, Memory
from cupynn.runtime.kernel import Kernel, c_type, ceil_div, constants
from cupynn.runtime.primitive import VECTOR_BYTES

THREADS = 256
_MAX_WORDS, _MAX_COPIES = 12, 4
_BLOCKS_PER_MULTIPROCESSOR = 8
_WRITE_WORDS = Kernel("arrays/write_words.cu", "write_words", constants(MAX_WORDS=_MAX_WORDS), threads=32)
_COPY_MANY = Kernel("arrays/copy_many.cu", "copy_many", constants(MAX_COPIES=_MAX_COPIES), THREADS)
CLEARED_BY_A_BLOCK = 4096  # Values.


@cache
def _clear_kernel(dtype: str) -> Kernel:
    return Kernel("fields/clear.cu", "clear", f"using Real = {c_type(dtype)};", namespace="field")


def clearing(address: int, count: int, dtype: str) -> Launch:
    """Zeroes so many values of a floating type."""
    return Launch.of(_clear_kernel(dtype), ceil_div(count, CLEARED_BY_A_BLOCK), Struct(values=address, count=count))


def striding_blocks(gpu: Gpu, count: int) -> int:
    """Enough blocks to fill the GPU, for a kernel whose threads stride over `count` items."""
    return max(1, min(ceil_div(count, THREADS), _BLOCKS_PER_MULTIPROCESSOR * gpu.limits.multiprocessors))


def write_words(device: Device, target: Memory, words: Sequence[int | float]) -> None:
    """Fills the start of a contiguous array of int64 (from ints) or float64 (from floats), without waiting."""
    if not isinstance(device, Gpu):
        target[: len(words)] = words
        return
    for start in range(0, len(words), _MAX_WORDS):
        some = words[start : start + _MAX_WORDS]
        padded = [*map(as_word, some), *[0] * (_MAX_WORDS - len(some))]
        device.launch(_WRITE_WORDS, 1, target=device.address(target) + 8 * start, count=len(some), words=padded)


@lru_cache(maxsize=256)
def _copy_form(gpu: Gpu, count: int, most_bytes: int) -> Form:
    copies = [Struct(target=0, source=0, bytes=0)] * _MAX_COPIES
    blocks = striding_blocks(gpu, most_bytes // VECTOR_BYTES), count
    return Form(Launch.of(_COPY_MANY, blocks, Struct(copies=copies)), 3 * count)


def copy_many(gpu: Gpu, pairs: Sequence[tuple[Memory, Memory]]) -> None:
    """Fills each target, a whole allocation, from its source, which is contiguous and of the same size."""
    for start in range(0, len(pairs), _MAX_COPIES):
        words: list[int] = []
        for target, source in pairs[start : start + _MAX_COPIES]:
            words += gpu.address(target), gpu.address(source), source.nbytes
        gpu.launch_all(_copy_form(gpu, len(words) // 3, max(words[2::3])).filled(words))
