"""A differentiable operation on kernels, as every tape sees it.

A call takes three steps. A *request* says what is asked: it is any hashable value that holds no array. A `Plan` says
how that runs on inputs of some sizes and strides. The plan then makes its *launches*.

`autodiff/primitives.py` puts any primitive on our tape, and `torch/function.py` on PyTorch's. The derivative of a
primitive is a primitive again, so both record every order alike.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeVar

import numpy as np

from cupynn.runtime.device import Memory, Queue, Shape
from cupynn.runtime.plan import Plan

T = TypeVar("T")
Flags = tuple[bool, ...]

ROWS = "rows"  # The axis of a batch.
VECTOR_BYTES = 16  # The widest access of the kernels.
MOST_PLANS = 1024  # For each primitive.

PRIMITIVES: dict[str, Primitive] = {}


class ArrayType(NamedTuple):
    """An axis whose size is a name, such as `ROWS`, takes that size from the inputs."""

    shape: tuple[int | str, ...]
    dtype: str
    aligned: bool = False  # Whether an input must be contiguous and start at a multiple of VECTOR_BYTES.


class Signature(NamedTuple):
    """The arrays that a request takes and gives. Outputs are contiguous, and have floating-point dtypes."""

    inputs: tuple[ArrayType, ...]
    outputs: tuple[ArrayType, ...]
    rows_are_independent: bool = False  # Then `vmap` joins its axis to `ROWS`, and makes one call.
    adds_to_last_output: bool = False  # Whether a run can add that output to an aligned array, which is its sink.

    def shapes(self, types: Sequence[ArrayType], input_shapes: Sequence[Shape]) -> list[Shape]:
        """The shapes that `types` have beside such inputs. The first input that has a named axis gives its size."""
        sizes: dict[int | str, int] = {}
        for kind, shape in zip(self.inputs, input_shapes, strict=True):
            for axis, size in zip(kind.shape, shape, strict=False):
                sizes.setdefault(axis, size)
        return [tuple([axis if isinstance(axis, int) else sizes[axis] for axis in kind.shape]) for kind in types]


@dataclass(frozen=True)
class Derivative:
    """The call that computes a derivative of another, and how the two are wired."""

    primitive: Primitive
    request: Any
    sources: tuple[int, ...]  # Of its inputs, among the other call's inputs followed by the (co)tangents.
    results: tuple[int | None, ...]  # Of each gradient or tangent, among its outputs. None is a zero.

    def gather(self, inputs: Sequence[T], seeds: Sequence[T | None]) -> list[T]:
        """Its inputs. `seeds` has one entry for each cotangent or tangent, present or not."""
        available = (*inputs, *seeds)
        return [available[source] for source in self.sources]  # type: ignore[misc]

    def scatter(self, outputs: Sequence[T | None]) -> list[T | None]:
        return [None if result is None else outputs[result] for result in self.results]


def not_zero(seeds: Sequence[object]) -> Flags:
    """The argument `present` of a primitive's derivatives, from cotangents or tangents, of which None is a zero."""
    return tuple([seed is not None for seed in seeds])


class Primitive(ABC):
    """Make one instance of a subclass. The tapes check, convert and align the inputs before it sees them."""

    def __init__(self, name: str) -> None:
        self.name = name
        self.plans: dict[Hashable, Plan] = {}  # By a request and the form of its inputs, as each tape describes that.
        self._seen: set[int] = set()  # The hashes of keys whose plans were not kept.
        PRIMITIVES[name] = self

    def __repr__(self) -> str:
        return self.name

    def keep_plan(self, key: Hashable, plan: Plan) -> None:
        """Piling up plans that serve only once would make Python collect garbage, which costs more than a step."""
        if plan.is_cheap and (mark := hash(key)) not in self._seen:
            if len(self._seen) >= MOST_PLANS:
                self._seen.clear()
            self._seen.add(mark)
            return
        if len(self.plans) >= MOST_PLANS:
            self.plans.clear()
        self.plans[key] = plan

    @abstractmethod
    def signature(self, request: Any) -> Signature: ...

    @abstractmethod
    def plan(self, request: Any, queue: Queue, inputs: Sequence[Memory], deterministic: bool) -> Plan:
        """It serves all inputs with these sizes, strides and alignment. `deterministic` is the user's global switch.

        The tapes call it through `plan_for`, which may pass the unknown numbers of a formula in place of real ones.
        """

    @abstractmethod
    def twin(
        self,
        request: Any,
        inputs: Sequence[np.ndarray],
        residual: Any = None,
        keep_residual: bool = False,
        sink: np.ndarray | None = None,
    ) -> tuple[list[np.ndarray], Any]:
        """What `Plan.run` gives, from NumPy. It takes and gives float32 in place of the 16-bit types."""

    @abstractmethod
    def reverse(self, request: Any, present: Flags, wanted: Flags) -> Derivative | None:
        """Given which outputs have cotangents, the gradients in the `wanted` inputs. None if they are all zero."""

    @abstractmethod
    def forward(self, request: Any, present: Flags) -> Derivative | None:
        """Given which inputs have tangents, the tangents of the outputs. None if they are all zero."""

    @abstractmethod
    def to_text(self, request: Any) -> str:
        """For a traced graph, which may run in another process."""

    @abstractmethod
    def from_text(self, text: str) -> Any: ...
