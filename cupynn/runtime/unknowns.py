"""Numbers that write down what is computed from them, as the lines of a Python function.

Each comparison becomes a condition of that function, so it answers only where the code would have taken the same
branches. Any other use of an `Unknown` is refused, and spoils its script even if the error is caught. Only `type(n)`
can tell one from a number, so code that may meet one uses `isinstance` or `__class__`.
"""

from __future__ import annotations

import gc
import math
import operator
import weakref
from collections.abc import Callable, Sequence
from functools import lru_cache, wraps
from typing import Any, NoReturn, TypeVar

import numpy as np

T = TypeVar("T")

_MOST_CACHED = 1024
_LATE = "late"  # In the name of all that depends on a late input.


class Refusal(TypeError):
    """Something needed the value of an `Unknown`."""

    def __init__(self, script: Script, use: str) -> None:
        super().__init__(f"a size was used {use}")
        self.script = script
        script.refusals.append(str(self))

    def excuse(self) -> None:
        """For code that goes on exactly as it would have with the value, such as a cache that is left out."""
        self.script.refusals.pop()


class Script:
    """The source of one formula. Only names and operators go into it, and every other value is one of its globals."""

    def __init__(self) -> None:
        self.lines: dict[str, None] = {}
        self.globals: dict[str, Any] = {"new": tuple.__new__}
        self.results: dict[str, Unknown] = {}  # By their expressions, so that none is computed twice.
        self.refusals: list[str] = []
        self.made: list[weakref.ref[Unknown]] = []
        self.is_finished = False

    def unknown(self, value: Any, is_late: bool = False) -> Any:
        """An input, or nested tuples of them."""
        if isinstance(value, tuple):
            return tuple([self.unknown(each, is_late) for each in value])
        return self._named(value, is_late)

    def _named(self, value: Any, is_late: bool) -> Unknown:
        unknown = Unknown(self, f"{_LATE if is_late else 'v'}{len(self.made)}", value)
        self.made.append(weakref.ref(unknown))
        return unknown

    def line(self, expression: str, value: Any) -> Any:
        if expression not in self.results:
            result = self.results[expression] = self._named(value, _LATE in expression)
            self.lines[f"{result._name} = {expression}"] = None
        return self.results[expression]

    def condition(self, expression: str, holds: bool) -> bool:
        self.lines[f"if {'not ' * holds}{expression}: return None"] = None
        return holds

    def text(self, value: Any) -> str:
        kind = type(value)
        if self.is_finished or (kind is Unknown and value._script is not self):
            raise Refusal(self, "in an object that a formula cannot make")
        if kind is Unknown:
            return value._name
        if kind is int:
            return f"({value})"
        if issubclass(kind, tuple | list):
            items = "".join(f"{self.text(item)}, " for item in value)
            return {list: f"[{items}]", tuple: f"({items})"}.get(kind) or f"new({self.text(kind)}, ({items}))"
        self.globals[name := f"c{id(value)}"] = value
        return name

    def function(self, inputs: Any, result: Any) -> Callable[[Any], Any]:
        """It takes numbers in the place of `inputs`, and gives `result`, or None where a condition fails."""
        return self._compiled(inputs, [*self.lines, f"return {self.text(result)}"])

    def generator(self, inputs: Any, result: Any, late_inputs: Any, late_result: Any) -> Callable[[Any], Any]:
        """It yields `result`, is sent the late inputs, and yields `late_result`. Where a condition fails, it stops."""
        early, late = ([line for line in self.lines if (_LATE in line) == is_late] for is_late in (False, True))
        pause = f"{self.text(late_inputs)} = yield {self.text(result)}"
        return self._compiled(inputs, [*early, pause, *late, f"yield {self.text(late_result)}"])

    def _compiled(self, inputs: Any, body: list[str]) -> Callable[[Any], Any]:
        if self.refusals:
            raise TypeError(self.refusals[0])
        unpacking = [f"try: {self.text(inputs)} = numbers", "except ValueError: return None"]
        exec("\n ".join(["def formula(numbers):", *unpacking, *body]), self.globals)
        self.is_finished = True
        return self.globals.pop("formula")

    def release(self) -> bool:
        """Makes the unknowns that something has kept act as their values. Returns whether there were any."""
        self.results.clear()
        if any(reference() is not None for reference in self.made):
            gc.collect()
        kept = [unknown for reference in self.made if (unknown := reference()) is not None]
        for unknown in kept:
            vars(object)["__class__"].__set__(unknown, _Released)
        return bool(kept)


def applied(function: Callable[..., T], arguments: Sequence[Any]) -> T:
    """`function(*arguments)`, where that needs the values and depends on nothing else. A formula calls it too."""
    if Unknown not in map(type, arguments):
        return function(*arguments)
    script = next(each._script for each in arguments if type(each) is Unknown)
    listed = ", ".join(map(script.text, arguments))
    return script.line(f"{script.text(function)}({listed})", function(*map(sample, arguments)))


def sample(number: Any) -> Any:
    """Its value in this run. A formula does not follow what is decided by that."""
    return number._value if type(number) is Unknown else number


def pinned(number: Any) -> Any:
    """Its value, which a formula then requires."""
    bool(number == (value := sample(number)))
    return value


def as_integer(value: Any) -> int:
    """`operator.index`, which lets an unknown integer through."""
    return value if type(value) is Unknown and type(value._value) is int else operator.index(value)  # type: ignore[return-value]


def cached(function: Callable[..., T]) -> Callable[..., T]:
    """`lru_cache`, for a function of sizes. Unknown ones go past the cache."""
    remembering = lru_cache(_MOST_CACHED)(function)

    @wraps(function)
    def call(*arguments: Any) -> T:
        try:
            return remembering(*arguments)
        except Refusal as refusal:
            refusal.excuse()
        return function(*arguments)

    return call


def _is_operand(script: Script, other: Any) -> bool:
    """If not, it is one that no number can work with, or one of our arrays, which then takes over."""
    kind = type(other)
    if kind in (Unknown, int, float, bool, bytes):
        return True
    if other is None or kind in (str, tuple, list) or kind.__module__.startswith("cupynn."):
        return False
    raise Refusal(script, f"together with a {kind.__name__}")


def _arithmetic(symbol: str, function: Callable[[Any, Any], Any], neutral: int | None = None) -> tuple[Any, Any]:
    """The method, and the one for an `Unknown` on the right."""

    def combined(script: Script, left: Any, right: Any) -> Any:
        if not (_is_operand(script, left) and _is_operand(script, right)):
            return NotImplemented
        if type(right) is int and right == neutral and type(left._value) is int:
            return left
        result = script.line(
            f"{script.text(left)} {symbol} {script.text(right)}", function(sample(left), sample(right))
        )
        if symbol == "**":  # Only here does the result's type depend on the values.
            script.condition(f"type({result._name}) is {script.text(type(result._value))}", True)
        return result

    return lambda a, b: combined(a._script, a, b), lambda b, a: combined(b._script, a, b)


def _comparison(symbol: str, function: Callable[[Any, Any], bool]) -> Any:
    def compared(left: Unknown, right: Any) -> Any:
        script = left._script
        if not _is_operand(script, right):
            return NotImplemented
        return script.condition(f"{left._name} {symbol} {script.text(right)}", function(left._value, sample(right)))

    return compared


def _calling(function: Any) -> Any:
    return lambda *arguments: applied(function, arguments)


def _refusing(use: str) -> Any:
    def refuse(unknown: Unknown, *arguments: Any, **keywords: Any) -> NoReturn:
        raise Refusal(unknown._script, use)

    return refuse


class _Number:
    __slots__ = ("__weakref__", "_name", "_script", "_value")
    __array_ufunc__ = None

    def __init__(self, script: Script, name: str, value: Any) -> None:
        self._script, self._name, self._value = script, name, value

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """For `isinstance`."""
        return type(self._value)


class Unknown(_Number):
    """A number that does not give its value away: it is no index, no key and no text."""

    __slots__ = ()

    def __bool__(self) -> bool:
        return self._script.condition(self._script.text(self), bool(self._value))

    def __neg__(self) -> Any:
        return self._script.line(f"-{self._name}", -self._value)

    def __getattr__(self, name: str) -> NoReturn:
        getattr(self._value, name)  # What a number lacks is simply missing.
        raise Refusal(self._script, f"for its {name}")

    def __divmod__(self, other: Any) -> tuple[Any, Any]:
        return self // other, self % other

    def __rdivmod__(self, other: Any) -> tuple[Any, Any]:
        return other // self, other % self

    __add__, __radd__ = _arithmetic("+", operator.add, 0)
    __sub__, __rsub__ = _arithmetic("-", operator.sub, 0)
    __mul__, __rmul__ = _arithmetic("*", operator.mul, 1)
    __truediv__, __rtruediv__ = _arithmetic("/", operator.truediv)
    __floordiv__, __rfloordiv__ = _arithmetic("//", operator.floordiv, 1)
    __mod__, __rmod__ = _arithmetic("%", operator.mod)
    __pow__, __rpow__ = _arithmetic("**", operator.pow)
    __lshift__, __rlshift__ = _arithmetic("<<", operator.lshift)
    __rshift__, __rrshift__ = _arithmetic(">>", operator.rshift)
    __and__, __rand__ = _arithmetic("&", operator.and_)
    __or__, __ror__ = _arithmetic("|", operator.or_)
    __xor__, __rxor__ = _arithmetic("^", operator.xor)
    __eq__, __ne__ = _comparison("==", operator.eq), _comparison("!=", operator.ne)
    __lt__, __le__ = _comparison("<", operator.lt), _comparison("<=", operator.le)
    __gt__, __ge__ = _comparison(">", operator.gt), _comparison(">=", operator.ge)
    __abs__, __pos__, __invert__, __round__ = map(_calling, (abs, operator.pos, operator.invert, round))
    __floor__, __ceil__, __trunc__, bit_length = map(_calling, (math.floor, math.ceil, math.trunc, int.bit_length))
    __index__ = __int__ = __float__ = _refusing("as a plain number, such as by int(), range() or math.sqrt()")
    __repr__ = __format__ = __reduce_ex__ = _refusing("in text, or was copied")
    __hash__, __array__ = _refusing("as a key"), _refusing("in a NumPy array")


class _Released(_Number):
    """An `Unknown` that the program has kept, after its script has ended."""

    __slots__ = ()

    def __getattr__(self, name: str) -> Any:
        return getattr(self._value, name)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return np.array(self._value, dtype)


def _on_the_value(name: str) -> Callable[..., Any]:
    def method(number: _Released, *others: Any) -> Any:
        own = getattr(number._value, name)
        result = own(*[each._value if type(each) is _Released else each for each in others])
        if result is NotImplemented and isinstance(others[0], float):  # A float cannot take this for an integer.
            return getattr(float(number._value), name)(float(others[0]))
        return result

    return method


for _name, _member in vars(Unknown).items():
    if callable(_member) and hasattr(int, _name):
        setattr(_Released, _name, _on_the_value(_name))
