"""Calls whose sizes keep changing are replayed by a formula, or run in Python. Either way they equal eager ones."""

import contextlib
import logging
import math
import pickle
import re
import sys
import threading
from types import SimpleNamespace

import numpy as np
import pytest

import cupynn as cn
from cupynn.autodiff.capture.frozen import LONGEST_TRUST
from cupynn.runtime.device import CPU
from cupynn.runtime.dry_run import DryRun, typical_limits
from tests.fields.cuda.compare import GRID
from tests.fields.test_repeats import POINTS, new_field
from tests.host.fake_driver import Stream, fake_cuda
from tests.training.support import line_batch, line_loss, line_trainer, replays_since_a_check

pytestmark = pytest.mark.filterwarnings("error")

SIZES = [*range(20, 45), 7, 150, 151, 2, 1, *range(152, 172), 50, 400]


def errors(model, x, y):
    return (cn.sum(x * model["slope"], axis=-1) + model["offset"] - y) ** 2


def swallowed(n):
    with contextlib.suppress(TypeError):
        return 2.0 if int(n) > 100 else 1.0
    return 1.0


def unseen(log):
    """What appends to it, in a way that the trainer cannot watch."""
    return log.append


def train_both(gpu, make_loss, sizes=SIZES, batch=line_batch, **options):
    """Beside a trainer on the CPU. `make_loss` takes a device. It returns how often the loss ran on `gpu`."""
    runs, rng, loss = [], np.random.default_rng(0), make_loss(gpu)

    note = unseen(runs)

    def counted(*args):
        note(None)
        return loss(*args)

    ours, plain = line_trainer(gpu, counted, **options), line_trainer(CPU, make_loss(CPU), **options)
    for size in sizes:
        arguments = batch(rng, size)
        got, expected = (trainer.step(*arguments) for trainer in (ours, plain))
        if options.get("has_aux"):
            (got, terms), (expected, expected_terms) = got, expected
            for name, term in expected_terms.items():
                assert float(terms[name]) == pytest.approx(float(term), rel=1e-4)
        assert float(got) == pytest.approx(float(expected), rel=1e-4)
    for name, weights in plain.model.items():
        np.testing.assert_allclose(ours.model[name].numpy(), weights.numpy(), atol=1e-4)
    return len(runs)


# Each takes the errors of the rows, their number, and a namespace of outside things.
FOLLOWED = {
    "len": lambda e, n, _: cn.sum(e) / len(e),
    "arithmetic": lambda e, n, _: cn.sum(e) * (n**-0.5 / round(1.5 * n) + math.ceil(n / 7) % 2 / 1000),
    "branch": lambda e, n, _: cn.mean(e) * (2.0 if n > 100 else 0.5),
    "slices": lambda e, n, _: cn.mean(e[: n // 2 + 1]) + cn.mean(e[::-3]) * e[-1] / 100,
    "outside array": lambda e, n, outside: cn.mean(e * outside.table[-n:]),
    "random": lambda e, n, outside: cn.mean(e * outside.generator.uniform(size=(n,))),
    "upload and arange": lambda e, n, _: cn.mean(e * cn.arange(n, device=e.device) * np.float32([0.01])[:1]) / 4,
}
DECLINED = {
    "float": (lambda e, n, _: cn.sum(e) / float(n), "plain number"),
    "key": (lambda e, n, _: cn.mean(e) * {160: 2.0}.get(n, 1.0), "key"),
    "text": (lambda e, n, _: cn.mean(e) * len(f"{n}") / 2, "text"),
    "NumPy": (lambda e, n, _: cn.mean(e) * (1.0 if n < np.int64(100) else 0.5), "int64"),
    "swallowed error": (lambda e, n, _: cn.mean(e) * swallowed(n), "plain number"),
    "type": (lambda e, n, _: cn.mean(e) * (0.5 if type(n) is int else 1.0), "differed"),
    "host read": (lambda e, n, _: cn.mean(e) * (0.5 if cn.mean(e) > 1.2 else 1.0), "on the host"),
}


def of_errors(function):
    def make_loss(device):
        table = cn.asarray(np.linspace(0, 1, 400, dtype=np.float32), device=device)
        outside = SimpleNamespace(table=table, generator=cn.random.Generator(1, device))
        return lambda model, x, y: function(errors(model, x, y), x.shape[0], outside)

    return make_loss


@pytest.mark.parametrize("name", FOLLOWED)
def test_what_a_loss_does_with_a_size_is_followed(gpu, name):
    assert train_both(gpu, of_errors(FOLLOWED[name])) < len(SIZES) - 8


@pytest.mark.parametrize("name", DECLINED)
def test_any_other_use_leaves_the_loss_running_and_says_why(gpu, name, caplog):
    function, reason = DECLINED[name]
    with caplog.at_level(logging.INFO, "cupynn.sizes"):
        assert train_both(gpu, of_errors(function)) == len(SIZES) + (name != "host read")
    assert re.search(f"runs in Python at every call, because .*{reason}", caplog.text)


def test_two_sizes_a_number_and_named_terms(gpu):
    def loss(model, first, second, weight):
        parts = cn.mean(errors(model, *first)), cn.mean(errors(model, *second))
        return parts[0] + weight * parts[1], {"second": parts[1], "rows": len(first[0]) + len(second[0])}

    def batch(rng, size):
        return line_batch(rng, size), line_batch(rng, int(rng.integers(60, 120))), 1 / size

    assert train_both(gpu, lambda _: loss, range(17, 57), batch, has_aux=True) < 25


def test_without_capture_the_loss_runs_at_every_step(gpu):
    assert train_both(gpu, lambda _: line_loss, capture=False) == len(SIZES)


def steps(trainer, gpu, sizes):
    ones = cn.ones(1000, device=gpu)
    return [float(trainer.step(ones[:size])) for size in sizes]


def frozen(gpu, loss):
    return cn.Trainer(cn.ones((), device=gpu), loss, cn.optimizers.SGD(0.0))


def test_a_rebound_variable_is_followed_at_once(gpu):
    weight = 1.0
    trainer = frozen(gpu, lambda model, x: model * weight * cn.max(x))
    assert set(steps(trainer, gpu, range(130, 160))) == {1.0} and replays_since_a_check(trainer._replayer)
    weight = 2.0
    assert set(steps(trainer, gpu, range(160, 190))) == {2.0} and replays_since_a_check(trainer._replayer)


@pytest.mark.parametrize("kind", ["number", "upload", "array"])
def test_a_change_out_of_sight_is_followed_and_the_stale_steps_are_counted(gpu, kind):
    make = {"number": float, "upload": lambda v: np.float32([v]), "array": lambda v: cn.full((), v, device=gpu)}[kind]
    get = (box := {"weight": make(1.0)}).get
    trainer = frozen(gpu, lambda model, x: cn.sum(model * get("weight")) * cn.max(x))
    steps(trainer, gpu, range(130, 170))
    box["weight"] = make(2.0)
    with pytest.warns(UserWarning, match="stale") as caught:
        seen = steps(trainer, gpu, range(170, 250))
    stale = seen.count(1.0)
    assert seen == [1.0] * stale + [2.0] * (80 - stale) and replays_since_a_check(trainer._replayer)
    assert 0 < stale <= int(re.search(r"up to (\d+)", str(caught[0].message))[1]) < LONGEST_TRUST


def test_a_value_that_changes_at_every_step_is_never_stale(gpu):
    get = (box := {}).get
    trainer = frozen(gpu, lambda model, x: model * get("weight") * cn.max(x))
    for size in range(130, 200):
        box["weight"] = float(size)
        assert steps(trainer, gpu, [size]) == [size]


def test_a_nested_setting_that_is_changed_for_one_step_is_followed(gpu):
    box = SimpleNamespace(deep=SimpleNamespace(weight=1.0))
    trainer, weights = frozen(gpu, lambda model, x: model * box.deep.weight * cn.max(x)), [*[1.0] * 29, 2.0] * 2
    for size, box.deep.weight in enumerate([*weights, *[1.0] * 20], 130):
        assert steps(trainer, gpu, [size]) == [box.deep.weight]
    assert replays_since_a_check(trainer._replayer)


def test_a_loss_that_counts_its_calls_runs_once_at_each_step(gpu):
    calls = []
    trainer = frozen(gpu, lambda model, x: calls.append(None) or model * (1 + len(calls) // 25) * cn.max(x))
    assert steps(trainer, gpu, range(130, 170)) == [1.0] * 24 + [2.0] * 16


def test_a_loss_gets_every_item_of_its_iterator(gpu):
    batches = iter(cn.arange(30.0, device=gpu))
    assert steps(frozen(gpu, lambda model, x: model * next(batches) * cn.max(x)), gpu, range(130, 160)) == [*range(30)]


@pytest.mark.parametrize("room", [137, 138, 139])
def test_a_buffer_that_a_loss_grows_is_real(gpu, room):
    box = SimpleNamespace(deep=SimpleNamespace(buffer=cn.ones(room, device=gpu)))

    def loss(model, x):
        if len(box.deep.buffer) < len(x):
            box.deep.buffer = cn.ones(400, device=gpu)
        return model * cn.max(x * box.deep.buffer[: len(x)])

    assert set(steps(frozen(gpu, loss), gpu, range(130, 160))) == {1.0}


def test_random_numbers_from_the_host_stay_fresh(gpu):
    rng, twin = np.random.default_rng(0), np.random.default_rng(0)
    trainer = frozen(gpu, lambda model, x: model * (2.0 if rng.random() < 0.1 else 1.0) * cn.max(x))
    assert steps(trainer, gpu, range(130, 190)) == [2.0 if twin.random() < 0.1 else 1.0 for _ in range(60)]


@pytest.mark.parametrize("kept", [lambda x: x, lambda x: x[1:], lambda x: x + 0])
def test_arrays_that_a_loss_keeps_are_all_real(gpu, kept):
    note = unseen(log := [])
    trainer = frozen(gpu, lambda model, x: note(kept(x)) or model * cn.max(x))
    steps(trainer, gpu, range(130, 150))
    assert [array.numpy()[0] for array in log] == [1.0] * 20


def test_a_size_that_a_loss_keeps_works_as_a_number(gpu):
    note = unseen(log := [])
    trainer = frozen(gpu, lambda model, x: note(len(x)) or model * cn.max(x))
    steps(trainer, gpu, range(130, 160))
    plain = [*range(130, 139), *range(138, 160)]  # The run on unknown sizes is one more.
    assert log == plain and str(log) == str(plain) and pickle.loads(pickle.dumps(log)) == plain
    assert (np.mean(log), sum(0.5 * n for n in log), set(log)) == (np.mean(plain), sum(plain) / 2, set(plain))


def test_the_errors_of_a_loss_are_raised_at_their_size(gpu):
    trainer = frozen(gpu, lambda model, x: model * (1 / (len(x) - 170)) * cn.max(x))
    steps(trainer, gpu, range(130, 160))
    with pytest.raises(ZeroDivisionError):
        steps(trainer, gpu, [170])
    assert steps(trainer, gpu, [172]) == [0.5] and trainer.steps == 31


def test_jit_gives_new_results_and_repeats_its_writes(gpu):
    total, note = cn.zeros((), device=gpu), unseen(runs := [])

    @cn.jit
    def function(x, factor):
        note(None)
        total[...] = total + cn.sum(x)
        return {"scaled": factor * x[1:], "rows": len(x)}

    results = {n: function(cn.ones(n, device=gpu), 1 / n) for n in range(130, 170)}
    assert float(total) == sum(results) and len(runs) < 20
    for n, result in results.items():
        np.testing.assert_allclose(result["scaled"].numpy(), np.full(n - 1, 1 / n), rtol=1e-6)
        assert int(result["rows"]) == n
    _, pull = cn.vjp(lambda w: w * total, cn.ones((), device=gpu))
    ran = len(runs)
    function(cn.ones(170, device=gpu), 1.0)
    with pytest.raises(TypeError, match="overwritten"):
        pull(cn.ones((), device=gpu))
    assert len(runs) == ran


def test_jit_keeps_writing_to_its_arguments(gpu):
    @cn.jit
    def double(x):
        x[...] = 2 * x

    for n in range(130, 150):
        double(x := cn.ones(n, device=gpu))
        assert x.tolist() == [2.0] * n


def test_another_thread_is_in_no_notes():
    device, note = DryRun(typical_limits(90)), unseen(seen := [])

    def loss(model, x):
        other = threading.Thread(target=lambda: note(type(cn.zeros(len([1, 2]), device=device).memory)))
        other.start()
        other.join()
        return model * cn.max(x)

    steps(trainer := frozen(device, loss), device, range(130, 160))
    assert set(seen) == {np.ndarray} and replays_since_a_check(trainer._replayer)
    assert set(vars(device)) == {"limits", "launched"} and len.__module__ == "builtins"


OPERATIONS = {
    "eikonal": lambda f, x: cn.linalg.norm(f.value_and_grad(x)[1], axis=1),
    "Jacobian": lambda f, x: f.value_and_grad(x, output=None)[1],
    "Laplacian": lambda f, x: f.value_grad_laplacian(x)[2],
    "Hessian": lambda f, x: f.value_grad_hessian(x)[2],
    "vmap": lambda f, x: cn.vmap(cn.grad(lambda row: f(row)[0]))(x),
    "new axes": lambda f, x: f(x[:, None])[..., None].reshape(len(x), -1)[:, :1].T @ x[:, 0][:, None],
    "joining": lambda f, x: cn.concat([f(x), cn.stack([x, x])[1]])[::-1],
    "statistics": lambda f, x: cn.std(f(x), axis=0) + cn.softmax(f(x), axis=1)[cn.argmax(x[:, 0])],
    "order": lambda f, x: cn.cumsum(cn.sort(f(x), axis=0), axis=1),
}


@pytest.mark.parametrize("name", OPERATIONS)
@pytest.mark.parametrize("deterministic", [False, True])
def test_operations_have_formulas_on_cupys_own_arrays(monkeypatch, name, deterministic):
    """No kernel runs. A formula is used only after its launches have equalled those of four real steps."""
    gpu = without_kernels(monkeypatch)
    field = cn.Field(3, 3, GRID, cn.MLP(32, 2, "Softplus"), deterministic=deterministic, device=gpu)
    trainer, x = cn.Trainer(field, lambda f, x: cn.mean(OPERATIONS[name](f, x))), cn.empty((1200, 3), device=gpu)
    for size in range(1100, 1115):
        trainer.step(x[:size])
    assert replays_since_a_check(trainer._replayer)


def without_kernels(monkeypatch):
    gpu, _ = fake_cuda(monkeypatch)
    monkeypatch.setattr("cupynn.runtime.cuda._launch_kernel", lambda *arguments: None)
    monkeypatch.setattr("cupynn.runtime.compiler.load", lambda *_: SimpleNamespace(kernel=SimpleNamespace(ptr=0)))
    return gpu


def test_the_real_device_class_trains_as_the_cpu_does(monkeypatch):
    assert train_both(fake_cuda(monkeypatch)[0], of_errors(FOLLOWED["slices"])) < len(SIZES) - 8


def test_a_frozen_field_that_is_also_called_outside_the_loss(monkeypatch):
    """There it takes its short way. Replays must see its new parameters and levels."""
    results = []
    for device in fake_cuda(monkeypatch)[0], CPU:
        teacher, x = new_field(device), cn.asarray(np.tile(POINTS, (5, 1)), device=device)
        trainer = frozen(device, lambda model, x, teacher=teacher: model * cn.mean(teacher(x) ** 2))
        losses = []
        for size in range(140, 170):
            if size == 164:
                teacher.params, teacher.max_level = 2 * teacher.params, 1
            teacher(x[:size])
            losses.append(float(trainer.step(x[:size])))
        assert device is CPU or replays_since_a_check(trainer._replayer)
        results.append(losses)
    np.testing.assert_allclose(*results, rtol=1e-4)


@pytest.mark.parametrize("name", ["_cover", "_uncover", "_with_unknown_lengths", "length"])
def test_ctrl_c_during_a_sketch_leaves_nothing_behind(name):
    device = DryRun(typical_limits(90))
    steps(trainer := frozen(device, lambda model, x: model * cn.sum(x) / len(x)), device, range(130, 139))

    def interrupt(frame, event, _):
        if (
            event == "c_return"
            and frame.f_code.co_name == name
            or event == "call"
            and frame.f_back.f_code.co_name == name
        ):
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        sys.setprofile(interrupt)  # Raising removes it.
        steps(trainer, device, [139])
    assert len.__module__ == "builtins" and type(cn.zeros(2, device=device).memory) is np.ndarray
    steps(trainer, device, range(140, 170))
    assert set(vars(device)) == {"limits", "launched"} and replays_since_a_check(trainer._replayer)


def test_a_launch_that_only_a_capture_sees_rules_a_formula_out(monkeypatch):
    def loss(model, x, y):
        if Stream.captured is not None:
            Stream.captured += 1
        return line_loss(model, x, y)

    assert train_both(fake_cuda(monkeypatch)[0], lambda _: loss) == len(SIZES) + 1


@pytest.mark.gpu
def test_cupys_own_kernels_run_at_every_step(gpu):
    import cupy

    counter = cupy.zeros((), np.float32)

    def loss(model, x):
        cupy.add(counter, 1, out=counter)
        return model * cn.max(x)

    steps(frozen(gpu, loss), gpu, range(130, 170))
    assert float(counter) == 40
