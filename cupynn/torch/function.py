"""Puts calls of a field on PyTorch's tape. Their derivatives are calls too, so every order is recorded alike."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from cupynn.fields import rule
from cupynn.torch import backend, batching, internals
from cupynn.torch.batching import Tensors
from cupynn.torch.calls import BoundCall, bind
from cupynn.torch.rounding import Watch

Derivatives = Sequence[Tensor | None]


@dataclass(eq=False, slots=True)
class _Job:
    """The part of a function's arguments that autograd does not look into."""

    bound: BoundCall
    residual: Tensor | None
    grad_enabled: bool = field(repr=False)  # `torch.jit.trace` checks that a run without gradients prints the same.
    watch: Watch | None = field(default=None, repr=False)


def apply(
    bound: BoundCall,
    inputs: Sequence[Tensor],
    max_level: Tensor | None,
    residual: Tensor | None = None,
    watch: Watch | None = None,
) -> Tensors:
    """A `watch` inspects this pass and those of its derivatives."""
    grad_enabled = torch.is_grad_enabled()
    if internals.may_be_transformed():
        return TransformedCall.apply(_Job(bound, residual, grad_enabled), max_level, *inputs)
    inputs = tuple(map(internals.outside_transforms, inputs))
    if max_level is not None:
        max_level = internals.outside_transforms(max_level)
    if grad_enabled or internals.may_carry_tangents() or torch.jit.is_tracing():
        outputs = _record(_Job(bound, residual, grad_enabled, watch), max_level, *inputs)
    else:  # Nothing would be recorded, as in an ordinary backward pass, so the autograd function's host time is spared.
        outputs = tuple(backend.run(bound, inputs, max_level, residual)[0])
    if watch is not None:
        watch.inspect(bound, inputs, max_level, outputs)
    return outputs


def _save(ctx: Any, job: _Job, max_level: Tensor | None, residual: Tensor | None, inputs: Sequence[Tensor]) -> None:
    ctx.bound, ctx.watch = job.bound, job.watch
    ctx.set_materialize_grads(False)
    ctx.save_for_backward(max_level, residual, *inputs)
    ctx.save_for_forward(max_level, None, *inputs)


class FieldCall(torch.autograd.Function):
    """Its arguments are a job, `max_level`, and the call's inputs."""

    @staticmethod
    def forward(ctx: Any, job: _Job, max_level: Tensor | None, *inputs: Tensor) -> Tensors:
        keep_residual = job.grad_enabled and any(ctx.needs_input_grad)
        outputs, residual = backend.run(job.bound, inputs, max_level, job.residual, keep_residual)
        _save(ctx, job, max_level, residual, inputs)
        return tuple(outputs)

    @staticmethod
    def backward(ctx: Any, *cotangents: Tensor | None) -> Derivatives:
        batching.refuse_batched_gradients(cotangents)
        wanted = internals.wanted_gradients(ctx, ctx.needs_input_grad[2:])
        found = ctx.bound.reverse(rule.not_zero(cotangents), wanted)
        if found is None:
            return (None,) * (2 + len(wanted))
        (derived, derivative), (max_level, residual, *inputs) = found, ctx.saved_tensors
        outputs = apply(derived, derivative.gather(inputs, cotangents), max_level, residual, ctx.watch)
        return None, None, *derivative.scatter(outputs)

    @staticmethod
    def jvp(ctx: Any, _job: None, _max_level: None, *tangents: Tensor | None) -> Derivatives:
        """PyTorch hides this method's own arithmetic from an enclosing `jvp`, so all of it must be in the one call."""
        max_level, _, *inputs = ctx.saved_tensors
        batching.refuse_batched_gradients(tangents)
        derivative = rule.forward(ctx.bound.call, rule.not_zero(tangents))
        if derivative is None:
            return _zeros(ctx, inputs[0])
        outputs = apply(bind(ctx.bound.spec, derivative.call), derivative.gather(inputs, tangents), max_level)
        results = tuple(derivative.scatter(outputs))
        if None not in derivative.results:
            return results
        return tuple([zero if t is None else t for t, zero in zip(results, _zeros(ctx, inputs[0]), strict=True)])


_record = internals.plain_apply(FieldCall)


def _zeros(ctx: Any, x: Tensor) -> Tensors:
    """Unlike a gradient, a tangent may not be None."""
    return tuple([output.zero_() for output in backend.new_outputs(ctx.bound, x, x.shape[0])])


class TransformedCall(FieldCall):
    """The form that `torch.func` needs. It takes twice the host time, and has nowhere to leave a residual."""

    @staticmethod
    def forward(job: _Job, max_level: Tensor | None, *inputs: Tensor) -> Tensors:  # type: ignore[override]
        return tuple(backend.run(job.bound, inputs, max_level)[0])

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensors) -> None:
        _save(ctx, inputs[0], inputs[1], None, inputs[2:])

    @staticmethod
    def vmap(
        info: Any, in_dims: tuple[int | None, ...], job: _Job, max_level: Tensor | None, *inputs: Tensor
    ) -> tuple[Tensors, int]:
        def run(*operands: Tensor) -> Tensors:
            return apply(job.bound, operands, max_level)

        return batching.map_call(run, job.bound, inputs, in_dims[2:], info.batch_size), 0
