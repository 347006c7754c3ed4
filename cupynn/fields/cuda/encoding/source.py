"""The generated lines that all the kernels of an encoding share."""

from __future__ import annotations

from cupynn.fields.cuda.source import FieldSource
from cupynn.fields.cuda.variant import Variant, mask
from cupynn.runtime.kernel import c_type


def encoding_source(
    variant: Variant, lanes: int, has_network: bool, reads_g: bool, adds_to_tables: bool
) -> FieldSource:
    source = FieldSource(variant)
    source.define(LANES=lanes, N_INPUTS=variant.model.n_inputs, X_PARTS=mask(variant.request.x))
    source.define(
        PARAMETER_PARTS=mask(variant.request.params), WANTED_DPARAMS=mask(variant.request.dparams) * adds_to_tables
    )
    source.define(LEVELS_BY_ROW=variant.request.levels_by_row)
    source.include("fields/buffers.cuh")
    source.domain()
    source.alias(Output="Real" if has_network else c_type(variant.output))
    if reads_g:
        source.alias(Cotangent="FeatureGradients" if has_network else f"InputMatrix<Output, {mask(variant.request.g)}>")
    return source
