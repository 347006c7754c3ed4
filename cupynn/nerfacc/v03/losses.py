"""The distortion loss."""

from __future__ import annotations

from torch import Tensor

from cupynn.nerfacc import arguments
from cupynn.render.packed import scans, spans


def distortion(packed_info: Tensor, weights: Tensor, t_starts: Tensor, t_ends: Tensor) -> Tensor:
    """Gives Mip-NeRF 360's measure of how far each ray's weights are spread out, of shape (n_rays,).

    Args:
        packed_info: Each ray's first row and its count.
        weights, t_starts, t_ends: Of the shapes (N,), (N, 1) and (N, 1), from near to far on each ray.

    Example:
        >>> import torch, cupynn.nerfacc.v03 as nerfacc
        >>> t = torch.tensor([[0.0], [3.0]])
        >>> nerfacc.loss_distortion(torch.tensor([[0, 2]]), torch.ones(2), t, t + 3).tolist()
        [8.0]
    """
    table, t_starts, t_ends, weights = arguments.weighted_columns(packed_info, t_starts, t_ends, weights)
    rays = spans.ray_indices_of(table, len(weights)) + 1  # Rows that no ray has go to a sum that is dropped.
    return scans.distortion(weights, t_starts, t_ends, rays, len(table) + 1)[1:, 0]
