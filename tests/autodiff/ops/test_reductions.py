import gc

import numpy as np
import pytest

import cupynn as cn
from cupynn.autodiff.lazy.fusion import deferred
from tests.autodiff.checks import assert_same, check_derivatives, normal


@pytest.mark.parametrize(
    ("shape", "axis"),
    [
        ((), None),
        ((1,), 0),
        ((3, 2), ()),
        ((100_003,), None),
        ((1001, 3), -1),
        ((20_001, 3), 0),
        ((2001, 70), 0),
        ((3, 2100), 0),
        ((70, 333), 1),
        ((3, 9001), 1),
        ((5, 67, 7), 1),
        ((5, 67, 7), (0, 2)),
        ((2, 3, 4, 3, 2, 5), (0, 2, 4)),
    ],
)
def test_every_layout(device, shape, axis):
    values = normal(*shape)
    x = cn.asarray(values, device=device)
    for ours, theirs in ((x, values), (cn.flip(x).T, np.flip(values).T)):
        assert_same(cn.sum(ours, axis), np.sum(theirs, axis), atol=1e-10)
        assert_same(cn.max(ours, axis, keepdims=True), np.max(theirs, axis, keepdims=True))


@pytest.mark.parametrize("name", "sum mean prod max min var std argmax argmin any all".split())
def test_values_match_numpy(device, name):
    values = np.round(normal(5, 3, 7))
    values[1, 2, 3] = np.nan
    for axis in (None, 0, -1):
        for keepdims in (False, True):
            result = getattr(cn, name)(cn.asarray(values, device=device), axis=axis, keepdims=keepdims)
            assert_same(result, getattr(np, name)(values, axis=axis, keepdims=keepdims), 1e-12, 1e-14)


@pytest.mark.parametrize("dtype", [bool, np.int8, np.uint32])
def test_integers(device, dtype):
    values = np.random.default_rng(0).integers(-128, 0, (700, 5)).astype(dtype)
    for name in ("sum", "max", "min"):
        assert_same(getattr(cn, name)(cn.asarray(values, device=device), axis=0), getattr(np, name)(values, axis=0))


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        (lambda x: cn.sum(x, (0, 2)), lambda x: x.sum((0, 2))),
        (lambda x: cn.mean(x, 1, keepdims=True), lambda x: x.mean(1, keepdim=True)),
        (lambda x: cn.max(x, -1), lambda x: x.amax(-1)),
        (lambda x: cn.min(x), lambda x: x.amin()),
        (lambda x: cn.prod(x, 2), lambda x: x.prod(2)),
        (lambda x: cn.var(x, 1, correction=1), lambda x: x.var(1)),
        (lambda x: cn.std(x), lambda x: x.std(correction=0)),
        (lambda x: cn.linalg.norm(x, axis=1), lambda x: x.norm(dim=1)),
        (lambda x: cn.linalg.norm(x, 1, -1), lambda x: x.norm(1, -1)),
        (lambda x: cn.linalg.vector_norm(x, ord=3), lambda x: x.norm(3)),
        (lambda x: cn.linalg.norm(x, np.inf, 0), lambda x: x.abs().amax(0)),
        (lambda x: cn.vecdot(x, x[0], axis=-2), lambda x: (x * x[0]).sum(-2)),
        (lambda x: cn.linalg.cross(x[0], x[1], axis=0), lambda x: x[0].cross(x[1], dim=0)),
    ],
)
def test_derivatives_to_third_order(device, ours, theirs):
    check_derivatives(lambda x: cn.sin(ours(x)), lambda x: theirs(x).sin(), [normal(2, 3, 5)], device)


def test_ties_share_the_gradient(device):
    x = cn.asarray([[1.0, 3, 3, 3, 3], [2, 2, 0, 0, 0]], "float64", device)
    assert_same(cn.grad(lambda x: cn.sum(cn.max(x, 1)))(x), [[0, 0.25, 0.25, 0.25, 0.25], [0.5, 0.5, 0, 0, 0]])


def test_derivatives_at_zero_are_finite():
    x = cn.asarray([0.0, 0.0, 5.0], "float64", "cpu")
    assert_same(cn.jvp(cn.grad(cn.prod), (x,), (np.array([1.0, 0, 0]),))[1], [0.0, 5, 0])
    for function in (cn.linalg.norm, cn.std, lambda x: cn.linalg.norm(x, 3)):
        for _ in range(3):
            assert_same(cn.grad(function)(0 * x), np.zeros(3))
            function = lambda x, inner=function: cn.sum(cn.grad(inner)(x))  # noqa: E731


def test_float32_sums_stay_accurate(device):
    x = cn.broadcast_to(cn.full((1, 2), 0.1, device=device), (500_001, 2))
    assert_same(cn.mean(x, axis=0), np.float32([0.1, 0.1]), 1e-7)


def test_float16_does_not_overflow_on_the_way(device):
    x = cn.full(70_000, 1000, dtype="float16", device=device)
    value, gradient = cn.value_and_grad(cn.mean)(x)
    assert_same(value, np.float16(1000))
    assert_same(gradient[:3], np.full(3, 1 / 70_000, np.float16))
    assert_same(cn.linalg.norm(x[:4]), np.float16(2000))


def test_a_split_reduction_repeats_exactly(gpu):
    x = cn.asarray(normal(50_001) * np.exp(5 * normal(50_001, seed=1)), device=gpu)
    first = float(cn.sum(x))
    graph = gpu.capture(lambda: cn.sum(x))
    for scale in (1, 1, 2):
        x[...] = x * scale
        graph.replay()
        assert float(graph.result) == first * scale


def test_a_constant_is_reduced_without_memory(gpu, launches):
    with deferred():
        assert float(cn.sum(cn.full((7, 11), 2.0, device=gpu))) == 154
        gc.collect()  # A constant that is still alive at the end of the block gets memory, even if it is garbage.
    assert launches == ["reduce"]


@pytest.mark.gpu
@pytest.mark.parametrize("shape", [(2**24 + 3,), (1_000_003, 3), (262_144, 16), (4099, 4099), (3, 1_000_003)])
def test_full_size(gpu, shape):
    values = normal(*shape, dtype=np.float32) + 1
    x = cn.asarray(values, device=gpu)
    for axis in (None, 0, -1):
        assert_same(cn.mean(x * x, axis), np.mean(values * values, axis, float).astype(np.float32), 1e-6)
        assert_same(cn.min(x, axis), np.min(values, axis))


@pytest.mark.gpu
def test_more_than_two_billion_elements(gpu):
    rows = 2**21 + 1
    x = cn.ones((rows, 1), dtype="int8", device=gpu) + cn.asarray(np.arange(1025) % 3, "int8", gpu)
    assert int(cn.sum(x)) == rows * int((np.arange(1025) % 3 + 1).sum())
    assert_same(x[[rows - 1], -3:], np.int8([[3, 1, 2]]))
