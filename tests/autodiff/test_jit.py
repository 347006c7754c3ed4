"""A jitted function gives what the plain one does, on every call, and runs far less often."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import cupynn as cn
from cupynn.autodiff.capture.replay import LONGEST_TRUST
from tests.autodiff.checks import assert_same, normal

pytestmark = pytest.mark.filterwarnings("error")
CALLS = 40


def counted(function):
    runs = []

    def run(*args, **kwargs):
        runs.append(None)
        return function(*args, **kwargs)

    return run, runs


def test_replays_follow_arrays_and_numbers_and_leave_results_alone(gpu):
    function, runs = counted(lambda d, rate, *, shift: {"y": cn.sum(d["x"] * rate, 0) + shift, "x": d["x"].T, "n": 3})
    jitted, values = cn.jit(function), [normal(5, 3, seed=seed, dtype=np.float32) for seed in range(CALLS)]
    results = [jitted({"x": cn.asarray(x, device=gpu)}, i / 4, shift=float(i)) for i, x in enumerate(values)]
    for i, (result, x) in enumerate(zip(results, values, strict=True)):
        assert_same(result["y"], (x * (i / 4)).sum(0) + i, 1e-5, 1e-5)
        assert_same(result["x"], x.T)
        assert_same(result["n"], np.int64(3))
    assert len(runs) < CALLS / 3


@pytest.mark.parametrize("dtype", ["float16", "float64", "int32"])
def test_numbers_act_as_pythons_do(dtype, device):
    def function(x, t, n):
        return x * (1 - t) ** 2, x + n // 2, x * (n / 3), x * -abs(t) * (t < 0.1 + 1e-12), cn.full_like(x, n)

    jitted, x = cn.jit(function), cn.arange(5, dtype=dtype, device=device)
    for t, n in (0.3, 1), (0.7, -5), (0.1, 8):
        for actual, expected in zip(jitted(x, t, n), function(x, t, n), strict=True):
            assert_same(actual, expected.numpy(), 1e-15)
    assert jitted(x, np.float64(0.5), 1)[0].dtype == cn.float64


@pytest.mark.parametrize(
    "function",
    [
        lambda x, t, n: x * 2**-n + len([x] * n) + 10 ** (n + 16) / 1e20,
        lambda x, t, n: x * ((t > 1) + (t > 2)) + round(t) + round(t, 1) + {2.55: 1}.get(t, 2),
        lambda x, t, n: cn.asarray([t, 1, +t], device=x.device) + (x > t) + (t < x) + 2**t,
    ],
)
def test_numbers_keep_pythons_meaning_where_arrays_have_another(function, gpu):
    jitted, x = cn.jit(function), cn.arange(3.0, device=gpu)
    for t, n in [(2.55, 3), (1.25, 4)] * 4:
        assert_same(jitted(x, t, n), function(x, t, n).numpy(), 1e-6)


def test_a_number_that_is_needed_on_the_host_gets_a_graph_for_each_value(gpu):
    function, runs = counted(lambda x, n, t: x[:n] * t if n > 1 else -x)
    jitted, x = cn.jit(function), cn.ones(4, device=gpu)
    for i in range(3 * CALLS):
        n = i % 3 + 1
        assert jitted(x, n, i / 2).tolist() == ([i / 2] * n if n > 1 else [-1] * 4)
    assert len(runs) < 3 * CALLS / 2


def test_static_arguments(device):
    jitted, x = cn.jit(lambda x, how, k: how(x) * {1: 2, 2: 5}[k], static_argnums=1, static_argnames="k"), normal(3)
    for _ in range(3):
        assert_same(jitted(cn.asarray(x, device=device), cn.negative, 1), -2 * x)
        assert_same(jitted(cn.asarray(x, device=device), how=abs, k=2), 5 * abs(x))
    with pytest.raises(TypeError, match="hashable"):
        jitted(x, abs, [1])


@pytest.mark.parametrize(
    ("function", "message"),
    [(lambda x: x * float(x[0]), "read on the host"), (lambda x: x[x > 0], "size depends on the data")],
)
def test_what_a_replay_cannot_follow_is_an_error(function, message, gpu):
    jitted, x = cn.jit(function), cn.ones(3, device=gpu)
    with pytest.raises(RuntimeError, match=message):
        for _ in range(3):
            jitted(x)


def test_a_rebound_variable_is_followed_at_once_and_a_hidden_one_with_a_warning(gpu):
    scale, hidden, x = 1.0, [1.0], cn.ones((), device=gpu)
    jitted = cn.jit(cn.grad(lambda x: x * scale * hidden[0]))
    assert [float(jitted(x)) for _ in range(CALLS)] == [1] * CALLS
    scale = 2.0
    assert [float(jitted(x)) for _ in range(CALLS)] == [2] * CALLS
    hidden[0] = 3.0
    with pytest.warns(UserWarning, match="the function reads from outside has changed"):
        assert [float(jitted(x)) for _ in range(LONGEST_TRUST)][-1] == 6


def test_random_numbers_are_fresh_on_every_call(gpu):
    x, generator, host = cn.zeros((), device=gpu), cn.random.Generator(0, gpu), np.random.default_rng(0)
    jitted = cn.jit(lambda x: x + generator.uniform())
    assert len({float(jitted(x)) for _ in range(20)}) == 20
    jitted = cn.jit(lambda x: x + host.uniform())
    with pytest.warns(UserWarning, match="random numbers on the host"):
        assert len({float(jitted(x)) for _ in range(20)}) == 20


def test_writes_reach_the_callers_arrays(gpu):
    total = cn.zeros(2, device=gpu)

    @cn.jit
    def accumulate(target, x):
        target[...] += x
        total[...] += 1
        return x

    targets, one = [cn.zeros(2, device=gpu) for _ in range(3)], cn.ones(2, device=gpu)
    for at in [0, 1, 2] * 3 + [0] * 9:
        accumulate(targets[at], one * 1)
    assert [target.tolist() for target in (*targets, total)] == [[12] * 2, [3] * 2, [3] * 2, [18] * 2]
    assert accumulate(targets[0], total).tolist() == [19] * 2  # A copy of this argument would miss the write.
    _, pull = cn.vjp(lambda y: y * total, one)
    accumulate(targets[0], one * 1)
    with pytest.raises(TypeError, match="overwritten in place"):
        pull(one)


def test_writes_reach_a_numpy_argument(gpu):
    jitted, x, total = cn.jit(lambda x, total: total.__setitem__(..., total + x)), cn.ones(2, device=gpu), np.zeros(2)
    for _ in range(6):
        jitted(x, total)
    assert total.tolist() == [6, 6]


def test_a_value_that_is_stored_in_an_argument_must_be_returned(device):
    def update(state):
        state["x"] = state["x"] + 1
        return state

    state = {"x": cn.ones(2, device=device)}
    assert cn.jit(update)(state)["x"].tolist() == [2, 2]
    with pytest.warns(UserWarning, match="the caller will not see"):
        cn.jit(lambda state: update(state)["x"] * 2)(state)


def test_arrays_from_the_host_start_afresh_on_every_call(gpu):
    def function(x):
        counts = cn.asarray([1.0, 2.0, 3.0], device=gpu)
        counts[1:] = counts[1:] + x
        return counts, cn.random.Generator(5, gpu).uniform(size=3)

    jitted, x = cn.jit(function), cn.ones(2, device=gpu)
    expected = [each.tolist() for each in function(x)]
    assert all([each.tolist() for each in jitted(x)] == expected for _ in range(CALLS))


@pytest.mark.gpu
def test_so_do_those_that_another_library_writes(gpu):
    import cupy

    def function(x):
        counts = cn.asarray([1.0, 2.0], device=gpu)
        theirs = cupy.from_dlpack(counts)
        theirs += 1
        return counts * x

    jitted, x = cn.jit(function), cn.ones(2, device=gpu)
    assert all(jitted(x).tolist() == [2, 3] for _ in range(CALLS))


def test_jit_nests_with_the_other_transforms(device):
    x, cube = cn.asarray(normal(3), device=device), cn.jit(lambda x: x**3)
    for function in cn.vmap(cn.grad(cube)), cn.jit(cn.vmap(cn.grad(cube))), cn.jit(lambda x: 3 * cube(x) / x):
        for _ in range(4):
            assert_same(function(x), 3 * normal(3) ** 2, 1e-14)


@pytest.mark.parametrize("is_argument", [False, True])
def test_a_field_is_followed_through_training_and_widening(is_argument, gpu):
    field, x = cn.Field(2, 1, network=cn.MLP(16, 1), device=gpu), cn.asarray(normal(9, 2), "float32", gpu)
    jitted = cn.jit(lambda x, model=field: model(x))
    for i in range(CALLS):
        field.params = field.params * 1.01
        field._set_widened(i >= CALLS - 3)
        assert_same(jitted(x, *[field] * is_argument), field(x).numpy())


@pytest.mark.gpu
def test_threads_may_share_a_function(gpu):
    jitted, inputs = cn.jit(lambda x: 2 * x), [cn.full(3, i, device=gpu) for i in range(CALLS)]
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(jitted, inputs))
    assert [y.tolist() for y in results] == [[2 * i] * 3 for i in range(CALLS)]
