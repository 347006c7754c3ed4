"""Launches the product that turns stored deltas and inputs into a matrix's gradient."""

from __future__ import annotations

from typing import NamedTuple

from cupynn.fields.cuda.chunk import Arguments, Chunk
from cupynn.fields.cuda.features import BLOCK, SCALE_BYTES
from cupynn.fields.cuda.signature import Signature
from cupynn.fields.cuda.source import Source
from cupynn.fields.model import Activation
from cupynn.runtime.kernel import Kernel, ceil_div

WARPS = 4
BLOCKS_PER_MULTIPROCESSOR = 2
LEAST_TILES = 16  # For a block; fewer would spend more on the closing atomics than on the product.


class Blocks(NamedTuple):
    """A matrix in scratch memory, `width` blocks wide."""

    place: int
    width: int

    def arguments(self, chunk: Chunk) -> Arguments:
        """BlockMatrix."""
        return [chunk.scratch(self.place), self.width]


def pipeline_stages(signature: Signature, stage_bytes: int, blocks: int) -> int:
    """Up to four, in the shared memory that each of `blocks` blocks has; but two matter more than a second block."""
    available = signature.limits.shared_bytes - 1024 * blocks
    return min(4, max(available // blocks // stage_bytes, min(2, available // stage_bytes)))


class _Tiling(NamedTuple):
    kernel: Kernel
    height: int  # Of a block's region, in blocks.
    width: int


class WeightGradient:
    def __init__(self, signature: Signature, term_scales: int) -> None:
        self.signature, self.term_scales = signature, term_scales
        self.tilings: dict[tuple[int, int], _Tiling] = {}

    def _tiling(self, height: int, width: int) -> _Tiling:
        signature = self.signature
        side = 2 if signature.operand == "float64" else 4  # Fills 128 registers.
        own_height, own_width = (side if size > side else 2 if size > 2 else 1 for size in (height, width))
        block_bytes = BLOCK * BLOCK * signature.operand_bytes
        terms = 2 if signature.scaled else 1
        stage_bytes = terms * (2 * (own_height + own_width) * block_bytes + BLOCK * SCALE_BYTES)
        stages = pipeline_stages(signature, stage_bytes, BLOCKS_PER_MULTIPROCESSOR)
        source = Source(signature)
        source.activation("Activation", Activation("None"))
        source.define(HEIGHT=own_height, WIDTH=own_width, WARPS_ACROSS=2, TERMS_PER_STEP=terms)
        source.define(STAGES=stages, MIN_BLOCKS=BLOCKS_PER_MULTIPROCESSOR)
        kernel = source.kernel("mlp/weight_gradient.cu", "weight_gradient", 32 * WARPS, stages * stage_bytes + 16)
        return _Tiling(kernel, 2 * own_height, 2 * own_width)

    def add(
        self,
        chunk: Chunk,
        dparams: list[int],
        deltas: Blocks,
        inputs: Blocks,
        rows: int,
        columns: int,
        weights: int,
        bias: int | None,
    ) -> None:
        """Adds to the `rows` x `columns` matrix at the offset `weights`, in each part of `dparams` that is not null."""
        signature, key = self.signature, (deltas.width, inputs.width)
        tiling = self.tilings.get(key) or self.tilings.setdefault(key, self._tiling(*key))
        regions = ceil_div(deltas.width, tiling.height) * ceil_div(inputs.width, tiling.width)
        tiles = ceil_div(chunk.rows, BLOCK)
        shares = max(1, BLOCKS_PER_MULTIPROCESSOR * signature.limits.multiprocessors // regions)
        tiles_per_share = max(LEAST_TILES, ceil_div(tiles, shares))
        sources = deltas.arguments(chunk) + inputs.arguments(chunk) + chunk.row_values(self.term_scales)
        for part, gradient in enumerate(dparams):
            if gradient:
                bias_address = 0 if bias is None else gradient + bias * signature.real_bytes
                target = gradient + weights * signature.real_bytes, bias_address, rows, columns
                blocks = regions, ceil_div(tiles, tiles_per_share)
                chunk.queue.launch(tiling.kernel, blocks, *sources, tiles, tiles_per_share, part, *target)
