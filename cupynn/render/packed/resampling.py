"""Searching sorted values on each ray, and drawing new samples from a distribution along it."""

from __future__ import annotations

import torch
from torch import Tensor

from cupynn.render.packed import scans
from cupynn.render.packed.spans import Spans, address, ray_indices_of, rays_and_ranks, readable, table_of, warp_for_each
from cupynn.render.passes.primitive import THREADS
from cupynn.runtime.kernel import Kernel
from cupynn.torch import queue

LEAST_MASS = 1e-5  # A ray's weights are raised evenly until they sum to this.

_SEARCH = Kernel("render/packed/search.cu", "search", threads=THREADS)
_RESAMPLE = Kernel("render/packed/resample.cu", "resample", threads=THREADS)


@torch.compiler.disable
def search(ordered: Tensor, among: Spans, values: Tensor, spans: Spans) -> tuple[Tensor, Tensor]:
    """The rows below and above each value. For dense values they count from the ray's first row."""
    ordered, values, target = readable(ordered), readable(values), queue.current(values)
    make = torch.empty if spans.table is None else torch.zeros  # A table may leave rows out.
    below, above = (make(values.shape, dtype=torch.int64, device=values.device) for _ in range(2))
    if target is None:
        starts, counts = spans.starts_and_counts()
        rays, ranks = rays_and_ranks(counts)
        rows, (first, sizes) = starts[rays] + ranks, (each[rays] for each in among.starts_and_counts())
        for result, found in zip((below, above), _bracket(ordered, first, sizes, values.view(-1)[rows]), strict=True):
            result.view(-1)[rows] = found - first if spans.table is None else found
        return below, above
    target.launch(
        _SEARCH,
        warp_for_each(spans.rays),
        sorted=ordered.data_ptr(),
        values=values.data_ptr(),
        sorted_spans=among.struct(),
        spans=spans.struct(),
        rays=spans.rays,
        counts_from_ray=int(spans.table is None),
        below=below.data_ptr(),
        above=above.data_ptr(),
    )
    return below, above


@torch.compiler.disable
def resample(t: Tensor, cdf: Tensor, given: Spans, drawn: Spans, edges: Spans, jitter: bool) -> tuple[Tensor, Tensor]:
    """Flat centres and edges. `edges` has one row more than `drawn` for each ray that has any, and neither has gaps."""
    t, cdf, target = readable(t), readable(cdf), queue.current(t)
    shifts = torch.rand(given.rays, dtype=torch.float32, device=t.device) if jitter else None
    if target is None:
        return _resample(t.detach().view(-1), cdf.detach().view(-1), given, drawn, edges, shifts)
    centres, ends = (target.empty((spans.rows,), "float32") for spans in (drawn, edges))
    target.launch(
        _RESAMPLE,
        warp_for_each(given.rays),
        t=t.data_ptr(),
        cdf=cdf.data_ptr(),
        shifts=address(shifts),
        given=given.struct(),
        drawn=drawn.struct(),
        edge_spans=edges.struct(),
        rays=given.rays,
        centres=centres.data_ptr(),
        edges=ends.data_ptr(),
    )
    return centres, ends


def from_weights(table: Tensor, t_starts: Tensor, t_ends: Tensor, weights: Tensor, count: int) -> tuple[Tensor, ...]:
    """Gives each ray that has samples `count` new ones, of equal weight. Returns their table, starts and ends."""
    has_samples, rays = table[:, 1] > 0, ray_indices_of(table, len(weights)).relu()
    missing = (LEAST_MASS - scans.ray_sums(weights[:, None], rays, len(table))[:, 0]).relu()
    weights = weights + (missing / table[:, 1])[rays]
    cdf = torch.stack([scans.running(weights, rays, is_product=False, is_inclusive=it) for it in (False, True)], 1)
    t, given = torch.stack([t_starts, t_ends], 1), 2 * table[has_samples].long()
    drawn, edges = (Spans(len(given), len(given) * (count + more)) for more in (1, 2))
    ends = resample(t, cdf, Spans(len(given), t.numel(), given), drawn, edges, False)[0].view(-1, count + 1)
    return table_of(has_samples.to(table.dtype) * count), ends[:, :-1].reshape(-1), ends[:, 1:].reshape(-1)


def _bracket(ordered: Tensor, first: Tensor, counts: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
    above, end, ordered = first, first + counts - 1, ordered.view(-1)
    while (is_open := above < end).any():
        middle = (above + end) // 2 * is_open
        is_past = ordered[middle] > values
        above, end = (middle + 1).where(is_open & ~is_past, above), middle.where(is_open & is_past, end)
    return torch.maximum(above - 1, first), above


def _resample(
    t: Tensor, cdf: Tensor, given: Spans, drawn: Spans, edges: Spans, shifts: Tensor | None
) -> tuple[Tensor, Tensor]:
    counts = drawn.starts_and_counts()[1]
    rays, ranks = rays_and_ranks(counts)
    counts, (first, sizes) = counts[rays], (each[rays] for each in given.starts_and_counts())
    # An empty ray reads one more row, of zeros.
    first, sizes = first.where(sizes > 0, len(t)), sizes.clamp(min=1)
    t, cdf, last = torch.cat([t, t.new_zeros(1)]), torch.cat([cdf, t.new_zeros(1)]), first + sizes - 1
    shares = cdf[first] + (ranks.float() + (0.5 if shifts is None else shifts[rays])) * (
        (cdf[last] - cdf[first]) / counts
    )
    below, above = _bracket(cdf, first, sizes, shares)
    rise = cdf[above] - cdf[below]
    centres = t[below] + ((shares - cdf[below]) / rise).masked_fill(rise < 1e-10, 0.5) * (t[above] - t[below])
    half_gap = (centres - centres.roll(1).where(ranks > 0, centres.roll(-1))) / 2
    lower = (centres - half_gap).where(ranks > 0, torch.maximum(centres + half_gap, t[first]))
    upper = torch.minimum(centres + half_gap, t[last])
    ends, rows, is_last = t.new_empty(edges.rows), edges.starts_and_counts()[0][rays] + ranks, ranks == counts - 1
    ends[rows] = lower.where(counts > 1, t[first])
    ends[rows[is_last] + 1] = upper.where(counts > 1, t[last])[is_last]
    return centres, ends
