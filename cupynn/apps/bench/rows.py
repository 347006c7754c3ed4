"""The rows that need no PyTorch."""

from __future__ import annotations

import re
from collections.abc import Callable, Collection
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

import cupynn as cn
from cupynn.apps.bench import checks
from cupynn.apps.bench.workloads import LOSSES, WORKLOADS, squared_error

Step = Callable[[], Any]


@dataclass(frozen=True)
class Row:
    check: Callable[[], float]  # Returns the relative error, or raises.
    set_up: Callable[[], Step]
    steps_in_row: int = 1  # What the peer's figure covers.


def matching(pattern: str, names: Collection[str]) -> list[str]:
    """The names that a user's pattern selects. It raises a ValueError if there are none."""
    try:
        found = [name for name in names if re.search(pattern, name)]
    except re.error as error:
        raise ValueError(f"{pattern!r} is not a regular expression: {error}") from error
    if not found:
        raise ValueError(f"no row matches {pattern!r}; the rows are {', '.join(names)}")
    return found


def _trainer(name: str, field: cn.Field, optimizer: Any) -> cn.Trainer:
    return cn.Trainer(field, "L2" if LOSSES[name] is squared_error else LOSSES[name], optimizer)


def training_step(name: str, deterministic: bool = False) -> Step:
    first_order = LOSSES[name] is squared_error
    adam = cn.Adam(1e-2 if first_order else 1e-3, beta2=0.99, epsilon=1e-15, l2_reg=1e-6 if first_order else 0)
    field = WORKLOADS[name].field(deterministic=deterministic)
    return partial(_trainer(name, field, adam).step, *map(cn.asarray, WORKLOADS[name].data()))


def _trainer_gradient(name: str, params: np.ndarray, x: np.ndarray, targets: np.ndarray) -> np.ndarray:
    """From how far one large step of plain descent moves the parameters, once steps are being replayed."""
    field, rate = WORKLOADS[name].field(), 2.0**20
    trainer, batch = _trainer(name, field, cn.optimizers.SGD(rate, l2_reg=0)), [cn.asarray(x), cn.asarray(targets)]
    for _ in range(4):
        field.params = params
        trainer.step(*batch)
    return (params - field.params.numpy()) / rate


def check_training(name: str) -> float:
    return checks.check_gradient(name, partial(_trainer_gradient, name))


def inference_step(name: str) -> Step:
    return partial(WORKLOADS[name].field(), cn.asarray(WORKLOADS[name].data()[0]))


def _surface_trainer() -> cn.Trainer:
    from cupynn.apps.sdf import fit, training
    from cupynn.runtime.discovery import resolve

    return training.build_trainer(fit.load_shape(None), training.GPU_RECIPE, resolve("cuda"))


def _check_surface() -> float:
    """The mean distance that the fitted field gives to points of the surface."""
    from cupynn.apps.sdf.fit import load_shape

    trainer = _surface_trainer()
    trainer.fit(2000, progress=False)
    error = float(cn.mean(abs(trainer.model(load_shape(None).points))))
    if not error < 1e-3:
        raise RuntimeError(f"the fitted surface is {error:.1e} off")
    return error


ROWS = {f"{name}/train": Row(partial(check_training, name), partial(training_step, name)) for name in WORKLOADS}
ROWS["sdf/fit"] = Row(_check_surface, lambda: _surface_trainer().step, steps_in_row=2000)
for _name in ("image", "nerf_uniform", "nerf_rays", "oneblob128", "mlp64"):
    ROWS[f"{_name}/infer"] = Row(partial(checks.check_values, _name), partial(inference_step, _name))
