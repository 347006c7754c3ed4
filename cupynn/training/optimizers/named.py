"""Optimizers for named parts and blocks. They become a `Composite` once the model is known."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace
from itertools import groupby
from typing import Any

from cupynn.common import checks
from cupynn.common.config import setting
from cupynn.training.optimizers import schedules
from cupynn.training.optimizers.adam import Adam
from cupynn.training.optimizers.base import Optimizer, as_optimizer, register
from cupynn.training.optimizers.schedules import LearningRate
from cupynn.training.optimizers.sgd import SGD
from cupynn.training.optimizers.wrappers import Composite, Wrapper

_FROZEN = SGD(0.0, l2_reg=0)
_or_frozen = checks.optional(as_optimizer)


def _by_name(key: str, value: Any) -> tuple[tuple[str, Optimizer | None], ...]:
    pairs = dict(value) if isinstance(value, tuple) else value  # As it is stored.
    if not (isinstance(pairs, Mapping) and all(isinstance(name, str) for name in pairs)):
        raise checks.refusal(key, "a dict from names to optimizers", value)
    return tuple((name, _or_frozen(f"{key}[{name!r}]", optimizer)) for name, optimizer in pairs.items())


@dataclass(frozen=True, repr=False)
class ByName(Optimizer):
    """Gives named parts and blocks of the model their own optimizers, and so their own learning rates.

    Args:
        optimizers: A dict from names to optimizers, where None freezes. A name is that of a part, such as "colour", or
            goes on into a field's `views`, as "colour.layer0" or "colour.layer0.bias" do. If the model is one field,
            its names start at the views. The longest name that fits a block decides.
        default: The optimizer of the other blocks, or None to freeze them.
        learning_rate: A number, or a `cupynn.CosineDecay`, that multiplies all their rates. It is the one that
            `Trainer.learning_rate` reads and sets.

    Example:
        >>> model = {"a": cn.ones(()), "b": cn.ones(())}
        >>> optimizer = cn.optimizers.ByName({"a": cn.Adam(0.5)}, default=cn.Adam(0.25))
        >>> loss = cn.Trainer(model, lambda model: model["a"] * model["b"], optimizer).step()
        >>> [round(float(value), 3) for value in model.values()]
        [0.5, 0.75]
    """

    optimizers: Mapping[str, Optimizer | None] = setting(_by_name)
    default: Optimizer | None = setting(_or_frozen, Adam())
    learning_rate: LearningRate = setting(schedules.learning_rate, 1.0)


def placed(optimizer: Optimizer, sizes: Mapping[str, int]) -> Optimizer:
    """`sizes` has the full name of each of the model's blocks, in order."""
    if isinstance(optimizer, Wrapper):
        return replace(optimizer, nested=placed(optimizer.nested, sizes))
    if not isinstance(optimizer, ByName):
        return optimizer
    chosen = dict(optimizer.optimizers)
    prefixes = {block: [block.rsplit(".", cut)[0] for cut in range(block.count(".") + 1)] for block in sizes}
    known = {prefix for each in prefixes.values() for prefix in each}
    for name in chosen:
        if name not in known:
            raise ValueError(f"the model has no part or block called {name!r}{checks.nearest(name, known)}")
    runs = groupby(sizes, lambda block: next((prefix for prefix in prefixes[block] if prefix in chosen), ""))
    nested, counts = zip(
        *[(chosen.get(name, optimizer.default) or _FROZEN, sum(map(sizes.__getitem__, run))) for name, run in runs],
        strict=True,
    )
    return Composite(nested, counts, optimizer.learning_rate)


register(ByName, None)
