"""A line search that never asks the host.

A step tries one move along the direction. A trial that is too long leaves the weights alone, and the next step tries a
shorter one. The loss at the weights must be for the step's own data, so a step first evaluates that too, unless it is
told that nothing has changed since the last one.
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
from cupynn.training.optimizers.quasi_newton import BFGS, QuasiNewton
from cupynn.training.parts import Parts
from cupynn.training.search.curvature import Pair

ARMIJO = 1e-4  # The share of the slope's promise that a trial must keep.
MOST_TRIALS = 20  # Of one search. Then the estimate is dropped.
# A trial that is too long costs a whole step, and self-scaling would make four in ten so. Each shortens the next
# searches' first trials, and each good one lengthens them, which settles where about one in ten is too long.
CAUTION, DARING, MOST_CAUTION = 0.2, 0.02, 1.5
_ROUNDING = 4  # Units in the last place of the loss. A smaller fall is no progress.
LEAST_SHARE = 1e-3  # Of the weights, that a first move along the gradient covers. Less could be lost in rounding.


class Progress(NamedTuple):
    """It starts as zeros."""

    has_estimate: Array
    log_first: Array  # The length of a search's first trial, beside the learning rate.
    log_length: Array  # That of the next trial, beside the first.
    trials: Array  # That were too long, in this search.
    failures: Array  # Searches in a row that found nothing.


class LineSearch:
    def __init__(self, method: QuasiNewton, nest: Nest, parts: Parts, total: Memory | None) -> None:
        """`total` is where the backward pass adds up its loss, if it has a place of its own."""
        self.nest, self.device, self.total, arrays = nest, nest.clock.device, total, parts.arrays
        self.weights = [Array(array.memory.reshape(-1), self.device) for array in arrays]
        self.gradients = [Array(gradient, self.device) for gradient in nest.gradients.values()]
        self.ends = [0, *accumulate(array.size for array in arrays)]
        self.rounding = _ROUNDING * max(float(np.finfo(array.dtype).eps) for array in arrays)
        self._progress = self._keep("progress", (len(Progress._fields),), np.dtype("float64"))
        # The weights that it trains. A small network's padding would be half of a dense matrix.
        is_trained = ~parts.padding() if isinstance(method, BFGS) else None
        size = self.ends[-1] if is_trained is None else int(is_trained.sum())
        self.estimate = method._estimate(size, nest.clock.dtype, self.device, self._keep)
        self.places: Any = ... if is_trained is None else ad.asarray(np.flatnonzero(is_trained), device=self.device)
        # At the start of a search: all the weights, the loss with the shape (1,), and the trained weights' gradient.
        self.start = ad.zeros(self.ends[-1], dtype="float64", device=self.device)
        self.loss = ad.zeros(1, dtype=nest.clock.dtype, device=self.device)
        self.gradient = ad.zeros(size, dtype="float64", device=self.device)
        self.draws = False  # Whether the loss has drawn random numbers.

    def _keep(self, name: str, shape: tuple[int, ...], dtype: np.dtype) -> Array:
        return Array(self.nest.updates[0].keep(name, dtype, shape), self.device)

    @property
    def is_stalled(self) -> bool:
        """Whether a search along the gradient itself has failed too. It waits for the device."""
        return float(Progress(*self._progress).failures) >= 2

    def begin(self, evaluate: Callable[[], Memory]) -> None:
        """`evaluate` returns the loss at the present weights, and adds its gradient to the nest's."""
        self._clear([self.total, *self.nest.buffers])
        with rewinding() as generators:
            self._begin_at(evaluate())
        self.draws |= bool(generators)

    def step(self, evaluate: Callable[[], Memory]) -> Array:
        """Goes on from the loss and the gradient that `begin` or the last step left.

        It returns whether the trial was accepted, and leaves the loss and the gradient of the weights that it has kept.
        """
        self.nest.step(self.loss.memory)
        self._clear([self.total])
        kept = self.start
        try:
            self._propose(weights := _joined(self.weights))
            self._place(weights)
            new_loss = Array(evaluate().reshape(-1), self.device)
            weights, gradient = _joined(self.weights), _joined(self.gradients)  # The weights, as they were rounded.
            is_accepted, kept = self._judge(weights, gradient, new_loss), weights
        finally:
            self._place(kept)
        for each in self.gradients:  # Going on from a step that was skipped is skipped too.
            with fusion.deferred():
                each[...] = ad.where(self._is_sound(), 0, np.nan).astype(each.dtype)
        return is_accepted

    def _begin_at(self, loss: Memory) -> None:
        self.start[...] = _joined(self.weights)
        self.loss[...], self.gradient[...] = Array(loss.reshape(-1), self.device), _joined(self.gradients)[self.places]

    def _propose(self, weights: Array) -> None:
        """Overwrites the weights, which are those of the start, with the trial."""
        progress = Progress(*self._progress)
        with fusion.deferred():
            start = self.start[self.places]
            move = self._length(progress) * self._direction(start, self.gradient, progress)
            weights[self.places] = ad.where(self._is_sound(), start + move, start)

    def _judge(self, weights: Array, new_gradient: Array, new_loss: Array) -> Array:
        """An accepted trial is the next start. Otherwise its weights are overwritten with those of the start."""
        with fusion.deferred():
            step, gradient = (weights - self.start)[self.places], new_gradient[self.places]
            losses = (each.astype("float64")[0] for each in (self.loss, new_loss))
            is_accepted = self._learn(step, gradient - self.gradient, *losses)
            self.start[...] = ad.where(is_accepted, weights, self.start)
            weights[...] = self.start
            self.gradient[...] = ad.where(is_accepted, gradient, self.gradient)
            self.loss[...] = ad.where(is_accepted, new_loss, self.loss)
        return is_accepted

    def _length(self, progress: Progress) -> Array:
        return self._rate() * ad.exp(progress.log_first + progress.log_length)

    def _direction(self, weights: Array, gradient: Array, progress: Progress) -> Array:
        """Without an estimate it has length 1, whatever the scale of the loss, or more if the weights are large."""
        downhill = gradient / ad.maximum(ad.max(abs(gradient)), 1e-300)
        downhill = downhill / ad.maximum(ad.linalg.norm(downhill), 1)
        downhill = downhill * ad.maximum(LEAST_SHARE * ad.sum(abs(downhill * weights)), 1)
        return -ad.where(progress.has_estimate != 0, self.estimate.times(gradient), downhill)

    def _learn(self, step: Array, change: Array, loss: Array, new_loss: Array) -> Array:
        """Learns from a trial, and says whether it is accepted."""
        old, is_sound = Progress(*ad.copy(self._progress)), self._is_sound()
        length, slope = self._length(old), self.gradient @ step  # The fall that the gradient promised.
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
        caution = ad.where(is_accepted, -DARING, ad.where(old.trials == 0, CAUTION, ad.zeros_like(rise)))
        new = Progress(
            has_estimate=ad.where(fails, 0, ad.where(learns, 1, old.has_estimate)),
            log_first=ad.clip(old.log_first - caution, -MOST_CAUTION, 0),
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

    def _clear(self, sums: Sequence[Memory | None]) -> None:
        for memory in sums:
            if memory is not None:
                Array(memory, self.device)[...] = 0

    def _place(self, joined: Array) -> None:
        for array, (begin, end) in zip(self.weights, pairwise(self.ends), strict=True):
            if array is not joined:
                array[...] = joined[begin:end].astype(array.dtype)


def _joined(arrays: Sequence[Array]) -> Array:
    """In float64. It is a copy, unless there is one array of that type."""
    if len(arrays) == 1 and arrays[0].dtype == np.float64:
        return arrays[0]
    return ad.concat(arrays).astype("float64")
