"""What both versions check before a launch, and how their arguments become those of `render.packed`."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from cupynn.common import checks
from cupynn.render.library import require_shape
from cupynn.render.occupancy import MOST_LEVELS, MOST_RESOLUTION
from cupynn.render.packed import spans
from cupynn.render.packed.intervals import Steps

Shape = tuple[int | str, ...]

count = checks.integer(0, 2**31 - 1)
positive_count = checks.integer(1, 2**31 - 1)
levels = checks.integer(1, MOST_LEVELS)
_growth = checks.real_that("0 or more", lambda x: x >= 0)

_OTHER_VERSION = (
    "; if this program is written for nerfacc {0}, choose that version with `cupynn run --nerfacc {0}` or "
    "CUPYNN_NERFACC_VERSION={0}"
)


def tensor(name: str, value: Any, *shapes: Shape, beside: Tensor | None = None) -> Tensor:
    """Checks that it has one of the shapes, and is on the device of `beside`."""
    if not isinstance(value, Tensor):
        raise TypeError(f"expected {name} to be a tensor, got {type(value).__name__}")
    if shapes and value.shape not in shapes:
        require_shape(name, value, *shapes)
    if beside is not None and value.device != beside.device:
        raise ValueError(f"expected {name} on {beside.device}, like the other arguments, got {value.device}")
    return value


def integers(name: str, value: Any, *shapes: Shape, beside: Tensor | None = None) -> Tensor:
    if tensor(name, value, *shapes, beside=beside).dtype not in (torch.int64, torch.int32):
        raise TypeError(f"expected {name} of type int64 or int32, got {value.dtype}")
    return value


def table(packed_info: Any, beside: Tensor | None = None) -> Tensor:
    return integers("packed_info", packed_info, ("n_rays", 2), beside=beside)


def flat(name: str, value: Any) -> Tensor:
    """A value for each sample, as 0.5 has it."""
    if tensor(name, value).ndim != 1:
        advice = _OTHER_VERSION.format("0.3") if value.shape[1:] == (1,) else ""
        raise ValueError(f"expected {name} of shape (n_samples,), got {tuple(value.shape)}{advice}")
    return value


def column(name: str, value: Any) -> Tensor:
    """A value for each sample, as 0.3 has it. The result is flat."""
    if tensor(name, value).shape[1:] != (1,):
        advice = _OTHER_VERSION.format("0.5") if value.ndim == 1 else ""
        raise ValueError(f"expected {name} of shape (n_samples, 1), got {tuple(value.shape)}{advice}")
    return value.view(-1)


def alike(values: Tensor, **others: Any) -> None:
    for name, other in others.items():
        tensor(name, other, tuple(values.shape), beside=values)


def weighted_columns(
    packed_info: Any, t_starts: Any, t_ends: Any, weights: Any
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """As 0.3's loss and resampling take them. The results are flat."""
    starts, ends = column("t_starts", t_starts), column("t_ends", t_ends)
    alike(starts, t_ends=ends, weights=weights)
    return table(packed_info, starts), starts, ends, weights


def cells(name: str, values: Any, shape: Shape, beside: Tensor) -> Tensor:
    if not tensor(name, values, shape, beside=beside).numel():
        raise ValueError(f"expected {name} to have cells, got the shape {tuple(values.shape)}")
    return values


def rays_of(name: str, values: Any, packed_info: Any, ray_indices: Any) -> Tensor | None:
    """Each sample's ray, or None for dense values."""
    if ray_indices is not None:
        return integers("ray_indices", ray_indices, tuple(flat(name, values).shape), beside=values)
    if packed_info is not None:
        return spans.ray_indices_of(table(packed_info, flat(name, values)), len(values))
    if not tensor(name, values).ndim:
        raise ValueError(f"expected {name} with an axis of samples, got a scalar")
    return None


def ray_count(n_rays: Any, ray_indices: Tensor) -> int:
    """Without `n_rays`, the host waits for the largest index."""
    if n_rays is None:
        return int(ray_indices.max()) + 1 if len(ray_indices) else 0
    return count("n_rays", _plain(n_rays))


def rays(rays_o: Any, rays_d: Any) -> None:
    alike(tensor("rays_o", rays_o, ("n_rays", 3)), rays_d=rays_d)


def number(name: str, value: Any) -> float:
    """It may be infinite."""
    value = checks.plain(_plain(value))
    if not isinstance(value, int | float) or math.isnan(value):
        raise checks.refusal(name, "a number", value)
    return float(value)


def steps(
    origins: Tensor, step_size: Any, cone_angle: Any, stratified: bool, near: dict[str, Any], far: dict[str, Any]
) -> Steps:
    """`near` and `far` have limits by their names. Each is a number, a tensor with one for each ray, or None."""
    least, growth = checks.positive("the step size", _plain(step_size)), _growth("cone_angle", _plain(cone_angle))
    (first, firsts), (last, lasts) = _tightest(origins, near, -math.inf), _tightest(origins, far, math.inf)
    jitter = torch.rand(len(origins), dtype=torch.float32, device=origins.device) if stratified else None
    return Steps(least, growth, first, last, firsts, lasts, jitter)


def shade(
    rgb_sigma_fn: Callable[..., Any] | None,
    rgb_alpha_fn: Callable[..., Any] | None,
    samples: tuple[Tensor, Tensor, Tensor | None],
    leading: Shape,
) -> tuple[Tensor, Tensor]:
    """Calls the first that is given, and checks its colours, and its densities or alphas."""
    function, name = (rgb_alpha_fn, "alphas") if rgb_sigma_fn is None else (rgb_sigma_fn, "sigmas")
    if function is None:
        raise ValueError("expected rgb_sigma_fn or rgb_alpha_fn")
    rgbs, x = function(*samples)
    alike(samples[0], **{f"the function's {name}": x})
    return tensor("the function's colours", rgbs, (*leading, 3), beside=x), x


def box(roi_aabb: Any) -> Tensor:
    corners = roi_aabb if isinstance(roi_aabb, Tensor) else torch.tensor(roi_aabb, dtype=torch.float32)
    tensor("roi_aabb", corners, (6,))
    if not (corners.isfinite().all() and (corners[:3] < corners[3:]).all()):
        raise checks.refusal("roi_aabb", "finite, with each minimum below its maximum", corners.tolist())
    return corners


def resolution(value: Any) -> Tensor:
    """As the buffer of that name. A tensor keeps its type and its device."""
    sides = value.tolist() if hasattr(value, "tolist") else value
    sides = sides if isinstance(sides, list | tuple) else [sides] * 3
    if len(sides) != 3:
        raise checks.refusal("resolution", "one number or three", sides)
    sides = [checks.integer(1, 2 * MOST_RESOLUTION)("resolution", side) for side in sides]
    return value.new_tensor(sides) if isinstance(value, Tensor) else torch.tensor(sides, dtype=torch.int32)


def is_update_due(grid: torch.nn.Module, step: int, n: int) -> bool:
    if not grid.training:
        raise RuntimeError("a grid is updated only in training mode; call .train() first, or call _update() yourself")
    return step % positive_count("n", n) == 0


def _plain(value: Any) -> Any:
    return value.item() if isinstance(value, Tensor) and value.numel() == 1 else value


def _tightest(origins: Tensor, limits: dict[str, Any], loosest: float) -> tuple[float, Tensor | None]:
    of_numbers, of_tensors = (max, torch.maximum) if loosest < 0 else (min, torch.minimum)
    shared, own = loosest, None
    for name, limit in limits.items():
        if isinstance(limit, Tensor) and limit.ndim:
            limit = tensor(name, limit, (len(origins),), (1,), beside=origins).expand(len(origins))
            own = limit if own is None else of_tensors(own, limit)
        elif limit is not None:
            shared = of_numbers(shared, number(name, limit))
    return shared, own
