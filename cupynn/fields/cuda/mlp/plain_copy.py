"""Runs a network on a compact copy of its parameters.

That serves to normalise its weights, to hold some of them constant, and to make its gradient deterministic.
"""

from __future__ import annotations

from dataclasses import replace

from cupynn.fields.cuda.chunk import Chunk, Gradient, by_part
from cupynn.fields.cuda.clear import clear
from cupynn.fields.cuda.source import FieldSource
from cupynn.fields.cuda.variant import Variant, mask
from cupynn.fields.spec.model import Layer, Network
from cupynn.runtime.arguments import Struct
from cupynn.runtime.kernel import Kernel, ceil_div, round_up

THREADS = 128
ALIGNMENT = 256  # Bytes, as of an allocation of its own.


def needs_plain_copy(variant: Variant, network: Network) -> bool:
    differentiates_weights = bool(variant.request.dparams) or variant.request.params != (0,)
    is_normalised = any(layer.gain is not None for layer in network.layers)
    return variant.request.deterministic or is_normalised or (bool(network.constant_columns) and differentiates_weights)


class PlainCopy:
    """`variant` and `network` describe the pass over the plain copy."""

    def __init__(self, variant: Variant, network: Network) -> None:
        self.original, self.original_layers = variant, network.layers
        self.size = 0
        self.network = replace(network, layers=tuple(self._place(layer) for layer in network.layers))
        self.variant = variant
        if variant.request.params != (0,):  # Normalising then mixes all the parts.
            everything = tuple(range(variant.parts))
            dparams = everything if variant.request.dparams else ()
            self.variant = replace(variant, request=replace(variant.request, params=everything, dparams=dparams))
        self.forward = self._kernel(False, self.variant.request.params)
        self.backward = self._kernel(True, self.variant.request.dparams)
        self.sum_copies = FieldSource(variant).kernel(
            "mlp/weights/sum_copies.cu", "sum_copies", 512, 512 * variant.real_bytes
        )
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
        source = FieldSource(self.original)
        source.define(
            BACKWARD=backward, PARAMETER_PARTS=mask(self.original.request.params), PLAIN_PARTS=mask(plain_parts)
        )
        source.define(WANTED_DPARAMS=mask(self.original.request.dparams) * backward)
        source.layers("LAYERS", self.original_layers)
        source.layers("PLAIN_LAYERS", self.network.layers)
        columns = self.network.constant_columns
        begins, ends = ([column for column in columns if column + side not in columns] for side in (-1, 1))
        ranges = [(begin, end + 1) for begin, end in zip(begins, ends, strict=True)]
        source.table("ColumnRange", "CONSTANT_COLUMNS", ranges or [(0, 0)])  # C++ has no empty arrays.
        return source.kernel("mlp/weights/plain_copy.cu", "plain_copy", THREADS)

    def _bytes(self, copies: int) -> int:
        return round_up(copies * self.size * self.variant.real_bytes, ALIGNMENT)

    def scratch_bytes(self, copies: int) -> int:
        return len(self.variant.request.params) * self._bytes(1) + len(self.variant.request.dparams) * self._bytes(
            copies
        )

    def make(self, chunk: Chunk, address: int, copies: int) -> tuple[list[int], Gradient]:
        """In `scratch_bytes` at `address`: the plain parameters, and zeros for `copies` copies of their gradient."""
        variant = self.variant
        plain, gradient = [0] * variant.parts, [0] * variant.parts
        for part in variant.request.params:
            plain[part], address = address, address + self._bytes(1)
        for part in variant.request.dparams:
            gradient[part], address = address, address + self._bytes(copies)
            clear(chunk, gradient[part], copies * self.size)
        self._launch(self.forward, chunk, plain, [0] * variant.parts)
        return plain, Gradient(gradient, self.size * (copies > 1))

    def pull(self, chunk: Chunk, gradient: Gradient, copies: int) -> None:
        for part in gradient.parts:
            if part and copies > 1:
                chunk.queue.launch(self.sum_copies, ceil_div(self.size, 32), values=part, size=self.size, copies=copies)
        if self.original.request.dparams:
            self._launch(self.backward, chunk, gradient.parts, chunk.dparams)

    def _launch(self, kernel: Kernel, chunk: Chunk, plain: list[int], gradient: list[int]) -> None:
        parameters = Struct(parts=by_part(chunk.params))
        chunk.queue.launch(kernel, self.blocks, parameters=parameters, plain=by_part(plain), gradient=by_part(gradient))
