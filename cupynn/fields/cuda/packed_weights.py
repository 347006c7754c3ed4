"""A copy of a network's matrices as blocks of operands, made anew by each pass."""

from __future__ import annotations

from cupynn.fields.cuda.features import BLOCK
from cupynn.fields.cuda.signature import Signature
from cupynn.fields.cuda.source import Source
from cupynn.runtime.device import Memory, Queue
from cupynn.runtime.kernel import Kernel, ceil_div, round_up

THREADS = 128
BLOCKS_FOR_A_WARP = 4


class PackedWeights:
    """With `step` it is for the fused kernel, and no group of rows of blocks straddles two steps of that size."""

    def __init__(self, signature: Signature, step: int | None = None) -> None:
        self.signature, self.step = signature, step
        self.matrices: list[tuple[int, ...]] = []
        self.blocks = self.largest = 0
        self._kernel: Kernel | None = None

    def add(self, offset: int, rows: int, columns: int, transposed: bool = False, group: int = 1) -> int:
        """Takes a row-major matrix at `offset` among the parameters. Returns where it will be, in bytes."""
        shape = (columns, rows, 1, columns) if transposed else (rows, columns, columns, 1)
        pitch = max(1, ceil_div(shape[1], BLOCK))
        if self.step:
            pitch = 1 << (pitch - 1).bit_length()
        first = round_up(self.blocks, group * pitch if self.step else 1)
        self.matrices.append((*shape, pitch, offset, first))
        self.blocks = first + max(1, ceil_div(shape[0], BLOCK)) * pitch
        self.largest = max(self.largest, self.blocks - first)
        return first * self._block_bytes

    @property
    def _block_bytes(self) -> int:
        return BLOCK * BLOCK * self.signature.operand_bytes

    def pack(self, queue: Queue, params: list[int]) -> list[Memory | None]:
        """The copy of each part."""
        if self._kernel is None:
            source = Source(self.signature)
            source.include("fields/mlp/layer_shape.cuh")
            source.define(GRID=bool(self.step))
            source.table("StoredMatrix", "MATRICES", self.matrices)
            self._kernel = source.kernel("mlp/pack_weights.cu", "pack_weights", THREADS)
        shape = (round_up(self.blocks, self.step or 1) * self._block_bytes,)
        allocate = queue.zeros if self.step else queue.empty  # Steps are copied whole, gaps included.
        copies = [allocate(shape, "uint8") if part in self.signature.params else None for part in range(len(params))]
        blocks = ceil_div(32 * self.largest, BLOCKS_FOR_A_WARP * THREADS), len(self.matrices), len(params)
        queue.launch(self._kernel, blocks, *params, *[0 if copy is None else queue.address(copy) for copy in copies])
        return copies
