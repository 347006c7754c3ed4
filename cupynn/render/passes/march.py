"""From rays to the samples in occupied cells."""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from cupynn.render.passes import packing
from cupynn.render.passes.primitive import RAYS, THREADS, Named, Pass, Sizes, Types, contiguous
from cupynn.runtime.arguments import Struct
from cupynn.runtime.device import Queue
from cupynn.runtime.kernel import Kernel, constants

BRICKS, MOST_STEPS = 32, 2**22  # As in the kernels.
FEW_SAMPLES, SMALL_TEAM = 32, 8
WARPS_TO_FILL = 32  # On each multiprocessor.
TESTED_AT_ONCE = 2**17  # Steps, by the twin.
PER_RAY = "step_size", "near", "far", "jitter"

_BRICKS = Kernel("render/bricks.cu", "bricks", threads=THREADS)
_MARCHES = {team: Kernel("render/march.cu", "march", constants(TEAM=team), THREADS) for team in (SMALL_TEAM, 32)}
_GRID_AXES = "levels", "x", "y", "z"


class _Steps(NamedTuple):
    least: np.ndarray
    growth: float
    jitter: np.ndarray

    def distance(self, number: np.ndarray, rays: np.ndarray | slice = slice(None)) -> np.ndarray:
        place, least = number.astype(np.float32) + self.jitter[rays], self.least[rays]
        if not self.growth:
            return place * least
        bend = place * self.growth - 1
        return np.where(bend <= 0, place * least, least / self.growth * np.exp(bend))

    def first_number_from(self, t: np.ndarray) -> np.ndarray:
        ratio = self.growth * t / self.least
        return np.ceil(np.where(ratio <= 1, t / self.least, (1 + np.log(ratio)) / self.growth) - self.jitter)


@dataclass(frozen=True)
class March(Pass):
    """Each setting of `PER_RAY` is a number, or else the shape of an input: (1,) or (RAYS,)."""

    centre: tuple[float, ...]
    half_side: tuple[float, ...]  # Of the first cascade.
    capacity: int
    growth: float
    most_samples: int
    has_active: bool
    step_size: float | tuple[int | str]
    near: float | tuple[int | str]
    far: float | tuple[int | str]
    jitter: float | tuple[int | str]

    def inputs(self) -> Types:
        types = dict.fromkeys(("origins", "directions"), contiguous("float32", RAYS, 3))
        types["occupied"] = contiguous("bool", *_GRID_AXES)
        if self.has_active:
            types["active"] = contiguous("bool", RAYS)
        settings = {name: getattr(self, name) for name in PER_RAY}
        return types | {name: contiguous("float32", *it) for name, it in settings.items() if isinstance(it, tuple)}

    def outputs(self) -> Types:
        by_ray = {"unit_directions": contiguous("float32", RAYS, 3), "rest": contiguous("float32", RAYS)}
        return packing.buffer_types(self.capacity) | by_ray

    def scratch_bytes(self, sizes: Sizes) -> int:
        return packing.block_sum_bytes(sizes) + 8 * sizes[RAYS] + sizes["levels"] * BRICKS**3

    def launch(self, queue: Queue, sizes: Sizes, arrays: Named, scratch: int) -> None:
        rays, wanted = sizes[RAYS], scratch + packing.block_sum_bytes(sizes)
        grid = Struct(
            occupied=arrays["occupied"],
            occupied_bricks=wanted + 8 * rays,
            levels=sizes["levels"],
            resolution=[sizes[axis] for axis in _GRID_AXES[1:]],
            centre=list(self.centre),
            inverse_half_side=[1 / side for side in self.half_side],
        )
        queue.launch(_BRICKS, sizes["levels"] * BRICKS**3 // THREADS, grid=grid)
        team = SMALL_TEAM if self.most_samples <= FEW_SAMPLES else 32
        threads = max(rays, 32 * min(rays, WARPS_TO_FILL * queue.limits.multiprocessors)) if team == 32 else rays
        for writes in 0, 1:
            if writes:
                packing.launch_pack(queue, sizes, arrays, self.capacity, scratch, wanted)
            queue.launch(
                _MARCHES[team],
                packing.blocks(threads, self.capacity * writes),
                origins=arrays["origins"],
                directions=arrays["directions"],
                active=arrays.get("active", 0),
                **{name: self._per_ray(name, arrays) for name in PER_RAY},
                growth=self.growth,
                most_samples=self.most_samples,
                grid=grid,
                wanted=wanted,
                first_hits=wanted + 4 * rays,
                packing=packing.packing(arrays, rays, self.capacity),
                samples=packing.sample_rows(arrays),
                unit_directions=arrays["unit_directions"],
                rest=arrays["rest"],
                writes=writes,
            )

    def _per_ray(self, name: str, arrays: Named) -> Struct:
        """PerRay."""
        setting = getattr(self, name)
        number = 0.0 if name in arrays else setting
        return Struct(values=arrays.get(name, 0), stride=int(setting == (RAYS,)), number=number)

    def twin(self, arrays: Named) -> Named:
        origins, occupied = arrays["origins"], arrays["occupied"]
        least, near, far, jitter = (
            np.broadcast_to(np.asarray(arrays.get(name, getattr(self, name)), np.float32), len(origins))
            for name in PER_RAY
        )
        steps, lengths = _Steps(least, self.growth, jitter), np.linalg.norm(arrays["directions"], axis=1)
        is_sound = np.isfinite(origins.sum(1) + lengths + least) & (lengths > 0) & (least > 0)
        is_sound &= ~(np.isnan(near) | np.isnan(far))
        directions = np.where(is_sound[:, None], arrays["directions"] / lengths[:, None], 0)
        centre, half_side = np.array([self.centre, self.half_side], np.float32)
        line = (origins - centre) / half_side, directions / half_side
        entry, exit = _clipped(*line, 2 ** (len(occupied) - 1), np.maximum(near, 0), far)
        first, end = (np.where(entry < exit, steps.first_number_from(t), 0) for t in (entry, exit))
        is_marched = is_sound & arrays.get("active", True) & (end <= MOST_STEPS)
        first, end = (np.where(is_marched, number, 0).astype(np.int64) for number in (first, end))
        rays, numbers = _occupied_steps(occupied, line, steps, first, end)

        found = np.bincount(rays, minlength=len(origins))
        ranks = packing.rays_and_ranks(found)[1]
        before, after = np.full((2, len(origins)), np.inf)
        for bound, chosen, shift in (before, ranks == 0, -0.5), (after, ranks == self.most_samples - 1, 0.5):
            bound[rays[chosen]] = steps.distance(numbers[chosen] + shift, rays[chosen])
        rays, numbers = (each[ranks < self.most_samples][: self.capacity] for each in (rays, numbers))
        t = steps.distance(numbers, rays)
        positions = origins[rays] + t[:, None] * directions[rays]
        rows = {"positions": positions, "t": t, "step": np.maximum(least[rays], self.growth * t)}
        wanted = np.where(is_marched, np.minimum(found, self.most_samples), packing.LEFT_OUT)
        buffer = packing.pack(wanted, self.capacity, rows)
        return buffer | {"unit_directions": directions, "rest": np.where(wanted > buffer["counts"], before, after)}


def _clipped(
    origins: np.ndarray, directions: np.ndarray, reach: float, near: np.ndarray, far: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    a, b, is_parallel = (-reach - origins) / directions, (reach - origins) / directions, directions == 0
    entries = np.where(is_parallel, 0, np.minimum(a, b))
    exits = np.where(is_parallel, np.where(abs(origins) > reach, 0, np.inf).astype(np.float32), np.maximum(a, b))
    return np.maximum(near, entries.max(1)), np.minimum(far, exits.min(1))


def _occupied_steps(
    occupied: np.ndarray, line: tuple[np.ndarray, np.ndarray], steps: _Steps, first: np.ndarray, end: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Their rays and their numbers. A few rays at a time keep the arrays in the cache."""
    counts, found = np.maximum(end - first, 0), []
    cuts = np.searchsorted(np.cumsum(counts), np.arange(TESTED_AT_ONCE, counts.sum(), TESTED_AT_ONCE))
    for begin, stop in zip([0, *cuts], [*cuts, len(counts)], strict=True):
        rays, ranks = packing.rays_and_ranks(counts[begin:stop])
        rays += begin
        numbers = first[rays] + ranks
        t = steps.distance(numbers, rays)
        points = [line[0][:, axis][rays] + t * line[1][:, axis][rays] for axis in range(3)]
        is_hit = occupied.reshape(-1)[_cells(points, occupied.shape)]
        found.append((rays[is_hit], numbers[is_hit]))
    return np.concatenate([rays for rays, _ in found]), np.concatenate([numbers for _, numbers in found])


def _cells(points: list[np.ndarray], shape: tuple[int, ...]) -> np.ndarray:
    cells = np.zeros(1, np.int32)
    if shape[0] > 1:
        cells = np.clip(np.frexp(np.abs(points).max(0))[1], 0, shape[0] - 1)
    half_scale = np.ldexp(np.float32(0.5), -cells)
    for coordinates, side in zip(points, shape[1:], strict=True):
        cells = cells * side + np.clip(((coordinates * half_scale + 0.5) * side).astype(np.int32), 0, side - 1)
    return cells
