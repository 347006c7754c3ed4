import itertools
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext

import numpy as np
import pytest

import cupynn as cn
from cupynn.autodiff.lazy import launches as launchers
from cupynn.autodiff.lazy.fusion import deferred
from cupynn.autodiff.ops.inplace import accumulate, assign, contiguous
from tests.autodiff.checks import assert_same, check_derivatives, normal
from tests.older import standard_numpy


def on(device, *shape, seed=0):
    return cn.asarray(normal(*shape, seed=seed), device=device)


def check_loss(loss, values, gpu, launches, at_most):
    """The fused gradient of `loss(norm, *values)` against PyTorch's, and how many kernels it takes."""
    torch = pytest.importorskip("torch")
    tensors = [torch.tensor(value, requires_grad=True) for value in values]
    expected = loss(torch, *tensors)
    with deferred():
        value, gradients = cn.value_and_grad(lambda args: loss(cn, *args))(
            [cn.asarray(x, "float32", gpu) for x in values]
        )
    assert len(launches) <= at_most
    assert float(value) == pytest.approx(expected.item(), rel=1e-6)
    for gradient, wanted in zip(gradients, torch.autograd.grad(expected, tensors), strict=True):
        assert_same(gradient, wanted.float(), 1e-4, 1e-8)


def test_an_eikonal_loss_takes_five_launches(gpu, launches):
    def loss(xp, y, g):
        return xp.mean((y - 0.5) ** 2) + 0.1 * xp.mean((xp.linalg.norm(g, axis=-1) - 1) ** 2)

    check_loss(loss, [normal(1001, 16), normal(1001, 3)], gpu, launches, 5)


def test_the_gradients_of_slices_are_written_in_place(gpu, launches):
    def loss(xp, y, g):
        value, n = y[:, 0], 400
        surface = 10 * xp.mean(xp.abs(value[:n])) + 0.1 * xp.mean(xp.linalg.norm(g[:n] - 0.3, axis=1))
        return surface + 10 * xp.mean(xp.abs(value[n:] - 1)) + 0.1 * xp.mean((xp.linalg.norm(g[n:], axis=1) - 1) ** 2)

    check_loss(loss, [normal(1001, 1), normal(1001, 3)], gpu, launches, 9)


def test_overlapping_slices_and_whole_terms_add_up(gpu, launches):
    def loss(xp, x):
        return xp.sum(x[:, 0]) + xp.sum(x) * 2 + xp.sum(x[1:]) * 3 + xp.sum(x) + xp.sum(x[:3])

    check_loss(loss, [normal(7, 5)], gpu, launches, 10)


def test_fused_derivatives_to_third_order(gpu):
    def function(xp, x, w):
        hidden = xp.tanh(x @ w)[[2, 0, 2]]
        return xp.linalg.norm(hidden[:, 1:] * xp.exp(hidden[:, :1]), axis=1) / xp.mean(x * x)

    torch = pytest.importorskip("torch")
    values = [normal(3, 5), normal(5, 3)]
    check_derivatives(lambda *a: function(cn, *a), lambda *a: function(torch, *a), values, gpu, deferred, ("rfr",))


def test_interpolation_in_a_table_fuses(gpu, launches):
    def interpolate(xp, table, x):
        cell = xp.astype(xp.floor(x), np.int32)
        weights = 1 - (x - cell), x - cell
        corners = itertools.product((0, 1), repeat=2)
        return sum(weights[i][:, 0] * weights[j][:, 1] * table[cell[:, 0] + i, cell[:, 1] + j] for i, j in corners)

    table, x = normal(5, 6), np.random.default_rng(0).uniform(0, 4, (333, 2))
    with deferred():
        result = interpolate(cn, cn.asarray(table, device=gpu), cn.asarray(x, device=gpu))
    assert len(launches) <= 3
    assert_same(result, interpolate(standard_numpy, table, x), atol=1e-12)


def test_other_numbers_and_sizes_compile_nothing(gpu):
    def run(size, number):
        with deferred():
            return float(cn.mean(cn.clip(on(gpu, size, 5) * number + 2, 0, 2)))

    run(1000, 2.0)
    compiled = launchers._kernel.cache_info().misses
    for size, number in ((1, 0.0), (77, 1), (5001, -3.5)):
        assert run(size, number) == pytest.approx(np.clip(normal(size, 5) * number + 2, 0, 2).mean())
    assert launchers._kernel.cache_info().misses == compiled


def test_constants_and_unused_values_cost_nothing(gpu, launches):
    with deferred():
        cn.exp(on(gpu, 5))
        corner = (cn.ones((2**20, 2**20), dtype="float64", device=gpu) * 3)[:2, 0] + on(gpu, 2)
    assert launches == ["elementwise"]
    assert_same(corner, 3 + normal(2))


def test_a_long_chain_is_cut_into_kernels(gpu, launches):
    x = on(gpu, 9)
    with deferred():
        for _ in range(1200):
            x = -x
    assert 10 < len(launches) < 20
    assert_same(x, normal(9))


def test_many_slices_and_shifted_views_stay_bounded(gpu):
    def smooth(x):
        for _ in range(12):
            x = x[1:] + x[:-1]
        return x

    with deferred():
        assert_same(smooth(on(gpu, 20)), smooth(normal(20)))
        gradient = cn.grad(lambda x: cn.sum(cn.stack([x[i % 7] for i in range(140)])))(on(gpu, 7))
    assert_same(gradient, np.full(7, 20.0))


def test_writes_do_not_change_pending_values(gpu):
    x, old = on(gpu, 6), normal(6)
    with deferred():
        doubled = x * 2
        readers = [doubled * 2, x[::-1] * 2, doubled[1:] * 2, x[[1, 2]], cn.grad(lambda y: cn.vecdot(y[:6], x))(x)]
        assign(cn.Array(x.memory[1:], gpu), 0)
        assign(doubled, 1)
    for reader, expected in zip(readers, (4 * old, 2 * old[::-1], 4 * old[1:], old[1:3], old), strict=True):
        assert_same(reader, expected)
    assert_same(doubled, np.ones(6))


def test_lending_memory_settles_its_readers(gpu, launches):
    x = on(gpu, 6)
    with deferred():
        doubled = x * 2
        x.__dlpack__()
        assert launches == ["elementwise"]
    assert_same(doubled, 2 * normal(6))


def test_overlapping_assignments(device, mode):
    def shuffle(x, add):
        x[1:] = x[:-1]
        x[...] = x[::-1] * 2
        add(x[2:], x[:-2])
        return x

    with mode():
        result = shuffle(on(device, 2500), accumulate)
    assert_same(result, shuffle(normal(2500), np.ndarray.__iadd__))


def test_assign_broadcasts_and_casts(device):
    x = cn.zeros((2, 3), dtype="float32", device=device)
    assign(x[:, 1:], cn.asarray([7, 8], device=device))
    x[1] = [1, 2, 3]
    assert_same(x, np.float32([[0, 7, 8], [1, 2, 3]]))
    assert contiguous(x) is x and contiguous(x.T).memory.flags.c_contiguous
    with pytest.raises(ValueError, match="cannot broadcast"):
        assign(x[0], x)
    with pytest.raises(ValueError, match="broadcast or read-only"):
        assign(cn.broadcast_to(x, (2, 2, 3)), 0)


@pytest.mark.parametrize("ending", [nullcontext, lambda: pytest.raises(KeyError)])
def test_leaving_the_block_computes_what_is_alive(gpu, launches, ending):
    with ending() as expected_error, deferred():
        with deferred():
            doubled = on(gpu, 6) * 2
        assert not launches
        if expected_error is not None:
            raise KeyError
    assert launches == ["elementwise"]
    assert_same(doubled * 2, 4 * normal(6))


def test_other_threads_stay_eager(gpu, launches):
    x = on(gpu, 6)
    with deferred(), ThreadPoolExecutor(1) as pool:
        pool.submit(lambda: x * 2).result()
        assert launches == ["elementwise"]


def test_accumulating_another_dtype(device):
    total = cn.asarray([1, 2], "float32", device)
    accumulate(total, cn.asarray([0.5, 0.25], "float16", device))
    assert_same(total, np.float32([1.5, 2.25]))


def test_fused_arithmetic_rounds_like_numpy(gpu):
    a, b, c = (normal(1001, seed=seed, dtype=np.float32) for seed in range(3))
    with deferred():
        x = cn.asarray(a, device=gpu)
        result = (x * b + c) / 3 - x**2
    assert_same(result, (a * b + c) / 3 - a**2)


def random_program(xp, arrays, seed):
    """Arithmetic, views, gathers and writes on (4, 4) arrays, with intermediates dropped along the way."""
    rng = np.random.default_rng(seed)

    def overwrite(a, b):
        row = int(rng.integers(3))
        a[row : row + 2] = b[1:3]
        return a

    steps = [
        lambda a, b: a + b,
        lambda a, b: a * b[int(rng.integers(4))],
        lambda a, b: xp.where(a > b, a, 0.5),
        lambda a, b: a.T,
        lambda a, b: a[::-1],
        lambda a, b: a[rng.integers(4, size=4)],
        lambda a, b: a - xp.max(b, axis=1, keepdims=True),
        lambda a, b: xp.concat([a[:1], b[:3]]),
        lambda a, b: xp.full_like(a, 2),
        overwrite,
    ]
    for _ in range(16):
        step, first, second = rng.integers([len(steps), len(arrays), len(arrays)])
        arrays.append(steps[step](arrays[first], arrays[second]))
        if len(arrays) > 4:
            del arrays[rng.integers(4)]
    return arrays


@pytest.mark.parametrize("seed", range(5))
def test_random_programs_match_numpy(gpu, seed):
    with deferred():
        results = random_program(cn, [on(gpu, 4, 4), on(gpu, 4, 4, seed=1)], seed)
    for result, expected in zip(
        results, random_program(standard_numpy, [normal(4, 4), normal(4, 4, seed=1)], seed), strict=True
    ):
        assert_same(result, expected)


def test_a_value_that_is_used_twice_counts_once(gpu, launches):
    x = on(gpu, 7)
    expected = x.numpy()
    with deferred():
        for _ in range(30):
            x, expected = (x + x) * 0.5, (expected + expected) * 0.5
    assert len(launches) <= 2
    assert_same(x, expected)


def test_a_write_is_seen_among_thousands_of_pending_values(gpu):
    x = on(gpu, 7)
    expected = x.numpy() * 2
    with deferred():
        doubled = x * 2
        for _ in range(3000):
            x + 1
        x[...] = 0
    assert_same(doubled, expected)
