"""Plans for inputs that differ from sound ones only in their number of rows.

Such inputs need no other check, and one number describes them. So their formulas are shorter than those of
`plan_for`, and quicker to find.
"""

from __future__ import annotations

from collections.abc import Sequence

from cupynn.runtime.derived_plans import DerivedPlan, derived_plan
from cupynn.runtime.device import Shape
from cupynn.runtime.plan import Plan
from cupynn.runtime.primitive import ROWS, Signature


class Resizer:
    """A `Planner` whose only size is the number of rows. `sound` is what `plan_for` gave for the sound inputs."""

    def __init__(self, signature: Signature, sound: DerivedPlan) -> None:
        self._planner, self.limits = sound.planner, sound.planner.limits
        shapes, self._strides = zip(*sound.sizes, strict=True)
        by_rows = [kind.shape[:1] == (ROWS,) for kind in signature.inputs]
        self._first = by_rows.index(True)
        self._axes = [(has_rows, shape[has_rows:]) for has_rows, shape in zip(by_rows, shapes, strict=True)]

    @staticmethod
    def suits(signature: Signature, shapes: Sequence[Shape]) -> bool:
        """Without rows an input may lack memory, and with one it is contiguous whatever its stride."""
        kinds = signature.inputs
        rows = [shape[0] for kind, shape in zip(kinds, shapes, strict=True) if kind.shape[:1] == (ROWS,)]
        return bool(rows) and rows[0] > 1 and not any(ROWS in kind.shape[1:] for kind in kinds)

    def known_plan(self, shapes: list[Shape]) -> Plan | None:
        """None if they differ in anything else, or if there is no formula yet."""
        rows = shapes[self._first][:1]
        return derived_plan(self, rows) if rows and shapes == self._shapes(rows) else None

    def plan(self, rows: Shape) -> Plan:
        return self._planner.plan(tuple(zip(self._shapes(rows), self._strides, strict=True)))

    def _shapes(self, rows: Shape) -> list[Shape]:
        return [(*rows, *axes) if has_rows else axes for has_rows, axes in self._axes]
