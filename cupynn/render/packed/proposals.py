"""Proposal sampling, as in Mip-NeRF 360."""

from __future__ import annotations

import torch
from torch import Tensor


def distances(shares: Tensor, near: float | Tensor, far: float | Tensor, *, by_disparity: bool) -> Tensor:
    """Shares from 0 to 1 spread evenly from `near` to `far`, in distance or in its inverse."""
    if by_disparity:
        return 1 / (shares * (1 / far) + (1 - shares) * (1 / near))
    return shares * far + (1 - shares) * near


def cdf_of(light: Tensor) -> Tensor:
    """At the edges of dense samples. The last sample stops all the light that is left."""
    return 1 - torch.nn.functional.pad(light, (0, 1))


def excess(cdf: Tensor, proposed_cdf: Tensor, below: Tensor, above: Tensor, epsilon: float) -> Tensor:
    """The loss of each weight that is larger than all the proposed weights which overlap it."""
    weights = cdf.diff()
    bound = proposed_cdf.gather(-1, above[..., 1:]) - proposed_cdf.gather(-1, below[..., :-1])
    return (weights - bound).relu().square() / (weights + epsilon)
