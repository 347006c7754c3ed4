"""Plain gradient descent."""

from __future__ import annotations

from cupynn.runtime.device import Gpu
from cupynn.training.clock import Turn
from cupynn.training.optimizers import SGD
from cupynn.training.updates.base import Update


class SgdUpdate(Update[SGD]):
    def launch(self, gpu: Gpu) -> None:
        self.launch_elementwise(gpu, "sgd", self.span, self.settings.l2_reg)

    def compute(self, turn: Turn) -> None:
        weights = self.span.weights
        weights -= turn.rate * (self.span.gradient + self.settings.l2_reg * weights)
