"""Sums and products along rays, and the light that reaches each sample.

`rays` is an index for each sample, or None if the last axis runs along the ray.
"""

from __future__ import annotations

from functools import lru_cache

import torch
from torch import Tensor

from cupynn.render.passes.primitive import RENDERING
from cupynn.render.passes.scan import ALPHAS, OPTICAL_DEPTHS, PRODUCT, SUM, Scan
from cupynn.torch import function


@lru_cache(maxsize=256)
def _request(is_double: bool, kind: int, width: int, wanted: tuple[str, ...]) -> Scan:
    return Scan("float64" if is_double else "float32", kind, width, **dict.fromkeys(wanted, (0,)))  # type: ignore[arg-type]


def _scan(kind: int, x: Tensor, rays: Tensor | None, *wanted: str) -> tuple[Tensor, ...]:
    """`wanted` is in the order of the request's results."""
    is_double, shape = x.dtype is torch.float64, x.shape
    x = x if is_double else x.float()
    if rays is not None:
        return function.apply(RENDERING, _request(is_double, kind, 0, wanted), (x, rays))
    results = function.apply(RENDERING, _request(is_double, kind, max(shape[-1], 1), wanted), (x.reshape(-1),))
    return tuple([result.view(shape) for result in results])


def running(x: Tensor, rays: Tensor | None, *, is_product: bool, is_inclusive: bool) -> Tensor:
    if rays is not None:
        return _scan(PRODUCT if is_product else SUM, x, rays, "own" if is_inclusive else "before")[0]
    if not is_inclusive:
        x = torch.cat([torch.full_like(x[..., :1], is_product), x[..., :-1]], -1)
    return x.cumprod(-1) if is_product else x.cumsum(-1)


def light_from_alphas(alphas: Tensor, rays: Tensor | None, earlier: Tensor | None = None) -> tuple[Tensor, Tensor]:
    """Weights and transmittances. `earlier` is the share of light that is left before the ray's first sample."""
    light, weights = _scan(ALPHAS, alphas, rays, "before", "own")
    return (weights, light) if earlier is None else (weights * earlier, light * earlier)


def light_from_densities(
    t_starts: Tensor, t_ends: Tensor, densities: Tensor, rays: Tensor | None, earlier: Tensor | None = None
) -> tuple[Tensor, Tensor, Tensor]:
    """As `light_from_alphas`, and then the alphas."""
    light, weights, alphas = _scan(OPTICAL_DEPTHS, densities * (t_ends - t_starts), rays, "before", "own", "alpha")
    return (weights, light, alphas) if earlier is None else (weights * earlier, light * earlier, alphas)


def is_visible(light: Tensor, alphas: Tensor, least_light: float, least_alpha: float | Tensor) -> Tensor:
    is_lit = light >= least_light
    return is_lit & (alphas >= least_alpha) if isinstance(least_alpha, Tensor) or least_alpha > 0 else is_lit


def visible_samples(
    rays: Tensor,
    t_starts: Tensor,
    t_ends: Tensor,
    x: Tensor,
    from_density: bool,
    least_light: float,
    least_alpha: float | Tensor,
) -> tuple[Tensor, Tensor, Tensor]:
    """The first three arguments, without the other samples. The host waits once, for their number."""
    if from_density:
        light, x = _scan(OPTICAL_DEPTHS, x * (t_ends - t_starts), rays, "before", "alpha")
    else:
        (light,) = _scan(ALPHAS, x, rays, "before")
    kept = is_visible(light, x, least_light, least_alpha).nonzero().view(-1)
    return rays.index_select(0, kept), t_starts.index_select(0, kept), t_ends.index_select(0, kept)


def weighted(weights: Tensor, values: Tensor | None) -> Tensor:
    return weights[..., None] if values is None else weights[..., None] * values


def ray_sums(terms: Tensor, rays: Tensor | None, n_rays: int) -> Tensor:
    """The indices may come in any order."""
    return terms.sum(-2) if rays is None else terms.new_zeros(n_rays, terms.shape[1]).index_add_(0, rays, terms)


def add_ray_sums(sums: Tensor, terms: Tensor, rays: Tensor | None) -> None:
    if rays is None:
        sums += terms.sum(-2)
    else:
        sums.index_add_(0, rays, terms.to(sums.dtype))


def picture(
    t_starts: Tensor,
    t_ends: Tensor,
    weights: Tensor,
    colours: Tensor,
    rays: Tensor | None,
    n_rays: int,
    background: Tensor | None,
) -> tuple[Tensor, Tensor, Tensor]:
    """Each ray's colour, its opacity, and the weighted sum of its distances."""
    column, middles = weights[..., None], ((t_starts + t_ends) / 2)[..., None]
    blend, opacity, depth = (ray_sums(terms, rays, n_rays) for terms in (column * colours, column, column * middles))
    return blend if background is None else blend + background * (1 - opacity), opacity, depth


def mean_distances(depths: Tensor, opacities: Tensor, dtype: torch.dtype) -> Tensor:
    """An opacity counts as at least the rounding error of `dtype`."""
    return depths / opacities.clamp(min=torch.finfo(dtype).eps)


def distortion(weights: Tensor, t_starts: Tensor, t_ends: Tensor, rays: Tensor, n_rays: int) -> Tensor:
    """Of shape (R, 1). A sample's distance from those before it is built up from the gaps, so nothing cancels."""
    middles = (t_starts + t_ends) / 2
    (mass,) = _scan(SUM, weights, rays, "before")
    gaps = torch.where(rays == rays.roll(1), middles - middles.roll(1), 0)  # A NaN must not reach the next ray.
    (spread,) = _scan(SUM, mass * gaps, rays, "own")
    return ray_sums((weights * (2 * spread + weights * (t_ends - t_starts) / 3))[:, None], rays, n_rays)
