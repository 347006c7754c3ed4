"""The request for gradients that have the same bits on every run, and the one array operation that must heed it.

Reductions and products always add in a fixed order. Adding at indices uses atomics, whose order varies.
"""

from __future__ import annotations

import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import numpy as np

from cupynn.autodiff import dtypes
from cupynn.autodiff.array import Array
from cupynn.autodiff.lazy import fusion
from cupynn.autodiff.lazy.expressions import SUM
from cupynn.autodiff.ops import elementwise
from cupynn.runtime.device import Gpu, Memory

_SMALLEST_UNIT = float(np.finfo(np.float64).tiny)


class _Thread(threading.local):
    requested = False


_thread = _Thread()


def requested() -> bool:
    return _thread.requested


@contextmanager
def request(wanted: bool) -> Iterator[None]:
    """If `wanted`, every gradient that this thread computes in the block is deterministic."""
    before = _thread.requested
    try:
        _thread.requested = before or wanted
        yield
    finally:
        _thread.requested = before


def scatter_add(target: Memory, values: Array, indices: Sequence[Array]) -> None:
    """`fusion.scatter_add`, but on request in 64-bit fixed point: integer sums do not depend on their order."""
    if _thread.requested and isinstance(values.device, Gpu):
        with fusion.deferred():
            _add_in_fixed_point(target, values.astype(dtypes.FLOAT64), indices)
    else:
        fusion.scatter_add(target, values, indices)


def _add_in_fixed_point(target: Memory, values: Array, indices: Sequence[Array]) -> None:
    """No sum can exceed the total size of the values. If that is not finite, neither is any result."""
    total = fusion.reduce(SUM, abs(values), tuple(range(values.ndim)), dtypes.FLOAT64)
    unit = total * 2.0**-61 + _SMALLEST_UNIT
    sums = values.device.zeros(target.shape, dtypes.INT64)
    fusion.scatter_add(sums, elementwise.round(values / unit).astype(dtypes.INT64), indices)
    fusion.add_to(target, Array(sums, values.device).astype(dtypes.FLOAT64) * unit)
