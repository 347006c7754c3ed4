"""A field's values, gradients and Laplacians as functions of tensors."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from cupynn.fields import explanation
from cupynn.fields.queries import Queries
from cupynn.fields.rule import Call
from cupynn.torch import backend, function, internals, queue
from cupynn.torch.calls import bind
from cupynn.torch.rounding import Watch, watch_if_due
from cupynn.torch.spec import Spec, read

# Rows, each expanded to its latest batch. Their memory is never freed, because a captured graph may hold its address,
# and is read only on the stream that wrote it.
_one_hots: dict[tuple[int, int, torch.dtype, int, int], Tensor] = {}


# Dynamo records this as one node. The tracer after it runs the code, and meets only operators and autograd functions.
@torch.compiler.allow_in_graph
def query(name: str, spec: str, x: Tensor, params: Tensor, max_level: Tensor | None, *options: Any) -> Any:
    """The result of the method `name` of `Queries`."""
    return getattr(TensorQueries(read(spec), x, params, max_level), name)(*options)


def module_query(
    module: torch.nn.Module, name: str, spec: str, x: Tensor, params: Tensor, max_level: Tensor | None, *options: Any
) -> Any:
    """As `query`, and now and then compared with float32."""
    if watch := watch_if_due(module, name):
        return getattr(TensorQueries(read(spec), x, params, max_level, watch), name)(*options)
    return query(name, spec, x, params, max_level, *options)


def explain(spec: str, params: Tensor) -> str:
    target = queue.current(params)
    return explanation.table(read(spec).model, None if target is None else target.limits)


def check_params(params: Tensor, n_params: int) -> None:
    _check_floats("parameters", params)
    if params.shape != (n_params,):
        found = f"{params.numel():,} of shape {tuple(params.shape)}"
        raise ValueError(f"expected {n_params:,} parameters in one axis, got {found}")


def _check_floats(name: str, tensor: Tensor) -> None:
    if not isinstance(tensor, Tensor):
        raise TypeError(f"expected {name} in a torch.Tensor, got {type(tensor).__name__}")
    if not tensor.is_floating_point():
        raise TypeError(f"expected {name} of a floating-point dtype, got {tensor.dtype}")
    if tensor.layout is not torch.strided:
        raise TypeError(f"expected {name} in a dense tensor, got {tensor.layout}")


class TensorQueries(Queries[Tensor]):
    def __init__(
        self, spec: Spec, x: Tensor, params: Tensor, max_level: Tensor | None, watch: Watch | None = None
    ) -> None:
        _check_floats("points", x)
        check_params(params, spec.model.n_params)
        if x.device != params.device:
            raise ValueError(f"expected points on {params.device}, where the parameters are, got them on {x.device}")
        dtype = spec.dtype
        super().__init__(
            spec.model, x if x.dtype is dtype else x.to(dtype), params if params.dtype is dtype else params.to(dtype)
        )
        self.spec, self.max_level, self.watch = spec, max_level, watch

    def apply(self, call: Call, *inputs: Tensor) -> Sequence[Tensor]:
        return function.apply(bind(self.spec, call), inputs, self.max_level, None, self.watch)

    def one_hot(self, index: int, width: int) -> Tensor:
        x = self.x
        if internals.may_be_transformed() or backend.is_intercepted((x,)) or torch.jit.is_tracing():
            return _one_hot_row(x, index, width).expand(x.shape[0], width)
        device = x.get_device()
        key = device, internals.raw_stream(device) if x.is_cuda else 0, x.dtype, index, width
        kept = _one_hots.get(key)
        if kept is not None and kept.shape[0] == x.shape[0]:
            return kept
        with torch.inference_mode(False):  # Autograd could not save an inference tensor later.
            if kept is not None:
                rows = kept.as_strided((x.shape[0], width), (0, 1))
            else:
                rows = _one_hot_row(x, index, width).expand(x.shape[0], width)
        if kept is not None or not (x.is_cuda and torch.cuda.is_current_stream_capturing()):  # Only a replay fills it.
            _one_hots[key] = rows
        return rows

    def stack(self, arrays: Sequence[Tensor], axis: int) -> Tensor:
        return torch.stack(list(arrays), axis)


def _one_hot_row(like: Tensor, index: int, width: int) -> Tensor:
    return (torch.arange(width, device=like.device) == index).to(like.dtype)
