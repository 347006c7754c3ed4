"""The distortion loss."""

from __future__ import annotations

from torch import Tensor

from cupynn.nerfacc import arguments
from cupynn.render.packed import scans


def distortion(weights: Tensor, t_starts: Tensor, t_ends: Tensor, ray_indices: Tensor, n_rays: int) -> Tensor:
    """Gives Mip-NeRF 360's measure of how far each ray's weights are spread out, of shape (n_rays, 1).

    Args:
        weights, t_starts, t_ends, ray_indices: Flat samples, from near to far on each ray.
        n_rays: The number of rays.

    Example:
        >>> import torch, cupynn.nerfacc as nerfacc
        >>> t = torch.tensor([0.0, 3.0])
        >>> nerfacc.distortion(torch.ones(2), t, t + 3, torch.tensor([0, 0]), 1).tolist()
        [[8.0]]
    """
    arguments.alike(arguments.flat("weights", weights), t_starts=t_starts, t_ends=t_ends)
    arguments.integers("ray_indices", ray_indices, tuple(weights.shape), beside=weights)
    return scans.distortion(weights, t_starts, t_ends, ray_indices, arguments.ray_count(n_rays, ray_indices))
