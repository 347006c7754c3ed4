"""Launches the product that turns stored deltas and inputs into matrices' gradients."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from cupynn.fields.cuda.chunk import Chunk, Gradient, ScratchLayout
from cupynn.fields.cuda.features import SCALE_BYTES
from cupynn.fields.cuda.source import FieldSource
from cupynn.fields.cuda.variant import BLOCK, RESERVED_SHARED_BYTES, Variant
from cupynn.fields.spec.model import Activation, Layer
from cupynn.runtime.arguments import Struct
from cupynn.runtime.kernel import ceil_div

WARPS_ON_A_MULTIPROCESSOR = 8
MOST_PROBLEMS = 8  # In one launch.
LEAST_TERMS = 16  # Tiles times parts, for a block; fewer would spend more on the closing atomics than on the product.


class Blocks(NamedTuple):
    """A matrix in scratch memory, `width` blocks wide."""

    place: int
    width: int

    @classmethod
    def reserve(cls, layout: ScratchLayout, width: int, number_bytes: int) -> Blocks:
        """`number_bytes` is the size of all the parts of one value."""
        return cls(layout.reserve(width * BLOCK * number_bytes), width)

    def arguments(self, chunk: Chunk) -> Struct:
        """BlockMatrix."""
        return Struct(blocks=chunk.scratch(self.place), width=self.width)


class Problem(NamedTuple):
    """One matrix's gradient. A launch takes a group of them."""

    deltas: Blocks
    inputs: Blocks
    term_scales: int  # A place in scratch memory.
    target: Struct  # GradientTarget.

    @classmethod
    def of_weights(cls, layer: Layer, deltas: Blocks, inputs: Blocks, term_scales: int) -> Problem:
        bias = -1 if layer.bias is None else layer.bias
        target = Struct(weights=layer.weights, bias=bias, rows=layer.n_out, columns=layer.n_in)
        return cls(deltas, inputs, term_scales, target)


def pipeline_stages(variant: Variant, stage_bytes: int, blocks: int) -> int:
    """Up to four, in the shared memory that each of `blocks` blocks has; but two matter more than a second block."""
    available = variant.limits.shared_bytes - RESERVED_SHARED_BYTES * blocks
    if stage_bytes > available:
        raise RuntimeError(f"this pass needs {stage_bytes:,} bytes of shared memory, and the GPU has {available:,}")
    return min(4, max(available // blocks // stage_bytes, min(2, available // stage_bytes)))


class WeightGradient:
    """With `x_padding`, there is one problem, whose inputs are not in scratch but are x, then columns of that value."""

    def __init__(self, variant: Variant, problems: Sequence[Problem], x_padding: float | None = None) -> None:
        self.variant, self.x_padding = variant, x_padding
        height, width = (
            max(problem.deltas.width for problem in problems),
            max(problem.inputs.width for problem in problems),
        )
        warpgroups = variant.has_warpgroups and min(height, width) > 4
        if warpgroups:
            own_height, own_width, down, across = 2, 8, 4, 2 if width > 8 else 1
        else:
            sides = (2, 4) if variant.operand == "float64" else (4, 4)  # They fill 128 registers.
            own_height, own_width = (
                side if size > side else 2 if size > 2 else 1 for size, side in zip((height, width), sides, strict=True)
            )
            wide = width > 2 * own_width and variant.scaled  # A wider region reads the deltas less often.
            down, across = 2, 4 if wide else 2
        self.region = down * own_height, across * own_width
        blocks = WARPS_ON_A_MULTIPROCESSOR // (down * across)
        self.most_blocks = blocks * variant.limits.multiprocessors
        self.batches = [problems[first : first + MOST_PROBLEMS] for first in range(0, len(problems), MOST_PROBLEMS)]

        roomy = variant.scaled and variant.has_room
        terms = max(1, (96 // blocks if roomy else 0) // sum(self.region))
        scale_bytes = SCALE_BYTES * (1 + variant.scales_biases)
        stage_bytes = terms * BLOCK * (sum(self.region) * BLOCK * variant.operand_bytes + scale_bytes)
        stages = pipeline_stages(variant, stage_bytes, blocks)
        source = FieldSource(variant)
        source.scales(Activation("None"))
        source.define(HEIGHT=own_height, WIDTH=own_width, WARPS_ACROSS=across, TERMS_PER_STEP=terms)
        source.define(STAGES=stages, MIN_BLOCKS=blocks, MOST_PROBLEMS=MOST_PROBLEMS, WARPGROUPS=warpgroups)
        source.define(READS_X=x_padding is not None)
        shared_bytes = stages * stage_bytes + 32 * variant.parts
        self.kernel = source.kernel(
            "mlp/weights/weight_gradient.cu", "weight_gradient", 32 * down * across, shared_bytes, warpgroups
        )

    def _regions(self, problem: Problem) -> int:
        return ceil_div(problem.deltas.width, self.region[0]) * ceil_div(problem.inputs.width, self.region[1])

    def _most_shares(self, problems: Sequence[Problem], rows: int) -> int:
        least_rows = ceil_div(LEAST_TERMS, self.variant.parts) * BLOCK
        return max(1, min(self.most_blocks // sum(map(self._regions, problems)), ceil_div(rows, least_rows)))

    def adders(self, capacity: int) -> int:
        return max(self._most_shares(problems, capacity) for problems in self.batches)

    def add(self, chunk: Chunk, gradient: Gradient) -> None:
        tiles = ceil_div(chunk.rows, BLOCK)
        x = Struct(x=chunk.real_x(), columns=self.variant.model.n_inputs, padding=float(self.x_padding or 0))
        for problems in self.batches:
            tiles_per_share = ceil_div(tiles, self._most_shares(problems, chunk.rows))
            described = [self._arguments(chunk, problem) for problem in problems]
            described += described[-1:] * (MOST_PROBLEMS - len(problems))  # No block reaches these.
            blocks = sum(map(self._regions, problems)), ceil_div(tiles, tiles_per_share)
            for part, address in enumerate(gradient.parts):
                if address:
                    chunk.queue.launch(
                        self.kernel,
                        blocks,
                        gradient=gradient.copies(part),
                        part=part,
                        rows=chunk.counted_rows(),
                        tiles_per_share=tiles_per_share,
                        problems=described,
                        x=x,
                    )

    def _arguments(self, chunk: Chunk, problem: Problem) -> Struct:
        return Struct(
            deltas=problem.deltas.arguments(chunk),
            inputs=problem.inputs.arguments(chunk),
            term_scales=chunk.row_values(problem.term_scales),
            target=problem.target,
            regions=self._regions(problem),
        )
