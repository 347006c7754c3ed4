"""Running sums and products along rays."""

from __future__ import annotations

from torch import Tensor

from cupynn.nerfacc import arguments
from cupynn.render.packed import scans


def inclusive_sum(inputs: Tensor, packed_info: Tensor | None = None, indices: Tensor | None = None) -> Tensor:
    """Sums each ray's values up to and including each one.

    Args:
        inputs: Flat values, or dense ones whose last axis runs along the ray.
        packed_info, indices: For flat values, give one: the result of `pack_info`, or each value's ray.

    Example:
        >>> import torch, cupynn.nerfacc as nerfacc
        >>> nerfacc.inclusive_sum(torch.tensor([2.0, 3.0, 4.0]), indices=torch.tensor([0, 0, 1])).tolist()
        [2.0, 5.0, 4.0]
    """
    return scans.running(inputs, _rays(inputs, packed_info, indices), is_product=False, is_inclusive=True)


def exclusive_sum(inputs: Tensor, packed_info: Tensor | None = None, indices: Tensor | None = None) -> Tensor:
    """Sums each ray's values before each one.

    Args:
        inputs: Flat values, or dense ones whose last axis runs along the ray.
        packed_info, indices: For flat values, give one: the result of `pack_info`, or each value's ray.

    Example:
        >>> import torch, cupynn.nerfacc as nerfacc
        >>> nerfacc.exclusive_sum(torch.tensor([2.0, 3.0, 4.0]), indices=torch.tensor([0, 0, 1])).tolist()
        [0.0, 2.0, 0.0]
    """
    return scans.running(inputs, _rays(inputs, packed_info, indices), is_product=False, is_inclusive=False)


def inclusive_prod(inputs: Tensor, packed_info: Tensor | None = None, indices: Tensor | None = None) -> Tensor:
    """Multiplies each ray's values up to and including each one.

    Args:
        inputs: Flat values, or dense ones whose last axis runs along the ray.
        packed_info, indices: For flat values, give one: the result of `pack_info`, or each value's ray.

    Example:
        >>> import torch, cupynn.nerfacc as nerfacc
        >>> nerfacc.inclusive_prod(torch.tensor([2.0, 3.0, 4.0]), indices=torch.tensor([0, 0, 1])).tolist()
        [2.0, 6.0, 4.0]
    """
    return scans.running(inputs, _rays(inputs, packed_info, indices), is_product=True, is_inclusive=True)


def exclusive_prod(inputs: Tensor, packed_info: Tensor | None = None, indices: Tensor | None = None) -> Tensor:
    """Multiplies each ray's values before each one.

    Args:
        inputs: Flat values, or dense ones whose last axis runs along the ray.
        packed_info, indices: For flat values, give one: the result of `pack_info`, or each value's ray.

    Example:
        >>> import torch, cupynn.nerfacc as nerfacc
        >>> nerfacc.exclusive_prod(torch.tensor([2.0, 3.0, 4.0]), indices=torch.tensor([0, 0, 1])).tolist()
        [1.0, 2.0, 1.0]
    """
    return scans.running(inputs, _rays(inputs, packed_info, indices), is_product=True, is_inclusive=False)


def _rays(inputs: Tensor, packed_info: Tensor | None, indices: Tensor | None) -> Tensor | None:
    if packed_info is not None and indices is not None:
        raise ValueError("expected either packed_info or indices, and not both")
    return arguments.rays_of("inputs", inputs, packed_info, indices)
