"""From samples to weights, and from weights to pixels."""

from __future__ import annotations

from collections.abc import Callable

import torch
from torch import Tensor

from cupynn.nerfacc import arguments
from cupynn.render.packed import scans


def rendering(
    t_starts: Tensor,
    t_ends: Tensor,
    ray_indices: Tensor,
    n_rays: int,
    rgb_sigma_fn: Callable[..., tuple[Tensor, Tensor]] | None = None,
    rgb_alpha_fn: Callable[..., tuple[Tensor, Tensor]] | None = None,
    render_bkgd: Tensor | None = None,
) -> tuple[Tensor, Tensor, Tensor]:
    """Gives each ray's colour, its opacity, and the weighted sum of its samples' distances.

    Args:
        t_starts, t_ends, ray_indices, n_rays: What `ray_marching` gave, and the number of rays.
        rgb_sigma_fn, rgb_alpha_fn: Give one. It takes the first three arguments to colours, and densities or alphas.
        render_bkgd: The colour behind the samples.

    Example:
        >>> import torch, cupynn.nerfacc.v03 as nerfacc
        >>> t, shade = torch.zeros(1, 1), lambda *_: (torch.ones(1, 3), torch.full((1, 1), 0.5))
        >>> nerfacc.rendering(t, t + 1, torch.tensor([0]), 1, rgb_alpha_fn=shade)[2].tolist()
        [[0.25]]
    """
    starts, rays = _samples("t_starts", t_starts, None, ray_indices)
    arguments.alike(t_starts, t_ends=t_ends)
    ends, n_rays = t_ends.view(-1), arguments.ray_count(n_rays, rays)
    rgbs, x = arguments.shade(rgb_sigma_fn, rgb_alpha_fn, (t_starts, t_ends, rays), starts.shape)
    if rgb_sigma_fn is None:
        weights = scans.light_from_alphas(x.view(-1), rays)[0]
    else:
        weights = scans.light_from_densities(starts, ends, x.view(-1), rays)[0]
    return scans.picture(starts, ends, weights, rgbs, rays, n_rays, render_bkgd)


def accumulate_along_rays(
    weights: Tensor, ray_indices: Tensor, values: Tensor | None = None, n_rays: int | None = None
) -> Tensor:
    """Gives each ray's weighted sum of values, of shape (n_rays, C).

    Args:
        weights, ray_indices: Of the shapes (N, 1) and (N,), in any order.
        values: Of shape (N, C). Without them, the weights are summed.
        n_rays: By default, one more than the largest index.

    Example:
        >>> import torch, cupynn.nerfacc.v03 as nerfacc
        >>> nerfacc.accumulate_along_rays(torch.ones(2, 1), torch.tensor([1, 1])).tolist()
        [[0.0], [2.0]]
    """
    if arguments.tensor("weights", weights).ndim != 2:
        arguments.column("weights", weights)
    rays = arguments.integers("ray_indices", ray_indices, tuple(weights.shape[:1]), beside=weights)
    if values is not None and (arguments.tensor("values", values).ndim != 2 or values.shape[0] != weights.shape[0]):
        arguments.tensor("values", values, (len(rays), "C"))
    return scans.ray_sums(weights if values is None else weights * values, rays, arguments.ray_count(n_rays, rays))


def render_transmittance_from_density(
    t_starts: Tensor,
    t_ends: Tensor,
    sigmas: Tensor,
    *,
    packed_info: Tensor | None = None,
    ray_indices: Tensor | None = None,
    n_rays: int | None = None,
) -> Tensor:
    """Gives the share of the light that reaches each sample, of shape (N, 1).

    Args:
        t_starts, t_ends, sigmas: Each sample's interval and density, of shape (N, 1).
        packed_info, ray_indices, n_rays: Give one of the first two. The last is not needed.

    Example:
        >>> import torch, cupynn.nerfacc.v03 as nerfacc
        >>> t, rays = torch.tensor([[0.0], [1.0]]), torch.tensor([0, 0])
        >>> nerfacc.render_transmittance_from_density(t, t + 1, t + 999, ray_indices=rays).tolist()
        [[1.0], [0.0]]
    """
    return _from_densities(t_starts, t_ends, sigmas, packed_info, ray_indices)[1].view(-1, 1)


def render_transmittance_from_alpha(
    alphas: Tensor, *, packed_info: Tensor | None = None, ray_indices: Tensor | None = None, n_rays: int | None = None
) -> Tensor:
    """Gives the share of the light that reaches each sample, of shape (N, 1).

    Args:
        alphas: The share of the light reaching it that each sample stops, of shape (N, 1).
        packed_info, ray_indices, n_rays: Give one of the first two. The last is not needed.

    Example:
        >>> import torch, cupynn.nerfacc.v03 as nerfacc
        >>> alphas, rays = torch.full((2, 1), 0.5), torch.tensor([0, 0])
        >>> nerfacc.render_transmittance_from_alpha(alphas, ray_indices=rays).tolist()
        [[1.0], [0.5]]
    """
    return scans.light_from_alphas(*_samples("alphas", alphas, packed_info, ray_indices))[1].view(-1, 1)


def render_weight_from_density(
    t_starts: Tensor,
    t_ends: Tensor,
    sigmas: Tensor,
    *,
    packed_info: Tensor | None = None,
    ray_indices: Tensor | None = None,
    n_rays: int | None = None,
) -> Tensor:
    """Gives the share of its ray's light that each sample stops, of shape (N, 1).

    Args:
        t_starts, t_ends, sigmas: Each sample's interval and density, of shape (N, 1).
        packed_info, ray_indices, n_rays: Give one of the first two. The last is not needed.

    Example:
        >>> import torch, cupynn.nerfacc.v03 as nerfacc
        >>> t, rays = torch.tensor([[0.0], [1.0]]), torch.tensor([0, 0])
        >>> nerfacc.render_weight_from_density(t, t + 1, t + 999, ray_indices=rays).tolist()
        [[1.0], [0.0]]
    """
    return _from_densities(t_starts, t_ends, sigmas, packed_info, ray_indices)[0].view(-1, 1)


def render_weight_from_alpha(
    alphas: Tensor, *, packed_info: Tensor | None = None, ray_indices: Tensor | None = None, n_rays: int | None = None
) -> Tensor:
    """Gives the share of its ray's light that each sample stops, of shape (N, 1).

    Args:
        alphas: The share of the light reaching it that each sample stops, of shape (N, 1).
        packed_info, ray_indices, n_rays: Give one of the first two. The last is not needed.

    Example:
        >>> import torch, cupynn.nerfacc.v03 as nerfacc
        >>> alphas, rays = torch.full((2, 1), 0.5), torch.tensor([0, 0])
        >>> nerfacc.render_weight_from_alpha(alphas, ray_indices=rays).tolist()
        [[0.5], [0.25]]
    """
    return scans.light_from_alphas(*_samples("alphas", alphas, packed_info, ray_indices))[0].view(-1, 1)


@torch.no_grad()
def render_visibility(
    alphas: Tensor,
    *,
    ray_indices: Tensor | None = None,
    packed_info: Tensor | None = None,
    n_rays: int | None = None,
    early_stop_eps: float = 1e-4,
    alpha_thre: float = 0.0,
) -> Tensor:
    """Says which samples are worth rendering, as booleans of shape (N,).

    Args:
        alphas, ray_indices, packed_info, n_rays: As in `render_weight_from_alpha`.
        early_stop_eps, alpha_thre: The least transmittance and the least alpha.

    Example:
        >>> import torch, cupynn.nerfacc.v03 as nerfacc
        >>> nerfacc.render_visibility(torch.ones(2, 1), ray_indices=torch.tensor([0, 0])).tolist()
        [True, False]
    """
    alphas, rays = _samples("alphas", alphas, packed_info, ray_indices)
    return scans.is_visible(scans.light_from_alphas(alphas, rays)[1], alphas, early_stop_eps, alpha_thre)


def _samples(
    name: str, values: Tensor, packed_info: Tensor | None, ray_indices: Tensor | None
) -> tuple[Tensor, Tensor]:
    """Flat values, and each one's ray."""
    values = arguments.column(name, values)
    rays = arguments.rays_of(name, values, packed_info, ray_indices)
    if rays is None:
        raise ValueError("expected ray_indices or packed_info")
    return values, rays


def _from_densities(
    t_starts: Tensor, t_ends: Tensor, sigmas: Tensor, packed_info: Tensor | None, ray_indices: Tensor | None
) -> tuple[Tensor, Tensor, Tensor]:
    densities, rays = _samples("sigmas", sigmas, packed_info, ray_indices)
    arguments.alike(sigmas, t_starts=t_starts, t_ends=t_ends)
    return scans.light_from_densities(t_starts.view(-1), t_ends.view(-1), densities, rays)
