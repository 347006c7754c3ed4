"""Novograd: the launches of novograd.cu, and their twin."""

from __future__ import annotations

import dataclasses
import math
from dataclasses import dataclass

import numpy as np

from cupynn.common.config import setting
from cupynn.runtime.device import Gpu
from cupynn.runtime.kernel import constants
from cupynn.training.kernels import specialise
from cupynn.training.optimizers.base import Descent, register
from cupynn.training.optimizers.clock import StepState
from cupynn.training.optimizers.update import Build, GroupedUpdate, Slot, decayed, safe_epsilon
from cupynn.training.settings import below_one, non_negative


@dataclass(frozen=True, repr=False)
class Novograd(Descent):
    """Momentum on gradients that are normalised for each matrix, bias, grid level and array as a whole.

    Args:
        learning_rate: A number, or a `cupynn.CosineDecay`.
        beta1: The decay of the momentum, from 0 to below 1.
        beta2: The decay of the running mean of each block's squared gradient norm.
        epsilon: Added to the root of that mean, before dividing by it.
        relative_decay: Each step shrinks a weight by this share of itself, times the learning rate.
        absolute_decay: Each step moves a weight towards zero by this amount, times the learning rate.

    Example:
        >>> w = cn.ones(4)
        >>> loss = cn.Trainer(w, lambda w: cn.sum(w**2), cn.optimizers.Novograd(0.1)).step()
        >>> round(float(w[0]), 3)
        0.95
    """

    beta1: float = setting(below_one, 0.9)
    beta2: float = setting(below_one, 0.999)
    epsilon: float = setting(non_negative, 1e-8)
    _: dataclasses.KW_ONLY
    relative_decay: float = setting(non_negative, 0.0)
    absolute_decay: float = setting(non_negative, 0.0)


class NovogradUpdate(GroupedUpdate[Novograd]):
    """A group's second moment starts from its first gradient that is not zero, as a masked grid level needs."""

    def prepare(self, slot: Slot, build: Build) -> None:
        super().prepare(slot, build)
        self.first_moments = self.keep("first_moments")
        self.second_moments = self.keep("per_layer_second_moments", np.float64, (len(self.span.groups),))
        self.epsilon = safe_epsilon(self.settings.epsilon, 0, self.span.dtype)

    def launch(self, gpu: Gpu) -> None:
        settings, length = self.settings, self.row_length(gpu)
        generated = constants(
            BETA1=settings.beta1,
            BETA2=settings.beta2,
            EPSILON=self.epsilon,
            RELATIVE_DECAY=settings.relative_decay,
            ABSOLUTE_DECAY=settings.absolute_decay,
        )
        partial_sums = gpu.empty((len(self.span.groups), length), np.float64)
        for entry, blocks in ("sum_squares", length), ("second_moment", 1), ("step", length):
            self.launch_on(
                gpu,
                specialise("novograd.cu", entry, self.span.dtype, generated),
                self.rows_of(blocks),
                groups=gpu.address(self.groups),
                partial_sums=gpu.address(partial_sums),
                n_partial_sums=length,
                second_moments=gpu.address(self.second_moments),
                first_moments=gpu.address(self.first_moments),
            )

    def compute(self, state: StepState) -> None:
        settings = self.settings
        beta1 = 0.0 if state.step == 1 else settings.beta1
        for index, group in enumerate(self.span.groups):
            part = slice(group.begin, group.end)
            weights, gradient, m = self.span.weights[part], self.span.gradient[part], self.first_moments[part]
            v, total = self.second_moments[index], np.square(gradient, dtype=np.float64).sum()
            v = self.second_moments[index] = settings.beta2 * v + (1 - settings.beta2) * total if v else total
            m[...] = beta1 * m + (1 - beta1) / (math.sqrt(v) + self.epsilon) * gradient
            weights[...] = decayed(weights, state.rate, settings) - state.rate * m


register(Novograd, NovogradUpdate)
