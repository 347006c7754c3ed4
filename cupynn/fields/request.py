"""What is asked of a field: one pass over it, in some number type."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, fields
from functools import cached_property
from typing import Any, ClassVar, NamedTuple

from cupynn.fields.calculus.numbers import REAL, Algebra, Number
from cupynn.fields.rule import Numbers
from cupynn.fields.spec.model import Model
from cupynn.runtime.primitive import ROWS, ArrayType, Signature

MAX_SLOPES = 4  # A Laplacian over more axes is a sum of several passes.

Parts = tuple[int, ...]


class Inputs(NamedTuple):
    """A request's inputs by name, as arrays or as anything that stands for them. None is for what it lacks."""

    x: Number[Any]
    params: Number[Any]
    g: Number[Any]
    target: Any
    pdf: Any
    # Two reals. The loss is added to the first. The second is set if tables behind a network may get a huge gradient.
    tally: Any
    max_level: Any  # One real, or one for each row. Level l has the weight clip(max_level - l, 0, 1).
    count: Any  # One int32: rows from this one on are not read, and give zeros.


@dataclass(frozen=True)
class Request:
    """`y`, `dx` and `dparams` list the wanted parts of f(x, params), and of Jᵀg in x and in params.

    `x`, `params` and `g` list the parts of those numbers that are not zero. Each part is one array, and the inputs
    come in the order of `Inputs`.

    On the kernels and over the reals, a named `loss` can supply g. It is a struct in kernels_cu/fields/losses.cuh. Each
    element's value and gradient are divided by its pdf and by the number of elements. Such a request has no derivative.
    """

    numbers: ClassVar = Numbers(("x", "params"), ("dx", "dparams"), ("y",), ("g",))

    model: Model
    algebra: Algebra = REAL
    y: Parts = ()
    dx: Parts = ()
    dparams: Parts = ()
    x: Parts = (0,)
    params: Parts = (0,)
    g: Parts = ()
    has_max_level: bool = False
    output_dtype: str | None = None  # Of y and g, if not the model's: "float16" or "bfloat16".
    deterministic: bool = False  # Whether dparams must have the same bits on every run. NumPy's always do.
    loss: str | None = None
    has_pdf: bool = False
    has_count: bool = False
    levels_by_row: bool = False  # Whether each row has a max_level of its own.

    def __hash__(self) -> int:
        return self._hash

    @cached_property
    def _hash(self) -> int:
        """Every call looks a request up."""
        return hash(tuple([getattr(self, key.name) for key in fields(self)]))

    @property
    def is_backward(self) -> bool:
        return bool(self.dx or self.dparams)

    @cached_property
    def signature(self) -> Signature:
        model = self.model
        x, params = ArrayType((ROWS, model.n_inputs), model.dtype), ArrayType((model.n_params,), model.dtype, True)
        y = ArrayType((ROWS, model.n_outputs), self.output_dtype or model.dtype)
        inputs = (x,) * len(self.x) + (params,) * len(self.params) + (y,) * len(self.g)
        if self.loss:
            inputs += (y,) * (1 + self.has_pdf) + (ArrayType((2,), model.dtype),)
        max_level = ArrayType((ROWS, 1), model.dtype, True) if self.levels_by_row else ArrayType((1,), model.dtype)
        inputs += (max_level,) * self.has_max_level + (ArrayType((1,), "int32"),) * self.has_count
        outputs = (y,) * len(self.y) + (x,) * len(self.dx) + (params,) * len(self.dparams)
        return Signature(inputs, outputs, not (self.dparams or self.has_count), len(self.dparams) == 1)

    def name_inputs(self, inputs: Sequence[Any]) -> Inputs:
        remaining = iter(inputs)
        x, params, g = (self._number(parts, remaining) for parts in (self.x, self.params, self.g))
        has_others = self.loss, self.has_pdf, self.loss, self.has_max_level, self.has_count
        return Inputs(x, params, g, *[next(remaining) if has else None for has in has_others])

    def name_outputs(self, outputs: Sequence[Any]) -> list[Number[Any]]:
        """y, dx and dparams."""
        remaining = iter(outputs)
        return [self._number(parts, remaining) for parts in (self.y, self.dx, self.dparams)]

    def _number(self, parts: Parts, values: Iterator[Any]) -> Number[Any]:
        found = {part: next(values) for part in parts}
        return [found.get(part) for part in range(self.algebra.size)]
