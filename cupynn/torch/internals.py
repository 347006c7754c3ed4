"""Every private part of PyTorch that the bridge uses, each with a slower stand-in that gives the same results."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from operator import attrgetter
from types import BuiltinFunctionType
from typing import Any

import torch


def _private(path: str, stand_in: Callable[..., Any]) -> Callable[..., Any]:
    """Any step of the path may be missing from this version of PyTorch."""
    try:
        return attrgetter(path)(torch)
    except AttributeError:
        return stand_in


raw_stream: Callable[[int], int] = _private(
    "_C._cuda_getCurrentRawStream", lambda index: torch.cuda.current_stream(index).cuda_stream
)
current_gpu: Callable[[], int] = _private("_C._cuda_getDevice", torch.cuda.current_device)
empty_on_current_gpu: Callable[[Sequence[int], Sequence[int], torch.dtype], torch.Tensor] = _private(
    "_C._dynamo.guards._empty_strided_cuda",
    lambda shape, strides, dtype: torch.empty_strided(shape, strides, dtype=dtype, device="cuda"),
)
may_be_transformed: Callable[[], bool] = _private("_C._are_functorch_transforms_active", lambda: True)
may_be_intercepted: Callable[[], int] = _private("_C._len_torch_dispatch_stack", lambda: 1)
is_intercepted: Callable[[], int] = _private("_C._len_torch_dispatch_stack", lambda: 0)
is_profiling: Callable[[], bool] = _private("autograd._profiler_enabled", lambda: False)
may_keep_graph: Callable[[], bool] = _private("_C._autograd._get_current_graph_task_keep_graph", lambda: True)
# Without the test, such a tensor is still refused, for having no storage.
is_batched_gradient: Callable[[torch.Tensor], bool] = _private(
    "_C._functorch.is_legacy_batchedtensor", lambda tensor: False
)
# A tensor that outlives its transform, as those saved by `torch.func.vjp` do, is still in a wrapper that has no memory.
outside_transforms: Callable[[torch.Tensor], torch.Tensor] = _private(
    "_C._functorch.unwrap_if_dead", lambda tensor: tensor.view_as(tensor)
)
running_node: Callable[[], Any] = _private("_C._current_autograd_node", lambda: None)
_will_execute: Callable[[Any], bool] = _private("_C._will_engine_execute_node", lambda node: True)
will_surely_run: Callable[[Any], bool] = _private("_C._will_engine_execute_node", lambda node: False)
_ENGINE_CALLBACK = "autograd.Variable._execution_engine.queue_callback"
after_backward_pass: Callable[[Callable[[], None]], None] = _private(_ENGINE_CALLBACK, lambda callback: None)
_pass_number: Callable[[], int] = _private("_C._current_graph_task_id", lambda: -1)
_frame_compiler: Callable[[], Any] = _private("_C._dynamo.eval_frame.get_eval_frame_callback", lambda: True)
_jit_trace: Callable[[], Any] = _private("_C._get_tracing_state", lambda: True)
# It became public in PyTorch 2.3.
is_compiling: Callable[[], bool] = _private("compiler.is_compiling", _private("_utils.is_compiling", lambda: False))


def plain_apply(function: type[torch.autograd.Function]) -> Callable[..., Any]:
    """`function.apply` without its Python wrapper, which only looks for transforms and their tensors."""
    return getattr(super(torch.autograd.Function, function), "apply", function.apply)


def backward_pass() -> int:
    """The number of the one that is running. It is -1 if there is none, or no way to keep something until it ends."""
    return _pass_number() if isinstance(after_backward_pass, BuiltinFunctionType) else -1


def may_carry_tangents() -> bool:
    """Whether forward-mode differentiation is on."""
    return getattr(torch.autograd.forward_ad, "_current_level", 0) >= 0


def is_plainly_eager() -> bool:
    """Whether it is certain that no compiler, tracer, transform or forward mode is at work. Dynamo cannot trace it."""
    if _frame_compiler() is not None:
        return False
    return not (may_be_transformed() or may_be_intercepted() or _jit_trace() or may_carry_tangents())


def wanted_gradients(ctx: Any, needed: Sequence[bool]) -> tuple[bool, ...]:
    """Which of a node's last inputs the running backward pass has a use for.

    `needed` is their `needs_input_grad`, which stays true for the parameters during `grad(y, x)`.
    """
    if sum(needed) < 2 or running_node() is not ctx:
        return tuple(needed)
    first, *others = [index for index, need in enumerate(needed) if need]
    edges, wanted = ctx.next_functions[-len(needed) :], [False] * len(needed)
    for index in others:
        wanted[index] = _is_used(edges[index][0])
    # A node nearly always runs for some input, and a spare gradient is harmless. `grad(y, x)` is spared an exception.
    wanted[first] = not any(wanted) or _is_used(edges[first][0])
    return tuple(wanted)


def _is_used(node: Any) -> bool:
    try:
        return _will_execute(node)
    except RuntimeError:  # It refuses to answer for a leaf that `torch.autograd.grad` was asked for.
        return True
