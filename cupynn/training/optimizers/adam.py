"""Adam: the launch of adam.cu, and its twin."""

from __future__ import annotations

import dataclasses
from dataclasses import dataclass
from typing import Any

import numpy as np

from cupynn.common.checks import boolean
from cupynn.common.config import setting
from cupynn.runtime.device import Gpu
from cupynn.runtime.kernel import Kernel, c_type, ceil_div, constants
from cupynn.runtime.primitive import VECTOR_BYTES
from cupynn.runtime.transfers import THREADS
from cupynn.training.kernels import specialise
from cupynn.training.optimizers.base import Descent, register
from cupynn.training.optimizers.clock import StepState
from cupynn.training.optimizers.update import Build, Slot, Update, decayed, logarithm, safe_epsilon
from cupynn.training.settings import below_one, non_negative

_LOADS = 1
_CHUNK = 1 << 15  # Parameters at a time on the CPU, so that the temporaries stay in its cache.


@dataclass(frozen=True, repr=False)
class Adam(Descent):
    """Adam, with tiny-cuda-nn's keys and defaults. It is the default optimizer of a `Trainer`.

    "Matrix" parameters are all those of a network, biases included. "Non-matrix" ones are a grid's tables, and plain
    arrays. Each parameter has its own step count, so a table entry that no point touched can sit a step out.

    Args:
        learning_rate: A number, or a `cupynn.CosineDecay`.
        beta1: The decay of the running mean of the gradient, from 0 to below 1.
        beta2: The decay of the running mean of its square.
        epsilon: Added to the root of that second mean, before dividing by it.
        l2_reg: Adds this multiple of each matrix parameter to its gradient.
        relative_decay: Each step shrinks a weight by this share of itself, times the learning rate.
        absolute_decay: Each step moves a weight towards zero by this amount, times the learning rate.
        adabound: Bounds the step size of each parameter, as in AdaBound.
        clipping_magnitude: Clamps each weight to plus or minus this after its step. 0 turns that off.
        gradient_clipping_magnitude: Clamps each element of the gradient in the same way. 0 turns that off.
        non_matrix_learning_rate_factor: Multiplies the learning rate of non-matrix parameters.
        non_matrix_l2_reg: As `l2_reg`, for non-matrix parameters.
        optimize_matrix_params: False freezes the matrix parameters.
        optimize_non_matrix_params: False freezes the non-matrix parameters.
        skip_zero_grad_non_matrix_params: Whether a table entry whose gradient is zero sits the step out. Plain arrays
            always take the step.

    Example:
        >>> w = cn.ones(())
        >>> loss = cn.Trainer(w, lambda w: w**2, cn.Adam(learning_rate=0.1)).step()
        >>> round(float(w), 3)
        0.9
    """

    beta1: float = setting(below_one, 0.9)
    beta2: float = setting(below_one, 0.999)
    epsilon: float = setting(non_negative, 1e-8)
    l2_reg: float = setting(non_negative, 1e-8)
    _: dataclasses.KW_ONLY
    relative_decay: float = setting(non_negative, 0.0)
    absolute_decay: float = setting(non_negative, 0.0)
    adabound: bool = setting(boolean, False)
    clipping_magnitude: float = setting(non_negative, 0.0)
    gradient_clipping_magnitude: float = setting(non_negative, 0.0)
    non_matrix_learning_rate_factor: float = setting(non_negative, 1.0)
    non_matrix_l2_reg: float = setting(non_negative, 0.0)
    optimize_matrix_params: bool = setting(boolean, True)
    optimize_non_matrix_params: bool = setting(boolean, True)
    skip_zero_grad_non_matrix_params: bool = setting(boolean, True)


def counter_type(settings: Adam, dtype: np.dtype) -> np.dtype:
    """Counters stop at their largest value. 16 bits do if the debiasing has rounded to 1 by then."""
    settled = max(settings.beta1, settings.beta2) ** np.iinfo(np.uint16).max < float(np.finfo(dtype).eps) / 4
    return np.dtype(np.uint16 if settled else np.uint32)


class AdamUpdate(Update[Adam]):
    def prepare(self, slot: Slot, build: Build) -> None:
        settings, span = self.settings, self.span
        self.first_moments, self.second_moments = self.keep("first_moments"), self.keep("second_moments")
        self.counters = self.keep("param_steps", counter_type(settings, span.dtype))
        self.epsilon = safe_epsilon(settings.epsilon, settings.beta2, span.dtype)
        self.non_matrix = span.non_matrix
        self.skips_zeros = settings.skip_zero_grad_non_matrix_params and span.groups[0].kind != "array"
        if isinstance(self.device, Gpu):
            aligned = not any(self.device.address(memory) % VECTOR_BYTES for memory in (span.weights, span.gradient))
            width = VECTOR_BYTES // span.dtype.itemsize if aligned else 1
            self.kernel = self._specialise(width)
            self.blocks = ceil_div(span.size, width * THREADS * _LOADS)

    def _specialise(self, width: int) -> Kernel:
        settings = self.settings
        generated = f"using Counter = {c_type(self.counters.dtype)};\n" + constants(
            WIDTH=width,
            LOADS=_LOADS,
            BETA1=settings.beta1,
            BETA2=settings.beta2,
            LOG_BETA1=logarithm(settings.beta1),
            LOG_BETA2=logarithm(settings.beta2),
            EPSILON=self.epsilon,
            L2_REG=settings.l2_reg,
            RELATIVE_DECAY=settings.relative_decay,
            ABSOLUTE_DECAY=settings.absolute_decay,
            ADABOUND=settings.adabound,
            WEIGHT_CLIP=settings.clipping_magnitude,
            GRADIENT_CLIP=settings.gradient_clipping_magnitude,
            NON_MATRIX_FACTOR=settings.non_matrix_learning_rate_factor,
            NON_MATRIX_L2_REG=settings.non_matrix_l2_reg,
            OPTIMIZE_MATRIX=settings.optimize_matrix_params,
            OPTIMIZE_NON_MATRIX=settings.optimize_non_matrix_params,
            SKIP_ZEROS=self.skips_zeros,
            CLEARS_GRADIENT=self.consumes_gradient,
        )
        return specialise("adam.cu", "adam", self.span.dtype, generated)

    def launch(self, gpu: Gpu) -> None:
        begin, end = self.non_matrix
        self.launch_on(
            gpu,
            self.kernel,
            self.blocks,
            first_moments=gpu.address(self.first_moments),
            second_moments=gpu.address(self.second_moments),
            counters=gpu.address(self.counters),
            non_matrix_begin=begin,
            non_matrix_end=end,
        )

    def compute(self, state: StepState) -> None:
        settings, (begin, end) = self.settings, self.non_matrix
        if settings.optimize_matrix_params:
            for part in (*_chunks(0, begin), *_chunks(end, self.span.size)):
                self._compute_at(part, state, state.rate, settings.l2_reg)
        if settings.optimize_non_matrix_params:
            rate = state.rate * settings.non_matrix_learning_rate_factor
            for part in _chunks(begin, end):
                live = np.flatnonzero(self.span.gradient[part] != 0) + part.start if self.skips_zeros else part
                self._compute_at(live, state, rate, settings.non_matrix_l2_reg)

    def _compute_at(self, live: Any, state: StepState, rate: float, l2_reg: float) -> None:
        settings, weights = self.settings, self.span.weights[live]
        gradient = _clipped(self.span.gradient[live] + l2_reg * weights, settings.gradient_clipping_magnitude)
        # In this order an interrupt cannot leave a first moment without its second.
        v = self.second_moments[live] = settings.beta2 * self.second_moments[live] + (1 - settings.beta2) * gradient**2
        m = self.first_moments[live] = settings.beta1 * self.first_moments[live] + (1 - settings.beta1) * gradient
        counters = self.counters[live] = np.minimum(self.counters[live], np.iinfo(self.counters.dtype).max - 1) + 1

        count = counters.astype(weights.dtype)
        own_rate = rate * np.sqrt(_debiasing(settings.beta2, count)) / _debiasing(settings.beta1, count)
        gain = own_rate / (np.sqrt(v) + self.epsilon)
        if settings.adabound:
            progress = (1 - settings.beta2) * state.step
            gain = np.clip(gain, 0.1 - 0.1 / (progress + 1), 0.1 + 0.1 / progress)
        self.span.weights[live] = _clipped(decayed(weights, own_rate, settings) - gain * m, settings.clipping_magnitude)


def _chunks(begin: int, end: int) -> list[slice]:
    return [slice(start, min(start + _CHUNK, end)) for start in range(begin, end, _CHUNK)]


def _clipped(values: np.ndarray, magnitude: float) -> np.ndarray:
    return np.clip(values, -magnitude, magnitude) if magnitude else values


def _debiasing(beta: float, count: np.ndarray) -> np.ndarray:
    """1 - beta^count. NumPy's exp is several times faster than its expm1, which only small exponents need."""
    exponent = np.maximum(count * logarithm(beta), -50)
    values = 1 - np.exp(exponent)
    small = np.flatnonzero(exponent > -0.1)
    values[small] = -np.expm1(exponent[small])
    return values


register(Adam, AdamUpdate)
