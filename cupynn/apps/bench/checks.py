"""A row's result is compared with float64 on the CPU before the row is timed."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

import cupynn as cn
from cupynn.apps.bench.workloads import LOSSES, WORKLOADS

ROWS = 4096
Gradient = Callable[[np.ndarray, np.ndarray, np.ndarray], np.ndarray]


def _exact(name: str) -> tuple[cn.Field, np.ndarray, np.ndarray]:
    """The field in float64, with tables of the size that training gives, and some of the workload's rows."""
    field = WORKLOADS[name].field(precision="float64", device="cpu")
    params = field.params.numpy()
    tables = np.abs(params) <= 1e-4
    params[tables] *= 1000
    field.params = params.astype(np.float32)
    x, targets = WORKLOADS[name].data()
    return field, x[:ROWS], targets[:ROWS]


def _require_close(name: str, actual: np.ndarray, expected: np.ndarray, tolerance: float) -> float:
    error = float(np.linalg.norm(actual - expected) / np.linalg.norm(expected))
    if not error <= tolerance:
        raise RuntimeError(f"{name} is {error:.1e} off the float64 result, and may be {tolerance:.0e} off")
    return error


def check_values(name: str) -> float:
    exact, x, _ = _exact(name)
    field = WORKLOADS[name].field()
    field.params = exact.params.numpy()
    return _require_close(name, field(x).numpy(), exact(x).numpy(), 1e-2)


def tape_gradient(name: str, field: cn.Field, x: np.ndarray, targets: np.ndarray) -> np.ndarray:
    arrays = [cn.asarray(array, device=field.device) for array in (x, targets)]
    return cn.grad(lambda params: LOSSES[name](field._bound(params), *arrays))(field.params).numpy()


def check_gradient(name: str, gradient: Gradient) -> float:
    """`gradient` takes parameters, points and targets. Rounding flips a few ReLUs, which moves a gradient by more."""
    exact, x, targets = _exact(name)
    actual = gradient(exact.params.numpy().astype(np.float32), x, targets)
    tolerance = 5e-2 if WORKLOADS[name].activation == "ReLU" else 1e-2
    return _require_close(name, actual, tape_gradient(name, exact, x, targets), tolerance)
