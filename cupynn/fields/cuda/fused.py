"""Launches the fused kernel: the resident and streamed paths."""

from __future__ import annotations

from collections.abc import Callable

from cupynn.fields.cuda.chunk import Arguments, Chunk, ScratchLayout
from cupynn.fields.cuda.features import BLOCK, SCALE_BYTES, FeatureBuffers, wants_feature_gradient
from cupynn.fields.cuda.paths import HALF_BLOCK_BYTES, FusedShape
from cupynn.fields.cuda.signature import Signature, mask
from cupynn.fields.cuda.source import Source
from cupynn.fields.cuda.weight_gradient import Blocks, WeightGradient
from cupynn.fields.model import Concatenation, Constant, Identity, Model, Network
from cupynn.runtime.device import Memory, Queue
from cupynn.runtime.kernel import Kernel, ceil_div


def direct_inputs(model: Model) -> tuple[float, float, float] | None:
    """The scale, offset and padding, if the encoding is just those; the fused kernel then reads x itself."""
    match model.encoding:
        case Identity(0, n_dims, scale, offset) if n_dims == model.n_inputs:
            return scale, offset, 0.0
        case Concatenation((Identity(0, n_dims, scale, offset), Constant(_, padding))) if n_dims == model.n_inputs:
            return scale, offset, padding
    return None


class FusedNetwork:
    def __init__(self, signature: Signature, network: Network, shape: FusedShape, layout: ScratchLayout) -> None:
        self.signature, self.network, self.shape = signature, network, shape
        self.row_multiple = shape.block_rows
        self.direct = direct_inputs(signature.model)
        self.buffers = None if self.direct else FeatureBuffers(signature, layout)
        self.kernel = self._kernel()
        self.most_blocks = shape.blocks_per_multiprocessor * signature.limits.multiprocessors
        self.streamed = shape.gradient == "StreamedGradient"
        if self.streamed:
            block_bytes = signature.parts * HALF_BLOCK_BYTES // BLOCK  # For each row.
            self.inputs = layout.reserve(shape.inputs * block_bytes)
            self.values = [layout.reserve(shape.hidden * block_bytes) for _ in range(shape.depth)]
            self.deltas = [layout.reserve(shape.hidden * block_bytes) for _ in range(shape.depth)]
            self.deltas.append(layout.reserve(shape.outputs * block_bytes))
            self.term_scales = layout.reserve(signature.parts * SCALE_BYTES)
            self.weight_gradient = WeightGradient(signature, self.term_scales)

    def _kernel(self) -> Kernel:
        signature, network, shape = self.signature, self.network, self.shape
        source = Source(signature)
        source.define(INPUT_BLOCKS=shape.inputs, HIDDEN_BLOCKS=shape.hidden, DEPTH=shape.depth)
        source.define(ROW_TILES=shape.row_tiles, MIN_BLOCKS=shape.blocks_per_multiprocessor)
        source.define(
            KEEPS_IN_REGISTERS=shape.keeps_in_registers, WANTS_INPUT_GRADIENT=wants_feature_gradient(signature)
        )
        source.define(HAS_BIAS=any(layer.bias is not None for layer in network.layers))
        source.define(N_INPUTS=signature.model.n_inputs, X_PARTS=mask(signature.x), WANTED_DX=mask(signature.pass_.dx))
        source.layers("LAYERS", network.layers)
        source.activation("Activation", network.activation)
        source.activation("OutputActivation", network.output_activation)
        source.outputs()
        inputs = f"DirectInputs<{', '.join(map(source.number, self.direct))}>" if self.direct else "EncodedInputs"
        source.include("fields/mlp/fused_gradient.cuh")
        source.include("fields/mlp/fused_inputs.cuh")
        source.alias(Inputs=inputs, Gradient=shape.gradient)
        return source.kernel("mlp/fused.cu", "fused_network", 32 * shape.warps, shape.shared_bytes)

    def start(self, queue: Queue, params: list[int], dparams: list[int], capacity: int) -> Callable[[Chunk], None]:
        """Returns what runs a chunk of at most `capacity` rows through the network."""
        shape, signature = self.shape, self.signature
        kept: Memory | None = None
        kept_tiles = min(self.most_blocks * shape.block_rows, capacity) // BLOCK
        if signature.backward and not self.streamed and not shape.keeps_in_registers:
            kept = queue.empty((shape.depth * kept_tiles * signature.parts * shape.hidden * HALF_BLOCK_BYTES,), "uint8")

        def run(chunk: Chunk) -> None:
            buffers = self.buffers
            inputs = buffers.features(chunk) + buffers.gradients(chunk) if buffers else chunk.x() + chunk.dx()
            if self.streamed:
                rest = self._streamed_arguments(chunk)
            else:
                rest = [0 if kept is None else queue.address(kept), kept_tiles, dparams[-1]]
            blocks = min(self.most_blocks, ceil_div(chunk.rows, shape.block_rows))
            queue.launch(self.kernel, blocks, *inputs, *chunk.y(), *chunk.cotangents(), params[0], chunk.rows, *rest)
            if self.streamed:
                self._sum_streamed(chunk, dparams)

        return run

    def _streamed_arguments(self, chunk: Chunk) -> Arguments:
        tiles = chunk.capacity // BLOCK
        buffers = [chunk.scratch(place) for place in (self.inputs, self.values[0], self.deltas[0], self.deltas[-1])]
        return [buffers[1], tiles, *buffers, *chunk.row_values(self.term_scales), tiles]

    def _sum_streamed(self, chunk: Chunk, dparams: list[int]) -> None:
        shape = self.shape
        inputs = [Blocks(self.inputs, shape.inputs), *[Blocks(place, shape.hidden) for place in self.values]]
        for layer, layer_inputs, place in zip(self.network.layers, inputs, self.deltas, strict=True):
            deltas = Blocks(place, ceil_div(layer.n_out, BLOCK))
            self.weight_gradient.add(
                chunk, dparams, deltas, layer_inputs, layer.n_out, layer.n_in, layer.weights, layer.bias
            )
