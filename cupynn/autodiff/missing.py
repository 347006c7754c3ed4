"""What to say when a program asks for one of NumPy's names that cupynn lacks."""

from __future__ import annotations

import difflib
from collections.abc import Callable, Sequence
from functools import reduce
from typing import Any, NoReturn

import numpy as np

_FUNCTIONS = {
    "alltrue": "all(x)",
    "amax": "max(x)",
    "amin": "min(x)",
    "append": "concat([x, more])",
    "apply_along_axis": "vmap(function)",
    "around": "round(x, decimals)",
    "asanyarray": "asarray(x)",
    "ascontiguousarray": "copy(x)",
    "average": "mean(x), or sum(x * weights) / sum(weights)",
    "bool_": "bool",
    "compress": "x[mask]",
    "degrees": "rad2deg(x)",
    "delete": "x[mask]",
    "double": "float64",
    "dstack": "stack(arrays, axis=-1)",
    "fabs": "abs(x)",
    "flatnonzero": "nonzero(x.ravel())[0]",
    "fliplr": "flip(x, 1)",
    "flipud": "flip(x, 0)",
    "gradient": "diff(x) for samples, or grad(function) for a function",
    "hsplit": "split(x, sections, axis=1)",
    "identity": "eye(n)",
    "inner": "vecdot(x1, x2)",
    "invert": "~x",
    "logspace": "10 ** linspace(start, stop, num)",
    "mgrid": 'meshgrid(*axes, indexing="ij")',
    "nanmax": "max(where(isnan(x), -inf, x))",
    "nanmean": "mean(x[~isnan(x)])",
    "nanmin": "min(where(isnan(x), inf, x))",
    "nansum": "sum(where(isnan(x), 0, x))",
    "ndarray": "Array",
    "ptp": "max(x) - min(x)",
    "radians": "deg2rad(x)",
    "rint": "round(x)",
    "save": "numpy.save(path, x)",
    "true_divide": "divide(x1, x2)",
    "vdot": "sum(x1 * x2)",
    "vectorize": "vmap(function)",
    "vsplit": "split(x, sections)",
    "linalg.eig": "linalg.eigh(x) for a symmetric matrix",
    "linalg.eigvals": "linalg.eigvalsh(x) for a symmetric matrix",
    "linalg.lstsq": "linalg.pinv(a) @ b",
    "random.default_rng": "random.Generator(seed)",
    "random.rand": "random.uniform(size=shape)",
    "random.randint": "random.integers(low, high, size)",
    "random.randn": "random.normal(size=shape)",
    "random.random": "random.uniform(size=shape)",
    "random.RandomState": "random.Generator(seed)",
    "random.shuffle": "random.permutation(x)",
    "random.standard_normal": "random.normal(size=shape)",
}
_ATTRIBUTES = {
    "argpartition": "a.argsort()",
    "fill": "a[...] = value",
    "flat": "a.ravel()",
    "get": "a.numpy()",
    "partition": "cupynn.sort(a)",
    "ptp": "a.max() - a.min()",
    "put": "a[indices] = values",
    "resize": "a.reshape(shape)",
    "searchsorted": "cupynn.searchsorted(a, values)",
    "sort": "cupynn.sort(a), which gives a sorted copy",
    "tobytes": "a.numpy().tobytes()",
    "tofile": "a.numpy().tofile(path)",
    "view": "a.reshape(shape) or a.astype(dtype)",
}


def refusal(module: str, names: Sequence[str]) -> Callable[[str], Any]:
    """The `__getattr__` of a public module, whose names are `names`."""

    def refuse(name: str) -> NoReturn:
        path = [*module.split(".")[1:], name]
        if ".".join(path) in _FUNCTIONS:
            advice = f"; use {_FUNCTIONS['.'.join(path)]}"
        elif name.startswith("_"):
            advice = ""
        elif name in dir(reduce(getattr, path[:-1], np)):
            advice = f"; numpy.{'.'.join(path)} takes our arrays, but works on the host and gives no gradient"
        else:
            advice = "".join(f"; did you mean {near!r}?" for near in difflib.get_close_matches(name, names, 1))
        raise AttributeError(f"module {module!r} has no attribute {name!r}{advice}")

    return refuse


class Absent:
    """Stands for one of `numpy.ndarray`'s attributes. A `__getattr__` would slow every attribute of every array."""

    def __init__(self, name: str) -> None:
        self.name = name

    def __get__(self, instance: object, owner: type | None = None) -> NoReturn:
        raise AttributeError(f"an Array has no attribute {self.name!r}; use {_ATTRIBUTES[self.name]}")


ABSENT = {name: Absent(name) for name in _ATTRIBUTES}
