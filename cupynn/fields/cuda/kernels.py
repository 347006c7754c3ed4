"""The kernels of one pass, and the order in which they run."""

from __future__ import annotations

from cupynn.fields.cuda.chunk import Chunk, Gradient, ScratchLayout, runs
from cupynn.fields.cuda.clear import clear, clear_uncounted_rows
from cupynn.fields.cuda.encoding.kernels import EncodingKernels
from cupynn.fields.cuda.mlp.fused import FusedNetwork
from cupynn.fields.cuda.mlp.layered import LayeredNetwork
from cupynn.fields.cuda.mlp.narrow import NarrowNetwork, narrow_shape
from cupynn.fields.cuda.mlp.paths import Path, choose_path, why_layered
from cupynn.fields.cuda.mlp.plain_copy import ALIGNMENT, PlainCopy, needs_plain_copy
from cupynn.fields.cuda.mlp.staged import staged_network
from cupynn.fields.cuda.variant import Variant
from cupynn.runtime.kernel import ceil_div, round_up

SCRATCH_BYTES = 512 * 2**20
MOST_CHUNK_ROWS = 2**26  # Keeps the number of blocks, and indices within a chunk, in 32 bits.


class Kernels:
    def __init__(self, variant: Variant, fastest: Path) -> None:
        self.variant = variant
        self.layout = ScratchLayout()
        self.plain_copy: PlainCopy | None = None
        self.network: NarrowNetwork | FusedNetwork | LayeredNetwork | None = None
        network = variant.model.network
        if network:
            inner = variant
            if needs_plain_copy(variant, network):
                self.plain_copy = PlainCopy(variant, network)
                inner, network = self.plain_copy.variant, self.plain_copy.network
            if fastest == "resident" and (narrow := narrow_shape(inner, network)):
                self.network = NarrowNetwork(inner, network, narrow, self.layout)
            elif shape := choose_path(inner, network, fastest):
                self.network = FusedNetwork(network, shape, self.layout)
            else:
                self.network = LayeredNetwork(inner, network, self.layout)
        self.buffers = self.network.buffers if self.network else None
        self.encoding = EncodingKernels(variant, self.buffers) if self.buffers or not self.network else None
        self.encodes = not (self.network and self.network.direct)
        self.staged = staged_network(self.network) if isinstance(self.network, FusedNetwork) else None

    def explain(self) -> tuple[str, str, str]:
        """The precision, the path, and why they are not the model's own and the fastest."""
        model = self.variant.model
        if self.network is None or model.network is None:
            return model.dtype, "encoding", ""
        variant = self.network.variant
        reasons = [f"{variant.operand} because {variant.why_wider}"] if variant.why_wider else []
        if isinstance(self.network, LayeredNetwork):
            path = "layered"
            reasons.append(f"layered because {why_layered(variant, model.network)}")
        elif isinstance(self.network, FusedNetwork) and self.network.shape.gradient == "streamed":
            path = "streamed"
            reasons.append("streamed because its weight gradient does not fit on the chip")
        else:
            path = "fused"
        return variant.operand, path, "; ".join(reasons)

    def scratch_bytes(self, capacity: int) -> int:
        """The buffers of rows, what else the network needs, and the plain copy."""
        copy_bytes = self.plain_copy.scratch_bytes(self._copies(capacity)) if self.plain_copy else 0
        return self._before_plain_copy(capacity) + copy_bytes

    def needs_scratch(self, batch: int) -> bool:
        """A pass that can be staged needs none: it is either staged, or has its features in a residual."""
        return batch > 0 and not (self._can_stage(batch) and not self.plain_copy)

    def _can_stage(self, batch: int) -> bool:
        """Not where the tables can be read from shared memory, which is faster still."""
        return bool(
            self.staged and self.encoding and self.staged.suits(batch) and not self.encoding.shared.serves(batch)
        )

    def _before_plain_copy(self, capacity: int) -> int:
        extra_bytes = self.network.extra_bytes(capacity) if self.network else 0
        return round_up(capacity * self.layout.bytes_per_row + extra_bytes, ALIGNMENT if self.plain_copy else 1)

    def _copies(self, capacity: int) -> int:
        """Of the network's gradient."""
        return self.network.adders(capacity) if self.network and self.variant.request.deterministic else 1

    def chunk_capacity(self, batch: int) -> int:
        """The rows of a chunk: the batch in equal shares, each within the scratch budget."""
        most = min(MOST_CHUNK_ROWS, max(SCRATCH_BYTES // max(self.layout.bytes_per_row, 1), 1))
        # The fused kernel's blocks go through a chunk in waves, and a short one takes as long as a full one.
        wave = self.network.most_blocks * self.network.row_multiple if isinstance(self.network, FusedNetwork) else 1
        unit = wave if wave <= most < batch else 1
        units = ceil_div(batch, unit)
        share = unit * ceil_div(units, ceil_div(units, most // unit))
        return round_up(share, self.network.row_multiple if self.network else 1)

    def clear_gradient(self, chunk: Chunk) -> None:
        for address in filter(None, chunk.dparams):
            clear(chunk, address, self.variant.model.n_params)

    def run(self, chunk: Chunk, has_residual: bool) -> None:
        queue, params, gradient = chunk.queue, chunk.params, Gradient(chunk.dparams)
        if chunk.count:
            clear_uncounted_rows(chunk)
        if self.plain_copy:
            address = chunk.scratch_address + self._before_plain_copy(chunk.capacity)
            params, gradient = self.plain_copy.make(chunk, address, self._copies(chunk.capacity))
        if self.staged and self._can_stage(chunk.whole_batch) and not chunk.residual:
            chunk.rows = chunk.whole_batch
            self.staged.start(queue, params, gradient, 0)(chunk)
            return
        extra = chunk.scratch(self.layout.bytes_per_row)
        run_network = self.network.start(queue, params, gradient, extra) if self.network else None
        for run in runs(chunk.whole_batch, chunk.capacity):
            chunk.first_row, chunk.rows = run
            if self.encoding and self.encodes:
                self.encoding.encode(chunk, has_residual)
            if run_network:
                run_network(chunk)
            if self.encoding:
                self.encoding.pull(chunk)
        if self.plain_copy:
            self.plain_copy.pull(chunk, gradient, self._copies(chunk.capacity))
