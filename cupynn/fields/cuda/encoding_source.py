"""An encoding as a C++ type, made from the templates in `kernels_cu/fields/encodings`."""

from __future__ import annotations

from math import gcd
from typing import get_args, get_type_hints

from cupynn.fields import model
from cupynn.fields.cuda.source import Source, known
from cupynn.runtime.kernel import constants

VECTOR_BYTES = 16
_GRID_NAMES = {key: get_args(hint) for key, hint in get_type_hints(model.Grid).items()}


def encoding_type(source: Source, node: model.Encoding) -> str:
    """Adds what the type needs to `source`, and returns its name."""

    def template(header: str, name: str, *arguments: int | str) -> str:
        source.include(f"fields/encodings/{header}.cuh")
        return f"{name}<{', '.join(map(str, arguments))}>"

    match node:
        case model.Grid():
            return template("grid", "Grid", _grid_settings(source, node))
        case model.SphericalHarmonics():
            return template("harmonics", "SphericalHarmonics", int(node.begin), int(node.degree))
        case model.Constant():
            return template("composite", "Constant", int(node.width), source.number(node.value))
        case model.Concatenation():
            return template("composite", "Concatenation", *[encoding_type(source, child) for child in node.children])
        case model.Reduction():
            children = [encoding_type(source, child) for child in node.children]
            return template("composite", "Reduction", int(node.operation == "Product"), *children)
        case model.Identity():
            basis = template("waves", "Identity", source.number(node.scale), source.number(node.offset))
        case model.Frequency():
            basis = template("waves", "Frequency", int(node.n_frequencies))
        case model.TriangleWave():
            basis = template("waves", "TriangleWave", int(node.n_frequencies))
        case model.OneBlob():
            basis = template("waves", "OneBlob", int(node.n_bins), int(node.wrap))
    return template("waves", "PerInput", int(node.begin), int(node.n_dims), basis)


def _grid_settings(source: Source, grid: model.Grid) -> str:
    source.include("fields/encodings/grid.cuh")
    name = source.fresh_name("Settings")
    source.table("Level", f"{name}_LEVELS", map(_level_row, grid.levels))
    alignment = gcd(VECTOR_BYTES // source.signature.real_bytes, grid.n_features, grid.levels[0].offset)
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
