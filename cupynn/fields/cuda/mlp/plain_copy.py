"""Runs a network on a compact copy of its parameters.

That serves to normalise its weights, to hold some of them constant, and to make its gradient deterministic.
"""

from __future__ import annotations

from dataclasses import replace

from cupynn.fields.cuda.chunk import Chunk, Gradient
from cupynn.fields.cuda.clear import clear
from cupynn.fields.cuda.signature import Signature, mask
from cupynn.fields.cuda.source import Source
from cupynn.fields.spec.model import Layer, Network
from cupynn.runtime.kernel import Kernel, ceil_div, round_up

THREADS = 128
ALIGNMENT = 256  # Bytes, as of an allocation of its own.


def needs_plain_copy(signature: Signature, network: Network) -> bool:
    differentiates_weights = bool(signature.pass_.dparams) or signature.params != (0,)
    is_normalised = any(layer.gain is not None for layer in network.layers)
    return signature.deterministic or is_normalised or (bool(network.constant_columns) and differentiates_weights)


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
        columns = self.network.constant_columns
        begins, ends = ([column for column in columns if column + side not in columns] for side in (-1, 1))
        ranges = [(begin, end + 1) for begin, end in zip(begins, ends, strict=True)]
        source.table("ColumnRange", "CONSTANT_COLUMNS", ranges or [(0, 0)])  # C++ has no empty arrays.
        return source.kernel("mlp/plain_copy.cu", "plain_copy", THREADS)

    def _bytes(self, copies: int) -> int:
        return round_up(copies * self.size * self.signature.real_bytes, ALIGNMENT)

    def scratch_bytes(self, copies: int) -> int:
        return len(self.signature.params) * self._bytes(1) + len(self.signature.pass_.dparams) * self._bytes(copies)

    def make(self, chunk: Chunk, address: int, copies: int) -> tuple[list[int], Gradient]:
        """In `scratch_bytes` at `address`: the plain parameters, and zeros for `copies` copies of their gradient."""
        signature = self.signature
        plain, gradient = [0] * signature.parts, [0] * signature.parts
        for part in signature.params:
            plain[part], address = address, address + self._bytes(1)
        for part in signature.pass_.dparams:
            gradient[part], address = address, address + self._bytes(copies)
            clear(chunk, gradient[part], copies * self.size)
        chunk.queue.launch(self.forward, self.blocks, *chunk.params, *plain, *[0] * signature.parts)
        return plain, Gradient(gradient, self.size * (copies > 1))

    def pull(self, chunk: Chunk, gradient: Gradient, copies: int) -> None:
        for part in gradient.parts:
            if part and copies > 1:
                chunk.queue.launch(self.sum_copies, ceil_div(self.size, 32), part, self.size, copies)
        if self.original.pass_.dparams:
            chunk.queue.launch(self.backward, self.blocks, *chunk.params, *gradient.parts, *chunk.dparams)
