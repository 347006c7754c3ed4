"""Plans from formulas, so that a batch of a new size costs the host little more than one of a known size."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol

from cupynn.runtime.device import Launch, Limits, Memory, Queue, Shape
from cupynn.runtime.formulas import Formulas
from cupynn.runtime.kernel import round_up
from cupynn.runtime.plan import Addresses, Outline, Places, Plan, Recorder
from cupynn.runtime.primitive import VECTOR_BYTES, Primitive
from cupynn.runtime.unknowns import pinned

Forms = tuple[tuple[Shape, Shape], ...]  # The shape and the strides of each input.

_LARGE_BYTES = 2**20


class Planner(Protocol):
    """Works out plans in full, from sizes in nested tuples. It is the key of their formulas."""

    def __hash__(self) -> int: ...

    @property
    def limits(self) -> Limits: ...

    def plan(self, sizes: Any, /) -> Plan: ...


class _Family(NamedTuple):
    """Plans that differ only in the forms of their inputs."""

    primitive: Primitive
    request: Any
    limits: Limits
    deterministic: bool
    alignments: tuple[int, ...]

    def plan(self, forms: Forms) -> Plan:
        inputs = [Outline(*form, alignment) for form, alignment in zip(forms, self.alignments, strict=True)]
        return _with_room(self.primitive.plan(self.request, Recorder(self.limits), inputs, self.deterministic))


def _with_room(plan: Plan) -> Plan:
    """Rounds its large blocks up by at most 1/32, so that the allocator can hand them out again for the next size.

    A plan must get the same room with or without formulas, or two recordings of one step would differ.
    """
    plan.scratch_bytes, plan.residual_bytes = (
        size if size < _LARGE_BYTES else round_up(size, 1 << (size.bit_length() - 6))
        for size in (plan.scratch_bytes, plan.residual_bytes)
    )
    return plan


@Formulas
def _needs(planner: Planner, sizes: Any) -> tuple[Any, ...]:
    plan = planner.plan(sizes)
    return plan.outputs, plan.scratch_bytes, plan.residual_bytes, plan.residual_parts


@Formulas
def _launches(key: tuple[Planner, tuple[bool, bool]], numbers: tuple[Any, tuple[int, ...]]) -> list[Launch]:
    (planner, flags), (sizes, addresses) = key, numbers
    return planner.plan(sizes).launches(planner.limits, (*flags, *addresses))


class DerivedPlan(Plan):
    is_cheap = True

    def __init__(self, planner: Planner, sizes: Any, needs: tuple[Any, ...]) -> None:
        outputs, self.scratch_bytes, self.residual_bytes, self.residual_parts = needs
        super().__init__(outputs)
        self.planner, self.sizes = planner, sizes

    def launch(self, queue: Queue, addresses: Addresses) -> None:
        self.planner.plan(self.sizes).launch(queue, addresses)

    def _by_formula(self, queue: Queue, places: Places) -> list[Launch] | None:
        return _launches.get((self.planner, places[:2]), (self.sizes, places[2:]))


def derived_plan(planner: Planner, sizes: Any) -> DerivedPlan | None:
    """None until there is a formula for these sizes."""
    needs = _needs.get(planner, sizes)
    return DerivedPlan(planner, sizes, needs) if needs else None


def _family_of(
    primitive: Primitive, request: Any, queue: Queue, inputs: Sequence[Memory], deterministic: bool
) -> _Family:
    alignments = tuple([pinned(queue.address(memory) % VECTOR_BYTES) for memory in inputs])
    return _Family(primitive, request, queue.limits, deterministic, alignments)


def sketched_plan(
    primitive: Primitive, request: Any, queue: Queue, inputs: Sequence[Memory], deterministic: bool
) -> Plan:
    """For one run on inputs whose sizes and addresses may be unknown."""
    family = _family_of(primitive, request, queue, inputs, deterministic)
    return family.plan(tuple([(memory.shape, queue.strides(memory)) for memory in inputs]))


def plan_for(primitive: Primitive, request: Any, queue: Queue, inputs: Sequence[Memory], deterministic: bool) -> Plan:
    """One that does what the primitive's own would. It comes from formulas once the request has had several forms."""
    family = _family_of(primitive, request, queue, inputs, deterministic)
    # Under `torch.jit.trace`, a tensor's sizes are tensors.
    forms = tuple([(tuple(map(int, memory.shape)), queue.strides(memory)) for memory in inputs])
    return derived_plan(family, forms) or family.plan(forms)
