"""The kernels of one pass, and the order in which they run."""

from __future__ import annotations

from cupynn.fields.call import Pass
from cupynn.fields.cuda.chunk import Chunk, Gradient, ScratchLayout, addresses
from cupynn.fields.cuda.encoding import EncodingKernels
from cupynn.fields.cuda.fused import FusedNetwork
from cupynn.fields.cuda.layered import LayeredNetwork
from cupynn.fields.cuda.paths import Path, choose_path
from cupynn.fields.cuda.plain_copy import PlainCopy
from cupynn.fields.cuda.signature import Signature
from cupynn.fields.cuda.source import Source
from cupynn.fields.numbers import REAL
from cupynn.runtime.kernel import ceil_div, round_up

SCRATCH_BYTES = 512 * 2**20
MOST_CHUNK_ROWS = 2**26  # Keeps the number of blocks, and indices within a chunk, in 32 bits.
CLEARED_BY_A_BLOCK = 4096


class Plan:
    def __init__(self, signature: Signature, fastest: Path) -> None:
        self.signature = signature
        self.layout = ScratchLayout()
        self.plain_copy: PlainCopy | None = None
        self.network: FusedNetwork | LayeredNetwork | None = None
        network = signature.model.network
        if network:
            inner = signature
            if signature.deterministic or any(layer.gain is not None for layer in network.layers):
                self.plain_copy = PlainCopy(signature, network)
                inner, network = self.plain_copy.signature, self.plain_copy.network
            if shape := choose_path(inner, network, fastest):
                self.network = FusedNetwork(network, shape, self.layout)
            else:
                self.network = LayeredNetwork(inner, network, self.layout)
        self.buffers = self.network.buffers if self.network else None
        self.encoding = EncodingKernels(signature, self.buffers) if self.buffers or not self.network else None
        self.clear = Source(Signature(Pass(signature.model, REAL), signature.limits)).kernel("clear.cu", "clear", 256)
        self.encodes = not (self.network and self.network.direct)

    def scratch_bytes(self, capacity: int) -> int:
        return capacity * self.layout.bytes_per_row + (self.network.extra_bytes(capacity) if self.network else 0)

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
        count = self.signature.model.n_params
        for address in filter(None, chunk.dparams):
            chunk.queue.launch(self.clear, ceil_div(count, CLEARED_BY_A_BLOCK), address, count)

    def run(self, chunk: Chunk, features_are_known: bool) -> None:
        queue, params, gradient = chunk.queue, chunk.params, Gradient(chunk.dparams)
        if self.plain_copy and self.network:
            copies = self.network.adders(chunk.capacity) if self.signature.deterministic else 1
            plain, plain_gradient = self.plain_copy.make(queue, params, copies)
            params = addresses(queue, plain)
            gradient = Gradient(addresses(queue, plain_gradient), self.plain_copy.size * (copies > 1))
        extra = chunk.scratch(self.layout.bytes_per_row)
        run_network = self.network.start(queue, params, gradient, extra) if self.network else None
        for first_row in range(0, chunk.whole_batch, chunk.capacity):
            chunk.first_row, chunk.rows = first_row, min(chunk.capacity, chunk.whole_batch - first_row)
            if self.encoding and self.encodes and not features_are_known:
                self.encoding.encode(chunk)
            if run_network:
                run_network(chunk)
            if self.encoding:
                self.encoding.pull(chunk)
        if self.plain_copy:
            self.plain_copy.pull(chunk, plain_gradient, copies)
