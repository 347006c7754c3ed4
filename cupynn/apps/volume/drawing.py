"""Draws whole pictures of a model.

Most rays end within a few samples, so they are marched in rounds, each of which goes on with those that are left.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

import cupynn as cn
from cupynn import render
from cupynn.apps.scene.frames import Frame
from cupynn.apps.volume.layer import Layer
from cupynn.autodiff.capture.arguments import Arguments, Static
from cupynn.autodiff.capture.replay import Replayer, Wording
from cupynn.autodiff.lazy import fusion
from cupynn.common.notices import Notices
from cupynn.render.cameras import pixel_centres
from cupynn.runtime.device import Gpu
from cupynn.runtime.kernel import ceil_div, round_up


class Round(NamedTuple):
    most_samples: int  # Of a ray.
    rows: float  # Of its buffer, for each ray of the tile. A ray that does not fit waits for the next round.


STOP = 1e-2  # Of a ray's light, as in instant-ngp. The rest would change a pixel by about two levels in 255.
GPU_TILE, CPU_TILE = 2**20, 2**13  # The most rays at a time.
LEAST_CAPACITY = 1024
FIRST_ROUNDS = Round(12, 4.0), Round(16, 2.0), Round(32, 1.5), Round(1024, 0.75)
FOR_MANY_RAYS, FOR_FEW_RAYS = Round(16, 4.0), Round(1024, 0.5)
FEW_RAYS = 1 / 128  # Of a tile's.


class View(NamedTuple):
    """Of shapes (..., 3), (..., 1) and (..., 1). The colour and the depth are multiplied by the opacity."""

    colour: cn.Array
    opacity: cn.Array
    depth: cn.Array


class Painter:
    """Draws a model's layers as they are now, from some cameras. Depths are in the first layer's units."""

    def __init__(self, layers: Sequence[Layer], frames: Sequence[Frame]) -> None:
        self._painters = [_LayerPainter(layer, layer.space.cameras(frames, layer.device)) for layer in layers]

    def draw(self, index: int) -> View:
        """Of shape (height, width, ...), on the device."""
        first, *others = self._painters
        view = first.draw(index)
        for painter in others:
            colour, opacity, depth = painter.draw(index)
            view = _behind(view, (colour, opacity, depth * (painter.model.space.side / first.model.space.side)))
        return view


def _behind(view: View, more: Sequence[cn.Array]) -> View:
    light = 1 - view.opacity
    return View(*[so_far + light * each for so_far, each in zip(view, more, strict=True)])


class _LayerPainter:
    def __init__(self, model: Layer, cameras: render.Cameras) -> None:
        self.model, self.cameras, self._shade = model, cameras, model.shader()
        device, pixels = model.device, int(cameras.sizes.prod(1).max())
        most = GPU_TILE if isinstance(device, Gpu) else CPU_TILE
        self._tile = tile = round_up(ceil_div(pixels, ceil_div(pixels, most)), 32)
        # Rounds change these in place, so that their graphs need no arguments.
        self._view = View(*[cn.zeros((tile, width), device=device) for width in (3, 1, 1)])
        self._rays = render.Rays(*[cn.zeros((tile, 3), device=device) for _ in range(2)])
        self._near, self._unfinished = cn.zeros((tile,), device=device), cn.zeros((), "int64", device=device)
        wording = Wording("round", "round", "", "")
        self._replayer = (
            Replayer(device, np.dtype("float32"), None, Notices(), wording) if isinstance(device, Gpu) else None
        )

    def draw(self, index: int) -> View:
        (width, height), tiles = self.cameras.sizes[index].tolist(), []
        for first in range(0, width * height, self._tile):
            self._run(_LayerPainter._begin, index, first, width, height)
            while unfinished := int(self._unfinished):
                self._run(_LayerPainter._go_on, Static(unfinished > FEW_RAYS * self._tile, bool))
            tiles.append([cn.asarray(each[: width * height - first], copy=True) for each in self._view])
        whole = tiles[0] if len(tiles) == 1 else map(cn.concat, zip(*tiles, strict=True))
        return View(*[each.reshape(height, width, -1) for each in whole])

    def _run(self, method: Callable[..., None], *args: Any) -> None:
        """Unlike `jit`, this trusts a graph for ever: recording it again would leave the device idle."""

        def work(args: list[Any], _: dict[str, Any]) -> None:
            with fusion.deferred():
                method(self, *args)

        arguments = Arguments(args, {})
        if self._replayer:
            self._replayer.run(work, arguments)
        else:
            work(*arguments.rebuilt([], arguments.numbers))

    def _begin(self, index: Any, first: Any, width: Any, height: Any) -> None:
        library = self.cameras._library
        places = library.arange(self._tile) + first
        rays = self.cameras.rays(library.zeros((self._tile,), "int64") + index, pixel_centres(library, places, width))
        self._rays.origins[...], self._rays.directions[...] = rays[:2]
        self._near[...] = cn.where(places < width * height, self.model.start(rays), np.inf)
        for each in self._view:
            each[...] = 0
        self._march(*FIRST_ROUNDS)

    def _go_on(self, are_many: bool) -> None:
        self._march(FOR_MANY_RAYS if are_many else FOR_FEW_RAYS)

    def _march(self, *rounds: Round) -> None:
        view, near = self._view, self._near
        for most_samples, rows in rounds:
            capacity, step_size = max(round(rows * self._tile), LEAST_CAPACITY), self.model.space.step_size
            samples = self.model.march(
                self._rays, step_size, capacity, near=near, jitter=False, max_samples=most_samples
            )
            view = _behind(view, self._shade(samples)[:3])
            near = cn.where(1 - view.opacity[:, 0] > STOP, samples.rest, np.inf)
        for kept, new in zip((*self._view, self._near), (*view, near), strict=True):
            kept[...] = new
        self._unfinished[...] = cn.sum(self._near < np.inf)


def in_bytes(values: cn.Array) -> np.ndarray:
    return cn.round(255 * cn.clip(cn.nan_to_num(values), 0, 1)).astype("uint8").numpy()
