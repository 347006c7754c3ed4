"""Which rows each ray has: as an index for each row, or as a table with each ray's first row and its count."""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor

from cupynn.render.passes.primitive import THREADS
from cupynn.runtime.arguments import Struct
from cupynn.runtime.kernel import Kernel, ceil_div
from cupynn.torch import backend, queue

_UNPACK = Kernel("render/packed/unpack.cu", "unpack_rays", threads=THREADS)


def readable(tensor: Tensor, dtype: torch.dtype = torch.float32) -> Tensor:
    """As a kernel takes it. The caller keeps the result until the launch is made."""
    return backend.with_memory(tensor if tensor.dtype is dtype else tensor.to(dtype)).contiguous()


def address(tensor: Tensor | None) -> int:
    return 0 if tensor is None else tensor.data_ptr()


def warp_for_each(rays: int) -> int:
    """The blocks of such a launch."""
    return ceil_div(32 * rays, THREADS)


class Spans(NamedTuple):
    """As in spans.cuh. Without a table, every ray has the same number of rows."""

    rays: int
    rows: int
    table: Tensor | None = None

    @classmethod
    def of(cls, values: Tensor, table: Tensor | None) -> Spans:
        """Of flat values with their table, or of dense ones, whose last axis runs along the ray."""
        if table is None:
            return cls(values.shape[:-1].numel(), values.numel())
        return cls(len(table), len(values), readable(table, torch.int64))

    def struct(self) -> Struct:
        return Struct(table=address(self.table), width=self.rows // max(self.rays, 1), rows=self.rows)

    def starts_and_counts(self) -> tuple[Tensor, Tensor]:
        """For the twins."""
        if self.table is None:
            width = self.rows // max(self.rays, 1)
            return torch.arange(self.rays, device="cpu") * width, torch.full((self.rays,), width, device="cpu")
        starts = self.table[:, 0].clamp(0, self.rows)
        return starts, torch.minimum(self.table[:, 1].clamp(min=0), self.rows - starts)


def rays_and_ranks(counts: Tensor) -> tuple[Tensor, Tensor]:
    """Each row's ray, and how many rows of that ray are before it."""
    rays = torch.repeat_interleave(counts)
    return rays, torch.arange(len(rays), device=rays.device) - (counts.cumsum(0) - counts)[rays]


def table_of(counts: Tensor) -> Tensor:
    return torch.stack([counts.cumsum(0, dtype=counts.dtype) - counts, counts], -1)


def count_rows(ray_indices: Tensor, n_rays: int) -> Tensor:
    return ray_indices.new_zeros(n_rays).index_add_(0, ray_indices, torch.ones_like(ray_indices))


@torch.compiler.disable
def ray_indices_of(table: Tensor, rows: int) -> Tensor:
    """A row that no ray has gets -1."""
    spans, target = Spans(len(table), rows, readable(table, torch.int64)), queue.current(table)
    indices = torch.full((rows,), -1, device=table.device)
    if target is None:
        starts, counts = spans.starts_and_counts()
        rays, ranks = rays_and_ranks(counts)
        indices[starts[rays] + ranks] = rays
    else:
        blocks = warp_for_each(spans.rays)
        target.launch(_UNPACK, blocks, spans=spans.struct(), rays=spans.rays, ray_indices=indices.data_ptr())
    return indices


def padded(values: Tensor, table: Tensor, width: int) -> Tensor:
    """From (N, C) to (R, width, C), with zeros after each ray's rows."""
    ranks = torch.arange(width, device=values.device)
    rows = torch.where(ranks < table[:, 1:], table[:, :1] + ranks, len(values))
    return torch.cat([values, values.new_zeros(1, values.shape[1])])[rows]
