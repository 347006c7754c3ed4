"""Ways to fit space into the unit cube."""

from __future__ import annotations

from enum import Enum
from typing import Any

import torch
from torch import Tensor

from cupynn.nerfacc import arguments
from cupynn.render.packed import boxes


class ContractionType(Enum):
    """`AABB` takes a box to the unit cube. `UN_BOUNDED_TANH` and `UN_BOUNDED_SPHERE` take all of space there.

    Example:
        >>> import cupynn.nerfacc.v03 as nerfacc
        >>> nerfacc.ContractionType.UN_BOUNDED_SPHERE.value
        2
    """

    AABB = boxes.NO_CONTRACTION
    UN_BOUNDED_TANH = boxes.TANH
    UN_BOUNDED_SPHERE = boxes.SPHERE


@torch.no_grad()
def contract(x: Tensor, roi: Tensor, type: ContractionType = ContractionType.AABB) -> Tensor:
    """Takes points into the unit cube.

    Args:
        x: Of shape (N, 3).
        roi, type: The box's lowest and highest corner, as six numbers, and a `ContractionType`.

    Example:
        >>> import torch, cupynn.nerfacc.v03 as nerfacc
        >>> nerfacc.contract(torch.ones(1, 3), torch.tensor([0.0, 0.0, 0.0, 1.0, 2.0, 4.0])).tolist()
        [[1.0, 0.5, 0.25]]
    """
    return boxes.contracted(*checked(x, roi, type))


@torch.no_grad()
def contract_inv(x: Tensor, roi: Tensor, type: ContractionType = ContractionType.AABB) -> Tensor:
    """Takes points back from the unit cube.

    Args:
        x, roi, type: As in `contract`.

    Example:
        >>> import torch, cupynn.nerfacc.v03 as nerfacc
        >>> nerfacc.contract_inv(torch.ones(1, 3), torch.tensor([0.0, 0.0, 0.0, 1.0, 2.0, 4.0])).tolist()
        [[1.0, 2.0, 4.0]]
    """
    return boxes.expanded(*checked(x, roi, type))


def checked(points: Tensor, box: Tensor, kind: Any) -> tuple[Tensor, Tensor, int]:
    arguments.tensor("the box", box, (6,), beside=arguments.tensor("points", points, ("N", 3)))
    return points, box, number_of(kind)


def number_of(kind: Any) -> int:
    if not isinstance(kind, ContractionType):
        raise TypeError(f"expected a ContractionType, got {kind!r}")
    return kind.value
