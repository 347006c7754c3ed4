"""Hands a pass to the back end of its device."""

from __future__ import annotations

from cupynn.fields import cuda, reference
from cupynn.fields.call import Operands, Pass, Results
from cupynn.runtime.device import Queue


def run(queue: Queue | None, pass_: Pass, operands: Operands) -> Results:
    """With the kernels on `queue`, or with NumPy if there is none."""
    if queue is None:
        return reference.run(pass_, operands)
    return cuda.run(queue, pass_, operands)
