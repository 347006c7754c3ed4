"""Evaluates a field, a PyTorch module or any other function at the points of a lattice."""

from __future__ import annotations

import math
import sys
from collections.abc import Callable
from itertools import chain
from typing import Any

import numpy as np

from cupynn.autodiff.array import Array
from cupynn.autodiff.ops import conversion, inplace
from cupynn.common import checks
from cupynn.fields.field import Field
from cupynn.geometry.lattice import Block, Lattice, points
from cupynn.runtime.device import CPU, Device, Gpu
from cupynn.runtime.discovery import resolve

GPU_ROWS, CPU_ROWS = 2**21, 2**16  # Evaluated in one call.
_TRIAL_ROWS = 5  # Not 3, so that a result for each axis cannot pass as one for each point.
_FLOAT32, _FLOAT64 = np.dtype("float32"), np.dtype("float64")

Function = Callable[[Array], Any]


class Sampler:
    """A `Reader` of one output of a function. It tries the function on a few points when it is made."""

    def __init__(self, field: Any, lattice: Lattice, output: int, device: Any) -> None:
        self.device, point_dtype, ways = _ways_to_call(field, device)
        self._axes = [self.device.upload(axis) for axis in lattice.axes(point_dtype)]
        self._function, result = _first_that_works(ways, lambda: self._points(self._axes, 0, _TRIAL_ROWS))
        values = self._checked(result, _TRIAL_ROWS)
        self._output = checks.integer(-values.shape[1], values.shape[1] - 1)("output", output)
        self._dtype = _FLOAT64 if values.dtype == _FLOAT64 else _FLOAT32

    def __call__(self, block: Block) -> Array:
        axes = [axis[part] for axis, part in zip(self._axes, block, strict=True)]
        shape, step = tuple(map(len, axes)), GPU_ROWS if isinstance(self.device, Gpu) else CPU_ROWS
        values = Array(self.device.empty((math.prod(shape),), self._dtype), self.device)
        for first in range(0, values.size, step):
            count = min(step, values.size - first)
            result = self._checked(self._function(self._points(axes, first, count)), count)
            inplace.assign(values[first : first + count], result[:, self._output])
        return values.reshape(shape)

    def _points(self, axes: list[Any], first: int, count: int) -> Array:
        return Array(points(self.device, axes, first, count), self.device)

    def _checked(self, result: Any, count: int) -> Array:
        """(count, outputs), wherever the function put it."""
        if not hasattr(result, "shape"):
            raise TypeError(f"expected the function to return an array, got {type(result).__name__}")
        shape = tuple(result.shape)
        if shape[:1] != (count,) or len(shape) > 2 or 0 in shape:
            raise ValueError(
                f"for {count} points, expected the function to return the shape ({count},) or ({count}, outputs), got "
                f"{shape}"
            )
        if hasattr(result, "is_cuda"):  # A tensor.
            result = result.detach() if result.is_cuda else result.detach().cpu()
        values = conversion.from_dlpack(result)
        return values[:, None] if len(shape) == 1 else values


def own_bounds(field: Any) -> Any:
    """Those of a field of three inputs, in either library. Another object's `bounds` could mean anything."""
    bridge = sys.modules.get("cupynn.torch.field")
    is_field = isinstance(field, Field) or (bridge is not None and isinstance(field, bridge.Field))
    return field.bounds if is_field and field.n_input_dims == 3 else None


def _ways_to_call(field: Any, device: Any) -> tuple[Device, np.dtype, dict[str, Function]]:
    """Where the points are made, their dtype, and the function for each kind of array that it may want."""
    if not callable(field):
        raise TypeError(f"expected a field or a function of points, got {type(field).__name__}")
    torch: Any = sys.modules.get("torch")
    is_module = torch is not None and isinstance(field, torch.nn.Module)
    if (is_module or isinstance(field, Field)) and getattr(field, "n_input_dims", 3) != 3:
        raise ValueError(f"expected a field of 3 inputs, got one of {field.n_input_dims}")
    names_tensors = torch is not None and isinstance(device, torch.device)
    if isinstance(field, Field):
        moved = field if device is None else field.to(_beside(device) if names_tensors else device)
        return moved.device, moved.params.dtype, {"a cupynn array": moved}
    if is_module:
        own = [tensor for tensor in chain(field.parameters(), field.buffers()) if tensor.is_floating_point()]
        if own:
            ours = _beside(own[0].device) if device is None else _beside(device) if names_tensors else resolve(device)
            dtype = _FLOAT64 if own[0].dtype is torch.float64 else _FLOAT32
            return ours, dtype, {"a tensor": _with_tensors(field, own[0].device)}
    if names_tensors:
        return _beside(device), _FLOAT32, {"a tensor": _with_tensors(field, device)}
    ours = resolve(device)
    ways: dict[str, Function] = {}
    if not is_module:
        ways = {"a cupynn array": field, "a NumPy array": lambda x: field(x.numpy())}
    if torch is not None:
        if ours.name.startswith("cuda") and torch.cuda.is_available():
            ways["a tensor on the GPU"] = _with_tensors(field, torch.device(ours.name))
        ways["a tensor on the CPU"] = _with_tensors(field, torch.device("cpu"))
    return ours, _FLOAT32, ways


def _beside(device: Any) -> Device:
    """Our device for PyTorch's."""
    return resolve(str(device)) if device.type == "cuda" else CPU


def _with_tensors(function: Any, device: Any) -> Function:
    torch: Any = sys.modules["torch"]

    def call(x: Array) -> Any:
        with torch.no_grad():
            return function(torch.from_dlpack(x if device.type == "cuda" else x.to_device(CPU)).to(device))

    return call


def _first_that_works(ways: dict[str, Function], make_points: Callable[[], Array]) -> tuple[Function, Any]:
    """And its result. Libraries raise errors of any type for another's arrays."""
    errors = {}
    for kind, function in ways.items():
        points = make_points()
        try:
            return function, function(points)
        except Exception as error:
            errors[kind] = error
    first, causes = next(iter(errors.values())), [f"{type(error).__name__}: {error}" for error in errors.values()]
    if len(set(causes)) == 1:  # Then the kind of points is not the cause.
        raise first
    listing = "".join(f"\n  for {kind}: {cause}" for kind, cause in zip(errors, causes, strict=True))
    raise TypeError(f"the function failed for every kind of points:{listing}") from first
