"""Seeded random arrays. The state lives on the device, so each replay of a captured step draws fresh numbers."""

from __future__ import annotations

import math
import numbers
import operator
import threading
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

import numpy as np

from cupynn.autodiff import dtypes, views
from cupynn.autodiff.array import Array, ArrayLike
from cupynn.autodiff.lazy import fusion
from cupynn.autodiff.lazy.program import as_int64
from cupynn.autodiff.ops import conversion, inplace, philox
from cupynn.runtime.device import Device, Gpu, Shape
from cupynn.runtime.discovery import DeviceLike, resolve
from cupynn.runtime.kernel import Kernel, c_type, ceil_div

__all__ = ["Generator", "default_generator", "integers", "normal", "seed", "uniform"]

Size = int | Sequence[int] | None


def _initial_state(seed: int) -> np.ndarray:
    if not 0 <= operator.index(seed) < 2**64:
        raise ValueError(f"expected a seed from 0 to 2^64 - 1, got {seed}")
    return np.array([seed, 0, 0], np.uint64).view(np.int64)


@cache
def _kernel(distribution: str, dtype: np.dtype) -> Kernel:
    generated = f"using Output = {c_type(dtype)};\nusing Distribution = {distribution}<Output>;\n"
    return Kernel("arrays/random.cu", "draw", generated)


def _float_type(dtype: Any) -> np.dtype:
    dtype = dtypes.FLOAT32 if dtype is None else dtypes.checked(dtype)
    if dtype.kind != "f":
        raise TypeError(f"expected a float dtype, got {dtype}")
    return dtype


def _shape(size: Size) -> Shape:
    return () if size is None else views.as_shape(size)


class Generator:
    """A stream of random numbers on one device. A seed gives the same stream on every device.

    `state` holds the seed, the position in the stream, and a word that is zero between draws.
    """

    def __init__(self, seed: int, device: DeviceLike = None) -> None:
        self.state = conversion.asarray(_initial_state(seed), device=device)

    @property
    def device(self) -> Device:
        return self.state.device

    def uniform(self, low: ArrayLike = 0.0, high: ArrayLike = 1.0, size: Size = None, *, dtype: Any = None) -> Array:
        """Floats in [low, high). The bounds may be arrays."""
        dtype = _float_type(dtype)
        if not (isinstance(low, numbers.Real) and isinstance(high, numbers.Real)):
            low, high, shape = self._parameters(low, high, size, dtype)
            return low + (high - low) * self.uniform(size=shape, dtype=dtype)
        start, end = float(dtype.type(low)), float(dtype.type(high))
        if not 0 <= end - start <= float(np.finfo(dtypes.widened(dtype)).max):
            raise ValueError(f"expected finite bounds with low <= high, got {low} and {high}")
        top = float(np.nextafter(dtype.type(end), dtype.type(start)))  # Rounding must not reach `high`.
        width = float(dtypes.widened(dtype).type(end - start))
        return self._draw("Uniform", philox.uniform, _shape(size), dtype, start, width, top)

    def normal(self, loc: ArrayLike = 0.0, scale: ArrayLike = 1.0, size: Size = None, *, dtype: Any = None) -> Array:
        """Normal floats with mean `loc` and standard deviation `scale`, which may be arrays."""
        dtype = _float_type(dtype)
        if not (isinstance(loc, numbers.Real) and isinstance(scale, numbers.Real)):
            loc, scale, shape = self._parameters(loc, scale, size, dtype)
            return loc + scale * self.normal(size=shape, dtype=dtype)
        if not float(scale) >= 0:
            raise ValueError(f"expected a scale of at least 0, got {scale}")
        return self._draw("Normal", philox.normal, _shape(size), dtype, float(loc), float(scale))

    def integers(self, low: int, high: int | None = None, size: Size = None, *, dtype: Any = None) -> Array:
        """Integers in [low, high), or in [0, low) without `high`. They are int64 by default."""
        dtype = dtypes.INT64 if dtype is None else dtypes.checked(dtype)
        if dtype.kind not in "iu":
            raise TypeError(f"expected an integer dtype, got {dtype}")
        low, high = (0, operator.index(low)) if high is None else (operator.index(low), operator.index(high))
        if not np.iinfo(dtype).min <= low < high <= np.iinfo(dtype).max + 1:
            raise ValueError(f"expected low < high within the range of {dtype}, got {low} and {high}")
        return self._draw("Integers", philox.integers, _shape(size), dtype, as_int64(low), as_int64(high - low))

    def _parameters(
        self, first: ArrayLike, second: ArrayLike, size: Size, dtype: np.dtype
    ) -> tuple[Array, Array, Shape]:
        if size is None and isinstance(first, tuple):
            raise ValueError(f"the shape comes third: pass size={first}, or give parameters as lists or arrays")
        left, right = (conversion.operand(value, dtype, self.device) for value in (first, second))
        shape = views.common_shape(left.shape, right.shape)
        if size is not None:
            views.check_broadcast(shape, _shape(size))
        return left, right, shape if size is None else _shape(size)

    def _draw(
        self, name: str, twin: Callable[..., np.ndarray], shape: Shape, dtype: np.dtype, *parameters: float
    ) -> Array:
        device, count = self.device, math.prod(shape)
        counters = ceil_div(count, philox.values_per_counter(dtype))
        state = fusion.writable(self.state)
        if isinstance(device, Gpu):
            kernel, memory = _kernel(name, dtype), device.empty(shape, dtype)
            blocks = min(ceil_div(counters, kernel.threads), 4 * device.limits.multiprocessors)
            device.launch(kernel, blocks, device.address(memory), count, device.address(state), *parameters)
            return Array(memory, device)
        with _lock:
            seed, first, _ = state.view(np.uint64).tolist()
            state[1] = as_int64(first + counters)
        values = twin(philox.words(seed, first, counters), dtype, *parameters)
        return Array(values[:count].astype(dtype).reshape(shape), device)


_lock = threading.Lock()
_defaults: dict[Device, Generator] = {}
_default_seed = 0


def default_generator(device: DeviceLike = None) -> Generator:
    """The generator behind this module's functions. Each device has one, with seed 0 until `seed` is called."""
    device = resolve(device)
    return _defaults.get(device) or _defaults.setdefault(device, Generator(_default_seed, device))


def seed(seed: int) -> None:
    """Restarts every device's default generator. Steps that are already captured follow."""
    global _default_seed
    state, _default_seed = _initial_state(seed), seed
    for generator in list(_defaults.values()):
        inplace.assign(generator.state, state)


def _generator_for(device: DeviceLike, *parameters: ArrayLike) -> Generator:
    return default_generator(device or conversion.common_device(parameters))


def uniform(
    low: ArrayLike = 0.0, high: ArrayLike = 1.0, size: Size = None, *, dtype: Any = None, device: DeviceLike = None
) -> Array:
    """Floats in [low, high), from the device's default generator."""
    return _generator_for(device, low, high).uniform(low, high, size, dtype=dtype)


def normal(
    loc: ArrayLike = 0.0, scale: ArrayLike = 1.0, size: Size = None, *, dtype: Any = None, device: DeviceLike = None
) -> Array:
    """Normal floats, from the device's default generator."""
    return _generator_for(device, loc, scale).normal(loc, scale, size, dtype=dtype)


def integers(
    low: int, high: int | None = None, size: Size = None, *, dtype: Any = None, device: DeviceLike = None
) -> Array:
    """Integers in [low, high), or in [0, low) without `high`, from the device's default generator."""
    return default_generator(device).integers(low, high, size, dtype=dtype)
