"""Zeroes a gradient before a pass adds to it."""

from __future__ import annotations

from functools import cache

from cupynn.fields.cuda.chunk import Chunk
from cupynn.runtime.kernel import Kernel, c_type, ceil_div

CLEARED_BY_A_BLOCK = 4096


def clear(chunk: Chunk, address: int, count: int) -> None:
    chunk.queue.launch(
        _kernel(chunk.variant.model.dtype), ceil_div(count, CLEARED_BY_A_BLOCK), values=address, count=count
    )


@cache
def _kernel(dtype: str) -> Kernel:
    return Kernel("fields/clear.cu", "clear", f"using Real = {c_type(dtype)};", namespace="field")
