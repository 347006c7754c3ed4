"""From samples to weights, and from weights to pixels."""

from __future__ import annotations

from collections.abc import Callable

import torch
from torch import Tensor

from cupynn.nerfacc import arguments
from cupynn.render.packed import scans

Shader = Callable[..., tuple[Tensor, Tensor]]


def rendering(
    t_starts: Tensor,
    t_ends: Tensor,
    ray_indices: Tensor | None = None,
    n_rays: int | None = None,
    rgb_sigma_fn: Shader | None = None,
    rgb_alpha_fn: Shader | None = None,
    render_bkgd: Tensor | None = None,
    expected_depths: bool = True,
) -> tuple[Tensor, Tensor, Tensor, dict[str, Tensor]]:
    """Evaluates a radiance field at samples, and blends them.

    Args:
        t_starts, t_ends: Each sample's interval. They are flat, or dense along their last axis.
        ray_indices, n_rays: For flat samples, each one's ray, and the number of rays.
        rgb_sigma_fn, rgb_alpha_fn: Give one. It takes the first three arguments to colours, and densities or alphas.
        render_bkgd: The colour behind the samples.
        expected_depths: If false, the distances are weighted sums, and are not divided by the opacities.

    Returns:
        Colours, opacities, mean distances, and a dict with the samples' weights, trans, alphas, rgbs and any sigmas.

    Example:
        >>> import torch, cupynn.nerfacc as nerfacc
        >>> t, shade = torch.tensor([[0.0, 1.0]]), lambda *_: (torch.ones(1, 2, 3), torch.full((1, 2), 0.5))
        >>> nerfacc.rendering(t, t + 1, rgb_alpha_fn=shade)[0].tolist()
        [[0.75, 0.75, 0.75]]
    """
    rays, n_rays = _summed_rays("t_starts", t_starts, ray_indices, n_rays)
    arguments.alike(t_starts, t_ends=t_ends)
    rgbs, x = arguments.shade(rgb_sigma_fn, rgb_alpha_fn, (t_starts, t_ends, ray_indices), t_starts.shape)
    if rgb_sigma_fn is None:
        (weights, trans), extras = scans.light_from_alphas(x, rays), {"alphas": x}
    else:
        weights, trans, alphas = scans.light_from_densities(t_starts, t_ends, x, rays)
        extras = {"alphas": alphas, "sigmas": x}
    colours, opacities, depths = scans.picture(t_starts, t_ends, weights, rgbs, rays, n_rays, render_bkgd)
    if expected_depths:
        depths = scans.mean_distances(depths, opacities, rgbs.dtype)
    return colours, opacities, depths, {"weights": weights, "trans": trans, "rgbs": rgbs, **extras}


def render_transmittance_from_alpha(
    alphas: Tensor,
    packed_info: Tensor | None = None,
    ray_indices: Tensor | None = None,
    n_rays: int | None = None,
    prefix_trans: Tensor | None = None,
) -> Tensor:
    """Gives the share of the light that reaches each sample.

    Args:
        alphas: The share of the light that each sample stops. They are flat, or dense along their last axis.
        packed_info, ray_indices, n_rays: For flat samples, give one of the first two. The last is not needed.
        prefix_trans: For each sample, the share of the light that is left where its ray starts.

    Example:
        >>> import torch, cupynn.nerfacc as nerfacc
        >>> alphas = torch.tensor([0.5, 1.0, 0.5])
        >>> nerfacc.render_transmittance_from_alpha(alphas).tolist()
        [1.0, 0.5, 0.0]
    """
    return _from_alphas(alphas, packed_info, ray_indices, prefix_trans)[1]


def render_transmittance_from_density(
    t_starts: Tensor,
    t_ends: Tensor,
    sigmas: Tensor,
    packed_info: Tensor | None = None,
    ray_indices: Tensor | None = None,
    n_rays: int | None = None,
    prefix_trans: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """Gives the share of the light that reaches each sample, and its alpha.

    Args:
        t_starts, t_ends, sigmas: Each sample's interval and density. They are flat, or dense along their last axis.
        packed_info, ray_indices, n_rays: For flat samples, give one of the first two. The last is not needed.
        prefix_trans: For each sample, the share of the light that is left where its ray starts.

    Example:
        >>> import torch, cupynn.nerfacc as nerfacc
        >>> t, sigmas = torch.tensor([0.0, 1.0]), torch.tensor([torch.inf, 0.0])
        >>> nerfacc.render_transmittance_from_density(t, t + 1, sigmas)[0].tolist()
        [1.0, 0.0]
    """
    return _from_densities(t_starts, t_ends, sigmas, packed_info, ray_indices, prefix_trans)[1:]


def render_weight_from_alpha(
    alphas: Tensor,
    packed_info: Tensor | None = None,
    ray_indices: Tensor | None = None,
    n_rays: int | None = None,
    prefix_trans: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """Gives each sample's weight and transmittance.

    Args:
        alphas: The share of the light that each sample stops. They are flat, or dense along their last axis.
        packed_info, ray_indices, n_rays: For flat samples, give one of the first two. The last is not needed.
        prefix_trans: For each sample, the share of the light that is left where its ray starts.

    Example:
        >>> import torch, cupynn.nerfacc as nerfacc
        >>> alphas = torch.tensor([0.5, 1.0, 0.5])
        >>> nerfacc.render_weight_from_alpha(alphas)[0].tolist()
        [0.5, 0.5, 0.0]
    """
    return _from_alphas(alphas, packed_info, ray_indices, prefix_trans)


def render_weight_from_density(
    t_starts: Tensor,
    t_ends: Tensor,
    sigmas: Tensor,
    packed_info: Tensor | None = None,
    ray_indices: Tensor | None = None,
    n_rays: int | None = None,
    prefix_trans: Tensor | None = None,
) -> tuple[Tensor, Tensor, Tensor]:
    """Gives each sample's weight, transmittance and alpha.

    Args:
        t_starts, t_ends, sigmas: Each sample's interval and density. They are flat, or dense along their last axis.
        packed_info, ray_indices, n_rays: For flat samples, give one of the first two. The last is not needed.
        prefix_trans: For each sample, the share of the light that is left where its ray starts.

    Example:
        >>> import torch, cupynn.nerfacc as nerfacc
        >>> t, sigmas = torch.tensor([0.0, 1.0]), torch.tensor([torch.inf, 0.0])
        >>> nerfacc.render_weight_from_density(t, t + 1, sigmas)[0].tolist()
        [1.0, 0.0]
    """
    return _from_densities(t_starts, t_ends, sigmas, packed_info, ray_indices, prefix_trans)


def render_visibility_from_alpha(
    alphas: Tensor,
    packed_info: Tensor | None = None,
    ray_indices: Tensor | None = None,
    n_rays: int | None = None,
    early_stop_eps: float = 1e-4,
    alpha_thre: float = 0.0,
    prefix_trans: Tensor | None = None,
) -> Tensor:
    """Says which samples are worth rendering.

    Args:
        alphas: The share of the light that each sample stops. They are flat, or dense along their last axis.
        packed_info, ray_indices, n_rays: For flat samples, give one of the first two. The last is not needed.
        early_stop_eps, alpha_thre: The least transmittance and the least alpha.
        prefix_trans: For each sample, the share of the light that is left where its ray starts.

    Example:
        >>> import torch, cupynn.nerfacc as nerfacc
        >>> alphas = torch.tensor([0.5, 1.0, 0.5])
        >>> nerfacc.render_visibility_from_alpha(alphas).tolist()
        [True, True, False]
    """
    with torch.no_grad():
        trans = _from_alphas(alphas, packed_info, ray_indices, prefix_trans)[1]
    return scans.is_visible(trans, alphas, early_stop_eps, alpha_thre)


def render_visibility_from_density(
    t_starts: Tensor,
    t_ends: Tensor,
    sigmas: Tensor,
    packed_info: Tensor | None = None,
    ray_indices: Tensor | None = None,
    n_rays: int | None = None,
    early_stop_eps: float = 1e-4,
    alpha_thre: float = 0.0,
    prefix_trans: Tensor | None = None,
) -> Tensor:
    """Says which samples are worth rendering.

    Args:
        t_starts, t_ends, sigmas: Each sample's interval and density. They are flat, or dense along their last axis.
        packed_info, ray_indices, n_rays: For flat samples, give one of the first two. The last is not needed.
        early_stop_eps, alpha_thre: The least transmittance and the least alpha.
        prefix_trans: For each sample, the share of the light that is left where its ray starts.

    Example:
        >>> import torch, cupynn.nerfacc as nerfacc
        >>> t, sigmas = torch.tensor([0.0, 1.0]), torch.tensor([torch.inf, 0.0])
        >>> nerfacc.render_visibility_from_density(t, t + 1, sigmas).tolist()
        [True, False]
    """
    with torch.no_grad():
        _, trans, alphas = _from_densities(t_starts, t_ends, sigmas, packed_info, ray_indices, prefix_trans)
    return scans.is_visible(trans, alphas, early_stop_eps, alpha_thre)


def accumulate_along_rays(
    weights: Tensor, values: Tensor | None = None, ray_indices: Tensor | None = None, n_rays: int | None = None
) -> Tensor:
    """Gives each ray's weighted sum of values, of shape (n_rays, C).

    Args:
        weights: They are flat, or dense along their last axis.
        values: With one more axis, of C channels. Without them, the weights are summed, and C is 1.
        ray_indices, n_rays: For flat samples, each one's ray, in any order, and the number of rays.

    Example:
        >>> import torch, cupynn.nerfacc as nerfacc
        >>> nerfacc.accumulate_along_rays(torch.ones(3), None, torch.tensor([0, 2, 2]), 3).tolist()
        [[1.0], [0.0], [2.0]]
    """
    rays, n_rays = _summed_rays("weights", weights, ray_indices, n_rays)
    return scans.ray_sums(_terms(weights, values), rays, n_rays)


def accumulate_along_rays_(
    weights: Tensor, values: Tensor | None = None, ray_indices: Tensor | None = None, outputs: Tensor | None = None
) -> None:
    """As `accumulate_along_rays`, but it adds the sums to `outputs`."""
    rays, terms = arguments.rays_of("weights", weights, None, ray_indices), _terms(weights, values)
    leading = weights.shape[:-1] if rays is None else ("n_rays",)
    scans.add_ray_sums(arguments.tensor("outputs", outputs, (*leading, terms.shape[-1]), beside=weights), terms, rays)


def _summed_rays(
    name: str, values: Tensor, ray_indices: Tensor | None, n_rays: int | None
) -> tuple[Tensor | None, int]:
    rays = arguments.rays_of(name, values, None, ray_indices)
    if rays is None:
        return None, 0
    if n_rays is None:
        raise ValueError("expected n_rays together with ray_indices")
    return rays, arguments.ray_count(n_rays, rays)


def _terms(weights: Tensor, values: Tensor | None) -> Tensor:
    if values is not None and arguments.tensor("values", values, beside=weights).shape[:-1] != weights.shape:
        if values.ndim == 1:
            arguments.flat("weights", weights)  # 0.3 takes the ray indices here.
        arguments.tensor("values", values, (*weights.shape, "C"))
    return scans.weighted(weights, values)


def _from_alphas(
    alphas: Tensor, packed_info: Tensor | None, ray_indices: Tensor | None, earlier: Tensor | None
) -> tuple[Tensor, Tensor]:
    rays = arguments.rays_of("alphas", alphas, packed_info, ray_indices)
    return scans.light_from_alphas(alphas, rays, _prefix(earlier, alphas))


def _from_densities(
    t_starts: Tensor,
    t_ends: Tensor,
    sigmas: Tensor,
    packed_info: Tensor | None,
    ray_indices: Tensor | None,
    earlier: Tensor | None,
) -> tuple[Tensor, Tensor, Tensor]:
    rays = arguments.rays_of("sigmas", sigmas, packed_info, ray_indices)
    t_starts, t_ends = _fitted("t_starts", t_starts, sigmas), _fitted("t_ends", t_ends, sigmas)
    return scans.light_from_densities(t_starts, t_ends, sigmas, rays, _prefix(earlier, sigmas))


def _prefix(earlier: Tensor | None, samples: Tensor) -> Tensor | None:
    return _fitted("prefix_trans", earlier, samples) if isinstance(earlier, Tensor) else earlier


def _fitted(name: str, value: Tensor, samples: Tensor) -> Tensor:
    """It may broadcast to the samples' shape, but not beyond it."""
    if arguments.tensor(name, value).shape != samples.shape:
        sizes = zip(reversed(value.shape), reversed(samples.shape), strict=False)
        if value.ndim > samples.ndim or any(size not in (1, wanted) for size, wanted in sizes):
            arguments.alike(samples, **{name: value})
    return value
