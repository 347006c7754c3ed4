"""Distributions along rays."""

from __future__ import annotations

import torch
from torch import Tensor

from cupynn.nerfacc import arguments
from cupynn.nerfacc.data_specs import RayIntervals, RaySamples
from cupynn.render.packed import resampling, spans
from cupynn.render.packed.spans import Spans


def searchsorted(
    sorted_sequence: RayIntervals | RaySamples, values: RayIntervals | RaySamples
) -> tuple[Tensor, Tensor]:
    """Finds the two neighbours in the sequence, on the same ray, between which each value lies.

    Args:
        sorted_sequence: Rising on each ray.
        values: What to look for, on as many rays.

    Returns:
        The indices of the last entry that is not above each value, and of the next, both kept within the ray. For
        dense values they count from the ray's start, and for flat ones from that of the whole sequence.

    Example:
        >>> import torch, cupynn.nerfacc as nerfacc
        >>> edges, values = nerfacc.RayIntervals(torch.tensor([[0.0, 1.0, 2.0]])), torch.tensor([[1.5]])
        >>> [each.item() for each in nerfacc.searchsorted(edges, nerfacc.RaySamples(values))]
        [1, 2]
    """
    among, own = _spans("sorted_sequence", sorted_sequence), _spans("values", values)
    arguments.tensor("values", values.vals, beside=sorted_sequence.vals)
    if own.rays != among.rays:
        raise ValueError(f"expected values on the sequence's {among.rays} rays, got {own.rays} rays")
    return resampling.search(sorted_sequence.vals, among, values.vals, own)


def importance_sampling(
    intervals: RayIntervals, cdfs: Tensor, n_intervals_per_ray: Tensor | int, stratified: bool = False
) -> tuple[RayIntervals, RaySamples]:
    """Draws evenly spaced quantiles on each ray, and puts edges halfway between them. No gradient passes.

    Args:
        intervals, cdfs: Edges, and the cumulative distribution at each.
        n_intervals_per_ray: A number gives dense results. A tensor with one for each ray gives flat ones.
        stratified: Whether each ray's quantiles are shifted at random.

    Example:
        >>> import torch, cupynn.nerfacc as nerfacc
        >>> ends = torch.tensor([[0.0, 1.0]])
        >>> [each.vals.tolist() for each in nerfacc.importance_sampling(nerfacc.RayIntervals(4 * ends), ends, 2)]
        [[[0.0, 2.0, 4.0]], [[1.0, 3.0]]]
    """
    given, t = _spans("intervals", intervals), intervals.vals
    if arguments.tensor("cdfs", cdfs, beside=t).numel() != t.numel():
        arguments.alike(t, cdfs=cdfs)
    leading = t.shape[:-1] if given.table is None else (given.rays,)
    if not isinstance(n_intervals_per_ray, Tensor):
        count = arguments.positive_count("n_intervals_per_ray", n_intervals_per_ray)
        drawn, edges = Spans(given.rays, given.rays * count), Spans(given.rays, given.rays * (count + 1))
        centres, ends = resampling.resample(t, cdfs, given, drawn, edges, stratified)
        return RayIntervals(ends.view(*leading, count + 1)), RaySamples(centres.view(*leading, count))

    counts = arguments.integers("n_intervals_per_ray", n_intervals_per_ray, tuple(leading), beside=t).reshape(-1).long()
    if (counts < 0).any():
        raise ValueError("expected no negative number in n_intervals_per_ray")
    drawn, edges = (
        Spans(given.rays, int(each.sum()), spans.table_of(each)) for each in (counts, counts + (counts > 0))
    )
    centres, ends = resampling.resample(t, cdfs, given, drawn, edges, stratified)
    rays, ranks = spans.rays_and_ranks(counts + (counts > 0))
    samples = RaySamples(centres, drawn.table, torch.repeat_interleave(counts))
    return RayIntervals(ends, edges.table, rays, ranks < counts[rays], ranks > 0), samples


def _spans(name: str, along: RayIntervals | RaySamples) -> Spans:
    if not isinstance(along, RayIntervals | RaySamples):
        raise TypeError(f"expected {name} to be RayIntervals or RaySamples, got {type(along).__name__}")
    if arguments.tensor(f"{name}.vals", along.vals).ndim > 1:
        return Spans.of(along.vals, None)
    if along.packed_info is None:
        raise ValueError(f"expected {name} to have packed_info, since its values are flat")
    return Spans.of(arguments.flat(f"{name}.vals", along.vals), arguments.table(along.packed_info, along.vals))
