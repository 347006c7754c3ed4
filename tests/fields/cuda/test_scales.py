"""Very large, very small and non-finite values, in 16-bit operands."""

from dataclasses import replace

import numpy as np
import pytest

import cupynn as cn
from cupynn.fields.calculus.numbers import REAL, Algebra
from cupynn.fields.cuda.mlp.paths import PATHS
from cupynn.fields.request import Request
from cupynn.fields.spec.initial import initial_params
from cupynn.fields.spec.layout import build_model
from cupynn.fields.spec.views import blocks
from cupynn.selfcheck.passes import relative_error, training_pass
from tests.fields.cuda.compare import (
    DUAL,
    GRID,
    RELU,
    SMOOTH,
    Limited,
    assert_close,
    assert_matches_numpy,
    on_kernels,
    on_numpy,
    operands_for,
)


@pytest.mark.parametrize("path", PATHS)
def test_rows_of_very_different_sizes_keep_their_own_precision(gpu, path):
    operands, request = operands_for(SMOOTH, DUAL, 601), training_pass(SMOOTH, DUAL)
    rng = np.random.default_rng(1)
    rising = 2.0 ** np.linspace(-30, 20, 601)[:, None]  # So that the sums' scale must rise again and again.
    operands.x[1] *= (2.0 ** rng.integers(-20, 20, (601, 1))).astype(np.float32)
    for part in operands.g:
        part *= (rising * 2.0 ** rng.integers(-20, 0, (601, 1))).astype(np.float32)
    expected = on_numpy(request, operands)
    actual = on_kernels(Limited(gpu, multiprocessors=1), request, operands, path)
    assert_close(actual, expected, 1e-2)
    for name in ("y[1]", "dx[0]", "dx[1]"):
        by_row = list(map(relative_error, actual[name], expected[name]))
        assert np.quantile(by_row, 0.98) < 1e-2, name


@pytest.mark.parametrize("path", PATHS)
@pytest.mark.parametrize("bad", [np.inf, np.nan])
def test_a_non_finite_cotangent_reaches_the_gradient_and_no_other_row(gpu, path, bad):
    operands, request = operands_for(RELU, DUAL, 40), training_pass(RELU, DUAL)
    clean = on_kernels(gpu, request, operands, path)
    operands.g[1][7, 1] = bad
    spoilt = on_kernels(gpu, request, operands, path)
    assert not np.isfinite(spoilt["dparams[0] layer2.weight"]).all()
    np.testing.assert_array_equal(np.delete(spoilt["dx[1]"], 7, 0), np.delete(clean["dx[1]"], 7, 0))


@pytest.mark.parametrize("path", PATHS)
def test_wild_coordinates_spoil_no_other_row(gpu, path):
    operands, request = operands_for(SMOOTH, DUAL, 40), training_pass(SMOOTH, DUAL)
    clean = on_kernels(gpu, request, operands, path)
    operands.x[0][[3, 4, 20, 21, 39]] = np.array([np.nan, np.inf, 1e30, -1e30, -np.inf])[:, None]
    wild = on_kernels(gpu, request, operands, path)
    for name in ("y[0]", "y[1]", "dx[0]", "dx[1]"):
        np.testing.assert_array_equal(*(np.delete(result[name], [3, 4, 20, 21, 39], 0) for result in (wild, clean)))


LEAKY = build_model(3, 3, GRID, cn.MLP(32, 2, "LeakyReLU", bias=True), "float16")
WIDE = build_model(3, 3, None, cn.MLP(128, 3, "Tanh", bias=True), "float16")
SMALL = build_model(3, 3, None, cn.MLP(32, 2, "Tanh", bias=True), "float16")


@pytest.mark.parametrize("path", PATHS)
@pytest.mark.parametrize(
    "model, algebra",
    [(SMOOTH, DUAL), (RELU, DUAL), (LEAKY, DUAL), (WIDE, DUAL), (SMALL, Algebra(3, 0)), (SMALL, Algebra(0, 2))],
    ids=["Softplus", "ReLU", "LeakyReLU", "wide", "Laplacian", "second order"],
)
def test_parameters_that_only_the_far_smaller_of_two_losses_reaches(gpu, model, algebra, path):
    """The real part of g is a loss on a derivative of output 0, and its top part one on the values of the others."""
    request, last = training_pass(model, algebra), f"dparams[0] layer{len(model.network.layers) - 1}.weight"
    for weight in 2.0**-50, 2.0**-20, 2.0**20, 2.0**50:
        operands = operands_for(model, algebra, 301)
        for part in operands.g[:-1]:
            part[:, 1:] = 0
        operands.g[-1] *= np.array([0, weight, weight], np.float32)
        expected = on_numpy(request, operands)
        actual = on_kernels(Limited(gpu, multiprocessors=1), request, operands, path)
        for results in actual, expected:
            results |= {f"output {index}": row for index, row in enumerate(results[last].reshape(3, -1))}
        assert_close(actual, expected, 5e-2 if model in (RELU, LEAKY) else 1e-2)  # Rounding flips a few kinks.


def coordinates_beside(encoding):
    return cn.Composite(
        [cn.Identity(n_dims_to_encode=2), replace(encoding, n_dims_to_encode=2, dims_to_encode_begin=0)]
    )


SPHERE = cn.MLP(32, 4, cn.Softplus(100), bias=True, init="sphere")  # Its weights ignore all but the coordinates.
FLAT_FIELDS = {
    "6 octaves": (coordinates_beside(cn.Frequency(6)), SPHERE),
    "12 octaves": (coordinates_beside(cn.Frequency(12)), SPHERE),
    "fine grid": (cn.HashGrid(log2_hashmap_size=6, interpolation="Smoothstep", include_input=True), SPHERE),
    "5 sigmoids": (None, cn.MLP(32, 5, "Sigmoid", bias=True)),
    "8 sigmoids": (None, cn.MLP(32, 8, "Sigmoid", bias=True)),
}


@pytest.mark.parametrize("name", FLAT_FIELDS)
def test_the_laplacian_of_a_field_far_flatter_than_its_features(gpu, name):
    x = np.random.default_rng(0).random((60, 2), np.float32)
    field, exact = (
        cn.Field(2, 1, *FLAT_FIELDS[name], kind, device=on) for kind, on in [("float16", gpu), ("float64", "cpu")]
    )
    actual, expected = (each.value_grad_laplacian(x)[2].numpy() for each in (field, exact))
    assert relative_error(actual, expected) < 1e-2


DEEP = {
    "Sigmoid": ("Sigmoid", [7, 8, 11]),
    "SiLU": ("SiLU", [14, 22]),
    "GELU": ("GELU", [14, 22]),
    "Softplus": ("Softplus", [14, 26]),
    "Squareplus": ("Squareplus", [14, 26]),
    "slow Sine": (cn.Sine(0.5), [14, 22]),
}


@pytest.mark.parametrize("algebra", [REAL, DUAL], ids=["first", "second"])
@pytest.mark.parametrize("name", DEEP)
def test_every_layer_of_a_network_that_flattens_its_gradient(gpu, name, algebra):
    """The first depth is the last in 16 bits."""
    activation, depths = DEEP[name]
    for depth in depths:
        model = build_model(3, 1, None, cn.MLP(32, depth, activation), "float16")
        request, operands = training_pass(model, algebra), operands_for(model, algebra, 77)
        operands.params[0] = initial_params(model)
        assert_matches_numpy(gpu, request, operands, "layered")


def test_normals_are_not_finite_after_an_overflow(gpu):
    """A ReLU's slope is 1 at infinity, so nothing on the way back would show it."""
    operands, request = operands_for(RELU, REAL, 40), Request(RELU, REAL, y=(0,), dx=(0,))
    for name, block in blocks(RELU).items():
        operands.params[0][block.span] *= 5000 if "grid" in name else 8.5 if name < "layer2" else 1
    expected = on_numpy(request, operands)
    for path in PATHS:
        actual = on_kernels(gpu, request, operands, path)
        overflowed = ~np.isfinite(actual["y[0]"]).all(1)
        assert 5 < overflowed.sum() < 35
        assert not np.isfinite(actual["dx[0]"][overflowed]).any()
        assert relative_error(actual["dx[0]"][~overflowed], expected["dx[0]"][~overflowed]) < 0.1


FRESH = {
    "SiLU": (GRID, cn.MLP(32, 3, "SiLU")),
    "GELU": (GRID, cn.MLP(32, 3, "GELU")),
    "deep SiLU": (GRID, cn.MLP(32, 6, "SiLU")),
    "zero biases": (GRID, cn.MLP(32, 3, "SiLU", bias=True)),
    "Tanh": (GRID, cn.MLP(32, 2, "Tanh")),
}


@pytest.mark.parametrize("path", PATHS)
@pytest.mark.parametrize("name", FRESH)
def test_every_block_on_fresh_tables(gpu, name, path):
    """They hold 1e-4, where float16 is running out of digits."""
    model = build_model(3, 1, *FRESH[name], "float16")
    operands, request = operands_for(model, REAL, 301), training_pass(model, REAL)
    operands.params[0], operands.g[0] = initial_params(model), np.full((301, 1), -2 / 301, np.float32)
    assert_close(on_kernels(gpu, request, operands, path), on_numpy(request, operands), 2e-2)


@pytest.mark.parametrize("path", ["resident", "layered"])
def test_samples_of_sound_that_float16_could_not_tell_apart(gpu, path):
    model = build_model(1, 1, None, cn.MLP(32, 2, cn.Sine(30), bias=True, init="siren"), "float16")
    operands, request = operands_for(model, REAL, 300), Request(model, REAL, y=(0,), dx=(0,))
    operands.params[0], operands.x[0] = (
        initial_params(model, init="siren"),
        np.float32(0.9 + np.arange(300)[:, None] / 48_000),
    )
    operands.params[0][: 32 * 16] *= 100
    assert_close(on_kernels(gpu, request, operands, path), on_numpy(request, operands), 1e-2)


@pytest.mark.parametrize("skips", [(), (1,)])
def test_coordinates_beside_a_grid_keep_their_digits(gpu, skips):
    """Far from the origin, float16 has steps of 1/16."""
    network = cn.MLP(32, 2, cn.Softplus(100), bias=True, skips=skips, init="sphere")
    field, exact = (
        cn.Field(3, 1, replace(GRID, include_input=True), network, kind, device=on)
        for kind, on in [("float16", gpu), ("float64", "cpu")]
    )
    for index in 0, *skips:
        reader = exact.views()[f"layer{index}.skip" if index else "layer0.weight"]
        reads_coordinates = cn.sum(reader, axis=1)  # The sphere's other weights are zero.
        exact.views()[f"layer{index}.bias"][...] -= 100 * reads_coordinates
    field.params = exact.params.numpy()
    x = 100 + np.random.default_rng(0).random((99, 3), np.float32)
    assert relative_error(field(x).numpy(), exact(x).numpy()) < 5e-3
