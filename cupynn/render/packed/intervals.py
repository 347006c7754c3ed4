"""From rays to the steps along them whose middles are in occupied cells."""

from __future__ import annotations

import math
from typing import NamedTuple

import torch
from torch import Tensor

from cupynn.render.packed import boxes
from cupynn.render.packed.spans import address, rays_and_ranks, readable, warp_for_each
from cupynn.render.passes.march import MOST_STEPS, TESTED_AT_ONCE
from cupynn.render.passes.primitive import THREADS
from cupynn.runtime.arguments import Struct
from cupynn.runtime.kernel import Kernel, constants
from cupynn.torch import queue

TOO_MANY = 2**31  # Samples, of all the rays. A ray with more than MOST_STEPS steps counts as this many.

_INTERVALS = Kernel(
    "render/packed/intervals.cu", "intervals", constants(MOST_STEPS=MOST_STEPS, TOO_MANY=TOO_MANY), THREADS
)


class Grid(NamedTuple):
    occupied: Tensor  # Of shape (L, X, Y, Z).
    boxes: Tensor  # Of shape (L, 6).
    contraction: int


class Steps(NamedTuple):
    """They start at the larger of `near` and a ray's own, and the one from t is max(least, growth * t) long."""

    least: float
    growth: float
    near: float
    far: float
    nears: Tensor | None = None
    fars: Tensor | None = None
    jitter: Tensor | None = None  # Moves each ray's start by this share of the least step.


class Intervals(NamedTuple):
    ray_indices: Tensor
    t_starts: Tensor
    t_ends: Tensor
    counts: Tensor
    rest: Tensor  # For each ray, the `near` from which another march would go on.

    def middles(self) -> Tensor:
        return (self.t_starts + self.t_ends) / 2


@torch.compiler.disable
def march(
    origins: Tensor,
    directions: Tensor,
    grid: Grid | None,
    steps: Steps,
    active: Tensor | None = None,
    most_samples: int | None = None,
) -> Intervals:
    """Without a grid, all of space is occupied. The host waits once, for the number of samples."""
    origins, directions, most_samples = readable(origins), readable(directions), most_samples or 2 * MOST_STEPS
    steps = Steps(*[readable(each) if isinstance(each, Tensor) else each for each in steps])  # type: ignore[arg-type]
    grid = grid and Grid(readable(grid.occupied, torch.bool), readable(grid.boxes), grid.contraction)
    active = None if active is None else readable(active, torch.bool)
    target, rays = queue.current(origins), len(origins)
    if target is None:
        with torch.no_grad():
            return _twin(origins, directions, grid, steps, active, most_samples)
    counts, first_hits, rest = (target.empty((rays,), dtype) for dtype in ("int64", "int32", "float32"))
    levels, *resolution = grid.occupied.shape if grid else (0, 0, 0, 0)
    arguments = {
        "origins": origins.data_ptr(),
        "directions": directions.data_ptr(),
        "active": address(active),
        "nears": address(steps.nears),
        "fars": address(steps.fars),
        "jitter": address(steps.jitter),
        "near": steps.near,
        "far": steps.far,
        "step_size": steps.least,
        "growth": steps.growth,
        "most_samples": most_samples,
        "rays": rays,
        "grid": Struct(
            occupied=grid.occupied.data_ptr() if grid else 0,
            boxes=grid.boxes.data_ptr() if grid else 0,
            levels=levels,
            resolution=resolution,
            contraction=grid.contraction if grid else 0,
        ),
        "counts": counts.data_ptr(),
        "first_hits": first_hits.data_ptr(),
        "rest": rest.data_ptr(),
    }
    target.launch(_INTERVALS, warp_for_each(rays), **arguments, ends=0, ray_indices=0, t_starts=0, t_ends=0)
    ends = counts.cumsum(0)
    total = int(ends[-1]) if rays else 0
    if total >= TOO_MANY:
        raise _too_many(steps)
    ray_indices, t_starts, t_ends = (target.empty((total,), dtype) for dtype in ("int64", "float32", "float32"))
    target.launch(
        _INTERVALS,
        warp_for_each(rays),
        **arguments,
        ends=ends.data_ptr(),
        ray_indices=ray_indices.data_ptr(),
        t_starts=t_starts.data_ptr(),
        t_ends=t_ends.data_ptr(),
    )
    return Intervals(ray_indices, t_starts, t_ends, counts, rest)


def shared_edges(found: Intervals) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """The ends of the intervals, once where two meet: distances, rays, and whether each starts one and ends one."""
    rays, starts, ends = found[:3]
    is_apart = torch.ones(len(rays) + 1, dtype=torch.bool, device=rays.device)  # From the interval before.
    is_apart[1:-1] = (rays[1:] != rays[:-1]) | (starts[1:] != ends[:-1])
    # Every interval gives its start, and the last of each run gives its end too.
    places = torch.stack([torch.ones_like(is_apart[1:]), is_apart[1:]], 1).view(-1).nonzero()[:, 0]
    rows, is_left = places >> 1, (places & 1) == 0
    return torch.stack([starts, ends], 1).view(-1)[places], rays[rows], is_left, ~(is_left & is_apart[rows])


def _too_many(steps: Steps) -> ValueError:
    return ValueError(
        f"steps of {steps.least:g} are too short: a ray may take {MOST_STEPS:,} of them from its near plane, and all "
        f"rays together may keep {TOO_MANY - 1:,}; give a far plane or a box, a later near plane, longer steps or "
        "fewer rays, and no direction that is zero"
    )


class _Edges:
    """As in intervals.cu. A product and a sum in float64 round as its fused one does."""

    def __init__(self, near: Tensor, steps: Steps) -> None:
        self.near, self.least, self.rate = near.double(), float(near.new_tensor(steps.least)), math.log1p(steps.growth)
        self.even = (((steps.least / steps.growth if steps.growth else math.inf) - near) / steps.least).ceil().relu()
        self.bend = (self.near + self.even.double() * self.least).float()

    def at(self, number: Tensor, rays: Tensor) -> Tensor:
        t = (self.near[rays] + number.double() * self.least).float()
        if not self.rate:
            return t
        beyond = number - self.even[rays]
        return t.where(beyond <= 0, self.bend[rays] * (beyond * self.rate).exp())

    def number_of(self, t: Tensor) -> Tensor:
        return ((t - self.near) / self.least).where(t <= self.bend, self.even + (t / self.bend).log() / self.rate)


def _twin(
    origins: Tensor, directions: Tensor, grid: Grid | None, steps: Steps, active: Tensor | None, most_samples: int
) -> Intervals:
    near, far = (origins.new_full((len(origins),), t) for t in (steps.near, steps.far))
    near = near if steps.nears is None else torch.maximum(near, steps.nears)
    far = far if steps.fars is None else torch.minimum(far, steps.fars)
    near = near if steps.jitter is None else near + steps.jitter * steps.least
    entry, exit = near, far
    if grid and grid.contraction == boxes.NO_CONTRACTION:
        entries, exits, hits = boxes.cut(origins, directions, grid.boxes)
        entry = torch.maximum(near, entries.where(hits, math.inf).amin(1))
        exit = torch.minimum(far, exits.where(hits, -math.inf).amax(1))
    has_steps = (entry < exit) & boxes.are_finite(origins, directions) & (True if active is None else active)
    edges = _Edges(near, steps)
    first, last = (edges.number_of(t).where(has_steps, 0) for t in (entry, exit))
    if not (last <= MOST_STEPS).all():
        raise _too_many(steps)
    first = (first.long() - 1).relu()
    tested = (last.long() + 2 - first) * has_steps

    parts, begin = [(first[:0], near[:0], near[:0])], 0
    for size in (tested.cumsum(0) // TESTED_AT_ONCE).unique_consecutive(return_counts=True)[1].tolist():
        rays, numbers = rays_and_ranks(tested[begin : begin + size])
        rays, begin = rays + begin, begin + size
        starts, ends = (edges.at(numbers + first[rays] + side, rays) for side in (0, 1))
        t = (starts + ends) / 2
        is_hit = t < far[rays]
        if grid:
            is_hit &= boxes.look_up(origins[rays] + t[:, None] * directions[rays], *grid)
        parts.append((rays[is_hit], starts[is_hit], ends[is_hit]))
    rays, starts, ends = map(torch.cat, zip(*parts, strict=True))
    counts, rest = torch.bincount(rays, minlength=len(origins)), exit.where(has_steps, near)
    ranks = rays_and_ranks(counts)[1]
    is_kept, is_last = ranks < most_samples, ranks == most_samples - 1
    rest[rays[is_last]] = ends[is_last]
    return Intervals(rays[is_kept], starts[is_kept], ends[is_kept], counts.clamp(max=most_samples), rest)
