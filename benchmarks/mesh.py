"""Times `extract_mesh` on a field, and checks that the mesh is closed.

Usage: python -m benchmarks.mesh [RESOLUTION...]
"""

from __future__ import annotations

import sys
import time

import numpy as np

import cupynn as cn


def is_closed(faces: np.ndarray) -> bool:
    """Whether each edge is used exactly once in each direction."""
    starts, ends = faces.ravel().astype(np.int64), np.roll(faces, -1, axis=1).ravel().astype(np.int64)
    forward, backward = np.sort(starts << 32 | ends), np.sort(ends << 32 | starts)
    return bool(len(faces) and np.diff(forward).all() and np.array_equal(forward, backward))


def main(resolutions: list[int]) -> int:
    grid = cn.HashGrid(max_resolution=2048, include_input=True)
    field = cn.Field(3, 1, grid, cn.MLP(64, 2, cn.Softplus(100), bias=True, init="sphere"))
    cn.extract_mesh(field, resolution=min(*resolutions, 300))  # Compiles.
    print(f"On {field.device}\n{'resolution':>10} {'seconds':>8} {'vertices':>11} {'faces':>11} {'Euler':>6} closed")
    all_closed = True
    for resolution in resolutions:
        seconds = []
        for _ in range(3 if resolution <= 512 else 1):
            start = time.perf_counter()
            vertices, faces = cn.extract_mesh(field, resolution=resolution)
            seconds.append(time.perf_counter() - start)
        closed, euler = is_closed(faces), len(vertices) - len(faces) // 2
        print(f"{resolution:10} {np.median(seconds):8.3f} {len(vertices):11,} {len(faces):11,} {euler:6} {closed}")
        all_closed &= closed
    return 0 if all_closed else 1


if __name__ == "__main__":
    sys.exit(main([int(word) for word in sys.argv[1:]] or [512, 2048]))
