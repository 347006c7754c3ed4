"""Plain gradient descent."""

from __future__ import annotations

from dataclasses import dataclass

from cupynn.common.config import setting
from cupynn.runtime.device import Gpu
from cupynn.training.optimizers.base import Descent, register
from cupynn.training.optimizers.clock import StepState
from cupynn.training.optimizers.update import Update
from cupynn.training.settings import non_negative


@dataclass(frozen=True, repr=False)
class SGD(Descent):
    """Plain gradient descent, without momentum.

    Args:
        learning_rate: A number, or a `cupynn.CosineDecay`.
        l2_reg: Adds this multiple of each parameter to its gradient.

    Example:
        >>> w = cn.ones(())
        >>> loss = cn.Trainer(w, lambda w: w**2, cn.optimizers.SGD(0.25)).step()
        >>> round(float(w), 3)
        0.5
    """

    l2_reg: float = setting(non_negative, 1e-8)


class SgdUpdate(Update[SGD]):
    def launch(self, gpu: Gpu) -> None:
        self.launch_elementwise(gpu, "sgd", self.span, l2_reg=self.settings.l2_reg)

    def compute(self, state: StepState) -> None:
        weights = self.span.weights
        weights -= state.rate * (self.span.gradient + self.settings.l2_reg * weights)


register(SGD, SgdUpdate)
