"""The derivatives of a request over a number type, each of which is another request. Fields and compositing use it.

A request takes and returns flat lists of arrays, one for each part of a number, and this module never looks inside
them. In a field's names, with z = (x, params), and `flip` the permutation of parts that `Algebra` defines:

- Reverse, with cotangents c for y alone: the gradient in z is flip(Jᵀ·flip(c)), in the same number type.
- Reverse, with cotangents u for Jᵀg too: add an ε, and pull g + flip(c)·ε back at z + flip(u)·ε. The flipped ε part
  of Jᵀg is the gradient in z, and that of y is the gradient in g.
- Forward, with tangents t: the ε part of the same request at input + t·ε.

So a derivative only moves arrays between slots, and any tape that can record a request can record its derivatives.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from functools import lru_cache
from typing import Any, NamedTuple

from cupynn.fields.calculus.numbers import Algebra
from cupynn.runtime.primitive import Derivative, Flags, Primitive

MAX_ORDER = 4  # Of the number type. The backward pass adds one more derivative.

Slot = tuple[str, int]  # The name of a number, and one of its parts.


class Numbers(NamedTuple):
    """The names of a request's numbers, which are its attributes. Each attribute lists the parts that it has.

    The request takes the arguments, the cotangents and then constants. It gives the results and then the gradients.
    """

    arguments: tuple[str, ...]
    gradients: tuple[str, ...]  # One for each argument.
    results: tuple[str, ...]
    cotangents: tuple[str, ...]  # One for each result.

    @property
    def inputs(self) -> tuple[str, ...]:
        return self.arguments + self.cotangents

    @property
    def outputs(self) -> tuple[str, ...]:
        return self.results + self.gradients

    def dual(self, name: str) -> str:
        ours, theirs = self.arguments + self.results, self.gradients + self.cotangents
        return (theirs + ours)[(ours + theirs).index(name)]


@lru_cache(maxsize=4096)
def reverse(primitive: Primitive, request: Any, present: Flags, wanted: Flags) -> Derivative | None:
    """As `Primitive.reverse`. The request is a dataclass with `numbers`, an `algebra` and a `signature`."""
    numbers: Numbers = request.numbers
    inputs, algebra = slots(request, numbers.inputs), request.algebra
    seeds = _seeds(request, slots(request, numbers.outputs), present)
    if not seeds:
        return None
    needs_epsilon = any(name in numbers.gradients for name, _ in seeds)
    shift = algebra.size * needs_epsilon

    def mirror(slot: Slot) -> Slot:
        return numbers.dual(slot[0]), shift + algebra.flip(slot[1])

    # Without an ε, g takes no part: y does not depend on it.
    operands = {slot: source for source, slot in enumerate(inputs) if needs_epsilon or slot[0] in numbers.arguments}
    results = [mirror(slot) if wanted[index] and slot in operands else None for index, slot in enumerate(inputs)]
    results += [None] * (len(request.signature.inputs) - len(inputs))
    operands |= {mirror(slot): source for slot, source in seeds.items()}
    return _derive(primitive, request, algebra.with_epsilon() if needs_epsilon else algebra, operands, results)


@lru_cache(maxsize=4096)
def forward(primitive: Primitive, request: Any, present: Flags) -> Derivative | None:
    """As `Primitive.forward`."""
    numbers: Numbers = request.numbers
    inputs, outputs, algebra = slots(request, numbers.inputs), slots(request, numbers.outputs), request.algebra
    seeds = _seeds(request, inputs, present)
    if not seeds:
        return None
    operands = {slot: source for source, slot in enumerate(inputs)}
    if all(name in numbers.cotangents for name, _ in seeds):  # The pass is linear in g, so no ε is needed.
        operands = {slot: source for slot, source in operands.items() if slot[0] in numbers.arguments} | seeds
        return _derive(
            primitive, request, algebra, operands, [None if slot[0] in numbers.results else slot for slot in outputs]
        )
    operands |= {(name, algebra.size + part): source for (name, part), source in seeds.items()}
    results = [(name, algebra.size + part) for name, part in outputs]
    return _derive(primitive, request, algebra.with_epsilon(), operands, results)


def slots(request: Any, names: Sequence[str]) -> list[Slot]:
    return [(name, part) for name in names for part in getattr(request, name)]


def _seeds(request: Any, seeded: Sequence[Slot], present: Flags) -> dict[Slot, int]:
    return {slot: len(request.signature.inputs) + index for index, slot in enumerate(seeded) if present[index]}


def _derive(
    primitive: Primitive, parent: Any, algebra: Algebra, operands: dict[Slot, int], results: Sequence[Slot | None]
) -> Derivative | None:
    numbers: Numbers = parent.numbers
    outputs = [slot for slot in results if slot is not None]
    if not outputs:
        return None
    if algebra.order > MAX_ORDER:
        raise ValueError(
            f"the derivatives of a {primitive.name} go up to order {MAX_ORDER}, and one more if that is taken in "
            "reverse mode; this one is of a higher order (value_and_grad counts as one, and a Laplacian or a "
            "Hessian as two)"
        )
    if all(name in numbers.results for name, _ in outputs):
        operands = {slot: source for slot, source in operands.items() if slot[0] in numbers.arguments}
    used = sorted([*operands, *outputs])
    parts = {name: tuple(k for number, k in used if number == name) for name in numbers.inputs + numbers.outputs}
    request = replace(parent, algebra=algebra, **parts)
    sources = [operands[slot] for slot in slots(request, numbers.inputs)]
    sources += range(len(slots(parent, numbers.inputs)), len(parent.signature.inputs))
    order = slots(request, numbers.outputs)
    return Derivative(
        primitive, request, tuple(sources), tuple(None if slot is None else order.index(slot) for slot in results)
    )
