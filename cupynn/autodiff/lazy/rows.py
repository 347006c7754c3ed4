"""Scans, sorts and searches along the last axis of untraced arrays: by arrays/scan.cu and order.cu, or by NumPy."""

from __future__ import annotations

import math
from functools import cache

import numpy as np

from cupynn.autodiff import dtypes
from cupynn.autodiff.array import Array
from cupynn.autodiff.lazy import fusion
from cupynn.runtime.device import Gpu, Memory
from cupynn.runtime.kernel import Kernel, c_type, ceil_div, constants, power_of_two_from

THREADS = 256
SEGMENT = 1024  # Of a scan: short enough that one long row still fills the GPU.
FIRST_RUN = 64  # Of a sort: counting over so few keys, which a warp shares, costs less than six launches.
_WARP = 32


@cache
def _scan_kernel(dtype: np.dtype, multiplies: bool) -> Kernel:
    types = f"using Input = {c_type(dtype)};\nusing Output = Input;\n"
    return Kernel("arrays/scan.cu", "scan", types + constants(SEGMENT=SEGMENT, MULTIPLIES=multiplies), THREADS)


@cache
def _order_kernel(entry: str, dtype: np.dtype, descending: bool = False) -> Kernel:
    generated = f"using Key = {c_type(dtype)};\n" + constants(DESCENDING=descending, FIRST_RUN=FIRST_RUN)
    return Kernel("arrays/order.cu", entry, generated, THREADS)


def scan(array: Array, multiplies: bool) -> Array:
    """Running sums or products, of the same dtype."""
    device, dtype = array.device, array.dtype
    if isinstance(device, Gpu):
        return Array(_scan(device, fusion.contiguous(array).memory, multiplies), device)
    with np.errstate(all="ignore"):
        ufunc, total_type = np.multiply if multiplies else np.add, dtypes.FLOAT64 if dtype.kind == "f" else dtype
        return Array(ufunc.accumulate(array.memory, -1, total_type).astype(dtype, copy=False), device)


def _scan(gpu: Gpu, values: Memory, multiplies: bool) -> Memory:
    result = gpu.empty(values.shape, values.dtype)
    if not values.size:
        return result
    length = values.shape[-1]
    rows, segments, lanes = values.size // length, ceil_div(length, SEGMENT), min(power_of_two_from(length), _WARP)

    def launch(**arrays: Memory | None) -> None:
        addresses = {name: 0 if memory is None else gpu.address(memory) for name, memory in arrays.items()}
        kernel, blocks = _scan_kernel(values.dtype, multiplies), ceil_div(rows * segments * lanes, THREADS)
        gpu.launch(kernel, blocks, **addresses, rows=rows, length=length, lanes=lanes)

    carries = None
    if segments > 1:
        totals = gpu.empty((rows, segments), np.float64 if values.dtype.kind == "f" else np.uint64)
        launch(input=values, output=None, totals=totals, carries=None)
        carries = _scan(gpu, totals, multiplies)
    launch(input=values, output=result, totals=None, carries=carries)
    return result


def order(array: Array, descending: bool) -> Array:
    """The positions that sort each row. Equal elements keep their order."""
    device, shape = array.device, array.shape
    if not isinstance(device, Gpu):
        values = array.memory[..., ::-1] if descending else array.memory
        positions = np.argsort(values, -1, "stable").astype(np.int64, copy=False)
        return Array(shape[-1] - 1 - positions[..., ::-1] if descending else positions, device)
    kernel, blocks = _order_kernel("sort", array.dtype, descending), ceil_div(array.size, THREADS)
    keys, origins, run = fusion.contiguous(array).memory, None, 1
    while origins is None or run < shape[-1]:
        new_keys, new_origins = device.empty(shape, array.dtype), device.empty(shape, np.int64)
        arrays = {"keys": keys, "origins": origins, "new_keys": new_keys, "new_origins": new_origins}
        addresses = {name: 0 if memory is None else device.address(memory) for name, memory in arrays.items()}
        device.launch(kernel, blocks, **addresses, count=array.size, length=shape[-1], run=run)
        keys, origins, run = new_keys, new_origins, max(2 * run, FIRST_RUN)
    return Array(origins, device)


def search(rows: Array, keys: Array, right: bool) -> Array:
    """Where keys would go in sorted rows. The rows' leading axes are also the first axes of `keys`."""
    device, count = rows.device, math.prod(rows.shape[:-1])
    places = device.empty(keys.shape, np.int64)
    if not keys.size:
        return Array(places, device)
    rows, keys = fusion.contiguous(rows), fusion.contiguous(keys)
    if isinstance(device, Gpu):
        device.launch(
            _order_kernel("search", keys.dtype),
            ceil_div(keys.size, THREADS),
            sorted=device.address(rows.memory),
            keys=device.address(keys.memory),
            places=device.address(places),
            count=keys.size,
            length=rows.shape[-1],
            keys_in_row=keys.size // count,
            after_ties=right,
        )
    else:
        lines = (memory.reshape(count, memory.size // count) for memory in (rows.memory, keys.memory, places))
        for row, wanted, found in zip(*lines, strict=True):
            found[...] = np.searchsorted(row, wanted, "right" if right else "left")
    return Array(places, device)
