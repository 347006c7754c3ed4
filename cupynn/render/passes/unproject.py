"""From pixels to rays, through a lens."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from cupynn.render.passes.primitive import RAYS, THREADS, Named, Pass, Sizes, Types, contiguous
from cupynn.runtime.device import Queue
from cupynn.runtime.kernel import Kernel, ceil_div, constants

NEWTON_STEPS, TOLERANCE = 20, 1e-5  # One more step follows, which squares the error.
LENS_VALUES = 11  # The focal lengths, the centre, k1 to k4, p1 and p2, and whether it is a fisheye.

_KERNEL = Kernel("render/unproject.cu", "unproject", constants(NEWTON_STEPS=NEWTON_STEPS, TOLERANCE=TOLERANCE), THREADS)


@dataclass(frozen=True)
class Unproject(Pass):
    """Without poses, the rays are in each camera's own axes. A ray that does not exist is all zeros."""

    has_poses: bool

    def inputs(self) -> Types:
        types = {"indices": contiguous("int64", RAYS), "pixels": contiguous("float32", RAYS, 2)}
        types["lenses"] = contiguous("float32", "cameras", LENS_VALUES)
        return types | ({"poses": contiguous("float32", "cameras", 3, 4)} if self.has_poses else {})

    def outputs(self) -> Types:
        return dict.fromkeys(("origins", "directions"), contiguous("float32", RAYS, 3))

    def launch(self, queue: Queue, sizes: Sizes, arrays: Named, scratch: int) -> None:
        names = "indices", "pixels", "lenses", "poses", "origins", "directions"
        places, blocks = {name: arrays.get(name, 0) for name in names}, ceil_div(sizes[RAYS], THREADS)
        queue.launch(_KERNEL, blocks, **places, rays=sizes[RAYS], cameras=sizes["cameras"])

    def twin(self, arrays: Named) -> Named:
        indices = np.clip(arrays["indices"], 0, len(arrays["lenses"]) - 1)
        directions = local_directions(arrays["lenses"][indices], arrays["pixels"])
        directions[indices != arrays["indices"]] = 0
        if not self.has_poses:
            return {"origins": np.zeros_like(directions), "directions": directions}
        poses = arrays["poses"][indices] * directions.any(1).reshape(-1, 1, 1)
        return {"origins": poses[:, :, 3], "directions": np.einsum("rij,rj->ri", poses[:, :, :3], directions)}


def local_directions(lenses: np.ndarray, pixels: np.ndarray) -> np.ndarray:
    """With one lens for each pixel."""
    fx, fy, cx, cy, *coefficients, is_fisheye = lenses.T.astype(np.float64)
    x, y, exists = _undistorted((pixels[:, 0] - cx) / fx, (pixels[:, 1] - cy) / fy, *coefficients)
    radius = np.hypot(x, y)
    forward = np.where(is_fisheye, np.cos(radius), 1 / np.hypot(1, radius))
    across = np.where(is_fisheye, np.sinc(radius / np.pi), forward)
    exists &= (is_fisheye == 0) | (radius <= np.pi)
    return np.where(exists[:, None], np.stack([x * across, -y * across, -forward], 1), 0)


def _undistorted(u: np.ndarray, v: np.ndarray, *coefficients: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    (k1, k2, k3, k4, p1, p2), x, y = coefficients, u, v
    for _ in range(NEWTON_STEPS):
        q = x * x + y * y
        scale, slope = 1 + q * (k1 + q * (k2 + q * (k3 + q * k4))), 2 * (k1 + q * (2 * k2 + q * (3 * k3 + q * 4 * k4)))
        dx = x * scale + 2 * p1 * x * y + p2 * (q + 2 * x * x) - u
        dy = y * scale + 2 * p2 * x * y + p1 * (q + 2 * y * y) - v
        xx, yy = scale + slope * x * x + 2 * p1 * y + 6 * p2 * x, scale + slope * y * y + 2 * p2 * x + 6 * p1 * y
        xy = slope * x * y + 2 * p1 * x + 2 * p2 * y
        determinant = xx * yy - xy * xy
        x, y = x - (yy * dx - xy * dy) / determinant, y - (xx * dy - xy * dx) / determinant
        is_close = abs(dx) + abs(dy) <= TOLERANCE * (1 + abs(u) + abs(v))
        if is_close.all():
            break
    return x, y, is_close & (determinant > 0) & (xx > 0)
