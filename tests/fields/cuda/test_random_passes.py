"""Random fields, number types and precisions, part by part against the NumPy back end."""

import numpy as np
import pytest

import cupynn as cn
from cupynn.fields.calculus.numbers import REAL, Algebra
from cupynn.fields.cuda.mlp.paths import PATHS
from cupynn.fields.request import Request
from cupynn.fields.spec.layout import build_model
from cupynn.selfcheck.passes import random_operands, training_pass
from tests.fields.cuda.compare import assert_matches_numpy, on_numpy
from tests.fields.random_models import random_model

LOW_ORDERS = [REAL, Algebra(0, 1), Algebra(3, 0), Algebra(0, 2), Algebra(0, 1), Algebra(2, 0), Algebra(4, 0)]
ALL_ORDERS = [REAL, Algebra(0, 1), Algebra(0, 3), Algebra(2, 1), Algebra(0, 2), Algebra(0, 4), Algebra(4, 2)]


def seeds(on_host, on_gpu):
    return [pytest.param(seed, marks=[pytest.mark.gpu] * (seed >= on_host)) for seed in range(on_gpu)]


def a_gain_cancels(exact):
    """A one-row layer's is one sum over that row's gradient. Near zero, it has no small relative error."""
    gains = {name: gain for name, gain in exact.items() if name.endswith(".gain") and gain.size == 1}
    return any(
        abs(gain[0]) < np.linalg.norm(exact[name.replace(".gain", ".weight")]) / 50 for name, gain in gains.items()
    )


@pytest.mark.parametrize("seed", seeds(7, 42))
def test_every_path_in_half_precision(gpu, seed):
    rng, algebra = np.random.default_rng(seed), LOW_ORDERS[seed % 7]
    model = random_model(seed, "bfloat16" if seed % 4 == 3 else "float16", kinks=False)
    request, operands = training_pass(model, algebra), random_operands(model, algebra, rng, batch=77)
    while a_gain_cancels(on_numpy(request, operands)):
        operands = random_operands(model, algebra, rng, batch=77)
    for path in PATHS:
        assert_matches_numpy(gpu, request, operands, path)


@pytest.mark.parametrize("seed", seeds(6, 42))
def test_any_parts_in_full_precision(gpu, seed):
    rng, algebra = np.random.default_rng(seed), ALL_ORDERS[seed % 7]
    model = random_model(100 + seed, "float32" if seed % 3 == 2 else "float64")
    operands = random_operands(model, algebra, rng, batch=19, real_params=False, density=0.7)
    wanted = [tuple(sorted({algebra.size - 1, *rng.integers(algebra.size, size=2).tolist()})) for _ in range(3)]
    assert_matches_numpy(gpu, Request(model, algebra, *wanted), operands)


@pytest.mark.parametrize("precision, algebra", [("float16", Algebra(3, 0)), ("float64", Algebra(0, 4))])
def test_gelu(gpu, precision, algebra):
    model = build_model(3, 2, None, cn.MLP(16, 1, "GELU", "GELU", bias=True), precision)
    operands = random_operands(model, algebra, np.random.default_rng(0), batch=37)
    operands.x[0] *= 6
    assert_matches_numpy(gpu, training_pass(model, algebra), operands)
