"""The settings of BFGS and L-BFGS."""

from __future__ import annotations

import os
from abc import abstractmethod
from dataclasses import dataclass

import numpy as np

from cupynn.common import checks
from cupynn.common.config import setting
from cupynn.runtime.device import Device, Gpu
from cupynn.training.optimizers import schedules
from cupynn.training.optimizers.base import Descent, register
from cupynn.training.optimizers.schedules import LearningRate
from cupynn.training.optimizers.wrappers import Untrained
from cupynn.training.search.curvature import Dense, Estimate, Keep, Limited

MOST_DENSE = 2**15  # Parameters, whose matrix takes 8 GiB.


@dataclass(frozen=True, repr=False)
class QuasiNewton(Descent):
    learning_rate: LearningRate = setting(schedules.learning_rate, 1.0)

    @abstractmethod
    def _estimate(self, size: int, dtype: np.dtype, device: Device, keep: Keep) -> Estimate: ...


@dataclass(frozen=True, repr=False)
class BFGS(QuasiNewton):
    """A quasi-Newton method with a dense matrix. It takes small float64 networks to errors far below Adam's.

    A step evaluates the loss twice, with the same random numbers, and moves the weights only if the loss falls. In a
    long `Trainer.fit` on one tuple of arguments, once is enough. The matrix takes 8 bytes for each pair of parameters,
    of which there may be 32,768. It cannot be nested in a wrapper.

    Args:
        learning_rate: The greatest length of a line search's first trial, as a share of the quasi-Newton step.
        self_scaled: Whether to use the self-scaled Broyden update, which is usually much faster, or the classic one.

    Example:
        >>> w = cn.zeros(2, dtype="float64")
        >>> def rosenbrock(w):
        ...     return (1 - w[0]) ** 2 + 100 * (w[1] - w[0] ** 2) ** 2
        >>> losses = cn.Trainer(w, rosenbrock, cn.optimizers.BFGS()).fit(30, progress=False)
        >>> [round(value, 3) for value in w.tolist()]
        [1.0, 1.0]
    """

    self_scaled: bool = setting(checks.boolean, True)

    def _estimate(self, size: int, dtype: np.dtype, device: Device, keep: Keep) -> Estimate:
        need = f"BFGS needs a matrix of {8 * size**2 / 2**30:,.1f} GiB for {size:,} parameters"
        advice = "use LBFGS or SOAP, or a smaller model"
        if size > MOST_DENSE:
            raise ValueError(f"{need}, which is too much memory: its limit is {MOST_DENSE:,} parameters; {advice}")
        try:
            _check_memory(device, 8 * size**2)
            return Dense(size, self.self_scaled, keep)
        except MemoryError:
            raise MemoryError(f"{need}, and {device} has too little memory; {advice}") from None


@dataclass(frozen=True, repr=False)
class LBFGS(QuasiNewton):
    """BFGS with limited memory, for models whose dense matrix would not fit. Its steps work as those of `BFGS` do.

    Args:
        learning_rate: The greatest length of a line search's first trial, as a share of the quasi-Newton step.
        history_size: How many of the latest steps it keeps, up to 1,024. Each costs two copies of the parameters.

    Example:
        >>> w = cn.zeros(2, dtype="float64")
        >>> trainer = cn.Trainer(w, lambda w: (w[0] - 1) ** 2 + 9 * (w[1] - 2) ** 2, cn.optimizers.LBFGS())
        >>> losses = trainer.fit(8, progress=False)
        >>> [round(value, 3) for value in w.tolist()]
        [1.0, 2.0]
    """

    history_size: int = setting(checks.integer(1, 1024), 100)

    def _estimate(self, size: int, dtype: np.dtype, device: Device, keep: Keep) -> Estimate:
        need = 2 * self.history_size * size * dtype.itemsize
        try:
            _check_memory(device, need)
            return Limited(size, self.history_size, dtype, keep)
        except MemoryError:
            lack = f"{need / 2**30:,.1f} GiB for {size:,} parameters, and {device} has too little memory"
            raise MemoryError(f"LBFGS needs {lack}; lower its history_size") from None


def _check_memory(device: Device, n_bytes: int) -> None:
    """Linux lends zeros that it does not have, and ends the program when they are written."""
    is_lazy = not isinstance(device, Gpu) and "SC_PHYS_PAGES" in getattr(os, "sysconf_names", {})
    if is_lazy and n_bytes > 0.8 * os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"):
        raise MemoryError


# The line search moves the weights. What is left to the update is to count the step and clear the gradient.
register(BFGS, Untrained)
register(LBFGS, Untrained)
