"""SOAP: Adam in the eigenvectors of each matrix's gradients (Vyas et al., 2024)."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

import cupynn.autodiff as ad
from cupynn.autodiff import Array
from cupynn.common.config import setting
from cupynn.runtime.device import Shape
from cupynn.training.optimizers import schedules
from cupynn.training.optimizers.base import Descent, register
from cupynn.training.optimizers.custom import ArrayUpdate, Block
from cupynn.training.optimizers.schedules import LearningRate
from cupynn.training.optimizers.spans import Group
from cupynn.training.optimizers.update import safe_epsilon
from cupynn.training.settings import below_one, non_negative, positive_count

LONGEST_SIDE = 2048  # A longer matrix gets plain Adam, since its eigenvectors would take seconds.


@dataclass(frozen=True, repr=False)
class SOAP(Descent):
    """Adam in a basis that it learns for each matrix. On equations it often ends far below Adam's error.

    A plain array with two axes counts as a matrix. Biases, a grid's tables, other arrays and matrices with a side
    above 2,048 get plain Adam. A matrix does not move in the first step, which finds its basis. The host computes the
    bases, so it waits for the GPU in the steps that renew them.

    Args:
        learning_rate: A number, or a `cupynn.CosineDecay`.
        beta1: The decay of the mean gradient.
        beta2: The decay of the mean squares, and of the products from which the bases come.
        epsilon: Is added to the root of the mean square.
        precondition_frequency: The number of steps after which the bases are renewed.

    Example:
        >>> trainer = cn.Trainer(cn.ones((2, 3)), lambda w: cn.sum(w**2), cn.optimizers.SOAP(0.1))
        >>> losses = trainer.fit(5, progress=False)
        >>> bool(losses[-1] < losses[0])
        True
    """

    learning_rate: LearningRate = setting(schedules.learning_rate, 3e-3)
    beta1: float = setting(below_one, 0.95)
    beta2: float = setting(below_one, 0.95)
    epsilon: float = setting(non_negative, 1e-8)
    precondition_frequency: int = setting(positive_count, 10)


class SoapUpdate(ArrayUpdate[SOAP]):
    """A matrix's moments are kept in its bases."""

    def state_shapes(self, group: Group, shape: Shape) -> dict[str, Shape]:
        shapes = {"first": shape, "second": shape}
        if group.kind == "table" or len(shape) != 2 or max(shape) > LONGEST_SIDE:
            return shapes
        left, right = ((side, side) for side in shape)
        return shapes | {"left": left, "right": right, "left_basis": left, "right_basis": right}

    def updated(self, block: Block, rate: Array, step: Array) -> Sequence[Array]:
        weights, gradient, state = block
        if "left" not in state:
            move, *moments = self._adam(gradient, state, step)
            return [weights - rate * move, *moments]
        left, right, beta = state["left_basis"], state["right_basis"], self.settings.beta2
        move, *moments = self._adam(left.T @ gradient @ right, state, step)
        products = [
            beta * state[side] + (1 - beta) * (g @ g.T) for side, g in (("left", gradient), ("right", gradient.T))
        ]
        return [weights - rate * (left @ move @ right.T), *moments, *products, left, right]

    def _adam(self, gradient: Array, state: dict[str, Array], step: Array) -> tuple[Array, Array, Array]:
        beta1, beta2 = self.settings.beta1, self.settings.beta2
        first = beta1 * state["first"] + (1 - beta1) * gradient
        second = beta2 * state["second"] + (1 - beta2) * gradient * gradient
        size = ad.sqrt(second / (1 - beta2**step)) + safe_epsilon(self.settings.epsilon, beta2, self.span.dtype)
        return first / (1 - beta1**step) / size, first, second

    def after_step(self) -> None:
        period = self.clock.schedules[self.index].period
        if self.clock.steps == period or self.clock.steps % (period * self.settings.precondition_frequency) == 0:
            for block in self.blocks:
                if "left" in block.state:
                    _renew_bases(block.state)


def _renew_bases(state: dict[str, Array]) -> None:
    """The moments move to the new bases, the squares as if their errors were independent."""
    turns = []
    for side in "left", "right":
        basis = np.linalg.eigh(np.nan_to_num(state[side].numpy()).astype(np.float64))[1]
        new = ad.asarray(basis, state[side].dtype, state[side].device)
        turns.append(new.T @ state[f"{side}_basis"])
        state[f"{side}_basis"][...] = new
    left, right = turns
    state["first"][...] = left @ state["first"] @ right.T
    state["second"][...] = (left * left) @ state["second"] @ (right * right).T


register(SOAP, SoapUpdate)
