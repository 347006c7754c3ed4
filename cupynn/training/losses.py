"""tiny-cuda-nn's losses. Given to a `Trainer`, each runs inside the backward kernel; called, it is array code.

The value is the mean over all elements, each divided by its `pdf`. A normaliser counts as a constant in the gradient.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Any

import cupynn.autodiff as ad
from cupynn.autodiff import Array, dtypes
from cupynn.common import checks

__all__ = [
    "L1",
    "L2",
    "MAPE",
    "SMAPE",
    "CrossEntropy",
    "RelativeL1",
    "RelativeL2",
    "RelativeL2Luminance",
    "Variance",
    "cross_entropy",
    "l1",
    "l2",
    "mape",
    "relative_l1",
    "relative_l2",
    "relative_l2_luminance",
    "smape",
    "variance",
]

_FLOOR = 0.01
_LUMINANCE = 0.299, 0.587, 0.114


class Loss(ABC):
    """The twin of the struct of the same name in kernels_cu/fields/losses.cuh."""

    def __call__(self, prediction: Any, target: Any, pdf: Any = None) -> Array:
        """`target` and `pdf` have the shape of `prediction`; `pdf` may also have one column, for all outputs."""
        prediction = ad.asarray(prediction)
        prediction = prediction.astype(dtypes.widened(prediction.dtype))
        target, pdf = self._operands(prediction.shape, prediction.dtype, prediction.device, target, pdf)
        values = self._elements(prediction, target, pdf)
        return ad.sum((values if pdf is None else values / pdf) * (1 / max(prediction.size, 1)))

    def __repr__(self) -> str:
        return f"{type(self).__name__}()"

    def _operands(
        self, shape: tuple[int, ...], dtype: Any, device: Any, target: Any, pdf: Any
    ) -> tuple[Array, Array | None]:
        """Checks them, and gives both the prediction's shape. Broadcasting a target would hide a mistake."""
        target = ad.asarray(target, dtype, device)
        if _with_columns(target, shape).shape != shape:
            raise ValueError(f"expected a target of the prediction's shape, {shape}, got {target.shape}")
        target = _with_columns(target, shape)
        if pdf is None:
            return target, None
        pdf = _with_columns(ad.asarray(pdf, dtype=dtype, device=device), shape)
        if pdf.shape not in (shape, (*shape[:-1], 1)):
            raise ValueError(f"expected a pdf of the prediction's shape, {shape}, or with one column, got {pdf.shape}")
        return target, ad.broadcast_to(pdf, shape)

    @abstractmethod
    def _elements(self, prediction: Array, target: Array, pdf: Array | None) -> Array: ...


def _with_columns(values: Array, shape: tuple[int, ...]) -> Array:
    return values[..., None] if values.shape == shape[:-1] != shape else values


def _squared(error: Array, normaliser: Array) -> Array:
    return error * error / ad.stop_gradient(normaliser + _FLOOR)


def _absolute(error: Array, normaliser: Array | None = None) -> Array:
    """The slope at zero is 1. That of a NaN is NaN, so that the step is skipped."""
    constant = ad.stop_gradient(error)
    slope = ad.where(constant < 0, -1.0, ad.where(constant >= 0, 1.0, constant))
    return error * (slope if normaliser is None else slope / ad.stop_gradient(normaliser + _FLOOR))


class L2(Loss):
    """(p - t)²"""

    def _elements(self, prediction: Array, target: Array, pdf: Array | None) -> Array:
        return (prediction - target) ** 2


class RelativeL2(Loss):
    """(p - t)² / (p² + 0.01)"""

    def _elements(self, prediction: Array, target: Array, pdf: Array | None) -> Array:
        return _squared(prediction - target, prediction**2)


class RelativeL2Luminance(Loss):
    """(p - t)² / (Y² + 0.01), where Y is the luminance of the first three outputs, plus that of the next three."""

    def _operands(self, shape: tuple[int, ...], *rest: Any) -> tuple[Array, Array | None]:  # type: ignore[override]
        if not shape or shape[-1] < 3:
            raise ValueError(f"RelativeL2Luminance needs at least 3 outputs, got a prediction of shape {shape}")
        return super()._operands(shape, *rest)

    def _elements(self, prediction: Array, target: Array, pdf: Array | None) -> Array:
        colours = ad.stop_gradient(prediction)
        if colours.shape[-1] >= 6:
            colours = colours[..., :3] + colours[..., 3:6]
        red, green, blue = (weight * colours[..., i : i + 1] for i, weight in enumerate(_LUMINANCE))
        return _squared(prediction - target, (red + green + blue) ** 2)


class L1(Loss):
    """|p - t|"""

    def _elements(self, prediction: Array, target: Array, pdf: Array | None) -> Array:
        return _absolute(prediction - target)


class RelativeL1(Loss):
    """|p - t| / (|p| + 0.01)"""

    def _elements(self, prediction: Array, target: Array, pdf: Array | None) -> Array:
        return _absolute(prediction - target, abs(prediction))


class MAPE(Loss):
    """|p - t| / (|t| + 0.01)"""

    def _elements(self, prediction: Array, target: Array, pdf: Array | None) -> Array:
        return _absolute(prediction - target, abs(target))


class SMAPE(Loss):
    """|p - t| / ((|p| + |t|) / 2 + 0.01)"""

    def _elements(self, prediction: Array, target: Array, pdf: Array | None) -> Array:
        return _absolute(prediction - target, (abs(prediction) + abs(target)) / 2)


class CrossEntropy(Loss):
    """-t ln p"""

    def _elements(self, prediction: Array, target: Array, pdf: Array | None) -> Array:
        return -target * ad.log(prediction)


class Variance(Loss):
    """t² (1/p - 1/pdf)"""

    def _elements(self, prediction: Array, target: Array, pdf: Array | None) -> Array:
        return target * (target / prediction - (target if pdf is None else target / pdf))


l2 = L2()
relative_l2 = RelativeL2()
relative_l2_luminance = RelativeL2Luminance()
l1 = L1()
relative_l1 = RelativeL1()
mape = MAPE()
smape = SMAPE()
cross_entropy = CrossEntropy()
variance = Variance()

_NAMED = {
    type(loss).__name__: loss
    for loss in (l2, relative_l2, relative_l2_luminance, l1, relative_l1, mape, smape, cross_entropy, variance)
}


def named_loss(loss: Any) -> Loss | None:
    """The loss that a name, a tiny-cuda-nn dict, a class or an instance stands for. None for any other function."""
    if isinstance(loss, Mapping):
        for key in loss:
            if key != "otype":
                raise ValueError(f"unknown loss key {key!r}; a loss has only 'otype'")
        return _NAMED[checks.one_of(*_NAMED)("the loss's otype", loss.get("otype", "RelativeL2"))]
    if not callable(loss):
        name = loss.replace("_", "") if isinstance(loss, str) else loss
        return _NAMED[checks.one_of(*_NAMED)("a loss that is not a function", name)]
    return next((named for named in _NAMED.values() if type(named) in (loss, type(loss))), None)
