"""Plans from formulas, so that a batch of a new size costs the host little more than one of a known size."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple, NoReturn

from cupynn.runtime.device import Launch, Launcher, Limits, Memory, Queue, Shape
from cupynn.runtime.formulas import Formulas
from cupynn.runtime.kernel import round_up
from cupynn.runtime.plan import Addresses, Plan
from cupynn.runtime.primitive import VECTOR_BYTES, Primitive
from cupynn.runtime.unknowns import pinned

Forms = tuple[tuple[Shape, Shape], ...]  # The shape and the strides of each input.

_LARGE_BYTES = 2**20


class _Input(NamedTuple):
    """All that a plan may know of one."""

    shape: Shape
    strides: Shape
    alignment: int


class _Notebook(Launcher):
    """A `Queue` that only notes launches. A plan that allocates while it launches gets no formula."""

    def __init__(self, limits: Limits) -> None:
        self.limits = limits
        self.launches: list[Launch] = []

    def empty(self, shape: Shape, dtype: Any) -> NoReturn:
        raise TypeError("a formula cannot allocate")

    zeros = empty

    def address(self, memory: _Input) -> int:
        return memory.alignment

    def strides(self, memory: _Input) -> Shape:
        return memory.strides

    def launch_all(self, launches: Sequence[Launch]) -> None:
        self.launches += launches


class _Family(NamedTuple):
    """Plans that differ only in the forms of their inputs."""

    primitive: Primitive
    request: Any
    limits: Limits
    deterministic: bool
    alignments: tuple[int, ...]

    def plan(self, forms: Forms) -> Plan:
        inputs = [_Input(*form, alignment) for form, alignment in zip(forms, self.alignments, strict=True)]
        return _with_room(self.primitive.plan(self.request, _Notebook(self.limits), inputs, self.deterministic))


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
def _needs(family: _Family, forms: Forms) -> tuple[Any, ...]:
    plan = family.plan(forms)
    return plan.outputs, plan.scratch_bytes, plan.residual_bytes, plan.residual_parts


@Formulas
def _launches(key: tuple[_Family, bool, bool], numbers: tuple[Any, ...]) -> list[Launch]:
    (family, is_filled, is_sink), (forms, (inputs, outputs, scratch, residual)) = key, numbers
    notebook = _Notebook(family.limits)
    family.plan(forms).launch(notebook, Addresses(inputs, outputs, scratch, residual, is_filled, is_sink))
    return notebook.launches


class _DerivedPlan(Plan):
    is_cheap = True

    def __init__(self, family: _Family, forms: Forms, needs: tuple[Any, ...]) -> None:
        outputs, self.scratch_bytes, self.residual_bytes, self.residual_parts = needs
        super().__init__(outputs)
        self.family, self.forms = family, forms

    def reshaped(self, shapes: Sequence[Shape]) -> Plan:
        return self.family.plan(tuple([(shape, form[1]) for shape, form in zip(shapes, self.forms, strict=True)]))

    def launch(self, queue: Queue, addresses: Addresses) -> None:
        launches = _launches.get((self.family, *addresses[4:]), (self.forms, addresses[:4]))
        if launches is None:
            self.family.plan(self.forms).launch(queue, addresses)
        else:
            queue.launch_all(launches)


class _Forgetful(dict[Any, Any]):
    """In place of a plan's launches by their addresses, where those are unknown."""

    def get(self, key: Any, default: Any = None) -> None:
        return None

    def __setitem__(self, key: Any, value: Any) -> None:
        pass


def sketched_plan(
    primitive: Primitive, request: Any, queue: Queue, inputs: Sequence[Memory], deterministic: bool
) -> Plan:
    """For one run on inputs whose sizes and addresses may be unknown."""
    alignments = tuple([pinned(queue.address(memory) % VECTOR_BYTES) for memory in inputs])
    family = _Family(primitive, request, queue.limits, deterministic, alignments)
    plan = family.plan(tuple([(memory.shape, queue.strides(memory)) for memory in inputs]))
    plan._remembered = _Forgetful()
    return plan


def plan_for(primitive: Primitive, request: Any, queue: Queue, inputs: Sequence[Memory], deterministic: bool) -> Plan:
    """One that does what the primitive's own would. It comes from formulas once the request has had several forms."""
    alignments = tuple([queue.address(memory) % VECTOR_BYTES for memory in inputs])
    family = _Family(primitive, request, queue.limits, deterministic, alignments)
    # Under `torch.jit.trace`, a tensor's sizes are tensors.
    forms = tuple([(tuple(map(int, memory.shape)), queue.strides(memory)) for memory in inputs])
    if needs := _needs.get(family, forms):
        return _DerivedPlan(family, forms, needs)
    return family.plan(forms)
