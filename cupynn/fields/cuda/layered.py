"""Launches a network one layer at a time: the path for any size, precision and order."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

from cupynn.fields.cuda.chunk import Arguments, Chunk, ScratchLayout
from cupynn.fields.cuda.features import BLOCK, SCALE_BYTES, FeatureBuffers, feature_count, wants_feature_gradient
from cupynn.fields.cuda.layer_product import LayerProduct
from cupynn.fields.cuda.signature import Signature
from cupynn.fields.cuda.source import Source
from cupynn.fields.cuda.weight_gradient import Blocks, WeightGradient
from cupynn.fields.model import Activation, Layer, Network
from cupynn.runtime.device import Queue
from cupynn.runtime.kernel import Kernel, ceil_div, round_up

EDGE_THREADS = 64
EDGE_ROWS = EDGE_THREADS // 32 * BLOCK
PACKING_THREADS = 256
NO_ROWS = Blocks(0, 0)


class _Parameters(NamedTuple):
    """Addresses, for each part."""

    values: list[int]
    gradients: list[int]
    blocks: list[int]


class LayeredNetwork:
    def __init__(self, signature: Signature, network: Network, layout: ScratchLayout) -> None:
        self.signature, self.layers = signature, network.layers
        self.buffers = FeatureBuffers(signature, layout)
        self._reserve(network, layout)
        self._place_weights()
        self.weight_gradient = WeightGradient(signature, self.term_scales)

        def product(ending: str, width: int, activation: Activation = Activation("None")) -> LayerProduct:  # noqa: B008
            return LayerProduct(signature, ending, width, activation)

        hidden = self.values[-1].width
        self.to_values = product("ToHiddenValues", hidden, network.activation)
        self.to_sums = product("ToOutputSums", self.sums.width)
        self.to_deltas = product("ToHiddenDeltas", hidden, network.activation)
        self.to_features = (
            product("ToFeatureGradients", self.values[0].width) if wants_feature_gradient(signature) else None
        )
        products = self.to_values, self.to_sums, self.to_deltas, self.to_features
        self.row_multiple = max(EDGE_ROWS, *[each.block_rows for each in products if each])
        self.load_inputs = self._edge_kernel("layer_inputs", network)
        self.finish_outputs = self._edge_kernel("layer_outputs", network)

    def _reserve(self, network: Network, layout: ScratchLayout) -> None:
        signature = self.signature

        def matrix(columns: int, item_bytes: int = signature.operand_bytes) -> Blocks:
            return Blocks(
                layout.reserve(round_up(columns, BLOCK) * signature.parts * item_bytes), ceil_div(columns, BLOCK)
            )

        def hidden_layers(distinct: int) -> list[Blocks]:
            """One matrix for each hidden layer, taking turns among `distinct` buffers."""
            pool = [matrix(layer.n_out) for layer in self.layers[:-1][:distinct]]
            return [pool[index % distinct] for index in range(len(self.layers) - 1)]

        depth = len(self.layers)
        keeps_output = network.activation.name == "ReLU"
        needs_values = bool(signature.pass_.dparams) or (signature.backward and keeps_output)
        self.values = [
            matrix(feature_count(signature)),
            *hidden_layers(depth if needs_values else 2),
        ]  # Layers' inputs.
        self.kept = hidden_layers(depth) if signature.backward and not keeps_output else self.values[1:]
        self.sums = matrix(self.layers[-1].n_out, signature.real_bytes)
        self.deltas = [*hidden_layers(2), matrix(self.layers[-1].n_out)] if signature.backward else [NO_ROWS]
        self.forward_scales = layout.reserve(signature.parts * SCALE_BYTES)
        self.term_scales = layout.reserve(signature.parts * SCALE_BYTES)

    def _place_weights(self) -> None:
        matrices: list[tuple[int, int, int, int]] = []
        self.first_block: dict[tuple[Layer, bool], int] = {}  # By layer, and whether the matrix is its skip's.
        self.block_count = 0
        for layer in self.layers:
            for is_skip, offset, columns in (False, layer.weights, layer.n_in), (True, layer.skip, self.layers[0].n_in):
                if offset is not None:
                    matrices.append((layer.n_out, columns, offset, self.block_count))
                    self.first_block[layer, is_skip] = self.block_count
                    self.block_count += ceil_div(layer.n_out, BLOCK) * max(1, ceil_div(columns, BLOCK))
        source = Source(self.signature)
        source.include("fields/mlp/layer_shape.cuh")
        source.table("StoredMatrix", "MATRICES", matrices)
        self.pack_weights = source.kernel("mlp/layer_weights.cu", "layer_weights", PACKING_THREADS)
        warps = ceil_div(self.block_count, len(matrices))
        self.packing_blocks = ceil_div(32 * warps, PACKING_THREADS), len(matrices), self.signature.parts

    def _edge_kernel(self, name: str, network: Network) -> Kernel:
        source = Source(self.signature)
        source.activation("Activation", network.activation if self.signature.scaled else Activation("None"))
        if name == "layer_outputs":
            source.activation("OutputActivation", network.output_activation)
            source.outputs()
        return source.kernel(f"mlp/{name}.cu", name, EDGE_THREADS)

    def start(self, queue: Queue, params: list[int], dparams: list[int], capacity: int) -> Callable[[Chunk], None]:
        """Returns what runs a chunk of at most `capacity` rows through the network."""
        part_bytes = self.block_count * BLOCK * BLOCK * self.signature.operand_bytes
        present = self.signature.params
        memory = queue.empty((len(present) * part_bytes,), "uint8")

        def blocks() -> list[int]:
            base = queue.address(memory)
            return [base + present.index(part) * part_bytes if part in present else 0 for part in range(len(params))]

        queue.launch(self.pack_weights, self.packing_blocks, *params, *blocks())

        def run(chunk: Chunk) -> None:
            parameters = _Parameters(params, dparams, blocks())
            self._forward(chunk, parameters)
            if self.signature.backward:
                self._backward(chunk, parameters)

        return run

    def _product(
        self, chunk: Chunk, parameters: _Parameters, rows: Blocks, layer: Layer, skip: bool = False
    ) -> Arguments:
        """Product. A skip that the layer does not have is an empty one."""
        if skip and layer.skip is None:
            return [0] * (2 + self.signature.parts)
        offset = self.first_block[layer, skip] * BLOCK * BLOCK * self.signature.operand_bytes
        return [*rows.arguments(chunk), *[address + offset for address in parameters.blocks]]

    def _forward(self, chunk: Chunk, parameters: _Parameters) -> None:
        rows, scales = round_up(chunk.rows, self.row_multiple), chunk.row_values(self.forward_scales)
        inputs = self.buffers.features(chunk) + [chunk.rows] + scales + self.values[0].arguments(chunk)
        chunk.queue.launch(self.load_inputs, rows // EDGE_ROWS, *inputs)
        for index, layer in enumerate(self.layers):
            products = self._product(chunk, parameters, self.values[index], layer)
            products += self._product(chunk, parameters, self.values[0], layer, skip=True)
            bias = [*parameters.values, layer.bias or 0, 0 if layer.bias is None else layer.n_out]
            if index + 1 == len(self.layers):
                self.to_sums.launch(chunk, rows, products, [*bias, *self.sums.arguments(chunk)])
            else:
                values, kept = self.values[index + 1], self.kept[index]
                kept_arguments: Arguments = [0, 0] if kept == values else kept.arguments(chunk)
                self.to_values.launch(
                    chunk, rows, products, [*bias, *scales, *values.arguments(chunk), *kept_arguments]
                )
        outputs = chunk.y() + chunk.cotangents() + [chunk.rows] + self.sums.arguments(chunk)
        outputs += self.deltas[-1].arguments(chunk) + scales
        outputs += chunk.row_values(self.buffers.backward_scales) + chunk.row_values(self.term_scales)
        chunk.queue.launch(self.finish_outputs, rows // EDGE_ROWS, *outputs)

    def _backward(self, chunk: Chunk, parameters: _Parameters) -> None:
        rows = round_up(chunk.rows, self.row_multiple)
        scales = chunk.row_values(self.forward_scales) + chunk.row_values(self.buffers.backward_scales)
        no_product: Arguments = [0] * (2 + self.signature.parts)
        reached_features = False
        for index, layer in reversed(list(enumerate(self.layers))):
            deltas = self.deltas[index]
            self._add_gradients(chunk, parameters, index)
            if index:
                ending = scales + self.kept[index - 1].arguments(chunk) + self.deltas[index - 1].arguments(chunk)
                self.to_deltas.launch(chunk, rows, self._product(chunk, parameters, deltas, layer) + no_product, ending)
            if self.to_features and (index == 0 or layer.skip is not None):
                products = self._product(chunk, parameters, deltas, layer, skip=True)
                products += no_product if index else self._product(chunk, parameters, deltas, layer)
                self.to_features.launch(chunk, rows, products, [*self.buffers.gradients(chunk), int(reached_features)])
                reached_features = True

    def _add_gradients(self, chunk: Chunk, parameters: _Parameters, index: int) -> None:
        if not self.signature.pass_.dparams:
            return
        layer, deltas, add = self.layers[index], self.deltas[index], self.weight_gradient.add
        add(chunk, parameters.gradients, deltas, self.values[index], layer.n_out, layer.n_in, layer.weights, layer.bias)
        if layer.skip is not None:
            add(chunk, parameters.gradients, deltas, self.values[0], layer.n_out, self.layers[0].n_in, layer.skip, None)
