import numpy as np
import pytest

import cupynn as cn
from tests.autodiff.checks import assert_same, check_derivatives, normal


@pytest.mark.parametrize(
    ("left", "right"),
    [
        ((5,), (5,)),
        ((3, 5), (5,)),
        ((5,), (2, 5, 3)),
        ((2, 3, 5), (5, 4)),
        ((3, 5), (2, 5, 4)),
        ((2, 1, 3, 5), (3, 5, 2)),
    ],
)
def test_derivatives_to_third_order(device, left, right):
    values = [normal(*left), normal(*right, seed=1)]
    check_derivatives(lambda a, b: cn.sin(a @ b), lambda a, b: (a @ b).sin(), values, device, nestings=("rrr", "ffr"))


def check_product(device, rows, depth, columns, dtype, tolerance):
    a, b = (4 * normal(rows, depth)).astype(dtype), (4 * normal(columns, depth, seed=1)).astype(dtype)
    expected = (a.astype(float) @ b.T.astype(float)).astype(dtype)
    x, y = cn.asarray(a, device=device), cn.asarray(b, device=device)
    x_by_columns, y_by_columns = cn.asarray(a.T.copy(), device=device).T, cn.asarray(b.T.copy(), device=device)
    for result in (x @ y.T, x_by_columns @ y_by_columns, x[::-1, ::-1][::-1] @ y.T[::-1]):
        assert_same(result, expected, tolerance, tolerance * 16 * depth**0.5)


@pytest.mark.parametrize("sizes", [(1, 1, 1), (65, 17, 130), (300, 33, 3), (5, 3001, 7), (70, 1030, 2), (3, 0, 2)])
def test_odd_sizes_and_strides(device, sizes):
    check_product(device, *sizes, np.float32, 1e-5)


@pytest.mark.parametrize(("dtype", "tolerance"), [(np.float16, 1e-3), (np.int32, 0)])
def test_other_dtypes(device, dtype, tolerance):
    check_product(device, 5, 600, 7, dtype, tolerance)


def test_a_split_batch(device):
    a, b = normal(2, 3, 700), normal(2, 700, 5)
    assert_same(a @ cn.asarray(b, device=device), a @ b, atol=1e-11)


@pytest.mark.gpu
@pytest.mark.parametrize("sizes", [(100_003, 64, 65), (64, 262_145, 64), (100_003, 35, 1), (1025, 1023, 1027)])
@pytest.mark.parametrize(("dtype", "tolerance"), [(np.float32, 2e-5), (np.float64, 1e-13)])
def test_full_size(gpu, sizes, dtype, tolerance):
    check_product(gpu, *sizes, dtype, tolerance)
