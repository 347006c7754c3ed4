"""The optimizers' settings, with tiny-cuda-nn's names and defaults. They hold no state: a `Trainer` does.

*Matrix* parameters are a network's. *Non-matrix* ones are an encoding's tables, and plain arrays.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from cupynn.fields import checks
from cupynn.fields.checks import boolean
from cupynn.fields.config import Config
from cupynn.training import schedules
from cupynn.training.schedules import LearningRate
from cupynn.training.settings import below_one, count, each, fraction, non_negative, positive_count, setting

__all__ = [
    "EMA",
    "SGD",
    "Adam",
    "Average",
    "Batched",
    "Composite",
    "ExponentialDecay",
    "Lookahead",
    "Novograd",
    "Optimizer",
    "Shampoo",
]

MAX_NESTING = 16


class Optimizer(Config):
    """The base of every optimizer."""


@dataclass(frozen=True, repr=False)
class Descent(Optimizer):
    """An optimizer that follows the gradient itself."""

    learning_rate: LearningRate = setting(schedules.learning_rate, 1e-3)


@dataclass(frozen=True, repr=False)
class Adam(Descent):
    """Adam, with a step count for each parameter. A table entry whose gradient is zero sits the step out."""

    beta1: float = setting(below_one, 0.9)
    beta2: float = setting(below_one, 0.999)
    epsilon: float = setting(non_negative, 1e-8)
    l2_reg: float = setting(non_negative, 1e-8)
    _: dataclasses.KW_ONLY
    relative_decay: float = setting(non_negative, 0.0)
    absolute_decay: float = setting(non_negative, 0.0)
    adabound: bool = setting(boolean, False)
    clipping_magnitude: float = setting(non_negative, 0.0)
    gradient_clipping_magnitude: float = setting(non_negative, 0.0)
    non_matrix_learning_rate_factor: float = setting(non_negative, 1.0)
    non_matrix_l2_reg: float = setting(non_negative, 0.0)
    optimize_matrix_params: bool = setting(boolean, True)
    optimize_non_matrix_params: bool = setting(boolean, True)
    skip_zero_grad_non_matrix_params: bool = setting(boolean, True)


@dataclass(frozen=True, repr=False)
class SGD(Descent):
    """Plain gradient descent."""

    l2_reg: float = setting(non_negative, 1e-8)


@dataclass(frozen=True, repr=False)
class Novograd(Descent):
    """Momentum on gradients that are normalised for each matrix, bias, grid level and array as a whole."""

    beta1: float = setting(below_one, 0.9)
    beta2: float = setting(below_one, 0.999)
    epsilon: float = setting(non_negative, 1e-8)
    _: dataclasses.KW_ONLY
    relative_decay: float = setting(non_negative, 0.0)
    absolute_decay: float = setting(non_negative, 0.0)


@dataclass(frozen=True, repr=False)
class Shampoo(Descent):
    """Adam's direction, preconditioned on both sides of each of a network's matrices."""

    beta1: float = setting(below_one, 0.9)
    beta2: float = setting(below_one, 0.99)
    epsilon: float = setting(non_negative, 1e-8)
    l2_reg: float = setting(non_negative, 1e-5)
    _: dataclasses.KW_ONLY
    beta3: float = setting(below_one, 0.9)
    beta_shampoo: float = setting(below_one, 0.9)
    identity: float = setting(fraction, 0.01)
    cg_on_momentum: bool = setting(boolean, True)
    frobenius_normalization: bool = setting(boolean, True)
    relative_decay: float = setting(non_negative, 0.0)
    absolute_decay: float = setting(non_negative, 0.0)


def as_optimizer(name: str, value: Any) -> Optimizer:
    """`value`, or what it describes if it is a tiny-cuda-nn dict."""
    if isinstance(value, Mapping):
        return _from_config(value, 0)
    if not (isinstance(value, Optimizer) and type(value) in _TYPES.values()):
        raise checks.refusal(name, "an optimizer such as cupynn.Adam(), or a dict", value)
    return value


@dataclass(frozen=True, repr=False)
class Wrapper(Optimizer):
    """An optimizer that works around one other."""

    nested: Optimizer = setting(as_optimizer, Adam())


@dataclass(frozen=True, repr=False)
class EMA(Wrapper):
    """Keeps a debiased exponential average of the weights, for `Trainer.inference_model`."""

    decay: float = setting(below_one, 0.99)


@dataclass(frozen=True, repr=False)
class Average(Wrapper):
    """Keeps the mean of the weights after each of the last `n_samples` steps, for `Trainer.inference_model`."""

    n_samples: int = setting(checks.integer(1, 2**16), 128)


@dataclass(frozen=True, repr=False)
class Batched(Wrapper):
    """Steps once for every `batch_size_multiplier` gradients, with their mean."""

    batch_size_multiplier: int = setting(positive_count, 16)


@dataclass(frozen=True, repr=False)
class Lookahead(Wrapper):
    """Every `n_steps` steps, slow weights move `alpha` of the way to the weights, which restart from there."""

    alpha: float = setting(fraction, 0.5)
    n_steps: int = setting(positive_count, 16)


@dataclass(frozen=True, repr=False)
class ExponentialDecay(Wrapper):
    """Multiplies the learning rate by `decay_base` every `decay_interval` steps, from `decay_start` to `decay_end`."""

    decay_base: float = setting(fraction, 0.1)
    decay_start: int = setting(count, 10_000)
    decay_interval: int = setting(positive_count, 10_000)
    decay_end: int = setting(count, 10_000_000)


@dataclass(frozen=True, repr=False)
class Composite(Optimizer):
    """Gives consecutive runs of parameters to different optimizers. Any that are left over are not trained.

    Its own `learning_rate` multiplies theirs.
    """

    nested: tuple[Optimizer, ...] = setting(each(as_optimizer))
    n_params_to_optimize: tuple[int, ...] = setting(each(count))
    learning_rate: LearningRate = setting(schedules.learning_rate, 1.0)

    def __post_init__(self) -> None:
        super().__post_init__()
        if len(self.nested) != len(self.n_params_to_optimize):
            raise ValueError(
                f"Composite has {len(self.nested)} nested optimizers, but {len(self.n_params_to_optimize)} "
                "entries in n_params_to_optimize"
            )


_TYPES: dict[str, Any] = {
    kind.__name__: kind
    for kind in (Adam, SGD, Novograd, Shampoo, EMA, Average, Batched, Lookahead, ExponentialDecay, Composite)
}
# Real configs keep the keys of an optimizer that they have switched away from, so only a key of none is an error.
_KEYS = {"otype", "full_precision"} | {field.name for kind in _TYPES.values() for field in dataclasses.fields(kind)}


def _check_dict(key: str, value: Any) -> Mapping[str, Any]:
    if not isinstance(value, Mapping):
        raise checks.refusal(key, "a dict", value)
    return value


def _from_config(config: Mapping[str, Any], depth: int) -> Optimizer:
    if depth > MAX_NESTING:
        raise ValueError(f"optimizers may be nested at most {MAX_NESTING} deep")
    for key in config:
        if key not in _KEYS:
            raise ValueError(f"unknown optimizer key {key!r}{checks.nearest(key, _KEYS)}")
    kind = _TYPES[checks.one_of(*_TYPES)("the optimizer's otype", config.get("otype", "Adam"))]
    if kind is Composite:
        children = each(_check_dict)("Composite's nested", config.get("nested"))
        nested = tuple(_from_config(child, depth + 1) for child in children)
        return Composite(nested, tuple(child.get("n_params_to_optimize", 0) for child in children))
    values = {field.name: config[field.name] for field in dataclasses.fields(kind) if field.name in config}
    if isinstance(values.get("nested"), Mapping):
        values["nested"] = _from_config(values["nested"], depth + 1)
    return kind(**values)
