"""A 16-bit model's twin in float32."""

from __future__ import annotations

from dataclasses import replace
from functools import lru_cache

from cupynn.fields.request import Request
from cupynn.fields.spec.model import Model


def rounds(model: Model) -> bool:
    """Whether its kernels may round to 16 bits. An encoding alone is computed in float32."""
    return model.network is not None and model.precision != model.dtype


@lru_cache(maxsize=1024)  # Plans are found by a model's identity.
def in_float32(model: Model) -> Model:
    return replace(model, precision="float32", config=model.config | {"precision": "float32"})


def request_in_float32(request: Request) -> Request:
    return replace(request, model=in_float32(request.model), output_dtype=None)
