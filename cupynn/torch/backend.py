"""Runs one request of a primitive on tensors. Nothing here is recorded by autograd."""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from functools import lru_cache, partial
from typing import Any

import torch
from torch import Tensor

from cupynn.runtime.derived_plans import DerivedPlan, plan_for
from cupynn.runtime.device import Shape
from cupynn.runtime.primitive import MOST_PLANS, PRIMITIVES, VECTOR_BYTES, Primitive
from cupynn.runtime.resizing import Resizer
from cupynn.torch import internals, queue
from cupynn.torch.queue import DTYPES

_PLAIN = frozenset((Tensor, torch.nn.Parameter))

# `run`, once its first three arguments are given.
Run = Callable[..., tuple[list[Tensor], Tensor | None]]
Form = tuple[Any, ...]  # A request, and all but the shapes that its plan knows of the inputs.

_resizers: dict[tuple[Primitive, Form], Resizer] = {}


def is_intercepted(tensors: Sequence[Tensor]) -> bool:
    """Whether a tracer or a tensor subclass is watching PyTorch's operations, and would miss a launch of ours."""
    return bool(internals.may_be_intercepted()) or not are_plain(tensors)


def are_plain(tensors: Sequence[Tensor]) -> bool:
    return not tensors[0].is_meta and _PLAIN.issuperset(map(type, tensors))


def with_memory(tensor: Tensor) -> Tensor:
    """A tensor whose memory holds its values. PyTorch has lazy negations, and zeros that own no memory."""
    if not tensor.data_ptr() and tensor.numel():
        return torch.zeros(tensor.shape, dtype=tensor.dtype, device=tensor.device)
    return tensor.resolve_neg() if tensor.is_neg() else tensor


def run(
    primitive: Primitive,
    request: Any,
    inputs: Sequence[Tensor],
    residual: Tensor | None = None,
    keep_residual: bool = False,
    sink: Tensor | None = None,
) -> tuple[list[Tensor], Tensor | None]:
    """The outputs, and if it was asked for one and has one, a residual that speeds up their first derivative.

    A `sink` is the last output of an earlier run, which this one adds to. It is only for runs that nothing intercepts.
    """
    if is_intercepted(inputs):
        return _operator(list(inputs), primitive.name, _to_text(primitive, request)), None
    return run_now(primitive, request, inputs, residual, keep_residual, sink)


@torch.compiler.disable  # Under compiled autograd, Dynamo would free a tensor once only its address is in use.
def run_now(
    primitive: Primitive,
    request: Any,
    inputs: Sequence[Tensor],
    residual: Tensor | None,
    keep_residual: bool,
    sink: Tensor | None,
) -> tuple[list[Tensor], Tensor | None]:
    target = queue.current(inputs[0])
    if target is None:
        return _run_twin(primitive, request, _readable(primitive, request, inputs), sink), None
    has_plain_sizes = not torch.jit.is_tracing()  # A trace's are tensors.
    if has_plain_sizes and (known := known_run(primitive, request, inputs)):
        return known(residual, keep_residual, sink)
    readable = _readable(primitive, request, inputs)
    plan = plan_for(primitive, request, target, readable, torch.are_deterministic_algorithms_enabled())
    form, shapes, addresses = _described(request, readable)
    if has_plain_sizes and all(map(operator.is_, readable, inputs)):
        primitive.keep_plan((form, *shapes), plan)
        signature = primitive.signature(request)
        if isinstance(plan, DerivedPlan) and (primitive, form) not in _resizers and Resizer.suits(signature, shapes):
            if len(_resizers) >= MOST_PLANS:
                _resizers.clear()
            _resizers[primitive, form] = Resizer(signature, plan)
    return plan.run(target, addresses, residual, keep_residual, sink)


def known_run(primitive: Primitive, request: Any, inputs: Sequence[Any]) -> Run | None:
    """For plain tensors of a form that the kernels have taken as it was. Nothing may be tracing or intercepting.

    The inputs need not have been checked, since only sound ones have a plan. That spares most of the host's time.
    """
    if not _PLAIN.issuperset(map(type, inputs)):
        return None
    try:
        form, shapes, addresses = _described(request, inputs)
    except RuntimeError:  # A tensor without strides, or without memory.
        return None
    plan = primitive.plans.get(key := (form, *shapes))
    if plan is None:
        resizer = _resizers.get((primitive, form))
        if resizer is None or (plan := resizer.known_plan(shapes)) is None:
            return None
        primitive.keep_plan(key, plan)
    target = queue.current(inputs[0])
    return None if target is None else partial(plan.run, target, addresses)


def _described(request: Any, inputs: Sequence[Tensor]) -> tuple[Form, list[Any], list[int]]:
    """Their form, their shapes and their addresses."""
    form, shapes, addresses = [request, torch.are_deterministic_algorithms_enabled()], [], []
    for t in inputs:
        shapes.append(t.shape)
        addresses.append(address := t.data_ptr())
        form += t.stride(), t.dtype, t.get_device(), t.is_neg(), address % VECTOR_BYTES if address else None
    return tuple(form), shapes, addresses


def _readable(primitive: Primitive, request: Any, inputs: Sequence[Tensor]) -> list[Tensor]:
    """The inputs as plain memory of the right type and size. An assignment to `.data` may have changed either."""
    signature, device, readable = primitive.signature(request), inputs[0].device, []
    shapes = signature.shapes(signature.inputs, [tensor.shape for tensor in inputs])
    for tensor, kind, shape in zip(inputs, signature.inputs, shapes, strict=True):
        if tensor.shape != shape or tensor.device != device:
            raise RuntimeError(
                f"expected a tensor of shape {shape} on {device}, got {tuple(tensor.shape)} on {tensor.device}; "
                "was the module changed between its forward and backward passes?"
            )
        dtype = DTYPES[kind.dtype]
        tensor = with_memory(tensor if tensor.dtype is dtype else tensor.to(dtype))
        if kind.aligned and (tensor.data_ptr() % VECTOR_BYTES or not tensor.is_contiguous()):
            tensor = tensor.clone(memory_format=torch.contiguous_format)
        readable.append(tensor)
    return readable


def _run_twin(primitive: Primitive, request: Any, inputs: Sequence[Tensor], sink: Tensor | None) -> list[Tensor]:
    arrays = [(t.float() if t.dtype in (torch.float16, torch.bfloat16) else t).detach().numpy() for t in inputs]
    results, _ = primitive.twin(request, arrays, sink=None if sink is None else sink.numpy())
    outputs = zip(results, primitive.signature(request).outputs, strict=True)
    return [torch.from_numpy(output).to(DTYPES[kind.dtype]) for output, kind in outputs]


def new_outputs(
    primitive: Primitive, request: Any, like: Tensor, input_shapes: Sequence[Shape], leading: Shape = ()
) -> list[Tensor]:
    """Uninitialised tensors with the shapes of the outputs, after the `leading` axes."""
    signature = primitive.signature(request)
    outputs = zip(signature.shapes(signature.outputs, input_shapes), signature.outputs, strict=True)
    return [like.new_empty((*leading, *shape), dtype=DTYPES[kind.dtype]) for shape, kind in outputs]


def define_operator(name: str, arguments: str, decode: Callable[..., tuple[Primitive, Any, Sequence[Tensor]]]) -> Any:
    """A node for traced graphs. It needs no derivative: tracers see through the autograd function.

    `decode` takes the node's arguments to a primitive, a request and its inputs.
    """

    def compute(*values: Any) -> list[Tensor]:
        return run_now(*decode(*values), None, False, None)[0]

    def shapes(*values: Any) -> list[Tensor]:
        primitive, request, inputs = decode(*values)
        return new_outputs(primitive, request, inputs[0], [tensor.shape for tensor in inputs])

    schema = f"({arguments}) -> Tensor[]"
    if hasattr(torch.library, "custom_op"):  # From PyTorch 2.4 on.
        torch.library.custom_op(f"cupynn::{name}", compute, mutates_args=(), schema=schema).register_fake(shapes)
    else:
        _library.define(name + schema)
        _library.impl(name, compute, "CompositeExplicitAutograd")
        _library.impl(name, shapes, "Meta")
    return getattr(torch.ops.cupynn, name).default


@lru_cache(maxsize=1024)
def _to_text(primitive: Primitive, request: Any) -> str:
    return primitive.to_text(request)


@lru_cache(maxsize=1024)
def _from_text(name: str, text: str) -> tuple[Primitive, Any]:
    return PRIMITIVES[name], PRIMITIVES[name].from_text(text)


_library = torch.library.Library("cupynn", "FRAGMENT")
_operator = define_operator(
    "primitive", "Tensor[] inputs, str name, str request", lambda inputs, name, text: (*_from_text(name, text), inputs)
)
