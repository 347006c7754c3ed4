"""What rendering needs of an array library on one device, and how our own arrays give it."""

from __future__ import annotations

from abc import ABC, abstractmethod
from typing import Any

import cupynn.autodiff as ad
from cupynn.autodiff import primitives, tape
from cupynn.render.passes.primitive import RENDERING, Named, Pass
from cupynn.runtime.device import Device, Shape


class Library(ABC):
    xp: Any  # A module with the functions that both libraries spell alike.
    device: Any

    def run(self, request: Pass, arrays: Named) -> Named:
        """Converts the inputs that the request names. Only its numbers stay differentiable."""
        inputs = [self.convert(arrays[name], kind.dtype) for name, kind in request.inputs().items()]
        if not hasattr(request, "numbers"):
            inputs = list(map(self.detach, inputs))
        return dict(zip(request.outputs(), self.apply(request, inputs), strict=True))

    @abstractmethod
    def apply(self, request: Pass, inputs: list[Any]) -> Any: ...

    @abstractmethod
    def convert(self, values: Any, dtype: str | None = None) -> Any:
        """To this library and device, without a copy where possible."""

    @abstractmethod
    def detach(self, array: Any) -> Any: ...

    @abstractmethod
    def is_traced(self, array: Any) -> bool:
        """Whether a derivative in it may be asked for."""

    @abstractmethod
    def wants_gradient(self, value: Any) -> bool:
        """Whether one surely is."""

    def is_readable(self) -> bool:
        """Whether the host may read arrays now."""
        return True

    def require_constant(self, name: str, value: Any) -> None:
        if self.wants_gradient(value):
            raise TypeError(f"rendering has no derivative in {name}; detach it, or pass it through stop_gradient")

    @abstractmethod
    def uniform(self, shape: Shape) -> Any: ...

    @abstractmethod
    def integers(self, end: int, count: int) -> Any: ...

    def dtype(self, array: Any) -> str:
        return str(array.dtype).removeprefix("torch.")

    def float_type(self, *arrays: Any) -> str:
        """The one to compute with them in."""
        return "float64" if "float64" in map(self.dtype, arrays) else "float32"

    def zeros(self, shape: Shape, dtype: str) -> Any:
        return self.xp.zeros(shape, dtype=getattr(self.xp, dtype), device=self.device)

    def arange(self, end: int) -> Any:
        return self.xp.arange(end, device=self.device)


class ArrayLibrary(Library):
    xp = ad

    def __init__(self, device: Device) -> None:
        self.device = device

    def apply(self, request: Pass, inputs: list[Any]) -> Any:
        return primitives.apply(RENDERING, request, inputs)

    def convert(self, values: Any, dtype: str | None = None) -> Any:
        return ad.asarray(values, dtype, self.device)

    def detach(self, array: Any) -> Any:
        return ad.stop_gradient(array)

    def is_traced(self, array: Any) -> bool:
        return array.traced

    def wants_gradient(self, value: Any) -> bool:
        while isinstance(value, tape.Tracer) and not isinstance(value.trace, tape.DerivativeTrace):
            value = value.value
        return isinstance(value, tape.Tracer)

    def uniform(self, shape: Shape) -> Any:
        return ad.random.uniform(size=shape, device=self.device)

    def integers(self, end: int, count: int) -> Any:
        return ad.random.integers(0, end, size=count, device=self.device)
