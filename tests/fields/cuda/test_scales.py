"""Very large, very small and non-finite values, in 16-bit operands."""

import numpy as np
import pytest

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
