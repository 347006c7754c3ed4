"""`Fourier` and `Periodic`, against autograd on their formulas, and on the kernels."""

import hashlib

import numpy as np
import pytest

import cupynn as cn
from cupynn.fields.calculus.numbers import Algebra
from cupynn.fields.request import Request
from cupynn.fields.spec.layout import build_model
from cupynn.selfcheck.passes import random_operands
from tests.fields.cuda.compare import assert_matches_numpy
from tests.fields.test_orders import PARAMS, Step, X, check_chain

NETWORK = cn.MLP(20, 1, "Tanh", bias=True)
# The Identity puts the others at odd columns.
SIDE_BY_SIDE = cn.Composite(
    [cn.Identity(n_dims_to_encode=1), cn.Fourier(10, 1.5, n_dims_to_encode=3), cn.Periodic(0.3, 3, n_dims_to_encode=1)]
)
PRODUCT = cn.Composite([cn.Fourier(8, 0.5, n_dims_to_encode=3), cn.Periodic(0.7, 2)], "Product")


@pytest.mark.parametrize("bounds", [None, (-2, [1, 2, 3, 4, 5])])
@pytest.mark.parametrize("encoding", [SIDE_BY_SIDE, PRODUCT])
def test_five_derivatives(encoding, bounds):
    field = cn.Field(5, 2, encoding, NETWORK, "float64", bounds=bounds, device="cpu")
    steps = [Step("reverse", (X, PARAMS), keeps_outputs=True)] + [Step("forward", (X,))] * 4
    assert check_chain(field, "value", {}, steps, seed=0, batch=3)


@pytest.mark.parametrize(
    "encoding, algebra, precision",
    [
        (SIDE_BY_SIDE, Algebra(0, 4), "float64"),
        pytest.param(SIDE_BY_SIDE, Algebra(), "float32", marks=pytest.mark.gpu),
        pytest.param(PRODUCT, Algebra(2, 1), "float32", marks=pytest.mark.gpu),
    ],
)
def test_on_the_kernels(gpu, encoding, algebra, precision):
    model = build_model(5, None, encoding, None, precision)
    parts = tuple(range(algebra.size))
    operands = random_operands(model, algebra, np.random.default_rng(0), batch=19)
    assert_matches_numpy(gpu, Request(model, algebra, parts, parts), operands)


def test_whole_periods_change_no_bit(device):
    """0.75 is no round share of the box, so mapping x first would round."""
    field = cn.Field(1, None, cn.Periodic(0.75, 3), bounds=(-0.3, 1.1), device=device)
    x = np.arange(-24, 25)[:, None] / 64
    results = [[each.numpy() for each in field.value_and_grad(x + 0.75 * turns, output=4)] for turns in (0, -1, 4001)]
    assert np.allclose(results[0][0][:, 4:5], np.sin(2 * np.pi * 3 * x / 0.75), atol=1e-5)
    assert all(np.array_equal(*pair) for other in results[1:] for pair in zip(results[0], other, strict=True))


def matrix(*arguments):
    return build_model(4, None, cn.Fourier(*arguments), None).encoding.matrix


def test_the_matrix_is_normal_and_never_changes():
    """Files hold only its seed."""
    values = matrix(4096, 3.0)
    assert abs(values.mean()) < 0.1 and abs(values.std() - 3) < 0.1 and 0.66 < np.mean(abs(values) < 3) < 0.7
    assert hashlib.sha256(values.astype("<f4").tobytes()).hexdigest()[:16] == "2877ce5a8d3b5e64"
    assert not np.array_equal(values, matrix(4096, 3.0, 1))


@pytest.mark.parametrize(
    "n_inputs, keys, message",
    [
        (2, {"otype": "Fourier", "n_features": 7}, "even"),
        (2, {"otype": "Fourier", "scale": 0}, "scale"),
        (65, {"otype": "Fourier"}, "at most 64 inputs"),
        (9, {"otype": "Fourier", "n_features": 2048}, "at most 16,384 in one field"),
        (1, {"otype": "Periodic", "period": -1}, "period"),
        (1, {"otype": "Periodic", "n_harmonics": 0}, "n_harmonics"),
    ],
)
def test_refusals(n_inputs, keys, message):
    with pytest.raises(ValueError, match=message):
        cn.Field(n_inputs, encoding=keys, device="cpu")
