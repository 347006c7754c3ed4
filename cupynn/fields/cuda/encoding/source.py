"""The generated lines that all the kernels of an encoding share."""

from __future__ import annotations

from typing import Literal

from cupynn.fields.cuda.source import FieldSource
from cupynn.fields.cuda.variant import Variant, mask
from cupynn.runtime.kernel import c_type

Jacobian = Literal["Unused", "Saved", "Read"]


def declare_sample(
    source: FieldSource, lanes: int, adds_to_tables: bool = False, jacobian: Jacobian = "Unused"
) -> None:
    """What encodings/sample.cuh needs, but for N_INPUTS and the Domain."""
    request = source.variant.request
    source.define(LANES=lanes, X_PARTS=mask(request.x), LEVELS_BY_ROW=request.levels_by_row)
    source.define(PARAMETER_PARTS=mask(request.params), WANTED_DPARAMS=mask(request.dparams) * adds_to_tables)
    source.include("fields/buffers.cuh")
    source.lines.append(f"constexpr Jacobian JACOBIAN = Jacobian::{jacobian};")


def encoding_source(
    variant: Variant, lanes: int, has_network: bool, reads_g: bool, adds_to_tables: bool, jacobian: Jacobian = "Unused"
) -> FieldSource:
    source = FieldSource(variant)
    source.define(N_INPUTS=variant.model.n_inputs)
    declare_sample(source, lanes, adds_to_tables, jacobian)
    source.domain()
    source.alias(Output="Real" if has_network else c_type(variant.output))
    if reads_g:
        source.alias(Cotangent="FeatureGradients" if has_network else f"InputMatrix<Output, {mask(variant.request.g)}>")
    return source
