"""Turns a function of sizes and addresses into plain arithmetic, for batches whose size keeps changing.

Working out a launch takes many calls and objects, but only a few additions and divisions. To find those, the function
runs once on `Unknown`s. If it needs their values, there is no formula.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable
from typing import Any, Generic, TypeVar

from cupynn.runtime.unknowns import Refusal, Script

T = TypeVar("T")
Numbers = tuple[Any, ...]  # Integers in nested tuples. For one key, only the integers and the tuples' lengths vary.

FIRST_PATIENCE, MOST_PATIENCE = 8, 128  # Unanswered calls before a formula is derived, which costs as much as ten.
MOST_KEYS = 1024
MOST_FORMULAS, MOST_RESULTS = 8, 64  # For each key.


class Formulas(Generic[T]):
    """Of `function(key, numbers)`, which must depend on nothing else and change nothing.

    It returns numbers and constants, in nested tuples and lists.
    """

    def __init__(self, function: Callable[[Any, Any], T]) -> None:
        self.function = function
        self._known: dict[Hashable, _Known] = {}

    def __call__(self, key: Hashable, numbers: Numbers) -> T:
        """It remembers only the results that no formula gave, so numbers that never recur leave nothing behind."""
        known = self._known.get(key) or self._begin(key)
        try:
            result = known.results.get(numbers)
        except Refusal as refusal:  # The caller is itself being turned into a formula.
            refusal.excuse()
            return self.function(key, numbers)
        result = result or self._by_formula(known, key, numbers)
        if result is None:
            if len(known.results) >= MOST_RESULTS:
                known.results.clear()
            result = known.results[numbers] = self.function(key, numbers)
        return result

    def get(self, key: Hashable, numbers: Numbers) -> T | None:
        """The function's result, if a formula gives it."""
        return self._by_formula(self._known.get(key) or self._begin(key), key, numbers)

    def _begin(self, key: Hashable) -> _Known:
        if len(self._known) >= MOST_KEYS:
            self._known.clear()
        return self._known.setdefault(key, _Known())

    def _by_formula(self, known: _Known, key: Hashable, numbers: Numbers) -> T | None:
        for formula in known.formulas:
            if (result := formula(numbers)) is not None:
                return result
        known.misses += 1
        if known.misses >= known.patience:
            known.misses, known.patience = 0, min(2 * known.patience, MOST_PATIENCE)
            if derived := derive(lambda unknowns: self.function(key, unknowns), numbers):
                known.formulas = (derived, *known.formulas)[:MOST_FORMULAS]
                return derived(numbers)
            known.patience = MOST_PATIENCE
        return None


class _Known:
    def __init__(self) -> None:
        self.formulas: tuple[Callable[[Numbers], Any], ...] = ()
        self.results: dict[Numbers, Any] = {}
        self.misses, self.patience = 0, FIRST_PATIENCE


def derive(function: Callable[[Numbers], T], numbers: Numbers) -> Callable[[Numbers], T | None] | None:
    """What gives the function's result wherever it branches as it does for `numbers`, and None elsewhere."""
    script = Script()
    unknowns = script.unknown(numbers)
    try:
        formula = script.function(unknowns, function(unknowns))
        return formula if formula(numbers) == function(numbers) else None
    except Exception:  # If the fault is the function's own, the caller's ordinary call will raise it again.
        return None
