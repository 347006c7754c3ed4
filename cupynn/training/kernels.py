"""Specialises the kernels of kernels_cu/training, and the small transfers that they make possible."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cache

import numpy as np

from cupynn.runtime.arguments import Struct, as_word
from cupynn.runtime.device import Device, Gpu, Memory
from cupynn.runtime.kernel import Kernel, c_type, ceil_div, constants
from cupynn.runtime.primitive import VECTOR_BYTES

THREADS = 256
_MAX_WORDS, _MAX_COPIES = 12, 4
_BLOCKS_PER_MULTIPROCESSOR = 8
_WRITE_WORDS = Kernel("training/write_words.cu", "write_words", constants(MAX_WORDS=_MAX_WORDS), threads=32)
_NO_COPY = Struct(target=0, source=0, bytes=0)
_COPY_MANY = Kernel("training/copy_many.cu", "copy_many", constants(MAX_COPIES=_MAX_COPIES), THREADS)


@cache
def specialise(file: str, entry: str, dtype: np.dtype, generated: str = "") -> Kernel:
    """The kernel `entry` of `file` on parameters of `dtype`."""
    header = f"using Real = {c_type(dtype)};\n{generated}"
    return Kernel(f"training/{file}", entry, header, THREADS, shared_bytes=THREADS // 32 * 8)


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


def copy_many(gpu: Gpu, pairs: Sequence[tuple[Memory, Memory]]) -> None:
    """Fills each target, a whole allocation, from its source, which is contiguous and of the same size."""
    for start in range(0, len(pairs), _MAX_COPIES):
        some = pairs[start : start + _MAX_COPIES]
        copies = [
            Struct(target=gpu.address(to), source=gpu.address(source), bytes=source.nbytes) for to, source in some
        ]
        blocks = striding_blocks(gpu, max(source.nbytes for _, source in some) // VECTOR_BYTES), len(some)
        gpu.launch(_COPY_MANY, blocks, copies=copies + [_NO_COPY] * (_MAX_COPIES - len(some)))
