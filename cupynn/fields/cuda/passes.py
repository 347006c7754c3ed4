"""Runs one pass: finds the job for its operands, and hands it their addresses."""

from __future__ import annotations

import logging
from dataclasses import replace
from functools import lru_cache

from cupynn.fields.calculus.numbers import REAL, Number
from cupynn.fields.call import VECTOR_BYTES, Operands, Pass, Results
from cupynn.fields.cuda.chunk import ABSENT, Strided, strided
from cupynn.fields.cuda.job import Job
from cupynn.fields.cuda.mlp.paths import Path
from cupynn.fields.cuda.plan import Plan
from cupynn.fields.cuda.signature import ITEM_BYTES, Signature
from cupynn.fields.cuda.source import Source
from cupynn.runtime.device import Limits, Memory, Queue
from cupynn.runtime.kernel import ceil_div

THREADS = 256

_log = logging.getLogger("cupynn")


def run(queue: Queue, pass_: Pass, operands: Operands, fastest: Path = "resident") -> Results:
    """`fastest` rules out the paths ahead of it, so that tests can compare them."""
    loss, sink = operands.loss, operands.sink
    if loss and not pass_.model.network:
        return _run_encoding_with_loss(queue, pass_, operands)
    if sink is not None and (len(pass_.dparams) != 1 or queue.address(sink) % VECTOR_BYTES):
        raise ValueError(f"a sink takes one part of the gradient, and must be aligned to {VECTOR_BYTES} bytes")
    job = prepare(queue, pass_, operands, fastest)
    params = [_aligned(queue, pass_, part) for part in operands.params if part is not None]
    inputs = [queue.address(part) for part in (*operands.x, *params, *_cotangents(pass_, operands)) if part is not None]
    outputs, residual = job.run(
        queue, inputs, operands.max_level, operands.residual, operands.keep_residual, sink, loss and loss.total
    )
    n_y, n_by_rows = len(pass_.y), len(pass_.y) + len(pass_.dx)
    return Results(outputs[:n_y], outputs[n_y:n_by_rows], outputs[n_by_rows:], residual)


def prepare(queue: Queue, pass_: Pass, operands: Operands, fastest: Path = "resident") -> Job:
    """The job serves any operands with the same sizes, strides and alignment. Its parameters must be aligned."""
    return _job(
        pass_,
        queue.limits,
        fastest,
        operands.x[0].shape[0],  # type: ignore[union-attr]
        _forms(queue, operands.x),
        _forms(queue, _cotangents(pass_, operands)),
        tuple([i for i, part in enumerate(operands.params) if part is not None]),
        operands.loss and operands.loss.name,
        operands.deterministic and bool(pass_.dparams),
    )


def _cotangents(pass_: Pass, operands: Operands) -> Number[Memory]:
    if operands.loss:
        return operands.loss.target, operands.loss.pdf
    return operands.g if pass_.dx or pass_.dparams else ()


def _forms(queue: Queue, number: Number[Memory]) -> tuple[Strided, ...]:
    """With only as much of each address as tells its alignment."""
    return tuple(
        [ABSENT if part is None else (queue.address(part) % VECTOR_BYTES, *queue.strides(part)) for part in number]
    )


@lru_cache(maxsize=256)
def _job(
    pass_: Pass,
    limits: Limits,
    fastest: Path,
    batch: int,
    x: tuple[Strided, ...],
    g: tuple[Strided, ...],
    params: tuple[int, ...],
    loss: str | None,
    deterministic: bool,
) -> Job:
    model = pass_.model
    x_parts, g_parts = (tuple(i for i, part in enumerate(parts) if part) for parts in (x, g))
    if (pass_.dx or pass_.dparams) and not g_parts:
        raise ValueError("a gradient needs a cotangent or a loss")
    signature = Signature(
        pass_,
        limits,
        x_parts,
        params,
        g=() if loss else g_parts,
        x_paired=_paired(x, model.n_inputs, model.dtype),
        g_paired=_paired(g, model.n_outputs, model.dtype if loss else pass_.output_dtype or model.dtype),
        loss=loss,
        has_pdf=bool(loss) and 1 in g_parts,
        deterministic=deterministic,
    )
    return Job(_plan(signature, fastest), batch, x, g)


@lru_cache(maxsize=1024)
def _plan(signature: Signature, fastest: Path) -> Plan:
    plan, pass_ = Plan(signature, fastest), signature.pass_
    wanted = ", ".join(name for name in ("y", "dx", "dparams") if getattr(pass_, name))
    precision, path, why = plan.explain()
    described = f"a pass of order {pass_.algebra.order} for {wanted} of a field of {pass_.model.n_params:,} parameters"
    _log.info("%s: %s, %s%s", described, precision, path, why and f" ({why})")
    return plan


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
