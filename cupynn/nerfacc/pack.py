"""From ray indices to a table of rays."""

from __future__ import annotations

from torch import Tensor

from cupynn.nerfacc import arguments
from cupynn.render.packed import spans


def pack_info(ray_indices: Tensor, n_rays: int | None = None) -> Tensor:
    """Gives each ray's first row and its count, of shape (n_rays, 2) and of the indices' type.

    Args:
        ray_indices: Each sample's ray, in rising order.
        n_rays: By default, one more than the largest index.

    Example:
        >>> import torch, cupynn.nerfacc as nerfacc
        >>> nerfacc.pack_info(torch.tensor([0, 2, 2])).tolist()
        [[0, 1], [1, 0], [1, 2]]
    """
    arguments.integers("ray_indices", ray_indices, ("n_samples",))
    return spans.table_of(spans.count_rows(ray_indices, arguments.ray_count(n_rays, ray_indices)))
