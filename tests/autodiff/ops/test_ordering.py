"""Scans, sorts and searches: past every size at which their kernels change, and at every order of derivative."""

import numpy as np
import pytest
import torch

import cupynn as cn
from tests.autodiff.checks import assert_same, check_derivatives, normal

SHAPES = [(1,), (37, 3), (3, 33), (2, 1024), (2, 2051)]


@pytest.mark.parametrize("shape", SHAPES, ids=str)
def test_scans(shape, gpu):
    values = normal(*shape)
    x = cn.asarray(values, device=gpu)
    assert_same(cn.cumsum(x, -1), values.cumsum(-1), atol=1e-11)
    assert_same(cn.cumprod(1 + x / 99, -1), (1 + values / 99).cumprod(-1), 1e-12)
    assert_same(cn.cumsum(x > 0, -1), (values > 0).cumsum(-1))


def test_a_scan_adds_float32_in_float64(device):
    values = np.abs(normal(30011, dtype=np.float32))
    assert_same(cn.cumsum(cn.asarray(values, device=device)), values.cumsum(dtype=np.float64).astype(np.float32), 2e-7)


@pytest.mark.gpu
def test_millions_of_elements():
    values = np.random.default_rng(0).integers(-1000, 1000, 3_000_017)
    x = cn.asarray(values)
    assert_same(cn.cumsum(x), values.cumsum())
    assert_same(cn.argsort(x), values.argsort(kind="stable"))
    assert_same(x[x > 0], values[values > 0])


@pytest.mark.parametrize("dtype", ["float16", "float32", "int64", "uint8"])
def test_sorts_are_stable(dtype, gpu):
    for shape in [*SHAPES[:3], (2, 65), (2, 301)]:
        values = np.round(abs(normal(*shape)) * 4).astype(dtype)
        if values.dtype.kind == "f":
            values.flat[::7], values.flat[::5] = np.nan, -0.0
        x, twin = cn.asarray(values, device=gpu), cn.asarray(values, device="cpu")
        assert_same(cn.argsort(x), values.argsort(kind="stable"))
        assert_same(cn.argsort(x, descending=True), cn.argsort(twin, descending=True).numpy())


def _interp(x, xp, fp):
    right = torch.searchsorted(xp.detach(), x.detach()).clamp(1, len(xp) - 1)
    share = ((x - xp[right - 1]) / (xp[right] - xp[right - 1])).clamp(0, 1)
    return fp[right - 1] * (1 - share) + fp[right] * share


A, WITH_ZEROS = normal(3, 5), normal(3, 5) * (np.arange(5) % 3 != 1)
COUNTS = [2, 0, 3]
CASES = {
    "cumsum": (lambda x: cn.cumsum(x, 0) ** 3, lambda x: x.cumsum(0) ** 3, A),
    "cumprod": (lambda x: cn.cumprod(x, 1), lambda x: x.cumprod(1), A),
    "cumprod at zeros": (
        lambda x: cn.cumprod(x, 1)[:, -1],
        lambda x: x[:, 0] * x[:, 1] * x[:, 2] * x[:, 3] * x[:, 4],
        WITH_ZEROS,
    ),
    "sort": (lambda x: cn.sort(x, 0) ** 3, lambda x: x.sort(0).values ** 3, A),
    "median": (lambda x: cn.median(x**3, 1), lambda x: (x**3).median(1).values, A),
    "unique": (lambda x: cn.unique(x) ** 3, lambda x: x.flatten().sort().values ** 3, A),
    "mask": (lambda x: x[x > 0] ** 3, lambda x: x[x > 0] ** 3, A),
    "roll": (lambda x: cn.roll(x, 2, 1) * x**2, lambda x: x.roll(2, 1) * x**2, A),
    "tile": (lambda x: cn.tile(x**3, (2, 2)), lambda x: (x**3).tile(2, 2), A),
    "repeat": (lambda x: cn.repeat(x**3, COUNTS, 0), lambda x: (x**3).repeat_interleave(torch.tensor(COUNTS), 0), A),
    "pad": (lambda x: cn.pad(x**3, 1), lambda x: torch.nn.functional.pad(x**3, (1, 1, 1, 1)), A),
    "diff": (lambda x: cn.diff(x) ** 3, lambda x: x.diff() ** 3, A),
    "einsum": (lambda x: cn.einsum("ij,kj,kl", x, x, x), lambda x: torch.einsum("ij,kj,kl", x, x, x), A),
    "softmax": (cn.softmax, lambda x: x.softmax(-1), A),
    "logsumexp": (lambda x: cn.logsumexp(x, 0), lambda x: x.logsumexp(0), A),
    "erf": (cn.erf, torch.erf, A),
    "exp2 and cbrt": (lambda x: cn.cbrt(cn.exp2(x)), lambda x: torch.exp2(x / 3), A),
    "copysign": (lambda x: cn.copysign(x**3, x[::-1]), lambda x: torch.copysign(x**3, x.flip(0)), A),
    "interp": (cn.interp, _interp, 2 * normal(9), np.sort(normal(5)), normal(5, seed=1)),
}


@pytest.mark.parametrize("name", CASES)
def test_derivatives(name):
    ours, theirs, *values = CASES[name]
    check_derivatives(ours, theirs, values, "cpu")


@pytest.mark.parametrize("name", ["cumsum", "sort", "mask"])
def test_derivatives_by_kernels(name, gpu, mode):
    ours, theirs, *values = CASES[name]
    check_derivatives(ours, theirs, values, gpu, mode, nestings=["r", "f"])
