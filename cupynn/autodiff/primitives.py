"""Puts any `Primitive` on the tape."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from typing import Any, cast

import numpy as np

from cupynn.autodiff import determinism
from cupynn.autodiff.array import Array, stored
from cupynn.autodiff.batching import looped
from cupynn.autodiff.lazy import fusion
from cupynn.autodiff.ops import structure
from cupynn.autodiff.tape import Arrays, Derivatives, Operation, bind, thread
from cupynn.autodiff.views import is_contiguous
from cupynn.runtime import notes
from cupynn.runtime.derived_plans import plan_for, sketched_plan
from cupynn.runtime.device import CPU, Gpu, Memory
from cupynn.runtime.primitive import ROWS, VECTOR_BYTES, Derivative, Primitive, not_zero


def apply(primitive: Primitive, request: Any, inputs: Arrays) -> Sequence[Array]:
    """Runs a request on arrays of one device and of its signature's dtypes, and records it."""
    for array in inputs:
        if array.traced:
            return bind(PrimitiveCall(primitive, request, keeps_residual=True), *inputs)
    if thread.runner is not None:
        return bind(PrimitiveCall(primitive, request), *inputs)
    return run(primitive, request, inputs)[0]


def run(
    primitive: Primitive,
    request: Any,
    inputs: Arrays,
    residual: Any = None,
    keep_residual: bool = False,
    sink: Memory | None = None,
) -> tuple[list[Array], Any]:
    """As `Plan.run`, on untraced arrays. Inputs of a form that the kernels have taken as it was need no second look."""
    device: Any = inputs[0].device
    if device is CPU:
        memories = _readable(primitive, request, inputs)
        outputs, residual = primitive.twin(request, memories, residual, keep_residual, sink)
        return [Array(memory, device) for memory in outputs], residual
    if notes.thread.is_sketching:
        memories = _readable(primitive, request, inputs)
        sketched = sketched_plan(primitive, request, device, memories, determinism.requested())
        outputs, residual = sketched.run(device, list(map(device.address, memories)), residual, keep_residual, sink)
        return [Array(memory, device) for memory in outputs], residual
    deterministic, addresses, address_of = determinism.requested(), [], device.address
    forms = [request, deterministic]
    for array in inputs:
        memory = array._memory if array._pending is None else array.memory  # The property costs as much as the rest.
        addresses.append(address := address_of(memory))
        forms += array.shape, memory.strides, array.dtype, array.device, address % VECTOR_BYTES
    plan = primitive.plans.get(key := tuple(forms))
    if plan is None:
        memories = _readable(primitive, request, inputs)
        plan = plan_for(primitive, request, device, memories, deterministic)
        if all(map(operator.is_, memories, [array._memory for array in inputs])):
            primitive.keep_plan(key, plan)
        else:
            addresses = list(map(address_of, memories))
    outputs, residual = plan.run(device, addresses, residual, keep_residual, sink)
    return [Array(memory, device) for memory in outputs], residual


class Repeater:
    """The short way of `apply`, for a request with one output, whose inputs after the first stay the same arrays.

    It finds the plans that `run` has kept. Only sound inputs have one, so the first needs no other check.
    """

    def __init__(self, primitive: Primitive, request: Any, others: Arrays) -> None:
        self.plans, self.request, self.others = primitive.plans, request, others
        self.device = cast(Gpu, others[0].device)
        self.dtype = np.dtype(primitive.signature(request).outputs[0].dtype)
        self.addresses = [self.device.address(array._memory) for array in others]
        self.latest: tuple[Any, Any] = None, None  # The form of a first input, and its plan.
        self.forms: list[Any] = []
        for array, address in zip(others, self.addresses, strict=True):
            self.forms += array.shape, array._memory.strides, array.dtype, array.device, address % VECTOR_BYTES

    @staticmethod
    def suits(others: Arrays) -> bool:
        device = others[0].device
        if not (isinstance(device, Gpu) and device.is_direct()):
            return False
        return all(type(each) is Array and each._pending is None and device.allocated(each._memory) for each in others)

    def run(self, x: Array) -> Array | None:
        """For an untraced `x`. None unless that is of a known form, and no launch is recorded or held back."""
        device = self.device
        if not device.is_direct() or x.device is not device or x._pending is not None or thread.runner is not None:
            return None
        address = device.address(memory := x._memory)
        form = determinism.requested(), x.shape, memory.strides, x.dtype, device, address % VECTOR_BYTES
        if form == (latest := self.latest)[0]:  # Comparing takes less time than hashing.
            plan = latest[1]
        elif plan := self.plans.get((self.request, *form, *self.forms)):
            self.latest = form, plan
        else:
            return None
        return stored(device.run_directly(plan, address, self.addresses), plan.outputs[0][0], self.dtype, device)


def _readable(primitive: Primitive, request: Any, inputs: Arrays) -> list[Memory]:
    """A kernel reads raw memory, so nothing else would notice a wrong size or type."""
    signature, device, memories = primitive.signature(request), inputs[0].device, []
    shapes = signature.shapes(signature.inputs, [array.shape for array in inputs])
    for array, kind, shape in zip(inputs, signature.inputs, shapes, strict=True):
        if array.shape != shape or array.dtype != kind.dtype or array.device is not device:
            found = f"{array.dtype} of shape {array.shape} on {array.device}"
            raise ValueError(f"expected {kind.dtype} of shape {shape} on {device}, got {found}")
        memories.append((fusion.copied(array) if kind.aligned and not _is_aligned(array) else array).memory)
    return memories


def _is_aligned(array: Array) -> bool:
    device, memory = array.device, array.memory
    return is_contiguous(memory) and not (isinstance(device, Gpu) and device.address(memory) % VECTOR_BYTES)


class PrimitiveCall(Operation):
    """One run of a request. It hands the residual of that run to the calls that compute its derivatives."""

    def __init__(self, primitive: Primitive, request: Any, residual: Any = None, keeps_residual: bool = False) -> None:
        self.primitive, self.request, self.residual, self.keeps_residual = primitive, request, residual, keeps_residual

    def apply(self, *inputs: Array) -> tuple[Array, ...]:
        outputs, residual = run(self.primitive, self.request, inputs, self.residual, self.keeps_residual)
        if residual is not None:
            self.residual = residual
        return tuple(outputs)

    def residuals(self, inputs: Arrays, outputs: Arrays, wanted: Sequence[bool]) -> tuple[Arrays, Arrays]:
        return inputs, ()

    def forward(self, inputs: Arrays, outputs: Arrays, tangents: Derivatives) -> Derivatives:
        derivative = self.primitive.forward(self.request, not_zero(tangents))
        return self._derive(derivative, inputs, tangents) if derivative else [None] * len(outputs)

    def reverse(self, inputs: Arrays, outputs: Arrays, cotangents: Derivatives, wanted: Sequence[bool]) -> Derivatives:
        derivative = self.primitive.reverse(self.request, not_zero(cotangents), tuple(wanted))
        return self._derive(derivative, inputs, cotangents) if derivative else [None] * len(inputs)

    def reverse_into(
        self, inputs: Arrays, outputs: Arrays, cotangents: Derivatives, wanted: Sequence[bool], sinks: Derivatives
    ) -> Derivatives:
        derivative = self.primitive.reverse(self.request, not_zero(cotangents), tuple(wanted))
        if derivative is None:
            return [None] * len(inputs)
        sink = _usable_sink(derivative, inputs, sinks)
        if sink is None:
            return self._derive(derivative, inputs, cotangents)
        operands = _operands(derivative, inputs, cotangents)
        results, _ = run(derivative.primitive, derivative.request, operands, self.residual, sink=sink.memory)
        return derivative.scatter([*results[:-1], None])

    def batched(self, size: int, inputs: Arrays, mapped: Sequence[bool]) -> Arrays:
        """The mapped axis joins the rows if they are independent, and every input that all rows share stays one."""
        signature = self.primitive.signature(self.request)
        by_rows = [kind.shape[:1] == (ROWS,) for kind in signature.inputs]
        if not signature.rows_are_independent or any(map(operator.gt, mapped, by_rows)):
            return looped(lambda *slices: apply(self.primitive, self.request, slices), size, inputs, mapped)
        batches = structure.all_mapped(
            size, inputs, [has or not rows for has, rows in zip(mapped, by_rows, strict=True)]
        )
        count = batches[by_rows.index(True)].shape[1]
        joined = [
            x.reshape(size * count, *x.shape[2:]) if rows else x for x, rows in zip(batches, by_rows, strict=True)
        ]
        return [y.reshape(size, count, *y.shape[1:]) for y in apply(self.primitive, self.request, joined)]

    def _derive(self, derivative: Derivative, inputs: Arrays, seeds: Derivatives) -> Derivatives:
        operands = _operands(derivative, inputs, seeds)
        is_traced = any([array.traced for array in operands])
        call = PrimitiveCall(derivative.primitive, derivative.request, self.residual, is_traced)
        return derivative.scatter(bind(call, *operands))


def _operands(derivative: Derivative, inputs: Arrays, seeds: Derivatives) -> Arrays:
    """A user's own rule may hand back a cotangent of another dtype."""
    kinds = derivative.primitive.signature(derivative.request).inputs
    return [array.astype(kind.dtype) for array, kind in zip(derivative.gather(inputs, seeds), kinds, strict=True)]


def _usable_sink(derivative: Derivative, inputs: Arrays, sinks: Derivatives) -> Array | None:
    signature = derivative.primitive.signature(derivative.request)
    if not signature.adds_to_last_output:
        return None
    position = derivative.results.index(len(signature.outputs) - 1)
    sink, like = sinks[position], inputs[position]
    fits = sink is not None and sink.device is like.device and sink.dtype == like.dtype and _is_aligned(sink)
    return sink if fits else None
