"""Says which precision and which kernels a field's usual passes get, and why. It compiles nothing."""

from __future__ import annotations

from cupynn.fields.calculus.numbers import REAL, Algebra
from cupynn.fields.call import MAX_SLOPES, Pass
from cupynn.fields.cuda.plan import Plan
from cupynn.fields.cuda.signature import Signature
from cupynn.fields.spec.model import Model
from cupynn.runtime.device import Limits


def table(model: Model, limits: Limits | None) -> str:
    """`limits` is None on the CPU."""
    rows = [("Pass", "Precision", "Path", "Why")]
    for name, pass_ in _usual_passes(model).items():
        if limits is None:
            rows.append((name, model.dtype, "NumPy", "the field is on the CPU"))
        else:
            parts = tuple(range(pass_.algebra.size))
            signature = Signature(pass_, limits, parts, g=parts if pass_.dx or pass_.dparams else ())
            rows.append((name, *Plan(signature, "resident").explain()))
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)


def _usual_passes(model: Model) -> dict[str, Pass]:
    laplacian = Algebra(slopes=min(model.n_inputs, MAX_SLOPES))

    def training(algebra: Algebra) -> Pass:
        return Pass(model, algebra, dparams=(algebra.size - 1,))

    return {
        "values": Pass(model, REAL, y=(0,)),
        "a loss on values": training(REAL),
        "gradients in x": Pass(model, REAL, y=(0,), dx=(0,)),
        "a loss on gradients": training(REAL.with_epsilon()),
        "Laplacians": Pass(model, laplacian, y=tuple(range(laplacian.size))),
        "a loss on Laplacians": training(laplacian),
    }
