"""Skipped steps are reported, and a model goes on in float32 when 16 bits limit it."""

import warnings

import numpy as np
import pytest

import cupynn as cn
from cupynn.autodiff.capture.arguments import Arguments
from cupynn.selfcheck.passes import random_params, relative_error
from cupynn.training import health, objectives
from cupynn.training.rounding import Errors
from tests.training.support import line_batch, line_trainer

X = np.random.default_rng(0).random((64, 2), np.float32)


def small_field(device, precision="float16", gain=1.0, **options):
    field = cn.Field(2, 1, None, cn.MLP(16, 2, "ReLU", bias=True), precision, device=device, **options)
    field.params = gain * random_params(field._model, np.random.default_rng(0))
    return field


def nearly_fitted(device):
    """Targets so close that the residual is mostly rounding."""
    return small_field("cpu")(X).numpy() + np.float32(1e-5)


def squared_error(field, x, target):
    return cn.mean((field(x) - target) ** 2)


@pytest.fixture
def early_check(monkeypatch):
    monkeypatch.setattr(health, "_EARLY_CHECKS", (16,))


@pytest.fixture
def no_warnings():
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        yield


def test_one_nan_target_is_named_once(device):
    target, trainer = X[:, :1].copy(), cn.Trainer(small_field(device), "L2")
    target[17] = np.nan
    with pytest.warns(
        UserWarning, match=r"17 of 17 steps were skipped.* argument target is nan at \[17, 0\]"
    ) as caught:
        for _ in range(40):
            trainer.step(X, target)
    assert len(caught) == 1 and caught[0].filename == __file__ and trainer.model.precision == "float16"


def test_a_bad_batch_that_comes_now_and_then_is_found_inside_a_dict(device):
    x, y = line_batch(np.random.default_rng(0))
    trainer = line_trainer(device, lambda model, batch: cn.mean(batch["rays"][1] * model["offset"] * batch["rays"][0]))
    with pytest.warns(UserWarning, match=r"argument batch.rays.1 is inf") as caught:
        for step in range(45):
            trainer.step({"rays": (y, np.inf if step % 7 == 0 else 1.0)})
    assert len(caught) == 1


def test_a_short_fit_with_a_fault_in_the_loss_itself(device):
    trainer = cn.Trainer(cn.zeros((), device=device), cn.sqrt)
    with pytest.warns(UserWarning, match="5 of 5 steps were skipped.*a root or a norm at zero"):
        trainer.fit(5, progress=False)


def test_a_few_skipped_steps_are_no_cause_for_a_warning(device, no_warnings):
    trainer = cn.Trainer(cn.ones((), device=device), lambda model, weight: model * weight)
    trainer.fit(40, lambda step: (np.nan if step in (3, 16, 30) else 1.0,), progress=False)
    assert trainer.skipped_steps == 3


def test_the_shadows_gradient_is_that_of_a_float32_model(gpu, monkeypatch):
    """Through random draws, a derivative of a derivative, a table of codes and a second use of the field."""

    def loss(model, rows):
        x = cn.random.uniform(size=(64, 2), device=gpu) + model["codes"][rows]
        y, slope = model["field"].value_and_grad(x)
        return cn.mean(cn.where(y > 0, y, 0.1 * y) ** 2) + cn.mean(slope**2) * cn.mean(model["field"](x + y))

    outcomes = []

    def note(narrow, wide, recent_losses):
        outcomes.extend((float(outcome.loss), outcome.gradients[0].numpy()) for outcome in (narrow, wide))
        return Errors()

    monkeypatch.setattr(objectives, "compare", note)
    for precision, is_checked in ("float16", True), ("float16", False), ("float32", False):
        cn.random.seed(0)
        model = {"field": small_field(gpu, precision), "codes": cn.asarray(X[:5], device=gpu)}
        trainer, before = cn.Trainer(model, loss, cn.optimizers.SGD(2.0**20, 0)), model["field"].params.numpy()
        value = trainer._step(Arguments((np.arange(64) % 5,), {}), [] if is_checked else None)
        if not is_checked:
            outcomes.append((float(value), (before - model["field"].params.numpy()) / 2**20))
    narrow, wide, unchecked, exact = outcomes
    for ours, theirs in (narrow, unchecked), (wide, exact):
        assert ours[0] == pytest.approx(theirs[0], rel=1e-6) and relative_error(ours[1], theirs[1]) < 2e-6
    assert relative_error(narrow[1], wide[1]) > 5e-5


@pytest.mark.parametrize("loss", ["L2", squared_error], ids=["named", "function"])
def test_a_model_that_rounding_limits_is_widened(gpu, early_check, loss, tmp_path):
    field, target = small_field(gpu), nearly_fitted(gpu)
    trainer, other = (cn.Trainer(field, loss, cn.optimizers.SGD(0.0)) for _ in range(2))
    other.fit(3, (X, target), progress=False)
    with pytest.warns(UserWarning, match="goes on in float32 .* at step 16 rounding") as caught:
        losses = trainer.fit(35, (X, target), progress=False)
    assert len(caught) == 1 and losses[16] > 10 * losses[17]
    assert [losses[-1], float(other.step(X, target))] == pytest.approx([1e-10] * 2, rel=0.1)
    field.save(tmp_path / "field")
    assert field.precision == cn.load(tmp_path / "field", "cpu").precision == "float32"


@pytest.mark.parametrize("case", ["turned off", "far from fitted"])
def test_any_other_model_is_left_alone(gpu, early_check, no_warnings, case):
    target = nearly_fitted(gpu) if case == "turned off" else X[:, :1]
    trainer = cn.Trainer(small_field(gpu), "L2", cn.optimizers.SGD(0.0), widen=case != "turned off")
    trainer.fit(20, (X, target), progress=False)
    assert trainer.model.precision == "float16"


def test_a_loss_on_second_derivatives_is_held_to_smaller_errors(gpu):
    field, found = cn.Field(2, 1, None, cn.MLP(16, 1, "Tanh"), device=gpu), []
    for query in cn.Field.value_and_grad, cn.Field.value_grad_laplacian:
        cn.Trainer(field, lambda field, query=query: cn.mean(query(field, X)[-1] ** 2))._step(Arguments((), {}), found)
    assert [bool(errors._replace(gradient=0.05, loss=0.01).complaint()) for errors in found] == [False, True]


def test_an_overflow_widens_the_model_and_the_steps_go_on(gpu):
    trainer = cn.Trainer(small_field(gpu, gain=1000.0), lambda field: cn.mean(field(X)))
    with pytest.warns(UserWarning, match="overflowed") as caught:
        trainer.fit(40, progress=False)
    assert len(caught) == 1 and trainer.skipped_steps == 17


@pytest.mark.filterwarnings("ignore:the model goes on in float32")
def test_a_deterministic_run_resumes_bit_for_bit_before_and_after_its_widening(gpu, early_check, tmp_path):
    target = cn.asarray(nearly_fitted(gpu), device=gpu)

    def loss(field):
        return cn.mean(cn.random.uniform(size=(64, 1), device=gpu) * (field(X) - target) ** 2)

    def new_trainer():
        return cn.Trainer(small_field(gpu, deterministic=True), loss, cn.Adam(1e-7))

    unbroken, losses = new_trainer(), []
    for stop in 16, 18, 22:
        losses += unbroken.fit(stop - unbroken.steps, progress=False).tolist()
        unbroken.save(tmp_path / str(stop))
    for resumed, start in (new_trainer(), 16), (new_trainer(), 18), (unbroken, 16):
        resumed.load(tmp_path / str(start))
        assert resumed.model.precision == ("float16" if start == 16 else "float32")
        assert resumed.fit(22 - start, progress=False).tolist() == losses[start:]


@pytest.mark.parametrize(
    "rate, checks",
    [
        (1e-3, [500, 1000, 2000, 4000]),
        (cn.CosineDecay(1e-3, 0, 1500), [250, 500, 750, 1000, 1250, 2000, 4000]),
        (cn.CosineDecay(1e-3, 0, 50_000), [500, 1000, 2000, 3000, 4000]),
    ],
)
def test_checks_fall_on_the_steps_that_the_manual_gives(rate, checks):
    decay_steps = cn.Trainer(cn.ones((), device="cpu"), cn.abs, cn.Adam(rate))._nest.decay_steps
    assert [step for step in range(4500) if health.is_look(step) and health.is_check(step, 0, decay_steps)] == checks


def test_the_recent_losses_survive_a_checkpoint_and_a_new_page(device, tmp_path):
    first, second = (
        cn.Trainer(cn.ones((), device=device), lambda model, k: model * k, cn.optimizers.SGD(0.0)) for _ in "ab"
    )
    first._clock.set(900, 0)
    first.fit(110, lambda step: (step,), progress=False)
    first.save(tmp_path / "run")
    second.load(tmp_path / "run")
    for trainer in first, second:
        trainer.fit(30, lambda step: (step,), progress=False)
        assert trainer._clock.recent_losses().tolist() == list(range(912, 1040))


def test_a_rank_follows_the_others(gpu, early_check):
    class Others:
        """Ranks that agree with this one, except that they found an overflow."""

        def broadcast(self, arrays):
            pass

        def average(self, arrays):
            if len(arrays) == 1:
                arrays[0][0] = 0.5

    trainer = cn.Trainer(small_field(gpu), "L2", reducer=Others())
    with pytest.warns(UserWarning, match="overflowed"):
        trainer.fit(18, (X, X[:, :1]), progress=False)


@pytest.mark.parametrize("loss", ["L2", squared_error], ids=["named", "function"])
def test_a_check_that_runs_out_of_memory_is_left_out(gpu, early_check, no_warnings, loss, monkeypatch):
    def run(primitive, request, *rest, run=objectives.primitives.run, **options):
        if request.model.precision == "float32":
            raise MemoryError
        return run(primitive, request, *rest, **options)

    target, trainer = nearly_fitted(gpu), cn.Trainer(small_field(gpu), loss, cn.optimizers.SGD(0.0))
    monkeypatch.setattr(objectives.primitives, "run", run)
    losses = trainer.fit(18, (X, target), progress=False)
    assert losses[16] == pytest.approx(losses[15], rel=1e-5) and trainer.model.precision == "float16"
