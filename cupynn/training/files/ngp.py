"""What instant-ngp adds to tiny-cuda-nn's configs: parents, a radiance field's sections, and a derived grid."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from cupynn.fields.spec.dicts import parse_encoding
from cupynn.training.optimizers.base import as_optimizer

FINEST = 2048  # The resolution at which a grid ends, other than for a picture.
_RADIANCE_SECTIONS = "dir_encoding", "rgb_network", "distortion_map", "envmap"
_OWN_LOSSES = "huber", "smoothl1", "logl1"
_PARSERS: dict[str, Callable[[Any], Any]] = {
    "encoding": parse_encoding,
    "optimizer": lambda values: as_optimizer("optimizer", values),
}


def merged(parent: Any, child: Any, section: str = "") -> Any:
    """JSON's merge patch: key by key, with null removing one. A new otype inherits only the keys that it has."""
    if not isinstance(child, dict):
        return child
    result = dict(parent) if isinstance(parent, dict) else {}
    if section in _PARSERS and child.get("otype", result.get("otype")) != result.get("otype"):
        result = {key: value for key, value in result.items() if _has_key(section, child["otype"], key, value)}
    for key, value in child.items():
        result[key] = merged(result.get(key), value, section or key)
    return {key: value for key, value in result.items() if child.get(key, True) is not None}


def _has_key(section: str, otype: Any, key: str, value: Any) -> bool:
    try:
        _PARSERS[section]({key: value, "otype": otype})
    except ValueError as error:
        return not (str(error).startswith("unknown") and repr(key) in str(error))
    return True


def is_only_ngp(config: Mapping[str, Any]) -> bool:
    """Whether it has a loss or a section that tiny-cuda-nn does not know."""
    loss = config.get("loss")
    name = loss.get("otype") if isinstance(loss, Mapping) else loss
    return str(name).lower() in _OWN_LOSSES or any(section in config for section in _RADIANCE_SECTIONS)


def one_field(config: Mapping[str, Any]) -> dict[str, Any]:
    if unused := [section for section in _RADIANCE_SECTIONS if section in config]:
        message = f"the config is a radiance field's: only its first network is built, without {', '.join(unused)}"
        warnings.warn(message, stacklevel=2)
    return {key: value for key, value in config.items() if key not in unused}


def lacks_scale(encoding: Any) -> bool:
    """Whether it is a grid of several levels that does not say how they grow."""
    if not isinstance(encoding, Mapping) or "grid" not in str(encoding.get("otype")).lower():
        return False
    grid: Any = parse_encoding({key: value for key, value in encoding.items() if key != "per_level_scale"})
    return not encoding.get("per_level_scale") and grid.max_resolution is None and grid.n_levels > 1


def derived(encoding: Mapping[str, Any], n_inputs: int, finest: float) -> dict[str, Any]:
    """The grid whose last level has the resolution `finest`. The arithmetic is float32, which decides its size."""
    grid: Any = parse_encoding({**encoding, "per_level_scale": 1})
    base = encoding.get("base_resolution", 1 << encoding.get("log2_hashmap_size", 15) // n_inputs)
    logarithm = np.float32(np.log(float(np.float32(finest) / np.float32(base)))) / np.float32(grid.n_levels - 1)
    scale = float(np.float32(np.exp(float(logarithm))))
    return {**encoding, "base_resolution": base, "per_level_scale": max(scale, 1.0)}
