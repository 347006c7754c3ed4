"""How rays share a buffer of samples: what marching and the choice of visible samples have in common."""

from __future__ import annotations

import numpy as np

from cupynn.render.passes.primitive import RAYS, SAMPLES, THREADS, Named, Sizes, Types, contiguous
from cupynn.runtime.arguments import Struct
from cupynn.runtime.device import Queue
from cupynn.runtime.kernel import Kernel, ceil_div

LEFT_OUT = -1  # In place of the number of samples that a ray wants.
RAY_LANES = 8  # As in along_ray.cuh.
ROWS_CLEARED_BY_A_THREAD = 8

_PACK = Kernel("render/pack.cu", "pack", threads=THREADS, shared_bytes=8 * THREADS // 32)


def buffer_types(capacity: int | str = SAMPLES) -> Types:
    return {
        "positions": contiguous("float32", capacity, 3),
        "t": contiguous("float32", capacity),
        "step": contiguous("float32", capacity),
        "ray_indices": contiguous("int32", capacity),
        "starts": contiguous("int32", RAYS),
        "counts": contiguous("int32", RAYS),
        "count": contiguous("int32", 1),
        "complete": contiguous("bool", RAYS, 1),
        "load": contiguous("float32", 1),
    }


def sample_rows(arrays: Named, prefix: str = "") -> Struct:
    """SampleRows."""
    return Struct(**{name: arrays[prefix + name] for name in ("positions", "t", "step", "ray_indices")})


def packing(arrays: Named, rays: int, capacity: int, prefix: str = "") -> Struct:
    """Packing."""
    places = {name: arrays[prefix + name] for name in ("starts", "counts", "count")}
    return Struct(**places, rays=rays, capacity=capacity)


def blocks(ray_threads: int, capacity: int) -> int:
    """Enough for the rays, and for clearing a buffer that they leave empty."""
    return ceil_div(max(ray_threads, capacity // ROWS_CLEARED_BY_A_THREAD, 1), THREADS)


def _pack_blocks(sizes: Sizes) -> int:
    return max(ceil_div(sizes[RAYS], THREADS), 1)


def block_sum_bytes(sizes: Sizes) -> int:
    return 8 * _pack_blocks(sizes)


def launch_pack(queue: Queue, sizes: Sizes, arrays: Named, capacity: int, block_sums: int, wanted: int) -> None:
    for has_block_sums in 0, 1:
        queue.launch(
            _PACK,
            _pack_blocks(sizes),
            wanted=wanted,
            block_sums=block_sums,
            packing=packing(arrays, sizes[RAYS], capacity),
            complete=arrays["complete"],
            load=arrays["load"],
            earlier_load=arrays.get("given_load", 0),
            has_block_sums=has_block_sums,
        )


def pack(wanted: np.ndarray, capacity: int, rows: Named, earlier_load: float = 0.0) -> Named:
    """The twin of pack.cu, which also fills the buffer. `rows` has the wanted samples, or at least those that fit."""
    sizes = np.maximum(wanted, 0)
    ends = np.cumsum(sizes)
    fits = ends <= capacity
    counts = sizes * fits
    count = int(counts.sum())
    rows = rows | {"ray_indices": np.repeat(np.arange(len(wanted)), counts)}
    return {name: padded(values[:count], capacity) for name, values in rows.items()} | {
        "starts": (ends - sizes) * fits,
        "counts": counts,
        "count": [count],
        "complete": (fits & (wanted != LEFT_OUT))[:, None],
        "load": [max(sizes.sum() / capacity, earlier_load)],
    }


def padded(rows: np.ndarray, capacity: int) -> np.ndarray:
    result = np.zeros((capacity, *rows.shape[1:]), rows.dtype)
    result[: len(rows)] = rows
    return result


def rays_and_ranks(counts: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Each sample's ray, and how many samples of that ray are before it."""
    rays = np.repeat(np.arange(len(counts)), counts)
    return rays, np.arange(len(rays)) - np.repeat(np.cumsum(counts) - counts, counts)
