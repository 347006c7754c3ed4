"""Between flat samples and dense ones."""

from __future__ import annotations

import torch
from torch import Tensor

from cupynn.nerfacc import arguments, pack
from cupynn.render.packed import spans


def pack_data(data: Tensor, mask: Tensor) -> tuple[Tensor, Tensor]:
    """Gives the chosen samples, of shape (N, C), and their `packed_info`.

    Args:
        data, mask: Values of shape (n_rays, n, C), and booleans of shape (n_rays, n).

    Example:
        >>> import torch, cupynn.nerfacc.v03 as nerfacc
        >>> nerfacc.pack_data(torch.ones(2, 2, 1), torch.tensor([[True, False], [True, True]]))[1].tolist()
        [[0, 1], [1, 2]]
    """
    arguments.tensor("data", data, ("n_rays", "n", "C"))
    if arguments.tensor("mask", mask, tuple(data.shape[:2]), beside=data).dtype is not torch.bool:
        raise TypeError(f"expected a mask of booleans, got {mask.dtype}")
    return data[mask], spans.table_of(mask.sum(1, dtype=torch.int32))


def unpack_data(packed_info: Tensor, data: Tensor, n_samples: int | None = None) -> Tensor:
    """Gives each ray's samples, followed by zeros, of shape (n_rays, n_samples, C).

    Args:
        packed_info, data: Each ray's first row and its count, and values of shape (N, C).
        n_samples: By default, the largest count.

    Example:
        >>> import torch, cupynn.nerfacc.v03 as nerfacc
        >>> nerfacc.unpack_data(torch.tensor([[0, 1], [1, 2]]), torch.ones(3, 1))[..., 0].tolist()
        [[1.0, 0.0], [1.0, 1.0]]
    """
    table = arguments.table(packed_info, arguments.tensor("data", data, ("N", "C")))
    if n_samples is None:
        n_samples = int(table[:, 1].max()) if len(table) else 0
    return spans.padded(data, table, arguments.count("n_samples", n_samples))


def pack_info(ray_indices: Tensor, n_rays: int | None = None) -> Tensor:
    """Gives each ray's first row and its count, as int32 of shape (n_rays, 2).

    Args:
        ray_indices: Each sample's ray, in rising order.
        n_rays: By default, one more than the largest index.

    Example:
        >>> import torch, cupynn.nerfacc.v03 as nerfacc
        >>> nerfacc.pack_info(torch.tensor([1, 1])).tolist()
        [[0, 0], [0, 2]]
    """
    return pack.pack_info(ray_indices, n_rays).int()


def unpack_info(packed_info: Tensor, n_samples: int) -> Tensor:
    """Gives each sample's ray.

    Args:
        packed_info, n_samples: Each ray's first row and its count, and the number of rows.

    Example:
        >>> import torch, cupynn.nerfacc.v03 as nerfacc
        >>> nerfacc.unpack_info(torch.tensor([[0, 1], [1, 0], [1, 2]]), 3).tolist()
        [0, 2, 2]
    """
    return spans.ray_indices_of(arguments.table(packed_info), arguments.count("n_samples", n_samples))
