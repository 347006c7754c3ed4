"""Streams, graphs, memory and devices: what only a real GPU shows."""

import gc
import os
import subprocess
import sys
import threading

import pytest
import torch
from torch.autograd import grad

import cupynn as cn
from cupynn.torch import queries, wrap
from tests.torch_bridge.support import assert_close, eikonal, points, slope, smooth_field

pytestmark = pytest.mark.gpu

SLEEP_CYCLES = 10**8  # Tens of milliseconds, so that work on any other stream would run first.


@pytest.fixture
def field(cuda):
    return smooth_field(cuda, "float16")


def step(field, x):
    """Every kind of pass. The results are detached, so that no node outlives the stream that it was made on."""
    x = x.detach().requires_grad_()
    y = field(x)
    loss = y.square().mean() + eikonal(slope(y[:, 0], x)) + eikonal(field.value_and_grad(x, output=1)[1])
    return [y.detach(), *grad(loss, (x, field.params))]


def on_a_busy_side_stream(compute, x):
    late, side = torch.zeros_like(x), torch.cuda.Stream()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        torch.cuda._sleep(SLEEP_CYCLES)
        results = compute(late.copy_(x))
    side.synchronize()
    return results


@pytest.mark.parametrize("threads", [True, False], ids=["autograd's thread", "this thread"])
def test_a_side_stream(field, cuda, threads):
    x = points(1000, device=cuda)
    expected = step(field, x)
    with torch.autograd.set_multithreading_enabled(threads):
        assert_close(on_a_busy_side_stream(lambda late: step(field, late), x), expected, 1e-4)


@pytest.mark.filterwarnings("ignore:The AccumulateGrad node's stream")
def test_backward_runs_on_the_stream_of_the_forward_pass(field, cuda):
    x = points(1000, device=cuda)
    expected = grad(field(x).sum(), field.params)

    def forward(late):
        y = field(late)
        y.register_hook(lambda cotangent: (torch.cuda._sleep(SLEEP_CYCLES), cotangent + 1)[1])
        return y

    y = on_a_busy_side_stream(forward, x)
    assert_close(grad(y, field.params, torch.zeros_like(y)), expected, 1e-4)


def test_a_wrapped_function_on_a_side_stream(cuda):
    function, x = wrap(lambda a: cn.sum(cn.sin(a) ** 2)), points(1000, device=cuda)

    def gradient(z):
        return grad(function(z.requires_grad_()), z)[0]

    gradient(x.clone())  # Compiles, which would outlast the sleep.
    assert_close(on_a_busy_side_stream(gradient, x), torch.sin(2 * x), 1e-5)


def test_replays_of_a_graph_see_new_points_parameters_and_max_level(field, cuda):
    x, graph = points(1000, device=cuda), torch.cuda.CUDAGraph()
    on_a_busy_side_stream(lambda late: step(field, late), x)
    queries._one_hots.clear()
    with torch.cuda.graph(graph):
        results = step(field, x)
    for seed, max_level in (1, 2), (2, 1), (3, 1.25):
        x.copy_(points(1000, device=cuda, seed=seed))
        field.params.data.mul_(0.9)
        field.max_level = max_level
        expected = step(field, x)
        graph.replay()
        assert_close(results, expected, 1e-4)


def test_a_wrapped_function_refuses_capture(cuda):
    x = points(10, device=cuda)
    with torch.cuda.graph(torch.cuda.CUDAGraph()), pytest.raises(RuntimeError, match="cannot capture"):
        wrap(cn.sin)(x + 1)


@pytest.mark.filterwarnings("ignore:Synchronization debug mode")
def test_the_host_never_waits(field, cuda):
    x = points(1000, device=cuda)
    step(field, x)
    queries._one_hots.clear()
    torch.cuda.set_sync_debug_mode("error")
    try:
        # The debug mode sees only PyTorch's own waits. CuPy's would let this event pass.
        torch.cuda._sleep(20 * SLEEP_CYCLES)
        slept = torch.cuda.current_stream().record_event()
        step(field, x)
        assert not slept.query()
        field.max_level = 1
    finally:
        torch.cuda.set_sync_debug_mode("default")


def test_all_memory_is_torchs_and_comes_back(field, cuda):
    cupy, x = pytest.importorskip("cupy"), points(100_003, device=cuda)

    def allocated():
        torch.ones(1, device=cuda, requires_grad=True).sum().backward()  # Autograd's thread drops its last task late.
        gc.collect()
        return torch.cuda.memory_stats()["requested_bytes.all.current"] // 1024

    step(field, x)
    before, pool = allocated(), cupy.cuda.MemoryPool()
    cupy.cuda.set_allocator(pool.malloc)
    try:
        step(field, x)
    finally:
        cupy.cuda.set_allocator(cupy.get_default_memory_pool().malloc)
    assert pool.total_bytes() == 0
    assert abs(allocated() - before) <= 1


def test_strided_points_and_broadcast_cotangents_are_not_copied(field, cuda):
    x = points(1000, 7, device=cuda)[1:, 2:5].requires_grad_()
    cotangent = torch.ones(1, 1, device=cuda).expand(999, 2)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        grad(field(x), (x, field.params), cotangent)
    names = {event.name for event in profile.events()}
    assert "PrimitiveCallBackward" in names and "aten::copy_" not in names


def test_a_new_thread(field, cuda):
    x, results = points(1000, device=cuda), []
    expected = step(field, x)
    thread = threading.Thread(target=lambda: results.extend(step(field, x)))
    thread.start()
    thread.join()
    assert_close(results, expected, 1e-4)


def test_a_module_saved_on_a_gpu_runs_in_a_process_without_one(field, cuda, tmp_path):
    x, path = points(100, device=cuda), tmp_path / "saved.pt"
    torch.save((field, x), path)
    script = """
import sys, torch
assert not torch.cuda.is_available()
field, x = torch.load(sys.argv[1], map_location="cpu", weights_only=False)
torch.save(field(x).detach(), sys.argv[1])
"""
    subprocess.run([sys.executable, "-c", script, path], env={**os.environ, "CUDA_VISIBLE_DEVICES": ""}, check=True)
    assert_close(torch.load(path), field(x), 1e-2)


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_a_device_that_is_not_the_current_one(field, cuda):
    x, other = points(1000, device=cuda), torch.device("cuda", 1 - min(cuda.index, 1))
    expected = step(field, x)
    results = step(field.to(other), x.to(other))
    assert {part.device for part in results} == {other} and torch.cuda.current_device() == cuda.index
    assert_close(results, expected, 1e-2)
