"""Shapes and launches the tiled product of `layer.cu`."""

from __future__ import annotations

from cupynn.fields.cuda.chunk import Chunk
from cupynn.fields.cuda.mlp.weight_gradient import pipeline_stages
from cupynn.fields.cuda.source import FieldSource
from cupynn.fields.cuda.variant import BLOCK, Variant, mask
from cupynn.fields.spec.model import Activation
from cupynn.runtime.arguments import Struct
from cupynn.runtime.kernel import ceil_div

WARPS = 4
BLOCKS_PER_MULTIPROCESSOR = 2


def _power_of_two_within(limit: int) -> int:
    return 1 << max(limit, 1).bit_length() - 1


def _tiling(variant: Variant, width: int) -> tuple[int, int, int]:
    """A warp's row tiles and columns, and the warps across a block."""
    own_blocks = 8 if variant.operand == "float64" else 16  # The sums fill 128 registers.
    if variant.parts > 2 and not variant.scaled:  # Compiling the unrolled epilogue of a large type takes long.
        own_blocks //= 2
    if variant.limits.capability < 80 and not variant.scaled:  # So does compiling Turing's shuffles.
        own_blocks = 4
    row_tiles = _power_of_two_within(own_blocks // 4 // variant.parts)
    slabs = row_tiles * variant.parts
    columns = min(_power_of_two_within(own_blocks // slabs), _power_of_two_within(2 * width - 1))
    # The parts of a single tile can fill a stage: those of a large type, or of a smaller one on a small card.
    if slabs > 8 or WARPS * slabs * variant.block_bytes >= variant.limits.shared_bytes:
        return row_tiles, columns, WARPS
    return row_tiles, columns, min(_power_of_two_within(2 * ceil_div(width, columns) - 1), 2)


class LayerProduct:
    """Gives a result `width` blocks wide to an epilogue of `layered/epilogues.cuh`."""

    def __init__(self, variant: Variant, epilogue: str, width: int, activation: Activation) -> None:
        self.width = width
        warpgroups = variant.has_warpgroups and variant.has_room and variant.parts <= 2 and width > 4
        row_tiles, columns, warps_across = (2 // variant.parts, 8, 1) if warpgroups else _tiling(variant, width)
        self.block_rows = WARPS // warps_across * row_tiles * BLOCK
        self.block_columns = warps_across * columns

        depth_per_step = 4 if warpgroups else 2 if variant.scaled else 1
        stage_blocks = (self.block_rows // BLOCK * variant.parts + self.block_columns) * depth_per_step
        stage_bytes = stage_blocks * variant.block_bytes
        stages = pipeline_stages(variant, stage_bytes, BLOCKS_PER_MULTIPROCESSOR)

        source = FieldSource(variant)
        source.define(ROW_TILES=row_tiles, COLUMNS=columns, WARPS_ACROSS=warps_across, DEPTH_PER_STEP=depth_per_step)
        source.define(STAGES=stages, MIN_BLOCKS=BLOCKS_PER_MULTIPROCESSOR, PARAMETER_PARTS=mask(variant.request.params))
        source.define(WARPGROUPS=warpgroups)
        source.scales(activation)
        source.coordinates()
        source.include("fields/mlp/layered/epilogues.cuh")
        source.alias(Epilogue=epilogue)
        self.kernel = source.kernel("mlp/layered/layer.cu", "layer", 32 * WARPS, stages * stage_bytes, warpgroups)

    def launch(self, chunk: Chunk, rows: int, products: list[Struct], epilogue: Struct) -> None:
        blocks = rows // self.block_rows * ceil_div(self.width, self.block_columns)
        chunk.queue.launch(
            self.kernel, blocks, products=products, rows=chunk.counted_rows(), width=self.width, epilogue=epilogue
        )
