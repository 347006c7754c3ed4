"""Shampoo: the launches of shampoo.cu, and their twin."""

from __future__ import annotations

import dataclasses
from dataclasses import dataclass

import numpy as np

from cupynn.common.checks import boolean
from cupynn.common.config import setting
from cupynn.runtime.device import Gpu
from cupynn.runtime.kernel import constants
from cupynn.runtime.transfers import striding_blocks
from cupynn.training.kernels import specialise
from cupynn.training.optimizers.base import Descent, register
from cupynn.training.optimizers.clock import StepState
from cupynn.training.optimizers.spans import Group
from cupynn.training.optimizers.update import Build, GroupedUpdate, Slot, decayed, safe_epsilon
from cupynn.training.settings import below_one, fraction, non_negative

# Roots are costly and change slowly: they are refreshed often at first, then rarely.
_EARLY_STEPS, _EARLY_INTERVAL, _LATE_INTERVAL = 100, 10, 200
_SLOTS = 3  # Room for so many copies of each matrix and each square, in the state and in the scratch alike.


@dataclass(frozen=True, repr=False)
class Shampoo(Descent):
    """Adam's direction, preconditioned on both sides of each of a network's matrices.

    Other parameters follow Adam's direction as it is. The matrices start to move in the second step, once there are
    preconditioners. Refreshing those takes time cubic in the network's width.

    Args:
        learning_rate: A number, or a `cupynn.CosineDecay`.
        beta1: The decay of the running mean of the gradient, from 0 to below 1.
        beta2: The decay of the running mean of its square.
        epsilon: Added to the root of that second mean, before dividing by it.
        l2_reg: Adds this multiple of each parameter to its gradient.
        beta3: The decay of the statistics from which the preconditioners are computed.
        beta_shampoo: The decay of the momentum of the preconditioned direction.
        identity: The share of the identity matrix, from 0 to 1, that is blended into those statistics.
        cg_on_momentum: Whether the statistics are those of Adam's direction. If not, they are the gradient's.
        frobenius_normalization: Scales each matrix's step to the length of Adam's direction.
        relative_decay: Each step shrinks a weight by this share of itself, times the learning rate.
        absolute_decay: Each step moves a weight towards zero by this amount, times the learning rate.

    Example:
        >>> trainer = cn.Trainer(cn.Field(2, 1, network=cn.MLP(16, 1)), "L2", cn.optimizers.Shampoo(1e-2))
        >>> losses = trainer.fit(4, (cn.full((8, 2), 0.5), cn.full((8, 1), 5.0)), progress=False)
        >>> bool(losses[-1] < losses[0])
        True
    """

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


def _sides(group: Group) -> tuple[int, int]:
    return group.rows, (group.end - group.begin) // group.rows if group.rows else 0


def _newest_share(beta: float, count: int) -> float:
    """The weight of the newest value in a debiased exponential average of `count` values."""
    return (1 - beta) / (1 - beta**count)


class ShampooUpdate(GroupedUpdate[Shampoo]):
    def prepare(self, slot: Slot, build: Build) -> None:
        super().prepare(slot, build)
        sizes = np.array([(m * n, m * m, n * n) for m, n in map(_sides, self.span.groups)], np.int64) * _SLOTS
        self.largest_product = int(sizes.max()) // _SLOTS
        self.offsets = self.device.upload(sizes.cumsum().reshape(sizes.shape) - sizes)
        self.first_moments, self.second_moments = self.keep("first_moments"), self.keep("second_moments")
        self.matrices = self.keep("preconditioners", np.float64, (max(int(sizes.sum()), 1),))
        self.epsilon = safe_epsilon(self.settings.epsilon, self.settings.beta2, self.span.dtype)

    def launch(self, gpu: Gpu) -> None:
        generated, scratch = self._constants(), gpu.empty(self.matrices.shape, np.float64)
        buffers = {
            "groups": self.groups,
            "offsets": self.offsets,
            "first_moments": self.first_moments,
            "second_moments": self.second_moments,
            "state": self.matrices,
            "scratch": scratch,
        }
        addresses = {name: gpu.address(memory) for name, memory in buffers.items()}
        launches = [("find_direction", self.row_length(gpu))]
        if self.largest_product:
            length = striding_blocks(gpu, self.largest_product)
            launches += [
                ("multiply_left", length),
                ("multiply_right", length),
                ("step_matrices", 1),
                ("refresh_roots", 2),
            ]
        for entry, blocks in launches:
            kernel = specialise("shampoo.cu", entry, self.span.dtype, generated)
            self.launch_on(gpu, kernel, self.rows_of(blocks), self.span, **addresses)

    def _constants(self) -> str:
        settings = self.settings
        return constants(
            BETA1=settings.beta1,
            BETA2=settings.beta2,
            BETA3=settings.beta3,
            BETA_SHAMPOO=settings.beta_shampoo,
            EPSILON=self.epsilon,
            IDENTITY=settings.identity,
            L2_REG=settings.l2_reg,
            RELATIVE_DECAY=settings.relative_decay,
            ABSOLUTE_DECAY=settings.absolute_decay,
            CG_ON_MOMENTUM=settings.cg_on_momentum,
            FROBENIUS_NORMALIZATION=settings.frobenius_normalization,
            EARLY_STEPS=_EARLY_STEPS,
            EARLY_INTERVAL=_EARLY_INTERVAL,
            LATE_INTERVAL=_LATE_INTERVAL,
        )

    def compute(self, state: StepState) -> None:
        settings, span = self.settings, self.span
        regularised = span.gradient + settings.l2_reg * span.weights
        for moments, beta, power in (self.second_moments, settings.beta2, 2), (self.first_moments, settings.beta1, 1):
            moments += _newest_share(beta, state.step) * (regularised**power - moments)
        directions = self.first_moments / (np.sqrt(self.second_moments) + self.epsilon)
        sources = directions if settings.cg_on_momentum else span.gradient
        for group, offsets in zip(span.groups, self.offsets, strict=True):
            part = slice(group.begin, group.end)
            if group.rows:
                arrays = (values[part].reshape(_sides(group)) for values in (span.weights, directions, sources))
                self._compute_matrix(state, offsets, *arrays)
            else:
                span.weights[part] = decayed(span.weights[part], state.rate, settings) - state.rate * directions[part]

    def _compute_matrix(self, state: StepState, offsets: np.ndarray, *arrays: np.ndarray) -> None:
        settings, (weights, direction, source) = self.settings, arrays
        rows, columns = weights.shape
        momentum = self._view(offsets[0], rows, columns)
        left, right = self._view(offsets[1], 2, rows, rows), self._view(offsets[2], 2, columns, columns)
        if state.step > 1:  # There are no roots before.
            momentum += _newest_share(settings.beta_shampoo, state.step - 1) * (
                left[1] @ direction @ right[1] - momentum
            )
            rate, norm = state.rate, np.linalg.norm(momentum)
            if settings.frobenius_normalization:
                rate *= np.linalg.norm(direction) / norm if norm else 0
            weights[...] = decayed(weights, rate, settings) - rate * momentum
        refresh = (
            state.step == 1 or state.step % (_EARLY_INTERVAL if state.step < _EARLY_STEPS else _LATE_INTERVAL) == 0
        )
        source = source.astype(np.float64)
        for (statistic, root), factor in (left, source), (right, source.T):
            statistic += _newest_share(settings.beta3, state.step) * (factor @ factor.T - statistic)
            if refresh:
                values, vectors = np.linalg.eigh(statistic)
                blended = (1 - settings.identity) * np.maximum(values, 0) + settings.identity
                root[...] = vectors * blended**-0.25 @ vectors.T

    def _view(self, offset: int, *shape: int) -> np.ndarray:
        return self.matrices[offset : offset + np.prod(shape)].reshape(shape)


register(Shampoo, ShampooUpdate)
