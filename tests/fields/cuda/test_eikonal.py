"""The eikonal step in half precision, against plain float64 autograd."""

import numpy as np
import pytest

import cupynn as cn
from cupynn.selfcheck.passes import errors, in_blocks, random_params, relative_error

torch = pytest.importorskip("torch")
from tests.fields import oracle  # noqa: E402

ACTIVATIONS = {"softplus": cn.Softplus(10), "sharp softplus": cn.Softplus(100), "tanh": "Tanh"}


def new_field(gpu, activation, interpolation="Linear"):
    grid = cn.HashGrid(n_levels=16, log2_hashmap_size=14, max_resolution=2048, interpolation=interpolation)
    return cn.Field(3, 4, grid, cn.MLP(64, 2, ACTIVATIONS[activation], bias=True), device=gpu)


def trained_field(*arguments):
    """Its finest level multiplies a tangent by about a thousand."""
    field = new_field(*arguments)
    field.params = random_params(field._model, np.random.default_rng(0))
    return field


def eikonal_step(field, x, factor):
    def loss(params):
        y, slope = field.value_and_grad(x, params)
        return factor * (cn.sum(y**2) + cn.sum((cn.linalg.norm(slope, axis=-1) - 1) ** 2)), (y, slope)

    gradient, (y, slope) = cn.grad(loss, has_aux=True)(field.params)
    return y.numpy(), slope.numpy(), gradient.numpy().astype(np.float64) / factor


def exact_step(field, x):
    where = "cuda" if torch.cuda.is_available() else "cpu"
    x, params = (
        torch.tensor(a, dtype=torch.float64, device=where, requires_grad=True) for a in (x, field.params.numpy())
    )
    y = oracle.evaluate(field._model, x, params)
    slope = oracle.gradient(y[:, 0].sum(), x)
    gradient = oracle.gradient(y.square().sum() + (slope.norm(dim=1) - 1).square().sum(), params)
    return [value.detach().cpu().numpy() for value in (y, slope, gradient)]


def assert_step_is_right(field, batch, factors=(1.0,)):
    x = np.random.default_rng(batch).random((batch, 3), np.float32)
    expected = exact_step(field, x)
    for factor in factors:
        actual = eikonal_step(field, x, factor)
        whole = list(map(relative_error, actual, expected))
        by_block = errors(in_blocks(field._model, actual[2]), in_blocks(field._model, expected[2]))
        figures = [*whole, max(by_block.values())]
        print(f"batch {batch}, loss x {factor:.0e}: y, dx, dparams, worst block", *(f"{each:.1e}" for each in figures))
        assert max(figures) < 1e-2, (whole, by_block)


@pytest.mark.parametrize("batch", [1, 255, pytest.param(100_003, marks=pytest.mark.gpu)])
@pytest.mark.parametrize("activation", ["softplus", pytest.param("tanh", marks=pytest.mark.gpu)])
def test_any_batch_and_loss_scale(gpu, activation, batch):
    assert_step_is_right(trained_field(gpu, activation), batch, (1.0, 2.0**-40, 2.0**40))


def test_an_empty_batch_has_a_zero_gradient(gpu):
    field = trained_field(gpu, "softplus")
    y, slope, gradient = eikonal_step(field, np.zeros((0, 3), np.float32), 1.0)
    assert (y.shape, slope.shape, gradient.shape) == ((0, 4), (0, 3), (field.n_params,))
    assert not gradient.any()


@pytest.mark.gpu
def test_a_sharp_softplus_on_a_smoothstep_grid(gpu):
    assert_step_is_right(trained_field(gpu, "sharp softplus", "Smoothstep"), 4099)


def test_initial_tables(gpu):
    assert_step_is_right(new_field(gpu, "softplus"), 255)
