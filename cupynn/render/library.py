"""The few things that rendering does differently for our arrays and for tensors."""

from __future__ import annotations

import sys
from typing import Any

import numpy as np

from cupynn.autodiff.array import Array
from cupynn.render.array_library import ArrayLibrary, Library
from cupynn.runtime.discovery import resolve


def is_tensor(value: object) -> bool:
    return isinstance(value, getattr(sys.modules.get("torch"), "Tensor", ()))


def library_of(*values: Any, device: Any = None) -> Library:
    """PyTorch's if a value is a tensor, or `device` is PyTorch's. By default a value gives the device."""
    tensors = [value for value in values if is_tensor(value)]
    if tensors or isinstance(device, getattr(sys.modules.get("torch"), "device", ())):
        from cupynn.render.tensor_library import TensorLibrary

        return TensorLibrary(tensors[0].device if device is None else device)
    if device is None:
        device = next((value.device for value in values if isinstance(value, Array)), None)
    return ArrayLibrary(resolve(device))


def on_host(values: Any) -> np.ndarray:
    return np.asarray(values.detach().cpu() if is_tensor(values) else values)


def require_shape(name: str, array: Any, *shapes: tuple[int | str, ...]) -> None:
    """A name in a shape stands for any size."""
    found = tuple(array.shape)
    for shape in shapes:
        if len(shape) == len(found) and all(isinstance(a, str) or a == b for a, b in zip(shape, found, strict=True)):
            return
    allowed = " or ".join(str(shape).replace("'", "") for shape in shapes)
    raise ValueError(f"expected {name} of shape {allowed}, got {found}")
