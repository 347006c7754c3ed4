"""The short way that `field(x)` takes for points of a known form gives what the long way does."""

import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import cupynn as cn
from cupynn.apps.bench.timing import Work, milliseconds_per_step
from cupynn.autodiff import primitives
from cupynn.runtime.discovery import gpu_problem, resolve
from tests.host.fake_driver import fake_cuda

POINTS = 0.9 * np.random.default_rng(0).random((37, 2), np.float32)


def new_field(device):
    field = cn.Field(
        2, 1, cn.HashGrid(n_levels=2, log2_hashmap_size=8), cn.MLP(16, 1, "Softplus"), "float32", device=device
    )
    field.params = np.random.default_rng(1).normal(size=field.n_params)
    return field


@pytest.fixture
def called(monkeypatch):
    """A field, the points that it has been called on, and its twin on the CPU."""
    field = new_field(resolve("cuda") if gpu_problem() is None else fake_cuda(monkeypatch)[0])
    field(x := cn.asarray(POINTS, device=field.device))
    return field, x, new_field("cpu")


def assert_close(ours, expected):
    assert (ours.shape, ours.dtype) == (expected.shape, expected.dtype)
    np.testing.assert_allclose(ours.numpy(), expected.numpy(), rtol=1e-4, atol=1e-4)


def test_it_sees_new_points_parameters_and_levels(called, monkeypatch):
    field, x, twin = called
    field(x)
    x[...] = POINTS[::-1]
    for each in field, twin:
        each.params, each.max_level = 0.5 * twin.params.numpy(), 1
    expected = twin(POINTS[::-1])
    monkeypatch.setattr(primitives, "run", None)
    assert_close(field(x), expected)


def test_a_benchmark_takes_it_as_a_users_program_does(called, monkeypatch):
    field, x, twin = called
    fewer, results, expected = x[:20], [], twin(POINTS[:20])
    work = Work(lambda: results.append(field(fewer)), field.device.synchronize)
    milliseconds_per_step(work, 2)
    monkeypatch.setattr(primitives, "run", None)
    milliseconds_per_step(work, 1)
    assert_close(results[-1], expected)


def test_other_forms_take_the_long_way(called):
    field, x, twin = called
    for _ in range(3):
        for other in x, x[::-1], x[1:], x[:, ::-1], x[0], x.astype(np.float64), x.to_device("cpu"):
            assert_close(field(other), twin(other.numpy()))
    with pytest.raises(ValueError, match="points of shape"):
        field(x[:, :1])


def test_kept_results_and_other_points_have_their_own_launches(called):
    field, x, twin = called
    points = [x, cn.asarray(POINTS[::-1], device=field.device)]
    for _ in range(3):  # The later rounds find the same addresses again.
        results = [field(points[i % 2]) for i in range(4)]
        for i, each in enumerate(results):
            assert_close(each, twin(points[i % 2].numpy()))
        del results, each


def test_a_new_thread_can_take_it(called):
    field, x, twin = called
    for _ in range(3):
        field(x)
    with ThreadPoolExecutor(1) as thread:
        assert_close(thread.submit(field, x).result(), twin(POINTS))


def test_it_follows_the_current_stream(monkeypatch):
    field, streams = new_field(gpu := fake_cuda(monkeypatch)[0]), []
    cuda, x = sys.modules[type(gpu).__module__], cn.asarray(POINTS, device=gpu)
    field(x)
    monkeypatch.setattr(cuda, "_launch_kernel", lambda *call: streams.append(call[8]))
    for stream in 0, 0, 0, 0, 7, 7, 0:
        cuda.cupy.cuda.get_current_stream().ptr = stream
        streams.clear()
        field(x)
        assert set(streams) == {stream}


@pytest.mark.parametrize("what", ["ndarray", "alloc"])
def test_it_recovers_when_an_allocation_fails(monkeypatch, what):
    field = new_field(gpu := fake_cuda(monkeypatch)[0])
    cupy, x = sys.modules[type(gpu).__module__].cupy, cn.asarray(POINTS, device=gpu)
    for _ in range(3):
        field(x)
    owner, released = cupy if what == "ndarray" else cupy.cuda, []
    allocate = getattr(owner, what)

    def when_released(*arguments):
        if not released:
            raise MemoryError
        return allocate(*arguments)

    with monkeypatch.context() as patch:
        patch.setattr(owner, what, when_released)
        patch.setattr(gpu, "release_unused", lambda: released.append(True))
        y = field(x)
    assert_close(y, new_field("cpu")(POINTS))


def test_a_copy_and_a_derivative_use_their_own_parameters(called):
    field, x, twin = called
    field(x)
    assert_close(field._bound(2 * field.params)(x), twin(POINTS, 2 * twin.params))
    gradients = [
        cn.grad(lambda params, each=each: cn.sum(each._bound(params)(x)))(each.params) for each in (field, twin)
    ]
    assert_close(*gradients)
    assert_close(field(x), twin(POINTS))


def test_a_backlog_hears_of_the_parameters(monkeypatch):
    field, asked = new_field(gpu := fake_cuda(monkeypatch)[0]), []
    for _ in range(2):
        field(x := cn.asarray(POINTS, device=gpu))
    address = gpu.address
    monkeypatch.setattr(gpu, "address", lambda memory: (asked.append(id(memory)), address(memory))[1])
    with gpu.compiling_ahead():
        field(x)
    assert id(field.params.memory) in asked
