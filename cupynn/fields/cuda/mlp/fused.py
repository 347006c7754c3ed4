"""Launches the fused kernel: the resident and streamed paths."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from math import gcd

from cupynn.fields.cuda.chunk import Chunk, Gradient, ScratchLayout
from cupynn.fields.cuda.encoding.direct import direct_features
from cupynn.fields.cuda.features import FeatureBuffers, term_scale_bytes, wants_feature_gradient
from cupynn.fields.cuda.mlp.packed_weights import PackedWeights
from cupynn.fields.cuda.mlp.paths import FusedShape
from cupynn.fields.cuda.mlp.weight_gradient import Blocks, Problem, WeightGradient
from cupynn.fields.cuda.source import FieldSource
from cupynn.fields.cuda.variant import BLOCK, mask
from cupynn.fields.spec import model
from cupynn.runtime.arguments import Struct
from cupynn.runtime.device import Queue
from cupynn.runtime.kernel import Kernel, ceil_div, literal
from cupynn.runtime.primitive import VECTOR_BYTES

DEEPEST_PANEL = 16  # In blocks.


def _panel_depth(width: int) -> int:
    """As in `PassingWeights`."""
    return width if width <= DEEPEST_PANEL else gcd(width, DEEPEST_PANEL)


class FusedNetwork:
    def __init__(self, network: model.Network, shape: FusedShape, layout: ScratchLayout) -> None:
        self.variant = variant = shape.variant
        self.network, self.shape = network, shape
        self.row_multiple = shape.block_rows
        self.most_blocks = shape.blocks_per_multiprocessor * variant.limits.multiprocessors
        self.direct = direct_features(variant)
        self.buffers = None if self.direct else FeatureBuffers(variant, layout)
        self.packed = None if shape.holds_weights else self._weights_in_order_of_use()
        self.x_padding = self._padding_if_gradient_reads_x()
        self.kernel = self._kernel()
        self.weight_gradients = self._reserve_streams(layout) if shape.gradient == "streamed" else []

    def _padding_if_gradient_reads_x(self) -> float | None:
        """Wide inputs are most of what is streamed, and need no copy where x already holds them as operands."""
        variant, shape, direct = self.variant, self.shape, self.direct
        holds_operands = direct and direct.is_x and variant.x_paired and not variant.scaled
        is_worth_a_launch = shape.gradient == "streamed" and shape.inputs > shape.hidden
        return direct.padding if direct and holds_operands and is_worth_a_launch else None

    def _weights_in_order_of_use(self) -> PackedWeights:
        shape, layers = self.shape, self.network.layers
        packed = PackedWeights(self.variant, shape.step_blocks)
        widths = shape.inputs, *[shape.hidden] * shape.depth, shape.outputs
        for index, layer in enumerate(layers):
            results, operands = widths[index + 1], widths[index]
            panel = 1 if index == shape.depth else shape.group, _panel_depth(operands)
            walks = shape.walks_inputs and index == 0
            packed.add_in_panels(layer, False, (results, operands), (results, 1) if walks else panel)
        if self.variant.backward:
            for index in reversed(range(0 if wants_feature_gradient(self.variant) else 1, len(layers))):
                results, operands = widths[index], widths[index + 1]
                panel = shape.group if index else 1, _panel_depth(operands)
                packed.add_in_panels(layers[index], True, (results, operands), panel)
        return packed.finish()

    def _reserve_streams(self, layout: ScratchLayout) -> list[WeightGradient]:
        shape, parts = self.shape, self.variant.parts

        def matrices(*widths: int) -> list[Blocks]:
            return [Blocks.reserve(layout, width, parts * self.variant.operand_bytes) for width in widths]

        reads_x = self.x_padding is not None
        inputs = [Blocks(0, shape.inputs)] if reads_x else matrices(shape.inputs)
        inputs += matrices(*[shape.hidden] * shape.depth)
        deltas = matrices(*[shape.hidden] * shape.depth, shape.outputs)
        self.streams = {"inputs": inputs[0], "values": inputs[1], "deltas": deltas[0], "output_deltas": deltas[-1]}
        scale_bytes = term_scale_bytes(self.variant)
        self.term_scales = layout.reserve(scale_bytes)
        self.last_term_scales = layout.reserve(scale_bytes) if self.variant.parts_apart else self.term_scales
        scales = [*[self.term_scales] * shape.depth, self.last_term_scales]
        problems = [Problem.of_weights(*each) for each in zip(self.network.layers, deltas, inputs, scales, strict=True)]
        # One launch gives every matrix the same tiles and shares. Beside wide layers, the first and last waste theirs.
        apart = shape.hidden > (16 if self.variant.scaled else 4)
        launch = partial(WeightGradient, self.variant)
        if not apart and not reads_x:
            return [launch(problems)]
        later = (problems[-1:], problems[1:-1]) if apart else (problems[1:],)
        return [*[launch(each) for each in later if each], launch(problems[:1], self.x_padding)]

    def _kernel(self) -> Kernel:
        variant, network, shape = self.variant, self.network, self.shape
        source = FieldSource(variant)
        source.define(INPUT_BLOCKS=shape.inputs, HIDDEN_BLOCKS=shape.hidden, DEPTH=shape.depth, GROUP=shape.group)
        source.define(ROW_TILES=shape.row_tiles, MIN_BLOCKS=shape.blocks_per_multiprocessor)
        source.define(
            BUFFERS_RESULTS=shape.buffers_results, WALKS_INPUTS=shape.walks_inputs, TEAM_WARPS=shape.team_warps
        )
        source.define(GRADIENT_READS_X=self.x_padding is not None, SUMS_ON_WARPGROUPS=shape.sums_on_warpgroups)
        vector = VECTOR_BYTES // variant.real_bytes
        source.define(WEIGHTS_ALIGNED=not any(each.n_in % vector or each.weights % vector for each in network.layers))
        source.define(WANTS_INPUT_GRADIENT=wants_feature_gradient(variant), N_INPUTS=variant.model.n_inputs)
        source.define(WANTED_DX=mask(variant.request.dx) * bool(self.direct))
        source.layers("LAYERS", network.layers)
        source.scales(network.activation)
        source.coordinates()
        source.activation("OutputActivation", network.output_activation)
        source.outputs()
        for header in ("inputs", "kept", "resident_gradient", "weights"):
            source.include(f"fields/mlp/fused/{header}.cuh")
        inputs, weights = self._declare_inputs(source), "HeldWeights"
        if self.packed:
            step = shape.step_blocks
            weights = f"PassingWeights<{ceil_div(self.packed.blocks, step)}, {step}, {shape.ring_blocks // step}>"
        resident = f"ResidentGradient<{literal(shape.keep != 'InScratch')}, {literal(shape.holds_sums)}>"
        gradient = {"none": "NoGradient", "resident": resident, "streamed": "StreamedGradient"}[shape.gradient]
        source.alias(Inputs=inputs, Weights=weights, Gradient=gradient)
        source.lines.append(f"constexpr Keep KEEP = Keep::{shape.keep};")
        return source.kernel(
            "mlp/fused/network.cu",
            "fused_network",
            32 * shape.warps,
            shape.shared_bytes,
            shape.group > 1 or shape.sums_on_warpgroups,
        )

    def _declare_inputs(self, source: FieldSource) -> str:
        return f"DirectInputs<{self.direct.declare(source)}>" if self.direct else "EncodedInputs"

    def _input_arguments(self, chunk: Chunk) -> Struct:
        if self.buffers:
            return Struct(features=self.buffers.features(chunk), gradients=self.buffers.gradients(chunk))
        return Struct(x=chunk.x(), dx=chunk.dx())

    def _blocks(self, rows: int) -> int:
        return min(self.most_blocks, ceil_div(rows, self.shape.team_warps * self.shape.row_tiles * BLOCK))

    def adders(self, capacity: int) -> int:
        """How many may add to one weight's gradient in a launch."""
        if self.weight_gradients:
            return max(each.adders(capacity) for each in self.weight_gradients)
        smallest = self.shape.hidden * min(self.shape.inputs, self.shape.hidden, self.shape.outputs)
        return self._blocks(capacity) * ceil_div(self.shape.warps, smallest)  # Spare warps share a slice.

    def extra_bytes(self, capacity: int) -> int:
        """The scratch memory that does not grow with each row: packed weights, and then what warps keep."""
        shape = self.shape
        kept_blocks = self._blocks(capacity) * shape.warps * shape.slabs * shape.depth * shape.hidden
        kept_bytes = kept_blocks * self.variant.block_bytes if shape.keep == "InScratch" else 0
        return (self.packed.bytes if self.packed else 0) + kept_bytes

    def start(self, queue: Queue, params: list[int], gradient: Gradient, extra: int) -> Callable[[Chunk], None]:
        """Returns what runs a chunk through the network. `extra` is the address of `extra_bytes`."""
        kept = extra
        if self.packed:
            self.packed.pack(queue, params, extra)
            kept += self.packed.bytes

        def run(chunk: Chunk) -> None:
            queue.launch(
                self.kernel,
                self._blocks(chunk.rows),
                inputs=self._input_arguments(chunk),
                outputs=chunk.outputs(),
                x=chunk.real_x(),
                rows=chunk.counted_rows(),
                parameters=params[0],
                packed_weights=extra,
                scratch=kept,
                gradient=self._gradient_arguments(chunk, gradient),
            )
            for each in self.weight_gradients:
                each.add(chunk, gradient)

        return run

    def _gradient_arguments(self, chunk: Chunk, gradient: Gradient) -> Struct:
        if self.weight_gradients:
            streams = {name: chunk.scratch(matrix.place) for name, matrix in self.streams.items()}
            hidden_terms, last_terms = map(chunk.row_values, (self.term_scales, self.last_term_scales))
            return Struct(**streams, hidden_terms=hidden_terms, last_terms=last_terms, tiles=chunk.capacity // BLOCK)
        return Struct(gradient=gradient.copies(-1)) if self.shape.gradient == "resident" else Struct(unused=0)
