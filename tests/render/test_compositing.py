"""Compositing is compared with plain PyTorch in float64, one ray at a time."""

import numpy as np
import pytest
import torch

import cupynn as cn
from cupynn import render
from tests.render.support import by_ray, random_grid, random_rays

ROWS = 600


def marched(device):
    """Some rays do not fit, and some rows are unused."""
    samples = render.march(random_rays(37), random_grid(device)[0], 0.02, ROWS, growth=1 / 128, jitter=False)
    assert not samples.complete.all() and int(samples.count[0]) < ROWS and int(samples.counts.max()) > 24
    return samples


def inputs(kind, device="cpu"):
    """Alphas of 0 and 1 are among them."""
    rng = np.random.default_rng(0)
    x = rng.exponential(12, ROWS) if kind == "density" else rng.uniform(-0.05, 1.02, ROWS).clip(0, 1) ** 4
    return [torch.tensor(each, device=device, requires_grad=True) for each in (x, rng.normal(size=(ROWS, 3)))]


def plain(samples, kind, x, values, stop):
    t, step = (torch.tensor(each.tolist(), dtype=x.dtype, device=x.device) for each in (samples.t, samples.step))
    alpha, results = 1 - torch.exp(-x * step) if kind == "density" else x, []
    for a, v, at, length in zip(*[by_ray(samples, each) for each in (alpha, values, t, step)], strict=True):
        light = [x.new_ones(())]
        for each in a:
            light.append(light[-1] * (1 - each))
        light = torch.stack(light)[:-1]
        w = a * light * (light >= stop)
        spread = w @ (at[:, None] - at).abs() @ w + w**2 @ length / 3
        results.append([(w @ v)[None], w.sum().view(1, 1), (w @ at).view(1, 1), w, spread.view(1, 1)])
    blend, opacity, depth, weights, spread = map(torch.cat, zip(*results, strict=True))
    return blend, opacity, depth, torch.cat([weights, x.new_zeros(ROWS - len(weights))]), spread


def ours(samples, kind, x, values, stop):
    picture = render.composite(samples, values, **{kind: x}, stop=stop)
    return *picture[:4], render.distortion(samples, picture.weights)


def derivatives(results, arguments, orders):
    found = list(results)
    for _ in range(orders):
        results = torch.autograd.grad(sum(each.sin().sum() for each in results), arguments, create_graph=True)
        found += results
    return found


@pytest.mark.parametrize(("kind", "stop"), [("density", 1e-3), ("alpha", 0.0)])
def test_values_and_derivatives_on_tensors(place, kind, stop):
    samples, arguments = marched(place), inputs(kind, place)
    orders = 3 if place.type == "cuda" else 2
    actual, expected = (derivatives(f(samples, kind, *arguments, stop), arguments, orders) for f in (ours, plain))
    assert (expected[3][: int(samples.count)] == 0).sum() > 20
    for a, b in zip(actual, expected, strict=True):
        torch.testing.assert_close(a, b, rtol=1e-8, atol=1e-9)


def test_float32_arrays_never_read_unused_rows(device):
    samples, arguments = marched(device), inputs("density")
    expected = derivatives(plain(samples, "density", *arguments, 1e-4), arguments, 1)
    given = [cn.asarray(each.detach().numpy(), "float32", device) for each in arguments]
    for each in given:
        each[int(samples.count[0]) :] = np.nan
    gradients = cn.grad(lambda *it: sum(cn.sum(cn.sin(y)) for y in ours(samples, "density", *it, 1e-4)), (0, 1))(*given)
    for a, b in zip([*ours(samples, "density", *given, 1e-4), *gradients], expected, strict=True):
        np.testing.assert_allclose(a.numpy(), b.detach().numpy(), rtol=1e-4, atol=1e-5)


def test_high_orders_in_both_modes():
    """With one density everywhere, a ray's opacity is 1 - exp(-density * length)."""
    samples = marched("cpu")
    lengths, s = (
        np.array([sum(map(float, each)) for each in by_ray(samples, samples.step.numpy())]),
        cn.asarray(0.7, "float64", "cpu"),
    )

    def function(s):
        return cn.sum(render.composite(samples, np.zeros((ROWS, 0)), density=cn.broadcast_to(s, (ROWS,))).opacity)

    for order in range(1, 6):
        function = cn.grad(function) if order % 2 else lambda s, f=function: cn.jvp(f, [s], [cn.ones_like(s)])[1]
        np.testing.assert_allclose(float(function(s)), -((-lengths) ** order * np.exp(-0.7 * lengths)).sum())


def test_an_infinite_density_is_a_wall(device):
    samples = render.march(
        render.Rays([[0, 0, 2]], [[0, 0, -1]]), render.OccupancyGrid((-1, 1), 2, device=device), 0.5, 4
    )
    density, values = (
        cn.asarray([0, np.inf, 1, 1], "float32", device),
        np.float32([[1] * 3, [2] * 3, [3] * 3, [np.nan] * 3]),
    )
    value, gradient = cn.value_and_grad(lambda x: render.composite(samples, values, density=x).values[0, 0])(density)
    assert float(value) == 2 and gradient.tolist() == [-0.5, 0, 0, 0]


def test_under_pytorchs_tracer():
    samples, (x, values) = marched(torch.device("cpu")), inputs("density")
    from torch.fx.experimental.proxy_tensor import make_fx

    def blend(x):
        return render.composite(samples, values.detach(), density=x).values

    torch.testing.assert_close(make_fx(blend)(x.detach())(2 * x.detach()), blend(2 * x))


def test_wrong_arguments_are_named():
    samples, column = marched("cpu"), np.ones((ROWS, 1))
    with pytest.raises(TypeError, match="either density= or alpha="):
        render.composite(samples, column)
    with pytest.raises(ValueError, match=r"values of shape \(600, C\), got \(600,\)"):
        render.composite(samples, column[:, 0], alpha=column)
    with pytest.raises(ValueError, match="density of shape"):
        render.composite(samples, column, density=column[1:])


def test_distortion_by_a_measure_that_falls(device):
    samples, weights = marched(device), np.random.default_rng(0).random(ROWS, np.float32)
    rising, falling = (render.distortion(samples._replace(t=sign * samples.t), weights) for sign in (1, -1))
    assert np.array_equal(rising.numpy(), falling.numpy()) and float(rising.max()) > 1


def test_a_gradient_that_does_not_exist_is_refused():
    samples, column = marched("cpu"), np.ones((ROWS, 1))

    def opacity(k):
        return cn.sum(render.composite(samples._replace(step=k * samples.step), column, density=column).opacity)

    with pytest.raises(TypeError, match="no derivative in the samples' step"):
        cn.grad(opacity)(cn.ones((), device="cpu"))
    assert cn.vmap(opacity)(cn.arange(2.0, device="cpu")).tolist() == [0, float(opacity(1.0))]
    with pytest.raises(TypeError, match="no derivative in a camera's focal"):
        render.Cameras(torch.eye(4)[None], (2, 2), torch.ones((), requires_grad=True))
