"""Launches an encoding's kernels."""

from __future__ import annotations

from cupynn.fields.cuda.chunk import Arguments, Chunk
from cupynn.fields.cuda.encoding_source import encoding_type
from cupynn.fields.cuda.features import FeatureBuffers, feature_count, wants_table_gradient
from cupynn.fields.cuda.signature import Signature, mask
from cupynn.fields.cuda.source import Source
from cupynn.fields.model import Constant, Encoding, Grid, leaves
from cupynn.runtime.kernel import Kernel, c_type, ceil_div

THREADS = 256
ALL_LEVELS = 1 << 16
L2_SHARE = 1 / 3  # For the tables of one slice. Hopper's L2 is two halves that each keep a copy.
BLOCKS_TO_FILL = 8  # On each multiprocessor.


class EncodingKernels:
    """With `buffers`, the encoding feeds a network. Without, it reads g and writes y."""

    def __init__(self, signature: Signature, buffers: FeatureBuffers | None) -> None:
        self.signature, self.buffers = signature, buffers
        self.encoding: Encoding = signature.model.encoding
        if buffers and not self.encoding.width:
            self.encoding = Constant(feature_count(signature), 0.0)
        grids = [leaf for leaf in leaves(self.encoding) if isinstance(leaf, Grid)]
        self.lanes = 2 if grids else 1
        self.levels = max((len(grid.levels) for grid in grids), default=1)
        level_values = sum(max(level.size for level in grid.levels) * grid.n_features for grid in grids)
        self.levels_in_l2 = int(L2_SHARE * signature.limits.l2_bytes / max(level_values * signature.real_bytes, 1))

        pass_ = signature.pass_
        self.forward = self._kernel("encode", "encode") if buffers or pass_.y else None
        self.to_inputs = self._kernel("pull", "pull_encoding", dx=pass_.dx) if pass_.dx else None
        self.to_tables = None
        if wants_table_gradient(signature):
            self.to_tables = self._kernel("pull", "pull_encoding", dparams=pass_.dparams)

    def _kernel(self, file: str, entry: str, dx: tuple[int, ...] = (), dparams: tuple[int, ...] = ()) -> Kernel:
        signature, alone = self.signature, self.buffers is None
        source = Source(signature)
        source.define(LANES=self.lanes, N_INPUTS=signature.model.n_inputs, HAS_NETWORK=not alone)
        source.define(X_PARTS=mask(signature.x), PARAMETER_PARTS=mask(signature.params))
        source.define(WANTED_DX=mask(dx), WANTED_DPARAMS=mask(dparams))
        if dx or dparams:
            source.define(G_PARTS=mask(signature.g) * alone)
        else:
            source.define(WANTED_Y=mask(signature.pass_.y) * alone)
        source.alias(Output=c_type(signature.output) if alone else "Real")
        source.alias(Encoding=encoding_type(source, self.encoding))
        return source.kernel(f"encodings/{file}.cu", entry, THREADS)

    def encode(self, chunk: Chunk) -> None:
        if self.forward is None:
            return
        if self.buffers:
            self._launch(self.forward, chunk, self._levels_per_slice(chunk), self.buffers.features(chunk))
        else:  # Rows of y are contiguous, so one block writes all of a row while it is in the cache.
            self._launch(self.forward, chunk, ALL_LEVELS, chunk.y())

    def pull(self, chunk: Chunk) -> None:
        if not self.signature.backward:
            return
        g = self.buffers.gradients(chunk) if self.buffers else chunk.cotangents()
        if self.to_inputs:
            self._launch(self.to_inputs, chunk, ALL_LEVELS, g + chunk.dx())
        if self.to_tables:
            self._launch(self.to_tables, chunk, self._levels_per_slice(chunk), [*g, *chunk.dparams])

    def _blocks(self, chunk: Chunk) -> int:
        return ceil_div(chunk.rows * self.lanes, THREADS)

    def _levels_per_slice(self, chunk: Chunk) -> int:
        """As many as fit in L2, but fewer if a small batch needs more blocks to fill the device."""
        to_fill = self._blocks(chunk) * self.levels // (BLOCKS_TO_FILL * self.signature.limits.multiprocessors)
        return max(1, min(self.levels, self.levels_in_l2, to_fill))

    def _launch(self, kernel: Kernel, chunk: Chunk, levels_per_slice: int, arguments: Arguments) -> None:
        blocks = self._blocks(chunk), ceil_div(self.levels, levels_per_slice)
        batch = chunk.rows, chunk.first_row, chunk.whole_batch
        chunk.queue.launch(
            kernel, blocks, *chunk.x(), *chunk.params, chunk.max_level, *batch, levels_per_slice, *arguments
        )
