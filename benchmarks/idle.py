"""A module that computes nothing. A step around it takes the host time that no module written in Python can save."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor


class _Values(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, params: Tensor, width: int, dtype: torch.dtype) -> Tensor:
        ctx.save_for_backward(x, params)
        return x.new_empty((x.shape[0], width), dtype=dtype)

    @staticmethod
    def backward(ctx: Any, g: Tensor) -> tuple[Tensor | None, ...]:
        x, params = ctx.saved_tensors
        if torch.is_grad_enabled():
            return _Slopes.apply(x, params), None, None, None
        return torch.empty_like(x) if ctx.needs_input_grad[0] else None, torch.empty_like(params), None, None


class _Slopes(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, params: Tensor) -> Tensor:
        return torch.empty_like(x)

    @staticmethod
    def backward(ctx: Any, u: Tensor) -> tuple[None, None]:
        return None, None


class _ValuesAndSlopes(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, params: Tensor, width: int) -> tuple[Tensor, Tensor]:
        ctx.save_for_backward(params)
        return x.new_empty((x.shape[0], width)), torch.empty_like(x)

    @staticmethod
    def backward(ctx: Any, *cotangents: Tensor) -> tuple[Tensor | None, ...]:
        return None, torch.empty_like(ctx.saved_tensors[0]), None


class IdleModule(torch.nn.Module):
    """Its outputs and gradients are uninitialised memory."""

    def __init__(self, n_params: int, n_outputs: int, dtype: torch.dtype, device: str) -> None:
        super().__init__()
        self.params = torch.nn.Parameter(torch.zeros(n_params, device=device))
        self.n_outputs, self.dtype = n_outputs, dtype

    def forward(self, x: Tensor) -> Tensor:
        return _Values.apply(x, self.params, self.n_outputs, self.dtype)

    def value_and_grad(self, x: Tensor) -> tuple[Tensor, Tensor]:
        return _ValuesAndSlopes.apply(x, self.params, self.n_outputs)
