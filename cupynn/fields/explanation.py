"""Says which precision and which kernels a field's usual passes get, and why. It compiles nothing."""

from __future__ import annotations

from dataclasses import replace

from cupynn.fields.calculus.numbers import REAL, Algebra
from cupynn.fields.cuda.kernels import Kernels
from cupynn.fields.cuda.variant import Variant
from cupynn.fields.request import MAX_SLOPES, Request
from cupynn.fields.spec.model import Model
from cupynn.runtime.device import Limits


def table(model: Model, limits: Limits | None) -> str:
    """`limits` is None on the CPU."""
    rows = [("Pass", "Precision", "Path", "Why")]
    for name, request in _usual_passes(model).items():
        if limits is None:
            rows.append((name, model.dtype, "NumPy", "the field is on the CPU"))
        else:
            parts = tuple(range(request.algebra.size))
            variant = Variant(replace(request, x=parts, g=parts * request.is_backward), limits)
            rows.append((name, *Kernels(variant, "resident").explain()))
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)


def _usual_passes(model: Model) -> dict[str, Request]:
    laplacian = Algebra(slopes=min(model.n_inputs, MAX_SLOPES))

    def training(algebra: Algebra) -> Request:
        return Request(model, algebra, dparams=(algebra.size - 1,))

    return {
        "values": Request(model, REAL, y=(0,)),
        "a loss on values": training(REAL),
        "gradients in x": Request(model, REAL, y=(0,), dx=(0,)),
        "a loss on gradients": training(REAL.with_epsilon()),
        "Laplacians": Request(model, laplacian, y=tuple(range(laplacian.size))),
        "a loss on Laplacians": training(laplacian),
    }
