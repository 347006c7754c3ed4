import numpy as np
import pytest
from scipy import stats

import cupynn as cn
from cupynn.autodiff.lazy.fusion import deferred
from cupynn.autodiff.ops import philox
from tests.autodiff.checks import assert_same


def test_philox_gives_its_published_answer():
    assert philox.words(0, 0, 1).tolist() == [0x6627E8D5, 0xE169C58D, 0xBC57AC4C, 0x9B00DBD8]


def draws(device, size):
    generator = cn.random.Generator(2**63 + 12345, device)
    generator.state[1] = 2**32 - 2  # The counter is about to carry into its second word.
    exact = [
        generator.uniform(-1, 2.3, size),
        generator.uniform(size=(3, 1), dtype="float16"),
        generator.uniform(size=size, dtype="float64"),
        generator.integers(-5, 1000, size),
        generator.integers(2**64, size=3, dtype="uint64"),
        generator.integers(7),
    ]
    close = [generator.normal(1, 2, size), generator.normal(size=size, dtype="float64")]
    return [*exact, generator.state], close


@pytest.mark.parametrize("size", [9001, pytest.param(3_000_001, marks=pytest.mark.gpu)])
def test_both_back_ends_draw_the_same_stream(gpu, size):
    (exact, close), (host_exact, host_close) = draws(gpu, size), draws("cpu", size)
    for ours, expected in zip(exact, host_exact, strict=True):
        np.testing.assert_array_equal(ours.numpy(), expected.numpy(), strict=True)
    for ours, expected in zip(close, host_close, strict=True):
        assert_same(ours, expected, atol=2e-5)


def test_distributions():
    generator = cn.random.Generator(1, "cpu")
    assert stats.kstest(generator.uniform(2, 5, 50_000).numpy(), "uniform", (2, 3)).pvalue > 0.01
    for dtype in ("float32", "float64"):
        values = generator.normal(1, 3, (25_000, 2), dtype=dtype).numpy()
        assert stats.kstest(values.ravel(), stats.norm(1, 3).cdf).pvalue > 0.01
        assert abs(np.corrcoef(values.T)[0, 1]) < 0.02
    counts = np.bincount(generator.integers(3, 10, 50_000).numpy() - 3)
    assert len(counts) == 7 and stats.chisquare(counts).pvalue > 0.01


def test_uniform_never_reaches_its_upper_bound(device):
    assert cn.random.Generator(0, device).uniform(1, 1.002, 1000, dtype="float16").numpy().max() < np.float16(1.002)


def test_replays_draw_fresh_numbers_and_follow_the_seed(gpu):
    cn.random.seed(5)
    expected = [cn.random.uniform(size=5, device=gpu).numpy() for _ in range(3)]
    assert len({*np.ravel(expected)}) == 15
    graph = gpu.capture(lambda: cn.random.uniform(size=5, device=gpu))
    cn.random.seed(5)
    for values in expected:
        graph.replay()
        assert_same(graph.result, values)


def test_the_state_can_be_saved_and_restored(device):
    generator = cn.random.Generator(3, device)
    with deferred():
        saved = generator.state + 0
        first = generator.uniform(size=5)
    generator.state[...] = saved
    assert_same(generator.uniform(size=5), first)


def test_array_parameters_broadcast_and_differentiate():
    scale = cn.asarray([1.0, 2.0], device="cpu")
    gradient = cn.grad(lambda scale: cn.sum(cn.random.Generator(0, "cpu").normal(5, scale, (3, 2))))(scale)
    assert_same(gradient, cn.random.Generator(0, "cpu").normal(size=(3, 2)).numpy().sum(0), 1e-6)
    values = cn.random.uniform([0, 10], scale + [0, 10], (100, 2)).numpy()
    assert (values >= [0, 10]).all() and (values <= [1, 12]).all()


@pytest.mark.parametrize(
    ("draw", "error"),
    [
        (lambda g: g.uniform(1, 0), ValueError),
        (lambda g: g.uniform(0, np.inf), ValueError),
        (lambda g: g.uniform((100, 3)), ValueError),
        (lambda g: g.normal((100, 3)), ValueError),
        (lambda g: g.uniform(dtype=int), TypeError),
        (lambda g: g.normal(0, -1), ValueError),
        (lambda g: g.integers(0), ValueError),
        (lambda g: g.integers(300, dtype="uint8"), ValueError),
        (lambda g: g.integers(2.5), TypeError),
        (lambda g: cn.random.Generator(-1), ValueError),
    ],
)
def test_bad_arguments(draw, error):
    with pytest.raises(error):
        draw(cn.random.Generator(0, "cpu"))
