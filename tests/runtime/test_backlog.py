"""Launches that wait for the compiler give what immediate ones would."""

import sys
import threading

import numpy as np
import pytest

import cupynn as cn
from cupynn.runtime import backlog
from cupynn.runtime.arguments import Struct
from cupynn.runtime.device import Launch, Recurring
from tests.host.fake_driver import fake_cuda, on_host
from tests.runtime.test_runtime import adder
from tests.training.support import PlainLine, line_batch, line_loss, line_trainer


class Bench:
    """A device whose compiler is stalled, with a kernel that adds to 32 values."""

    def __init__(self, monkeypatch, folder):
        (self.gpu, self.compiler), self.kernel = fake_cuda(monkeypatch), adder(folder, 1)
        self.compiler.stall()

    def new(self, size=32):
        return self.gpu.zeros((size,), np.float32)

    def add(self, memory, amount=1.0):
        self.gpu.launch(self.kernel, 1, values=self.gpu.address(memory), amount=amount)
        return memory


@pytest.fixture
def bench(monkeypatch, tmp_path):
    bench = Bench(monkeypatch, tmp_path)
    yield bench
    bench.compiler.resume()


def eikonal_trainer(device, calls):
    def loss(field, x):
        calls.append(x.shape)
        value, slope = field.value_and_grad(x + 0.01 * cn.random.Generator(3, device).uniform(size=x.shape))
        return cn.mean(value**2) + cn.mean((cn.sum(slope**2, axis=1) - 1) ** 2)

    grid, network = cn.HashGrid(n_levels=2, log2_hashmap_size=8), cn.MLP(16, 1, "Softplus")
    field = cn.Field(2, 1, grid, network, "float32", device=device)
    return cn.Trainer(field, loss, cn.optimizers.SGD(0.1), capture=False)


def test_a_first_step_finds_all_its_kernels_before_it_waits(bench):
    x, calls = 0.9 * np.random.default_rng(0).random((37, 2), np.float32), []
    ours, numpys = eikonal_trainer(bench.gpu, calls), eikonal_trainer("cpu", [])
    for _ in range(2):
        assert float(ours.step(x)) == pytest.approx(float(numpys.step(x)), rel=1e-4)
    np.testing.assert_allclose(ours.model.params.numpy(), numpys.model.params.numpy(), atol=1e-5)
    (found,) = bench.compiler.waits
    assert {"encode", "pull_input", "pull_tables", "sgd"} <= set(found) and len(calls) == 2


def test_a_pass_asks_for_its_kernels_together(bench):
    field, x = eikonal_trainer(bench.gpu, []).model, np.zeros((37, 2), np.float32)
    field(x)  # The search for stray points is done with.
    bench.compiler.stall()
    field.value_and_grad(x)
    before, after = bench.compiler.waits
    assert "pull_input" not in before and after[-1] == "pull_input"


@pytest.mark.parametrize("transform", [cn.jit, cn.grad])
def test_the_first_call_of_a_transform_waits_once(bench, transform):
    def function(x):
        return cn.sum(x * cn.max(cn.stop_gradient(x)))

    function.__code__ = function.__code__.replace(co_name=f"new{id(bench)}")
    x = np.arange(7, dtype=np.float32)
    result = transform(function)(cn.asarray(x, device=bench.gpu))
    np.testing.assert_array_equal(on_host(result.memory), transform(function)(cn.asarray(x, device="cpu")).numpy())
    assert [len(found) > 1 for found in bench.compiler.waits] == [True]


def test_memory_that_a_waiting_launch_writes_is_not_handed_out(bench):
    with bench.gpu.compiling_ahead():
        freed = bench.add(bench.new()).data.ptr
        other = bench.new()
        assert not bench.compiler.waits
    assert not on_host(other).any() and bench.new().data.ptr == freed


def test_the_host_waits_rather_than_hold_much_memory(bench, monkeypatch):
    monkeypatch.setattr(backlog, "MOST_IDLE_BYTES", 2**23)
    with bench.gpu.compiling_ahead():
        live = [bench.add(bench.new(2**20)) for _ in range(4)]
        assert not bench.compiler.waits
        places = {bench.add(bench.new(2**20)).data.ptr for _ in range(8)}
        assert len(places) == 3 and len(bench.compiler.waits) == 1
    assert [on_host(each)[0] for each in live] == [1] * 4


def test_recurring_launches_follow_the_stream_and_wait_their_turn(bench, monkeypatch):
    cuda = sys.modules[type(bench.gpu).__module__]  # It needs CuPy, so only the fixture imports it.
    values, streams, launch = bench.new(), [], cuda._launch_kernel
    monkeypatch.setattr(cuda, "_launch_kernel", lambda *call: (streams.append(call[8]), launch(*call)))
    arguments = [(blocks, Struct(values=values.data.ptr, amount=amount)) for blocks, amount in enumerate([9.0, 2.0])]
    launches = Recurring(Launch.of(bench.kernel, *each) for each in arguments)
    with bench.gpu.compiling_ahead():
        bench.gpu.launch_all(launches)
        assert not streams
    for stream in None, None, 7, 7, None:
        bench.gpu.launch_all(launches, stream)
    assert streams == [0, 0, 0, 7, 7, 0] and on_host(values)[0] == 12


def from_another_thread(bench, values):
    thread = threading.Thread(target=bench.add, args=(values, 0.0))
    thread.start()
    thread.join()


def on_another_librarys_stream(bench, values):
    bench.gpu.launch_all([Launch.of(bench.kernel, 1, Struct(values=values.data.ptr, amount=0.0))], 0)


@pytest.mark.parametrize(
    "use",
    [
        lambda bench, values: bench.gpu.download(values),
        lambda bench, values: bench.gpu.synchronize(),
        lambda bench, values: bench.gpu.lend(values),
        from_another_thread,
        on_another_librarys_stream,
    ],
)
def test_any_other_use_of_the_device_comes_after_the_waiting_launches(bench, use):
    with bench.gpu.compiling_ahead():
        values = bench.add(bench.add(bench.new()), 2.0)
        assert not on_host(values).any()
        use(bench, values)
        assert (on_host(values) == 3).all()


def test_another_stream_waits_for_launches_that_were_made_late(bench, monkeypatch):
    """An event that was recorded while they waited does not cover them, even once the backlog has emptied itself."""
    waits = []
    with bench.gpu.compiling_ahead():
        monkeypatch.setattr(bench.gpu._backlog._stream, "synchronize", lambda: waits.append(on_host(values)[0]))
        values = bench.add(bench.new())
        bench.compiler.resume()
        bench.gpu._loader.finish()
        bench.add(values)
        assert not waits
        on_another_librarys_stream(bench, values)
        assert waits == [2]
    assert waits == [2]


@pytest.mark.parametrize("share", ["lend", "owns", "share"])
def test_no_launch_waits_on_memory_that_another_library_knows(bench, share):
    ours, shared = bench.new(), bench.new(64)
    getattr(bench.gpu, share)(shared[1:])
    with bench.gpu.compiling_ahead():
        bench.add(ours)
        bench.add(shared[32:])
        assert on_host(shared)[32] == on_host(ours)[0] == 1


def test_another_librarys_argument_does_not_hold_the_host_up(bench):
    argument = bench.gpu.share(bench.new())
    with bench.gpu.compiling_ahead([argument]):
        bench.add(argument)
        assert not bench.compiler.waits
    assert on_host(argument)[0] == 1


def test_a_step_that_is_interrupted_as_it_waits_is_finished_later(bench):
    trainer, plain, rng = line_trainer(bench.gpu, line_loss, capture=False), PlainLine(), np.random.default_rng(0)
    first, second = line_batch(rng), line_batch(rng)
    bench.compiler.fault = KeyboardInterrupt
    with pytest.raises(KeyboardInterrupt):
        trainer.step(*first)
    plain.step(*first)
    assert float(trainer.step(*second)) == pytest.approx(plain.step(*second), rel=1e-4)
    plain.check(trainer.model)
    assert trainer.steps == 2


def test_a_compile_error_drops_the_later_launches_and_no_others(bench):
    values = bench.new()
    with pytest.raises(RuntimeError, match="amuont"), bench.gpu.compiling_ahead():
        bench.add(values)
        bench.gpu.launch(bench.kernel, 1, values=bench.gpu.address(values), amuont=1.0)
        bench.add(values, 10.0)
    assert bench.gpu.download(bench.add(values, 100.0))[0] == 101


@pytest.mark.gpu
@pytest.mark.parametrize("own_stream", [False, True])
def test_cupys_own_work_inside_a_cold_call(gpu, tmp_path, monkeypatch, own_stream):
    import cupy

    monkeypatch.setenv("CUPY_CACHE_IN_MEMORY", "1")
    slow = adder(tmp_path, 1000 + own_stream)  # No other test compiles it.
    with cupy.cuda.Stream(non_blocking=True) if own_stream else cupy.cuda.Stream.null, gpu.compiling_ahead():
        kept, dropped = gpu.zeros((32,), np.float32), gpu.zeros((32,), np.float32)
        for memory in kept, dropped:
            gpu.launch(slow, 1, values=gpu.address(memory), amount=1.0)
        del memory, dropped
        theirs = cupy.zeros(32, np.float32)
        seen = cupy.asarray(cn.Array(kept, gpu)).get()
        assert seen.tolist() == [1000 + own_stream] * 32 and not theirs.get().any()


@pytest.mark.gpu
def test_a_cold_step_agrees_with_numpy(gpu, monkeypatch):
    monkeypatch.setenv("CUPY_CACHE_IN_MEMORY", "1")
    x = 0.9 * np.random.default_rng(0).random((1001, 2), np.float32)
    ours, numpys = eikonal_trainer(gpu, []), eikonal_trainer("cpu", [])
    ours.capture = True
    ours.step(x), numpys.step(x)
    np.testing.assert_allclose(ours.model.params.numpy(), numpys.model.params.numpy(), atol=1e-4)
