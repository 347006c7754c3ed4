"""The plan of a request: its kernels, and the sizes of its chunks and buffers."""

from __future__ import annotations

import logging
from collections.abc import Sequence
from dataclasses import replace
from functools import lru_cache
from typing import Any

from cupynn.fields.calculus.numbers import REAL
from cupynn.fields.cuda.chunk import ABSENT, Chunk, Strided, matrix
from cupynn.fields.cuda.kernels import SCRATCH_BYTES, Kernels
from cupynn.fields.cuda.mlp.paths import Path
from cupynn.fields.cuda.source import FieldSource
from cupynn.fields.cuda.variant import ITEM_BYTES, Variant
from cupynn.fields.request import Request
from cupynn.runtime.arguments import Struct
from cupynn.runtime.device import Limits, Memory, Queue, Shape
from cupynn.runtime.kernel import ceil_div
from cupynn.runtime.plan import Addresses, Plan
from cupynn.runtime.primitive import VECTOR_BYTES

LOSS_THREADS = 256

_log = logging.getLogger("cupynn")


def plan(
    request: Request, queue: Queue, inputs: Sequence[Memory], deterministic: bool = False, fastest: Path = "resident"
) -> Plan:
    """As `Primitive.plan`. `fastest` rules out the paths ahead of it, so that tests can compare them."""
    if request.is_backward and not (request.g or request.loss):
        raise ValueError("a gradient needs a cotangent or a loss")
    if (deterministic := (deterministic or request.deterministic) and bool(request.dparams)) != request.deterministic:
        request = replace(request, deterministic=deterministic)
    forms = [(queue.address(memory) % VECTOR_BYTES, *queue.strides(memory)) for memory in inputs]
    if request.loss and not request.model.network:
        return _EncodingLossPlan(request, queue.limits, inputs[0].shape[0], forms)
    return _PassPlan(request, queue.limits, inputs[0].shape[0], forms, fastest)


def _outputs(request: Request, batch: int) -> list[tuple[Shape, str]]:
    return [
        (tuple([size if isinstance(size, int) else batch for size in kind.shape]), kind.dtype)
        for kind in request.signature.outputs
    ]


class _PassPlan(Plan):
    """`forms` has each input's strides, after as much of its address as tells its alignment."""

    def __init__(
        self, request: Request, limits: Limits, batch: int, forms: Sequence[Strided], fastest: Path = "resident"
    ) -> None:
        super().__init__(_outputs(request, batch))
        model, named = request.model, request.name_inputs(forms)
        self.request, self.batch = request, batch
        self.x, self.g = named.x, (named.target, named.pdf) if request.loss else named.g
        x_paired = _paired(self.x, model.n_inputs, model.dtype)
        g_paired = _paired(self.g, model.n_outputs, request.output_dtype or model.dtype)
        self.kernels = kernels = _kernels(Variant(request, limits, x_paired, g_paired), fastest)
        self.capacity = kernels.chunk_capacity(max(batch, 1))
        self.scratch_bytes = kernels.scratch_bytes(self.capacity) if kernels.needs_scratch(batch) else 0
        if (buffers := kernels.buffers) and kernels.encodes:
            # The first part of a residual is the real features, and the second a grid's Jacobian.
            self.residual_parts = 2 if buffers.jacobian_bytes_per_row else int(request.algebra == REAL)
            if request.algebra == REAL and not request.dparams and (buffers.saves_jacobian or not request.dx):
                size = batch * (buffers.real_bytes_per_row + buffers.jacobian_bytes_per_row)
                self.residual_bytes = size if size <= SCRATCH_BYTES else 0

    def launch(self, queue: Queue, addresses: Addresses) -> None:
        inputs = self.request.name_inputs(addresses.inputs)
        y, dx, dparams = map(_or_null, self.request.name_outputs(addresses.outputs))
        chunk = Chunk(
            queue,
            self.kernels.variant,
            whole_batch=self.batch,
            capacity=self.capacity,
            scratch_address=addresses.scratch,
            x_parts=_placed(self.x, inputs.x),
            g_parts=_placed(self.g, (inputs.target, inputs.pdf) if self.request.loss else inputs.g),
            params=_or_null(inputs.params),
            y_parts=y,
            dx_parts=dx,
            dparams=dparams,
            max_level=inputs.max_level or 0,
            count=inputs.count or 0,
            tally=inputs.tally or 0,
            residual=addresses.residual,
        )
        if not addresses.last_output_is_sink:
            self.kernels.clear_gradient(chunk)
        if self.batch:
            self.kernels.run(chunk, has_residual=addresses.residual_is_filled)


class _EncodingLossPlan(Plan):
    """Without a network no kernel has a whole row of y, so a named loss is a step between two passes."""

    def __init__(self, request: Request, limits: Limits, batch: int, forms: Sequence[Strided]) -> None:
        super().__init__(_outputs(request, batch))
        self.request, self.batch, self.forms = request, batch, request.name_inputs(forms)
        plain, rest = replace(request, loss=None, has_pdf=False), [forms[-1]] * request.has_max_level
        self.forward = _PassPlan(replace(plain, y=(0,), dparams=()), limits, batch, [*forms[:2], *rest])
        g = 0, request.model.n_outputs, 1
        self.backward = _PassPlan(replace(plain, g=(0,)), limits, batch, [*forms[:2], g, *rest])
        source = FieldSource(Variant(request, limits))
        source.outputs()
        self.kernel = source.kernel("encodings/loss.cu", "encoding_loss", LOSS_THREADS)

    def launch(self, queue: Queue, addresses: Addresses) -> None:
        given, inputs = addresses.inputs, self.request.name_inputs(addresses.inputs)
        rest, count = [given[-1]] * self.request.has_max_level, self.batch * self.request.model.n_outputs
        (values,), _ = self.forward.run(queue, [*given[:2], *rest])
        if count:
            target, pdf = map(matrix, _placed((self.forms.target, self.forms.pdf), (inputs.target, inputs.pdf)))
            cotangents = Struct(target=target, pdf=pdf, total=inputs.tally, share=1 / count)
            blocks = ceil_div(self.batch, LOSS_THREADS)
            queue.launch(self.kernel, blocks, values=queue.address(values), rows=self.batch, cotangents=cotangents)
        self.backward.launch(queue, addresses._replace(inputs=[*given[:2], queue.address(values), *rest]))


def _or_null(number: Sequence[int | None]) -> list[int]:
    return [address or 0 for address in number]


def _placed(forms: Sequence[Strided | None], addresses: Sequence[Any]) -> list[Strided]:
    return [ABSENT if form is None else (address, *form[1:]) for form, address in zip(forms, addresses, strict=True)]


def _paired(parts: Sequence[Strided | None], width: int, dtype: str) -> tuple[int, ...]:
    """The parts whose every even column is an aligned pair with the next."""
    if width % 2 or not width:
        return ()
    pair_bytes = 2 * ITEM_BYTES[dtype]
    return tuple(
        i for i, part in enumerate(parts) if part and part[2] == 1 and not (part[0] % pair_bytes or part[1] % 2)
    )


@lru_cache(maxsize=1024)
def _kernels(variant: Variant, fastest: Path) -> Kernels:
    kernels, request = Kernels(variant, fastest), variant.request
    wanted = ", ".join(name for name in ("y", "dx", "dparams") if getattr(request, name))
    precision, path, why = kernels.explain()
    described = (
        f"a pass of order {request.algebra.order} for {wanted} of a field of {variant.model.n_params:,} parameters"
    )
    _log.info("%s: %s, %s%s", described, precision, path, why and f" ({why})")
    return kernels
