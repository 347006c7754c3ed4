"""Flattens a pending array into the steps of one kernel, and writes those steps as CUDA source."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from cupynn.autodiff import views
from cupynn.autodiff.array import Array
from cupynn.autodiff.lazy.expressions import Applied, Constant, Gathered, Viewed
from cupynn.autodiff.lazy.layout import Placement, placement
from cupynn.runtime.arguments import as_word
from cupynn.runtime.device import Gpu, Memory
from cupynn.runtime.kernel import c_type, constants
from cupynn.runtime.unknowns import Unknown, applied

# A kind, a dtype, and what that kind needs. Steps hold no address, size or number, so they identify a kernel.
Step = tuple[Any, ...]
Outline = tuple[tuple[Step, ...], tuple[Placement, ...], int]  # With the number of scalars, it decides a launch's form.
Path = tuple[Viewed, ...]  # The views between a value and the result, nearest first.


def as_int64(value: int) -> int:
    """The signed number with the same low 64 bits."""
    return (value + 2**63) % 2**64 - 2**63


def word_of(constant: Constant) -> int:
    value = constant.value
    return applied(_word, [value]) if type(value) is Unknown else _word(value)


def _word(scalar: np.generic) -> int:
    value = scalar.item()
    return as_word(value) if type(value) is float else as_int64(value)


class Program:
    def __init__(self, device: Gpu) -> None:
        self.device = device
        self.steps: dict[Step, int] = {}
        self.memories: list[Memory] = []
        self.addresses: list[int] = []
        self.placements: list[Placement] = []
        self.scalars: list[int] = []
        self._visited: dict[int | tuple[int, Path], int] = {}
        self._loads: list[tuple[Any, ...]] = []  # No dict, since a sketch's addresses are no keys.
        self._load_steps: list[int] = []

    def operand(self, memory: Memory) -> int:
        self.memories.append(memory)
        self.addresses.append(self.device.address(memory))
        self.placements.append(placement(memory))
        return len(self.memories) - 1

    def value(self, array: Array, path: Path = ()) -> int:
        """The number of the step that gives `array`."""
        expression = array._pending
        kind = type(expression)
        key = (id(array), path) if path and kind is not Constant else id(array)
        number = self._visited.get(key)
        if number is not None:
            return number
        if kind is Applied:
            arguments: tuple[int, ...] = ()
            for operand in expression.operands:
                arguments += (self.value(operand, path),)
            number = self.steps.setdefault(("apply", array.dtype, expression.function, arguments), len(self.steps))
        elif kind is Constant:
            number = self._step("scalar", array.dtype, len(self.scalars))
            self.scalars.append(word_of(expression))
        elif kind is Viewed:  # Operands are broadcast anyway.
            is_implied = type(expression.view) is views.Broadcasting
            number = self.value(expression.operands[0], path if is_implied else (expression, *path))
        elif kind is Gathered:
            source, *indices = expression.operands
            number = self._step("gather", array.dtype, *self.indexed(source.memory, indices, path))
        else:
            number = self._load(_through(path, array.memory) if path and array.shape else array.memory)
        self._visited[key] = number
        return number

    def indexed(self, memory: Memory, indices: Sequence[Array], path: Path = ()) -> tuple[int, int]:
        """The operand for `memory[0, ..., 0]`, and the step that gives the offset from there to `memory[indices]`."""
        offset = None
        for index, size, stride in zip(indices, memory.shape, self.device.strides(memory), strict=False):
            offset = self._step("locate", "int64", self.value(index, path), self._scalar(size, stride), offset)
        assert offset is not None
        return self.operand(_through(path, memory[(*[0] * len(indices), ...)])), offset

    def _step(self, *step: Any) -> int:
        return self.steps.setdefault(step, len(self.steps))

    def _scalar(self, *values: int) -> int:
        self.scalars += values
        return len(self.scalars) - len(values)

    def _load(self, memory: Memory) -> int:
        address, where, dtype = key = self.device.address(memory), placement(memory), memory.dtype
        if key in self._loads:
            return self._load_steps[self._loads.index(key)]
        self._loads.append(key)
        self._load_steps.append(number := self._step("load", dtype, len(self.memories)))
        self.memories.append(memory)
        self.addresses.append(address)
        self.placements.append(where)
        return number

    def outline(self) -> Outline:
        return tuple(self.steps), tuple(self.placements), len(self.scalars)

    def words(self) -> list[int]:
        """Those of `Inputs` in arrays/reader.cuh."""
        return self.addresses + self.scalars


def _through(path: Path, memory: Memory) -> Memory:
    for viewed in path:
        memory = viewed.view.of(views.broadcast(memory, viewed.operands[0].shape))
    return memory


def source(steps: Sequence[Step], results: Sequence[int], **settings: bool | int) -> str:
    """Defines `evaluate`, which gives a quad for each of the `results` steps."""
    loads, body = [], []
    for number, (kind, dtype, *details) in enumerate(steps):
        name = c_type(dtype)
        if kind == "load":
            loads.append(f"const auto quad{number} = in.template quad<{name}>({details[0]});")
        body.append(f"const auto v{number} = as<{name}>({_expression(number, kind, name, details)});")
    outputs = "".join(f", Quad<Value<{c_type(steps[step][1])}>>& result{at}" for at, step in enumerate(results))
    body += [f"result{at}[i] = v{step};" for at, step in enumerate(results)]
    lines = [
        f"using Result = Value<{c_type(steps[results[0]][1])}>;",
        f"template <class Reader> DEVICE void evaluate(const Reader& in{outputs}) {{",
        *loads,
        "#pragma unroll",
        "for (int i = 0; i < QUAD; ++i) {",
        *body,
        "}}\n",
    ]
    return constants(**settings) + "\n".join(lines)


def _expression(number: int, kind: str, name: str, details: list[Any]) -> str:
    if kind == "load":
        return f"quad{number}[i]"
    if kind == "scalar":
        return f"in.template scalar<{name}>({details[0]})"
    if kind == "gather":
        return f"*in.template element<{name}>({details[0]}, i, v{details[1]})"
    if kind == "locate":
        index, scalar, earlier = details
        return f"in.locate(v{index}, {scalar})" + ("" if earlier is None else f" + v{earlier}")
    function, arguments = details
    return function.cuda.format(*[f"v{argument}" for argument in arguments])
