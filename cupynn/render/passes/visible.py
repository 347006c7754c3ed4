"""From a buffer of samples to a smaller one, of those that light reaches."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from cupynn.fields.calculus.jets import Jet, ring_for
from cupynn.fields.calculus.numbers import REAL
from cupynn.render.passes import packing
from cupynn.render.passes.along_ray import Spans, ray_kernel
from cupynn.render.passes.primitive import RAYS, SAMPLES, Named, Pass, Sizes, Types, contiguous
from cupynn.runtime.device import Queue


@dataclass(frozen=True)
class Visible(Pass):
    capacity: int
    from_density: bool
    stop: float

    def inputs(self) -> Types:
        given = {f"given_{name}": kind for name, kind in packing.buffer_types().items()}
        return {"x": contiguous("float32", SAMPLES)} | given

    def outputs(self) -> Types:
        return packing.buffer_types(self.capacity)

    def scratch_bytes(self, sizes: Sizes) -> int:
        return packing.block_sum_bytes(sizes) + 4 * sizes[RAYS]

    def launch(self, queue: Queue, sizes: Sizes, arrays: Named, scratch: int) -> None:
        rays, wanted = sizes[RAYS], scratch + packing.block_sum_bytes(sizes)
        for writes in 0, 1:
            if writes:
                packing.launch_pack(queue, sizes, arrays, self.capacity, scratch, wanted)
            queue.launch(
                ray_kernel("visible", "float32", REAL, self.from_density),
                packing.blocks(packing.RAY_LANES * rays, self.capacity * writes),
                x=arrays["x"],
                stop=self.stop,
                given=packing.sample_rows(arrays, "given_"),
                given_packing=packing.packing(arrays, rays, sizes[SAMPLES], "given_"),
                given_complete=arrays["given_complete"],
                wanted=wanted,
                packing=packing.packing(arrays, rays, self.capacity),
                samples=packing.sample_rows(arrays),
                writes=writes,
            )

    def twin(self, arrays: Named) -> Named:
        spans = Spans(arrays, "given_")
        x = Jet.of(ring_for(REAL, frozenset([0])), [arrays["x"][: len(spans.rays)]])
        is_dark = spans.transmittance(spans.absorption(x, self.from_density)[1]).real < self.stop
        visible = spans.counts.astype(np.int64)
        np.minimum.at(visible, spans.rays[is_dark], spans.ranks[is_dark])
        chosen = np.flatnonzero(spans.ranks < visible[spans.rays])
        rows = {name: arrays[f"given_{name}"][chosen] for name in ("positions", "t", "step")}
        wanted = np.where(arrays["given_complete"][:, 0], visible, packing.LEFT_OUT)
        return packing.pack(wanted, self.capacity, rows, arrays["given_load"].item())
