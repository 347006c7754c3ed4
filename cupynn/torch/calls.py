"""A call of one module, with all that the host can work out about it just once."""

from __future__ import annotations

from collections.abc import Hashable
from dataclasses import replace
from functools import lru_cache

from cupynn.fields import rule
from cupynn.fields.cuda import Job
from cupynn.fields.rule import Call, Derivative
from cupynn.torch.spec import Spec

Flags = tuple[bool, ...]


class BoundCall:
    """Hashing a `Call` runs Python code. So what follows from one is kept here, and found with cheap keys."""

    def __init__(self, spec: Spec, call: Call) -> None:
        self.spec = spec
        self.call = call._replace(pass_=replace(call.pass_, output_dtype=spec.narrow_output))
        self.jobs: dict[Hashable, Job] = {}  # By the form of the inputs.
        self._reversed: dict[tuple[Flags, Flags], tuple[BoundCall, Derivative] | None] = {}

    def __repr__(self) -> str:
        return repr(self.call)

    def reverse(self, present: Flags, wanted: Flags) -> tuple[BoundCall, Derivative] | None:
        """As `rule.reverse`."""
        try:
            return self._reversed[present, wanted]
        except KeyError:
            derivative = rule.reverse(self.call, present, wanted)
            found = None if derivative is None else (bind(self.spec, derivative.call), derivative)
            self._reversed[present, wanted] = found
            return found


bind = lru_cache(maxsize=1024)(BoundCall)
