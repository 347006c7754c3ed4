"""Plans for inputs that differ from sound ones only in their number of rows.

Such inputs need no other check, and one number describes them. So their formulas are shorter than those of
`derived_plans.py`, and quicker to find.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from cupynn.runtime.device import Launch, Limits, Queue, Shape
from cupynn.runtime.formulas import Formulas
from cupynn.runtime.plan import Addresses, Places, Plan
from cupynn.runtime.primitive import ROWS, Signature


class Resizer:
    """`in_full` works out the plan for inputs of some shapes, and of the strides and alignment of the sound ones."""

    def __init__(
        self, signature: Signature, shapes: Sequence[Shape], limits: Limits, in_full: Callable[[list[Shape]], Plan]
    ) -> None:
        self.limits, self._in_full = limits, in_full
        by_rows = [kind.shape[:1] == (ROWS,) for kind in signature.inputs]
        self._first = by_rows.index(True)
        self._axes = [(has_rows, tuple(shape)[has_rows:]) for has_rows, shape in zip(by_rows, shapes, strict=True)]

    @staticmethod
    def suits(signature: Signature, shapes: Sequence[Shape]) -> bool:
        """Without rows an input may lack memory, and with one it is contiguous whatever its stride."""
        kinds = signature.inputs
        rows = [shape[0] for kind, shape in zip(kinds, shapes, strict=True) if kind.shape[:1] == (ROWS,)]
        return bool(rows) and rows[0] > 1 and not any(ROWS in kind.shape[1:] for kind in kinds)

    def plan(self, shapes: list[Shape]) -> Plan | None:
        """None if they differ in anything else, or if there is no formula yet."""
        rows = shapes[self._first][:1]
        if rows and shapes == self._shapes(rows) and (needs := _needs.get(self, rows)):
            return _ResizedPlan(self, rows, needs)
        return None

    def in_full(self, rows: Shape) -> Plan:
        return self._in_full(self._shapes(rows))

    def _shapes(self, rows: Shape) -> list[Shape]:
        return [(*rows, *axes) if has_rows else axes for has_rows, axes in self._axes]


@Formulas
def _needs(resizer: Resizer, rows: Shape) -> tuple[Any, ...]:
    plan = resizer.in_full(rows)
    return plan.outputs, plan.scratch_bytes, plan.residual_bytes, plan.residual_parts


@Formulas
def _launches(key: tuple[Resizer, tuple[bool, bool]], numbers: tuple[Shape, tuple[int, ...]]) -> list[Launch]:
    (resizer, flags), (rows, addresses) = key, numbers
    return resizer.in_full(rows).launches(resizer.limits, (*flags, *addresses))


class _ResizedPlan(Plan):
    is_cheap = True

    def __init__(self, resizer: Resizer, rows: Shape, needs: tuple[Any, ...]) -> None:
        outputs, self.scratch_bytes, self.residual_bytes, self.residual_parts = needs
        super().__init__(outputs)
        self.resizer, self.rows = resizer, rows

    def launch(self, queue: Queue, addresses: Addresses) -> None:
        self.resizer.in_full(self.rows).launch(queue, addresses)

    def _by_formula(self, queue: Queue, places: Places) -> list[Launch] | None:
        return _launches.get((self.resizer, places[:2]), (self.rows, places[2:]))
