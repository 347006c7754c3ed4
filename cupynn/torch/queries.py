"""A field's values and derivatives as functions of tensors."""

from __future__ import annotations

from functools import partial
from typing import Any

import torch
from torch import Tensor

from cupynn.common import checks
from cupynn.fields import explanation, queries
from cupynn.fields.primitive import FIELD
from cupynn.fields.queries import Library
from cupynn.torch import backend, function, internals, queue
from cupynn.torch.queue import DTYPES
from cupynn.torch.rounding import watch_if_due
from cupynn.torch.spec import read, read_with_max_level

_OneHotKey = tuple[int, int, torch.dtype, int, int, float]
# Rows, each expanded to its latest batch. Their memory is never freed, because a captured graph may hold its address,
# and is read only on the stream that wrote it.
_one_hots: dict[_OneHotKey, Tensor] = {}


# Dynamo records this as one node. The tracer after it runs the code, and meets only operators and autograd functions.
@torch.compiler.allow_in_graph
def query(name: str, spec: str, x: Tensor, params: Tensor, max_level: Tensor | None, **options: Any) -> Any:
    """The result of the function `name` of `fields.queries`."""
    return _query(TENSORS, name, spec, x, params, max_level, options)


def module_query(
    module: torch.nn.Module, name: str, spec: str, x: Tensor, params: Tensor, max_level: Tensor | None, **options: Any
) -> Any:
    """As `query`, and now and then compared with float32."""
    if internals.is_compiling():
        return query(name, spec, x, params, max_level, **options)
    if watch := watch_if_due(module, name):
        library = TENSORS._replace(apply=partial(function.apply, observer=watch.inspect))
        return _query(library, name, spec, x, params, max_level, options)
    # The two queries that are one pass. If their inputs are of a known form, they have passed every check before.
    request, rest = (read(spec), ()) if max_level is None else (read_with_max_level(spec), (max_level,))
    if name == "value" and not options:
        if outputs := function.repeat(FIELD, request, (x, params, *rest)):
            return outputs[0]
    elif name == "value_and_grad" and len(options) == 1 and type(options["output"]) is int and type(x) is Tensor:
        g = _one_hots.get(_one_hot_key(x, options["output"], request.model.n_outputs, 1.0))
        if outputs := function.repeat(FIELD, queries.pullback(request), (x, params, g, *rest)):
            return outputs
    return _query(TENSORS, name, spec, x, params, max_level, options)


def _query(
    library: Library, name: str, spec: str, x: Tensor, params: Tensor, max_level: Tensor | None, options: dict[str, Any]
) -> Any:
    """This is the only place where a caller's tensors are converted."""
    request, rest = (read(spec), []) if max_level is None else (read_with_max_level(spec), [max_level])
    _check_floats("points", x)
    check_params(params, request.model.n_params)
    if x.device != params.device:
        raise ValueError(f"expected points on {params.device}, where the parameters are, got them on {x.device}")
    dtype = DTYPES[request.model.dtype]
    x, params = x if x.dtype is dtype else x.to(dtype), params if params.dtype is dtype else params.to(dtype)
    if options and "levels" in options:
        request, rest = queries.with_levels_by_row(request), [_as_levels(options.pop("levels"), x)]
    if options and "count" in options:
        request, rest = queries.counted(request), [*rest, _as_count(options.pop("count"), x.device)]
    return getattr(queries, name)(library, request, x, params, *rest, **options)


def _as_levels(max_level: Tensor | float, x: Tensor) -> Tensor:
    """A column with one for each of the points `x`."""
    if isinstance(max_level, torch.SymFloat | torch.SymInt):  # A compiled graph's number, whose value comes later.
        max_level = x.new_ones(()) * max_level
    elif not isinstance(max_level, Tensor):
        max_level = x.new_full((), checks.max_level("max_level", max_level))
    elif max_level.is_complex():
        raise TypeError(f"expected a max_level of a real dtype, got {max_level.dtype}")
    return queries.level_column(x, max_level.to(x.device, x.dtype), torch.broadcast_to)


def _as_count(count: Tensor | int, device: torch.device) -> Tensor:
    """One int32 on the device."""
    if not isinstance(count, Tensor):
        return torch.full((1,), queries.checked_count(count), dtype=torch.int32, device=device)
    if count.is_floating_point() or count.is_complex() or count.dtype is torch.bool or count.numel() != 1:
        raise ValueError(f"expected a count that is one integer, got {count.dtype} of shape {tuple(count.shape)}")
    if count.dtype is torch.int64:  # A plain cast would wrap around.
        count = count.clamp(0, 2**31 - 1)
    return count.to(device, torch.int32).reshape(1)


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


def _one_hot(x: Tensor, index: int, width: int, value: float = 1.0) -> Tensor:
    if internals.may_be_transformed() or backend.is_intercepted((x,)) or torch.jit.is_tracing():
        return _one_hot_row(x, index, width, value).expand(x.shape[0], width)
    kept = _one_hots.get(key := _one_hot_key(x, index, width, value))
    if kept is not None and kept.shape[0] == x.shape[0]:
        return kept
    with torch.inference_mode(False):  # Autograd could not save an inference tensor later.
        if kept is not None:
            rows = kept.as_strided((x.shape[0], width), (0, 1))
        else:
            rows = _one_hot_row(x, index, width, value).expand(x.shape[0], width)
    if kept is not None or not (x.is_cuda and torch.cuda.is_current_stream_capturing()):  # Only a replay fills it.
        _one_hots[key] = rows
    return rows


def _one_hot_key(x: Tensor, index: int, width: int, value: float) -> _OneHotKey:
    device = x.get_device()
    return device, internals.raw_stream(device) if x.is_cuda else 0, x.dtype, index, width, value


def _one_hot_row(like: Tensor, index: int, width: int, value: float) -> Tensor:
    return (torch.arange(width, device=like.device) == index).to(like.dtype) * value


TENSORS = Library(function.apply, _one_hot, torch.stack, torch.broadcast_to)
