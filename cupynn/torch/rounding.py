"""Compares a module's calls 1, 2, 4 and so on with float32, and warns when 16 bits spoil them.

A module cannot run the loss again. But where rounding limits training, the loss's gradient is largely made of the
rounding errors in the module's results, and the backward pass shows that.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from cupynn.common.notices import Notices
from cupynn.fields import widening
from cupynn.fields.cuda import half_range
from cupynn.fields.cuda.variant import Variant
from cupynn.fields.primitive import FIELD
from cupynn.fields.request import Request
from cupynn.fields.spec import views
from cupynn.fields.spec.model import Model
from cupynn.torch import backend, internals, queue
from cupynn.torch.queue import DTYPES

MOST_ROWS = 2**16
# A pass in float32 needs many times the scratch memory for a row, and PyTorch's pool would keep that.
SLICE_ROWS = 2**13
RESULT_ERROR = 0.25
CORRELATION = 0.25
FEWEST_VALUES = 512  # So that a correlation by chance is far below that.
SMALLEST_COTANGENT = 3.5e-7  # float16 has steps of 6e-8 there, and rounding to them is an error of 5%.
PATIENCE = 128  # Calls. Weights that start at zero pass no gradient on, until a GradScaler lets a step through.

_ADVICE = 'cupynn.torch.Field(..., precision="float32") computes it in float32'


class Watch:
    """One module's."""

    def __init__(self) -> None:
        # Each kind apart, or one could always miss its turn.
        self.calls: dict[tuple[str, bool], int] = defaultdict(int)
        self.notices = Notices()

    def if_due(self, method: str) -> Watch | None:
        """Counts a call."""
        key = method, torch.is_grad_enabled()
        count = self.calls[key] = self.calls[key] + 1
        return None if count & (count - 1) else self

    def inspect(self, request: Request, inputs: Sequence[Tensor], outputs: Any) -> None:
        """A pass of a call that is due, or of one of its derivatives."""
        if not _is_ordinary(inputs):
            return
        for output in outputs[: len(request.y)]:
            if output.dtype is torch.float16 and output.requires_grad and "underflow" not in self.notices.given:
                output.register_hook(self._check_underflow)
        if "rounding" not in self.notices.given and _rounds(request, inputs[0]):
            with torch.no_grad(), suppress(torch.cuda.OutOfMemoryError):
                self._compare(request, inputs, outputs)

    def _compare(self, request: Request, inputs: Sequence[Tensor], outputs: Any) -> None:
        model, n_by_rows = request.model, len(request.y) + len(request.dx)
        few = [tensor[:MOST_ROWS] if tensor.ndim == 2 else tensor for tensor in inputs]
        # The terms of a parameter gradient cancel at a minimum, and then its relative error is large but harmless.
        if not math.isfinite(_largest(outputs[n_by_rows:])) and _gradient_overflows(request, few):
            self._warn(model, "overflows")
        if not (outputs := outputs[:n_by_rows]):
            return
        for ours, exact in zip(outputs, _rows_in_float32(request, few), strict=True):
            error = _relative_error(ours[:MOST_ROWS], exact.to(ours.dtype))
            if error == math.inf:
                self._warn(model, "overflows")
            elif error > RESULT_ERROR:
                self._warn(model, f"is {error:.0%} off")
        if any(output.requires_grad for output in outputs):
            few[len(request.x)] = _as_multiplied(model, few[len(request.x)])
            for output, exact in zip(outputs, _rows_in_float32(request, few), strict=True):
                if output.requires_grad and exact.numel() >= FEWEST_VALUES:
                    output.register_hook(partial(self._check_correlation, model, output[:MOST_ROWS] - exact))

    def _check_correlation(self, model: Model, noise: Tensor, cotangent: Tensor | None) -> None:
        if cotangent is None or not _is_ordinary([cotangent]):
            return
        correlation = _correlation(cotangent.detach()[:MOST_ROWS].double(), noise.double())
        if correlation > CORRELATION:
            self._warn(model, f"limits the training: its errors make up {correlation:.0%} of the loss's gradient")

    def _warn(self, model: Model, problem: str) -> None:
        self.notices.warn("rounding", f"this module's {model.precision} arithmetic {problem}; {_ADVICE}")

    def _check_underflow(self, cotangent: Tensor | None) -> None:
        if cotangent is None or cotangent.numel() < FEWEST_VALUES or not _is_ordinary([cotangent]):
            return
        values = cotangent.detach()
        count = values.count_nonzero()
        # What underflows keeps its sign, but a product with a matrix of zeros is +0 throughout.
        if not (count or values.signbit().any() or self.calls["value", True] >= PATIENCE):
            return
        size = torch.linalg.vector_norm(values, dtype=torch.float32) / count.clamp(min=1).sqrt()
        if size < SMALLEST_COTANGENT:
            self.notices.warn(
                "underflow",
                "the gradient that reaches this module's float16 outputs is zero or about to underflow, as that of a "
                "mean over a large batch does, and training stalls or ends less accurate; set the environment variable "
                "CUPYNN_FLOAT32_OUTPUTS=1, or scale the loss with a GradScaler",
            )


_watches: WeakKeyDictionary[torch.nn.Module, Watch] = WeakKeyDictionary()  # So that no pickle or copy holds one.


def watch_if_due(module: torch.nn.Module, method: str) -> Watch | None:
    """Counts an eager call of the module."""
    watch = _watches.get(module) or _watches.setdefault(module, Watch())
    return watch.if_due(method)


def _is_ordinary(tensors: Sequence[Tensor]) -> bool:
    """Whether their values may be read now. A program that is profiled, or forbids waiting, is left as it is."""
    if internals.is_compiling() or internals.may_be_transformed() or torch.jit.is_tracing():
        return False
    if internals.is_intercepted() or not backend.are_plain(tensors) or internals.is_batched_gradient(tensors[0]):
        return False
    if tensors[0].is_cuda and (torch.cuda.is_current_stream_capturing() or torch.cuda.get_sync_debug_mode()):
        return False
    return not internals.is_profiling()


def _rounds(request: Request, x: Tensor) -> bool:
    target = queue.current(x)
    return bool(target and widening.rounds(request.model) and len(x) and Variant(request, target.limits).scaled)


def _in_float32(request: Request, inputs: Sequence[Tensor]) -> Iterator[list[Tensor]]:
    """The outputs for each slice of the rows."""
    wide = widening.request_in_float32(request)
    for start in range(0, len(inputs[0]), SLICE_ROWS):
        part = [tensor[start : start + SLICE_ROWS] if tensor.ndim == 2 else tensor for tensor in inputs]
        if request.has_count:
            part[-1] = part[-1].clamp(min=start) - start
        yield backend.run(FIELD, wide, part)[0]


def _rows_in_float32(request: Request, inputs: Sequence[Tensor]) -> list[Tensor]:
    """The parts of y and dx."""
    if not request.dx:
        first_g = len(request.x) + len(request.params)
        request, inputs = replace(request, g=()), [*inputs[:first_g], *inputs[first_g + len(request.g) :]]
    return [torch.cat(slices) for slices in zip(*_in_float32(replace(request, dparams=()), inputs), strict=True)]


def _gradient_overflows(request: Request, inputs: Sequence[Tensor]) -> bool:
    """Whether 16 bits are to blame for one that is not finite, and not the inputs or another call that shares it."""
    request = replace(request, y=(), dx=())
    if math.isfinite(_largest(backend.run(FIELD, request, inputs)[0])):
        return False
    return 0 < sum(map(_largest, _in_float32(request, inputs))) < math.inf


def _largest(tensors: Sequence[Tensor]) -> float:
    """The sum of each one's largest magnitude. Unlike `isfinite`, this needs no memory of a table's size."""
    return sum(float(torch.linalg.vector_norm(tensor, math.inf)) for tensor in tensors)


def _relative_error(ours: Tensor, exact: Tensor) -> float:
    """Infinite if only `ours` is not finite, and NaN if there is nothing to compare with."""
    error, size = (float(torch.linalg.vector_norm(part, dtype=torch.float64)) for part in (ours - exact, exact))
    if not 0 < size < math.inf:
        return math.nan
    return error / size if math.isfinite(error) else math.inf


def _correlation(cotangent: Tensor, noise: Tensor) -> float:
    """Of the cotangent with the noise in the outputs that it reaches. An offset that all rows share is no noise."""
    weights = cotangent.square().mean(0).sqrt()
    noise = noise - noise.mean(0)
    noise = noise * (weights / noise.square().mean(0).sqrt()).nan_to_num(0, 0, 0)
    return float((cotangent * noise).sum() / cotangent.square().sum())


def _as_multiplied(model: Model, params: Tensor) -> Tensor:
    """With the weights rounded as the kernels round them. What that changes is smooth, and training makes up for it."""
    assert model.network
    params = params.clone()
    blocks = {name: params[block.span].view(block.shape) for name, block in views.blocks(model).items()}
    exact_columns = [column for _, column, _, _ in half_range.coordinates(model)]
    for index in range(len(model.network.layers)):
        weight, skip, gain = (blocks.get(f"layer{index}.{kind}") for kind in ("weight", "skip", "gain"))
        matrices = [matrix for matrix in (weight, skip) if matrix is not None]
        factor = 1.0 if gain is None else (gain / torch.cat(matrices, 1).norm(dim=1))[:, None]
        for matrix in matrices:
            matrix *= factor
            columns = exact_columns if matrix is skip or index == 0 else []
            exact = matrix[:, columns]
            matrix.copy_(matrix.to(DTYPES[model.precision]))
            matrix[:, columns] = exact
        if gain is not None:
            gain.copy_(torch.cat(matrices, 1).norm(dim=1))
    return params
