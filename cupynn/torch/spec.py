"""All that a module computes, as one string: pickles and compiled graphs can hold that, in any process."""

from __future__ import annotations

import json
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import torch

from cupynn.common import checks
from cupynn.fields.spec import initial
from cupynn.fields.spec.config import EncodingLike, NetworkLike
from cupynn.fields.spec.dicts import field_dict, parse_encoding, parse_network
from cupynn.fields.spec.layout import build_model
from cupynn.fields.spec.model import Model

_VERSION = 1

DTYPES = {
    name: getattr(torch, name) for name in ("uint8", "int32", "int64", "float16", "bfloat16", "float32", "float64")
}


@dataclass(frozen=True, eq=False)
class Spec:
    text: str
    config: dict[str, Any]  # As in a field's file.
    model: Model
    narrow_output: str | None  # "float16" or "bfloat16", if the outputs do not have the model's dtype.
    deterministic: bool
    dtype: torch.dtype  # Of inputs and parameters.
    output_dtype: torch.dtype

    def initial_params(self, seed: int, device: torch.device) -> torch.Tensor:
        seed, network = checks.seed("seed", seed), parse_network(self.config["network"])
        params = torch.empty(self.model.n_params, dtype=self.dtype, device=device)
        for offset, values in initial.initial_pieces(self.model, seed, network.init if network else "xavier"):
            params[offset : offset + len(values)] = torch.from_numpy(values)
        return params


def describe(
    n_input_dims: int,
    n_output_dims: int | None,
    encoding: EncodingLike,
    network: NetworkLike,
    precision: str,
    *,
    narrow_output: bool = False,
    deterministic: bool = False,
) -> Spec:
    """Checks a field's arguments. With `narrow_output`, a half precision is the type of the outputs too."""
    encoding, network = parse_encoding(encoding), parse_network(network)
    model = build_model(n_input_dims, n_output_dims, encoding, network, precision)
    entries = {
        "version": _VERSION,
        "config": field_dict(model, encoding, network),
        "narrow_output": model.precision if narrow_output and model.precision != model.dtype else None,
        "deterministic": checks.boolean("deterministic", deterministic),
    }
    return read(json.dumps(entries))


@lru_cache(maxsize=1024)  # So equal modules share one model, and with it their plans and kernels.
def read(text: str) -> Spec:
    entries = json.loads(text)
    if entries["version"] > _VERSION:
        raise ValueError(
            f"this module was saved in format version {entries['version']}, and this cupynn reads up to {_VERSION}; "
            "upgrade cupynn"
        )
    model, narrow = build_model(**entries["config"]), entries["narrow_output"]
    dtypes = DTYPES[model.dtype], DTYPES[narrow or model.dtype]
    return Spec(text, entries["config"], model, narrow, entries["deterministic"], *dtypes)
