"""Puts calls of a field on the tape."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import numpy as np

from cupynn.autodiff import determinism
from cupynn.autodiff.array import Array
from cupynn.autodiff.ops import conversion, inplace, shapes
from cupynn.autodiff.tape import Arrays, Derivatives, Operation, bind
from cupynn.autodiff.views import is_contiguous
from cupynn.fields import dispatch, rule
from cupynn.fields.call import VECTOR_BYTES
from cupynn.fields.queries import Queries
from cupynn.fields.rule import Call, Derivative
from cupynn.fields.spec.model import Model
from cupynn.fields.widening import call_in_float32
from cupynn.runtime.device import Device, Gpu, Memory


@dataclass
class LevelSetting:
    """Holds one value of `max_level` for as long as a tape refers to it."""

    array: Array


class MaxLevel:
    """The number of grid levels in use. Its device copy never moves, so that captured graphs see changes."""

    def __init__(self, value: int, device: Device) -> None:
        self.value = value
        self.setting = LevelSetting(Array(device.upload(np.array([value], np.int32)), device))

    def change(self, value: int) -> None:
        """Passes that are already on a tape keep the old value for their derivatives."""
        old, array = self.setting, self.setting.array
        old.array, self.setting = conversion.copied(array), LevelSetting(array)
        inplace.assign(array, value)
        self.value = value


class FieldOperation(Operation):
    """One run of a call. It hands what that run left to the calls that compute its derivatives."""

    def __init__(
        self, call: Call, levels: LevelSetting | None, deterministic: bool, inputs: Arrays, residual: Any = None
    ) -> None:
        self.call, self.levels, self.deterministic, self.residual = call, levels, deterministic, residual
        self.traced = any([array.traced for array in inputs])

    def apply(self, *inputs: Array) -> tuple[Array, ...]:
        return self._run(inputs, None)

    def in_float32(self) -> FieldOperation:
        return FieldOperation(call_in_float32(self.call), self.levels, self.deterministic, ())

    def _run(self, inputs: Arrays, sink: Memory | None) -> tuple[Array, ...]:
        call, device = self.call, inputs[0].device
        memories = [array.memory for array in inputs]
        for position in range(len(call.x), len(call.x) + len(call.params)):
            if not is_contiguous(memories[position]):
                memories[position] = conversion.copied(inputs[position]).memory
        operands = call.operands(memories)
        operands.max_level = None if self.levels is None else self.levels.array.memory
        operands.sink, operands.residual, operands.keep_residual = sink, self.residual, self.traced
        operands.deterministic = self.deterministic or determinism.requested()
        results = dispatch.run(device if isinstance(device, Gpu) else None, call.pass_, operands)
        if results.residual is not None:
            self.residual = results.residual
        return tuple([Array(memory, device) for memory in (*results.y, *results.dx, *results.dparams)])

    def residuals(self, inputs: Arrays, outputs: Arrays, wanted: Sequence[bool]) -> tuple[Arrays, Arrays]:
        return inputs, ()

    def forward(self, inputs: Arrays, outputs: Arrays, tangents: Derivatives) -> Derivatives:
        derivative = rule.forward(self.call, rule.not_zero(tangents))
        return self._derive(derivative, inputs, tangents) if derivative else [None] * len(outputs)

    def reverse(self, inputs: Arrays, outputs: Arrays, cotangents: Derivatives, wanted: Sequence[bool]) -> Derivatives:
        derivative = rule.reverse(self.call, rule.not_zero(cotangents), tuple(wanted))
        return self._derive(derivative, inputs, cotangents) if derivative else [None] * len(inputs)

    def reverse_into(
        self, inputs: Arrays, outputs: Arrays, cotangents: Derivatives, wanted: Sequence[bool], sinks: Derivatives
    ) -> Derivatives:
        derivative = rule.reverse(self.call, rule.not_zero(cotangents), tuple(wanted))
        if derivative is None or len(derivative.call.pass_.dparams) != 1:
            return self.reverse(inputs, outputs, cotangents, wanted)
        pass_ = derivative.call.pass_
        position = derivative.results.index(len(pass_.y) + len(pass_.dx))
        sink = sinks[position]
        if sink is None or not _can_add_to(sink, inputs[position]):
            return self._derive(derivative, inputs, cotangents)
        operation, operands = self._derived(derivative, inputs, cotangents)
        return derivative.scatter([*operation._run(operands, sink.memory)[:-1], None])

    def _derive(self, derivative: Derivative, inputs: Arrays, seeds: Derivatives) -> Derivatives:
        operation, operands = self._derived(derivative, inputs, seeds)
        return derivative.scatter(bind(operation, *operands))

    def _derived(self, derivative: Derivative, inputs: Arrays, seeds: Derivatives) -> tuple[FieldOperation, Arrays]:
        dtype = inputs[0].dtype  # A kernel reads raw memory, and a user's own rule may hand back another dtype.
        operands = [a if a.dtype == dtype else a.astype(dtype) for a in derivative.gather(inputs, seeds)]
        return FieldOperation(derivative.call, self.levels, self.deterministic, operands, self.residual), operands


def _can_add_to(sink: Array, params: Array) -> bool:
    device = sink.device
    aligned = not isinstance(device, Gpu) or device.address(sink.memory) % VECTOR_BYTES == 0
    return aligned and device is params.device and sink.dtype == params.dtype and is_contiguous(sink.memory)


class ArrayQueries(Queries[Array]):
    def __init__(self, model: Model, x: Array, params: Array, levels: LevelSetting | None, deterministic: bool) -> None:
        super().__init__(model, x, params)
        self.levels, self.deterministic = levels, deterministic

    def apply(self, call: Call, *inputs: Array) -> Sequence[Array]:
        return bind(FieldOperation(call, self.levels, self.deterministic, inputs), *inputs)

    def one_hot(self, index: int, width: int) -> Array:
        return _repeated(self.x.device, self.model.dtype, index, width, self.x.shape[0])

    def stack(self, arrays: Sequence[Array], axis: int) -> Array:
        return shapes.stack(arrays, axis)


@lru_cache(maxsize=256)
def _repeated(device: Device, dtype: str, index: int, width: int, batch: int) -> Array:
    return shapes.broadcast_to(
        _lone_one(device, dtype, width)[width - 1 - index : 2 * width - 1 - index], (batch, width)
    )


@lru_cache(maxsize=256)
def _lone_one(device: Device, dtype: str, width: int) -> Array:
    """Every one-hot row of that width is a slice of this, so one upload serves them all."""
    return Array(device.upload((np.arange(2 * width - 1) == width - 1).astype(dtype)), device)
