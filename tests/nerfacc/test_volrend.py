"""Scans, weights and sums of both versions, against plain loops under float64 autograd."""

import pytest
import torch

from cupynn import nerfacc
from cupynn.nerfacc import v03
from cupynn.nerfacc.volrend import accumulate_along_rays_
from tests.nerfacc.support import COUNTS, by_ray, packed, product_before, uniform, with_derivatives
from tests.torch_bridge.support import assert_close

N, R = sum(COUNTS), len(COUNTS)
SCANS = {
    "inclusive_sum": lambda x: x.cumsum(0),
    "exclusive_sum": lambda x: x.cumsum(0) - x,
    "inclusive_prod": lambda x: product_before(x) * x,
    "exclusive_prod": product_before,
}


def light(alphas, counts=COUNTS):
    trans = by_ray(product_before, 1 - alphas, counts)
    return trans * alphas, trans


def light_from_density(t_starts, t_ends, sigmas, counts=COUNTS):
    alphas = 1 - torch.exp(sigmas * (t_starts - t_ends))
    return *light(alphas, counts), alphas


def intervals(device):
    edges = uniform(2 * N, device=device, seed=5).cumsum(0) / 10
    return edges[::2], edges[1::2]


def ray_sums(terms):
    return torch.stack([ray.sum(0) for ray in terms.split(COUNTS)])


@pytest.mark.parametrize("name", SCANS)
def test_scans(place, name):
    (rays, info), x, scan = packed(place), uniform(N, device=place) + 0.55, getattr(nerfacc, name)
    x[[4, 70, 72]] = 0
    expected = with_derivatives(lambda x: [by_ray(SCANS[name], x)], x)
    assert_close(with_derivatives(lambda x: [scan(x, info)], x), expected)
    assert_close(scan(x, indices=rays), expected[0][0])
    assert_close(scan(x.view(3, 5, 15)).flatten(), by_ray(SCANS[name], x, 15))


def test_alphas_of_exactly_one(place):
    (rays, info), alphas = packed(place), uniform(N, device=place) / 9
    alphas[[0, 31, 40, 90, 130, N - 1]] = 1
    expected = with_derivatives(light, alphas)
    assert_close(with_derivatives(lambda x: nerfacc.render_weight_from_alpha(x, ray_indices=rays), alphas), expected)
    old = with_derivatives(lambda x: [v03.render_weight_from_alpha(x[:, None], packed_info=info.int())[:, 0]], alphas)
    assert_close(old, with_derivatives(lambda x: light(x)[:1], alphas))
    assert_close(v03.render_transmittance_from_alpha(alphas[:, None], ray_indices=rays)[:, 0], expected[0][1])
    assert_close(nerfacc.render_transmittance_from_alpha(alphas, info, prefix_trans=alphas), expected[0][1] * alphas)


def test_densities(place):
    (rays, info), samples = packed(place), (*intervals(place), uniform(N, device=place))
    expected = with_derivatives(light_from_density, *samples)
    assert_close(with_derivatives(lambda *x: nerfacc.render_weight_from_density(*x, info), *samples), expected)
    assert_close(nerfacc.render_transmittance_from_density(*samples, ray_indices=rays.int()), expected[0][1:])
    dense = nerfacc.render_weight_from_density(*(each.view(5, 45) for each in samples))
    assert_close(dense, [each.view(5, 45) for each in light_from_density(*samples, 45)])
    columns = [each[:, None] for each in samples]
    assert_close(v03.render_weight_from_density(*columns, ray_indices=rays)[:, 0], expected[0][0])
    assert_close(v03.render_transmittance_from_density(*columns, ray_indices=rays)[:, 0], expected[0][1])


def test_torch_func(place):
    rays, alphas, tangent = packed(place)[0], uniform(N, device=place) / 9, uniform(N, device=place, seed=1)
    found = torch.func.jvp(lambda x: nerfacc.render_weight_from_alpha(x, ray_indices=rays), (alphas,), (tangent,))
    assert_close(found, torch.func.jvp(light, (alphas,), (tangent,)))


def test_a_value_that_is_not_finite_stays_on_its_ray(place):
    rays, sigmas = packed(place)[0], uniform(N, device=place)
    sigmas[2], sigmas[65], sigmas[40] = torch.nan, torch.nan, torch.inf
    weights = nerfacc.render_weight_from_density(*intervals(place), sigmas.requires_grad_(), ray_indices=rays)[0]
    (gradient,) = torch.autograd.grad(weights.sum(), sigmas)
    assert rays[~(weights + gradient).isfinite()].unique().tolist() == [1, 7]
    assert weights[40] > 0 and not weights[41:64].any()


@pytest.mark.parametrize("from_density", [True, False])
def test_rendering(place, from_density):
    rays, (t_starts, t_ends), background = packed(place)[0], intervals(place), uniform(3, device=place)
    key = "rgb_sigma_fn" if from_density else "rgb_alpha_fn"

    def expected(rgbs, x):
        weights = (light_from_density(t_starts, t_ends, x) if from_density else light(x))[0][:, None]
        opacity, depth = ray_sums(weights), ray_sums(weights * (t_starts + t_ends)[:, None] / 2)
        return ray_sums(weights * rgbs) + (1 - opacity) * background, opacity, depth

    def new(rgbs, x):
        *results, extras = nerfacc.rendering(
            t_starts, t_ends, rays, R, render_bkgd=background, **{key: lambda *_: (rgbs, x)}
        )
        assert set(extras) - {"sigmas"} == {"weights", "alphas", "trans", "rgbs"}
        return *results[:2], results[2] * results[1]

    def old(rgbs, x):
        shade = {key: lambda *_: (rgbs, x[:, None])}
        return v03.rendering(t_starts[:, None], t_ends[:, None], rays, R, render_bkgd=background, **shade)

    values = uniform(N, 3, device=place), uniform(N, device=place, seed=1) / 9

    def summed(rgbs, x):
        shade = {key: lambda *_: (rgbs, x)}
        return nerfacc.rendering(t_starts, t_ends, rays, R, render_bkgd=background, expected_depths=False, **shade)[:3]

    assert_close(summed(*values), expected(*values), 1e-8)
    for function in new, old:
        assert_close(with_derivatives(function, *values), with_derivatives(expected, *values), 1e-8)


def test_sums_take_indices_in_any_order():
    rays, weights, values = packed("cpu")[0], uniform(N, device="cpu"), uniform(N, 2, device="cpu", seed=1)
    order, expected = uniform(N, device="cpu", seed=2).argsort(), ray_sums(weights[:, None] * values)
    assert_close(nerfacc.accumulate_along_rays(weights[order], values[order], rays[order], R), expected)
    assert_close(v03.accumulate_along_rays(weights[order, None], rays[order], values[order]), expected[:-1])
    sums = torch.ones(R, 2, dtype=torch.float64)
    accumulate_along_rays_(weights, values, rays, sums)
    assert_close(sums, expected + 1)
    assert_close(nerfacc.accumulate_along_rays(weights.view(5, 45)), weights.view(5, 45).sum(1, keepdim=True))


def test_visibility(place):
    rays, samples = packed(place)[0], (*intervals(place), 3 * uniform(N, device=place))
    _, trans, alphas = light_from_density(*samples)
    expected, limits = (trans >= 0.3) & (alphas >= 0.02), {"early_stop_eps": 0.3, "alpha_thre": 0.02}
    assert 20 < expected.sum() < (trans >= 0.3).sum() < N
    assert torch.equal(nerfacc.render_visibility_from_density(*samples, ray_indices=rays, **limits), expected)
    assert torch.equal(nerfacc.render_visibility_from_alpha(alphas, ray_indices=rays, **limits), expected)
    assert torch.equal(v03.render_visibility(alphas[:, None], ray_indices=rays, **limits), expected)


def test_distortion(place):
    (rays, info), samples = packed(place), (uniform(N, device=place) / 9, *intervals(place))

    def pairs(weights, t_starts, t_ends):
        middles = (t_starts + t_ends) / 2
        apart = (middles - middles[:, None]).abs() * (rays == rays[:, None]) + torch.diag(t_ends - t_starts) / 3
        return [ray_sums(weights * (apart @ weights))[:, None]]

    expected = with_derivatives(pairs, *samples)
    assert_close(with_derivatives(lambda *x: [nerfacc.distortion(*x, rays, R)], *samples), expected)
    assert_close(v03.loss_distortion(info, samples[0], samples[1][:, None], samples[2][:, None]), expected[0][0][:, 0])


def test_packing(place):
    (rays, info), values = packed(place), uniform(N, 2, device=place)
    assert torch.equal(nerfacc.pack_info(rays, R), info) and torch.equal(v03.unpack_info(info.int(), N), rays)
    assert v03.pack_info(rays).dtype is torch.int32 and torch.equal(v03.pack_info(rays).long(), info[:-1])
    dense = v03.unpack_data(info, values)
    assert torch.equal(dense, torch.nn.utils.rnn.pad_sequence(values.split(COUNTS), batch_first=True))
    again, table = v03.pack_data(dense, dense[..., 0] != 0)
    assert torch.equal(again, values) and torch.equal(table.long(), info)
    wild = torch.tensor([[1, 2], [-5, -5], [4, 2**40], [99, 1]], device=place)
    assert v03.unpack_info(wild, 6).tolist() == [-1, 0, 0, -1, 2, 2]


def test_no_samples_and_half_precision(place):
    none, rays = torch.zeros(0, device=place, requires_grad=True), torch.zeros(0, dtype=torch.int64, device=place)
    colours = nerfacc.rendering(none, none, rays, 2, lambda *_: (none[:, None].expand(0, 3), none), render_bkgd=0.5)[0]
    assert colours.tolist() == [[0.5] * 3] * 2 and torch.autograd.grad(colours.sum(), none)[0].shape == (0,)
    alphas = (uniform(N, device=place) / 9).half().requires_grad_()
    weights = nerfacc.render_weight_from_alpha(alphas, ray_indices=packed(place)[0])[0]
    assert weights.dtype is torch.float32
    assert_close(weights, light(alphas.double())[0], 1e-6)
    assert_close(*(torch.autograd.grad(w.sum(), alphas) for w in (weights, light(alphas.double())[0])), 1e-3)


X, RAYS = torch.ones(4), torch.zeros(4, dtype=torch.int64)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: nerfacc.render_weight_from_alpha(X[:, None], ray_indices=RAYS), "written for nerfacc 0.3"),
        (lambda: nerfacc.accumulate_along_rays(X[:, None], RAYS, n_rays=1), "written for nerfacc 0.3"),
        (lambda: v03.render_weight_from_alpha(X, ray_indices=RAYS), "written for nerfacc 0.5"),
        (lambda: v03.render_weight_from_alpha(X[:, None]), "ray_indices or packed_info"),
        (lambda: nerfacc.render_weight_from_alpha(X, ray_indices=RAYS[1:]), r"ray_indices of shape \(4,\)"),
        (lambda: nerfacc.render_weight_from_alpha(X, ray_indices=X), "int64 or int32"),
        (lambda: nerfacc.render_weight_from_alpha(X, ray_indices=RAYS.to("meta")), "ray_indices on cpu"),
        (lambda: nerfacc.render_weight_from_alpha(X, prefix_trans=X[:, None]), "prefix_trans of shape"),
        (lambda: nerfacc.render_weight_from_density(X[:, None], X, X), "t_starts of shape"),
        (lambda: nerfacc.inclusive_sum(X, RAYS), "packed_info of shape"),
        (lambda: nerfacc.accumulate_along_rays(X, None, RAYS), "n_rays"),
        (lambda: nerfacc.rendering(X, X, RAYS, 1), "rgb_sigma_fn or rgb_alpha_fn"),
        (lambda: nerfacc.rendering(X, X, RAYS, 1, lambda *_: (torch.ones(4, 3), X[:, None])), "function's sigmas"),
    ],
)
def test_bad_input_is_named(call, message):
    with pytest.raises((ValueError, TypeError), match=message):
        call()


def test_a_ray_at_infinity_leaves_the_next_ones_distortion_alone():
    t = torch.tensor([0, torch.inf, 0, 3])
    assert nerfacc.distortion(torch.ones(4), t, t + 3, torch.tensor([0, 0, 1, 1]), 2)[1].item() == 8
