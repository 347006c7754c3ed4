"""Running sums and products along rays that are given by an index for each sample, over any number type."""

from __future__ import annotations

import struct
from dataclasses import dataclass
from functools import cached_property
from typing import ClassVar

import numpy as np

from cupynn.fields.calculus.jets import Jet
from cupynn.fields.calculus.numbers import REAL, Algebra
from cupynn.fields.request import Parts
from cupynn.fields.rule import Numbers
from cupynn.render.passes.along_ray import RaySums, Spans, as_numbers, constant, ray_kernel
from cupynn.render.passes.primitive import SAMPLES, THREADS, Named, Sizes, Types, contiguous
from cupynn.runtime.arguments import Struct
from cupynn.runtime.device import Launch, Queue
from cupynn.runtime.kernel import Kernel, ceil_div, with_arguments

SUM, PRODUCT, ALPHAS, OPTICAL_DEPTHS = range(4)  # What `x` holds: terms, factors, or how much light each sample stops.


@dataclass(frozen=True)
class Scan(RaySums):
    """`before` is the running value that reaches a sample, and `own` includes that sample.

    For light they are the transmittance and the weight. Every ray has `width` samples, or if that is 0, a ray is a
    run of equal `ray_indices`.
    """

    numbers: ClassVar = Numbers(("x",), ("dx",), ("before", "own", "alpha"), ("g_before", "g_own", "g_alpha"))

    dtype: str
    kind: int
    width: int
    algebra: Algebra = REAL
    x: Parts = (0,)
    dx: Parts = ()
    before: Parts = ()
    own: Parts = ()
    alpha: Parts = ()
    g_before: Parts = ()
    g_own: Parts = ()
    g_alpha: Parts = ()

    def shapes(self) -> dict[str, tuple[int | str, ...]]:
        return dict.fromkeys(("x", *self.numbers.results), (SAMPLES,))

    def inputs(self) -> Types:
        indices = {} if self.width else {"ray_indices": contiguous("int64", SAMPLES)}
        return self._types(self.numbers.inputs) | indices

    def scratch_bytes(self, sizes: Sizes) -> int:
        return self.algebra.size * sizes[SAMPLES] * np.dtype(self.dtype).itemsize * bool(self.dx and self.kind != SUM)

    def launch(self, queue: Queue, sizes: Sizes, arrays: Named, scratch: int) -> None:
        rows, parts = sizes[SAMPLES], range(self.algebra.size)
        part_bytes = self.scratch_bytes(sizes) // len(parts)
        words = [arrays.get(name, 0) for name in self._slots] + [scratch + part * part_bytes for part in parts]
        words += arrays.get("ray_indices", 0), self.width, rows
        kernel, packer = self._kernel
        queue.launch_all([Launch(kernel, ceil_div(rows, THREADS), 1, 1, packer.pack(*words))])

    @cached_property
    def _slots(self) -> list[str]:
        return [f"{name}{k}" for name in self.numbers.inputs + self.numbers.outputs for k in range(self.algebra.size)]

    @cached_property
    def _kernel(self) -> tuple[Kernel, struct.Struct]:
        """The number of rows changes in every step, so no launch is repeated. This much is worked out only once."""
        names = *self.numbers.inputs, *self.numbers.outputs, "scratch"
        arguments = Struct(**dict.fromkeys(names, as_numbers([0] * self.algebra.size)), ray_indices=0, width=0, rows=0)
        from_density = self.kind == OPTICAL_DEPTHS
        kernel = ray_kernel("packed/scan", self.dtype, self.algebra, from_density, KIND=self.kind, **self.masks())
        return with_arguments(kernel, arguments.layout)

    def twin(self, arrays: Named) -> Named:
        rows = len(arrays["x0"])
        rays = np.arange(rows) // self.width if self.width else arrays["ray_indices"]
        counts = np.diff(np.flatnonzero(np.r_[True, rays[1:] != rays[:-1], True]))
        ones = np.ones(rows, self.dtype)
        return super().twin(arrays | {"counts": counts, "t": ones, "step": ones})

    def compute(self, spans: Spans, given: dict[str, Jet]) -> dict[str, Jet]:
        x = given["x"]
        alpha = passed = constant(x, 1) if self.kind == SUM else x
        if self.kind >= ALPHAS:
            alpha, passed = spans.absorption(x, self.kind == OPTICAL_DEPTHS)
        before = spans.before(passed, x) if self.kind == SUM else spans.transmittance(passed)
        found = {"before": before, "own": before + x if self.kind == SUM else before * alpha, "alpha": alpha}
        if self.dx:
            g_own = given["g_own"]
            g = spans.before(passed, given["g_before"] + g_own * alpha, backward=True)
            if self.kind < ALPHAS:
                found["dx"] = g_own + g if self.kind == SUM else before * (g_own + g)
            else:
                dalpha = before * (g_own + g * -1) + given["g_alpha"]
                found["dx"] = dalpha if self.kind == ALPHAS else dalpha * passed
        return found
