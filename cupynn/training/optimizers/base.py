"""What the configs of all optimizers share. They hold no state: a `Trainer` does."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from cupynn.common import checks
from cupynn.common.config import Config, setting
from cupynn.training.optimizers import schedules
from cupynn.training.optimizers.schedules import LearningRate
from cupynn.training.settings import each

MAX_NESTING = 16


class Optimizer(Config):
    """The common type of all optimizers, for annotations. It is not for calling or subclassing.

    An optimizer is a frozen set of settings. The `Trainer` that gets it holds the state, so several may share one.

    Example:
        >>> isinstance(cn.Adam(), cn.optimizers.Optimizer)
        True
    """


@dataclass(frozen=True, repr=False)
class Descent(Optimizer):
    """An optimizer that follows the gradient itself."""

    learning_rate: LearningRate = setting(schedules.learning_rate, 1e-3)


OPTIMIZERS: dict[str, Any] = {}  # By name.
UPDATES: dict[Any, Any] = {}  # For each of those, the `Update` that carries it out.


def register(kind: type[Optimizer], update: type | None) -> None:
    """Makes an optimizer known to configs and to `Trainer`. Without an `update`, the clock does all of its work."""
    OPTIMIZERS[kind.__name__], UPDATES[kind] = kind, update


def as_optimizer(name: str, value: Any) -> Optimizer:
    """`value`, or what it describes if it is a tiny-cuda-nn dict."""
    if isinstance(value, Mapping):
        return _from_config(value, 0)
    if not (isinstance(value, Optimizer) and type(value) in UPDATES):
        raise checks.refusal(name, "an optimizer such as cupynn.Adam(), or a dict", value)
    return value


def _check_dict(key: str, value: Any) -> Mapping[str, Any]:
    if not isinstance(value, Mapping):
        raise checks.refusal(key, "a dict", value)
    return value


def _from_config(config: Mapping[str, Any], depth: int) -> Optimizer:
    if depth > MAX_NESTING:
        raise ValueError(f"optimizers may be nested at most {MAX_NESTING} deep")
    # Real configs keep the keys of an optimizer that they have switched away from, so only a key of none is an error.
    keys = {"otype", "full_precision"} | {key.name for kind in UPDATES for key in dataclasses.fields(kind)}
    for key in config:
        if key not in keys:
            raise ValueError(f"unknown optimizer key {key!r}{checks.nearest(key, keys)}")
    kind = OPTIMIZERS[checks.one_of(*OPTIMIZERS)("the optimizer's otype", config.get("otype", "Adam"))]
    if kind.__name__ == "Composite":
        children = each(_check_dict)("Composite's nested", config.get("nested"))
        nested = tuple(_from_config(child, depth + 1) for child in children)
        return kind(nested, tuple(child.get("n_params_to_optimize", 0) for child in children))
    values = {field.name: config[field.name] for field in dataclasses.fields(kind) if field.name in config}
    if isinstance(values.get("nested"), Mapping):
        values["nested"] = _from_config(values["nested"], depth + 1)
    return kind(**values)
