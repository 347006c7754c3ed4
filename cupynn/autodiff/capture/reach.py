"""Watches the Python values that a function can reach, however deeply. `frozen.py` looks only one step away."""

from __future__ import annotations

import queue
import random
import sys
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from operator import getitem, is_
from types import FunctionType, MemberDescriptorType, MethodType, ModuleType
from typing import Any

import numpy as np

from cupynn.autodiff.capture.frozen import contents, instructions, same

Probe = Callable[[], Any]  # It reads one value.

_MOST_PROBES, _MOST_ITEMS, _MOST_BYTES = 256, 32, 1024  # They bound the time of `changed`, which every replay takes.
_LIBRARIES = {"cupy", "cupynn", "jax", "numpy", "torch", *sys.stdlib_module_names}  # Their code is not read.
_SOURCES = Iterator, queue.Queue, random.Random, np.random.Generator, np.random.RandomState
_HOLDERS = {
    MethodType: ("__self__", "__func__"),
    partial: ("func", "args", "keywords"),
    property: ("fget",),
    staticmethod: ("__func__",),
    classmethod: ("__func__",),
}


class Reach:
    """Its variables, the attributes that it names, the items of short containers, and so on for what it may call."""

    def __init__(self, function: Any) -> None:
        self.has_source = False  # Of ever new values, such as an iterator, whose state cannot be watched.
        self._names, n_names = {"__call__", "__getitem__", "__wrapped__", "forward"}, 0
        while n_names < len(self._names):  # A function that is found late may name more attributes of earlier objects.
            n_names = len(self._names)
            self._walk(function)

    def changed(self) -> bool:
        """Since it was made."""
        try:
            values = [probe() for probe in self._probes]
        except IndexError:
            return True
        return not (all(map(is_, self._values, values)) or all(map(same, self._values, values)))

    def _walk(self, function: Any) -> None:
        """The nearest values come first."""
        self._probes: list[Probe] = []
        self._values: list[Any] = []
        waiting, seen = deque([function]), {}
        while waiting and len(self._probes) < _MOST_PROBES:
            if id(value := waiting.popleft()) in seen:
                continue
            seen[id(value)], kind = value, type(value)
            self.has_source |= issubclass(kind, _SOURCES)
            waiting += [getattr(value, name) for name in _HOLDERS.get(kind, ())]
            if issubclass(kind, tuple):
                waiting += value[:_MOST_ITEMS]
            for probe in (*self._of_code(value), *self._of_attributes(value), *self._of_items(value)):
                self._probes.append(probe)
                self._values.append(found := probe())
                waiting.append(found)
            if kind is FunctionType:
                waiting += *(value.__defaults__ or ()), *(value.__kwdefaults__ or {}).values()

    def _of_code(self, value: Any) -> list[Probe]:
        if type(value) is not FunctionType or _is_library(value.__globals__.get("__name__")):
            return []
        steps = [step for step in instructions(value.__code__) if isinstance(step.argval, str)]
        self._names.update(step.argval for step in steps if step.opname.endswith(("_ATTR", "_METHOD", "_CONST")))
        scope, names = value.__globals__, {step.argval for step in steps if step.opname.endswith("_GLOBAL")}
        cells: list[Probe] = [partial(contents, cell) for cell in value.__closure__ or ()]
        return cells + [partial(scope.get, name) for name in names if name in scope]

    def _of_attributes(self, value: Any) -> list[Probe]:
        kind = type(value)
        if kind is ModuleType and _is_library(value.__name__):
            return []
        classes = value.__mro__ if issubclass(kind, type) else kind.__mro__
        scopes: list[Mapping[str, Any]] = [
            vars(each) for each in classes if not _is_library(getattr(each, "__module__", None))
        ]
        own = getattr(value, "__dict__", None) if kind.__dictoffset__ and not issubclass(kind, type) else None
        probes: list[Probe] = []
        for scope in scopes if own is None else [own, *scopes]:
            for name in self._names & scope.keys():
                if type(found := scope[name]) is MemberDescriptorType:  # A slot.
                    probes.append(partial(getattr, value, name, None))
                    continue
                probes.append(partial(scope.get, name))
                if own is not None and name not in own and not callable(found):  # An instance may get its own later.
                    probes.append(partial(own.get, name))
        return probes

    def _of_items(self, value: Any) -> list[Probe]:
        kind = type(value)
        if kind is np.ndarray:
            return [value.tobytes] if value.nbytes <= _MOST_BYTES else []
        if not issubclass(kind, dict | list | deque | set):
            return []
        probes: list[Probe] = [value.__len__]
        if issubclass(kind, dict):
            keys = list(value) if len(value) <= _MOST_ITEMS else self._names & value.keys()
            probes += [partial(dict.get, value, key) for key in keys]
        elif kind in (list, deque) and len(value) <= _MOST_ITEMS:
            probes += [partial(getitem, value, at) for at in range(len(value))]
        return probes


def _is_library(module: Any) -> bool:
    return str(module).partition(".")[0] in _LIBRARIES
