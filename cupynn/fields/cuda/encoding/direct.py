"""Encodings simple enough for a network's own kernels to compute from x, which saves a trip through memory."""

from __future__ import annotations

from typing import NamedTuple

from cupynn.fields.cuda.source import FieldSource
from cupynn.fields.cuda.variant import Variant, mask
from cupynn.fields.encodings.base import Constant
from cupynn.fields.encodings.composite import side_by_side
from cupynn.fields.encodings.per_input import IdentityBasis, PerInput


class DirectFeatures(NamedTuple):
    encoding: PerInput
    padding: float

    @property
    def is_x(self) -> bool:
        """Whether they are x unchanged, and padding."""
        return self.encoding == IdentityBasis(0, self.encoding.n_dims)

    def declare(self, source: FieldSource) -> str:
        """Adds what the C++ type needs to `source`, which has N_INPUTS, and returns its name."""
        source.define(X_PARTS=mask(source.variant.request.x), X_PAIRED=mask(source.variant.x_paired))
        source.include("fields/mlp/direct_features.cuh")
        return f"DirectFeatures<{self.encoding.basis_type(source)}, {source.number(self.padding)}>"


def direct_features(variant: Variant) -> DirectFeatures | None:
    if variant.model.bounds:  # Only an encoding's own kernels map them.
        return None
    n_inputs = variant.model.n_inputs
    first, *rest = side_by_side(variant.model.encoding)
    if not isinstance(first, PerInput) or first.n_dims != n_inputs or not first.width:
        return None
    if first.width > n_inputs and (variant.request.dx or variant.parts > 1):
        return None
    match rest:
        case []:
            return DirectFeatures(first, 0.0)
        case [Constant(_, padding)]:
            return DirectFeatures(first, padding)
    return None
