"""A 16-bit model's twin in float32."""

from __future__ import annotations

from dataclasses import replace
from functools import lru_cache

from cupynn.fields.rule import Call
from cupynn.fields.spec.model import Model


def rounds(model: Model) -> bool:
    """Whether its kernels may round to 16 bits. An encoding alone is computed in float32."""
    return model.network is not None and model.precision != model.dtype


@lru_cache(maxsize=1024)  # Plans are found by a model's identity.
def in_float32(model: Model) -> Model:
    return replace(model, precision="float32")


def call_in_float32(call: Call) -> Call:
    return call._replace(pass_=replace(call.pass_, model=in_float32(call.pass_.model), output_dtype=None))
