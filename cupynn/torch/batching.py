"""What `torch.vmap` does with a call."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from cupynn.torch import backend, internals
from cupynn.torch.calls import BoundCall

Tensors = tuple[Tensor, ...]  # Never a list: under `grad`, PyTorch would silently take one for a constant.
Run = Callable[..., Tensors]
Axes = Sequence[int | None]  # Of each input, the axis that is mapped over.


def map_call(run: Run, bound: BoundCall, inputs: Sequence[Tensor], axes: Axes, size: int) -> Tensors:
    """Rows are independent, so the mapped axis joins them, unless each slice has parameters or a sum of its own."""
    call = bound.call
    params = range(len(call.x), len(call.x) + len(call.params))
    batch = _leading(inputs[0], axes[0], size).shape[1]
    if not size:
        return tuple(backend.new_outputs(bound, inputs[0], batch, (0,)))
    if call.pass_.dparams or any(axes[position] is not None for position in params):
        return map_slices(run, inputs, axes, size)
    joined = [
        tensor if position in params else _leading(tensor, axis, size).flatten(0, 1)
        for position, (tensor, axis) in enumerate(zip(inputs, axes, strict=True))
    ]
    return tuple([output.unflatten(0, (size, batch)) for output in run(*joined)])


def map_slices(run: Run, inputs: Sequence[Tensor], axes: Axes, size: int) -> Tensors:
    """One run for each slice."""
    slices = [[x] * size if axis is None else x.unbind(axis) for x, axis in zip(inputs, axes, strict=True)]
    results = [run(*operands) for operands in zip(*slices, strict=True)]
    return tuple([torch.stack(parts) for parts in zip(*results, strict=True)])


def _leading(tensor: Tensor, axis: int | None, size: int) -> Tensor:
    return tensor.expand(size, *tensor.shape) if axis is None else tensor.movedim(axis, 0)


def refuse_batched_gradients(seeds: Sequence[Tensor | None]) -> None:
    """These come from an older `vmap`, which has no way for a function to give its rule."""
    for seed in seeds:
        if seed is not None and internals.is_batched_gradient(seed):
            raise RuntimeError(
                "cupynn does not support is_grads_batched=True or vectorize=True; leave that out, or use "
                "torch.func.jacrev, jacfwd, hessian or vmap"
            )
