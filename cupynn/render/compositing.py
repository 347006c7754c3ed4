"""From samples to pixels."""

from __future__ import annotations

from typing import Any, NamedTuple

from cupynn.common import checks
from cupynn.render.array_library import Library
from cupynn.render.library import require_shape
from cupynn.render.passes.along_ray import CONSTANTS
from cupynn.render.passes.composite import Composite, Distortion
from cupynn.render.passes.primitive import Named
from cupynn.render.samples import STOP, Samples, absorbing, for_each_row


class Picture(NamedTuple):
    """What `composite` gives for R rays with a buffer of N rows.

    Attributes:
        values: The weighted sum of the samples' values, such as a colour on black, of shape (R, C).
        opacity: The sum of the weights, of shape (R, 1). Add `(1 - opacity) * background` to put a colour behind.
        depth: The weighted sum of the samples' distances, of shape (R, 1). Over `opacity`, it is the mean distance.
        weights: The share of its ray's light that each sample stops, of shape (N,).
        complete: Booleans of shape (R, 1), false for the rays that were left out. Multiply a ray's loss by it.

    Example:
        >>> from cupynn import render
        >>> render.Picture._fields
        ('values', 'opacity', 'depth', 'weights', 'complete')
    """

    values: Any
    opacity: Any
    depth: Any
    weights: Any
    complete: Any


def composite(samples: Samples, values: Any, *, density: Any = None, alpha: Any = None, stop: float = STOP) -> Picture:
    """Blends the samples of each ray, from near to far.

    It is differentiable in `values` and in the density or alpha, as often as a field is, and also where alpha is 1. It
    gives the same bits on every run. The rows past the count are not read, and their gradient is zero.

    Args:
        samples: `Samples` with N rows.
        values: What to blend, such as colours or normals, of shape (N, C).
        density, alpha: Give one of them, of shape (N,) or (N, 1). A density gives alpha = 1 - exp(-density * step).
        stop: Samples get no weight once less than this share of a ray's light is left.

    Returns:
        A `Picture`, in float64 if an argument is, and otherwise in float32.

    Example:
        >>> from cupynn import render
        >>> rays, grid = render.Rays([[0.0, 0.0, 2.0]], [[0.0, 0.0, -1.0]]), render.OccupancyGrid((-1, 1), 8)
        >>> samples = render.march(rays, grid, 1.0, capacity=2, jitter=False)
        >>> picture = render.composite(samples, [[1.0], [4.0]], alpha=[0.5, 0.5])
        >>> picture.values.tolist(), picture.opacity.tolist()
        ([[1.5]], [[0.75]])
    """
    library, x = absorbing(samples, density, alpha, values)
    values = library.convert(values)
    require_shape("values", values, (len(x), "C"))
    request = Composite(library.float_type(x, values), values.shape[1], alpha is None, checks.share("stop", stop))
    blend, opacity, depth, weights = library.run(
        request, {"x0": x, "values0": values} | _constants(library, samples)
    ).values()
    return Picture(blend, opacity, depth, weights, library.convert(samples.complete))


def distortion(samples: Samples, weights: Any) -> Any:
    """Measures how far each ray's weights are spread out. As a loss, it removes floating clouds.

    It is the distortion loss of Mip-NeRF 360: the sum of w_i w_j |t_i - t_j| over all pairs, and of w_i² step_i / 3.

    Args:
        samples: `Samples` with N rows. For another measure of distance, which must only rise or only fall along a ray,
            pass `samples._replace(t=..., step=...)`.
        weights: Of shape (N,), from `composite`. The result is differentiable in them.

    Returns:
        Each ray's loss, of shape (R, 1).

    Example:
        >>> from cupynn import render
        >>> rays, grid = render.Rays([[0.0, 0.0, 2.0]], [[0.0, 0.0, -1.0]]), render.OccupancyGrid((-1, 1), 8)
        >>> samples = render.march(rays, grid, 1.0, capacity=2, jitter=False)
        >>> round(float(render.distortion(samples, [0.5, 0.5])[0, 0]), 3)
        0.667
    """
    library, weights = for_each_row(samples, "weights", weights)
    request = Distortion(library.float_type(weights))
    return library.run(request, {"weights0": weights} | _constants(library, samples))["loss0"]


def _constants(library: Library, samples: Samples) -> Named:
    for name in "t", "step":
        library.require_constant(f"the samples' {name}", getattr(samples, name))
    return {name: library.detach(library.convert(getattr(samples, name))) for name in CONSTANTS}
