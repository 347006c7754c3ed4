"""A pass over arrays of given sizes and strides, ready to run wherever in memory they are.

Working out the launches costs more host time than a small pass takes on the device. They depend only on sizes and
addresses, and in a loop the allocator hands out the same addresses again, so they are remembered.
"""

from __future__ import annotations

from collections.abc import Sequence
from itertools import starmap
from typing import Any

from cupynn.fields.calculus.numbers import REAL
from cupynn.fields.cuda.chunk import ABSENT, Chunk, Strided, spread
from cupynn.fields.cuda.plan import SCRATCH_BYTES, Plan
from cupynn.runtime.device import Launch, Launcher, Memory, Queue, Shape

REMEMBERED_PLACES = 32


class Job:
    """Only the strides of `x` and `g` count. For a named loss, `g` is its target and pdf."""

    def __init__(self, plan: Plan, batch: int, x: Sequence[Strided], g: Sequence[Strided]) -> None:
        signature = plan.signature
        pass_, model = signature.pass_, signature.model
        self.plan, self.batch, self.x, self.g = plan, batch, x, g or (ABSENT,) * signature.parts
        self.outputs: list[tuple[Shape, str]] = [((batch, model.n_outputs), signature.output)] * len(pass_.y)
        self.outputs += [((batch, model.n_inputs), model.dtype)] * len(pass_.dx)
        self.outputs += [((model.n_params,), model.dtype)] * len(pass_.dparams)
        self.capacity = plan.chunk_capacity(max(batch, 1))
        self.scratch_bytes = plan.scratch_bytes(self.capacity) if batch else 0
        # The real features are all of them only over the reals.
        self.reads_residual = pass_.algebra == REAL and plan.network is not None and plan.encodes
        self.residual_bytes = 0
        if self.reads_residual and plan.buffers and not signature.backward:
            size = batch * plan.buffers.real_bytes_per_row
            self.residual_bytes = size if size <= SCRATCH_BYTES else 0
        self.remembered: dict[tuple[int, ...], list[Launch]] = {}

    def run(
        self,
        queue: Queue,
        inputs: Sequence[int],
        max_level: Memory | None,
        residual: Memory | None,
        keep_residual: bool,
        sink: Memory | None = None,
        loss_total: Memory | None = None,
    ) -> tuple[list[Memory], Memory | None]:
        """Takes the addresses of the present parts of x, params and g. Returns y, dx and dparams, and a residual."""
        address = queue.address
        if sink is None:
            outputs = list(starmap(queue.empty, self.outputs))
        else:
            outputs = [*starmap(queue.empty, self.outputs[:-1]), sink]
        features_are_known = self.reads_residual and residual is not None
        keep_residual = keep_residual and self.residual_bytes > 0
        if not features_are_known:
            residual = queue.empty((self.residual_bytes,), "uint8") if keep_residual else None
        scratch = queue.empty((self.scratch_bytes,), "uint8") if self.scratch_bytes else None
        others = [0 if memory is None else address(memory) for memory in (scratch, max_level, loss_total, residual)]
        places = (features_are_known, sink is None, *others, *map(address, outputs), *inputs)
        launches = self.remembered.get(places)
        if launches is None:
            self._work_out(queue, places)
        else:
            queue.launch_all(launches)
        return outputs, residual if keep_residual else None

    def _work_out(self, queue: Queue, places: tuple[int, ...]) -> None:
        features_are_known, clears, *addresses = places
        recorder = _Recorder(queue)
        chunk = self._chunk(recorder, *addresses)
        if clears:
            self.plan.clear_gradient(chunk)
        if self.batch:
            self.plan.run(chunk, bool(features_are_known))
        if not recorder.allocated:
            if len(self.remembered) >= REMEMBERED_PLACES:
                self.remembered.clear()
            self.remembered[places] = recorder.launches

    def _chunk(self, queue: Queue, scratch: int, max_level: int, loss_total: int, residual: int, *arrays: int) -> Chunk:
        signature, remaining = self.plan.signature, iter(arrays)

        def number(present: Sequence[int]) -> list[int]:
            return [address or 0 for address in spread(signature.parts, present, [next(remaining) for _ in present])]

        def placed(parts: Sequence[Strided]) -> list[Strided]:
            return [(next(remaining), *part[1:]) if part else ABSENT for part in parts]

        y, dx, dparams = number(signature.pass_.y), number(signature.pass_.dx), number(signature.pass_.dparams)
        x, params, g = placed(self.x), number(signature.params), placed(self.g)
        numbers = x, g, params, y, dx, dparams
        return Chunk(queue, signature, self.batch, self.capacity, scratch, *numbers, max_level, loss_total, residual)


class _Recorder(Launcher):
    """A `Queue` that notes the launches that it passes on. They can be repeated only if nothing was allocated."""

    def __init__(self, queue: Queue) -> None:
        self.queue, self.limits, self.allocated = queue, queue.limits, False
        self.launches: list[Launch] = []

    def empty(self, shape: Shape, dtype: Any) -> Memory:
        self.allocated = True
        return self.queue.empty(shape, dtype)

    def zeros(self, shape: Shape, dtype: Any) -> Memory:
        self.allocated = True
        return self.queue.zeros(shape, dtype)

    def address(self, memory: Memory) -> int:
        return self.queue.address(memory)

    def strides(self, memory: Memory) -> Shape:
        return self.queue.strides(memory)

    def launch_all(self, launches: Sequence[Launch]) -> None:
        self.launches += launches
        self.queue.launch_all(launches)
