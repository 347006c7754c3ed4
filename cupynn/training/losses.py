"""Named losses. Called, each is array code. Given to a `Trainer`, those of tiny-cuda-nn run inside the backward kernel.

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
    "Huber",
    "LogL1",
    "RelativeL1",
    "RelativeL2",
    "RelativeL2Luminance",
    "Variance",
    "cross_entropy",
    "huber",
    "l1",
    "l2",
    "log_l1",
    "mape",
    "relative_l1",
    "relative_l2",
    "relative_l2_luminance",
    "smape",
    "variance",
]

_FLOOR = 0.01
_HUBER_BEND = 0.1
_LUMINANCE = 0.299, 0.587, 0.114


class Loss(ABC):
    """The twin of the struct of the same name in kernels_cu/fields/losses.cuh, if it has one."""

    _has_kernel = True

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
    """The squared error, (p - t)². `l2` is an instance of `L2`.

    Give it to a `Trainer` as its loss, or call it inside a loss of your own. A call takes these arguments, and returns
    a scalar array: the mean of that formula over all elements.

    Args:
        prediction: p, of shape (..., O).
        target: t, of the same shape. With one output, it may lack the last axis.
        pdf: The density with which each sample was drawn, which divides its term. It has the shape of `prediction`, or
            one value for each row. None counts as 1.

    Example:
        >>> float(cn.losses.l2([[1.0, 3.0]], [[0.0, 0.0]]))
        5.0
    """

    def _elements(self, prediction: Array, target: Array, pdf: Array | None) -> Array:
        return (prediction - target) ** 2


class RelativeL2(Loss):
    """The squared error relative to the prediction, (p - t)² / (p² + 0.01). `relative_l2` is an instance.

    It suits targets of high dynamic range. The denominator counts as a constant in the gradient.

    Give it to a `Trainer` as its loss, or call it inside a loss of your own. A call takes these arguments, and returns
    a scalar array: the mean of that formula over all elements.

    Args:
        prediction: p, of shape (..., O).
        target: t, of the same shape. With one output, it may lack the last axis.
        pdf: The density with which each sample was drawn, which divides its term. It has the shape of `prediction`, or
            one value for each row. None counts as 1.

    Example:
        >>> round(float(cn.losses.relative_l2([[10.0]], [[5.0]])), 3)
        0.25
    """

    def _elements(self, prediction: Array, target: Array, pdf: Array | None) -> Array:
        return _squared(prediction - target, prediction**2)


class RelativeL2Luminance(Loss):
    """The squared error relative to the luminance, (p - t)² / (Y² + 0.01). `relative_l2_luminance` is an instance.

    It needs at least three outputs, and Y is 0.299 p₀ + 0.587 p₁ + 0.114 p₂. With six or more, p₃, p₄ and p₅ are first
    added to those. The denominator counts as a constant in the gradient.

    Give it to a `Trainer` as its loss, or call it inside a loss of your own. A call takes these arguments, and returns
    a scalar array: the mean of that formula over all elements.

    Args:
        prediction: p, of shape (..., O).
        target: t, of the same shape. With one output, it may lack the last axis.
        pdf: The density with which each sample was drawn, which divides its term. It has the shape of `prediction`, or
            one value for each row. None counts as 1.

    Example:
        >>> round(float(cn.losses.relative_l2_luminance([[10.0, 10.0, 10.0]], [[5.0, 5.0, 5.0]])), 3)
        0.25
    """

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
    """The absolute error, |p - t|, whose slope at zero is 1. `l1` is an instance of `L1`.

    Give it to a `Trainer` as its loss, or call it inside a loss of your own. A call takes these arguments, and returns
    a scalar array: the mean of that formula over all elements.

    Args:
        prediction: p, of shape (..., O).
        target: t, of the same shape. With one output, it may lack the last axis.
        pdf: The density with which each sample was drawn, which divides its term. It has the shape of `prediction`, or
            one value for each row. None counts as 1.

    Example:
        >>> float(cn.losses.l1([[1.0, -3.0]], [[0.0, 0.0]]))
        2.0
    """

    def _elements(self, prediction: Array, target: Array, pdf: Array | None) -> Array:
        return _absolute(prediction - target)


class RelativeL1(Loss):
    """The absolute error relative to the prediction, |p - t| / (|p| + 0.01). `relative_l1` is an instance.

    The denominator counts as a constant in the gradient.

    Give it to a `Trainer` as its loss, or call it inside a loss of your own. A call takes these arguments, and returns
    a scalar array: the mean of that formula over all elements.

    Args:
        prediction: p, of shape (..., O).
        target: t, of the same shape. With one output, it may lack the last axis.
        pdf: The density with which each sample was drawn, which divides its term. It has the shape of `prediction`, or
            one value for each row. None counts as 1.

    Example:
        >>> round(float(cn.losses.relative_l1([[10.0]], [[5.0]])), 2)
        0.5
    """

    def _elements(self, prediction: Array, target: Array, pdf: Array | None) -> Array:
        return _absolute(prediction - target, abs(prediction))


class MAPE(Loss):
    """The absolute error relative to the target, |p - t| / (|t| + 0.01). `mape` is an instance of `MAPE`.

    The denominator counts as a constant in the gradient.

    Give it to a `Trainer` as its loss, or call it inside a loss of your own. A call takes these arguments, and returns
    a scalar array: the mean of that formula over all elements.

    Args:
        prediction: p, of shape (..., O).
        target: t, of the same shape. With one output, it may lack the last axis.
        pdf: The density with which each sample was drawn, which divides its term. It has the shape of `prediction`, or
            one value for each row. None counts as 1.

    Example:
        >>> round(float(cn.losses.mape([[10.0]], [[5.0]])), 2)
        1.0
    """

    def _elements(self, prediction: Array, target: Array, pdf: Array | None) -> Array:
        return _absolute(prediction - target, abs(target))


class SMAPE(Loss):
    """The absolute error relative to both sides, |p - t| / ((|p| + |t|) / 2 + 0.01). `smape` is an instance.

    The denominator counts as a constant in the gradient.

    Give it to a `Trainer` as its loss, or call it inside a loss of your own. A call takes these arguments, and returns
    a scalar array: the mean of that formula over all elements.

    Args:
        prediction: p, of shape (..., O).
        target: t, of the same shape. With one output, it may lack the last axis.
        pdf: The density with which each sample was drawn, which divides its term. It has the shape of `prediction`, or
            one value for each row. None counts as 1.

    Example:
        >>> round(float(cn.losses.smape([[10.0]], [[5.0]])), 2)
        0.67
    """

    def _elements(self, prediction: Array, target: Array, pdf: Array | None) -> Array:
        return _absolute(prediction - target, (abs(prediction) + abs(target)) / 2)


class CrossEntropy(Loss):
    """The cross entropy of a predicted density, -t ln p. `cross_entropy` is an instance of `CrossEntropy`.

    The prediction must be positive. It is not a logit: no softmax is applied.

    Give it to a `Trainer` as its loss, or call it inside a loss of your own. A call takes these arguments, and returns
    a scalar array: the mean of that formula over all elements.

    Args:
        prediction: p, of shape (..., O).
        target: t, of the same shape. With one output, it may lack the last axis.
        pdf: The density with which each sample was drawn, which divides its term. It has the shape of `prediction`, or
            one value for each row. None counts as 1.

    Example:
        >>> round(float(cn.losses.cross_entropy([[0.5]], [[1.0]])), 3)
        0.693
    """

    def _elements(self, prediction: Array, target: Array, pdf: Array | None) -> Array:
        return -target * ad.log(prediction)


class Variance(Loss):
    """A loss for learning a density p with which to sample t: t² (1/p - 1/pdf). `variance` is an instance.

    The prediction must be positive.

    Give it to a `Trainer` as its loss, or call it inside a loss of your own. A call takes these arguments, and returns
    a scalar array: the mean of that formula over all elements.

    Args:
        prediction: p, of shape (..., O).
        target: t, of the same shape. With one output, it may lack the last axis.
        pdf: The density with which each sample was drawn, which divides its term. It has the shape of `prediction`, or
            one value for each row. None counts as 1.

    Example:
        >>> round(float(cn.losses.variance([[0.5]], [[2.0]])), 3)
        4.0
    """

    def _elements(self, prediction: Array, target: Array, pdf: Array | None) -> Array:
        return target * (target / prediction - (target if pdf is None else target / pdf))


class Huber(Loss):
    """instant-ngp's Huber loss: (p - t)² up to an error of 0.1, then 0.2 |p - t| - 0.01. `huber` is an instance.

    A config may also call it "SmoothL1".

    Give it to a `Trainer` as its loss, or call it inside a loss of your own. A call takes these arguments, and returns
    a scalar array: the mean of that formula over all elements.

    Args:
        prediction: p, of shape (..., O).
        target: t, of the same shape. With one output, it may lack the last axis.
        pdf: The density with which each sample was drawn, which divides its term. It has the shape of `prediction`, or
            one value for each row. None counts as 1.

    Example:
        >>> round(float(cn.losses.huber([[1.0]], [[0.0]])), 3)
        0.19
    """

    _has_kernel = False

    def _elements(self, prediction: Array, target: Array, pdf: Array | None) -> Array:
        error = prediction - target
        return ad.where(abs(error) > _HUBER_BEND, _HUBER_BEND * (2 * abs(error) - _HUBER_BEND), error * error)


class LogL1(Loss):
    """instant-ngp's logarithm of the absolute error, ln(1 + |p - t|). `log_l1` is an instance of `LogL1`.

    Give it to a `Trainer` as its loss, or call it inside a loss of your own. A call takes these arguments, and returns
    a scalar array: the mean of that formula over all elements.

    Args:
        prediction: p, of shape (..., O).
        target: t, of the same shape. With one output, it may lack the last axis.
        pdf: The density with which each sample was drawn, which divides its term. It has the shape of `prediction`, or
            one value for each row. None counts as 1.

    Example:
        >>> round(float(cn.losses.log_l1([[1.0]], [[0.0]])), 3)
        0.693
    """

    _has_kernel = False

    def _elements(self, prediction: Array, target: Array, pdf: Array | None) -> Array:
        return ad.log1p(_absolute(prediction - target))


l2 = L2()
relative_l2 = RelativeL2()
relative_l2_luminance = RelativeL2Luminance()
l1 = L1()
relative_l1 = RelativeL1()
mape = MAPE()
smape = SMAPE()
cross_entropy = CrossEntropy()
variance = Variance()
huber = Huber()
log_l1 = LogL1()

_NAMED = {
    type(loss).__name__: loss
    for loss in (l2, relative_l2, relative_l2_luminance, l1, relative_l1, mape, smape, cross_entropy, variance)
} | {"Huber": huber, "SmoothL1": huber, "LogL1": log_l1}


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
