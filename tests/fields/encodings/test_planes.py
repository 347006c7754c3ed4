"""The K-Planes encoding, against `grid_sample` and on the kernels. test_reference.py has it at every order on NumPy."""

import itertools
import math
from dataclasses import replace

import numpy as np
import pytest

import cupynn as cn
from cupynn.fields.calculus.numbers import REAL, Algebra
from cupynn.fields.request import Request
from cupynn.fields.spec.layout import build_model
from cupynn.selfcheck.passes import random_operands, random_params, relative_error, training_pass
from tests.fields.cuda.compare import DUAL, GRID, assert_matches_numpy, on_kernels, operands_for


@pytest.mark.parametrize("n_dims, n_features", [(2, 3), (3, 8), (5, 2)])
def test_values_and_gradients_are_those_of_grid_sample(device, n_dims, n_features):
    torch, rng = pytest.importorskip("torch"), np.random.default_rng(0)
    field = cn.Field(n_dims, encoding=cn.Planes((2, 7, 12), n_features), precision="float32", device=device)
    field.params = random_params(field._model, rng)
    x = rng.uniform(-0.2, 1.2, (41, n_dims)).astype(np.float32)
    g = rng.normal(size=(41, field.n_output_dims)).astype(np.float32)
    points = torch.tensor(x).double().requires_grad_()
    tables = {name: torch.tensor(view.numpy()).double().requires_grad_() for name, view in field.views().items()}

    def sample(plane, pair):
        at = (2 * points[:, pair] - 1)[None, None]
        image = plane.permute(2, 0, 1)[None]
        return torch.nn.functional.grid_sample(image, at, padding_mode="border", align_corners=True)[0, :, 0].T

    pairs = list(itertools.combinations(range(n_dims), 2))
    expected = torch.cat([math.prod(map(sample, table, pairs)) for table in tables.values()], 1)
    expected.backward(torch.tensor(g).double())

    dx, dparams = cn.grad(lambda x, p: cn.sum(field(x, p) * g), (0, 1))(cn.asarray(x, device=device), field.params)
    assert relative_error(field(x).numpy(), expected.detach().numpy()) < 1e-5
    assert relative_error(dx.numpy(), points.grad.numpy()) < 1e-5
    for name, view in field.views(dparams).items():
        assert relative_error(view.numpy(), tables[name].grad.numpy()) < 1e-5


@pytest.mark.parametrize("n_dims, algebra", [(3, Algebra(0, 4)), (4, Algebra(2, 1)), (7, DUAL)])
def test_high_orders_on_the_kernels(gpu, n_dims, algebra):
    model = build_model(n_dims, None, cn.Planes((3, 6), 2), None, "float64")
    operands = random_operands(model, algebra, np.random.default_rng(0), batch=19, real_params=False)
    wanted = (0, algebra.size - 1)
    assert_matches_numpy(gpu, Request(model, algebra, wanted, wanted, wanted), operands)


@pytest.mark.parametrize("deterministic", [False, True])
def test_beside_a_grid_whose_rows_have_two_lanes(gpu, deterministic):
    nested = [cn.Identity(n_dims_to_encode=1), cn.Planes((5, 9), 4, n_dims_to_encode=3), GRID]
    model = build_model(7, 2, cn.Composite(nested), cn.MLP(16, 1, "GELU", bias=True), "float16")
    operands = replace(operands_for(model, DUAL, 301), deterministic=deterministic)
    assert_matches_numpy(gpu, training_pass(model, DUAL), operands)
    assert_matches_numpy(gpu, training_pass(model, DUAL), replace(operands, max_level=np.array([1], model.dtype)))


def test_the_border_and_beyond(gpu):
    model = build_model(3, None, cn.Planes((2, 7, 12), 8), None, "float32")
    operands = operands_for(model, REAL, 6)
    operands.x[0][:, 1] = [0, 1, -np.inf, np.inf, 3e38, 0.3]
    assert_matches_numpy(gpu, training_pass(model, REAL), operands)
    operands.x[0][5, 1] = np.nan
    y = on_kernels(gpu, Request(model, REAL, y=(0,)), operands)["y[0]"]
    assert np.isfinite(y[:5]).all() and np.isnan(y[5]).all()


@pytest.mark.parametrize("n_dims", [2, 3, 4, 7])
def test_fresh_features_have_one_size_for_any_number_of_planes(n_dims):
    field = cn.Field(n_dims, encoding=cn.Planes((8,), 4), device="cpu")
    assert 0.015 < field(np.random.default_rng(0).random((200, n_dims))).numpy().mean() < 0.05


def test_it_trains_and_is_saved(tmp_path):
    field = cn.Field(3, 1, cn.Planes((4, 8), 4), cn.MLP(16, 1, "GELU"), device="cpu")
    x = np.random.default_rng(0).random((2, 2000, 3), np.float32)
    target = np.sin(6 * x).prod(-1, keepdims=True)
    trainer = cn.Trainer(field, "L2", cn.Adam(2e-2))
    for _ in range(80):
        trainer.step(x[0], target[0])
    field.save(tmp_path / "planes.safetensors")
    loaded = cn.load(tmp_path / "planes.safetensors", device="cpu")
    assert np.array_equal(loaded(x[1]).numpy(), field(x[1]).numpy())
    assert relative_error(loaded(x[1]).numpy(), target[1]) < 0.15


@pytest.mark.parametrize(
    "n_dims, keys, message",
    [
        (1, {}, "2 to 7 inputs, got 1"),
        (8, {}, "2 to 7 inputs, got 8"),
        (3, {"resolutions": 64}, "a list of"),
        (3, {"resolutions": []}, "a list of"),
        (3, {"resolutions": [64, 1]}, "each of Planes's resolutions"),
        (3, {"resolutions": [2**16]}, "at most .* parameters"),
        (3, {"n_features": 0}, "n_features"),
    ],
)
def test_refusals(n_dims, keys, message):
    with pytest.raises(ValueError, match=message):
        cn.Field(n_dims, encoding={"otype": "Planes", **keys}, device="cpu")
