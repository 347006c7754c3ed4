"""Zeroes a gradient before a pass adds to it, and the rows past a count."""

from __future__ import annotations

from functools import cache

from cupynn.fields.cuda.chunk import Chunk
from cupynn.fields.cuda.variant import BLOCKS_TO_FILL
from cupynn.runtime.kernel import Kernel, c_type, ceil_div
from cupynn.runtime.transfers import CLEARED_BY_A_BLOCK, clearing


def clear(chunk: Chunk, address: int, count: int) -> None:
    chunk.queue.launch_all([clearing(address, count, chunk.variant.model.dtype)])


def clear_uncounted_rows(chunk: Chunk) -> None:
    model, most_blocks = chunk.variant.model, BLOCKS_TO_FILL * chunk.variant.limits.multiprocessors
    outputs = (chunk.y_parts, model.n_outputs, chunk.variant.output), (chunk.dx_parts, model.n_inputs, model.dtype)
    for parts, width, dtype in outputs:
        blocks = min(most_blocks, ceil_div(chunk.whole_batch * width, CLEARED_BY_A_BLOCK))
        for address in filter(None, parts):
            chunk.queue.launch(
                _rows_kernel(dtype), blocks, values=address, rows=chunk.whole_batch, width=width, count=chunk.count
            )


@cache
def _rows_kernel(dtype: str) -> Kernel:
    return Kernel("fields/clear_rows.cu", "clear_rows", f"using Value = {c_type(dtype)};", namespace="field")
