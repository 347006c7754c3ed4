"""An encoding as a C++ type, made from the templates in `kernels_cu/fields/encodings`."""

from __future__ import annotations

from math import gcd
from typing import get_args, get_type_hints

from cupynn.fields.cuda.source import Source, known
from cupynn.fields.cuda.variant import Variant, mask
from cupynn.fields.spec import model
from cupynn.runtime.kernel import c_type, constants
from cupynn.runtime.primitive import VECTOR_BYTES

_GRID_NAMES = {key: get_args(hint) for key, hint in get_type_hints(model.Grid).items()}


def encoding_source(variant: Variant, lanes: int, has_network: bool, reads_g: bool, adds_to_tables: bool) -> Source:
    """What all the kernels of an encoding need."""
    source = Source(variant)
    source.define(LANES=lanes, N_INPUTS=variant.model.n_inputs, X_PARTS=mask(variant.request.x))
    source.define(
        PARAMETER_PARTS=mask(variant.request.params), WANTED_DPARAMS=mask(variant.request.dparams) * adds_to_tables
    )
    source.include("fields/buffers.cuh")
    source.alias(Output="Real" if has_network else c_type(variant.output))
    if reads_g:
        source.alias(Cotangent="FeatureGradients" if has_network else f"InputMatrix<Output, {mask(variant.request.g)}>")
    return source


def encoding_type(source: Source, node: model.Encoding) -> str:
    """Adds what the type needs to `source`, and returns its name."""

    def template(header: str, name: str, *arguments: int | str) -> str:
        source.include(f"fields/encodings/{header}.cuh")
        return f"{name}<{', '.join(map(str, arguments))}>"

    match node:
        case model.Grid():
            return template("grid/grid", "Grid", grid_settings(source, node))
        case model.SphericalHarmonics():
            return template("harmonics", "SphericalHarmonics", int(node.begin), int(node.degree))
        case model.Constant():
            return template("composite", "Constant", int(node.width), source.number(node.value))
        case model.Concatenation():
            return template("composite", "Concatenation", *[encoding_type(source, child) for child in node.children])
        case model.Reduction():
            children = [encoding_type(source, child) for child in node.children]
            return template("composite", "Reduction", int(node.operation == "Product"), *children)
    return template("per_input", "PerInput", int(node.begin), int(node.n_dims), basis_type(source, node))


def basis_type(source: Source, node: model.PerInput) -> str:
    source.include("fields/encodings/bases.cuh")
    match node:
        case model.Identity():
            return f"Identity<{source.number(node.scale)}, {source.number(node.offset)}>"
        case model.Frequency():
            return f"Frequency<{int(node.n_frequencies)}>"
        case model.TriangleWave():
            return f"TriangleWave<{int(node.n_frequencies)}>"
        case model.OneBlob():
            return f"OneBlob<{int(node.n_bins)}, {int(node.wrap)}>"


def grid_settings(source: Source, grid: model.Grid) -> str:
    source.include("fields/encodings/grid/cell.cuh")
    name = source.fresh_name("Settings")
    source.table("Level", f"{name}_LEVELS", map(_level_row, grid.levels))
    alignment = gcd(VECTOR_BYTES // source.variant.real_bytes, grid.n_features, grid.levels[0].offset)
    members = constants(
        BEGIN=grid.begin,
        DIMS=grid.n_dims,
        FEATURES=grid.n_features,
        LEVELS=len(grid.levels),
        ALIGNMENT=alignment,
        STOCHASTIC=grid.stochastic,
    ).replace("constexpr", "    static constexpr")
    source.lines.append(
        f"struct {name} {{\n{members}"
        f"    static constexpr Hash HASH = Hash::{known(grid.hash, _GRID_NAMES['hash'])};\n"
        f"    using Interpolation = interpolations::{known(grid.interpolation, _GRID_NAMES['interpolation'])};\n"
        f"    static DEVICE Level level(int l) {{ return {name}_LEVELS[l]; }}\n}};"
    )
    return name


def _level_row(level: model.Level) -> tuple[int, float, int, int, int, bool]:
    size = 1 if level.addressing == "first_entry" else level.size
    return level.offset, float(level.scale), level.resolution, size, (2**32 - 1) // size, level.addressing == "hashed"
