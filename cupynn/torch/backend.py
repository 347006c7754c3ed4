"""Runs one call of a field on tensors. Nothing here is recorded by autograd."""

from __future__ import annotations

import json
import operator
from collections.abc import Sequence
from dataclasses import replace
from functools import lru_cache

import torch
from torch import Tensor

from cupynn.fields import cuda, reference
from cupynn.fields.calculus.numbers import Algebra
from cupynn.fields.call import VECTOR_BYTES, Pass
from cupynn.fields.rule import Call
from cupynn.torch import internals, queue
from cupynn.torch.calls import BoundCall, bind
from cupynn.torch.spec import Spec, read

Layout = tuple[tuple[int, ...], torch.dtype]

KEPT_JOBS = 64  # For each call.
_PLAIN = frozenset((Tensor, torch.nn.Parameter))


def is_intercepted(tensors: Sequence[Tensor]) -> bool:
    """Whether a tracer or a tensor subclass is watching PyTorch's operations, and would miss a launch of ours."""
    return bool(internals.may_be_intercepted()) or not are_plain(tensors)


def are_plain(tensors: Sequence[Tensor]) -> bool:
    return not tensors[0].is_meta and _PLAIN.issuperset(map(type, tensors))


def run(
    bound: BoundCall,
    inputs: Sequence[Tensor],
    max_level: Tensor | None,
    residual: Tensor | None = None,
    keep_residual: bool = False,
) -> tuple[list[Tensor], Tensor | None]:
    """The call's outputs, and if it was asked for one and has one, a residual that speeds up its first derivative."""
    if is_intercepted(inputs):
        return _operator(list(inputs), max_level, bound.spec.text, _to_text(bound.call)), None
    return _run(bound, inputs, max_level, residual, keep_residual)


@torch.compiler.disable  # Under compiled autograd, Dynamo would free a tensor once only its address is in use.
def _run(
    bound: BoundCall, inputs: Sequence[Tensor], max_level: Tensor | None, residual: Tensor | None, keep_residual: bool
) -> tuple[list[Tensor], Tensor | None]:
    """Inputs of a form that the kernels have taken as they were need no second look. That spares most host time."""
    spec, call, target = bound.spec, bound.call, queue.current(inputs[0])
    if target is None:
        return _run_numpy(spec, call, _readable(spec, call, inputs), max_level), None
    deterministic = spec.deterministic or torch.are_deterministic_algorithms_enabled()
    addresses = list(map(Tensor.data_ptr, inputs))
    forms = [
        (t.shape, t.stride(), t.dtype, t.get_device(), t.is_neg(), address % VECTOR_BYTES if address else None)
        for t, address in zip(inputs, addresses, strict=False)
    ]
    job = bound.jobs.get(key := (deterministic, *forms))
    if job is None:
        readable = _readable(spec, call, inputs)
        operands = call.operands(readable)
        operands.deterministic = deterministic
        job, addresses = cuda.prepare(target, call.pass_, operands), list(map(Tensor.data_ptr, readable))
        if all(map(operator.is_, readable, inputs)):
            if len(bound.jobs) >= KEPT_JOBS:
                bound.jobs.clear()
            bound.jobs[key] = job
    return job.run(target, addresses, max_level, residual, keep_residual)


def _readable(spec: Spec, call: Call, inputs: Sequence[Tensor]) -> list[Tensor]:
    """The inputs as plain memory of the right type and size. An assignment to `.data` may have changed either."""
    model, device, batch = spec.model, inputs[0].device, inputs[0].shape[0]
    layouts: list[Layout] = [((batch, model.n_inputs), spec.dtype)] * len(call.x)
    layouts += [((model.n_params,), spec.dtype)] * len(call.params)
    layouts += [((batch, model.n_outputs), spec.output_dtype)] * len(call.g)
    readable = []
    for tensor, (shape, dtype) in zip(inputs, layouts, strict=True):
        if tensor.shape != shape or tensor.device != device:
            raise RuntimeError(
                f"expected a tensor of shape {shape} on {device}, got {tuple(tensor.shape)} on {tensor.device}; "
                "was the module changed between its forward and backward passes?"
            )
        tensor = with_memory(tensor if tensor.dtype is dtype else tensor.to(dtype))
        if len(shape) == 1 and (tensor.data_ptr() % VECTOR_BYTES or not tensor.is_contiguous()):
            tensor = tensor.clone(memory_format=torch.contiguous_format)
        readable.append(tensor)
    return readable


def with_memory(tensor: Tensor) -> Tensor:
    """A tensor whose memory holds its values. PyTorch has lazy negations, and zeros that own no memory."""
    if not tensor.data_ptr() and tensor.numel():
        return torch.zeros(tensor.shape, dtype=tensor.dtype, device=tensor.device)
    return tensor.resolve_neg() if tensor.is_neg() else tensor


def _run_numpy(spec: Spec, call: Call, inputs: Sequence[Tensor], max_level: Tensor | None) -> list[Tensor]:
    operands = call.operands([tensor.detach().to(spec.dtype).numpy() for tensor in inputs])
    operands.max_level = None if max_level is None else max_level.numpy()
    results = reference.run(replace(call.pass_, output_dtype=None), operands)
    y = [torch.from_numpy(part).to(spec.output_dtype) for part in results.y]
    return y + [torch.from_numpy(part) for part in results.dx + results.dparams]


def new_outputs(bound: BoundCall, like: Tensor, batch: int, leading: tuple[int, ...] = ()) -> list[Tensor]:
    """Uninitialised tensors with the shapes of the call's outputs, after the `leading` axes."""
    spec, model, pass_ = bound.spec, bound.spec.model, bound.call.pass_
    layouts: list[Layout] = [((batch, model.n_outputs), spec.output_dtype)] * len(pass_.y)
    layouts += [((batch, model.n_inputs), spec.dtype)] * len(pass_.dx)
    layouts += [((model.n_params,), spec.dtype)] * len(pass_.dparams)
    return [like.new_empty((*leading, *shape), dtype=dtype) for shape, dtype in layouts]


@lru_cache(maxsize=1024)
def _to_text(call: Call) -> str:
    pass_ = call.pass_
    algebra = pass_.algebra.slopes, pass_.algebra.duals
    return json.dumps([algebra, pass_.y, pass_.dx, pass_.dparams, call.x, call.params, call.g])


@lru_cache(maxsize=1024)
def _from_text(spec_text: str, call_text: str) -> BoundCall:
    spec = read(spec_text)
    algebra, y, dx, dparams, x, params, g = map(tuple, json.loads(call_text))
    return bind(spec, Call(Pass(spec.model, Algebra(*algebra), y, dx, dparams), x, params, g))


def _run_traced(inputs: list[Tensor], max_level: Tensor | None, spec: str, call: str) -> list[Tensor]:
    return _run(_from_text(spec, call), inputs, max_level, None, False)[0]


def _shapes(inputs: list[Tensor], max_level: Tensor | None, spec: str, call: str) -> list[Tensor]:
    return new_outputs(_from_text(spec, call), inputs[0], inputs[0].shape[0])


# A call as a node of a traced graph. It needs no derivative: tracers see through the autograd function.
_SCHEMA = "(Tensor[] inputs, Tensor? max_level, str spec, str call) -> Tensor[]"
if hasattr(torch.library, "custom_op"):  # From PyTorch 2.4 on.
    torch.library.custom_op("cupynn::call", _run_traced, mutates_args=(), schema=_SCHEMA).register_fake(_shapes)
else:
    _library = torch.library.Library("cupynn", "DEF")
    _library.define(f"call{_SCHEMA}")
    _library.impl("call", _run_traced, "CompositeExplicitAutograd")
    _library.impl("call", _shapes, "Meta")
_operator = torch.ops.cupynn.call.default
