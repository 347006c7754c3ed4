"""A copy of a network's matrices as blocks of operands, made anew by each pass."""

from __future__ import annotations

from cupynn.fields.cuda.signature import BLOCK, Signature
from cupynn.fields.cuda.source import Source
from cupynn.runtime.device import Queue
from cupynn.runtime.kernel import ceil_div

THREADS = 128
BLOCKS_FOR_A_WARP = 4


class PackedWeights:
    """With `step` it is for the fused kernel, and no group of rows of blocks straddles two steps of that size.

    Add every matrix, and then call `finish`.
    """

    def __init__(self, signature: Signature, step: int | None = None) -> None:
        self.signature, self.step = signature, step
        self.matrices: list[tuple[int, ...]] = []
        self.blocks = self.largest = 0

    def add(self, offset: int, rows: int, columns: int, transposed: bool = False, group: int = 1) -> int:
        """Takes a row-major matrix at `offset` among the parameters. Returns where it will be, in bytes."""
        shape = (columns, rows, 1, columns) if transposed else (rows, columns, columns, 1)
        pitch = max(1, ceil_div(shape[1], BLOCK))
        if self.step:
            pitch = 1 << (pitch - 1).bit_length()
        self._pad_to(group * pitch if self.step else 1)
        first = self.blocks
        self.matrices.append((*shape, pitch, offset, first))
        self.blocks = first + max(1, ceil_div(shape[0], BLOCK)) * pitch
        self.largest = max(self.largest, self.blocks - first)
        return first * self.signature.block_bytes

    def _pad_to(self, multiple: int) -> None:
        """With an empty matrix, since steps are copied whole."""
        if gap := -self.blocks % multiple:
            self.matrices.append((0, 0, 0, 0, gap, 0, self.blocks))
            self.blocks += gap

    def finish(self) -> PackedWeights:
        self._pad_to(self.step or 1)
        self.part_bytes = self.blocks * self.signature.block_bytes
        self.bytes = self.part_bytes * len(self.signature.params)
        source = Source(self.signature)
        source.include("fields/mlp/layer_shape.cuh")
        source.define(GRID=bool(self.step))
        source.table("StoredMatrix", "MATRICES", self.matrices)
        self.kernel = source.kernel("mlp/pack_weights.cu", "pack_weights", THREADS)
        return self

    def pack(self, queue: Queue, params: list[int], address: int) -> list[int]:
        """Fills `self.bytes` bytes from `address`. Returns where each part is."""
        present = self.signature.params
        parts = [address + present.index(i) * self.part_bytes if i in present else 0 for i in range(len(params))]
        blocks = ceil_div(32 * self.largest, BLOCKS_FOR_A_WARP * THREADS), len(self.matrices), len(params)
        queue.launch(self.kernel, blocks, *params, *parts)
        return parts
