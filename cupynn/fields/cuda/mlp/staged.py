"""A forward pass in one launch, whose warps encode their own rows: see staged_inputs.cuh."""

from __future__ import annotations

from dataclasses import replace

from cupynn.fields.cuda.chunk import Chunk, ScratchLayout
from cupynn.fields.cuda.encoding.source import declare_sample
from cupynn.fields.cuda.mlp.fused import FusedNetwork
from cupynn.fields.cuda.mlp.paths import in_largest_blocks
from cupynn.fields.cuda.source import FieldSource
from cupynn.fields.encodings.composite import side_by_side
from cupynn.fields.encodings.grid.encoding import Grid
from cupynn.runtime.arguments import Struct

L2_SHARE = 0.5  # For all the tables, since every warp reads every level.
FEW_ROWS = 2**15  # They touch too little of any table for that to matter.
SECTOR_BYTES = 32  # What a read brings into L2.
# L1 is what shared memory leaves, and each read in flight takes a line of it. A block that leaves it too small reads a
# grid half as fast, so it must stay this far below the largest block.
L1_BYTES = 36 * 1024
HOST_BOUND_ROWS = 2**12  # For so few, a second launch costs the host more than that.
LEAST_WARPS = 8  # On a multiprocessor.
# That a row reads, over all the grids. More would take too long to compile, and a loop over the levels has too few
# loads in flight to beat the encoding's own kernel.
MOST_LEVELS, MOST_VALUES = 32, 1024


class StagedNetwork(FusedNetwork):
    def suits(self, rows: int) -> bool:
        """Wherever the encoding's own kernel gains nothing from all of L1, or from a few levels at a time in L2."""
        model, l2_bytes = self.variant.model, self.variant.limits.l2_bytes
        if model.trainable and self.shape.shared_bytes > self.variant.limits.shared_bytes - L1_BYTES:
            return rows <= HOST_BOUND_ROWS
        if rows <= FEW_ROWS or model.n_table_values * self.variant.real_bytes <= L2_SHARE * l2_bytes:
            return True
        size, corners = max((table.size, grid.corners) for grid in model.trainable for table in grid.tables)
        largest = size * self.variant.real_bytes
        return largest > min(l2_bytes, 2 * rows * corners * SECTOR_BYTES)  # It does not fit, or little is read twice.

    def _declare_inputs(self, source: FieldSource) -> str:
        model = self.variant.model
        declare_sample(source, max(leaf.lanes for leaf in model.encoding.leaves()))
        source.alias(Encoding=model.encoding.cuda_type(source))
        source.define(SLICES=max(model.n_levels, 1))
        source.include("fields/mlp/fused/staged_inputs.cuh")
        return "StagedInputs"

    def _input_arguments(self, chunk: Chunk) -> Struct:
        return Struct(encoding=chunk.encoding())


def staged_network(plain: FusedNetwork) -> StagedNetwork | None:
    """None unless the pass gives only values, in 16 bits, from encodings side by side whose only tables are grids'."""
    variant = plain.variant
    if variant.backward or variant.parts > 1 or not variant.scaled or variant.request.levels_by_row or plain.direct:
        return None
    encoding = variant.model.encoding
    children = side_by_side(encoding)
    if not encoding.width or children != tuple(encoding.leaves()):
        return None
    grids = variant.model.trainable
    if not all(isinstance(each, Grid) for each in grids) or sum(len(grid.tables) for grid in grids) > MOST_LEVELS:
        return None
    if sum(grid.corners * grid.width for grid in grids) > MOST_VALUES:
        return None
    # A warp encodes 32 rows at a time, or 16 where a grid gives each row two lanes.
    shapes = [replace(plain.shape, stages_inputs=True, row_tiles=tiles) for tiles in ((1,) if grids else (2, 1))]
    shape = next((each for each in map(in_largest_blocks, shapes) if each.has_teams and each.fits(LEAST_WARPS)), None)
    return StagedNetwork(plain.network, shape, ScratchLayout()) if shape else None
