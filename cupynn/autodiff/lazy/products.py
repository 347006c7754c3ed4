"""Plans and launches arrays/matmul.cu."""

from __future__ import annotations

from functools import cache

import numpy as np

from cupynn.autodiff import dtypes
from cupynn.autodiff.array import Array
from cupynn.autodiff.lazy import fusion
from cupynn.autodiff.lazy.expressions import SUM
from cupynn.runtime.arguments import Struct
from cupynn.runtime.device import Gpu, Memory
from cupynn.runtime.kernel import Kernel, c_type, ceil_div, constants, round_up

_DEPTH, _PADDING = 16, 4
_SQUARE, _NARROW = (64, 64), (256, 16)  # A block's tile of the result.
_MIN_SPLIT_DEPTH = 256
_MAX_CHAIN = 2**14  # A longer running sum in float32 loses digits, so long products are split on any device.
_MAX_PARTIALS = 2**24  # Elements of scratch.


@cache
def _kernel(dtype: np.dtype, output: np.dtype, tile: tuple[int, int]) -> Kernel:
    generated = constants(ROWS=tile[0], COLUMNS=tile[1], DEPTH=_DEPTH, PADDING=_PADDING)
    generated += f"using Input = {c_type(dtype)};\nusing Output = {c_type(output)};\n"
    shared_bytes = _DEPTH * (sum(tile) + 2 * _PADDING) * max(dtype.itemsize, 4)
    return Kernel("arrays/matmul.cu", "matmul", generated, shared_bytes=shared_bytes)


def _splits(device: Gpu, tiles: int, depth: int, size: int) -> int:
    """How many blocks share each tile. A weight's gradient has few tiles and a great depth."""
    to_fill = min(4 * device.limits.multiprocessors // tiles, depth // _MIN_SPLIT_DEPTH)
    return max(1, min(max(to_fill, depth // _MAX_CHAIN), _MAX_PARTIALS // size, 2**16 - 1))


def _factor(device: Gpu, memory: Memory) -> Struct:
    batch, length, depth = (0, *device.strides(memory))[-3:]
    strides = {"batch_stride": batch, "length_stride": length, "depth_stride": depth}
    return Struct(values=device.address(memory), **strides, length=memory.shape[-2])


def matmul(device: Gpu, left: Array, right: Array) -> Array:
    """(rows, depth) by (depth, columns), or a batch of each along one leading axis."""
    *batch, rows, depth = left.shape
    columns, dtype = right.shape[-1], left.dtype
    shape = (*batch, rows, columns)
    if not (left.size and right.size):
        return fusion.full(0, shape, dtype, device)
    tile = _NARROW if columns <= _NARROW[1] and rows > _SQUARE[0] else _SQUARE
    matrices = batch[0] if batch else 1
    tiles = matrices * ceil_div(rows, tile[0]) * ceil_div(columns, tile[1])
    chunk = round_up(ceil_div(depth, _splits(device, tiles, depth, matrices * rows * columns)), _DEPTH)
    splits = ceil_div(depth, chunk)
    output = dtypes.FLOAT32 if splits > 1 and dtype == dtypes.FLOAT16 else dtype
    partials = device.empty((splits, *shape), output)
    device.launch(
        _kernel(dtype, output, tile),
        (tiles, splits),
        left=_factor(device, left.memory),
        right=_factor(device, right.mT.memory),
        output=device.address(partials),
        matrices=matrices,
        depth=depth,
        chunk=chunk,
    )
    return Array(partials[0], device) if splits == 1 else fusion.reduce(SUM, Array(partials, device), (0,), dtype)
