"""A copy of a network's matrices as blocks of operands, made anew by each pass."""

from __future__ import annotations

from cupynn.fields.cuda.chunk import by_part
from cupynn.fields.cuda.source import FieldSource
from cupynn.fields.cuda.variant import BLOCK, Variant
from cupynn.fields.spec.model import Layer
from cupynn.runtime.device import Queue
from cupynn.runtime.kernel import ceil_div, power_of_two_from

THREADS = 128
BLOCKS_FOR_A_WARP = 4


def _shape(rows: int, columns: int, transposed: bool) -> tuple[int, int, int, int]:
    """Rows, columns, and their strides."""
    return (columns, rows, 1, columns) if transposed else (rows, columns, columns, 1)


class PackedWeights:
    """With `step` it is for the fused kernel, and no panel straddles two steps of that size.

    Add every matrix, and then call `finish`. Each is row-major, at `offset` among the parameters.
    """

    def __init__(self, variant: Variant, step: int | None = None) -> None:
        self.variant, self.step = variant, step
        self.matrices: list[tuple[int, ...]] = []
        self.blocks = self.largest = 0

    def add(self, offset: int, rows: int, columns: int, transposed: bool) -> int:
        """Returns where the matrix will be, in bytes."""
        shape, first = _shape(rows, columns, transposed), self.blocks
        down, pitch = (max(1, ceil_div(count, BLOCK)) for count in shape[:2])
        self._append(shape, down * pitch, (1, pitch, 1), offset)
        return first * self.variant.block_bytes

    def add_in_panels(self, layer: Layer, transposed: bool, size: tuple[int, int], panel: tuple[int, int]) -> None:
        """`size` and `panel` are blocks of results and of operands, in all and at a time."""
        down, across = ceil_div(size[0], panel[0]), ceil_div(size[1], panel[1])
        height, pitch = map(power_of_two_from, panel)
        self._pad_to(height * pitch)
        shape = _shape(layer.n_out, layer.n_in, transposed)
        self._append(shape, down * across * height * pitch, (height, pitch, across), layer.weights)

    def _append(self, shape: tuple[int, ...], blocks: int, panels: tuple[int, int, int], offset: int) -> None:
        """A StoredMatrix."""
        self.matrices.append((*shape, blocks, *panels, offset, self.blocks))
        self.blocks, self.largest = self.blocks + blocks, max(self.largest, blocks)

    def _pad_to(self, multiple: int) -> None:
        """With an empty matrix, since steps are copied whole."""
        if gap := -self.blocks % multiple:
            self._append((0, 0, 0, 0), gap, (1, gap, 1), 0)

    def finish(self) -> PackedWeights:
        self._pad_to(self.step or 1)
        self.part_bytes = self.blocks * self.variant.block_bytes
        self.bytes = self.part_bytes * len(self.variant.request.params)
        source = FieldSource(self.variant)
        source.include("fields/mlp/layer_shape.cuh")
        source.define(GRID=bool(self.step))
        source.table("StoredMatrix", "MATRICES", self.matrices)
        self.kernel = source.kernel("mlp/weights/pack_weights.cu", "pack_weights", THREADS)
        return self

    def pack(self, queue: Queue, params: list[int], address: int) -> list[int]:
        """Fills `self.bytes` bytes from `address`. Returns where each part is."""
        present = self.variant.request.params
        parts = [address + present.index(i) * self.part_bytes if i in present else 0 for i in range(len(params))]
        blocks = ceil_div(32 * self.largest, BLOCKS_FOR_A_WARP * THREADS), len(self.matrices), len(params)
        queue.launch(self.kernel, blocks, parameters=by_part(params), blocks=by_part(parts))
        return parts
