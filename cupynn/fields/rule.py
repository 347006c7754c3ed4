"""The derivatives of a call of a field, each of which is another call.

A call takes and returns flat lists of arrays, one for each component of a number, and this module never looks inside
them. With z = (x, params), and `flip` the permutation of components that `Algebra` defines:

- Reverse, with cotangents c for y alone: the gradient in z is flip(Jᵀ·flip(c)), in the same number type.
- Reverse, with cotangents u for Jᵀg too: add an ε, and pull g + flip(c)·ε back at z + flip(u)·ε. The flipped ε part
  of Jᵀg is the gradient in z, and that of y is the gradient in g.
- Forward, with tangents t: the ε part of the same call at input + t·ε.

So a derivative only moves arrays between slots, and any tape that can record a call can record its derivatives.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple, TypeVar

from cupynn.fields.calculus.numbers import Algebra
from cupynn.fields.call import MAX_ORDER, Operands, Pass

T = TypeVar("T")
Slot = tuple[str, int]  # The name of a number, and one of its components.

_INPUTS, _OUTPUTS = ("x", "params", "g"), ("y", "dx", "dparams")
_DUAL = {"x": "dx", "params": "dparams", "g": "y", "dx": "x", "dparams": "params", "y": "g"}


class Call(NamedTuple):
    """A pass, and the components of its operands that are not zero.

    Its inputs are those of x, params and g, in that order. Its outputs are the pass's y, dx and dparams.
    """

    pass_: Pass
    x: tuple[int, ...] = (0,)
    params: tuple[int, ...] = (0,)
    g: tuple[int, ...] = ()

    def operands(self, inputs: Sequence[T]) -> Operands:
        size, remaining = self.pass_.algebra.size, iter(inputs)
        numbers = []
        for components in (self.x, self.params, self.g):
            number: list[T | None] = [None] * size
            for component in components:
                number[component] = next(remaining)
            numbers.append(number)
        return Operands(numbers[0], numbers[1], numbers[2])


@dataclass(frozen=True)
class Derivative:
    """The call that computes a derivative of another, and how the two are wired."""

    call: Call
    sources: tuple[int, ...]  # Of its inputs, among the other call's inputs followed by the (co)tangents.
    results: tuple[int | None, ...]  # Of each gradient or tangent, among its outputs. None is a zero.

    def gather(self, inputs: Sequence[T], seeds: Sequence[T | None]) -> list[T]:
        """Its inputs. `seeds` has one entry for each cotangent or tangent, present or not."""
        available = (*inputs, *seeds)
        return [available[source] for source in self.sources]  # type: ignore[misc]

    def scatter(self, outputs: Sequence[T | None]) -> list[T | None]:
        return [None if result is None else outputs[result] for result in self.results]


def not_zero(seeds: Sequence[object]) -> tuple[bool, ...]:
    """The argument `present` of the rules below, from cotangents or tangents, of which None is a zero."""
    return tuple([seed is not None for seed in seeds])


@lru_cache(maxsize=4096)
def reverse(call: Call, present: tuple[bool, ...], wanted: tuple[bool, ...]) -> Derivative | None:
    """Given which outputs have cotangents, the gradients in the `wanted` inputs. None if they are all zero."""
    inputs, algebra = _slots(call, _INPUTS), call.pass_.algebra
    seeds = _seeds(_slots(call.pass_, _OUTPUTS), present, len(inputs))
    if not seeds:
        return None
    needs_epsilon = any(name != "y" for name, _ in seeds)
    shift = algebra.size * needs_epsilon

    def mirror(slot: Slot) -> Slot:
        return _DUAL[slot[0]], shift + algebra.flip(slot[1])

    # Without an ε, g takes no part: y does not depend on it.
    operands = {slot: source for source, slot in enumerate(inputs) if needs_epsilon or slot[0] != "g"}
    results = [mirror(slot) if want and slot in operands else None for slot, want in zip(inputs, wanted, strict=True)]
    operands |= {mirror(slot): source for slot, source in seeds.items()}
    return _derive(call, algebra.with_epsilon() if needs_epsilon else algebra, operands, results)


@lru_cache(maxsize=4096)
def forward(call: Call, present: tuple[bool, ...]) -> Derivative | None:
    """Given which inputs have tangents, the tangents of the outputs. None if they are all zero."""
    inputs, outputs, algebra = _slots(call, _INPUTS), _slots(call.pass_, _OUTPUTS), call.pass_.algebra
    seeds = _seeds(inputs, present, len(inputs))
    if not seeds:
        return None
    operands = {slot: source for source, slot in enumerate(inputs)}
    if all(name == "g" for name, _ in seeds):  # The call is linear in g, so no ε is needed.
        operands = {slot: source for slot, source in operands.items() if slot[0] != "g"} | seeds
        return _derive(call, algebra, operands, [None if slot[0] == "y" else slot for slot in outputs])
    operands |= {(name, algebra.size + component): source for (name, component), source in seeds.items()}
    results = [(name, algebra.size + component) for name, component in outputs]
    return _derive(call, algebra.with_epsilon(), operands, results)


def _slots(holder: Call | Pass, names: Sequence[str]) -> list[Slot]:
    return [(name, component) for name in names for component in getattr(holder, name)]


def _seeds(slots: Sequence[Slot], present: Sequence[bool], first: int) -> dict[Slot, int]:
    return {slot: first + index for index, (slot, here) in enumerate(zip(slots, present, strict=True)) if here}


def _derive(
    parent: Call, algebra: Algebra, operands: dict[Slot, int], results: Sequence[Slot | None]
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
    call = Call(Pass(parent.pass_.model, algebra, y, dx, dparams, parent.pass_.output_dtype), x, params, g)
    order = _slots(call.pass_, _OUTPUTS)
    return Derivative(
        call,
        tuple(operands[slot] for slot in _slots(call, _INPUTS)),
        tuple(None if slot is None else order.index(slot) for slot in results),
    )
