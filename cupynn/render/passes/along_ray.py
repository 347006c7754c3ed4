"""What the passes that sum along rays share: their number types, and the twin of along_ray.cuh."""

from __future__ import annotations

from abc import abstractmethod
from functools import cache
from itertools import repeat
from typing import Any, ClassVar

import numpy as np

from cupynn.fields import rule
from cupynn.fields.calculus.jets import Jet, Series, ring_for
from cupynn.fields.calculus.numbers import Algebra
from cupynn.render.passes import packing
from cupynn.render.passes.primitive import RAYS, SAMPLES, THREADS, Named, Pass, Sizes, Types, contiguous
from cupynn.runtime.arguments import Struct
from cupynn.runtime.device import Queue
from cupynn.runtime.kernel import Kernel, c_type, constants

CONSTANTS = "t", "step", "starts", "counts", "count"  # What is read of the samples.


@cache
def ray_kernel(file: str, dtype: str, algebra: Algebra, from_density: bool, **values: int) -> Kernel:
    generated = constants(SLOPES=algebra.slopes, DUALS=algebra.duals, FROM_DENSITY=from_density, **values)
    return Kernel(f"render/{file}.cu", file.rpartition("/")[2], f"using Real = {c_type(dtype)};\n{generated}", THREADS)


class RaySums(Pass):
    """A pass over a number type. Each name in `numbers` is an attribute that lists the parts which that number has."""

    numbers: ClassVar[rule.Numbers]
    dtype: str
    algebra: Algebra

    @abstractmethod
    def shapes(self) -> dict[str, tuple[int | str, ...]]:
        """Of the arguments and the results."""

    @abstractmethod
    def compute(self, spans: Spans, given: dict[str, Jet]) -> dict[str, Jet]:
        """The twin, on the samples that are in use."""

    def _shape(self, name: str) -> tuple[int | str, ...]:
        shapes = self.shapes()
        return shapes[name if name in shapes else self.numbers.dual(name)]

    def _types(self, names: tuple[str, ...]) -> Types:
        return {f"{name}{k}": contiguous(self.dtype, *self._shape(name)) for name, k in rule.slots(self, names)}

    def inputs(self) -> Types:
        return self._types(self.numbers.inputs) | {name: packing.buffer_types()[name] for name in CONSTANTS}

    def outputs(self) -> Types:
        return self._types(self.numbers.outputs)

    def twin(self, arrays: Named) -> Named:
        spans, parts = Spans(arrays), range(self.algebra.size)
        ring, given = ring_for(self.algebra, frozenset(parts)), {}
        for name in self.numbers.inputs:
            number = Jet.of(ring, [arrays.get(f"{name}{k}") for k in parts])
            given[name] = number[: len(spans.rays)] if self._shape(name)[0] == SAMPLES else number
        found, outputs = self.compute(spans, given), {}
        for name, k in rule.slots(self, self.numbers.outputs):
            axis, *rest = self._shape(name)
            part = found[name].parts.get(k, np.zeros((0, *map(int, rest))))
            outputs[f"{name}{k}"] = packing.padded(part, len(arrays["t" if axis == SAMPLES else "counts"]))
        return outputs

    def masks(self) -> dict[str, int]:
        names = self.numbers.inputs + self.numbers.outputs
        return {name.upper(): sum(1 << k for k in getattr(self, name)) for name in names}

    def launch_on_rays(self, kernel: Kernel, queue: Queue, sizes: Sizes, arrays: Named, **others: Any) -> None:
        numbers = {
            name: as_numbers([arrays.get(f"{name}{k}", 0) for k in range(self.algebra.size)])
            for name in self.numbers.inputs + self.numbers.outputs
        }
        blocks = packing.blocks(packing.RAY_LANES * sizes[RAYS], sizes[SAMPLES])
        places = packing.packing(arrays, sizes[RAYS], sizes[SAMPLES])
        queue.launch(kernel, blocks, **numbers, t=arrays["t"], step=arrays["step"], packing=places, **others)


def as_numbers(addresses: list[int]) -> Struct:
    """Numbers."""
    return Struct(parts=Struct(at=addresses))


class Spans:
    """The samples in use, by ray."""

    def __init__(self, arrays: Named, prefix: str = "") -> None:
        self.counts = arrays[prefix + "counts"]
        self.rays, self.ranks = packing.rays_and_ranks(self.counts)
        self.t, self.step = (arrays[prefix + name][: len(self.rays)] for name in ("t", "step"))

    def sum(self, number: Jet) -> Jet:
        def by_ray(part: np.ndarray) -> np.ndarray:
            sums = np.zeros((len(self.counts), *part.shape[1:]), part.dtype)
            sums[self.counts > 0] = np.add.reduceat(part, np.flatnonzero(self.ranks == 0))
            return sums

        return number.map(by_ray)

    def before(self, factor: Jet, term: Jet, first: float = 0.0, backward: bool = False) -> Jet:
        """As `Recurrence`: a value that starts at `first`, just before each sample changes it."""
        ranks = self.counts[self.rays] - 1 - self.ranks if backward else self.ranks

        def earlier(number: Jet, distance: int) -> Jet:
            return kept(ranks >= distance, number.map(lambda part: np.roll(part, -distance if backward else distance)))

        factor, value = earlier(factor, 1), earlier(term, 1) + constant(factor, (ranks == 0) * first)
        for doublings in range(int(ranks.max(initial=0)).bit_length()):
            value, factor = value + factor * earlier(value, 1 << doublings), factor * earlier(factor, 1 << doublings)
        return value

    def absorption(self, x: Jet, from_density: bool) -> tuple[Jet, Jet]:
        """Each sample's alpha, and the share of the light that passes it."""
        if not from_density:
            return x, constant(x, 1) + x * -1
        exponent = x * -self.step
        passed = Series(repeat(np.exp(exponent.real)), exponent).value()
        return constant(x, -np.expm1(exponent.real)) + passed.nilpotent * -1, passed

    def transmittance(self, passed: Jet) -> Jet:
        return self.before(passed, Jet(passed.ring, {}), first=1)


def constant(like: Jet, values: np.ndarray | float) -> Jet:
    return Jet(like.ring, {0: np.broadcast_to(np.asarray(values, like.real.dtype), like.real.shape)})


def kept(condition: np.ndarray, number: Jet) -> Jet:
    """Zero elsewhere, even where the number is not finite."""
    return number.map(lambda part: np.where(condition, part, 0))
