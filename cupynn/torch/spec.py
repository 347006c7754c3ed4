"""All that a module computes, as one string, its spec: pickles and compiled graphs can hold that, in any process."""

from __future__ import annotations

import json
from dataclasses import replace
from functools import lru_cache
from typing import Any

import torch

from cupynn.common import checks
from cupynn.fields.calculus.numbers import Algebra
from cupynn.fields.primitive import FIELD
from cupynn.fields.request import Request
from cupynn.fields.spec import initial
from cupynn.fields.spec.config import EncodingLike, NetworkLike
from cupynn.fields.spec.dicts import parse_network
from cupynn.fields.spec.layout import build_model
from cupynn.fields.spec.model import Model
from cupynn.torch import backend
from cupynn.torch.queue import DTYPES

_VERSION, _BOUNDED_VERSION = 1, 2


def describe(
    n_input_dims: int,
    n_output_dims: int | None,
    encoding: EncodingLike,
    network: NetworkLike,
    precision: str,
    bounds: Any = None,
    *,
    narrow_output: bool = False,
    deterministic: bool = False,
) -> str:
    """Checks a field's arguments. With `narrow_output`, a half precision is the type of the outputs too."""
    model = build_model(n_input_dims, n_output_dims, encoding, network, precision, bounds)
    entries = {
        "version": _BOUNDED_VERSION if model.bounds else _VERSION,
        "config": model.config,
        "narrow_output": model.precision if narrow_output and model.precision != model.dtype else None,
        "deterministic": checks.boolean("deterministic", deterministic),
    }
    return json.dumps(entries)


@lru_cache(maxsize=1024)  # So equal modules share one model, and with it their plans and kernels.
def read(spec: str) -> Request:
    """The request for the module's values."""
    entries = json.loads(spec)
    if entries["version"] > _BOUNDED_VERSION:
        raise ValueError(
            f"this module was saved in format version {entries['version']}, and this cupynn reads up to "
            f"{_BOUNDED_VERSION}; upgrade cupynn"
        )
    model = build_model(**entries["config"])
    return Request(model, y=(0,), output_dtype=entries["narrow_output"], deterministic=entries["deterministic"])


@lru_cache(maxsize=1024)
def read_with_max_level(spec: str) -> Request:
    return replace(read(spec), has_max_level=True)


def initial_params(model: Model, seed: int, device: torch.device) -> torch.Tensor:
    seed, network = checks.seed("seed", seed), parse_network(model.config["network"])
    params = torch.empty(model.n_params, dtype=DTYPES[model.dtype], device=device)
    for offset, values in initial.initial_pieces(model, seed, network.init if network else "xavier"):
        params[offset : offset + len(values)] = torch.from_numpy(values)
    return params


def _decode_call(inputs: list[torch.Tensor], max_level: torch.Tensor | None, spec: str, call: str) -> Any:
    algebra, y, dx, dparams, x, params, g = map(tuple, json.loads(call))
    request = read(spec) if max_level is None else read_with_max_level(spec)
    request = replace(request, algebra=Algebra(*algebra), y=y, dx=dx, dparams=dparams, x=x, params=params, g=g)
    return FIELD, request, inputs if max_level is None else [*inputs, max_level]


# Programs that `torch.export` saved with the first release name this operator.
backend.define_operator("call", "Tensor[] inputs, Tensor? max_level, str spec, str call", _decode_call)
