"""The interface of a back end: one pass over a field, in some number type."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

from cupynn.fields.calculus.numbers import Algebra, Number
from cupynn.fields.spec.model import Model
from cupynn.runtime.device import Memory

MAX_ORDER = 4  # Of the number type. The backward pass adds one more derivative.
VECTOR_BYTES = 16  # The widest access of the kernels. A sink must be aligned to it.
MAX_SLOPES = 4  # A Laplacian over more axes is a sum of several passes.


@dataclass(frozen=True)
class Pass:
    """What to compute. With neither gradient wanted this is `evaluate`; otherwise it is `pullback`.

    `y`, `dx` and `dparams` list the wanted components of f(x, params), and of Jᵀg in x and in params.
    """

    model: Model
    algebra: Algebra
    y: tuple[int, ...] = ()
    dx: tuple[int, ...] = ()
    dparams: tuple[int, ...] = ()
    output_dtype: str | None = None  # Of y and g, if not the model's: "float16" or "bfloat16". Kernels only.


@dataclass(frozen=True)
class FusedLoss:
    """A named loss that supplies g inside a pass over the reals.

    Each element's value and gradient are divided by its `pdf` and by the number of elements.
    """

    name: str  # A struct in kernels_cu/fields/losses.cuh.
    target: Memory  # (batch, n_outputs), any strides.
    pdf: Memory | None
    total: Memory  # One element, which the loss is added to.


@dataclass
class Operands:
    """Each number has `algebra.size` entries; the real parts of `x` and `params` are always there."""

    x: Number[Memory]  # (batch, n_inputs), any strides.
    params: Number[Memory]  # (n_params,), contiguous.
    g: Number[Memory] = ()  # (batch, n_outputs), any strides.
    max_level: Memory | None = None  # One int32: grid levels from this one on give zeros.
    loss: FusedLoss | None = None  # In place of g. Kernels only.
    sink: Memory | None = None  # If given, the one wanted component of dparams is added to it, and it is returned.
    residual: Any = None  # From an earlier pass at the same real x, params and max_level. It changes speed only.
    keep_residual: bool = False
    deterministic: bool = False  # Whether dparams must have the same bits on every run. NumPy's always do.


@dataclass
class Results:
    """New contiguous arrays, in the order that the `Pass` lists them."""

    y: list[Memory] = field(default_factory=list)
    dx: list[Memory] = field(default_factory=list)
    dparams: list[Memory] = field(default_factory=list)
    residual: Any = None
