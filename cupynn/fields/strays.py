"""Warns once for each field whose grid gets points outside its domain, where it aliases."""

from __future__ import annotations

import sys
from collections.abc import Iterator
from functools import cache
from types import FrameType

import numpy as np

from cupynn.autodiff.array import Array
from cupynn.autodiff.lazy import fusion
from cupynn.autodiff.tape import innermost
from cupynn.common.notices import Notices
from cupynn.fields.encodings.grid.encoding import Grid
from cupynn.fields.spec.model import Model
from cupynn.runtime.device import Gpu, Memory, Shape
from cupynn.runtime.kernel import Kernel, c_type
from cupynn.runtime.transfers import THREADS, striding_blocks

MARGIN = 0.02  # Of a side. Finite differences and jitter reach a little way out on purpose.
MOST_SHAPES = 16
_OWN_PROGRAMS = "cupynn.apps.", "cupynn.selfcheck."  # Their users do not choose the points.


class Watch:
    """On the CPU it sees every call. On a GPU it sees the first of each shape, which has a plan to make anyway."""

    def __init__(self, model: Model, inputs: list[int]) -> None:
        self.model, self.inputs, self.notices = model, inputs, Notices()
        self.shapes: set[Shape] = set()  # Those that need no other look.

    def inspect(self, x: Array) -> None:
        if self.notices.given or len(self.shapes) >= MOST_SHAPES or x.shape[-1:] != (self.model.n_inputs,):
            return
        points, device = innermost(x), x.device
        if not points.size or _is_own_call():
            self.shapes.add(x.shape)
        elif not isinstance(device, Gpu):
            columns = ((points.memory[..., axis], low, high) for axis, low, high in self._intervals())
            self._report(any(((column < low) | (column > high)).any() for column, low, high in columns))
        elif not device.capturing:
            self.shapes.add(x.shape)
            fusion.read_later(self._search(device, points.reshape(-1, x.shape[-1]).memory), self._report)

    def _intervals(self) -> Iterator[tuple[int, float, float]]:
        bounds = self.model.bounds
        for axis in self.inputs:
            low, high = (bounds.low[axis], bounds.high[axis]) if bounds else (0.0, 1.0)
            yield axis, low - MARGIN * (high - low), high + MARGIN * (high - low)

    def _search(self, gpu: Gpu, rows: Memory) -> Array:
        """It has a kernel of its own, since array operations would compile again for some sizes and strides."""
        found, (row_stride, column_stride) = gpu.zeros((1,), np.int32), gpu.strides(rows)
        for axis, low, high in self._intervals():
            gpu.launch(
                _kernel(self.model.dtype),
                striding_blocks(gpu, len(rows)),
                column=gpu.address(rows) + axis * column_stride * rows.itemsize,
                stride=row_stride,
                rows=len(rows),
                low=low,
                high=high,
                found=gpu.address(found),
            )
        return Array(found, gpu)

    def _report(self, found: np.ndarray | bool) -> None:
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


@cache
def _kernel(dtype: str) -> Kernel:
    return Kernel("fields/strays.cu", "find_strays", f"using Real = {c_type(dtype)};", THREADS)


def _is_own_call() -> bool:
    frame: FrameType | None = sys._getframe()
    while frame and not frame.f_globals.get("__name__", "").startswith(_OWN_PROGRAMS):
        frame = frame.f_back
    return frame is not None
