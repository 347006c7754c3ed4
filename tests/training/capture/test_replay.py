"""When steps are recorded, and that a replay never differs from running the loss again."""

import dataclasses
import functools
import gc
import weakref
from collections import namedtuple

import numpy as np
import pytest

import cupynn as cn
from cupynn.autodiff.capture.replay import MAX_SIGNATURES
from cupynn.runtime.device import CPU, CaptureError
from tests.training.support import PlainLine, golden_field, line_batch, line_loss, line_trainer


class Watched:
    """A trainer beside its twin in plain NumPy. `runs` says for each run of the loss whether it was being recorded."""

    def __init__(self, gpu):
        self.gpu, self.rng, self.plain = gpu, np.random.default_rng(0), PlainLine()
        runs = self.runs = []

        def loss(*args):
            runs.append(gpu.capturing)
            return line_loss(*args)

        self.trainer = line_trainer(gpu, loss)

    def batch(self, count=7):
        return [cn.asarray(values, device=self.gpu) for values in line_batch(self.rng, count)]

    def step(self, *args):
        assert float(self.trainer.step(*args)) == pytest.approx(self.plain.step(*args), rel=1e-4)

    def recordings(self):
        return [known.recording for known in self.trainer._replayer.signatures.values() if known.recording]


def test_a_step_that_recurs_is_recorded_ever_more_seldom(gpu):
    watched = Watched(gpu)
    ran = []
    for step in range(150):
        before = len(watched.runs)
        watched.step(*watched.batch(), 1 / (1 + step))
        ran += [step] * (len(watched.runs) - before)
    assert ran == [0, 1, 2, 3, 4, 7, 13, 25, 49, 97, 145] and watched.runs == [False] + [True] * 10


def test_arrays_that_stay_put_are_read_in_place_and_never_written(gpu):
    watched = Watched(gpu)
    x, y = watched.batch()
    for _ in range(3):
        watched.step(x, watched.batch()[1])
        x[...] = watched.batch()[0]
    assert [recording.steady for recording in watched.recordings()] == [[True, False]]
    kept = x.numpy()
    for _ in range(3):
        watched.step(watched.batch()[0], y)
    np.testing.assert_array_equal(x.numpy(), kept)
    assert [recording.steady for recording in watched.recordings()] == [[False, True]]


def test_another_view_of_the_same_address_is_another_array(gpu):
    watched = Watched(gpu)
    x, y = watched.batch(2)
    for view in x, x, x, x.T, x.T, x:
        watched.step(view, y)


def test_a_batch_that_changes_now_and_then_is_not_recorded_again_and_again(gpu):
    watched, recordings = Watched(gpu), set()
    for _ in range(8):
        batch = watched.batch()
        for _ in range(3):
            watched.step(*batch)
            recordings.update(watched.recordings())
    assert len(recordings) == 2


def test_ever_changing_sizes_stay_eager_and_hold_nothing(gpu):
    watched = Watched(gpu)
    for count in [5, 5, *range(6, 6 + MAX_SIGNATURES), 5]:
        batch = watched.batch(count)
        watched.step(*batch)
    assert watched.runs.count(True) == 1 and not watched.recordings()
    assert len(watched.trainer._replayer.signatures) == MAX_SIGNATURES
    memory = weakref.ref(batch.pop().memory)
    gpu.synchronize()
    assert memory() is None


def test_recordings_that_go_to_waste_become_rare(gpu):
    watched = Watched(gpu)
    for count in watched.rng.integers(5, 9 + MAX_SIGNATURES, 100):
        watched.step(*watched.batch(count))
    assert watched.runs.count(True) <= 2 * MAX_SIGNATURES


def test_dropping_a_trainer_frees_its_graphs_at_once(gpu):
    watched = Watched(gpu)
    for _ in range(2):
        watched.step(*watched.batch())
    recording = weakref.ref(watched.recordings()[0])
    gc.disable()
    try:
        del watched
        assert recording() is None
    finally:
        gc.enable()


def test_structures_numbers_and_constants(device):
    Pair = namedtuple("Pair", "scale index")

    def loss(value, batch, *, double):
        pair, table = batch["pair"], batch["more"][0]
        assert isinstance(pair.scale, cn.Array) and batch["more"][1:] == [None, "name"]
        return value * pair.scale * table[pair.index] * (2 if double else 1)

    value = cn.zeros((), device=device)
    trainer, table, expected = cn.Trainer(value, loss, cn.optimizers.SGD(1.0, 0)), np.float32([1, 10, 100]), 0
    for step in range(9):
        scale = np.float32(step) if step % 2 else float(step)
        trainer.step({"pair": Pair(scale, step % 3), "more": [table, None, "name"]}, double=step > 4)
        expected -= step * table[step % 3] * (2 if step > 4 else 1)
        assert float(value) == expected


def test_copied_arguments_of_any_type_length_and_alignment(gpu):
    rng = np.random.default_rng(0)
    trainer = cn.Trainer(
        cn.ones((), dtype=np.float64, device=gpu),
        lambda value, arrays: value * sum(cn.sum(array.astype(np.float64)) for array in arrays),
        cn.optimizers.SGD(0.0),
    )
    kinds = [
        (np.uint8, 70_001, 1),
        (np.uint8, 23, 1),
        (np.float16, 9, 1),
        (np.int32, 0, 1),
        (np.float32, 6, 1),
        (np.int32, 5, 2),
    ]
    for start in range(6):
        values = [(rng.integers(0, 99, start + count * step).astype(dtype), step) for dtype, count, step in kinds]
        arrays = [cn.asarray(each, device=gpu)[start::step] for each, step in values]
        assert float(trainer.step(arrays)) == sum(each[start::step].sum(dtype=float) for each, step in values)


def test_many_numbers(gpu):
    value = cn.zeros((), dtype=np.float64, device=gpu)
    trainer = cn.Trainer(value, lambda value, numbers: value * numbers[0] * numbers[-1], cn.optimizers.SGD(1.0, 0))
    for step in range(4):
        trainer.step([0.1 * step] * 20 + [3.0**step])
    assert float(value) == pytest.approx(-0.1 * (3 + 18 + 81), rel=1e-14)


def test_replays_draw_fresh_numbers_and_follow_max_level(gpu):
    def loss(field):
        return cn.mean(field(cn.random.uniform(size=(33, 2), device=field.device)) ** 2)

    histories = []
    for device in gpu, CPU:
        cn.random.seed(1)
        field = golden_field(device)
        field.params = np.random.default_rng(0).uniform(-1, 1, field.n_params)
        trainer = cn.Trainer(field, loss, cn.optimizers.SGD(0.0))
        first = trainer.fit(4, progress=False)
        field.max_level = 0.75
        histories.append([*first, *trainer.fit(2, progress=False)])
    np.testing.assert_allclose(*histories, rtol=1e-5)
    assert len(set(histories[0])) == 6


def test_a_host_read_is_refused_and_the_trainer_goes_on(gpu):
    def loss(model, x, y, curious=False):
        value = line_loss(model, x, y)
        return value if not curious or value > 0 else -value

    trainer, plain, batch = line_trainer(gpu, loss), PlainLine(), line_batch(np.random.default_rng(0))
    trainer.step(*batch, True)
    with pytest.raises(CaptureError, match="capture=False"):
        trainer.step(*batch, True)
    for _ in range(3):
        trainer.step(*batch)
    trainer.capture = False
    trainer.step(*batch, True)
    for _ in range(5):
        plain.step(*batch)
    plain.check(trainer.model)
    assert trainer.steps == 5


SCALE = 1.0


class Scaled:
    scale, calls = 1.0, 0

    def __call__(self, value):
        return value * self.scale


@pytest.mark.parametrize("kind", ["closure", "global", "attribute", "object", "called", "dict"])
def test_rebinding_what_the_loss_reads_takes_effect(gpu, kind, monkeypatch):
    scale, scaled, options = 1.0, Scaled(), {"scale": 1.0}
    loss = {
        "closure": lambda value: value * scale,
        "global": lambda value: value * SCALE,
        "attribute": scaled,
        "object": lambda value: value * scaled.scale,
        "called": lambda value: scaled.apply(value),
        "dict": lambda value: value * options["scale"],
    }[kind]
    value = cn.zeros((), device=gpu)
    trainer = cn.Trainer(value, loss, cn.optimizers.SGD(1.0, 0))
    for step in range(8):
        scale = scaled.scale = options["scale"] = float(1 + 9 * (step >= 3))
        monkeypatch.setitem(globals(), "SCALE", scale)
        if step in (0, 3):  # It does not exist yet when the trainer is made.
            scaled.apply = functools.partial(cn.multiply, scale)
        scaled.calls += 1
        trainer.step()
    assert float(value) == -53
    assert next(iter(trainer._replayer.signatures.values())).recording


def test_a_loss_that_counts_its_own_calls_stays_eager(gpu):
    calls = 0

    def loss(value):
        nonlocal calls
        calls += 1
        return value * calls

    trainer = cn.Trainer(cn.ones((), device=gpu), loss, cn.optimizers.SGD(0.0))
    with pytest.warns(UserWarning, match="changes at every step"):
        assert trainer.fit(40, progress=False).tolist() == list(range(1, 41))


@pytest.mark.parametrize("kind", ["legacy", "generator"])
def test_random_numbers_from_the_host_are_not_frozen(gpu, kind):
    source = np.random if kind == "legacy" else np.random.default_rng(0)
    trainer = cn.Trainer(cn.ones((), device=gpu), lambda value: value * source.random(), cn.optimizers.SGD(0.0))
    with pytest.warns(UserWarning, match="random numbers on the host"):
        assert len(set(trainer.fit(5, progress=False))) == 5


def test_an_object_that_may_change_is_not_frozen(gpu):
    options = dataclasses.make_dataclass("Options", ["scale"])(1.0)
    trainer = cn.Trainer(cn.ones((), device=gpu), lambda value, given: value * given.scale, cn.optimizers.SGD(0.0))
    with pytest.warns(UserWarning, match="argument of type Options") as caught:
        for options.scale in 1.0, 2.0, 3.0, 4.0:
            assert float(trainer.step(options)) == options.scale
    assert caught[0].filename == __file__


def test_a_loss_cannot_use_its_trainer(device):
    trainer = cn.Trainer(cn.ones((), device=device), lambda value: value * trainer.steps)
    with pytest.raises(RuntimeError, match="a loss cannot use its trainer"):
        trainer.step()
    assert trainer.steps == 0


@pytest.mark.gpu
def test_memory_levels_off_with_random_batch_sizes(gpu):
    import cupy

    field = cn.Field(3, 4, cn.HashGrid(log2_hashmap_size=15), cn.MLP(n_neurons=64, n_hidden_layers=1), device=gpu)
    trainer, rng = cn.Trainer(field, "L2", cn.Adam(1e-2)), np.random.default_rng(0)
    x, target = cn.random.uniform(size=(2**18, 3), device=gpu), cn.random.uniform(size=(2**18, 4), device=gpu)
    used = []
    for _ in range(3):  # The second has the first comparison with float32.
        history = trainer.fit(500, ((x[:n], target[:n]) for n in [2**18, *rng.integers(1, 2**18, 500)]), progress=False)
        used.append(cupy.get_default_memory_pool().total_bytes())
    assert used[2] <= used[1] + 2**24 and np.isfinite(history).all()


@pytest.mark.gpu
def test_arrays_of_other_libraries(gpu):
    import cupy

    watched = Watched(gpu)
    makers = [cupy.asarray]
    torch = pytest.importorskip("torch")
    if torch.cuda.is_available():
        makers.append(lambda values: torch.from_numpy(values).cuda())
    for make in makers:
        for _ in range(4):
            batch = line_batch(watched.rng)
            args = [make(values) for values in batch]
            for _ in range(2):
                assert float(watched.trainer.step(*args)) == pytest.approx(watched.plain.step(*batch), rel=1e-4)
