"""A line search that never asks the host.

A step evaluates the loss at the weights, and at one trial along the direction. A trial that is too long leaves the
weights alone, and the next step tries a shorter one. Both evaluations see the step's own data, so that may change
between any two steps.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from itertools import accumulate, pairwise
from typing import Any, NamedTuple

import numpy as np

import cupynn.autodiff as ad
from cupynn.autodiff import Array
from cupynn.autodiff.lazy import fusion
from cupynn.autodiff.ops.random import rewinding
from cupynn.runtime.device import Gpu, Memory
from cupynn.training.optimizers.nest import Nest
from cupynn.training.optimizers.quasi_newton import QuasiNewton
from cupynn.training.search.curvature import Pair

ARMIJO = 1e-4  # The share of the slope's promise that a trial must keep.
MOST_TRIALS = 20  # Of one search. Then the estimate is dropped.
# A trial that is too long costs a whole step, and self-scaling would make four in ten so. Each shortens the next
# searches' first trials, and each good one lengthens them, which settles where about one in ten is too long.
_CAUTION, _DARING, _MOST_CAUTION = 0.2, 0.02, 1.5
_ROUNDING = 4  # Units in the last place of the loss. A smaller fall is no progress.
_LEAST_SHARE = 1e-3  # Of the weights, that a first move along the gradient covers. Less could be lost in rounding.


class Progress(NamedTuple):
    """It starts as zeros."""

    has_estimate: Array
    log_first: Array  # The length of a search's first trial, beside the learning rate.
    log_length: Array  # That of the next trial, beside the first.
    trials: Array  # That were too long, in this search.
    failures: Array  # Searches in a row that found nothing.


class LineSearch:
    def __init__(self, method: QuasiNewton, nest: Nest, arrays: Sequence[Array], total: Memory | None) -> None:
        """`total` is where the backward pass adds up its loss, if it has a place of its own."""
        self.nest, self.device, self.total = nest, nest.clock.device, total
        self.weights = [Array(array.memory.reshape(-1), self.device) for array in arrays]
        self.gradients = [Array(gradient, self.device) for gradient in nest.gradients.values()]
        self.ends = [0, *accumulate(array.size for array in arrays)]
        self.rounding = _ROUNDING * max(float(np.finfo(array.dtype).eps) for array in arrays)
        self._progress = self._keep("progress", (len(Progress._fields),), np.dtype("float64"))
        self.estimate = method._estimate(self.ends[-1], nest.clock.dtype, self.device, self._keep)

    def _keep(self, name: str, shape: tuple[int, ...], dtype: np.dtype) -> Array:
        return Array(self.nest.updates[0].keep(name, dtype, shape), self.device)

    @property
    def is_stalled(self) -> bool:
        """Whether a search along the gradient itself has failed too. It waits for the device."""
        return float(Progress(*self._progress).failures) >= 2

    def step(self, first: Callable[[], Memory], second: Callable[[], Memory]) -> None:
        """Each function returns the loss at the present weights, and adds its gradient to the nest's."""
        with rewinding():
            memory = first()
        loss, gradient = self._taken(memory)
        self.nest.step(memory)
        self._clear([self.total])
        start, progress = _joined(self.weights), Progress(*ad.copy(self._progress))
        with fusion.deferred():
            direction = self._direction(start, gradient, progress)
            length, is_sound = self._rate() * ad.exp(progress.log_first + progress.log_length), self._is_sound()
            trial = ad.where(is_sound, start + length * direction, start)
        kept = start
        try:
            self._place(trial)
            new_loss, new_gradient = self._taken(second())
            self._clear([self.total, *self.nest.buffers])
            with fusion.deferred():
                step = _joined(self.weights) - start  # As it was rounded.
                slope = gradient @ step
                is_accepted = self._judge(
                    progress, is_sound, loss, new_loss, step, new_gradient - gradient, slope, length
                )
                kept = ad.where(is_accepted, trial, start)
        finally:
            self._place(kept)

    def _direction(self, weights: Array, gradient: Array, progress: Progress) -> Array:
        """Without an estimate it has length 1, whatever the scale of the loss, or more if the weights are large."""
        downhill = gradient / ad.maximum(ad.max(abs(gradient)), 1e-300)
        downhill = downhill / ad.maximum(ad.linalg.norm(downhill), 1)
        downhill = downhill * ad.maximum(_LEAST_SHARE * ad.sum(abs(downhill * weights)), 1)
        return -ad.where(progress.has_estimate != 0, self.estimate.times(gradient), downhill)

    def _judge(
        self,
        old: Progress,
        is_sound: Array,
        loss: Array,
        new_loss: Array,
        step: Array,
        change: Array,
        slope: Array,
        length: Array,
    ) -> Array:
        """Learns from a trial, and says whether it is accepted. `slope` is the fall that the gradient promised."""
        rise, noise, curvature = new_loss - loss, self.rounding * abs(loss), change @ step
        is_accepted = (
            is_sound & (rise < ad.minimum(ARMIJO * slope, -noise)) & ad.isfinite(curvature) & ad.isfinite(rise)
        )
        learns = is_accepted & (curvature > -1e-8 * slope) & (slope < 0)
        finite = [ad.where(learns, value, 1) for value in (step, change, curvature, -length * slope)]
        self.estimate.learn(Pair(*finite), learns, old.has_estimate == 0)

        fails = ~is_accepted & ((old.trials + 1 >= MOST_TRIALS) | (slope >= -noise))
        # Toward the minimum of the parabola through both losses. A step that met no curvature was too short.
        shorter = ad.clip(ad.nan_to_num(slope / (2 * (slope - rise))), 0.1, 0.5)
        caution = ad.where(is_accepted, -_DARING, ad.where(old.trials == 0, _CAUTION, 0.0))
        new = Progress(
            has_estimate=ad.where(fails, 0, ad.where(learns, 1, old.has_estimate)),
            log_first=ad.clip(old.log_first - caution, -_MOST_CAUTION, 0),
            log_length=ad.where(learns | fails, 0, old.log_length + ad.log(ad.where(is_accepted, 4, shorter))),
            trials=ad.where(is_accepted | fails, 0, old.trials + 1),
            failures=ad.where(is_accepted, 0, old.failures + fails),
        )
        self._progress[...] = ad.where(is_sound, ad.stack(new), self._progress)
        return is_accepted

    def _rate(self) -> Any:
        clock = self.nest.clock
        return Array(clock.state_on_gpu(0)[0], self.device) if isinstance(self.device, Gpu) else clock.state(0).rate

    def _is_sound(self) -> Array:
        """Whether the step under way is not skipped."""
        if not isinstance(self.device, Gpu):
            return ad.asarray(not self.nest.clock.spoiled, device=self.device)
        step, spoiled = (Array(memory, self.device) for memory in self.nest.clock.state_on_gpu(0)[-2:])
        return step != spoiled

    def _taken(self, loss: Memory) -> tuple[Array, Array]:
        return _joined([Array(loss.reshape(-1), self.device)])[0], _joined(self.gradients)

    def _clear(self, sums: Sequence[Memory | None]) -> None:
        for memory in sums:
            if memory is not None:
                Array(memory, self.device)[...] = 0

    def _place(self, values: Array) -> None:
        for weights, (begin, end) in zip(self.weights, pairwise(self.ends), strict=True):
            weights[...] = values[begin:end].astype(weights.dtype)


def _joined(arrays: Sequence[Array]) -> Array:
    """A copy in float64."""
    return ad.asarray(arrays[0] if len(arrays) == 1 else ad.concat(arrays), "float64", copy=True)
