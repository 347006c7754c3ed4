"""Samples along rays: marching, and leaving out those that no light reaches."""

from __future__ import annotations

import math
import numbers
from typing import Any, NamedTuple

import numpy as np

from cupynn.common import checks
from cupynn.render.array_library import Library
from cupynn.render.cameras import Rays
from cupynn.render.library import library_of, require_shape
from cupynn.render.occupancy import OccupancyGrid
from cupynn.render.passes.march import MOST_STEPS, March
from cupynn.render.passes.primitive import RAYS, Named
from cupynn.render.passes.visible import Visible

STOP = 1e-4

_check_capacity = checks.integer(1, 2**30)


class Samples(NamedTuple):
    """A buffer of N rows, of which the first `count` are samples on R rays. `march` and `visible` make one.

    The samples of a ray are consecutive, from near to far. The rows past the count hold zeros. `_replace` can
    change `positions`, `t` and `step`.

    Attributes:
        positions: Of shape (N, 3), and differentiable in the rays.
        t: Each sample's distance from its ray's origin, of shape (N,).
        step: The length of the ray that it stands for, of shape (N,).
        ray_indices: Its ray, as int32 of shape (N,).
        starts, counts: Each ray's first row and its number of samples, as int32 of shape (R,).
        count: The number of samples, as int32 of shape (1,). Pass it to a field as `count=`.
        complete: Booleans of shape (R, 1). A ray that was left out or did not fit is false here, and has no samples.
        load: The samples that the active rays wanted, over the capacity, of shape (1,). Divide the number of rays by
            it to fill the buffer in the next step. After `visible`, it is that of the fuller of the two buffers.
        rays: The `Rays`, with directions of length 1.
        rest: For each ray, the `near` from which another `march` would go on. It is infinite if the ray is finished.
            After `visible` it is None.

    Example:
        >>> from cupynn import render
        >>> rays, grid = render.Rays([[0.0, 0.0, 2.0]], [[0.0, 0.0, -1.0]]), render.OccupancyGrid((-1, 1), 8)
        >>> render.march(rays, grid, 0.5, capacity=6, jitter=False).t.tolist()
        [1.25, 1.75, 2.25, 2.75, 0.0, 0.0]
    """

    positions: Any
    t: Any
    step: Any
    ray_indices: Any
    starts: Any
    counts: Any
    count: Any  # type: ignore[assignment]
    complete: Any
    load: Any
    rays: Rays
    rest: Any

    @property
    def used(self) -> Any:
        """Booleans of shape (N,), true for the rows before the count. A mean over samples needs them."""
        return library_of(self.t).arange(len(self.t)) < self.count

    @property
    def directions(self) -> Any:
        """The unit direction of each sample's ray, of shape (N, 3)."""
        return _of_ray(library_of(self.t), self, self.rays.directions)


def _replace(samples: Samples, /, **changes: Any) -> Samples:
    """The other members say where the kernels read and write, and must agree with each other."""
    for name, value in changes.items():
        if name not in ("positions", "t", "step"):
            raise ValueError(f"only the positions, t and step of Samples can be replaced, not {name}")
        require_shape(name, value, tuple(getattr(samples, name).shape))
    return Samples(**samples._asdict() | changes)


Samples._replace = _replace  # type: ignore[method-assign, assignment]


def march(
    rays: Rays,
    grid: OccupancyGrid,
    step_size: Any,
    capacity: int,
    *,
    growth: float = 0.0,
    near: Any = 0.0,
    far: Any = math.inf,
    jitter: bool = True,
    max_samples: int | None = None,
) -> Samples:
    """Steps along rays, and keeps the steps in occupied cells. The host does not wait for the device.

    Rays get their places in order. The first that does not fit, and all after it, are left out whole.

    Args:
        rays: R `Rays`. The samples are tensors if these or the grid hold tensors.
        grid: An `OccupancyGrid`. Rays end where they leave its last cascade.
        step_size: The least length of a step: a number, or an array with one value or with one for each ray.
        capacity: The rows of the buffer, N.
        growth: A step at distance t is at least `growth * t` long. Unbounded scenes commonly use 1 / 256.
        near, far: The range of distances to sample, given in the same ways as `step_size`.
        jitter: Whether each ray's steps are shifted by a random share of a step, as training needs.
        max_samples: Ends each ray after so many samples, for rendering in rounds. `rest` then says where to go on.

    Returns:
        `Samples`.

    Example:
        >>> from cupynn import render
        >>> rays = render.Cameras(np.eye(4)[None], size=(4, 4), focal=4.0).rays(0)
        >>> samples = render.march(rays, render.OccupancyGrid((-1, 1), 8), step_size=0.1, capacity=1000)
        >>> samples.positions.shape, bool(samples.complete.all())
        ((1000, 3), True)
    """
    if not isinstance(rays, Rays) or not isinstance(grid, OccupancyGrid):
        raise TypeError(f"expected Rays and an OccupancyGrid, got {type(rays).__name__} and {type(grid).__name__}")
    library = library_of(*rays, grid.occupied)
    rays = _checked_rays(library, rays)
    growth = checks.share("growth", growth)
    if isinstance(step_size, numbers.Real):
        _check_step_size(step_size, growth, grid)
    shift = library.uniform((len(rays.origins),)) if checks.boolean("jitter", jitter) else 0.5
    arrays = rays._asdict() | {"occupied": grid.occupied}
    given = {"step_size": step_size, "near": near, "far": far, "jitter": shift}
    settings = {name: _per_ray(library, name, value, arrays) for name, value in given.items()}
    request = March(
        centre=tuple(grid.bounds.mean(0).tolist()),
        half_side=tuple(((grid.bounds[1] - grid.bounds[0]) / 2).tolist()),
        capacity=_check_capacity("capacity", capacity),
        growth=growth,
        most_samples=2 * MOST_STEPS if max_samples is None else _check_capacity("max_samples", max_samples),
        has_active=rays.active is not None,
        **settings,
    )
    outputs = library.run(request, arrays)
    unit = outputs.pop("unit_directions")
    if library.is_traced(rays.directions):
        wide = library.convert(rays.directions, library.float_type(rays.directions))
        usable = library.xp.where((unit != 0).any(1)[:, None], wide, 1)
        unit = usable / library.xp.sqrt((usable * usable).sum(1))[:, None]
    samples = Samples(**outputs, rays=rays._replace(directions=unit))
    if not (library.is_traced(rays.origins) or library.is_traced(unit)):
        return samples
    # The kernels' positions are constants.
    origins = _of_ray(library, samples, rays.origins)
    return samples._replace(positions=origins + samples.t[:, None] * samples.directions)


def visible(samples: Samples, capacity: int, *, density: Any = None, alpha: Any = None, stop: float = STOP) -> Samples:
    """Leaves out the samples behind opaque surfaces, so that training spends nothing on them.

    Args:
        samples: `Samples` with N rows.
        capacity: The rows of the new buffer. As in `march`, a ray that does not fit is left out whole.
        density, alpha: Give one of them, of shape (N,) or (N, 1). No gradient reaches it.
        stop: A ray ends once less than this share of its light is left.

    Returns:
        New `Samples` on the same rays.

    Example:
        >>> from cupynn import render
        >>> rays, grid = render.Rays([[0.0, 0.0, 2.0]], [[0.0, 0.0, -1.0]]), render.OccupancyGrid((-1, 1), 8)
        >>> samples = render.march(rays, grid, 0.5, capacity=4, jitter=False)
        >>> render.visible(samples, 4, alpha=[0.5, 1.0, 0.5, 0.5]).count.tolist()
        [2]
    """
    library, x = absorbing(samples, density, alpha)
    request = Visible(_check_capacity("capacity", capacity), alpha is None, checks.share("stop", stop))
    outputs = library.run(request, {"x": x} | {f"given_{name}": value for name, value in samples._asdict().items()})
    kept, traced = Samples(**outputs, rays=samples.rays, rest=None), {}
    for name in "positions", "t", "step":
        given = library.convert(getattr(samples, name))
        if library.is_traced(given) and len(kept.starts):  # The kernels' copies are constants.
            rows = library.arange(len(kept.t)) + (library.convert(samples.starts) - kept.starts)[kept.ray_indices]
            used = kept.used if given.ndim == 1 else kept.used[:, None]
            traced[name] = library.xp.where(used, given[library.xp.where(kept.used, rows, 0)], 0)
    return kept._replace(**traced)


def absorbing(samples: Samples, density: Any, alpha: Any, *others: Any) -> tuple[Library, Any]:
    """The library to use, and whichever of the two is given."""
    if (density is None) == (alpha is None):
        raise TypeError("expected either density= or alpha=, and not both")
    name, x = ("density", density) if alpha is None else ("alpha", alpha)
    return for_each_row(samples, name, x, *others)


def for_each_row(samples: Samples, name: str, values: Any, *others: Any) -> tuple[Library, Any]:
    if not isinstance(samples, Samples):
        raise TypeError(f"expected Samples, got {type(samples).__name__}")
    library = library_of(samples.t, values, *others)
    values = library.convert(values)
    require_shape(name, values, (len(samples.t),), (len(samples.t), 1))
    return library, values.reshape(-1)


def _checked_rays(library: Library, rays: Rays) -> Rays:
    origins, directions = (library.convert(each) for each in rays[:2])
    require_shape("origins", origins, ("R", 3))
    require_shape("directions", directions, (len(origins), 3))
    if rays.active is None:
        return Rays(origins, directions)
    active = library.convert(rays.active, "bool")
    require_shape("active", active, (len(origins),), (len(origins), 1))
    return Rays(origins, directions, active.reshape(-1))


def _check_step_size(step_size: Any, growth: float, grid: OccupancyGrid) -> None:
    across = float(np.linalg.norm(grid.bounds[1] - grid.bounds[0])) * 2 ** (len(grid.occupied) - 1)
    if across / max(checks.positive("step_size", step_size), growth * across) > MOST_STEPS:
        raise checks.refusal("step_size", f"large enough to cross the grid in {MOST_STEPS:,} steps", step_size)


def _per_ray(library: Library, name: str, value: Any, arrays: Named) -> Any:
    """A setting of `March`. An array joins `arrays`."""
    if isinstance(value, numbers.Real):
        if math.isnan(value):
            raise checks.refusal(name, "a number", value)
        return float(value)
    array, n_rays = library.convert(value, "float32"), len(arrays["origins"])
    require_shape(name, array, (), (1,), (n_rays,), (n_rays, 1))
    arrays[name] = array.reshape(-1)
    return (RAYS,) if len(arrays[name]) == n_rays else (1,)


def _of_ray(library: Library, samples: Samples, values: Any) -> Any:
    if not len(values):
        return library.zeros((len(samples.t), 3), "float32")
    return library.xp.where(samples.used[:, None], values[samples.ray_indices], 0)
