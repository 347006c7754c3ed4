import numpy as np
import pytest

import cupynn as cn
from cupynn.runtime.device import CPU
from cupynn.training.optimizers.clock import PAGE_SIZE
from tests import golden
from tests.golden import relative_error
from tests.training.support import PlainLine, golden_field, line, line_batch, line_loss, line_trainer


@pytest.mark.parametrize("capture", [True, False])
def test_steps_match_a_derivation_by_hand(device, capture):
    trainer, plain, rng = line_trainer(device, capture=capture), PlainLine(), np.random.default_rng(0)
    losses, expected = [], []
    for step in range(8):
        x, y = line_batch(rng)
        if step == 5:
            trainer.learning_rate = plain.rate = 0.03
        expected.append(plain.step(x, y, 1 + step / 4))
        losses.append(trainer.step(x, cn.asarray(y, device=device), weight=1 + step / 4))
    plain.check(trainer.model)
    np.testing.assert_allclose([float(loss) for loss in losses], expected, rtol=1e-5)
    assert (losses[0].shape, losses[0].dtype, losses[0].device) == ((), np.float32, device)
    assert (trainer.steps, trainer.skipped_steps, trainer.learning_rate) == (8, 0, 0.03)


def test_results_stay_fresh_from_one_page_to_the_next(device):
    trainer = cn.Trainer(cn.zeros((), device=device), lambda value: value, cn.optimizers.SGD(1.0, l2_reg=0))
    trainer._clock.set(PAGE_SIZE - 3, 0)
    first = [trainer.step() for _ in range(2)]
    assert trainer.fit(4, progress=False).tolist() == [-2, -3, -4, -5]
    trainer._clock.set(PAGE_SIZE - 3, 0)
    assert [float(trainer.step()), *map(float, first)] == [-6, 0, -1]


def test_fields_and_arrays_train_together_and_a_shared_one_once(device):
    x = cn.asarray(golden.load("training")["x"][:33], device=device)
    field, gain = golden_field(device), cn.asarray(np.array([1.0, 2.0, 3.0]), device=device)
    field.params = golden.load("training")["params"]
    model = {"colour": field, "more": (gain, field), "nothing": None}

    def loss(model, x):
        return cn.mean(model["colour"](x) * model["more"][0] + model["more"][1](x) ** 2)

    def of_parameters(params, gain):
        return cn.mean(field(x, params) * gain + field(x, params) ** 2)

    trainer = cn.Trainer(model, loss, cn.optimizers.SGD(1.0, l2_reg=0))
    for _ in range(3):
        before = field.params.numpy(), gain.numpy()
        value, gradients = cn.value_and_grad(of_parameters, (0, 1))(field.params, gain)
        assert float(trainer.step(x)) == pytest.approx(float(value))
        assert relative_error(before[0] - field.params.numpy(), gradients[0].numpy()) < 1e-4
        assert relative_error(before[1] - gain.numpy(), gradients[1].numpy()) < 1e-6


def test_an_eikonal_loss_trains_alike_with_kernels_and_with_numpy(gpu):
    def loss(field):
        points = cn.random.uniform(size=(64, 2), device=field.device)
        value, slope = field.value_and_grad(points)
        return cn.mean((value[:, 0] - points[:, 0]) ** 2) + 0.1 * cn.mean((cn.linalg.norm(slope, axis=-1) - 1) ** 2)

    histories = []
    for device in gpu, CPU:
        cn.random.seed(3)
        encoding = cn.HashGrid(n_levels=2, base_resolution=4)
        network = cn.MLP(n_neurons=16, n_hidden_layers=1, activation="Softplus", bias=True)
        trainer = cn.Trainer(cn.Field(2, 1, encoding, network, device=device), loss, cn.Adam(0.02, 0.9, 0.99))
        histories.append(trainer.fit(25, progress=False))
    np.testing.assert_allclose(*histories, rtol=0.03)
    assert histories[0][-1] < histories[0][0] / 4


def test_a_spoiled_batch_is_skipped_and_counted(device):
    trainer, plain, rng = line_trainer(device), PlainLine(), np.random.default_rng(0)
    for step in range(6):
        x, y = line_batch(rng)
        if step in (0, 3, 4):
            y[2] = np.nan if step else np.inf
            assert not np.isfinite(float(trainer.step(x, y)))
        else:
            assert float(trainer.step(x, y)) == pytest.approx(plain.step(x, y), rel=1e-5)
    plain.check(trainer.model)
    assert (trainer.steps, trainer.skipped_steps) == (6, 3)


def interrupt(*_, **__):
    raise KeyboardInterrupt


@pytest.mark.parametrize("failing_step", [0, 1])
@pytest.mark.parametrize("moment", ["after the backward pass", "after finding a spoiled gradient"])
def test_an_interrupt_leaves_nothing_behind(device, failing_step, moment, monkeypatch):
    x, target = (golden.load("training")[key][:9] for key in ("x", "target"))
    trainer, undisturbed = (cn.Trainer(golden_field(device), "L2", cn.optimizers.SGD(100.0)) for _ in range(2))
    victim, wrong = (trainer._nest, -target) if "backward" in moment else (trainer._nest.updates[0], target * np.nan)
    for step in range(4):
        if step == failing_step:
            with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
                patch.setattr(victim, "step", interrupt)
                trainer.step(x, wrong)
        assert float(trainer.step(x, target)) == pytest.approx(float(undisturbed.step(x, target)), rel=1e-4)
    assert relative_error(trainer.model.params.numpy(), undisturbed.model.params.numpy()) < 1e-5
    assert trainer.steps - trainer.skipped_steps == 4


def test_a_step_that_was_queued_before_the_interrupt_counts(gpu, monkeypatch):
    trainer, plain, batch = line_trainer(gpu), PlainLine(), line_batch(np.random.default_rng(0))
    run = trainer._replayer.run
    trainer.fit(2, batch, progress=False)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(trainer._replayer, "run", lambda *args: interrupt(run(*args)))
        trainer.step(*batch)
    assert float(trainer.step(*batch)) == pytest.approx([plain.step(*batch) for _ in range(4)][-1], rel=1e-5)
    assert trainer.steps == 4


def test_a_tape_notices_that_a_step_changed_its_parameters(device):
    trainer = line_trainer(device)
    _, pull = cn.vjp(lambda slope: slope * slope, trainer.model["slope"])
    trainer.step(*line_batch(np.random.default_rng(0)))
    with pytest.raises(TypeError, match="overwritten"):
        pull(np.ones(2))


def test_inference_uses_the_averaged_weights(device):
    optimizer = cn.optimizers.Composite(
        [cn.optimizers.Average(cn.optimizers.SGD(1.0, 0), 3), cn.optimizers.SGD(1.0, 0)], [3, 1]
    )
    model = {"a": cn.ones((2, 1), device=device), "b": cn.ones(3, device=device)}
    trainer = cn.Trainer(model, lambda model: cn.sum(model["a"]) + cn.sum(model["b"]), optimizer)
    early = trainer.inference_model()
    trainer.fit(5, progress=False)
    late = trainer.inference_model()
    assert early["a"].numpy().tolist() == [[1], [1]] and early["b"].numpy().tolist() == [1, 1, 1]
    assert late["a"].numpy().tolist() == [[-3], [-3]] and late["b"].numpy().tolist() == [-3, -4, 1]


def test_fit_takes_batches_in_every_form(device):
    rng = np.random.default_rng(0)
    batches = [line_batch(rng) for _ in range(3)]
    trainer, plain = line_trainer(device), PlainLine()
    cases = [
        (batches[1], [1, 1]),
        (lambda step: batches[step % 3], [2, 0, 1]),
        (batches, [0, 1, 2, 0]),
        ([list(batch) for batch in batches], [0]),
        (batches, []),
    ]
    for supply, order in cases:
        history = trainer.fit(len(order), supply, progress=False)
        np.testing.assert_allclose(history, [plain.step(*batches[index]) for index in order], rtol=1e-5)
    stream = iter(batches)
    assert [len(trainer.fit(count, stream, progress=False)) for count in (1, 9)] == [1, 2]
    with pytest.raises(TypeError, match="batches must be a tuple"):
        trainer.fit(1, batches[0][0])


def test_fit_shows_progress_and_keeps_its_history_when_interrupted(capsys):
    batch = line_batch(np.random.default_rng(0))

    def batches(step):
        if step == 8:
            raise KeyboardInterrupt
        return batch

    trainer, plain = line_trainer(CPU), PlainLine()
    last = trainer.fit(5, batches)[-1]
    shown = capsys.readouterr().err
    assert "5/5" in shown and f"loss {last:.4g}" in shown
    with pytest.raises(KeyboardInterrupt):
        trainer.fit(5, batches)
    np.testing.assert_allclose(trainer.history, [plain.step(*batch) for _ in range(8)][5:], rtol=1e-5)


def test_mistakes_in_a_loss_are_named(device):
    model = line(device)
    for loss, error, message in [
        (lambda given: given["slope"], TypeError, r"of shape \(\), got an array of shape \(2,\)"),
        (lambda given: (given["offset"], 1), TypeError, "got tuple"),
        (lambda given: cn.sum(model["slope"]), ValueError, "does not depend on the model"),
    ]:
        with pytest.raises(error, match=message):
            cn.Trainer(model, loss).step()
    with pytest.raises(ValueError, match="too large"):
        line_trainer(device).step(*line_batch(np.random.default_rng(0)), 1e60)


def test_mistakes_in_a_model_are_named(gpu):
    array = cn.zeros((3, 2), device=gpu)
    for model, error, message in [
        ({"a": {"b": np.zeros(3)}}, TypeError, "a.b is a ndarray"),
        ({}, ValueError, "no parameters"),
        (cn.Field(3, None, cn.SphericalHarmonics(), device=gpu), ValueError, "no parameters"),
        ({"a": array, "b": cn.zeros(1, device=CPU)}, ValueError, "b is on cpu"),
        ({"a": cn.zeros(1, dtype=np.int32, device=gpu)}, TypeError, "a is int32"),
        ({"a": array.T}, ValueError, "a must be contiguous"),
        ({"a": array, "b": array[1]}, ValueError, "a and b share memory"),
    ]:
        with pytest.raises(error, match=message):
            cn.Trainer(model, line_loss)
    with pytest.raises(TypeError, match="compares one field's output"):
        cn.Trainer(line(gpu), "L2")
    with pytest.raises(ValueError, match="did you mean 'RelativeL2'"):
        cn.Trainer(line(gpu), "RelativL2")
