"""Runs one pass: finds its plan, allocates its results and scratch, and hands the kernels their addresses."""

from __future__ import annotations

from dataclasses import replace
from functools import lru_cache
from typing import Any

from cupynn.fields.call import Operands, Pass, Results
from cupynn.fields.cuda.chunk import ABSENT, Chunk, Strided, addresses, spread, strided
from cupynn.fields.cuda.encoding_source import VECTOR_BYTES
from cupynn.fields.cuda.paths import Path
from cupynn.fields.cuda.plan import SCRATCH_BYTES, Plan
from cupynn.fields.cuda.signature import ITEM_BYTES, Signature
from cupynn.fields.cuda.source import Source
from cupynn.fields.numbers import REAL, Number
from cupynn.runtime.device import Memory, Queue
from cupynn.runtime.kernel import ceil_div

THREADS = 256


def run(queue: Queue, pass_: Pass, operands: Operands, fastest: Path = "resident") -> Results:
    """`fastest` rules out the paths ahead of it, so that tests can compare them."""
    loss, model = operands.loss, pass_.model
    if loss and not model.network:
        return _run_encoding_with_loss(queue, pass_, operands)
    g = operands.g if pass_.dx or pass_.dparams else ()
    x_parts = [strided(queue, part) for part in operands.x]
    g_parts = [strided(queue, part) for part in ((loss.target, loss.pdf) if loss else g)]
    plan = _plan(
        fastest,
        pass_,
        queue.limits,
        _present(operands.x),
        _present(operands.params),
        _present(g),
        _paired(x_parts, model.n_inputs, model.dtype),
        _paired(g_parts, model.n_outputs, model.dtype if loss else pass_.output_dtype or model.dtype),
        loss and loss.name,
        bool(loss and loss.pdf is not None),
        operands.deterministic and bool(pass_.dparams),
    )
    signature, size = plan.signature, pass_.algebra.size

    batch = operands.x[0].shape[0]  # type: ignore[union-attr]
    results = _allocate(queue, signature, batch, operands.sink)
    if not batch:
        return results
    features_are_known = operands.residual is not None and pass_.algebra == REAL
    residual = operands.residual if features_are_known else None
    if operands.keep_residual and plan.buffers and pass_.algebra == REAL and not signature.backward:
        residual_bytes = batch * plan.buffers.real_bytes_per_row
        if residual is None and residual_bytes <= SCRATCH_BYTES:
            residual = queue.empty((residual_bytes,), "uint8")
        results.residual = residual

    params = [None if part is None else _aligned(queue, signature, part) for part in operands.params]
    capacity = plan.chunk_capacity(batch)
    scratch = queue.empty((capacity * plan.layout.bytes_per_row,), "uint8") if plan.layout.bytes_per_row else None
    scratch_address, max_level, loss_total, residual_address = addresses(
        queue, (scratch, operands.max_level, loss and loss.total, residual)
    )
    chunk = Chunk(
        queue,
        signature,
        batch,
        capacity,
        scratch_address,
        x_parts=x_parts,
        g_parts=g_parts or [ABSENT] * size,
        params=addresses(queue, params),
        y_parts=addresses(queue, spread(size, pass_.y, results.y)),
        dx_parts=addresses(queue, spread(size, pass_.dx, results.dx)),
        dparams=addresses(queue, spread(size, pass_.dparams, results.dparams)),
        max_level=max_level,
        loss_total=loss_total,
        residual=residual_address,
    )
    plan.run(chunk, features_are_known)
    return results


def _present(number: Number[Memory]) -> tuple[int, ...]:
    return tuple([index for index, part in enumerate(number) if part is not None])


def _paired(parts: list[Strided], width: int, dtype: str) -> tuple[int, ...]:
    """The parts whose every even column is an aligned pair with the next."""
    if width % 2 or not width:
        return ()
    pair_bytes = 2 * ITEM_BYTES[dtype]
    return tuple([i for i, part in enumerate(parts) if part[2] == 1 and not (part[0] % pair_bytes or part[1] % 2)])


@lru_cache(maxsize=1024)
def _plan(fastest: Path, *fields: Any) -> Plan:
    signature = Signature(*fields)
    if signature.backward and not (signature.g or signature.loss):
        raise ValueError("a gradient needs a cotangent or a loss")
    return Plan(signature, fastest)


def _allocate(queue: Queue, signature: Signature, batch: int, sink: Memory | None) -> Results:
    pass_, model = signature.pass_, signature.model
    if sink is not None and (len(pass_.dparams) != 1 or queue.address(sink) % VECTOR_BYTES):
        raise ValueError(f"a sink takes one part of the gradient, and must be aligned to {VECTOR_BYTES} bytes")
    return Results(
        y=[queue.empty((batch, model.n_outputs), signature.output) for _ in pass_.y],
        dx=[queue.empty((batch, model.n_inputs), model.dtype) for _ in pass_.dx],
        dparams=[queue.zeros((model.n_params,), model.dtype) if sink is None else sink for _ in pass_.dparams],
    )


def _aligned(queue: Queue, signature: Signature, params: Memory) -> Memory:
    """Tables are read with vector loads, which a slice of a larger array may not allow."""
    if not queue.address(params) % VECTOR_BYTES:
        return params
    count = signature.model.n_params
    copy = queue.empty((count,), signature.model.dtype)
    kernel = Source(signature).kernel("copy.cu", "copy_parameters", THREADS)
    queue.launch(kernel, ceil_div(count, THREADS), queue.address(params), queue.address(copy), count)
    return copy


def _run_encoding_with_loss(queue: Queue, pass_: Pass, operands: Operands) -> Results:
    """Without a network no kernel has a whole row of y, so the loss is a step of its own."""
    loss, plain = operands.loss, replace(operands, loss=None, sink=None)
    assert loss is not None
    (values,) = run(queue, Pass(pass_.model, REAL, y=(0,)), plain).y
    if values.shape[0] and values.shape[1]:
        source = Source(Signature(pass_, queue.limits, (0,), (0,), (), (), (), loss.name, loss.pdf is not None, False))
        source.outputs()
        rows, share = values.shape[0], 1 / (values.shape[0] * values.shape[1])
        arguments = *strided(queue, loss.target), *strided(queue, loss.pdf), queue.address(loss.total), share
        kernel = source.kernel("encodings/loss.cu", "encoding_loss", THREADS)
        queue.launch(kernel, ceil_div(rows, THREADS), queue.address(values), rows, *arguments)
    return run(queue, pass_, replace(plain, g=[values], sink=operands.sink))
