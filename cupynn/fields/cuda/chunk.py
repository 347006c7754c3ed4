"""The arrays of a pass as kernel arguments, for a run of rows small enough to keep scratch memory bounded.

Each method that returns a list gives the members of the struct that its docstring names.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from cupynn.fields.calculus.numbers import Number
from cupynn.fields.cuda.variant import ITEM_BYTES, Variant
from cupynn.runtime.device import Memory, Queue

Arguments = list[int | float]


Strided = tuple[int, ...]  # An address, a row stride and a column stride.
ABSENT: Strided = ()


class Gradient(NamedTuple):
    """Where a network adds its gradient: an address for each part, and the elements between adders' own copies."""

    parts: list[int]
    stride: int = 0


def addresses(queue: Queue, number: Number[Memory]) -> list[int]:
    return [0 if part is None else queue.address(part) for part in number]


def spread(size: int, parts: Sequence[int], values: Sequence[Memory]) -> list[Memory | None]:
    """The number whose listed parts are `values`."""
    number: list[Memory | None] = [None] * size
    for part, value in zip(parts, values, strict=True):
        number[part] = value
    return number


class ScratchLayout:
    """Buffers whose sizes are proportional to the number of rows, in one allocation."""

    def __init__(self) -> None:
        self.bytes_per_row = 0

    def reserve(self, bytes_per_row: int) -> int:
        """The new buffer's place, for `Chunk.scratch`."""
        self.bytes_per_row += bytes_per_row
        return self.bytes_per_row - bytes_per_row


@dataclass
class Chunk:
    queue: Queue
    variant: Variant
    whole_batch: int
    capacity: int  # The rows that scratch has room for.
    scratch_address: int
    x_parts: Sequence[Strided]
    g_parts: Sequence[Strided]  # For a named loss: its target and pdf.
    params: list[int]
    y_parts: list[int]
    dx_parts: list[int]
    dparams: list[int]
    max_level: int
    loss_total: int
    residual: int  # Planes of the whole batch's real features, used in place of scratch; or 0.
    first_row: int = 0
    rows: int = 0

    def scratch(self, place: int) -> int:
        return self.scratch_address + place * self.capacity

    def row_values(self, place: int) -> Arguments:
        """RowValues."""
        return [self.scratch(place), self.capacity]

    def x(self) -> Arguments:
        """InputMatrix."""
        return self._inputs(self.x_parts, self.variant.real_bytes)

    def real_x(self) -> Arguments:
        """Matrix."""
        return self._inputs(self.x_parts[:1], self.variant.real_bytes)

    def encoding(self, first_level: int = 0) -> Arguments:
        """EncodingArguments."""
        batch = self.rows, self.first_row, self.whole_batch
        return [*self.x(), *self.params, self.max_level, *batch, first_level]

    def y(self) -> Arguments:
        """OutputMatrix."""
        return self._outputs(self.y_parts, self.variant.model.n_outputs * ITEM_BYTES[self.variant.output])

    def dx(self) -> Arguments:
        """OutputMatrix."""
        return self._outputs(self.dx_parts, self.variant.model.n_inputs * self.variant.real_bytes)

    def cotangents(self) -> Arguments:
        """Cotangents."""
        variant = self.variant
        if variant.request.loss is None:
            return self._inputs(self.g_parts, ITEM_BYTES[variant.output])
        share = 1 / (self.whole_batch * variant.model.n_outputs)
        return [*self._inputs(self.g_parts, variant.real_bytes), self.loss_total, share]

    def _inputs(self, parts: Sequence[Strided], item_bytes: int) -> Arguments:
        arguments: Arguments = []
        for part in parts:
            address, row_stride, column_stride = part or (0, 0, 0)
            arguments += (address + self.first_row * row_stride * item_bytes, row_stride, column_stride)
        return arguments

    def _outputs(self, parts: list[int], row_bytes: int) -> Arguments:
        return [address and address + self.first_row * row_bytes for address in parts]
