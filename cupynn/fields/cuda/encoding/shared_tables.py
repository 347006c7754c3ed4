"""Launches the kernels that hold a grid's first levels in shared memory, where the batch is large enough to pay."""

from __future__ import annotations

from itertools import takewhile

from cupynn.fields.cuda.chunk import Chunk
from cupynn.fields.cuda.encoding.source import encoding_source
from cupynn.fields.cuda.features import only_grid, wants_table_gradient
from cupynn.fields.cuda.variant import Variant
from cupynn.runtime.arguments import Struct
from cupynn.runtime.kernel import Kernel

THREADS = 1024
MOST_VALUES = 16  # Of a thread's numbers, which have 64 registers between them.
# Features times a linear cell's corners. Each takes a loop around a swap here, while L2 takes a whole sector at once.
MOST_SHARES = 8
LEAST_ROWS = 2**15
ROWS_FOR_AN_ENTRY = 1  # In each block, to repay moving the table in or out.


class SharedTables:
    """`gather` and `scatter` return how many levels they have dealt with."""

    def __init__(self, variant: Variant, has_network: bool) -> None:
        self.variant, self.has_network = variant, has_network
        self.gathers = self.scatters = None
        found = only_grid(variant.model)
        if variant.request.levels_by_row:  # Those kernels give a level one weight for all rows.
            return
        if not found or variant.request.params != (0,) or variant.parts * found[0].n_dims > MOST_VALUES:
            return
        self.grid, self.column = found
        room = variant.limits.shared_bytes // variant.real_bytes
        self.sizes = list(takewhile(lambda size: size <= room, (level.size for level in self.grid.levels)))
        if not self.sizes:
            return
        groups = [size for size in (1, 2, 4, 8) if size <= self.grid.n_features and size * max(self.sizes) <= room]
        self.group = max(size for size in groups if size == 1 or size * variant.parts <= MOST_VALUES)
        self.groups_per_level = self.grid.n_features // self.group
        if has_network and len(self.sizes) == len(self.grid.levels):  # The caches serve a few small levels well enough.
            self.gathers = self._kernel(scatters=False)
        is_few = self.grid.n_features << self.grid.n_dims <= MOST_SHARES
        if is_few and wants_table_gradient(variant) and variant.request.dparams == (variant.parts - 1,):
            self.scatters = self._kernel(scatters=True)

    def _kernel(self, scatters: bool) -> Kernel:
        source, capacity = encoding_source(self.variant, 1, self.has_network, True, scatters), max(self.sizes)
        source.define(COLUMN=self.column, GROUP=self.group, CAPACITY=capacity, SCATTERS=scatters)
        source.alias(Settings=self.grid.cuda_settings(source))
        shared_bytes = self.group * capacity * self.variant.real_bytes
        return source.kernel("encodings/grid/shared_tables.cu", "shared_tables", THREADS, shared_bytes)

    def gather(self, chunk: Chunk, work: Struct) -> int:
        return (
            self._launch(self.gathers, chunk, len(self.sizes), work) if self.gathers and self.serves(chunk.rows) else 0
        )

    def serves(self, rows: int) -> bool:
        """Whether it gathers every level for a chunk of so many rows."""
        return self.gathers is not None and self._worthwhile_levels(rows) == len(self.sizes)

    def scatter(self, chunk: Chunk, work: Struct) -> int:
        return self._launch(self.scatters, chunk, self._worthwhile_levels(chunk.rows), work) if self.scatters else 0

    def _shares(self, levels: int) -> int:
        return max(1, self.variant.limits.multiprocessors // (levels * self.groups_per_level))

    def _worthwhile_levels(self, rows: int) -> int:
        for levels in range(len(self.sizes) if rows >= LEAST_ROWS else 0, 0, -1):
            if rows >= ROWS_FOR_AN_ENTRY * self.sizes[levels - 1] * self._shares(levels):
                return levels
        return 0

    def _launch(self, kernel: Kernel, chunk: Chunk, levels: int, work: Struct) -> int:
        if levels:
            chunk.queue.launch(
                kernel, (levels * self.groups_per_level, self._shares(levels)), encoding=chunk.encoding(), work=work
            )
        return levels
