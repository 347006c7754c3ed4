"""Runs one pass: finds its plan, allocates its results and scratch, and launches its kernels.

Working out the launches costs more host time than a small pass takes on the device. They depend only on sizes and
addresses, and in a loop the allocator hands out the same addresses again, so they are remembered.
"""

from __future__ import annotations

from dataclasses import replace
from functools import lru_cache
from typing import Any, NamedTuple

from cupynn.fields.call import VECTOR_BYTES, Operands, Pass, Results
from cupynn.fields.cuda.chunk import ABSENT, Chunk, Strided, addresses, spread, strided
from cupynn.fields.cuda.paths import Path
from cupynn.fields.cuda.plan import SCRATCH_BYTES, Plan
from cupynn.fields.cuda.signature import ITEM_BYTES, Signature
from cupynn.fields.cuda.source import Source
from cupynn.fields.numbers import REAL
from cupynn.runtime.device import Blocks, Limits, Memory, Queue, Shape
from cupynn.runtime.kernel import Argument, Kernel, ceil_div, pack

THREADS = 256
REMEMBERED_PLACES = 8  # For each set of inputs.

Launch = tuple[Kernel, Blocks, bytes]


class _Inputs(NamedTuple):
    """All that a pass depends on, but for where its results and scratch are."""

    pass_: Pass
    limits: Limits
    fastest: Path
    batch: int
    x: tuple[Strided, ...]
    g: tuple[Strided, ...]  # For a named loss: its target and pdf.
    params: tuple[int, ...]
    loss: str | None
    deterministic: bool


def run(queue: Queue, pass_: Pass, operands: Operands, fastest: Path = "resident") -> Results:
    """`fastest` rules out the paths ahead of it, so that tests can compare them."""
    loss, model, sink = operands.loss, pass_.model, operands.sink
    if loss and not model.network:
        return _run_encoding_with_loss(queue, pass_, operands)
    if sink is not None and (len(pass_.dparams) != 1 or queue.address(sink) % VECTOR_BYTES):
        raise ValueError(f"a sink takes one part of the gradient, and must be aligned to {VECTOR_BYTES} bytes")
    batch = operands.x[0].shape[0]  # type: ignore[union-attr]
    results = Results(
        [queue.empty((batch, model.n_outputs), pass_.output_dtype or model.dtype) for _ in pass_.y],
        [queue.empty((batch, model.n_inputs), model.dtype) for _ in pass_.dx],
        [queue.zeros((model.n_params,), model.dtype) if sink is None else sink for _ in pass_.dparams],
    )
    if not batch:
        return results

    params = [None if part is None else _aligned(queue, pass_, part) for part in operands.params]
    cotangents = (loss.target, loss.pdf) if loss else operands.g if pass_.dx or pass_.dparams else ()
    job = _job(
        pass_,
        queue.limits,
        fastest,
        batch,
        tuple([strided(queue, part) for part in operands.x]),
        tuple([strided(queue, part) for part in cotangents]),
        tuple(addresses(queue, params)),
        loss and loss.name,
        operands.deterministic and bool(pass_.dparams),
    )
    residual = operands.residual if job.reads_residual else None
    features_are_known = residual is not None
    if operands.keep_residual and job.residual_bytes:
        results.residual = residual = residual if features_are_known else queue.empty((job.residual_bytes,), "uint8")
    scratch = queue.empty((job.scratch_bytes,), "uint8") if job.scratch_bytes else None
    memories = scratch, operands.max_level, loss and loss.total, residual, *results.y, *results.dx, *results.dparams
    job.run(queue, features_are_known, tuple(addresses(queue, memories)))
    return results


class _Job:
    def __init__(self, inputs: _Inputs) -> None:
        self.inputs, self.plan = inputs, _plan(_signature(inputs), inputs.fastest)
        self.capacity = self.plan.chunk_capacity(inputs.batch)
        self.scratch_bytes = self.plan.scratch_bytes(self.capacity)
        # The real features are all of them only over the reals.
        self.reads_residual = inputs.pass_.algebra == REAL and self.plan.network is not None and self.plan.encodes
        self.residual_bytes = 0
        if self.reads_residual and self.plan.buffers and not self.plan.signature.backward:
            size = inputs.batch * self.plan.buffers.real_bytes_per_row
            self.residual_bytes = size if size <= SCRATCH_BYTES else 0
        self.remembered: dict[tuple[bool, tuple[int, ...]], list[Launch]] = {}

    def run(self, queue: Queue, features_are_known: bool, places: tuple[int, ...]) -> None:
        launches = self.remembered.get((features_are_known, places))
        if launches is not None:
            for kernel, blocks, packed in launches:
                queue.launch(kernel, blocks, packed)
            return
        recorder = _Recorder(queue)
        self.plan.run(self._chunk(recorder, places), features_are_known)
        if not recorder.allocated:
            if len(self.remembered) >= REMEMBERED_PLACES:
                self.remembered.clear()
            self.remembered[features_are_known, places] = recorder.launches

    def _chunk(self, queue: Queue, places: tuple[int, ...]) -> Chunk:
        inputs, signature = self.inputs, self.plan.signature
        scratch, max_level, loss_total, residual, *rest = places
        results = iter(rest)
        y, dx, dparams = (
            [address or 0 for address in spread(signature.parts, wanted, [next(results) for _ in wanted])]
            for wanted in (inputs.pass_.y, inputs.pass_.dx, inputs.pass_.dparams)
        )
        arrays = inputs.x, inputs.g or (ABSENT,) * signature.parts, list(inputs.params), y, dx, dparams
        return Chunk(queue, signature, inputs.batch, self.capacity, scratch, *arrays, max_level, loss_total, residual)


@lru_cache(maxsize=256)
def _job(*inputs: Any) -> _Job:
    return _Job(_Inputs(*inputs))


_plan = lru_cache(maxsize=1024)(Plan)


class _Recorder:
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

    def launch(self, kernel: Kernel, blocks: Blocks, *arguments: Argument) -> None:
        self.launches.append((kernel, blocks, pack(arguments)))
        self.queue.launch(*self.launches[-1])


def _signature(inputs: _Inputs) -> Signature:
    pass_, model, loss = inputs.pass_, inputs.pass_.model, inputs.loss
    x, g = (tuple(i for i, part in enumerate(parts) if part) for parts in (inputs.x, inputs.g))
    if (pass_.dx or pass_.dparams) and not g:
        raise ValueError("a gradient needs a cotangent or a loss")
    return Signature(
        pass_,
        inputs.limits,
        x,
        params=(0, *[i for i, address in enumerate(inputs.params) if i and address]),
        g=() if loss else g,
        x_paired=_paired(inputs.x, model.n_inputs, model.dtype),
        g_paired=_paired(inputs.g, model.n_outputs, model.dtype if loss else pass_.output_dtype or model.dtype),
        loss=loss,
        has_pdf=bool(loss) and 1 in g,
        deterministic=inputs.deterministic,
    )


def _paired(parts: tuple[Strided, ...], width: int, dtype: str) -> tuple[int, ...]:
    """The parts whose every even column is an aligned pair with the next."""
    if width % 2 or not width:
        return ()
    pair_bytes = 2 * ITEM_BYTES[dtype]
    return tuple(
        i for i, part in enumerate(parts) if part and part[2] == 1 and not (part[0] % pair_bytes or part[1] % 2)
    )


def _aligned(queue: Queue, pass_: Pass, params: Memory) -> Memory:
    """Tables are read with vector loads, which a slice of a larger array may not allow."""
    if not queue.address(params) % VECTOR_BYTES:
        return params
    count = pass_.model.n_params
    copy = queue.empty((count,), pass_.model.dtype)
    kernel = Source(Signature(pass_, queue.limits)).kernel("copy.cu", "copy_parameters", THREADS)
    queue.launch(kernel, ceil_div(count, THREADS), queue.address(params), queue.address(copy), count)
    return copy


def _run_encoding_with_loss(queue: Queue, pass_: Pass, operands: Operands) -> Results:
    """Without a network no kernel has a whole row of y, so the loss is a step of its own."""
    loss, plain = operands.loss, replace(operands, loss=None, sink=None)
    assert loss is not None
    (values,) = run(queue, Pass(pass_.model, REAL, y=(0,)), plain).y
    if values.shape[0] and values.shape[1]:
        source = Source(Signature(pass_, queue.limits, loss=loss.name, has_pdf=loss.pdf is not None))
        source.outputs()
        rows, share = values.shape[0], 1 / (values.shape[0] * values.shape[1])
        arguments = (
            *strided(queue, loss.target),
            *(strided(queue, loss.pdf) or (0, 0, 0)),
            queue.address(loss.total),
            share,
        )
        kernel = source.kernel("encodings/loss.cu", "encoding_loss", THREADS)
        queue.launch(kernel, ceil_div(rows, THREADS), queue.address(values), rows, *arguments)
    return run(queue, pass_, replace(plain, g=[values], sink=operands.sink))
