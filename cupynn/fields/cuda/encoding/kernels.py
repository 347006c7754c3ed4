"""Launches an encoding's kernels."""

from __future__ import annotations

from functools import cached_property
from math import ceil
from typing import NamedTuple

from cupynn.fields.cuda.chunk import Chunk, by_part, spread
from cupynn.fields.cuda.encoding.shared_tables import SharedTables
from cupynn.fields.cuda.encoding.source import Jacobian, encoding_source
from cupynn.fields.cuda.features import FeatureBuffers, feature_count, wants_table_gradient
from cupynn.fields.cuda.source import FieldSource
from cupynn.fields.cuda.variant import BLOCKS_TO_FILL, Variant, mask
from cupynn.fields.encodings.base import Constant, Encoding
from cupynn.runtime.arguments import Struct
from cupynn.runtime.kernel import Kernel, ceil_div

THREADS = 256
FIXED_BYTES = 8  # Of a sum in fixed point.
L2_SHARE = 1 / 6  # For the tables of one slice. Hopper's L2 is two halves that each keep a copy.


class _RowKernel(NamedTuple):
    kernel: Kernel
    lanes: int  # For each row.
    jacobian: Jacobian


class EncodingKernels:
    """With `buffers`, the encoding feeds a network. Without, it reads g and writes y."""

    def __init__(self, variant: Variant, buffers: FeatureBuffers | None) -> None:
        self.variant, self.buffers = variant, buffers
        self.encoding: Encoding = variant.model.encoding
        if buffers and not self.encoding.width:
            self.encoding = Constant(feature_count(variant), 0.0)
        self.lanes = max(leaf.lanes for leaf in self.encoding.leaves())
        self.levels = max(variant.model.n_levels, 1)
        table_bytes = variant.model.n_table_values * variant.real_bytes
        self.slices_for_l2 = ceil(table_bytes / (L2_SHARE * variant.limits.l2_bytes))
        self.shared = SharedTables(variant, has_network=bool(buffers))

        request, has_jacobian = variant.request, bool(buffers and buffers.jacobian_bytes_per_row)
        self.saves_jacobian = bool(buffers and buffers.saves_jacobian)
        self.forward = self.tangents = self.to_inputs = None
        if buffers or request.y:
            wanted_y = 0 if buffers else mask(request.y)
            jacobian: Jacobian = "Saved" if self.saves_jacobian else "Unused"
            self.forward = self._kernel("encode", jacobian, HAS_NETWORK=bool(buffers), WANTED_Y=wanted_y)
        if has_jacobian and not self.saves_jacobian:
            self.tangents = self._kernel("encode", "Read", HAS_NETWORK=True, WANTED_Y=0)
        if request.dx:
            jacobian = "Read" if self.saves_jacobian else "Unused"
            self.to_inputs = self._kernel("pull_input", jacobian, WANTED_DX=mask(request.dx))
        targets = ("LargestShare", "FixedPointSums") if variant.request.deterministic else ("FloatSums",)
        self.to_tables = [
            self._kernel("pull_tables", target=target) for target in targets if wants_table_gradient(variant)
        ]

    def _kernel(self, name: str, jacobian: Jacobian = "Unused", target: str | None = None, **values: int) -> _RowKernel:
        lanes = 1 if jacobian == "Read" else self.lanes
        source = encoding_source(self.variant, lanes, bool(self.buffers), name != "encode", bool(target), jacobian)
        source.define(**values)
        source.alias(Encoding=self.encoding.cuda_type(source))
        if target:
            source.include("fields/encodings/table_gradients.cuh")
            source.alias(Target=target)
        return _RowKernel(source.kernel(f"encodings/{name}.cu", name, THREADS), lanes, jacobian)

    @cached_property
    def to_floats(self) -> Kernel:
        source = FieldSource(self.variant)
        source.define(WANTED_DPARAMS=mask(self.variant.request.dparams))
        return source.kernel("encodings/fixed_to_float.cu", "fixed_to_float", THREADS)

    def encode(self, chunk: Chunk, has_residual: bool) -> None:
        """With a filled residual, only the ε parts are left to compute."""
        if has_residual and self.tangents and self.buffers:
            self._launch(self.tangents, chunk, values=self.buffers.features(chunk))
        if has_residual or self.forward is None:
            return
        if not self.buffers:  # Rows of y are contiguous, so one block writes all of a row while it is in the cache.
            self._launch(self.forward, chunk, sliced=False, values=chunk.y())
            return
        features = self.buffers.features(chunk)
        first_level = 0 if self.saves_jacobian else self.shared.gather(chunk, features)
        if first_level < self.levels or not self.encoding.tables:
            self._launch(self.forward, chunk, first_level, values=features)

    def pull(self, chunk: Chunk) -> None:
        if not self.variant.backward:
            return
        g = self.buffers.gradients(chunk) if self.buffers else chunk.g()
        if self.to_inputs:
            self._launch(self.to_inputs, chunk, sliced=False, g=g, dx=chunk.dx())
        if self.to_tables and self.variant.request.deterministic:
            self._pull_in_fixed_point(chunk, g)
        elif self.to_tables:
            first_level = self.shared.scatter(chunk, Struct(g=g, gradient=chunk.float_sums()))
            if first_level < self.levels:
                self._launch(self.to_tables[0], chunk, first_level, g=g, target=chunk.float_sums())

    def _pull_in_fixed_point(self, chunk: Chunk, g: Struct) -> None:
        queue, variant, wanted = chunk.queue, self.variant, self.variant.request.dparams
        begin, end = variant.model.table_range
        memory = queue.zeros((len(wanted) * end + variant.parts,), "int64")  # The sums, and then the largest shares.
        *starts, largest = (queue.address(memory) + index * end * FIXED_BYTES for index in range(len(wanted) + 1))
        corners = max(encoding.corners for encoding in variant.model.trainable)
        places = by_part([start or 0 for start in spread(variant.parts, wanted, starts)])
        fixed = Struct(sums=places, largest=largest, headroom_bits=(chunk.rows * corners).bit_length())
        for kernel in self.to_tables:
            self._launch(kernel, chunk, g=g, target=fixed)
        blocks = ceil_div(end - begin, THREADS)
        queue.launch(self.to_floats, blocks, fixed=fixed, sums=chunk.float_sums(), begin=begin, end=end)

    def _launch(
        self, kernel: _RowKernel, chunk: Chunk, first_level: int = 0, sliced: bool = True, **arguments: Struct
    ) -> None:
        """There are enough slices for each to fit in L2, and more if a small batch needs them to fill the device."""
        blocks = ceil_div(chunk.rows * kernel.lanes, THREADS)
        to_fill = ceil_div(BLOCKS_TO_FILL * self.variant.limits.multiprocessors, blocks)
        for_l2 = 1 if kernel.jacobian == "Read" else self.slices_for_l2
        slices = max(1, min(self.levels - first_level, max(for_l2, to_fill))) if sliced else 1
        jacobian = self.buffers.jacobian(chunk) if self.buffers and kernel.jacobian != "Unused" else None
        chunk.queue.launch(kernel.kernel, (blocks, slices), encoding=chunk.encoding(first_level, jacobian), **arguments)
