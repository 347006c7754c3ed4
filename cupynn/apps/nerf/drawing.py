"""Draws whole pictures of a radiance field."""

from __future__ import annotations

from functools import partial
from typing import NamedTuple

import numpy as np

import cupynn as cn
from cupynn import render
from cupynn.apps.nerf.model import RadianceField
from cupynn.runtime.device import Gpu

STOP = 3e-3  # Of a ray's light. The rest would change a pixel by less than one level in 255.
GPU_RAYS, CPU_RAYS = 2**20, 2**13  # At a time.
LEAST_CAPACITY = 1024
# Most rays end within a few samples, so they are marched in rounds, each of which goes on with those that are left.
# A round has the most samples of a ray, and the rows of its buffer for each ray of the picture. A ray that does not fit
# waits for the next round.
ROUNDS = (8, 3.0), (8, 2.0), (16, 1.5), (32, 1.0), (256, 1.0)
LATER_ROUND = 32, 4.0


class View(NamedTuple):
    """Of shapes (..., 3), (..., 1) and (..., 1). The colour and the depth are multiplied by the opacity."""

    colour: cn.Array
    opacity: cn.Array
    depth: cn.Array


class Painter:
    def __init__(self, model: RadianceField) -> None:
        self.model = model
        self._begin, self._go_on = cn.jit(self._first_rounds), cn.jit(partial(self._round, *LATER_ROUND))

    def draw(self, cameras: render.Cameras, index: int) -> View:
        """Of shape (height, width, ...), on the device."""
        origins, directions, _ = cameras.rays(index)
        size = GPU_RAYS if isinstance(self.model.device, Gpu) else CPU_RAYS
        parts = [
            self._trace(origins[at : at + size], directions[at : at + size]) for at in range(0, len(origins), size)
        ]
        width, height = cameras.sizes[index].tolist()
        whole = parts[0] if len(parts) == 1 else map(cn.concat, zip(*parts, strict=True))
        return View(*[each.reshape(height, width, -1) for each in whole])

    def _trace(self, origins: cn.Array, directions: cn.Array) -> View:
        rays = render.Rays(origins, directions)
        view, near, goes_on = self._begin(rays)
        while goes_on:
            view, near, goes_on = self._go_on(rays, view, near)
        return view

    def _first_rounds(self, rays: render.Rays) -> tuple[View, cn.Array, cn.Array]:
        count, device = len(rays.origins), self.model.device
        view = View(*[cn.zeros((count, width), device=device) for width in (3, 1, 1)])
        near = cn.full((count,), self.model.space.near, device=device)
        for most_samples, rows in ROUNDS:
            view, near, goes_on = self._round(most_samples, rows, rays, view, near)
        return view, near, goes_on

    def _round(
        self, most_samples: int, rows: float, rays: render.Rays, view: View, near: cn.Array
    ) -> tuple[View, cn.Array, cn.Array]:
        capacity = max(round(rows * len(near)), LEAST_CAPACITY)
        samples = self.model.march(
            rays, self.model.space.step_size, capacity, near=near, jitter=False, max_samples=most_samples
        )
        light, picture = 1 - view.opacity, self.model.shade(samples)
        view = View(*[so_far + light * more for so_far, more in zip(view, picture[:3], strict=True)])
        near = cn.where(1 - view.opacity[:, 0] > STOP, samples.rest, np.inf)
        return view, near, cn.any(near < np.inf)


def in_bytes(values: cn.Array) -> np.ndarray:
    return cn.round(255 * cn.clip(cn.nan_to_num(values), 0, 1)).astype("uint8").numpy()
