"""New samples where the weight is."""

from __future__ import annotations

import torch
from torch import Tensor

from cupynn.nerfacc import arguments
from cupynn.render.packed import resampling


@torch.no_grad()
def ray_resampling(
    packed_info: Tensor, t_starts: Tensor, t_ends: Tensor, weights: Tensor, n_samples: int
) -> tuple[Tensor, Tensor, Tensor]:
    """Gives the `packed_info`, starts and ends of new samples that have equal weights.

    Args:
        packed_info: Each ray's first row and its count.
        t_starts, t_ends, weights: The old samples, of the shapes (N, 1), (N, 1) and (N,).
        n_samples: How many new ones each ray gets, unless it has no old one.

    Example:
        >>> import torch, cupynn.nerfacc.v03 as nerfacc
        >>> t = torch.zeros(1, 1)
        >>> nerfacc.ray_resampling(torch.tensor([[0, 1]]), t, t + 4, torch.ones(1), 1)[2].tolist()
        [[3.0]]
    """
    samples = arguments.weighted_columns(packed_info, t_starts, t_ends, weights)
    table, starts, ends = resampling.from_weights(*samples, arguments.positive_count("n_samples", n_samples))
    return table.int(), starts[:, None], ends[:, None]
