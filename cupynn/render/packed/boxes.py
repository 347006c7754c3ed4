"""Boxes, each given by its lowest and then its highest corner: where rays cut them, and where points lie in them."""

from __future__ import annotations

import math

import torch
from torch import Tensor

from cupynn.render.packed.spans import readable
from cupynn.render.passes.primitive import THREADS
from cupynn.runtime.kernel import Kernel, ceil_div
from cupynn.torch import queue

NO_CONTRACTION, TANH, SPHERE = range(3)  # As in intervals.cu.

_INTERSECT = Kernel("render/packed/intersect.cu", "intersect", threads=THREADS)


@torch.compiler.disable
def intersect(
    origins: Tensor, directions: Tensor, boxes: Tensor, near: float, far: float, least_exit: float, missed: float
) -> tuple[Tensor, Tensor, Tensor]:
    """Entries, exits and hits, of shape (R, B). A box that a ray has left by `least_exit` is missed."""
    origins, directions, boxes = readable(origins), readable(directions), readable(boxes)
    target, shape = queue.current(origins), (len(origins), len(boxes))
    if target is None:
        entries, exits, hits = cut(origins.detach(), directions.detach(), boxes.detach())
        hits &= exits > least_exit
        return entries.clamp(min=near).where(hits, missed), exits.clamp(max=far).where(hits, missed), hits
    entries, exits, hits = (target.empty(shape, dtype) for dtype in ("float32", "float32", "bool"))
    target.launch(
        _INTERSECT,
        ceil_div(math.prod(shape), THREADS),
        origins=origins.data_ptr(),
        directions=directions.data_ptr(),
        boxes=boxes.data_ptr(),
        rays=shape[0],
        n_boxes=shape[1],
        near=near,
        far=far,
        least_exit=least_exit,
        missed=missed,
        entries=entries.data_ptr(),
        exits=exits.data_ptr(),
        hits=hits.data_ptr(),
    )
    return entries, exits, hits


def are_finite(origins: Tensor, directions: Tensor) -> Tensor:
    return (origins + directions).sum(-1).isfinite()


def cut(origins: Tensor, directions: Tensor, boxes: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The twin of `Box::cut`."""
    origins, directions = origins[:, None], directions[:, None]
    a, b, is_parallel = boxes[:, :3] - origins, boxes[:, 3:] - origins, directions == 0
    entries = torch.minimum(a / directions, b / directions).masked_fill(is_parallel, -math.inf).amax(-1)
    exits = torch.maximum(a / directions, b / directions).masked_fill(is_parallel, math.inf).amin(-1)
    is_beside = (is_parallel & ((a > 0) | (b < 0))).any(-1)
    return entries, exits, ~is_beside & are_finite(origins, directions) & (entries <= exits)


def enlarged(box: Tensor, factor: float) -> Tensor:
    centre, half_side = (box[:3] + box[3:]) / 2, (box[3:] - box[:3]) / 2
    return torch.cat([centre - half_side * factor, centre + half_side * factor])


def contracted(points: Tensor, box: Tensor, contraction: int) -> Tensor:
    """Takes the box to the unit cube, or with a contraction, all of space."""
    shares = (points - box[:3]) / (box[3:] - box[:3])
    if contraction == NO_CONTRACTION:
        return shares
    x = shares - 0.5
    if contraction == TANH:
        return x.tanh() / 2 + 0.5
    radius = (2 * x.norm(dim=-1, keepdim=True)).clamp(min=1)
    return x * ((2 - 1 / radius) / radius) / 2 + 0.5


def expanded(shares: Tensor, box: Tensor, contraction: int) -> Tensor:
    """The inverse of `contracted`."""
    if contraction == TANH:
        shares = (2 * shares - 1).atanh().clamp(-1e10, 1e10) + 0.5
    elif contraction == SPHERE:
        x = 2 * shares - 1
        radius = (2 * x.norm(dim=-1, keepdim=True)).clamp(min=1)
        shares = x / (radius * (2 - radius)).clamp(min=1e-10) + 0.5
    return box[:3] + shares * (box[3:] - box[:3])


def look_up(points: Tensor, values: Tensor, boxes: Tensor, contraction: int) -> Tensor:
    """The value of each point's cell in the first box that holds it, or zero. `values` has the shape (L, X, Y, Z)."""
    found = values.new_zeros(len(points))
    for level in reversed(range(len(boxes))):
        shares = contracted(points, boxes[level], contraction)
        cell = [(shares[:, axis] * side).long().clamp(0, side - 1) for axis, side in enumerate(values.shape[1:])]
        own = values[level][tuple(cell)]
        found = own.where(((shares >= 0) & (shares <= 1)).all(1), found) if contraction == NO_CONTRACTION else own
    return found
