"""What fails, or is limited, in tiny-cuda-nn. Each is checked against float64."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.autograd import grad, gradcheck, gradgradcheck

import cupynn.tinycudann as tcnn
from tests.dropin.configs import HARMONICS, grid, mlp, small_field
from tests.older import has, require
from tests.torch_bridge.support import (
    Twin,
    assert_close,
    assert_matches_twin,
    away_from_kinks,
    eikonal,
    points,
    slope,
    trained,
)


def train(parameters, loss_of, steps, learning_rate):
    optimizer, losses = torch.optim.Adam(parameters, learning_rate, eps=1e-15, fused=has("torch", "2.4")), []
    for _ in range(steps):
        optimizer.zero_grad()
        losses.append(loss_of())
        losses[-1].backward()
        optimizer.step()
    return torch.stack(losses).detach()


def sized(device, small, full):
    return full if device.type == "cuda" else small


def test_an_eikonal_loss_through_a_wide_softplus_network(place):
    network = tcnn.Network(39, sized(place, 33, 257), mlp(sized(place, 32, 256), 8, "Softplus")).to(place)
    x = points(sized(place, 8, 4096), 39, device=place).requires_grad_()

    def gradients(module):
        x.grad = None
        eikonal(slope(module(x)[:, 0], x)).backward()
        return x.grad, module.params.grad

    assert_matches_twin(network, gradients, 1e-2)


def test_the_second_derivative_of_a_smooth_grid_feeding_a_separate_network(place):
    config = grid(8, 19, 16, 1.2599210739135742, n_features_per_level=8, interpolation="Smoothstep")
    encoding = tcnn.Encoding(2, config).to(place)
    network = tcnn.Network(64, 1, mlp(sized(place, 32, 256), 3, otype="CutlassMLP")).to(place)
    encoding.params.data.mul_(100)  # Tables of ±0.01.
    model, twin = nn.Sequential(encoding, network), nn.Sequential(Twin(encoding), Twin(network))
    candidates = points(4000, 2, device=place)
    x = away_from_kinks(network, candidates, twin[0](candidates), 2e-3)[:10].requires_grad_()
    assert len(x) == 10

    def second(module):
        return slope(slope(module(x), x), x)

    def loss(module):
        return (second(module) / 100 - 1).square().mean()

    assert_close(second(model), second(twin), 1e-2)
    assert_close(grad(loss(model), [*model.parameters()]), grad(loss(twin), [*twin.parameters()]), 1e-2)
    losses = train(model.parameters(), lambda: loss(model), sized(place, 2, 200), sized(place, 5e-4, 1e-4))
    assert losses[-1] < sized(place, 0.95, 0.2) * losses[0]


def picture(x):
    return 0.5 + 0.4 * torch.sin(x @ x.new_tensor([[9.0, -4.0, 14.0], [3.0, 11.0, -7.0]]))


def image_model(device):
    return tcnn.NetworkWithInputEncoding(2, 3, grid(4, 10), mlp(32, 1, "Softplus")).to(device)


def test_an_image_fit_whose_input_needs_no_gradient(place):
    model, x = image_model(place), points(sized(place, 256, 2**14), 2, device=place)
    twin = Twin(model)
    losses = [train(m.parameters(), lambda m=m: F.mse_loss(m(x).float(), picture(x)), 40, 2e-2) for m in (model, twin)]
    assert_close(*losses, 1e-2)
    assert losses[0][-1] < 0.02 * losses[0][0] and x.grad is None


def test_a_long_run_under_autocast_with_an_exponential_after_the_network(place):
    require("torch", "2.3")
    model, scaler = image_model(place), torch.amp.GradScaler(place.type, growth_interval=10)
    optimizer, skipped = torch.optim.Adam(model.parameters(), 1e-2, eps=1e-15), 0
    for step in range(sized(place, 150, 2000)):  # The scale keeps rising until float16 overflows.
        x, scale, cotangents = points(sized(place, 128, 4096), 2, device=place, seed=step), scaler.get_scale(), []
        with torch.autocast(place.type, torch.float16):
            y = model(x)
            loss = F.mse_loss(y.float().exp(), 20 * picture(x))
        y.register_hook(cotangents.append)
        optimizer.zero_grad()
        scaler.scale(loss).backward()
        assert loss.isfinite() and model.params.grad.isfinite().all() == cotangents[0].isfinite().all()
        if step % 50 == 49 and cotangents[0].isfinite().all():
            twin = Twin(model)
            assert_close(model.params.grad, grad(twin(x), twin.params, cotangents[0].double())[0], 1e-2)
        scaler.step(optimizer)
        scaler.update()
        skipped += scaler.get_scale() < scale
    assert skipped and loss < 2 and model.params.isfinite().all()


@pytest.mark.parametrize("interpolation", ["Smoothstep", pytest.param("Linear", marks=pytest.mark.gpu)])
def test_torchs_checks_of_a_float64_grid_and_of_its_backward(place, interpolation):
    encoding = trained(tcnn.Encoding(3, grid(2, 3, 2, interpolation=interpolation), dtype=torch.float64), place)
    x, cotangent = (points(2, n, device=place, dtype=torch.float64).requires_grad_() for n in (3, 4))

    def forward(x, params):
        return torch.func.functional_call(encoding, {"params": params}, (x,))

    def backward(x, params, cotangent):
        return grad(forward(x, params), (x, params), cotangent, create_graph=True)

    assert encoding.params.dtype == encoding(x).dtype == torch.float64
    assert_matches_twin(encoding, lambda module: module(x))
    assert gradcheck(forward, (x, encoding.params), nondet_tol=1e-12)
    assert gradgradcheck(forward, (x, encoding.params), nondet_tol=1e-12)
    # Each mix of absent cotangents is a kernel of its own, and the host build takes a second for each.
    thorough = {"check_undefined_grad": place.type == "cuda", "fast_mode": place.type != "cuda"}
    assert gradcheck(backward, (x, encoding.params, cotangent), nondet_tol=1e-12, **thorough)
    assert gradgradcheck(backward, (x, encoding.params, cotangent), nondet_tol=1e-12, **thorough)


def test_eikonal_training_of_a_grid_and_a_torch_network(place):
    torch.manual_seed(0)
    encoding = tcnn.Encoding(3, grid(4, 15, 12, 1.5), dtype=torch.float32).to(place)
    head = nn.Sequential(nn.Linear(8, 64), nn.ReLU(), nn.Linear(64, 1)).to(place)
    encoding.params.data.mul_(100)
    model, twin = nn.Sequential(encoding, head), nn.Sequential(Twin(encoding), copy.deepcopy(head).double())
    x = points(sized(place, 200, 51_200), device=place).requires_grad_()

    def loss(module):
        return eikonal(slope(module(x), x))

    assert_close(grad(loss(model), encoding.params), grad(loss(twin), twin[0].params), 1e-2)
    losses = train(model.parameters(), lambda: loss(model), sized(place, 25, 100), 2e-3)
    assert_close(losses[:10], train(twin.parameters(), lambda: loss(twin), 10, 2e-3), 2e-2)
    assert losses[-1] < 0.2 * losses[0]


def test_spherical_harmonics_with_a_zero_gradient(place):
    encoding = tcnn.Encoding(3, HARMONICS, dtype=torch.float32).to(place)
    x = F.normalize(points(100, device=place) - 0.5).requires_grad_()
    y = encoding(x)
    y.backward(torch.zeros_like(y))
    assert torch.equal(x.grad, torch.zeros_like(x)) and encoding.params.grad.shape == (0,)
    assert_matches_twin(encoding, lambda module: [module(x), *grad(module(x).sum(), x)], 1e-6)


def test_an_eikonal_loss_through_a_fused_field(place):
    field, x = small_field(place), points(sized(place, 300, 1000), device=place).requires_grad_()
    actual, expected = (grad(eikonal(slope(module(x), x)), module.params)[0] for module in (field, Twin(field)))
    assert_close(actual.split([2048, 17_536]), expected.split([2048, 17_536]), 1e-2)


@pytest.mark.parametrize("otype", ["FullyFusedMLP", "CutlassMLP"])
def test_a_loss_on_the_jacobian(place, otype):
    network, x = tcnn.Network(3, 3, mlp(64, 2, "Tanh", otype=otype)).to(place), points(100, device=place)

    def gradient(module):
        y = module(x.requires_grad_())
        return grad(sum(slope(column, x).square().sum() for column in y.unbind(1)), module.params)

    assert_matches_twin(network, gradient, 1e-2)


@pytest.mark.parametrize("interpolation", ["Smoothstep", "Linear"])
def test_hessians_and_third_derivatives_of_a_grid(interpolation):
    encoding = tcnn.Encoding(3, grid(interpolation=interpolation), dtype=torch.float32)
    x = points(100, device=trained(encoding, encoding.params.device).params.device).requires_grad_()

    def derivatives(module):
        gradient = slope(module(x), x)
        hessian = torch.stack([slope(gradient[:, axis], x) for axis in range(3)], 1)
        return hessian, slope(hessian[:, 0, 1], x), *grad(hessian.square().mean(), module.params)

    assert_matches_twin(encoding, derivatives, 1e-4)
    assert derivatives(encoding)[0].diagonal(dim1=1, dim2=2).any() == (interpolation == "Smoothstep")


def test_the_laplacian_of_a_sine_network():
    network = tcnn.Network(2, 1, mlp(256, 3, "Sine", otype="CutlassMLP"))
    x = points(50, 2, device=network.params.device).requires_grad_()

    def laplacian(module):
        y = module(x)
        return y, sum(slope(slope(y, x)[:, axis], x)[:, axis] for axis in range(2))

    assert network.params.numel() == 139_264
    assert_matches_twin(network, laplacian, 2e-2)
