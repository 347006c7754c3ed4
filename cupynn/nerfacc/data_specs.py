"""Distances along rays."""

from __future__ import annotations

from dataclasses import dataclass

import torch
from torch import Tensor


@dataclass
class RaySamples:
    """Points along rays.

    Attributes:
        vals: Their distances, of shape (n_rays, n), or flat.
        packed_info: For flat values, each ray's first row and its count, of shape (n_rays, 2).
        ray_indices, is_valid: For flat values, each one's ray, and whether it is in use.

    Example:
        >>> import torch, cupynn.nerfacc as nerfacc
        >>> nerfacc.RaySamples(torch.rand(5, 8)).packed_info is None
        True
    """

    vals: Tensor
    packed_info: Tensor | None = None
    ray_indices: Tensor | None = None
    is_valid: Tensor | None = None

    @property
    def device(self) -> torch.device:
        """That of `vals`."""
        return self.vals.device


@dataclass
class RayIntervals:
    """The edges of intervals along rays.

    Attributes:
        vals: Their distances, of shape (n_rays, n + 1), or flat.
        packed_info: For flat values, each ray's first row and its count, of shape (n_rays, 2).
        ray_indices, is_left, is_right: For flat values, each one's ray, and whether an interval starts or ends there.

    Example:
        >>> import torch, cupynn.nerfacc as nerfacc
        >>> nerfacc.RayIntervals(torch.tensor([0.0, 1.0, 3.0]), packed_info=torch.tensor([[0, 3]])).device.type
        'cpu'
    """

    vals: Tensor
    packed_info: Tensor | None = None
    ray_indices: Tensor | None = None
    is_left: Tensor | None = None
    is_right: Tensor | None = None

    @property
    def device(self) -> torch.device:
        """That of `vals`."""
        return self.vals.device
