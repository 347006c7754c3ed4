"""Chooses and launches the kernel for narrow networks in float64, such as those that solve equations."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

from cupynn.fields.cuda.chunk import Chunk, Gradient, ScratchLayout
from cupynn.fields.cuda.features import FeatureBuffers, feature_count, wants_feature_gradient
from cupynn.fields.cuda.source import FieldSource
from cupynn.fields.cuda.variant import BLOCK, RESERVED_SHARED_BYTES, Variant
from cupynn.fields.spec.model import Network
from cupynn.runtime.device import Queue
from cupynn.runtime.kernel import ceil_div, round_up

PIECE = 8  # The columns that a warp takes.
WIDEST, MOST_PARTS = 64, 8
WIDEST_OVER_REALS = 32  # Past this, the fused kernel's products outweigh its activations.
# Layers times parts, of a backward pass. Each takes 32 bytes of stack, which the driver reserves for every thread that
# the device can hold.
MOST_KEPT = 64
WARPS, PARTS_AT_FULL_WARPS = 16, 6  # Of a multiprocessor. More parts need twice the registers.


class NarrowShape(NamedTuple):
    widest: int  # Of the inputs and all the layers.
    row_tiles: int
    warps: int
    shared_bytes: int
    blocks_per_multiprocessor: int


def narrow_shape(variant: Variant, network: Network) -> NarrowShape | None:
    """None if the pass is not for this kernel."""
    layers, parts = network.layers, variant.parts
    is_plain = len(layers) > 1 and all(layer.skip is None for layer in layers) and variant.has_real_weights
    if variant.operand != "float64" or not is_plain or parts > MOST_PARTS or variant.limits.capability < 80:
        return None
    if variant.backward and (len(layers) - 1) * parts > MOST_KEPT:
        return None
    widest = round_up(max(feature_count(variant), *[layer.n_out for layer in layers]), PIECE)
    if widest > WIDEST or (parts == 1 and (widest > WIDEST_OVER_REALS or network.activation.name.endswith("ReLU"))):
        return None
    most_warps = WARPS if parts <= PARTS_AT_FULL_WARPS else WARPS // 2
    for row_tiles in 4, 2, 1:  # More rows in a block mean fewer atomics for the weight gradient.
        warps = row_tiles * ceil_div(layers[0].n_out, PIECE)
        shared_bytes = 2 * parts * row_tiles * BLOCK * (widest + 4) * variant.real_bytes
        by_shared = (variant.limits.shared_bytes + RESERVED_SHARED_BYTES) // (shared_bytes + RESERVED_SHARED_BYTES)
        if blocks := min(most_warps // warps, by_shared):
            return NarrowShape(widest, row_tiles, warps, shared_bytes, blocks)
    return None


class NarrowNetwork:
    direct = None

    def __init__(self, variant: Variant, network: Network, shape: NarrowShape, layout: ScratchLayout) -> None:
        self.variant, self.buffers = variant, FeatureBuffers(variant, layout)
        self.row_multiple = shape.row_tiles * BLOCK
        self.most_blocks = shape.blocks_per_multiprocessor * variant.limits.multiprocessors
        source = FieldSource(variant)
        source.define(WIDEST=shape.widest, ROW_TILES=shape.row_tiles, MIN_BLOCKS=shape.blocks_per_multiprocessor)
        source.define(DEPTH=len(network.layers) - 1, N_FEATURES=feature_count(variant))
        source.define(WANTS_INPUT_GRADIENT=wants_feature_gradient(variant))
        source.define(WANTS_WEIGHT_GRADIENT=bool(variant.request.dparams))
        source.layers("LAYERS", network.layers)
        source.scales(network.activation)
        source.activation("OutputActivation", network.output_activation)
        source.outputs()
        self.kernel = source.kernel("mlp/narrow/network.cu", "narrow_network", 32 * shape.warps, shape.shared_bytes)

    def adders(self, capacity: int) -> int:
        """Each block adds to every weight's gradient."""
        return min(self.most_blocks, ceil_div(capacity, self.row_multiple))

    def extra_bytes(self, capacity: int) -> int:
        return 0

    def start(self, queue: Queue, params: list[int], gradient: Gradient, extra: int) -> Callable[[Chunk], None]:
        """Returns what runs a chunk through the network."""

        def run(chunk: Chunk) -> None:
            queue.launch(
                self.kernel,
                self.adders(chunk.rows),
                features=self.buffers.features(chunk),
                feature_gradients=self.buffers.gradients(chunk),
                outputs=chunk.outputs(),
                rows=chunk.counted_rows(),
                parameters=params[0],
                gradient=gradient.copies(-1),
            )

        return run
