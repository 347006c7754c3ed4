"""Converts between tiny-cuda-nn's dicts and the config classes.

`lenient` reads a dict as tiny-cuda-nn does: unknown keys are ignored, and floats given for integers are truncated.
"""

from __future__ import annotations

import dataclasses
import math
import reprlib
from collections.abc import Iterable, Mapping
from typing import Any

from cupynn.common import checks
from cupynn.common.config import Config
from cupynn.fields import encodings
from cupynn.fields.encodings import NRC, Composite, DenseGrid, HashGrid, TiledGrid
from cupynn.fields.encodings.base import EncodingConfig, check_formulas
from cupynn.fields.encodings.grid.configs import GridConfig
from cupynn.fields.spec import config
from cupynn.fields.spec.config import MLP, EncodingLike, NetworkLike
from cupynn.fields.spec.model import Model

EXTENSIONS = "cupynn"
FIELD_KEYS = ("n_input_dims", "n_output_dims", "encoding", "network", "precision")

_GRIDS = {"Hash": HashGrid, "Dense": DenseGrid, "Tiled": TiledGrid, "Tile": TiledGrid}
_ENCODINGS: dict[str, type[EncodingConfig]] = {name: getattr(encodings, name) for name in encodings.__all__}
_ENCODINGS |= {"Grid": HashGrid, "OneBlobFrequency": NRC}
_NETWORKS = ("FullyFusedMLP", "CutlassMLP", "MegakernelMLP", "MLP")
_GRID_WIDTH_KEYS = ("n_features", "n_grid_features")
# Keys that tiny-cuda-nn reads from any grid. Its `fixed_point_pos` has no effect without JIT fusion, and none here.
_GRID_KEYS = ("type", *_GRID_WIDTH_KEYS, "log2_hashmap_size", "hash", "fixed_point_pos")
# The extension that holds each activation's parameter: (MLP's key, the activation, its key).
_ACTIVATION_KEYS = {
    "beta": ("activation", config.Softplus, "beta"),
    "omega": ("activation", config.Sine, "omega"),
    "output_beta": ("output_activation", config.Softplus, "beta"),
    "output_omega": ("output_activation", config.Sine, "omega"),
}


def parse_encoding(encoding: EncodingLike, *, lenient: bool = False) -> EncodingConfig | None:
    """The encoding with no dict left in it, at any depth."""
    if encoding is None:
        return None
    if not isinstance(encoding, EncodingConfig | Mapping):
        raise checks.refusal("encoding", "an encoding such as cupynn.HashGrid(), a dict or None", encoding)
    parsed = _EncodingParser(lenient).parse(encoding, "tcnn", depth=0)
    # Outside a Composite, tiny-cuda-nn ignores these two.
    return dataclasses.replace(parsed, n_dims_to_encode=None, dims_to_encode_begin=None) if lenient else parsed


def parse_network(network: NetworkLike, *, lenient: bool = False) -> MLP | None:
    if network is None or isinstance(network, MLP):
        return network
    if not isinstance(network, Mapping):
        raise checks.refusal("network", "a cupynn.MLP(), a dict or None", network)
    checks.one_of(*_NETWORKS)("the network's otype", network.get("otype", "MLP"))
    values = _read(network, MLP, ("n_input_dims", "n_output_dims"), _ACTIVATION_KEYS, lenient)
    for extension, (key, kind, parameter) in _ACTIVATION_KEYS.items():
        if extension in values:
            activation = config.check_activation(key, values.get(key, getattr(MLP, key)))
            if not isinstance(activation, kind):
                raise checks.refusal(f"with {extension}, the network's {key}", kind.__name__, activation)
            values[key] = kind(**{parameter: values[extension]})
    if config.check_activation("MLP's activation", values.get("activation")) == config.Sine():
        values.setdefault("init", "tcnn")
    return _build(MLP, values)


def field_dict(model: Model, encoding: EncodingConfig | None, network: MLP | None) -> dict[str, Any]:
    """A field's arguments, as its file holds them."""
    n_outputs = model.n_outputs if network else None
    values = model.n_inputs, n_outputs, to_dict(encoding), to_dict(network), model.precision
    entries: dict[str, Any] = dict(zip(FIELD_KEYS, values, strict=True))
    return entries | {"bounds": list(map(list, model.bounds.corners))} if model.bounds else entries


def to_dict(source: EncodingConfig | MLP | None) -> dict[str, Any] | None:
    """A JSON-able dict that parses back to an equal config. It spells out every default but the sphere's."""
    if source is None:
        return None
    result: dict[str, Any] = {"otype": type(source).__name__}
    extensions: dict[str, Any] = {}
    for key in dataclasses.fields(source):
        value = getattr(source, key.name)
        if value is not None:
            (extensions if key.metadata["extension"] else result)[key.name] = (
                list(value) if isinstance(value, tuple) else value
            )
    if "max_resolution" in extensions:
        result.pop("per_level_scale", None)
    if isinstance(source, Composite):
        result["nested"] = [to_dict(child) for child in result["nested"]]
    if isinstance(source, MLP):
        for extension, (name, kind, parameter) in _ACTIVATION_KEYS.items():
            if isinstance(result[name], kind):
                extensions[extension] = getattr(result[name], parameter)
                result[name] = kind.__name__
        for name in config.SPHERE_KEYS:  # Releases that lack these keys refuse a file that has them.
            if extensions[name] == getattr(MLP, name):
                del extensions[name]
    return {**result, EXTENSIONS: extensions} if extensions else result


class _EncodingParser:
    """Counts what it has seen, so that a huge or circular config is refused early."""

    def __init__(self, lenient: bool) -> None:
        self.lenient = lenient
        self.n_nested = 0

    def parse(self, source: EncodingConfig | Mapping[str, Any], formulas: str, depth: int) -> EncodingConfig:
        """A dict takes its `formulas` from the dicts around it, unless it has its own."""
        if isinstance(source, Mapping):
            source, formulas = self._from_dict(source, formulas)
        if not isinstance(source, Composite):
            return source
        self.n_nested += len(source.nested)
        if depth >= checks.MAX_NESTING:
            raise ValueError(f"a Composite's nested encodings may be at most {checks.MAX_NESTING} deep")
        if self.n_nested > checks.MAX_ENCODINGS:
            raise ValueError(f"a Composite may have at most {checks.MAX_ENCODINGS} nested encodings in all")
        return dataclasses.replace(source, nested=[self.parse(child, formulas, depth + 1) for child in source.nested])

    def _from_dict(self, source: Mapping[str, Any], formulas: str) -> tuple[EncodingConfig, str]:
        kind = _ENCODINGS[checks.one_of(*_ENCODINGS)("the encoding's otype", source.get("otype", "OneBlob"))]
        is_grid = issubclass(kind, GridConfig)
        if is_grid and "type" in source:
            kind = _GRIDS[checks.one_of(*_GRIDS)("the grid's type", source["type"])]
        values = _read(source, kind, _GRID_KEYS if is_grid else (), ("formulas",), self.lenient)
        values["formulas"] = check_formulas("the encoding's formulas", values.get("formulas", formulas))
        if is_grid:
            _resolve_grid_keys(values)
        return _build(kind, values), values["formulas"]


def _resolve_grid_keys(values: dict[str, Any]) -> None:
    if "per_level_scale" in values and values.get("max_resolution") is not None:
        raise ValueError("a grid takes per_level_scale or max_resolution, not both")
    key = next((key for key in _GRID_WIDTH_KEYS if key in values), None)
    if key is None:
        return
    if "n_levels" in values:
        raise ValueError(f"a grid takes n_levels or {key}, not both")
    per_level = checks.power_of_two(8)("the grid's n_features_per_level", values.get("n_features_per_level", 2))
    width = checks.integer(1, per_level * checks.MAX_LEVELS)(f"the grid's {key}", values[key])
    if width % per_level:
        raise checks.refusal(f"the grid's {key}", f"a multiple of n_features_per_level, {per_level}", width)
    values["n_levels"] = width // per_level


def _read(
    source: Mapping[str, Any], kind: type[Config], more: Iterable[str], more_extensions: Iterable[str], lenient: bool
) -> dict[str, Any]:
    """A new flat dict of the keys and extensions that `kind` has, and of those in `more` and `more_extensions`."""
    fields = dataclasses.fields(kind)
    keys = {"otype", EXTENSIONS, *more, *(key.name for key in fields if not key.metadata["extension"])}
    extension_keys = {*more_extensions, *(key.name for key in fields if key.metadata["extension"])}
    extensions = source.get(EXTENSIONS, {})
    if not isinstance(extensions, Mapping):
        raise checks.refusal(f"the value of {EXTENSIONS!r}", "a dict", extensions)
    _refuse_unknown(extensions, extension_keys, f"under {EXTENSIONS!r} for {kind.__name__}", keys, "outside")
    values = {key: checks.plain(value) for key, value in source.items() if key in keys}
    if not lenient:
        _refuse_unknown(source, keys, f"for {kind.__name__}", extension_keys, "under")
        return {**values, **extensions}
    reals = {key.name for key in fields if "float" in str(key.type)}
    floats = [key for key, value in values.items() if isinstance(value, float) and math.isfinite(value)]
    return {**values, **{key: int(values[key]) for key in floats if key not in reals}, **extensions}


def _refuse_unknown(source: Mapping[str, Any], known: set[str], where: str, others: set[str], place: str) -> None:
    for key in source:
        if key not in known:
            hint = f" (it belongs {place} the key {EXTENSIONS!r})" if key in others else checks.nearest(key, known)
            raise ValueError(f"unknown key {reprlib.repr(key)} {where}{hint}; the keys are {', '.join(sorted(known))}")


def _build(kind: type[Config], values: Mapping[str, Any]) -> Any:
    return kind(**{key.name: values[key.name] for key in dataclasses.fields(kind) if key.name in values})
