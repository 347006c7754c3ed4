"""The backward pass of a step: from the step's arguments to a loss, and to gradients in the optimizer's buffers."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import lru_cache
from typing import Any

import cupynn.autodiff as ad
from cupynn.autodiff import Array, determinism, primitives
from cupynn.autodiff.lazy import fusion
from cupynn.autodiff.primitives import PrimitiveCall
from cupynn.autodiff.shadows import Shadows
from cupynn.autodiff.tape import Operation
from cupynn.autodiff.transforms import accumulate_gradients
from cupynn.fields.field import Field
from cupynn.fields.primitive import FIELD
from cupynn.fields.request import Request
from cupynn.fields.spec.model import Model
from cupynn.fields.widening import in_float32, request_in_float32
from cupynn.runtime.device import Gpu, Memory
from cupynn.training.losses import Loss
from cupynn.training.optimizers.clock import Alarm
from cupynn.training.optimizers.nest import Nest
from cupynn.training.parts import Parts
from cupynn.training.rounding import Errors, Outcome, compare


class FunctionObjective:
    """Any function of the model, differentiated by the tape."""

    total = alarm = None

    def __init__(self, function: Callable[..., Any], parts: Parts, nest: Nest) -> None:
        self.function, self.parts, self.clock = function, parts, nest.clock
        self.sinks = [
            Array(gradient.reshape(array.shape), parts.device)
            for gradient, array in zip(nest.gradients.values(), parts.arrays, strict=True)
        ]

    def backward(self, args: Sequence[Any], kwargs: dict[str, Any]) -> Memory:
        with determinism.request(self.parts.deterministic), fusion.deferred():
            return self._accumulate(args, kwargs).memory

    def checked_backward(self, args: Sequence[Any], kwargs: dict[str, Any]) -> tuple[Memory, Errors]:
        """Also computes the step in float32, from the same run of the function, if there is memory for that."""
        parts, rounding = self.parts, self.parts.rounding()
        models = [field._model for field in rounding.values()]
        orders = {0}

        def widened(operation: Operation) -> Operation:
            if isinstance(operation, PrimitiveCall) and operation.primitive is FIELD:
                request = operation.request
                if request.model in models:
                    orders.add(request.algebra.order)
                    return PrimitiveCall(FIELD, request_in_float32(request))
            return operation

        try:
            wide_sinks = [Array(parts.device.zeros(sink.shape, sink.dtype), parts.device) for sink in self.sinks]
        except MemoryError:
            return self.backward(args, kwargs), Errors()
        shadows = Shadows(widened, self.sinks, wide_sinks)
        with determinism.request(parts.deterministic):
            with fusion.deferred(), shadows.active():
                loss = self._accumulate(args, kwargs)
                wide_loss = shadows.of(loss)
            narrow, wide = (
                Outcome(value, [sink for name, sink in zip(parts.named, sinks, strict=True) if name in rounding])
                for value, sinks in ((loss, self.sinks), (wide_loss, wide_sinks))
            )
            if shadows.ran_out_of_memory:
                return loss.memory, Errors()
            errors = compare(narrow, wide, self.clock.recent_losses())
            return loss.memory, errors._replace(curvature=max(orders) >= 2)

    def _accumulate(self, args: Sequence[Any], kwargs: dict[str, Any]) -> Array:
        def of_parameters(*arrays: Array) -> Array:
            return _checked_loss(self.function(self.parts.bound(arrays), *args, **kwargs))

        return accumulate_gradients(of_parameters, self.parts.arrays, self.sinks).astype(self.clock.dtype)


def _checked_loss(value: Any) -> Array:
    if not isinstance(value, Array) or value.shape != ():
        found = f"an array of shape {value.shape}" if isinstance(value, Array) else type(value).__name__
        advice = "; to return named terms too, pass has_aux=True" * isinstance(value, tuple)
        raise TypeError(f"the loss must return a cupynn array of shape (), got {found}{advice}")
    if not value.traced:
        raise ValueError("the loss does not depend on the model; compute it from the model that is its first argument")
    return value


class FusedObjective:
    """A named loss inside a field's backward kernel. `total` gathers the value, and the optimizer clears it.

    The kernel adds that up in no fixed order. So a deterministic step has no `total`, and sums the loss of y itself.
    """

    def __init__(self, loss: Loss, field: Field, nest: Nest, gpu: Gpu, deterministic: bool) -> None:
        self.loss, self.field, self.gpu, self.clock, self.deterministic = loss, field, gpu, nest.clock, deterministic
        (self.sink,) = nest.gradients.values()
        self._tally, model = gpu.zeros((2,), nest.clock.dtype), field._model
        self.total = None if deterministic else self._tally[:1]
        self.alarm = Alarm(self._tally[1:], *model.table_range) if model.network and model.trainable else None

    def backward(self, args: Sequence[Any], kwargs: dict[str, Any]) -> Memory:
        value, _ = self._run(self.field._model, self._tally, self.sink, args, kwargs)
        return self.total if value is None else value.memory

    def checked_backward(self, args: Sequence[Any], kwargs: dict[str, Any]) -> tuple[Memory, Errors]:
        """Also computes the step in float32, if there is memory for that."""
        gpu, total = self.gpu, self.backward(args, kwargs)
        try:
            tally = gpu.zeros((2,), total.dtype)
            value, gradient = self._run(in_float32(self.field._model), tally, None, args, kwargs)
        except MemoryError:
            return total, Errors()
        narrow = Outcome(Array(total, gpu), [Array(self.sink, gpu)])
        wide = Outcome(Array(tally[:1], gpu) if value is None else value, [gradient])
        with determinism.request(self.deterministic):
            return total, compare(narrow, wide, self.clock.recent_losses())

    def _run(
        self, model: Model, tally: Memory, sink: Memory | None, args: Sequence[Any], kwargs: dict[str, Any]
    ) -> tuple[Array | None, Array]:
        """The loss, unless it is in the tally, and the gradient."""
        field, batch = self.field, _batch(self.loss, self.field, *args, **kwargs)
        x, *given = (ad.reshape(values, (-1, values.shape[-1])) for values in batch if values is not None)
        _, x, params, *max_level = field._operands(x, None)
        request = _loss_request(model, type(self.loss).__name__, len(given) > 1, bool(max_level), self.deterministic)
        inputs = x, params, *given, Array(tally, self.gpu), *max_level
        (*y, gradient), _ = primitives.run(FIELD, request, inputs, sink=sink)
        if not y:
            return None, gradient
        with determinism.request(True), fusion.deferred():
            return self.loss(y[0], *given), gradient


@lru_cache(maxsize=1024)
def _loss_request(model: Model, loss: str, has_pdf: bool, has_max_level: bool, deterministic: bool) -> Request:
    request = Request(model, dparams=(0,), has_max_level=has_max_level, loss=loss, has_pdf=has_pdf)
    return replace(request, y=(0,), deterministic=True) if deterministic else request


def _batch(
    loss: Loss, field: Field, x: Any = None, target: Any = None, pdf: Any = None
) -> tuple[Array, Array, Array | None]:
    if x is None or target is None:
        raise TypeError(f"with the loss {type(loss).__name__}, step takes x, target and optionally pdf")
    model = field._model
    x = ad.asarray(x, dtype=model.dtype, device=field.device)
    if x.shape[-1:] != (model.n_inputs,):
        raise ValueError(f"expected x of shape (..., {model.n_inputs}), got {x.shape}")
    return x, *loss._operands((*x.shape[:-1], model.n_outputs), x.dtype, x.device, target, pdf)


def named_objective(loss: Loss, parts: Parts, nest: Nest) -> FunctionObjective | FusedObjective:
    if not isinstance(model := parts.model, Field):
        raise TypeError(
            f"the loss {type(loss).__name__} compares one field's output with a target; for another model, pass a "
            "function of the model, which may call those of cupynn.losses"
        )
    if loss._has_kernel and isinstance(parts.device, Gpu) and (model._model.network or not parts.deterministic):
        return FusedObjective(loss, model, nest, parts.device, parts.deterministic)

    def function(field: Field, *args: Any, **kwargs: Any) -> Array:
        x, target, pdf = _batch(loss, field, *args, **kwargs)
        return loss(field(x), target, pdf)

    return FunctionObjective(function, parts, nest)
