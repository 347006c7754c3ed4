"""How tensors give what rendering needs. This is imported only once a tensor has been seen."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch

from cupynn.autodiff.array import Array
from cupynn.render.array_library import Library
from cupynn.render.passes.primitive import RENDERING, Pass
from cupynn.runtime.device import Shape
from cupynn.torch import function, internals


class TensorLibrary(Library):
    xp = torch

    def __init__(self, device: Any) -> None:
        self.device = torch.device(device)

    def apply(self, request: Pass, inputs: list[Any]) -> Any:
        return function.apply(RENDERING, request, inputs)

    def convert(self, values: Any, dtype: str | None = None) -> Any:
        if isinstance(values, int | float):  # A copy from the host would wait for the device.
            values = torch.full((), values, device=self.device)
        elif not isinstance(values, torch.Tensor):
            values = torch.from_dlpack(values) if isinstance(values, Array) else torch.from_numpy(np.array(values))
        return values.to(self.device, values.dtype if dtype is None else getattr(torch, dtype))

    def detach(self, array: Any) -> Any:
        return array.detach()

    def is_traced(self, array: Any) -> bool:
        return bool(array.requires_grad or internals.may_be_transformed() or internals.may_carry_tangents())

    def wants_gradient(self, value: Any) -> bool:
        return isinstance(value, torch.Tensor) and value.requires_grad and torch.is_grad_enabled()

    def is_readable(self) -> bool:
        return not internals.may_be_transformed()

    def uniform(self, shape: Shape) -> Any:
        return torch.rand(shape, dtype=torch.float32, device=self.device)

    def integers(self, end: int, count: int) -> Any:
        return torch.randint(end, (count,), device=self.device)
