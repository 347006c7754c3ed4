"""Volume rendering and the distortion loss, forward and backward, over any number type."""

from __future__ import annotations

from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from cupynn.fields.calculus.jets import Jet
from cupynn.fields.calculus.numbers import REAL, Algebra
from cupynn.fields.request import Parts
from cupynn.fields.rule import Numbers
from cupynn.render.passes.along_ray import RaySums, Spans, as_numbers, constant, kept, ray_kernel
from cupynn.render.passes.primitive import RAYS, SAMPLES, Named, Sizes
from cupynn.runtime.device import Queue


@dataclass(frozen=True)
class Composite(RaySums):
    """`x` is the densities or the alphas, and `blend` the weighted sum of the values."""

    numbers: ClassVar = Numbers(
        arguments=("x", "values"),
        gradients=("dx", "dvalues"),
        results=("blend", "opacity", "depth", "weights"),
        cotangents=("g_blend", "g_opacity", "g_depth", "g_weights"),
    )

    dtype: str
    channels: int
    from_density: bool
    stop: float
    algebra: Algebra = REAL
    x: Parts = (0,)
    values: Parts = (0,)
    dx: Parts = ()
    dvalues: Parts = ()
    blend: Parts = (0,)
    opacity: Parts = (0,)
    depth: Parts = (0,)
    weights: Parts = (0,)
    g_blend: Parts = ()
    g_opacity: Parts = ()
    g_depth: Parts = ()
    g_weights: Parts = ()

    def shapes(self) -> dict[str, tuple[int | str, ...]]:
        by_ray = {"blend": (RAYS, self.channels), "opacity": (RAYS, 1), "depth": (RAYS, 1)}
        return {"x": (SAMPLES,), "values": (SAMPLES, self.channels), "weights": (SAMPLES,), **by_ray}

    def scratch_bytes(self, sizes: Sizes) -> int:
        return self.algebra.size * sizes[SAMPLES] * np.dtype(self.dtype).itemsize * bool(self.dx or self.dvalues)

    def launch(self, queue: Queue, sizes: Sizes, arrays: Named, scratch: int) -> None:
        kernel = ray_kernel(
            "composite", self.dtype, self.algebra, self.from_density, CHANNELS=self.channels, **self.masks()
        )
        part_bytes = self.scratch_bytes(sizes) // self.algebra.size
        parts = as_numbers([scratch + part * part_bytes for part in range(self.algebra.size)])
        self.launch_on_rays(kernel, queue, sizes, arrays, scratch=parts, stop=self.stop)

    def compute(self, spans: Spans, given: dict[str, Jet]) -> dict[str, Jet]:
        light = spans.transmittance(spans.absorption(given["x"], self.from_density)[1])
        is_lit = ~(light.real < self.stop)
        alpha, passed = spans.absorption(kept(is_lit, given["x"]), self.from_density)
        light, values = kept(is_lit, light), kept(is_lit[:, None], given["values"])
        weights = light * alpha
        found = {"weights": weights}
        if self.blend or self.opacity or self.depth:
            column = weights[:, None]
            terms = {"blend": column * values, "opacity": column, "depth": column * spans.t[:, None]}
            found |= {name: spans.sum(term) for name, term in terms.items()}
        if self.dx or self.dvalues:
            g_blend, g_opacity, g_depth = (given[name][spans.rays] for name in ("g_blend", "g_opacity", "g_depth"))
            g = (g_blend * values).sum(1) + g_opacity[:, 0] + g_depth[:, 0] * spans.t + given["g_weights"]
            g = kept(is_lit, g)
            dalpha = light * (g + spans.before(passed, g * alpha, backward=True) * -1)
            found["dx"] = dalpha * passed * spans.step if self.from_density else dalpha
            found["dvalues"] = weights[:, None] * g_blend
        return found


@dataclass(frozen=True)
class Distortion(RaySums):
    numbers: ClassVar = Numbers(("weights",), ("dweights",), ("loss",), ("g_loss",))

    dtype: str
    algebra: Algebra = REAL
    weights: Parts = (0,)
    dweights: Parts = ()
    loss: Parts = (0,)
    g_loss: Parts = ()

    def shapes(self) -> dict[str, tuple[int | str, ...]]:
        return {"weights": (SAMPLES,), "loss": (RAYS, 1)}

    def launch(self, queue: Queue, sizes: Sizes, arrays: Named, scratch: int) -> None:
        kernel = ray_kernel("distortion", self.dtype, self.algebra, False, **self.masks())
        self.launch_on_rays(kernel, queue, sizes, arrays)

    def compute(self, spans: Spans, given: dict[str, Jet]) -> dict[str, Jet]:
        weights, t = given["weights"], spans.t.astype(self.dtype)
        t = abs(t - t[np.arange(len(t)) - spans.ranks])

        def excess(terms: Jet) -> Jet:
            """Of the earlier samples over the others."""
            return spans.before(constant(weights, 1), terms) * 2 + spans.sum(terms)[spans.rays] * -1

        spread = excess(weights) * t + excess(weights * t) * -1 + weights * (spans.step.astype(self.dtype) / 3)
        return {"loss": spans.sum(weights * spread)[:, None], "dweights": given["g_loss"][spans.rays, 0] * spread * 2}
