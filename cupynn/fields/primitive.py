"""A field as a primitive: its two back ends and its derivative rule, behind the interface that the tapes know."""

from __future__ import annotations

import json
from collections.abc import Sequence
from dataclasses import fields
from functools import lru_cache
from typing import Any

import numpy as np

from cupynn.fields import cuda, reference, rule
from cupynn.fields.calculus.numbers import Algebra
from cupynn.fields.request import Request
from cupynn.fields.spec.layout import build_model
from cupynn.fields.spec.model import Model
from cupynn.runtime.device import Memory, Queue
from cupynn.runtime.plan import Plan
from cupynn.runtime.primitive import Derivative, Flags, Primitive, Signature


class _Field(Primitive):
    def signature(self, request: Request) -> Signature:
        return request.signature

    def plan(self, request: Request, queue: Queue, inputs: Sequence[Memory], deterministic: bool) -> Plan:
        return cuda.plan(request, queue, inputs, deterministic)

    def twin(
        self,
        request: Request,
        inputs: Sequence[np.ndarray],
        residual: Any = None,
        keep_residual: bool = False,
        sink: np.ndarray | None = None,
    ) -> tuple[list[np.ndarray], Any]:
        return reference.run(request, inputs, residual, keep_residual, sink)

    def reverse(self, request: Request, present: Flags, wanted: Flags) -> Derivative | None:
        if request.levels_by_row:
            _require_constant_levels(request, wanted)
        return rule.reverse(self, request, present, wanted)

    def forward(self, request: Request, present: Flags) -> Derivative | None:
        if request.levels_by_row:
            _require_constant_levels(request, present)
        return rule.forward(self, request, present)

    def to_text(self, request: Request) -> str:
        entries = {key.name: getattr(request, key.name) for key in fields(request)}
        algebra = request.algebra.slopes, request.algebra.duals
        return json.dumps(entries | {"model": json.dumps(request.model.config), "algebra": algebra})

    def from_text(self, text: str) -> Request:
        entries: Any = {key: tuple(it) if isinstance(it, list) else it for key, it in json.loads(text).items()}
        return Request(_model(entries.pop("model")), Algebra(*entries.pop("algebra")), **entries)


def _require_constant_levels(request: Request, varying: Flags) -> None:
    """Only the tape knows for certain which inputs it differentiates in, under any nest of transforms."""
    if request.name_inputs(varying).max_level:
        raise TypeError("a field has no derivative in max_level; detach it, or pass it through stop_gradient")


@lru_cache(maxsize=1024)  # Kernels are found by a model's identity.
def _model(config: str) -> Model:
    return build_model(**json.loads(config))


FIELD = _Field("field")
