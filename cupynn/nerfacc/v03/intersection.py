"""Rays through a box."""

from __future__ import annotations

import math

from torch import Tensor

from cupynn.nerfacc import arguments
from cupynn.render.packed import boxes

FAR = 1e10


def ray_aabb_intersect(rays_o: Tensor, rays_d: Tensor, aabb: Tensor) -> tuple[Tensor, Tensor]:
    """Gives where each ray enters a box, which is at least 0, and where it leaves. Both are 1e10 if its line misses.

    Args:
        rays_o, rays_d: Origins and directions, of shape (n_rays, 3).
        aabb: The box's lowest and highest corner, as six numbers.

    Example:
        >>> import torch, cupynn.nerfacc.v03 as nerfacc
        >>> box = torch.tensor([1.0, 1.0, 1.0, 2.0, 3.0, 4.0])
        >>> [each.item() for each in nerfacc.ray_aabb_intersect(torch.zeros(1, 3), torch.ones(1, 3), box)]
        [1.0, 2.0]
    """
    arguments.rays(rays_o, rays_d)
    arguments.tensor("aabb", aabb, (6,), beside=rays_o)
    entries, exits, _ = boxes.intersect(rays_o, rays_d, aabb[None], 0.0, math.inf, -math.inf, FAR)
    return entries.view(-1), exits.view(-1)
