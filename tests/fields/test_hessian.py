"""`value_grad_hessian` and training on it, against float64 autograd on the formulas."""

import numpy as np
import pytest

import cupynn as cn
from cupynn.selfcheck.passes import random_params, random_points, relative_error

torch = pytest.importorskip("torch")
from cupynn.torch import Field as Module  # noqa: E402
from tests.fields import oracle  # noqa: E402

GRID = cn.HashGrid(n_levels=2, base_resolution=3, log2_hashmap_size=5, interpolation="Cubic")
NETWORK = cn.MLP(20, 2, "Tanh", bias=True)


def trained(field, batch):
    rng = np.random.default_rng(0)
    field.params = random_params(field._model, rng)
    return random_points(field._model, rng, batch)


def expected(model, x, params, output, max_level=None):
    y = oracle.evaluate(model, x, params, max_level)
    grad = oracle.gradient(y[:, output].sum(), x)
    return y, grad, torch.stack([oracle.gradient(column.sum(), x) for column in grad.unbind(1)], 1)


def leaves(*arrays):
    return [torch.tensor(np.asarray(each), dtype=torch.float64, requires_grad=True) for each in arrays]


def loss(y, grad, hessian):
    return (y * y).mean() + (grad * grad).mean() + (hessian * hessian).mean() + hessian[:, 0, -1].mean()


def assert_close(actual, wanted, tolerance):
    for ours, theirs in zip(actual, wanted, strict=True):
        ours = ours.detach().cpu() if torch.is_tensor(ours) else ours
        assert tuple(ours.shape) == theirs.shape
        assert relative_error(ours.numpy(), theirs.detach().numpy()) < tolerance


def check_training(field, tolerance):
    x = trained(field, 37)
    points, params = leaves(x, field.params)
    wanted = expected(field._model, points, params, 1)
    actual = field.value_grad_hessian(x, output=1)
    assert_close(actual, wanted, tolerance)
    assert np.array_equal(actual[2].numpy(), actual[2].numpy().swapaxes(1, 2))
    gradients = cn.grad(lambda x, p: loss(*field.value_grad_hessian(x, p, output=1)), (0, 1))
    actual = gradients(cn.asarray(x, device=field.device), field.params)
    assert_close(actual, torch.autograd.grad(loss(*wanted), (points, params)), tolerance)


@pytest.mark.parametrize("n_inputs, encoding", [(1, None), (2, GRID), (3, GRID), (5, cn.Frequency(2))])
def test_values_and_training(n_inputs, encoding):
    check_training(cn.Field(n_inputs, 2, encoding, NETWORK, "float64", device="cpu"), 1e-10)


@pytest.mark.gpu
@pytest.mark.parametrize("precision, tolerance", [("float16", 1e-2), ("float32", 1e-4), ("float64", 1e-10)])
def test_values_and_training_on_the_kernels(gpu, precision, tolerance):
    check_training(cn.Field(3, 2, GRID, NETWORK, precision, device=gpu), tolerance)


def test_every_output_with_a_count_and_levels_for_each_point():
    field = cn.Field(2, 3, GRID, NETWORK, "float64", device="cpu")
    x, levels = trained(field, 15), np.linspace(0.5, 2, 15)
    y, *by_output = zip(*[expected(field._model, *leaves(x, field.params), o, levels) for o in range(3)], strict=True)
    wanted = [y[0].detach(), *[torch.stack(each, 1).detach() for each in by_output]]
    x[11:] = np.nan
    for each in wanted:
        each[11:] = 0
    actual = field.value_grad_hessian(x.reshape(3, 5, 2), output=None, count=11, max_level=levels.reshape(3, 5))
    assert_close(actual, [each.reshape(3, 5, *each.shape[1:]) for each in wanted], 1e-10)
    assert field.value_grad_hessian(x[:3], count=2**31 - 1)[2].numpy().all()
    assert field.value_grad_hessian(x[:0])[2].shape == (0, 2, 2)
    assert field.value_grad_hessian(x[0])[2].shape == (2, 2)


def test_a_module_trains_on_two_more_derivatives_of_it():
    module = Module(2, 1, None, NETWORK, "float64")
    field = cn.Field(2, 1, None, NETWORK, "float64", device="cpu")
    points, params = leaves(trained(field, 7), field.params)

    def fifth_order(hessian):
        third = oracle.gradient(hessian[:, 0, 1].sum(), points)
        return torch.autograd.grad(oracle.gradient(third[:, 0].sum(), points).square().sum(), params)

    actual = module.value_grad_hessian(points.to(module.device), params.to(module.device), count=9)
    wanted = expected(field._model, points, params, 0)
    assert_close([*actual, *fifth_order(actual[2])], [*wanted, *fifth_order(wanted[2])], 1e-10)
