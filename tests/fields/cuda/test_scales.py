"""Very large, very small and non-finite values, in 16-bit operands."""

from dataclasses import replace

import numpy as np
import pytest

import cupynn as cn
from cupynn.fields import reference
from cupynn.fields.cuda.paths import PATHS
from tests.fields.cuda.compare import (
    DUAL,
    RELU,
    SMOOTH,
    Limited,
    assert_close,
    flat,
    on_kernels,
    operands_for,
    relative_error,
    training_pass,
)


@pytest.mark.parametrize("path", PATHS)
def test_rows_of_very_different_sizes_keep_their_own_precision(gpu, path):
    operands, pass_ = operands_for(SMOOTH, DUAL, 601), training_pass(SMOOTH, DUAL)
    rng = np.random.default_rng(1)
    rising = 2.0 ** np.linspace(-30, 20, 601)[:, None]  # So that the sums' scale must rise again and again.
    operands.x[1] *= (2.0 ** rng.integers(-20, 20, (601, 1))).astype(np.float32)
    for part in operands.g:
        part *= (rising * 2.0 ** rng.integers(-20, 0, (601, 1))).astype(np.float32)
    expected = flat(reference.run(pass_, operands))
    actual = on_kernels(Limited(gpu, multiprocessors=1), pass_, operands, path)
    assert_close(actual, expected, 1e-2)
    for name in ("y[1]", "dx[0]", "dx[1]"):
        by_row = list(map(relative_error, actual[name], expected[name]))
        assert np.quantile(by_row, 0.98) < 1e-2, name


@pytest.mark.parametrize("path", PATHS)
@pytest.mark.parametrize("bad", [np.inf, np.nan])
def test_a_non_finite_cotangent_reaches_the_gradient_and_no_other_row(gpu, path, bad):
    operands, pass_ = operands_for(RELU, DUAL, 40), training_pass(RELU, DUAL)
    clean = on_kernels(gpu, pass_, operands, path)
    operands.g[1][7, 1] = bad
    spoilt = on_kernels(gpu, pass_, operands, path)
    assert not np.isfinite(spoilt["dparams[0]"]).all()
    np.testing.assert_array_equal(np.delete(spoilt["dx[1]"], 7, 0), np.delete(clean["dx[1]"], 7, 0))


@pytest.mark.parametrize("path", PATHS)
def test_wild_coordinates_spoil_no_other_row(gpu, path):
    operands, pass_ = operands_for(SMOOTH, DUAL, 40), training_pass(SMOOTH, DUAL)
    clean = on_kernels(gpu, pass_, operands, path)
    operands.x[0][[3, 4, 20, 21, 39]] = np.array([np.nan, np.inf, 1e30, -1e30, -np.inf])[:, None]
    wild = on_kernels(gpu, pass_, operands, path)
    for name in ("y[0]", "y[1]", "dx[0]", "dx[1]"):
        np.testing.assert_array_equal(*(np.delete(result[name], [3, 4, 20, 21, 39], 0) for result in (wild, clean)))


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
