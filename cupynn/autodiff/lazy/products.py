"""Plans and launches arrays/matmul.cu."""

from __future__ import annotations

from functools import cache

import numpy as np

from cupynn.autodiff import dtypes
from cupynn.autodiff.array import Array, stored
from cupynn.autodiff.lazy import fusion
from cupynn.autodiff.lazy.expressions import SUM
from cupynn.runtime.arguments import Struct
from cupynn.runtime.device import Form, Gpu, Launch, Shape
from cupynn.runtime.kernel import Kernel, c_type, ceil_div, constants, round_up
from cupynn.runtime.unknowns import cached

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


def _factor(shape: Shape, strides: Shape, itemsize: int) -> Struct:
    steps = [0 if size == 1 else stride // itemsize for size, stride in zip(shape, strides, strict=True)]
    batch, length, depth = (0, *steps)[-3:]
    return Struct(batch_stride=batch, length_stride=length, depth_stride=depth, length=shape[-2])


def _transposed(sizes: Shape) -> Shape:
    return (*sizes[:-2], sizes[-1], sizes[-2])


@cached
def _plan(
    device: Gpu, dtype: np.dtype, left: Shape, left_strides: Shape, right: Shape, right_strides: Shape
) -> tuple[Form, Shape, np.dtype]:
    """With the shape and dtype of what the kernel writes. A split product has one more axis, to be summed."""
    *batch, rows, depth = left
    columns, matrices = right[-1], batch[0] if batch else 1
    tile = _NARROW if columns <= _NARROW[1] and rows > _SQUARE[0] else _SQUARE
    tiles = matrices * ceil_div(rows, tile[0]) * ceil_div(columns, tile[1])
    chunk = round_up(ceil_div(depth, _splits(device, tiles, depth, matrices * rows * columns)), _DEPTH)
    splits = ceil_div(depth, chunk)
    output = dtypes.FLOAT32 if splits > 1 and dtype == dtypes.FLOAT16 else dtype
    arguments = Struct(
        left_values=0,
        right_values=0,
        output=0,
        left=_factor(left, left_strides, dtype.itemsize),
        right=_factor(_transposed(right), _transposed(right_strides), dtype.itemsize),
        matrices=matrices,
        depth=depth,
        chunk=chunk,
    )
    shape = (*[splits] * (splits > 1), *batch, rows, columns)
    return Form(Launch.of(_kernel(dtype, output, tile), (tiles, splits), arguments), 3), shape, output


def matmul(device: Gpu, left: Array, right: Array) -> Array:
    """(rows, depth) by (depth, columns), or a batch of each along one leading axis."""
    if 0 in left.shape or 0 in right.shape:
        return fusion.full(0, (*left.shape[:-1], right.shape[-1]), left.dtype, device)
    a, b, address = left.memory, right.memory, device.address
    form, shape, output = _plan(device, left.dtype, left.shape, a.strides, right.shape, b.strides)
    memory = device.empty(shape, output)
    device.launch_all(form.filled((address(a), address(b), address(memory))))
    result = stored(memory, shape, output, device)
    return result if len(shape) == len(left.shape) else fusion.reduce(SUM, result, (0,), left.dtype)
