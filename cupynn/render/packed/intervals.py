"""From rays to the steps along them whose middles are in occupied cells."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from cupynn.render.packed import boxes
from cupynn.render.packed.spans import address, count_rows, rays_and_ranks, readable, table_of, warp_for_each
from cupynn.render.passes.march import MOST_STEPS, TESTED_AT_ONCE
from cupynn.render.passes.primitive import THREADS
from cupynn.runtime.arguments import Struct
from cupynn.runtime.kernel import Kernel, ceil_div, constants
from cupynn.torch import queue

TOO_MANY = 2**31  # Samples, of all the rays. A ray with more than MOST_STEPS steps counts as this many.

_INTERVALS = Kernel(
    "render/packed/intervals.cu", "intervals", constants(MOST_STEPS=MOST_STEPS, TOO_MANY=TOO_MANY), THREADS
)
_BUSY_WARPS = 2**14  # Several times what a large card runs at once. With more rays than this, a warp takes several.
_SHARED = "sample_table", "edge_table", "middles", "edges", "edge_rays", "is_left", "is_right"  # As in SharedEdges.
_NO_RESULTS = {"ends": 0, "ray_indices": 0, "t_starts": 0, "t_ends": 0, "shared": Struct(**dict.fromkeys(_SHARED, 0))}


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


class Traversal(NamedTuple):
    """Samples as their middles, and their edges, once where two meet. Each has a table of its rays."""

    sample_rays: Tensor
    sample_table: Tensor
    middles: Tensor
    edge_rays: Tensor
    edge_table: Tensor
    edges: Tensor
    is_left: Tensor
    is_right: Tensor
    rest: Tensor


class _Job(NamedTuple):
    """It keeps the tensors that both launches read."""

    origins: Tensor
    directions: Tensor
    grid: Grid | None
    steps: Steps
    active: Tensor | None
    most_samples: int

    @classmethod
    def of(
        cls,
        origins: Tensor,
        directions: Tensor,
        grid: Grid | None,
        steps: Steps,
        active: Tensor | None,
        most: int | None,
    ) -> _Job:
        return cls(
            readable(origins),
            readable(directions),
            grid and Grid(readable(grid.occupied, torch.bool), readable(grid.boxes), grid.contraction),
            Steps(*[readable(each) if isinstance(each, Tensor) else each for each in steps]),  # type: ignore[arg-type]
            None if active is None else readable(active, torch.bool),
            most or 2 * MOST_STEPS,
        )


@torch.compiler.disable
def march(origins: Tensor, directions: Tensor, grid: Grid | None, steps: Steps) -> Intervals:
    """Without a grid, all of space is occupied. The host waits once, for the number of samples."""
    job, target = _Job.of(origins, directions, grid, steps, None, None), queue.current(origins)
    if target is None:
        return _twin(*job)
    count = _Count(target, job, shares_edges=False)
    rays, starts, ends = (target.empty((count.samples,), dtype) for dtype in ("int64", "float32", "float32"))
    count.write(ray_indices=rays.data_ptr(), t_starts=starts.data_ptr(), t_ends=ends.data_ptr())
    return Intervals(rays, starts, ends, count.counts, count.rest)


@torch.compiler.disable
def traverse(
    origins: Tensor, directions: Tensor, grid: Grid, steps: Steps, active: Tensor | None, most_samples: int | None
) -> Traversal:
    """As `march`, for the active rays, and up to so many samples of each."""
    job, target = _Job.of(origins, directions, grid, steps, active, most_samples), queue.current(origins)
    if target is None:
        return _with_shared_edges(_twin(*job))
    count = _Count(target, job, shares_edges=True)
    samples, edges, table = (count.samples,), (count.edges,), (len(origins), 2)
    found = Traversal(
        target.empty(samples, "int64"),
        target.empty(table, "int64"),
        target.empty(samples, "float32"),
        target.empty(edges, "int64"),
        target.empty(table, "int64"),
        target.empty(edges, "float32"),
        target.zeros(edges, "bool"),
        target.zeros(edges, "bool"),
        count.rest,
    )
    shared = Struct(**{name: getattr(found, name).data_ptr() for name in _SHARED})
    count.write(ray_indices=found.sample_rays.data_ptr(), shared=shared)
    return found


class _Count:
    """The first launch, and the wait for its totals."""

    def __init__(self, target: queue.TorchQueue, job: _Job, *, shares_edges: bool) -> None:
        origins, directions, grid, steps, active, most_samples = job
        rays = len(origins)
        rays_per_warp = min(max(rays // _BUSY_WARPS, 1), 32)
        self.target, self.blocks = target, warp_for_each(ceil_div(rays, rays_per_warp))
        self.counts = target.empty(((1 + shares_edges) * rays,), "int64")
        self.first_hits, self.rest = target.empty((rays,), "int32"), target.empty((rays,), "float32")
        levels, *resolution = grid.occupied.shape if grid else (0, 0, 0, 0)
        self.arguments: dict[str, Any] = {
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
            "rays_per_warp": rays_per_warp,
            "shares_edges": int(shares_edges),
            "grid": Struct(
                occupied=grid.occupied.data_ptr() if grid else 0,
                boxes=grid.boxes.data_ptr() if grid else 0,
                levels=levels,
                resolution=resolution,
                contraction=grid.contraction if grid else 0,
            ),
            "counts": self.counts.data_ptr(),
            "first_hits": self.first_hits.data_ptr(),
            "rest": self.rest.data_ptr(),
            **_NO_RESULTS,
        }
        target.launch(_INTERVALS, self.blocks, **self.arguments)
        self.ends = self.counts.cumsum(0)
        totals = self.ends[rays - 1 :: rays].tolist() if rays else [0]
        self.samples, self.edges = totals[0], totals[-1] - totals[0]
        if self.samples >= TOO_MANY:
            raise _too_many(steps)

    def write(self, **results: Any) -> None:
        self.target.launch(_INTERVALS, self.blocks, **self.arguments | {"ends": self.ends.data_ptr()} | results)


def _with_shared_edges(found: Intervals) -> Traversal:
    rays, starts, ends, counts, rest = found
    is_apart = torch.ones(len(rays) + 1, dtype=torch.bool, device=rays.device)  # From the interval before.
    is_apart[1:-1] = (rays[1:] != rays[:-1]) | (starts[1:] != ends[:-1])
    # Every interval gives its start, and the last of each run gives its end too.
    places = torch.stack([torch.ones_like(is_apart[1:]), is_apart[1:]], 1).view(-1).nonzero()[:, 0]
    rows, is_left = places >> 1, (places & 1) == 0
    edges, is_right = torch.stack([starts, ends], 1).view(-1)[places], ~(is_left & is_apart[rows])
    table = table_of(count_rows(rays[rows], len(counts)))
    return Traversal(rays, table_of(counts), (starts + ends) / 2, rays[rows], table, edges, is_left, is_right, rest)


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


@torch.no_grad()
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
