"""Launches a network one layer at a time: the path for any size, precision and order."""

from __future__ import annotations

import itertools
from collections.abc import Callable
from typing import NamedTuple

from cupynn.fields.cuda.chunk import Chunk, Gradient, ScratchLayout, by_part
from cupynn.fields.cuda.encoding.direct import direct_features
from cupynn.fields.cuda.features import (
    SCALE_BYTES,
    FeatureBuffers,
    feature_count,
    term_scale_bytes,
    wants_feature_gradient,
)
from cupynn.fields.cuda.mlp.layer_product import LayerProduct
from cupynn.fields.cuda.mlp.packed_weights import PackedWeights
from cupynn.fields.cuda.mlp.weight_gradient import Blocks, Problem, WeightGradient
from cupynn.fields.cuda.source import FieldSource
from cupynn.fields.cuda.variant import BLOCK, Variant
from cupynn.fields.spec.model import Activation, Layer, Network
from cupynn.runtime.arguments import Struct
from cupynn.runtime.device import Queue
from cupynn.runtime.kernel import Kernel, ceil_div, round_up

EDGE_THREADS = 64
EDGE_ROWS = EDGE_THREADS // 32 * BLOCK
NO_ROWS = Blocks(0, 0)
NO_MATRIX = Struct(blocks=0, width=0)


class _Matrix(NamedTuple):
    layer: Layer
    skip: bool
    forward: bool


class _Parameters(NamedTuple):
    """Addresses, for each part."""

    values: list[int]
    gradient: Gradient
    blocks: list[int]


class LayeredNetwork:
    def __init__(self, variant: Variant, network: Network, layout: ScratchLayout) -> None:
        self.variant, self.layers = variant, network.layers
        self.direct = direct_features(variant)
        self.buffers = FeatureBuffers(variant, layout, has_values=not self.direct)
        self._reserve(network, layout)
        self.no_product = Struct(rows=NO_MATRIX, weights=by_part([0] * variant.parts))
        self.packed = PackedWeights(variant)
        self.places: dict[_Matrix, int] = {}
        for layer, forward in itertools.product(self.layers, (True, False) if variant.backward else (True,)):
            self.places[_Matrix(layer, False, forward)] = self.packed.add(
                layer.weights, layer.n_out, layer.n_in, forward
            )
            if layer.skip is not None:
                n_in = self.layers[0].n_in
                self.places[_Matrix(layer, True, forward)] = self.packed.add(layer.skip, layer.n_out, n_in, forward)
        self.packed.finish()
        self.weight_gradients = [self._weight_gradient(i) for i in range(len(self.layers)) if variant.request.dparams]

        def product(epilogue: str, width: int, activation: Activation = Activation("None")) -> LayerProduct:  # noqa: B008
            return LayerProduct(variant, epilogue, width, activation)

        hidden = self.values[-1].width
        self.to_values = product("ToHiddenValues", hidden, network.activation)
        self.to_sums = product("ToOutputSums", self.sums.width)
        self.to_deltas = product("ToHiddenDeltas", hidden, network.activation)
        self.to_features = (
            product("ToFeatureGradients", self.values[0].width) if wants_feature_gradient(variant) else None
        )
        products = self.to_values, self.to_sums, self.to_deltas, self.to_features
        self.row_multiple = max(EDGE_ROWS, *[each.block_rows for each in products if each])
        self.load_inputs = self._edge_kernel("layer_inputs", network)
        self.finish_outputs = self._edge_kernel("layer_outputs", network)

    def _reserve(self, network: Network, layout: ScratchLayout) -> None:
        variant = self.variant

        def matrix(columns: int, item_bytes: int = variant.operand_bytes) -> Blocks:
            return Blocks.reserve(layout, ceil_div(columns, BLOCK), variant.parts * item_bytes)

        def hidden_layers(distinct: int) -> list[Blocks]:
            """One matrix for each hidden layer, in rotation among `distinct` buffers."""
            pool = [matrix(layer.n_out) for layer in self.layers[:-1][:distinct]]
            return [pool[index % distinct] for index in range(len(self.layers) - 1)]

        depth = len(self.layers)
        keeps_output = network.activation.name == "ReLU"
        needs_values = bool(variant.request.dparams) or (variant.backward and keeps_output)
        self.values = [
            matrix(feature_count(variant)),
            *hidden_layers(depth if needs_values else 2),
        ]  # Layers' inputs.
        self.kept = hidden_layers(depth) if variant.backward and not keeps_output else self.values[1:]
        self.sums = matrix(self.layers[-1].n_out, variant.real_bytes)
        self.deltas = [*hidden_layers(2), matrix(self.layers[-1].n_out)] if variant.backward else [NO_ROWS]
        self.forward_scales = layout.reserve(variant.parts * SCALE_BYTES)
        self.term_scales = layout.reserve(term_scale_bytes(variant))
        self.last_deltas, self.last_term_scales = self.deltas[-1], self.term_scales  # For the last layer's gradient.
        if variant.parts_apart and variant.backward:
            self.last_deltas = matrix(self.layers[-1].n_out)
            self.last_term_scales = layout.reserve(term_scale_bytes(variant))

    def _weight_gradient(self, index: int) -> WeightGradient:
        layer, is_last = self.layers[index], index + 1 == len(self.layers)
        deltas, scales = (
            (self.last_deltas, self.last_term_scales) if is_last else (self.deltas[index], self.term_scales)
        )
        problems = [Problem.of_weights(layer, deltas, self.values[index], scales)]
        if layer.skip is not None:
            target = Struct(weights=layer.skip, bias=-1, rows=layer.n_out, columns=self.layers[0].n_in)
            problems.append(Problem(deltas, self.values[0], scales, target))
        return WeightGradient(self.variant, problems)

    def _edge_kernel(self, name: str, network: Network) -> Kernel:
        source = FieldSource(self.variant)
        source.scales(network.activation if self.variant.scaled else Activation("None"))
        if name == "layer_outputs":
            source.activation("OutputActivation", network.output_activation)
            source.outputs()
            return source.kernel("mlp/layered/outputs.cu", name, EDGE_THREADS)
        layers = network.layers if self.variant.scales_biases else [Layer(0, 0, 0)]  # Other models share the kernel.
        source.layers("LAYERS", layers)
        source.define(DEPTH=len(layers) - 1)
        if self.direct:
            source.define(N_INPUTS=self.variant.model.n_inputs)
            source.alias(Inputs=self.direct.declare(source))
        else:
            source.include("fields/buffers.cuh")
            source.alias(Inputs="Features")
        return source.kernel("mlp/layered/inputs.cu", name, EDGE_THREADS)

    def adders(self, capacity: int) -> int:
        """How many may add to one weight's gradient in a launch."""
        return max(each.adders(capacity) for each in self.weight_gradients)

    def extra_bytes(self, capacity: int) -> int:
        """The scratch memory that does not grow with each row."""
        return self.packed.bytes

    def start(self, queue: Queue, params: list[int], gradient: Gradient, extra: int) -> Callable[[Chunk], None]:
        """Returns what runs a chunk through the network. `extra` is the address of `extra_bytes`."""
        parameters = _Parameters(params, gradient, self.packed.pack(queue, params, extra))

        def run(chunk: Chunk) -> None:
            self._forward(chunk, parameters)
            if self.variant.backward:
                self._backward(chunk, parameters)

        return run

    def _product(self, chunk: Chunk, parameters: _Parameters, rows: Blocks, matrix: _Matrix) -> Struct:
        """Product. A skip that the layer does not have is an empty one."""
        place = self.places.get(matrix)
        if place is None:
            return self.no_product
        return Struct(rows=rows.arguments(chunk), weights=by_part([address + place for address in parameters.blocks]))

    def _forward_epilogue(self, chunk: Chunk, parameters: _Parameters, index: int, **results: Struct) -> Struct:
        """ForwardEpilogue, and the members that its subclass adds."""
        layer, values = self.layers[index], Struct(parts=by_part(parameters.values))
        reader = layer.skip if index else layer.weights
        return Struct(
            bias=Struct(parameters=values, offset=layer.bias or 0, count=0 if layer.bias is None else layer.n_out),
            x=chunk.real_x(),
            rows=chunk.counted_rows(),
            matrix=-1 if reader is None else reader,
            neurons=layer.n_out,
            features=self.layers[0].n_in,
            forward=chunk.row_values(self.forward_scales),
            **results,
        )

    def _forward(self, chunk: Chunk, parameters: _Parameters) -> None:
        rows = round_up(chunk.rows, self.row_multiple)
        chunk.queue.launch(
            self.load_inputs,
            rows // EDGE_ROWS,
            features=Struct(x=chunk.x()) if self.direct else self.buffers.features(chunk),
            rows=chunk.counted_rows(),
            parameters=parameters.values[0],
            forward=chunk.row_values(self.forward_scales),
            inputs=self.values[0].arguments(chunk),
        )
        for index, layer in enumerate(self.layers):
            main = self._product(chunk, parameters, self.values[index], _Matrix(layer, False, True))
            skip = self._product(chunk, parameters, self.values[0], _Matrix(layer, True, True))
            if index + 1 == len(self.layers):
                product, results = self.to_sums, {"result": self.sums.arguments(chunk)}
            else:
                values, kept = self.values[index + 1], self.kept[index]
                kept_matrix = NO_MATRIX if kept == values else kept.arguments(chunk)
                product, results = self.to_values, {"values": values.arguments(chunk), "kept": kept_matrix}
            product.launch(chunk, rows, [main, skip], self._forward_epilogue(chunk, parameters, index, **results))
        self._finish(chunk, rows)

    def _finish(self, chunk: Chunk, rows: int) -> None:
        chunk.queue.launch(
            self.finish_outputs,
            rows // EDGE_ROWS,
            outputs=chunk.outputs(),
            rows=chunk.counted_rows(),
            sums=self.sums.arguments(chunk),
            deltas=self.deltas[-1].arguments(chunk),
            forward=chunk.row_values(self.forward_scales),
            backward=chunk.row_values(self.buffers.backward_scales),
            term_scales=chunk.row_values(self.term_scales),
            last_deltas=self.last_deltas.arguments(chunk),
            last_term_scales=chunk.row_values(self.last_term_scales),
        )

    def _backward(self, chunk: Chunk, parameters: _Parameters) -> None:
        rows, reached_features = round_up(chunk.rows, self.row_multiple), False
        forward, backward = map(chunk.row_values, (self.forward_scales, self.buffers.backward_scales))
        for index, layer in reversed(list(enumerate(self.layers))):
            main, skip = (
                self._product(chunk, parameters, self.deltas[index], _Matrix(layer, each, False))
                for each in (False, True)
            )
            if self.weight_gradients:
                self.weight_gradients[index].add(chunk, parameters.gradient)
            if index:
                kept, deltas = self.kept[index - 1].arguments(chunk), self.deltas[index - 1].arguments(chunk)
                epilogue = Struct(forward=forward, backward=backward, kept=kept, deltas=deltas)
                self.to_deltas.launch(chunk, rows, [main, self.no_product], epilogue)
            if self.to_features and (index == 0 or layer.skip is not None):
                epilogue = Struct(gradients=self.buffers.gradients(chunk), add=int(reached_features))
                self.to_features.launch(chunk, rows, [skip, self.no_product if index else main], epilogue)
                reached_features = True
