"""Decides, from one step in two precisions, whether rounding to 16 bits is what limits the training."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

import cupynn.autodiff as ad
from cupynn.autodiff import Array
from cupynn.autodiff.lazy import fusion
from cupynn.runtime.device import Device
from cupynn.training.optimizers.clock import largest_gradient
from cupynn.training.ranks import Reducer

# A batch's gradient includes its sampling noise, so the first compares rounding with sampling. But at any minimum the
# gradient vanishes while its error does not, so rounding must also make a difference to the loss.
GRADIENT_ERROR, LOSS_ERROR = 0.15, 0.025
# A small residual of a differential equation allows a much larger error in its solution, such as a shock's place.
STRICTER_FOR_EQUATIONS = 5
_LARGEST_ERROR = 10.0


class Outcome(NamedTuple):
    """Of a backward pass."""

    loss: Array
    gradients: Sequence[Array]  # Of the 16-bit fields.


class Errors(NamedTuple):
    """Relative to float32."""

    overflow: float = 0.0  # Above zero if only float32 gave a finite gradient.
    gradient: float = 0.0  # Of the worst field.
    loss: float = 0.0
    curvature: float = 0.0  # Above zero if the loss uses second derivatives.

    def complaint(self) -> str | None:
        if self.overflow:
            return "its gradient overflowed in 16 bits"
        strictness = STRICTER_FOR_EQUATIONS if self.curvature else 1
        if strictness * self.gradient > GRADIENT_ERROR and strictness * self.loss > LOSS_ERROR:
            return f"rounding to 16 bits changed its gradient by {self.gradient:.0%} and its loss by {self.loss:.1%}"
        return None

    def averaged(self, reducer: Reducer, device: Device) -> Errors:
        """The same on every rank."""
        shared = ad.asarray(np.array(self, np.float32), device=device)
        reducer.average([shared])
        return Errors(*shared.numpy().tolist())


def compare(narrow: Outcome, wide: Outcome, recent_losses: np.ndarray) -> Errors:
    """It waits for the device. A step that is not finite in float32 either says nothing about rounding.

    The loss's error is relative to its recent size, since a run that its learning rate limits has quiet moments too.
    """
    pairs = [*zip(narrow.gradients, wide.gradients, strict=True), (narrow.loss, wide.loss)]
    with fusion.deferred():
        squares = [ad.sum(part.astype(np.float64) ** 2) for ours, exact in pairs for part in (ours - exact, exact)]
    differences, sizes = np.sqrt([float(square) for square in squares]).reshape(-1, 2).T
    limit = largest_gradient(np.dtype(np.float32))
    if not (sizes < limit).all():
        return Errors()
    if not (differences[:-1] < limit).all():
        return Errors(overflow=1.0)
    recent = np.abs(recent_losses[np.isfinite(recent_losses)])
    sizes[-1] = max(sizes[-1], recent.sum() / max(len(recent), 1))
    errors = np.fmin(differences / np.maximum(sizes, np.finfo(np.float32).tiny), _LARGEST_ERROR)
    return Errors(0.0, errors[:-1].max(), errors[-1])
