"""BFGS and L-BFGS, against the textbook formulas and against minima that are known."""

import warnings

import numpy as np
import pytest

import cupynn as cn
from cupynn.training.optimizers import BFGS, EMA, LBFGS
from cupynn.training.search import curvature

METHODS = [BFGS(), BFGS(self_scaled=False), LBFGS(history_size=5)]


def rosenbrock(w):
    return cn.sum((1 - w[:-1]) ** 2 + 100 * (w[1:] - w[:-1] ** 2) ** 2)


def start(device="cpu"):
    return cn.asarray([0.3, -0.2, 0.1], "float64", device)


def quiet_fit(trainer, *arguments):
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*no more progress")
        return trainer.fit(*arguments, progress=False)


def textbook(pairs, scale):
    matrix = scale * np.eye(7)
    for s, y in pairs:
        turn = np.eye(7) - np.outer(s, y) / (s @ y)
        matrix = turn @ matrix @ turn.T + np.outer(s, s) / (s @ y)
    return matrix


@pytest.mark.parametrize("kind", ["dense", "self-scaled", "limited"])
def test_an_estimate_is_the_textbook_matrix(kind, monkeypatch):
    monkeypatch.setattr(curvature, "_ELEMENTS_AT_ONCE", 21)
    rng, pairs = np.random.default_rng(0), []
    root = rng.normal(size=(7, 7))

    def on_cpu(value):
        return cn.asarray(value, device="cpu")

    def keep(name, shape, dtype):
        return on_cpu(np.zeros(shape, dtype))

    is_limited = kind == "limited"
    estimate = (
        curvature.Limited(7, 3, np.dtype(float), keep) if is_limited else curvature.Dense(7, kind != "dense", keep)
    )
    matrix = np.eye(7)
    for learns, is_first in [(1, 1), (1, 0), (0, 0), (0, 1), (1, 0), (1, 0), (1, 0), (1, 1), (1, 0)]:
        s = rng.normal(size=7)
        y = root @ root.T @ s + rng.uniform() * s
        pair = curvature.Pair(*map(on_cpu, (s, y, s @ y, s @ np.linalg.solve(matrix, s))))
        estimate.learn(pair, on_cpu(bool(learns)), on_cpu(bool(is_first)))
        pairs = [*([] if is_first else pairs), (s, y)] if learns else pairs
        matrix = np.array([estimate.times(on_cpu(row)).numpy() for row in np.eye(7)])
        np.testing.assert_allclose(matrix @ pairs[-1][1], pairs[-1][0], atol=1e-10)
        assert np.linalg.eigvalsh(matrix).min() > 0
        if kind != "self-scaled":
            s, y = pairs[-is_limited]
            np.testing.assert_allclose(matrix, textbook(pairs[-3 * is_limited :], s @ y / (y @ y)), atol=1e-10)


@pytest.mark.parametrize("scale", [1e-12, 1e9])
@pytest.mark.parametrize("method", METHODS, ids=repr)
def test_the_minimum_is_found_at_any_scale_and_then_the_user_is_told(method, scale):
    w = start()
    with pytest.warns(UserWarning, match="no more progress"):
        losses = cn.Trainer(w, lambda w: scale * (1 + rosenbrock(w)), method).fit(70, progress=False)
    assert (np.diff(losses) <= 0).all()
    np.testing.assert_allclose(w.numpy(), 1, atol=1e-6)


@pytest.mark.parametrize("method", METHODS[::2], ids=repr)
def test_captured_steps_are_those_of_numpy_and_skip_a_bad_batch(gpu, method):
    def run(device):
        trainer = cn.Trainer(start(device), lambda w, scale: scale * rosenbrock(w), method)
        with warnings.catch_warnings():
            warnings.simplefilter("error")
            return trainer.fit(9, lambda step: (np.nan if step == 4 else 1.0,), progress=False), trainer

    (losses, trainer), (expected, _) = run(gpu), run("cpu")
    np.testing.assert_allclose(losses, expected, rtol=1e-8)
    assert trainer.skipped_steps == 1 and losses[-1] < losses[3]
    assert next(iter(trainer._replayer.signatures.values())).recording.replays >= 7


def test_a_trial_sees_the_steps_own_random_numbers_and_the_next_step_new_ones():
    generator, seen = cn.random.Generator(3, "cpu"), []

    def loss(w):
        noise = generator.normal() + cn.random.default_generator("cpu").normal()
        seen.append(float(noise))
        return rosenbrock(w) + noise

    cn.Trainer(start(), loss, BFGS()).fit(3, progress=False)
    assert seen[::2] == seen[1::2] and seen[0] == seen[2] and len(set(seen)) == 3
    with pytest.raises(ValueError, match="random numbers on the host"):
        cn.Trainer(start(), lambda w: rosenbrock(w) + np.random.rand(), BFGS()).step()


@pytest.mark.parametrize("method", METHODS[::2], ids=repr)
def test_a_trial_outside_the_domain_is_shortened(method):
    w = cn.asarray([0.01, 0.02], "float64", "cpu")
    trainer = cn.Trainer(w, lambda w: cn.sum(1000 * w - cn.log(w)), method)
    quiet_fit(trainer, 40)
    np.testing.assert_allclose(w.numpy(), 1e-3, rtol=1e-6)
    assert not trainer.skipped_steps


def test_ctrl_c_in_a_trial_leaves_the_best_weights():
    w = start()

    def loss(traced):
        if w.numpy()[0] != 0.3:
            raise KeyboardInterrupt
        return rosenbrock(traced)

    with pytest.raises(KeyboardInterrupt):
        cn.Trainer(w, loss, BFGS()).step()
    assert w.tolist() == start().tolist()


@pytest.mark.parametrize("method", [*METHODS[::2], cn.optimizers.SOAP(precondition_frequency=3)], ids=repr)
def test_a_run_that_changed_its_optimizer_resumes_bit_for_bit(method, tmp_path):
    x = np.linspace(0, 1, 9)[:, None]

    def new_trainer(optimizer):
        model = {
            "field": cn.Field(1, 1, None, cn.MLP(4, 1, "Tanh"), "float64", device="cpu"),
            "a": start().astype("float32"),
        }
        return cn.Trainer(model, lambda m: cn.mean((m["field"](x) * cn.sum(m["a"]) - np.sin(3 * x)) ** 2), optimizer)

    first, second = new_trainer(cn.Adam(1e-2)), new_trainer(method)
    first.fit(3, progress=False)
    first.optimizer = method
    first.fit(7, progress=False)
    first.save(tmp_path / "run")
    with pytest.raises(ValueError, match="assign that optimizer"):
        new_trainer(cn.Adam()).load(tmp_path / "run")
    second.load(tmp_path / "run")
    losses = first.fit(5, progress=False)
    assert losses.tolist() == second.fit(5, progress=False).tolist() and second.steps == 15 and losses[-1] < losses[0]


def test_16_bits_are_widened_or_refused_and_a_named_loss_works(gpu):
    field, x = cn.Field(2, 1, None, cn.MLP(16, 1, "Tanh"), device=gpu), np.float32([[0.1, 0.9], [0.7, 0.2]])
    trainer = cn.Trainer(field, "L2", widen=False)
    with pytest.raises(ValueError, match="cannot work in 16 bits"):
        trainer.optimizer = LBFGS(history_size=5)
    assert isinstance(trainer.optimizer, cn.Adam) and field.precision == "float16"
    trainer.widen = True
    with pytest.warns(UserWarning, match="goes on in float32"):
        trainer.optimizer = LBFGS(history_size=5)
    losses = quiet_fit(trainer, 12, (x, x[:, :1]))
    assert losses[-1] < 1e-2 * losses[0]
    assert np.mean((field(x).numpy() - x[:, :1]) ** 2) == pytest.approx(
        float(trainer.step(x, x[:, :1])), rel=1e-2, abs=1e-12
    )


@pytest.mark.parametrize(
    ("size", "optimizer", "options", "message"),
    [
        (10**5, BFGS(), {}, "74.5 GiB for 100,000 parameters.*use LBFGS"),
        (3, EMA(BFGS()), {}, "cannot be nested"),
        (3, LBFGS(), {"clip_norm": 1}, "does not work with clip_norm"),
    ],
)
def test_what_cannot_work_is_refused(size, optimizer, options, message):
    with pytest.raises(ValueError, match=message):
        cn.Trainer(cn.ones(size, device="cpu"), cn.sum, optimizer, **options)


def test_a_checkpoint_from_the_cpu_does_not_bring_16_bits_back(gpu, tmp_path):
    def new_trainer(device):
        return cn.Trainer(cn.Field(2, 1, None, cn.MLP(16, 1, "Tanh"), device=device), "L2", LBFGS(history_size=5))

    new_trainer("cpu").save(tmp_path / "run")
    with pytest.warns(UserWarning, match="goes on in float32"):
        trainer = new_trainer(gpu)
    trainer.load(tmp_path / "run")
    x = np.float32([[0.1, 0.9], [0.7, 0.2]])
    trainer.step(x, x[:, :1])
    assert trainer.model.precision == "float32"


def test_each_optimizer_of_a_run_says_when_it_stalls():
    trainer = cn.Trainer(start(), lambda w: cn.sum(0 * w))
    for method in METHODS[::2]:
        trainer.optimizer = method
        with pytest.warns(UserWarning, match=f" {type(method).__name__} can make no more progress"):
            trainer.fit(3, progress=False)


def test_a_loss_that_differs_for_a_hidden_reason_gets_a_warning():
    rng = np.random.RandomState(0)

    def sample():
        return rng.rand(3)

    with pytest.warns(UserWarning, match="needs the same loss on each evaluation, but this one gave"):
        cn.Trainer(start(), lambda w: cn.sum((w - sample()) ** 2), BFGS()).step()


def test_a_captured_trial_sees_the_steps_own_random_numbers(gpu):
    def run(device):
        generator = cn.random.Generator(3, device)
        trainer = cn.Trainer(start(device), lambda w: rosenbrock(w) + generator.uniform(dtype="float64"), BFGS())
        return trainer.fit(8, progress=False)

    np.testing.assert_allclose(run(gpu), run("cpu"), rtol=1e-8)


@pytest.mark.parametrize(("dtype", "best"), [("float32", 2e11), ("float64", 1e19)])
@pytest.mark.parametrize("method", METHODS[::2], ids=repr)
def test_large_weights_move(method, dtype, best):
    w = cn.asarray([best / 2, best / 3], dtype, "cpu")
    quiet_fit(cn.Trainer(w, lambda w: cn.sum((w / best - 1) ** 2), method), 12)
    np.testing.assert_allclose(w.numpy(), best, rtol=1e-5)


@pytest.mark.parametrize("method", METHODS, ids=repr)
def test_a_long_fit_on_the_same_arguments_evaluates_once_a_step_and_goes_the_same_way(device, method):
    calls = []

    def loss(model, scale):
        calls.append(1)
        first, second = rosenbrock(model["a"]), cn.sum((model["b"] - model["a"][0]) ** 4)
        return scale * first + second, {"first": first}

    def new_trainer(capture):
        model = {"a": start(device), "b": cn.asarray([2, 3], "float32", device)}
        return cn.Trainer(model, loss, method, has_aux=True, capture=capture)

    stepped, eager, captured = new_trainer(False), new_trainer(False), new_trainer(True)
    for scale in 1.0, 3.0:
        results = [stepped.step(scale) for _ in range(32)]
        for trainer in captured, eager:
            calls.clear()
            assert quiet_fit(trainer, 32, (scale,)).tolist() == [float(value) for value, _ in results]
            assert trainer.aux_history["first"].tolist() == [float(terms["first"]) for _, terms in results]
    assert len(calls) == 33 and float(results[-1][0]) < 1e-3


def test_a_long_fit_still_evaluates_twice_if_the_loss_draws_its_points():
    seen = []

    def loss(w):
        seen.append(float(noise := cn.random.uniform(device="cpu")))
        return rosenbrock(w) + noise

    quiet_fit(cn.Trainer(start(), loss, BFGS()), 32)
    assert seen[::2] == seen[1::2] and len(set(seen)) == 32


def test_a_long_fit_on_a_bad_batch_skips_every_step(device):
    w = start(device)
    trainer = cn.Trainer(w, lambda w, scale: scale * rosenbrock(w), BFGS())
    with pytest.warns(UserWarning, match="skipped"):
        trainer.fit(32, (np.nan,), progress=False)
    assert trainer.skipped_steps == 32 and w.tolist() == start().tolist()
    assert trainer.fit(32, (1.0,), progress=False)[-1] < 1e-3


@pytest.mark.parametrize("method", METHODS[:2], ids=repr)
def test_the_kernels_match_numpy_on_rows_longer_than_a_block(gpu, method):
    rng = np.random.default_rng(0)
    first, weights = rng.normal(size=531), rng.uniform(1, 30, 531)

    def run(device):
        w, given = (cn.asarray(each, device=device, copy=True) for each in (first, weights))
        cn.Trainer(w, lambda w: cn.sum(given * cn.cosh(w)), method, capture=False).fit(6, progress=False)
        return w.numpy()

    np.testing.assert_allclose(run(gpu), run("cpu"), atol=1e-9)


def test_a_fields_padding_is_left_out_of_the_matrix_and_the_kernels_agree(gpu):
    x = np.random.default_rng(0).random((37, 2))

    def run(device):
        field = cn.Field(2, 1, None, cn.MLP(5, 1, "Tanh", bias=True), "float64", device=device)
        before, trainer = field.params.numpy().copy(), cn.Trainer(field, "L2", BFGS())
        losses = trainer.fit(32, (x, np.sin(3 * x[:, :1])), progress=False)
        assert trainer._stage.search.estimate.matrix.shape == (21, 21) and (field.params.numpy() != before).sum() == 21
        return losses

    losses = run(gpu)
    np.testing.assert_allclose(losses[:12], run("cpu")[:12], rtol=1e-8)
    assert losses[-1] < losses[12] < 0.1 * losses[0]


def test_a_value_that_changes_between_long_fits_is_followed(gpu):
    class Target:
        __slots__ = ("value",)

    w, target = start(gpu), Target()
    trainer = cn.Trainer(w, lambda w: cn.sum(cn.cosh(w - target.value)), BFGS())
    for target.value in 1.0, 2.0, 3.0:
        with warnings.catch_warnings():
            warnings.filterwarnings("error", ".*stale")
            quiet_fit(trainer, 32)
        np.testing.assert_allclose(w.numpy(), target.value, atol=1e-6)


@pytest.mark.parametrize("steps_before", [0, 5])
def test_an_interrupt_just_after_the_weights_move_puts_them_back(device, monkeypatch, steps_before):
    w, seen = start(device), []
    trainer = cn.Trainer(w, rosenbrock, BFGS(), capture=False)
    propose = trainer._stage.search._propose

    def interrupted(weights):
        seen.append(w.tolist())
        propose(weights)
        if len(seen) > steps_before:
            raise KeyboardInterrupt

    monkeypatch.setattr(trainer._stage.search, "_propose", interrupted)
    with pytest.raises(KeyboardInterrupt):
        quiet_fit(trainer, 32)
    assert w.tolist() == seen[-1]


@pytest.mark.parametrize("has_aux", [False, True])
def test_a_long_fit_goes_through_a_subclasss_own_step(has_aux):
    class Shrinking(cn.Trainer):
        def step(self, scale):
            return super().step(scale / (1 + self.steps))

    def loss(w, scale):
        return (scale * rosenbrock(w), {"scale": scale}) if has_aux else scale * rosenbrock(w)

    fitted, stepped = (Shrinking(start(), loss, BFGS(), has_aux=has_aux) for _ in range(2))
    results = [stepped.step(1.0) for _ in range(32)]
    assert quiet_fit(fitted, 32, (1.0,)).tolist() == [float(each[0] if has_aux else each) for each in results]


def test_a_later_long_fit_runs_the_loss_three_times_and_sees_new_values(gpu):
    calls, settings = [], {"outer": {"scale": 1.0}}

    def loss(w):
        calls.append(gpu.capturing)
        return settings["outer"]["scale"] * rosenbrock(w)

    trainer = cn.Trainer(start(gpu), loss, BFGS())
    quiet_fit(trainer, 32)
    calls.clear()
    quiet_fit(trainer, 32)
    assert calls == [False, True, True]
    settings["outer"]["scale"], trainer.model[...] = 3.0, start(gpu)
    losses = quiet_fit(trainer, 32)
    assert losses[0] == pytest.approx(3 * float(rosenbrock(start())))
    assert losses[-1] >= 3 * float(rosenbrock(trainer.model)) * (1 - 1e-9) and losses[-1] < 0.1 * losses[0]
