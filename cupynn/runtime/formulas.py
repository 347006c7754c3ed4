"""Turns a function of sizes and addresses into plain arithmetic, for batches whose size keeps changing.

Working out a launch takes many calls and objects, but only a few additions and divisions. To find those, the function
runs once on `Unknown`s, which write down each operation as a line of Python. Each comparison becomes a condition, so a
formula answers only where the function would have taken the same branches. Any other use of an `Unknown` raises, and
then there is no formula. Only `type(n)` can tell one from a number, so such a function must use `isinstance`.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Hashable, Sequence
from typing import Any, Generic, NoReturn, TypeVar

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
        result = known.results.get(numbers) or self._by_formula(known, key, numbers)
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
    script = _Script()
    unknowns = script.unknowns(numbers)
    try:
        formula = script.finished(unknowns, function(unknowns))
        return formula if formula(numbers) == function(numbers) else None
    except Exception:  # If the fault is the function's own, the caller's ordinary call will raise it again.
        return None


def applied(function: Callable[..., T], arguments: Sequence[Any]) -> T:
    """`function(*arguments)`, where that takes only real numbers. A formula then calls it too."""
    if Unknown not in map(type, arguments):
        return function(*arguments)
    script = next(each._script for each in arguments if type(each) is Unknown)
    return script.line(f"{script.text(function)}(*{script.text(arguments)})", function(*map(_value, arguments)))


class _Script:
    """The source of one formula. Only names and operators go into it, and every other value is one of its globals."""

    def __init__(self) -> None:
        self.lines: list[str] = []
        self.globals: dict[str, Any] = {"new": tuple.__new__}
        self.results: dict[str, Unknown] = {}  # By their expressions, so that none is computed twice.
        self.count, self.is_finished = 0, False

    def unknowns(self, value: Any) -> Any:
        return tuple(map(self.unknowns, value)) if isinstance(value, tuple) else self._unknown(value)

    def _unknown(self, value: Any) -> Unknown:
        self.count += 1
        return Unknown(self, f"v{self.count}", value)

    def line(self, expression: str, value: Any) -> Any:
        if expression not in self.results:
            result = self.results[expression] = self._unknown(value)
            self.lines.append(f"{result._name} = {expression}")
        return self.results[expression]

    def condition(self, expression: str, holds: bool) -> bool:
        line = f"if {'not ' * holds}{expression}: return None"
        if line not in self.lines:
            self.lines.append(line)
        return holds

    def text(self, value: Any) -> str:
        if self.is_finished:
            raise TypeError("an unknown number was kept in an object that a formula cannot make")
        kind = type(value)
        if kind is Unknown:
            return value._name
        if kind is int:
            return f"({value})"
        if issubclass(kind, tuple | list):
            items = "".join(f"{self.text(item)}, " for item in value)
            return {list: f"[{items}]", tuple: f"({items})"}.get(kind) or f"new({self.text(kind)}, ({items}))"
        self.globals[name := f"c{id(value)}"] = value
        return name

    def finished(self, unknowns: Numbers, result: Any) -> Callable[[Numbers], Any]:
        unpacking = [f"try: {self.text(unknowns)} = numbers", "except ValueError: return None"]
        exec(
            "\n ".join(["def formula(numbers):", *unpacking, *self.lines, f"return {self.text(result)}"]), self.globals
        )
        self.is_finished = True
        return self.globals.pop("formula")


def _value(number: Any) -> Any:
    if type(number) not in (Unknown, int, float, bool):
        raise TypeError(f"a formula cannot compute with a {type(number).__name__}")
    return number._value if type(number) is Unknown else number


def _arithmetic(symbol: str, function: Callable[[Any, Any], Any]) -> tuple[Any, Any]:
    """The method, and the one for an `Unknown` on the right."""

    def combined(script: _Script, left: Any, right: Any) -> Any:
        return script.line(f"{script.text(left)} {symbol} {script.text(right)}", function(_value(left), _value(right)))

    return lambda a, b: combined(a._script, a, b), lambda b, a: combined(b._script, a, b)


def _comparison(symbol: str, function: Callable[[Any, Any], bool]) -> Any:
    return lambda a, b: a._script.condition(f"{a._name} {symbol} {a._script.text(b)}", function(a._value, _value(b)))


class Unknown:
    """An integer or a float that does not give its value away: it is no index, no key and no text."""

    __slots__ = ("_name", "_script", "_value")
    __hash__ = __array_ufunc__ = None  # type: ignore[assignment]

    def __init__(self, script: _Script, name: str, value: Any) -> None:
        self._script, self._name, self._value = script, name, value

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """For `isinstance`."""
        return type(self._value)

    def __repr__(self) -> NoReturn:
        raise TypeError("an unknown number cannot be written out")

    def __bool__(self) -> bool:
        return self._script.condition(self._script.text(self), bool(self._value))

    def __neg__(self) -> Any:
        return self._script.line(f"-{self._name}", -self._value)

    def __abs__(self) -> Any:
        return self._script.line(f"abs({self._name})", abs(self._value))

    def bit_length(self) -> Any:
        return self._script.line(f"{self._name}.bit_length()", self._value.bit_length())

    __add__, __radd__ = _arithmetic("+", operator.add)
    __sub__, __rsub__ = _arithmetic("-", operator.sub)
    __mul__, __rmul__ = _arithmetic("*", operator.mul)
    __truediv__, __rtruediv__ = _arithmetic("/", operator.truediv)
    __floordiv__, __rfloordiv__ = _arithmetic("//", operator.floordiv)
    __mod__, __rmod__ = _arithmetic("%", operator.mod)
    __lshift__, __rlshift__ = _arithmetic("<<", operator.lshift)
    __eq__, __ne__ = _comparison("==", operator.eq), _comparison("!=", operator.ne)
    __lt__, __le__ = _comparison("<", operator.lt), _comparison("<=", operator.le)
    __gt__, __ge__ = _comparison(">", operator.gt), _comparison(">=", operator.ge)
