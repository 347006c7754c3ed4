"""The arrays of a pass as kernel arguments, for a run of rows small enough to keep scratch memory bounded.

Each method that returns a `Struct` gives the C++ struct that its docstring names.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from cupynn.fields.cuda.variant import ITEM_BYTES, Variant
from cupynn.runtime.arguments import Struct
from cupynn.runtime.device import Memory, Queue

Strided = tuple[int, ...]  # An address, a row stride and a column stride.
ABSENT: Strided = ()


class Gradient(NamedTuple):
    """Where a network adds its gradient: an address for each part, and the elements between adders' own copies."""

    parts: list[int]
    stride: int = 0

    def copies(self, part: int) -> Struct:
        """GradientCopies."""
        return Struct(first=self.parts[part], stride=self.stride)


def by_part(members: Iterable[Any]) -> Struct:
    """Parts."""
    return Struct(at=list(members))


def matrix(part: Strided, first_row: int = 0, item_bytes: int = 0) -> Struct:
    """Matrix."""
    address, row_stride, column_stride = part or (0, 0, 0)
    return Struct(
        data=address + first_row * row_stride * item_bytes, row_stride=row_stride, column_stride=column_stride
    )


def spread(size: int, parts: Sequence[int], values: Sequence[Memory]) -> list[Memory | None]:
    """The number whose listed parts are `values`."""
    number: list[Memory | None] = [None] * size
    for part, value in zip(parts, values, strict=True):
        number[part] = value
    return number


def runs(batch: int, capacity: int) -> Iterator[tuple[int, int]]:
    """The first row of each chunk, and its number of rows. `range` would not take the unknowns of a formula."""
    first_row = 0
    while first_row < batch:
        yield first_row, min(capacity, batch - first_row)
        first_row += capacity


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
    count: int
    tally: int
    residual: int  # ColumnPairs of the whole batch's real features and any Jacobian, in place of scratch; or 0.
    first_row: int = 0
    rows: int = 0

    def scratch(self, place: int) -> int:
        return self.scratch_address + place * self.capacity

    def counted_rows(self) -> Struct:
        """ChunkRows."""
        return Struct(first=self.first_row, most=self.rows, count=self.count)

    def row_values(self, place: int) -> Struct:
        """RowValues."""
        return Struct(values=self.scratch(place), rows=self.capacity)

    def column_pairs(self, place: int) -> Struct:
        """ColumnPairs."""
        return Struct(pairs=self.scratch(place), rows=self.capacity)

    def x(self) -> Struct:
        """InputMatrix."""
        return self._inputs(self.x_parts, self.variant.real_bytes)

    def real_x(self) -> Struct:
        """Matrix."""
        return matrix(self.x_parts[0], self.first_row, self.variant.real_bytes)

    def encoding(self, first_level: int = 0, jacobian: Struct | None = None) -> Struct:
        """EncodingArguments."""
        return Struct(
            x=self.x(),
            parameters=Struct(parts=by_part(self.params)),
            max_level=self.max_level + self.first_row * self.variant.real_bytes * self.variant.request.levels_by_row,
            rows=self.counted_rows(),
            whole_batch=self.whole_batch,
            first_level=first_level,
            jacobian=jacobian or Struct(pairs=0, rows=0),
        )

    def float_sums(self) -> Struct:
        """FloatSums::Arguments."""
        return Struct(gradient=by_part(self.dparams), alarm=self.tally + self.variant.real_bytes)

    def y(self) -> Struct:
        """OutputMatrix."""
        return self._outputs(self.y_parts, self.variant.model.n_outputs * ITEM_BYTES[self.variant.output])

    def dx(self) -> Struct:
        """OutputMatrix."""
        return self._outputs(self.dx_parts, self.variant.model.n_inputs * self.variant.real_bytes)

    def g(self) -> Struct:
        """InputMatrix."""
        return self._inputs(self.g_parts, ITEM_BYTES[self.variant.output])

    def outputs(self) -> Struct:
        """Outputs."""
        if self.variant.request.loss is None:
            return Struct(y=self.y(), cotangents=Struct(g=self.g()))
        target, pdf = (matrix(part, self.first_row, self.variant.real_bytes) for part in self.g_parts)
        share = 1 / (self.whole_batch * self.variant.model.n_outputs)
        return Struct(y=self.y(), cotangents=Struct(target=target, pdf=pdf, total=self.tally, share=share))

    def _inputs(self, parts: Sequence[Strided], item_bytes: int) -> Struct:
        return Struct(parts=by_part([matrix(part, self.first_row, item_bytes) for part in parts]))

    def _outputs(self, parts: list[int], row_bytes: int) -> Struct:
        return Struct(parts=by_part([address and address + self.first_row * row_bytes for address in parts]))
