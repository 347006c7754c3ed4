"""The derivatives of a request of a field, each of which is another request.

A request takes and returns flat lists of arrays, one for each part of a number, and this module never looks inside
them. With z = (x, params), and `flip` the permutation of parts that `Algebra` defines:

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

from cupynn.fields.calculus.numbers import Algebra
from cupynn.fields.request import MAX_ORDER, Request
from cupynn.runtime.primitive import Derivative, Flags, Primitive

Slot = tuple[str, int]  # The name of a number, and one of its parts.

_INPUTS, _OUTPUTS = ("x", "params", "g"), ("y", "dx", "dparams")
_DUAL = {"x": "dx", "params": "dparams", "g": "y", "dx": "x", "dparams": "params", "y": "g"}


@lru_cache(maxsize=4096)
def reverse(field: Primitive, request: Request, present: Flags, wanted: Flags) -> Derivative | None:
    """As `Primitive.reverse`."""
    inputs, algebra = _slots(request, _INPUTS), request.algebra
    seeds = _seeds(request, _slots(request, _OUTPUTS), present)
    if not seeds:
        return None
    needs_epsilon = any(name != "y" for name, _ in seeds)
    shift = algebra.size * needs_epsilon

    def mirror(slot: Slot) -> Slot:
        return _DUAL[slot[0]], shift + algebra.flip(slot[1])

    # Without an ε, g takes no part: y does not depend on it.
    operands = {slot: source for source, slot in enumerate(inputs) if needs_epsilon or slot[0] != "g"}
    results = [mirror(slot) if wanted[index] and slot in operands else None for index, slot in enumerate(inputs)]
    results += [None] * request.has_max_level
    operands |= {mirror(slot): source for slot, source in seeds.items()}
    return _derive(field, request, algebra.with_epsilon() if needs_epsilon else algebra, operands, results)


@lru_cache(maxsize=4096)
def forward(field: Primitive, request: Request, present: Flags) -> Derivative | None:
    """As `Primitive.forward`."""
    inputs, outputs, algebra = _slots(request, _INPUTS), _slots(request, _OUTPUTS), request.algebra
    seeds = _seeds(request, inputs, present)
    if not seeds:
        return None
    operands = {slot: source for source, slot in enumerate(inputs)}
    if all(name == "g" for name, _ in seeds):  # The pass is linear in g, so no ε is needed.
        operands = {slot: source for slot, source in operands.items() if slot[0] != "g"} | seeds
        return _derive(field, request, algebra, operands, [None if slot[0] == "y" else slot for slot in outputs])
    operands |= {(name, algebra.size + part): source for (name, part), source in seeds.items()}
    results = [(name, algebra.size + part) for name, part in outputs]
    return _derive(field, request, algebra.with_epsilon(), operands, results)


def _slots(request: Request, names: Sequence[str]) -> list[Slot]:
    return [(name, part) for name in names for part in getattr(request, name)]


def _seeds(request: Request, slots: Sequence[Slot], present: Flags) -> dict[Slot, int]:
    return {slot: len(request.signature.inputs) + index for index, slot in enumerate(slots) if present[index]}


def _derive(
    field: Primitive, parent: Request, algebra: Algebra, operands: dict[Slot, int], results: Sequence[Slot | None]
) -> Derivative | None:
    outputs = [slot for slot in results if slot is not None]
    if not outputs:
        return None
    if algebra.order > MAX_ORDER:
        raise ValueError(
            f"a field's derivatives go up to order {MAX_ORDER}, and one more if that is taken in reverse mode; this "
            "one is of a higher order (value_and_grad counts as one, and a Laplacian as two)"
        )
    if all(name == "y" for name, _ in outputs):
        operands = {slot: source for slot, source in operands.items() if slot[0] != "g"}
    y, dx, dparams = (tuple(sorted(k for name, k in outputs if name == number)) for number in _OUTPUTS)
    x, params, g = (tuple(sorted(k for name, k in operands if name == number)) for number in _INPUTS)
    request = replace(parent, algebra=algebra, y=y, dx=dx, dparams=dparams, x=x, params=params, g=g)
    sources = [operands[slot] for slot in _slots(request, _INPUTS)]
    sources += [len(parent.signature.inputs) - 1] * parent.has_max_level
    order = _slots(request, _OUTPUTS)
    return Derivative(
        field, request, tuple(sources), tuple(None if slot is None else order.index(slot) for slot in results)
    )
