"""A captured step follows whatever its loss reads, however that is changed."""

import functools
import re
import warnings
from types import SimpleNamespace

import numpy as np
import pytest

import cupynn as cn
from cupynn.autodiff.capture.replay import LONGEST_TRUST


def ways_to_read(gpu, box):
    """Each loss is its model times `box.deep.weight`, once `change` has been called."""
    host, listed, settings, key = np.ones(1, np.float32), [1.0], {"weight": 1.0}, "weight"
    table = cn.asarray([1.0, 2.0], device=gpu)
    box.deep = SimpleNamespace(weight=1.0, array=table[0] + 0)

    def change():
        box.deep.weight = host[0] = listed[0] = settings[key] = 2.0
        box.deep.array = table[1] + 0

    def index():
        return int(settings["weight"]) - 1

    def operands(model):
        a, b = model * 2.5, model * 1.5
        return model * 1.5 - 0.5 * ((b - a) if index() else (a - b))

    return change, {
        "nested attribute": lambda model: model * box.deep.weight,
        "key in a variable": lambda model: model * settings[key],
        "NumPy array": lambda model: cn.sum(model * host),
        "list": lambda model: model * listed[0],
        "helper function": lambda model: model * (index() + 1.0),
        "partial": functools.partial(lambda model, options: model * options["weight"], options=settings),
        "another array": lambda model: model * box.deep.array,
        "slice of an outside array": lambda model: model * table[index()],
        "slice of an intermediate": lambda model: cn.stack([model, 2 * model])[index()],
        "shape": lambda model: cn.sum(cn.broadcast_to(model, (index() + 1,))),
        "branch": lambda model: model + model if index() else cn.abs(model),
        "order of operands": operands,
    }


def frozen(gpu, loss):
    return cn.Trainer(cn.ones((), device=gpu), loss, cn.optimizers.SGD(0.0))


@pytest.mark.parametrize("name", list(ways_to_read("cpu", SimpleNamespace())[1]))
def test_a_change_is_followed_and_the_stale_steps_are_counted(gpu, name):
    change, losses = ways_to_read(gpu, SimpleNamespace())
    trainer = frozen(gpu, losses[name])
    assert {float(trainer.step()) for _ in range(60)} == {1.0}
    change()
    with pytest.warns(UserWarning, match="stale") as caught:
        seen = [float(trainer.step()) for _ in range(100)]
    stale, (warning,) = seen.count(1.0), caught
    assert seen == [1.0] * stale + [2.0] * (100 - stale) and warning.filename == __file__
    assert stale <= int(re.search(r"up to (\d+)", str(warning.message))[1]) < 50
    assert not trainer._replayer.disabled


def test_a_change_between_two_fits_is_followed_at_once(gpu):
    change, losses = ways_to_read(gpu, SimpleNamespace())
    trainer = frozen(gpu, losses["helper function"])
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        trainer.fit(70, progress=False)
        change()
        assert set(trainer.fit(40, progress=False)) == {2.0}


@pytest.mark.parametrize("first", [0, 70])
def test_a_value_that_changes_at_every_step_makes_steps_eager(gpu, first):
    """Each run of the loss takes one number, so a second run for one step would leave a gap."""
    numbers, box = iter(range(1, 1000)), SimpleNamespace(deep=SimpleNamespace(is_on=not first))
    trainer = frozen(gpu, lambda model: model * (next(numbers) if box.deep.is_on else 0))
    for _ in range(first):
        trainer.step()
    box.deep.is_on = True
    with pytest.warns(UserWarning) as caught:
        seen = [float(trainer.step()) for _ in range(60)]
    stale = seen.count(0)
    assert seen[stale:] == list(range(1, 61 - stale)) and stale <= (LONGEST_TRUST if first else 0)
    assert len(caught) == 1 + bool(first) and "changes at every step" in str(caught[-1].message)


def test_a_value_that_keeps_changing_makes_steps_eager(gpu):
    box = SimpleNamespace(deep=SimpleNamespace(epoch=0))
    trainer, seen = frozen(gpu, lambda model: model * box.deep.epoch), []
    with pytest.warns(UserWarning) as caught:
        for step in range(150):
            box.deep.epoch = step // 10
            seen.append(float(trainer.step()))
    assert seen[80:] == [step // 10 for step in range(80, 150)]
    assert len(caught) == 2 and "again and again" in str(caught[1].message)


def test_a_loss_that_never_changes_is_seldom_run_and_never_blamed(gpu):
    field = cn.Field(2, 1, cn.HashGrid(n_levels=2, log2_hashmap_size=5), cn.MLP(16, 1), "float32", device=gpu)
    runs, offsets = [], np.float32([0.1, 0.2])

    def loss(field):
        runs.append(None)
        x = cn.random.uniform(size=(5, 2), device=gpu) + offsets
        y, slope = field.value_and_grad(x)
        for _ in range(50):  # More than one kernel can hold.
            y = cn.sin(y) + x[:, :1]
        return cn.mean(y) + cn.mean(slope**2)

    trainer = cn.Trainer(field, loss)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        for _ in range(200):
            trainer.step()
    assert len(runs) <= 13


def test_a_loss_that_starts_to_raise_keeps_raising(gpu):
    box = SimpleNamespace(deep=SimpleNamespace(divisor=1))
    trainer = frozen(gpu, lambda model: model * (1 / box.deep.divisor))
    trainer.fit(3, progress=False)
    box.deep.divisor = 0
    for _ in range(2):
        with pytest.raises(ZeroDivisionError):
            trainer.step()
    box.deep.divisor = 4
    assert float(trainer.step()) == 0.25 and trainer.steps == 4
