"""Resampling and proposals, against NumPy's interpolation."""

import numpy as np
import pytest
import torch

from cupynn import nerfacc
from cupynn.nerfacc import RayIntervals, RaySamples, v03
from cupynn.nerfacc.estimators.prop_net import get_proposal_requires_grad_fn
from tests.nerfacc.support import COUNTS, packed, uniform


def rising(*shape, device, seed=0):
    return (0.1 + uniform(*shape, device=device, seed=seed)).cumsum(-1).float()


def quantiles(t, cdf, count, shift=0.5):
    t, cdf = t.cpu().double().numpy(), cdf.cpu().double().numpy()
    centres = np.interp(cdf[0] + (np.arange(count) + shift) / count * (cdf[-1] - cdf[0]), cdf, t)
    if count == 1:
        return centres, t[[0, -1]]
    outer = np.r_[2 * centres[0] - centres[1], centres, 2 * centres[-1] - centres[-2]]
    return centres, np.clip((outer[1:] + outer[:-1]) / 2, t[0], t[-1])


def assert_near(found, expected):
    np.testing.assert_allclose(found.cpu().numpy(), expected, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("count", [1, 2, 45])
def test_dense_sampling(place, count):
    t, cdf = rising(3, 3, 17, device=place), rising(3, 3, 17, device=place, seed=1)
    edges, samples = nerfacc.importance_sampling(RayIntervals(t), cdf, count)
    assert edges.vals.shape == (3, 3, count + 1)
    for ray in np.ndindex(3, 3):
        for found, expected in zip((samples, edges), quantiles(t[ray], cdf[ray], count), strict=True):
            assert_near(found.vals[ray], expected)


def test_a_stratified_ray_has_one_shift(place):
    ends = torch.tensor([[0.0, 1.0]], device=place).expand(99, 2)
    shifts = nerfacc.importance_sampling(RayIntervals(5 * ends), ends, 5, True)[1].vals.cpu() - torch.arange(5)
    assert_near(shifts, shifts[:, :1].expand(99, 5))
    assert 0 <= shifts.min() < 0.2 and 0.8 < shifts.max() <= 1.0001


def test_flat_sampling(place):
    info, counts = packed(place)[1], torch.tensor([2, 40, 1, 0, 0, 0, 2, 0, 7, 3, 3, 33, 0], device=place)
    t, cdf = rising(sum(COUNTS), device=place), rising(sum(COUNTS), device=place, seed=1)
    edges, samples = nerfacc.importance_sampling(RayIntervals(t, info), cdf, counts)
    assert torch.equal(samples.packed_info, nerfacc.pack_info(samples.ray_indices, len(COUNTS)))
    assert torch.equal(edges.ray_indices[edges.is_left], edges.ray_indices[edges.is_right])
    assert samples.vals[:2].tolist() == [0, 0] and edges.is_left.sum() == counts.sum()
    for ray in 1, 2, 6, 8, 9, 10, 11:
        expected = quantiles(t.split(COUNTS)[ray], cdf.split(COUNTS)[ray], int(counts[ray]))
        for found, values in zip((samples, edges), expected, strict=True):
            assert_near(found.vals[found.ray_indices == ray], values)


def test_searching(place):
    keys, values = rising(9, 17, device=place), 12 * uniform(9, 45, device=place).float()
    values[:, 0] = keys[:, 3]
    above = torch.searchsorted(keys, values, right=True).clamp(max=16)
    expected = (above - 1).relu(), above
    assert all(map(torch.equal, nerfacc.searchsorted(RayIntervals(keys), RaySamples(values)), expected))
    flat = [RaySamples(x.flatten(), packed(place, [x.shape[1]] * 9)[1]) for x in (keys, values)]
    starts = 17 * torch.arange(9, device=place)[:, None]
    assert all(map(torch.equal, nerfacc.searchsorted(*flat), [(each + starts).flatten() for each in expected]))
    with pytest.raises(ValueError, match="9 rays"):
        nerfacc.searchsorted(RayIntervals(keys), RaySamples(values[1:]))


def test_resampling_by_weight(place):
    (rays, info), edges = packed(place), rising(2 * sum(COUNTS), device=place).view(-1, 2) / 10
    weights = uniform(len(rays), device=place).float() * (rays != 1)
    table, t_starts, t_ends = v03.ray_resampling(info, edges[:, :1], edges[:, 1:], weights, 6)
    assert table[:, 1].tolist() == [6 * (count > 0) for count in COUNTS]
    for ray in rays.unique():
        cdf = torch.nn.functional.pad((weights[rays == ray].double() + 1e-12).cumsum(0), (1, 0)).repeat_interleave(2)
        expected = quantiles(edges[rays == ray].flatten(), cdf[1:-1], 7)[0]
        rows = slice(table[ray, 0], table[ray, 0] + 6)
        if ray != 1:
            assert_near(t_starts[rows, 0], expected[:-1])
            assert_near(t_ends[rows, 0], expected[1:])
        assert edges[rays == ray].min() < t_starts[rows].min() < t_ends[rows].max() < edges[rays == ray].max()


@pytest.mark.parametrize("spacing", ["uniform", "lindisp"])
def test_proposals_learn_where_a_wall_is(spacing):
    torch.manual_seed(0)
    table = torch.zeros(40, requires_grad=True)
    estimator = nerfacc.PropNetEstimator(torch.optim.Adam([table], 0.3))
    for _ in range(40):
        functions = [lambda a, b: table[(5 * (a + b)).long().clamp(max=39)].exp()]
        t_starts, t_ends = estimator.sampling(functions, [48], 16, 5, 0.5, 4.0, spacing, True, True)
        trans = nerfacc.render_transmittance_from_density(t_starts, t_ends, 20.0 * (t_starts + t_ends > 4))[0]
        assert estimator.update_every_n_steps(trans, True) >= 0 and not estimator.prop_cache
    assert ((t_ends > 1.9) & (t_starts < 2.4)).float().mean() > 0.6


def test_the_proposals_schedule():
    is_due = get_proposal_requires_grad_fn(3, 6)
    assert [step for step in range(14) if is_due(step)] == [1, 3, 7, 11]
