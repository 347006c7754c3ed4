"""Notices when a replay would go on using something that the function has since changed."""

from __future__ import annotations

import dis
import functools
import inspect
import operator
import random
from collections.abc import Iterator, Mapping
from types import CellType, CodeType
from typing import Any

import numpy as np

LONGEST_TRUST = 48  # Calls. Then the function runs again, in case something that it reads has changed.
FIRST_REPLAYS = 3  # It runs for each of these, so that a value that changes at every call is never stale.
MOST_SHORT_LIVES = 4  # Of recordings in a row. A function that keeps changing would be stale for much of the time.

_UNSET = object()
_CONTENTS = operator.attrgetter("cell_contents")
_TRANSFORMS = "cupynn.autodiff", "cupynn.autodiff.capture"


class Surroundings:
    """What a function's own code reads from outside: its closure and globals, and their attributes and dict entries.

    Only rebinding is seen. Functions that it calls are not looked into. This is cheap enough for every call, and
    recording the function again finds the rest.
    """

    def __init__(self, function: Any) -> None:
        self.function = function
        while isinstance(function, functools.partial) or _is_transformed(function):
            function = function.func if isinstance(function, functools.partial) else function.__wrapped__
        if not inspect.isroutine(function):
            function = function.__call__
        code = getattr(function, "__code__", None)
        steps = list(instructions(code)) if code else []

        def names(operation: str) -> set[str]:
            return {step.argval for step in steps if step.opname == operation and isinstance(step.argval, str)}

        self._cells: tuple[CellType, ...] = getattr(function, "__closure__", None) or ()
        self._globals = [(function.__globals__, name) for name in names("LOAD_GLOBAL")]
        self._attributes = names("LOAD_ATTR") | names("LOAD_METHOD")  # Before Python 3.12, calling one is apart.
        self._keys = names("LOAD_CONST")
        self._instance = getattr(function, "__self__", None)
        self.survey()

    def survey(self) -> None:
        """Notes what there is now. An attribute or entry that appears later is not watched until the next survey."""
        self._entries: list[tuple[Mapping[str, Any], str]] = list(self._globals)
        for value in [self._instance, *self._read()]:
            if isinstance(value, dict):
                self._entries += [(value, key) for key in self._keys if key in value]
            elif (scope := getattr(value, "__dict__", None)) is not None:
                self._entries += [
                    (scope, name) for name in self._attributes if name in scope or hasattr(type(value), name)
                ]
        self._values = self._read()

    def _read(self) -> list[Any]:
        try:
            values = list(map(_CONTENTS, self._cells))
        except ValueError:
            values = list(map(contents, self._cells))
        for scope, name in self._entries:
            values.append(scope.get(name, _UNSET))
        return values

    def changed(self) -> bool:
        """Since the last call."""
        values = self._read()
        if all(map(operator.is_, self._values, values)) or all(map(same, self._values, values)):
            return False
        self.survey()
        return True

    def host_random_state(self) -> object:
        """Differs after a draw from Python's generator, from NumPy's, or from one that the function can see."""
        generators = [value for value in self._values if isinstance(value, np.random.Generator)]
        _, words, *position = np.random.get_state()
        return (
            random.getstate(),
            np.asarray(words).tobytes(),
            position,
            [repr(g.bit_generator.state) for g in generators],
        )


def _is_transformed(function: Any) -> bool:
    """Whether `grad`, `vmap` or the like has made it, around the function that matters."""
    return hasattr(function, "__wrapped__") and getattr(function, "__globals__", {}).get("__package__") in _TRANSFORMS


def instructions(code: CodeType) -> Iterator[dis.Instruction]:
    """With those of the functions and comprehensions inside it."""
    yield from dis.get_instructions(code)
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from instructions(constant)


def contents(cell: CellType) -> Any:
    try:
        return cell.cell_contents
    except ValueError:
        return _UNSET


def same(old: Any, new: Any) -> bool:
    return old is new or (type(old) is type(new) and isinstance(old, int | float | str | bytes) and old == new)
