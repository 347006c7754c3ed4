"""What `torch.vmap` does with a primitive."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from cupynn.runtime.primitive import ROWS, Primitive
from cupynn.torch import backend, internals

Tensors = tuple[Tensor, ...]  # Never a list: under `grad`, PyTorch would silently take one for a constant.
Run = Callable[..., Tensors]
Axes = Sequence[int | None]  # Of each input, the axis that is mapped over.


def map_request(
    run: Run, primitive: Primitive, request: Any, inputs: Sequence[Tensor], axes: Axes, size: int
) -> Tensors:
    """The mapped axis joins the rows if they are independent, and every input that all rows share stays one."""
    signature = primitive.signature(request)
    mapped = [_leading(tensor, axis, size) for tensor, axis in zip(inputs, axes, strict=True)]
    if not size:
        return tuple(backend.new_outputs(primitive, request, inputs[0], [each.shape[1:] for each in mapped], (0,)))
    by_rows = [kind.shape[:1] == (ROWS,) for kind in signature.inputs]
    maps_shared = any(axis is not None and not has_rows for axis, has_rows in zip(axes, by_rows, strict=True))
    if maps_shared or not signature.rows_are_independent:
        return map_slices(run, inputs, axes, size)
    joined = [mapped[i].flatten(0, 1) if has_rows else inputs[i] for i, has_rows in enumerate(by_rows)]
    batch = mapped[by_rows.index(True)].shape[1]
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
