"""Puts any `Primitive` on PyTorch's tape. Its derivatives are primitives too, so every order is recorded alike."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor

from cupynn.runtime.primitive import Derivative, Primitive, not_zero
from cupynn.torch import backend, batching, internals, totals
from cupynn.torch.batching import Tensors

Derivatives = Sequence[Tensor | None]
# It takes a request, its inputs and its outputs. The last may be a sink, which other runs have added to.
Observer = Callable[[Any, Sequence[Tensor], Sequence[Tensor]], None]

NO_TORCHSCRIPT = (
    "TorchScript cannot hold a cupynn module, whose kernels are compiled at run time. Save the model with "
    "torch.export.save(torch.export.export(model, inputs), path), or with torch.save"
)


@dataclass(eq=False, slots=True)
class _Static:
    """The argument of the autograd function that autograd does not look into."""

    primitive: Primitive
    request: Any
    residual: Tensor | None
    grad_enabled: bool = field(repr=False)  # `torch.jit.trace` checks that a run without gradients prints the same.
    observer: Observer | None = field(default=None, repr=False)
    known_run: backend.Run | None = field(default=None, repr=False)


def apply(
    primitive: Primitive,
    request: Any,
    inputs: Sequence[Tensor],
    residual: Tensor | None = None,
    observer: Observer | None = None,
) -> Tensors:
    """Runs a request and records it. An `observer` sees this run, and those of its derivatives."""
    if observer is None and not internals.is_compiling() and (known := repeat(primitive, request, inputs, residual)):
        return known
    grad_enabled = torch.is_grad_enabled()
    if internals.may_be_transformed():
        return TransformedCall.apply(_Static(primitive, request, residual, grad_enabled), *inputs)
    inputs = tuple(map(internals.outside_transforms, inputs))
    if torch.jit.is_tracing():
        outputs = _TracedCall.apply(_Static(primitive, request, residual, grad_enabled, observer), *inputs)
    elif grad_enabled or internals.may_carry_tangents():
        outputs = _record(_Static(primitive, request, residual, grad_enabled, observer), *inputs)
    else:  # Nothing would be recorded, as in an ordinary backward pass, so the autograd function's host time is spared.
        outputs = tuple(backend.run(primitive, request, inputs, residual)[0])
    if observer is not None:
        observer(request, inputs, outputs)
    return outputs


def repeat(primitive: Primitive, request: Any, inputs: Sequence[Any], residual: Tensor | None = None) -> Tensors | None:
    """The short way of `apply`, for an eager call on inputs of a known form. It gives None for any other inputs."""
    if not (internals.is_plainly_eager() and (run := backend.known_run(primitive, request, inputs))):
        return None
    if torch.is_grad_enabled() and any(map(_requires_grad, inputs)):
        return _record(_Static(primitive, request, residual, True, None, run), *inputs)
    return tuple(run(residual)[0])


def _save(ctx: Any, static: _Static, residual: Tensor | None, inputs: Sequence[Tensor]) -> None:
    ctx.primitive, ctx.request, ctx.observer = static.primitive, static.request, static.observer
    ctx.set_materialize_grads(False)
    ctx.save_for_backward(residual, *inputs)
    if static.known_run is None:
        ctx.save_for_forward(None, *inputs)


class PrimitiveCall(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, static: _Static, *inputs: Tensor) -> Tensors:
        if static.known_run is not None:
            outputs, residual = static.known_run(static.residual, True)
            _save(ctx, static, residual, inputs)
            totals.enrol(ctx, inputs[0])
            return tuple(outputs)
        keep_residual = static.grad_enabled and any(ctx.needs_input_grad)
        outputs, residual = backend.run(static.primitive, static.request, inputs, static.residual, keep_residual)
        _save(ctx, static, residual, inputs)
        if keep_residual and not backend.is_intercepted(inputs):
            totals.enrol(ctx, inputs[0])
        return tuple(outputs)

    @staticmethod
    @torch.compiler.disable  # Dynamo would trace this if a compiled function calls `backward()`.
    def backward(ctx: Any, *cotangents: Tensor | None) -> Derivatives:
        share = totals.share_of(ctx)
        gradients = _gradients(ctx, cotangents, share)
        if share and (total := share[1].leave()) is not None:
            own = gradients[share[0]]
            gradients[share[0]] = total if own is None else total + own
        return None, *gradients

    @staticmethod
    def jvp(ctx: Any, _static: None, *tangents: Tensor | None) -> Derivatives:
        """PyTorch hides this method's own arithmetic from an enclosing `jvp`, so all of it must be in the one call."""
        _, *inputs = ctx.saved_tensors
        batching.refuse_batched_gradients(tangents)
        derivative = ctx.primitive.forward(ctx.request, not_zero(tangents))
        if derivative is None:
            return _zeros(ctx, inputs)
        outputs = apply(derivative.primitive, derivative.request, derivative.gather(inputs, tangents))
        results = tuple(derivative.scatter(outputs))
        if None not in derivative.results:
            return results
        return tuple([zero if t is None else t for t, zero in zip(results, _zeros(ctx, inputs), strict=True)])


def _gradients(ctx: Any, cotangents: Derivatives, share: totals.Share | None) -> list[Tensor | None]:
    """One for each input. It is None for a zero, and for one that went into the call's `share` of a total."""
    wanted = internals.wanted_gradients(ctx, ctx.needs_input_grad[1:])
    derivative = ctx.primitive.reverse(ctx.request, not_zero(cotangents), wanted)
    if derivative is None:
        return [None] * len(wanted)
    residual, *inputs = ctx.saved_tensors
    primitive, request, operands = derivative.primitive, derivative.request, derivative.gather(inputs, cotangents)
    total = share[1] if share and _can_add(derivative, share[0]) else None
    if ctx.observer is None:
        if total is None:
            if known := repeat(primitive, request, operands, residual):
                return derivative.scatter(known)
        elif internals.is_plainly_eager() and (run := backend.known_run(primitive, request, operands)):
            *outputs, total.value = run(residual, False, total.value)[0]
            return derivative.scatter([*outputs, None])
    batching.refuse_batched_gradients(cotangents)
    if total is None or _is_watched(operands):
        return derivative.scatter(apply(primitive, request, operands, residual, ctx.observer))
    operands = list(map(internals.outside_transforms, operands))
    *outputs, total.value = backend.run(primitive, request, operands, residual, False, total.value)[0]
    if ctx.observer is not None:
        ctx.observer(request, operands, [*outputs, total.value])
    return derivative.scatter([*outputs, None])


def _can_add(derivative: Derivative, position: int) -> bool:
    """Whether the gradient in that input can go straight into a sink. Autograd may not record the pass, or check it."""
    signature = derivative.primitive.signature(derivative.request)
    if not signature.adds_to_last_output or derivative.results[position] != len(signature.outputs) - 1:
        return False
    return not (torch.is_grad_enabled() or torch.is_anomaly_enabled())


def _is_watched(operands: Sequence[Tensor]) -> bool:
    """Whether a transform or a tracer must see a pass's results, so that they cannot go into a sink."""
    if internals.may_carry_tangents() or internals.may_be_transformed():
        return True
    return backend.is_intercepted(operands) or torch.jit.is_tracing()


_requires_grad = attrgetter("requires_grad")
_record = internals.plain_apply(PrimitiveCall)

# `torch.jit.save` cannot write a Python function. All that its error takes from us is that function's name.
_TracedCall: Any = type(NO_TORCHSCRIPT, (PrimitiveCall,), {})


def _zeros(ctx: Any, inputs: Sequence[Tensor]) -> Tensors:
    """Unlike a gradient, a tangent may not be None."""
    outputs = backend.new_outputs(ctx.primitive, ctx.request, inputs[0], [tensor.shape for tensor in inputs])
    return tuple([output.zero_() for output in outputs])


class TransformedCall(PrimitiveCall):
    """The form that `torch.func` needs. It takes twice the host time, and has nowhere to leave a residual."""

    @staticmethod
    def forward(static: _Static, *inputs: Tensor) -> Tensors:  # type: ignore[override]
        return tuple(backend.run(static.primitive, static.request, inputs)[0])

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensors) -> None:
        _save(ctx, inputs[0], None, inputs[1:])

    @staticmethod
    def vmap(info: Any, in_dims: tuple[int | None, ...], static: _Static, *inputs: Tensor) -> tuple[Tensors, int]:
        def run(*operands: Tensor) -> Tensors:
            return apply(static.primitive, static.request, operands)

        return batching.map_request(run, static.primitive, static.request, inputs, in_dims[1:], info.batch_size), 0
