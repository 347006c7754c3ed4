"""`Reach` sees a change to what a function can read, and no change to what it cannot."""

import functools
from dataclasses import dataclass
from types import ModuleType, SimpleNamespace

import numpy as np
import pytest

import cupynn as cn
from cupynn.autodiff.capture.reach import Reach


@dataclass(slots=True)
class Slots:
    weight: float = 1.0
    step: int = 0


class Loss:
    scale = 1.0

    def __init__(self):
        self.config, self.module = SimpleNamespace(slots=Slots(), step=0), ModuleType("settings")
        self.table, self.terms, self.by_name = np.ones(3), ([1.0],), {"a": {"b": 1.0}}
        self.module.rate, self.loader = 1.0, iter(())

    @property
    def weight(self):
        return self.config.slots.weight * self.module.rate

    def rest(self):
        return self.table[0] * self.terms[0][0] * self.by_name["a"]["b"] * self.scale

    def __call__(self, x):
        return cn.sum(x) * self.weight * self.rest()


CHANGES = {
    "slot": lambda loss: setattr(loss.config.slots, "weight", 2.0),
    "module": lambda loss: setattr(loss.module, "rate", 2.0),
    "over the class": lambda loss: setattr(loss, "scale", 2.0),
    "NumPy": lambda loss: loss.table.fill(2),
    "list": lambda loss: loss.terms[0].clear(),
    "dict": lambda loss: loss.by_name["a"].update(b=2.0),
}


@pytest.mark.parametrize("name", CHANGES)
@pytest.mark.parametrize("wrap", [lambda f: f, lambda f: cn.grad(functools.partial(lambda g, x: g(x), f.__call__))])
def test_only_what_is_read_counts(name, wrap):
    reach = Reach(wrap(loss := Loss()))
    loss.config.step, loss.config.slots.step, loss.module.rate = 1, 1, float("1")
    assert not (reach.changed() or reach.has_source)
    CHANGES[name](loss)
    assert reach.changed()


@pytest.mark.parametrize("source", [iter([1]), np.random.default_rng(0)])
def test_a_source_of_new_values_is_found(source):
    box = SimpleNamespace(deep=SimpleNamespace(source=source))
    assert Reach(lambda: box.deep.source).has_source
