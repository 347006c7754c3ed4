"""Interrupts, exhausted memory, a broken cache and threads all leave things working."""

import errno
import itertools
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

import cupynn as cn
from tests.host.device import HostGpu
from tests.runtime.test_runtime import adder
from tests.training.support import PlainLine, golden_field, line_batch, line_loss, line_trainer

PACKAGE = str(Path(cn.__file__).parent)


def assert_goes_on(trainer, seed=0, count=3):
    """From whatever weights it has, with nothing left over from earlier steps."""
    plain, steps, rng = PlainLine(), trainer.steps, np.random.default_rng(seed)
    plain.slope, plain.offset = (trainer.model[name].numpy() for name in ("slope", "offset"))
    for _ in range(count):
        batch = line_batch(rng)
        assert float(trainer.step(*batch)) == pytest.approx(plain.step(*batch), rel=1e-4)
    plain.check(trainer.model)
    assert (trainer.steps, trainer.skipped_steps) == (steps + count, 0)


def interrupted(work, calls):
    """Whether `work` got as far as that many calls of cupynn's functions, where Python would deliver a Ctrl-C."""
    counter, before = itertools.count(), sys.gettrace()

    def trace(frame, event, argument):
        if frame.f_code.co_filename.startswith(PACKAGE) and next(counter) == calls:
            raise KeyboardInterrupt

    sys.settrace(trace)
    try:
        work()
    except KeyboardInterrupt:
        return True
    finally:
        sys.settrace(before)
    return next(counter) > calls  # Python drops an exception that is raised while it closes a generator.


@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
def test_an_interrupt_anywhere_in_an_eager_step_a_capture_or_a_replay(gpu):
    batch = line_batch(np.random.default_rng(1))
    assert_goes_on(line_trainer(gpu))
    for calls in itertools.count(0, 29):
        trainer = line_trainer(gpu)
        if not interrupted(lambda trainer=trainer: [trainer.step(*batch) for _ in range(3)], calls):
            break
        assert not gpu.capturing
        assert_goes_on(trainer)
    assert calls > 1000


def add_one(gpu, kernel):
    values = gpu.zeros((32,), np.float32)
    gpu.launch(kernel, 1, values=gpu.address(values), amount=1.0)
    return gpu.download(values).tolist()


def failing(error):
    def fail(*args, **kwargs):
        raise error

    return fail


@pytest.mark.gpu
@pytest.mark.parametrize("capturing", [False, True])
def test_an_interrupt_during_a_compile(gpu, tmp_path, monkeypatch, capturing):
    kernel = adder(tmp_path, 1)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setenv("CUPY_CACHE_IN_MEMORY", "1")  # So that no earlier run's binary is found.
        patch.setattr("cupy.cuda.compiler._NVRTCProgram.compile", failing(KeyboardInterrupt))
        gpu.capture(lambda: add_one(gpu, kernel)) if capturing else add_one(gpu, kernel)
    assert add_one(gpu, kernel) == [1] * 32


@pytest.mark.gpu
def test_a_read_only_cache(gpu, tmp_path, monkeypatch):
    """Permissions do not hold for root, so the refusal is a mock. No other test compiles this kernel."""
    monkeypatch.setenv("CUPY_CACHE_IN_MEMORY", "0")
    monkeypatch.setattr(tempfile, "NamedTemporaryFile", failing(OSError(errno.EROFS, "Read-only file system")))
    with pytest.warns(UserWarning, match="Read-only file system.*set CUPY_CACHE_DIR"):
        assert add_one(gpu, adder(tmp_path, 77)) == [77] * 32


@pytest.mark.gpu
def test_a_field_survives_an_impossible_batch(gpu):
    field, x = golden_field(gpu), cn.random.uniform(size=(100, 2), device=gpu)
    expected = field(x).numpy()
    with pytest.raises(MemoryError):
        field(cn.broadcast_to(x[:1], (2**40, 2)))
    np.testing.assert_array_equal(field(x).numpy(), expected)


@pytest.mark.gpu
@pytest.mark.parametrize("earlier_steps", [0, 1], ids=["eager", "capturing"])
def test_a_trainer_survives_running_out_of_memory(gpu, earlier_steps):
    sizes = [*[1] * earlier_steps, 2**42]

    def loss(model, x, y):
        gpu.empty((sizes.pop(0) if sizes else 1,), np.uint8)
        return line_loss(model, x, y)

    trainer = line_trainer(gpu, loss)
    with pytest.raises(MemoryError):
        assert_goes_on(trainer)
    assert trainer.steps == earlier_steps
    assert_goes_on(trainer)


def test_threads_capture_and_train_side_by_side(gpu):
    def train(seed):
        device = HostGpu() if isinstance(gpu, HostGpu) else gpu  # The host's captures are not kept apart by thread.
        for _ in range(3):
            assert_goes_on(line_trainer(device), seed, count=10)

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(train, range(4)))


def test_threads_share_a_field(device):
    field, batches = golden_field(device), np.random.default_rng(0).random((16, 50, 2), np.float32)

    def gradient(x):
        return cn.grad(lambda params: cn.sum(field(x, params)))(field.params).numpy()

    expected = list(map(gradient, batches))
    with ThreadPoolExecutor(4) as pool:
        np.testing.assert_allclose(list(pool.map(gradient, batches)), expected, rtol=1e-4, atol=1e-5)


def test_wild_coordinates_in_every_kind_of_addressing_spoil_no_other_row(device):
    sizes = {"n_levels": 2, "base_resolution": 3, "n_dims_to_encode": 2, "dims_to_encode_begin": 0}
    encodings = [
        cn.DenseGrid(per_level_scale=2, interpolation="Cubic", **sizes),
        cn.TiledGrid(interpolation="Nearest", **sizes),
        cn.HashGrid(log2_hashmap_size=4, stochastic_interpolation=True, **sizes),
        cn.OneBlob(4, n_dims_to_encode=2, dims_to_encode_begin=0),
    ]
    field = cn.Field(2, None, cn.Composite(encodings), precision="float32", device=device)
    wild = list(itertools.product([np.nan, np.inf, -np.inf, 1e30, -1e30, 2.0**31, -1e9, 0.5], repeat=2))
    x = np.random.default_rng(0).random((2 * len(wild), 2), np.float32)

    def even_rows():
        y, pull = cn.vjp(field, cn.asarray(x, device=device), field.params)
        return np.hstack([y.numpy(), pull(cn.ones_like(y))[0].numpy()])[::2]

    expected = even_rows()
    x[1::2] = wild
    np.testing.assert_array_equal(even_rows(), expected)
