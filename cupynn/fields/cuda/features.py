"""The scratch buffers between an encoding and a network."""

from __future__ import annotations

from cupynn.fields.cuda.chunk import Chunk, ScratchLayout, by_part
from cupynn.fields.cuda.variant import BLOCK, ITEM_BYTES, Variant
from cupynn.runtime.arguments import Struct

SCALE_BYTES = 4


def feature_count(variant: Variant) -> int:
    """A network whose encoding is empty still reads one block, of zeros."""
    return max(variant.model.encoding.width, BLOCK)


def term_scale_bytes(variant: Variant) -> int:
    """Of one row, in what `save_terms` writes."""
    return (variant.parts + variant.scales_biases) * SCALE_BYTES


def wants_table_gradient(variant: Variant) -> bool:
    return bool(variant.request.dparams) and bool(variant.model.trainable)


def wants_feature_gradient(variant: Variant) -> bool:
    return bool(variant.request.dx) or wants_table_gradient(variant)


class FeatureBuffers:
    """Without `has_values` there is room only for the features' gradients."""

    def __init__(self, variant: Variant, layout: ScratchLayout, has_values: bool = True) -> None:
        width, parts = feature_count(variant), variant.parts
        self.pair_bytes = 2 * ITEM_BYTES[variant.feature]
        self.real_bytes_per_row = width * ITEM_BYTES[variant.feature]
        self.real = layout.reserve(self.real_bytes_per_row * has_values)
        self.rest = [layout.reserve(width * variant.real_bytes * has_values) for _ in range(1, parts)]
        gradient_bytes = width * variant.operand_bytes * wants_feature_gradient(variant)
        self.gradient_parts = [layout.reserve(gradient_bytes) for _ in range(parts)]
        self.backward_scales = layout.reserve(parts * SCALE_BYTES * variant.backward)

    def features(self, chunk: Chunk) -> Struct:
        """Features."""
        real = chunk.column_pairs(self.real)
        if chunk.residual:
            real = Struct(pairs=chunk.residual + chunk.first_row * self.pair_bytes, rows=chunk.whole_batch)
        return Struct(real=real, rest=by_part([Struct(pairs=0, rows=0), *map(chunk.column_pairs, self.rest)]))

    def gradients(self, chunk: Chunk) -> Struct:
        """FeatureGradients."""
        parts = by_part(map(chunk.column_pairs, self.gradient_parts))
        return Struct(parts=parts, scales=chunk.row_values(self.backward_scales))
