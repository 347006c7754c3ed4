"""The one primitive behind all rendering. Its requests know how to run themselves."""

from __future__ import annotations

import json
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import fields
from functools import cached_property
from typing import Any, ClassVar

import numpy as np

from cupynn.fields import rule
from cupynn.fields.calculus.numbers import Algebra
from cupynn.runtime.device import Memory, Queue
from cupynn.runtime.plan import Addresses, Plan
from cupynn.runtime.primitive import ArrayType, Derivative, Flags, Primitive, Signature

RAYS, SAMPLES = "rays", "samples"  # Axes.
THREADS = 256

Types = dict[str, ArrayType]
Sizes = dict[Any, int]  # Of the named axes.
Named = dict[str, Any]


def contiguous(dtype: str, *shape: int | str) -> ArrayType:
    return ArrayType(shape, dtype, aligned=True)


class Pass(ABC):
    """A frozen dataclass, whose arrays have names. One with `numbers` and an `algebra` has derivatives."""

    kinds: ClassVar[dict[str, type[Pass]]] = {}

    def __init_subclass__(cls) -> None:
        cls.kinds[cls.__name__] = cls

    @abstractmethod
    def inputs(self) -> Types: ...

    @abstractmethod
    def outputs(self) -> Types: ...

    @abstractmethod
    def twin(self, arrays: Named) -> Named:
        """From the inputs to the outputs."""

    @abstractmethod
    def launch(self, queue: Queue, sizes: Sizes, arrays: Named, scratch: int) -> None:
        """`arrays` has the addresses of the inputs and of the outputs."""

    def scratch_bytes(self, sizes: Sizes) -> int:
        return 0

    @cached_property
    def signature(self) -> Signature:
        return Signature(tuple(self.inputs().values()), tuple(self.outputs().values()))

    @cached_property
    def names(self) -> tuple[str, ...]:
        return *self.inputs(), *self.outputs()


class _PassPlan(Plan):
    def __init__(self, request: Pass, inputs: Sequence[Memory]) -> None:
        signature, shapes = request.signature, [tuple(memory.shape) for memory in inputs]
        outputs = zip(signature.shapes(signature.outputs, shapes), signature.outputs, strict=True)
        super().__init__([(shape, kind.dtype) for shape, kind in outputs])
        self.request = request
        self.sizes: Sizes = {}
        for kind, shape in zip(signature.inputs, shapes, strict=True):
            self.sizes |= dict(zip(kind.shape, shape, strict=True))
        self.scratch_bytes = request.scratch_bytes(self.sizes)

    def launch(self, queue: Queue, addresses: Addresses) -> None:
        arrays = dict(zip(self.request.names, (*addresses.inputs, *addresses.outputs), strict=True))
        self.request.launch(queue, self.sizes, arrays, addresses.scratch)


class _Rendering(Primitive):
    def signature(self, request: Pass) -> Signature:
        return request.signature

    def plan(self, request: Pass, queue: Queue, inputs: Sequence[Memory], deterministic: bool) -> Plan:
        return _PassPlan(request, inputs)

    def twin(
        self,
        request: Pass,
        inputs: Sequence[np.ndarray],
        residual: Any = None,
        keep_residual: bool = False,
        sink: np.ndarray | None = None,
    ) -> tuple[list[np.ndarray], Any]:
        with np.errstate(all="ignore"):
            outputs = request.twin(dict(zip(request.inputs(), inputs, strict=True)))
        return [np.array(outputs[name], kind.dtype, order="C") for name, kind in request.outputs().items()], None

    def reverse(self, request: Pass, present: Flags, wanted: Flags) -> Derivative | None:
        return rule.reverse(self, request, present, wanted) if hasattr(request, "numbers") else None

    def forward(self, request: Pass, present: Flags) -> Derivative | None:
        return rule.forward(self, request, present) if hasattr(request, "numbers") else None

    def to_text(self, request: Any) -> str:
        entries = {key.name: getattr(request, key.name) for key in fields(request)}
        return json.dumps([type(request).__name__, entries], default=lambda algebra: [algebra.slopes, algebra.duals])

    def from_text(self, text: str) -> Pass:
        kind, entries = json.loads(text)
        entries = {key: tuple(value) if isinstance(value, list) else value for key, value in entries.items()}
        if "algebra" in entries:
            entries["algebra"] = Algebra(*entries["algebra"])
        return Pass.kinds[kind](**entries)


RENDERING = _Rendering("rendering")
