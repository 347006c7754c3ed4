"""Runs a network on a compact copy of its parameters: to normalise its weights, or for a deterministic gradient."""

from __future__ import annotations

from dataclasses import replace

from cupynn.fields.cuda.chunk import Chunk, addresses, spread
from cupynn.fields.cuda.signature import Signature, mask
from cupynn.fields.cuda.source import Source
from cupynn.fields.model import Layer, Network
from cupynn.runtime.device import Memory, Queue
from cupynn.runtime.kernel import Kernel, ceil_div

THREADS = 128


class PlainCopy:
    """`signature` and `network` describe the pass over the plain copy."""

    def __init__(self, signature: Signature, network: Network) -> None:
        self.original, self.original_layers = signature, network.layers
        self.size = 0
        self.network = replace(network, layers=tuple(self._place(layer) for layer in network.layers))
        self.signature = signature
        if signature.params != (0,):  # Normalising then mixes all the parts.
            everything = tuple(range(signature.parts))
            pass_ = replace(signature.pass_, dparams=everything if signature.pass_.dparams else ())
            self.signature = replace(signature, params=everything, pass_=pass_)
        self.forward = self._kernel(False, self.signature.params)
        self.backward = self._kernel(True, self.signature.pass_.dparams)
        self.sum_copies = Source(signature).kernel("mlp/sum_copies.cu", "sum_copies", 512, 512 * signature.real_bytes)
        self.blocks = ceil_div(32 * max(layer.n_out for layer in network.layers), THREADS), len(network.layers)

    def _place(self, layer: Layer) -> Layer:
        def take(count: int) -> int:
            self.size += count
            return self.size - count

        weights = take(layer.n_out * layer.n_in)
        bias = None if layer.bias is None else take(layer.n_out)
        skip = None if layer.skip is None else take(layer.n_out * self.original_layers[0].n_in)
        return Layer(layer.n_in, layer.n_out, weights, bias, skip)

    def _kernel(self, backward: bool, plain_parts: tuple[int, ...]) -> Kernel:
        source = Source(self.original)
        source.define(BACKWARD=backward, PARAMETER_PARTS=mask(self.original.params), PLAIN_PARTS=mask(plain_parts))
        source.define(WANTED_DPARAMS=mask(self.original.pass_.dparams) * backward)
        source.layers("LAYERS", self.original_layers)
        source.layers("PLAIN_LAYERS", self.network.layers)
        return source.kernel("mlp/plain_copy.cu", "plain_copy", THREADS)

    def make(self, queue: Queue, params: list[int], copies: int) -> tuple[list[Memory | None], list[Memory | None]]:
        """The plain parameters, and zeros for `copies` copies of their gradient."""
        signature, dtype = self.signature, self.signature.model.dtype
        plain = spread(signature.parts, signature.params, [queue.empty((self.size,), dtype) for _ in signature.params])
        wanted = signature.pass_.dparams
        queue.launch(self.forward, self.blocks, *params, *addresses(queue, plain), *[0] * signature.parts)
        return plain, spread(signature.parts, wanted, [queue.zeros((copies, self.size), dtype) for _ in wanted])

    def pull(self, chunk: Chunk, gradient: list[Memory | None], copies: int) -> None:
        queue = chunk.queue
        for part in gradient:
            if part is not None and copies > 1:
                queue.launch(self.sum_copies, ceil_div(self.size, 32), queue.address(part), self.size, copies)
        if self.original.pass_.dparams:
            queue.launch(self.backward, self.blocks, *chunk.params, *addresses(queue, gradient), *chunk.dparams)
