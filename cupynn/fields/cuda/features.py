"""The scratch buffers between an encoding and a network."""

from __future__ import annotations

from cupynn.fields.calculus.numbers import REAL
from cupynn.fields.cuda.chunk import Chunk, ScratchLayout, by_part
from cupynn.fields.cuda.variant import BLOCK, ITEM_BYTES, Variant
from cupynn.fields.encodings.composite import side_by_side
from cupynn.fields.encodings.grid.encoding import Grid
from cupynn.fields.spec.model import Model
from cupynn.runtime.arguments import Struct

SCALE_BYTES = 4
SLOPE_BYTES = 2
LEAST_CORNERS = 8  # For a saved Jacobian.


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


def only_grid(model: Model) -> tuple[Grid, int] | None:
    """The grid and its first column, if nothing else has tables and its values are not combined with others."""
    children, grids = side_by_side(model.encoding), model.trainable
    if len(grids) != 1 or not isinstance(grids[0], Grid) or grids[0] not in children:
        return None
    return grids[0], sum(child.width for child in children[: children.index(grids[0])])


def _jacobian_columns(variant: Variant) -> int:
    """Of a grid whose slopes this pass saves or can read. With few corners, gathering again moves no more bytes."""
    request, found = variant.request, only_grid(variant.model)
    saves = request.algebra == REAL and bool(request.dx)
    reads = request.algebra == REAL.with_epsilon() and request.x == (0, 1)
    if not (found and variant.scaled and request.params == (0,) and (saves or reads)):
        return 0
    grid = found[0]
    return grid.width * grid.n_dims if grid.corners >= LEAST_CORNERS and grid.n_features % 2 == 0 else 0


class FeatureBuffers:
    """Without `has_values` there is room only for the features' gradients."""

    def __init__(self, variant: Variant, layout: ScratchLayout, has_values: bool = True) -> None:
        width, parts = feature_count(variant), variant.parts
        self.pair_bytes = 2 * ITEM_BYTES[variant.feature]
        self.real_bytes_per_row = width * ITEM_BYTES[variant.feature]
        self.real = layout.reserve(self.real_bytes_per_row * has_values)
        self.jacobian_bytes_per_row = _jacobian_columns(variant) * SLOPE_BYTES * has_values
        self.saves_jacobian = self.jacobian_bytes_per_row > 0 and parts == 1
        self.own_jacobian = layout.reserve(self.jacobian_bytes_per_row * self.saves_jacobian)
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

    def jacobian(self, chunk: Chunk) -> Struct:
        """ColumnPairs. In a residual it follows the features."""
        if not chunk.residual:
            return chunk.column_pairs(self.own_jacobian)
        first = chunk.residual + chunk.whole_batch * self.real_bytes_per_row
        return Struct(pairs=first + chunk.first_row * 2 * SLOPE_BYTES, rows=chunk.whole_batch)

    def gradients(self, chunk: Chunk) -> Struct:
        """FeatureGradients."""
        parts = by_part(map(chunk.column_pairs, self.gradient_parts))
        return Struct(parts=parts, scales=chunk.row_values(self.backward_scales))
