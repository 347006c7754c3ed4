"""Keeping a grid's cells up to date. A cell's value is negative if it is never to be probed."""

from __future__ import annotations

from collections.abc import Callable

import torch
from torch import Tensor

from cupynn.render.packed import boxes


def some_cells(occupied: Tensor, count: int) -> Tensor:
    """`count` random cells, and then the occupied ones, or `count` of those if there are more."""
    chosen = occupied.reshape(-1).nonzero()[:, 0]
    if len(chosen) > count:
        chosen = chosen[torch.randint(len(chosen), (count,), device=chosen.device)]
    return torch.cat([torch.randint(occupied.numel(), (count,), device=chosen.device), chosen])


def probe(
    values: Tensor,
    cells: Tensor,
    corners: Tensor,
    resolution: Tensor,
    box: Tensor,
    contraction: int,
    function: Callable[[Tensor], Tensor],
    decay: float,
) -> None:
    """Raises the decayed `values` of these cells to the function at a random point in each."""
    shares = (corners[cells] + torch.rand(len(cells), 3, dtype=torch.float32, device=cells.device)) / resolution
    if contraction == boxes.SPHERE:  # The cube's corners stand for no point.
        inside = ((shares - 0.5).norm(dim=1) < 0.5).nonzero()[:, 0]
        shares, cells = shares[inside], cells[inside]
    found = function(boxes.expanded(shares, box, contraction))
    if found.shape not in ((len(cells),), (len(cells), 1)):
        raise ValueError(f"expected one value for each of {len(cells)} points, got the shape {tuple(found.shape)}")
    values[cells] = torch.maximum(values[cells] * decay, found.reshape(-1)).to(values.dtype)


def are_occupied(values: Tensor, threshold: float) -> Tensor:
    """The mean takes the place of the threshold while it is lower."""
    counts = values >= 0
    return values > (values.where(counts, 0).sum() / counts.sum()).clamp(max=threshold)


def lattice(corners: Tensor, resolution: Tensor, box: Tensor) -> Tensor:
    """A point in each of these cells. Those of the outer cells are on the box's walls."""
    return boxes.expanded(corners / (resolution - 1).clamp(min=1), box, boxes.NO_CONTRACTION)


def are_seen(points: Tensor, intrinsics: Tensor, poses: Tensor, size: tuple[int, int], near: float) -> Tensor:
    """Whether some camera sees each point, and none sees it nearer than `near`. Cameras have OpenCV's axes."""
    to_camera = poses[:, :3, :3].mT
    u, v, depth = (intrinsics @ (to_camera @ points.T - to_camera @ poses[:, :3, 3:])).unbind(1)
    u, v = u / depth, v / depth
    in_picture = (depth >= 0) & (u >= 0) & (u < size[0]) & (v >= 0) & (v < size[1])
    return in_picture.any(0) & ~(in_picture & (depth < near)).any(0)
