"""Warns once for each field whose grid gets points outside its domain, where it aliases."""

from __future__ import annotations

import sys
from collections.abc import Iterable, Iterator
from functools import cache
from types import FrameType

import numpy as np

from cupynn.autodiff.array import Array
from cupynn.autodiff.lazy import fusion
from cupynn.autodiff.tape import innermost
from cupynn.common.notices import Notices
from cupynn.fields.encodings.grid.encoding import Grid
from cupynn.fields.spec.model import Model
from cupynn.runtime import notes
from cupynn.runtime.device import Gpu, Shape
from cupynn.runtime.kernel import Kernel, c_type
from cupynn.runtime.transfers import THREADS, striding_blocks

MARGIN = 0.02  # Of a side. Finite differences and jitter reach a little way out on purpose.
MOST_SHAPES = 16
_OWN_PROGRAMS = "cupynn.apps.", "cupynn.selfcheck."  # Their users do not choose the points.
_BENCHMARKS = "cupynn.apps.bench."  # They are watched, since a shape that was never looked at takes the long way.

Interval = tuple[int, float, float]  # An input, and its lowest and highest value.


class Watch:
    """On the CPU it sees every call. On a GPU it sees the first of each shape, which has a plan to make anyway."""

    def __init__(self, model: Model, inputs: list[int]) -> None:
        self.model, self.inputs, self.notices = model, inputs, Notices()
        self.shapes: list[Shape] = []  # Those that need no other look. An unknown size could not be sought in a set.

    @property
    def has_seen_enough(self) -> bool:
        return len(self.shapes) >= MOST_SHAPES

    def inspect(self, x: Array) -> None:
        device, n_inputs = x.device, self.model.n_inputs
        if self.has_seen_enough or x.shape[-1:] != (n_inputs,):
            return
        if (isinstance(device, Gpu) and device.capturing) or notes.thread.notes or _is_own_call():
            return
        is_exempt = self.notices.given or not x.size
        if is_exempt or isinstance(device, Gpu):
            self.shapes.append(x.shape)
        if not is_exempt:
            fusion.read_later(search(innermost(x).reshape(-1, n_inputs), self._intervals()), self._report)

    def _intervals(self) -> Iterator[Interval]:
        bounds = self.model.bounds
        for axis in self.inputs:
            low, high = (bounds.low[axis], bounds.high[axis]) if bounds else (0.0, 1.0)
            yield axis, low - MARGIN * (high - low), high + MARGIN * (high - low)

    def _report(self, found: np.ndarray) -> None:
        if not found:
            return
        if bounds := self.model.bounds:
            domain, advice = f"its bounds, {bounds.corners}", "widen the bounds"
        else:
            domain, advice = "the unit cube", "give the field its domain with bounds=(low, high)"
        self.notices.warn(
            "strays",
            f"this field got points outside {domain}. Its grid aliases there: such points share their parameters with "
            f"points inside. Keep the points inside, or {advice}",
        )


def watch_for(model: Model) -> Watch | None:
    """None for a field without a grid."""
    grids = [leaf for leaf in model.trainable if isinstance(leaf, Grid)]
    inputs = sorted({grid.begin + axis for grid in grids for axis in range(grid.n_dims)})
    return Watch(model, inputs) if inputs else None


def search(points: Array, intervals: Iterable[Interval]) -> Array:
    """One int32: whether any row of `points` is outside any of the intervals.

    It has a kernel of its own, since array operations would compile again for some sizes and strides.
    """
    device, rows = points.device, points.memory
    found = device.zeros((1,), np.int32)
    for axis, low, high in intervals:
        if not isinstance(device, Gpu):
            found |= ((rows[:, axis] < low) | (rows[:, axis] > high)).any()
            continue
        row_stride, column_stride = device.strides(rows)
        device.launch(
            _kernel(points.dtype),
            striding_blocks(device, len(points)),
            column=device.address(rows) + axis * column_stride * rows.itemsize,
            stride=row_stride,
            rows=len(points),
            low=low,
            high=high,
            found=device.address(found),
        )
    return Array(found, device)


@cache
def _kernel(dtype: np.dtype) -> Kernel:
    return Kernel("fields/strays.cu", "find_strays", f"using Real = {c_type(dtype)};", THREADS)


def _is_own_call() -> bool:
    frame: FrameType | None = sys._getframe()
    while frame:
        if (name := frame.f_globals.get("__name__", "")).startswith(_OWN_PROGRAMS):
            return not name.startswith(_BENCHMARKS)
        frame = frame.f_back
    return False
