"""Seeded random arrays. The state lives on the device, so each replay of a captured step draws fresh numbers."""

from __future__ import annotations

import math
import numbers
import operator
import threading
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from typing import Any

import numpy as np

from cupynn.autodiff import dtypes, views
from cupynn.autodiff.array import Array, ArrayLike
from cupynn.autodiff.batching import for_each_member
from cupynn.autodiff.lazy import fusion
from cupynn.autodiff.lazy.program import as_int64
from cupynn.autodiff.missing import refusal
from cupynn.autodiff.ops import conversion, elementwise, indexing, inplace, ordering, philox, reductions
from cupynn.autodiff.tape import detach
from cupynn.runtime.arguments import Struct
from cupynn.runtime.device import Device, Gpu, Shape
from cupynn.runtime.discovery import DeviceLike, resolve
from cupynn.runtime.kernel import Kernel, c_type, ceil_div
from cupynn.runtime.unknowns import as_integer

__all__ = ["Generator", "choice", "default_generator", "integers", "normal", "permutation", "seed", "uniform"]

__getattr__ = refusal("cupynn.random", __all__)

Size = int | Sequence[int] | None

_SUM_TOLERANCE = 1e-3  # Of probabilities, which may have been normalised in 16 bits.


class _Thread(threading.local):
    first_states: dict[Generator, Array] | None = None


_thread = _Thread()


@contextmanager
def rewinding() -> Iterator[Collection[Generator]]:
    """Afterwards, every generator will repeat what the block has drawn from it. It yields those generators."""
    outer = _thread.first_states
    states: dict[Generator, Array] = {}
    _thread.first_states = states
    try:
        yield states
    finally:
        _thread.first_states = outer
    for generator, state in states.items():
        inplace.assign(generator.state, state)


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

    Args:
        seed: An integer from 0 to 2**64 - 1.
        device: "cpu", "cuda" or "cuda:N". By default the GPU if there is one, else the CPU.

    Attributes:
        state: An int64 array of shape (3,) on that device: the seed, the position in the stream, and a word that is
            zero between draws. Keep `state.numpy()`, and assign it to `state[...]` to go on from that point.

    Example:
        >>> generator = cn.random.Generator(seed=7)
        >>> saved = generator.state.numpy()
        >>> first = float(generator.uniform())
        >>> generator.state[...] = saved
        >>> float(generator.uniform()) == first
        True
    """

    def __init__(self, seed: int, device: DeviceLike = None) -> None:
        self.state = conversion.asarray(_initial_state(seed), device=device)

    @property
    def device(self) -> Device:
        """Where the state and the drawn arrays are."""
        return self.state.device

    def uniform(self, low: ArrayLike = 0.0, high: ArrayLike = 1.0, size: Size = None, *, dtype: Any = None) -> Array:
        """Draws floats uniformly from [low, high).

        Args:
            low: The lower bound, a number or an array.
            high: The upper bound, which is not included. It may be an array too.
            size: The shape of the result. By default that of the bounds, which for numbers is ().
            dtype: A float type, by default float32.

        Returns:
            A new array on the generator's device.

        Example:
            >>> cn.random.Generator(0).uniform(-1, 1, size=(4, 3)).shape
            (4, 3)
        """
        dtype = _float_type(dtype)
        if not (isinstance(low, numbers.Real) and isinstance(high, numbers.Real)):
            low, high, shape = self._parameters(low, high, size, dtype)
            return low + (high - low) * self.uniform(size=shape, dtype=dtype)
        start, end = float(dtype.type(low)), float(dtype.type(high))
        if not 0 <= end - start <= float(np.finfo(dtypes.widened(dtype)).max):
            raise ValueError(f"expected finite bounds with low <= high, got {low} and {high}")
        top = float(np.nextafter(dtype.type(end), dtype.type(start)))  # Rounding must not reach `high`.
        width = float(dtypes.widened(dtype).type(end - start))
        return self._draw("Uniform", philox.uniform, _shape(size), dtype, low=start, width=width, top=top)

    def normal(self, loc: ArrayLike = 0.0, scale: ArrayLike = 1.0, size: Size = None, *, dtype: Any = None) -> Array:
        """Draws floats from a normal distribution.

        Args:
            loc: The mean, a number or an array.
            scale: The standard deviation, a number or an array.
            size: The shape of the result. By default that of `loc` and `scale`, which for numbers is ().
            dtype: A float type, by default float32.

        Returns:
            A new array on the generator's device.

        Example:
            >>> cn.random.Generator(0).normal(0, 0.02, size=(4, 3)).shape
            (4, 3)
        """
        dtype = _float_type(dtype)
        if not (isinstance(loc, numbers.Real) and isinstance(scale, numbers.Real)):
            loc, scale, shape = self._parameters(loc, scale, size, dtype)
            return loc + scale * self.normal(size=shape, dtype=dtype)
        if not float(scale) >= 0:
            raise ValueError(f"expected a scale of at least 0, got {scale}")
        return self._draw("Normal", philox.normal, _shape(size), dtype, mean=float(loc), deviation=float(scale))

    def integers(self, low: int, high: int | None = None, size: Size = None, *, dtype: Any = None) -> Array:
        """Draws integers uniformly from [low, high).

        Args:
            low: The smallest integer. If it is given alone, it is `high`, and the integers begin at 0.
            high: The end of the range, which is not included.
            size: The shape of the result, by default ().
            dtype: An integer type, by default int64.

        Returns:
            A new array on the generator's device.

        Example:
            >>> dice = cn.random.Generator(0).integers(1, 7, size=100)
            >>> int(cn.min(dice)), int(cn.max(dice))
            (1, 6)
        """
        dtype = dtypes.INT64 if dtype is None else dtypes.checked(dtype)
        if dtype.kind not in "iu":
            raise TypeError(f"expected an integer dtype, got {dtype}")
        low, high = (0, as_integer(low)) if high is None else (as_integer(low), as_integer(high))
        if not np.iinfo(dtype).min <= low < high <= np.iinfo(dtype).max + 1:
            raise ValueError(f"expected low < high within the range of {dtype}, got {low} and {high}")
        return self._draw(
            "Integers", philox.integers, _shape(size), dtype, low=as_int64(low), width=as_int64(high - low)
        )

    def permutation(self, x: ArrayLike, axis: int = 0) -> Array:
        """Shuffles a copy of an array along one axis.

        Args:
            x: The array, or a number n, which stands for `arange(n)`.
            axis: The axis to shuffle along.

        Returns:
            A new array on the generator's device.

        Example:
            >>> sorted(cn.random.Generator(0).permutation(4).tolist())
            [0, 1, 2, 3]
        """
        items, count = self._population(x, axis)
        order = self._shuffled(count)
        return order if items is None else indexing.take(items, order, axis)

    def choice(self, a: ArrayLike, size: Size = None, replace: bool = True, p: ArrayLike = None) -> Array:
        """Draws some of the elements of a vector, or some of the rows of a larger array.

        Args:
            a: The array, or a number n, which stands for `arange(n)`.
            size: The shape of the draw, by default ().
            replace: Whether one element may be drawn several times.
            p: Each element's probability, by default equal ones. Outside a captured step, the host waits to check them.

        Returns:
            A new array of that shape, followed by the other axes of `a`.

        Example:
            >>> cn.random.Generator(0).choice([10, 20, 30], size=2, p=[0, 1, 0]).tolist()
            [20, 20]
        """
        (items, count), shape = self._population(a, 0), _shape(size)
        wanted = math.prod(shape)
        if wanted > count and not (replace and count):
            raise ValueError(f"cannot draw {wanted} from {count} elements" + " without replacement" * (not replace))
        if p is not None:
            chosen = self._weighted(self._probabilities(p, count, 0 if replace else wanted), shape, replace)
        elif replace:
            chosen = self.integers(max(count, 1), size=shape)
        else:
            chosen = self._shuffled(count)[:wanted].reshape(shape)
        return chosen if items is None else items[chosen]

    def _population(self, x: ArrayLike, axis: int) -> tuple[Array | None, int]:
        if isinstance(x, numbers.Integral):
            return None, views.as_shape(x)[0]
        items = conversion.asarray(x, device=self.device)
        return items, items.shape[views.as_axis(axis, items.ndim)]

    def _shuffled(self, count: int) -> Array:
        return ordering.order_of(self.integers(2**63, size=count))

    def _probabilities(self, p: ArrayLike, count: int, least_possible: int) -> Array:
        weights = detach(conversion.asarray(p, dtypes.FLOAT64, self.device))
        if weights.shape != (count,):
            raise ValueError(f"expected {count} probabilities, got shape {weights.shape}")
        if not (weights.traced or (isinstance(self.device, Gpu) and self.device.capturing)):
            if not (abs(reductions.sum(weights) - 1) < _SUM_TOLERANCE) & reductions.all(weights >= 0):
                raise ValueError("expected probabilities that are not negative and add up to 1")
            if least_possible and reductions.sum(weights > 0) < least_possible:
                raise ValueError(f"cannot draw {least_possible} different elements, since fewer are possible")
        return weights

    def _weighted(self, weights: Array, shape: Shape, replace: bool) -> Array:
        if replace:
            ends = ordering.running_sum(weights)
            return ordering.insertion_points(
                ends / ends[-1], self.uniform(size=shape, dtype=dtypes.FLOAT64), right=True
            )
        waits = -elementwise.log(self.uniform(size=weights.shape, dtype=dtypes.FLOAT64)) / weights
        return ordering.order_of(waits)[: math.prod(shape)].reshape(shape)  # The first to end their exponential waits.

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
        self, name: str, twin: Callable[..., np.ndarray], shape: Shape, dtype: np.dtype, **parameters: float
    ) -> Array:
        return for_each_member(lambda whole: self._draw_plain(name, twin, whole, dtype, **parameters), shape)

    def _draw_plain(
        self, name: str, twin: Callable[..., np.ndarray], shape: Shape, dtype: np.dtype, **parameters: float
    ) -> Array:
        device, count = self.device, math.prod(shape)
        counters = ceil_div(count, philox.values_per_counter(dtype))
        if _thread.first_states is not None and self not in _thread.first_states:
            _thread.first_states[self] = conversion.copied(self.state)
        state = fusion.writable(self.state)
        if isinstance(device, Gpu):
            kernel, memory = _kernel(name, dtype), device.empty(shape, dtype)
            blocks = min(ceil_div(counters, kernel.threads), 4 * device.limits.multiprocessors)
            device.launch(
                kernel,
                blocks,
                output=device.address(memory),
                count=count,
                state=device.address(state),
                distribution=Struct(**parameters),
            )
            return Array(memory, device)
        with _lock:
            seed, first, _ = state.view(np.uint64).tolist()
            state[1] = as_int64(first + counters)
        values = twin(philox.words(seed, first, counters), dtype, *parameters.values())
        return Array(values[:count].astype(dtype).reshape(shape), device)


_lock = threading.Lock()
_defaults: dict[Device, Generator] = {}
_default_seed = 0


def default_generator(device: DeviceLike = None) -> Generator:
    """Gives the generator behind `uniform`, `normal` and `integers`. Each device has one.

    Args:
        device: "cpu", "cuda" or "cuda:N". By default the GPU if there is one, else the CPU.

    Returns:
        The same `Generator` on every call. Its seed is 0 until `cupynn.random.seed` is called.

    Example:
        >>> cn.random.default_generator().state.shape
        (3,)
    """
    device = resolve(device)
    return _defaults.get(device) or _defaults.setdefault(device, Generator(_default_seed, device))


def seed(seed: int) -> None:
    """Restarts the default generator of every device. Training steps that are already captured follow.

    Args:
        seed: An integer from 0 to 2**64 - 1.

    Example:
        >>> cn.random.seed(0)
        >>> first = float(cn.random.uniform())
        >>> cn.random.seed(0)
        >>> float(cn.random.uniform()) == first
        True
    """
    global _default_seed
    state, _default_seed = _initial_state(seed), seed
    for generator in list(_defaults.values()):
        inplace.assign(generator.state, state)


def _generator_for(device: DeviceLike, *parameters: ArrayLike) -> Generator:
    return default_generator(device or conversion.common_device(parameters))


def uniform(
    low: ArrayLike = 0.0, high: ArrayLike = 1.0, size: Size = None, *, dtype: Any = None, device: DeviceLike = None
) -> Array:
    """Draws floats uniformly from [low, high), with the device's default generator.

    Args:
        low: The lower bound, a number or an array.
        high: The upper bound, which is not included. It may be an array too.
        size: The shape of the result. By default that of the bounds, which for numbers is ().
        dtype: A float type, by default float32.
        device: "cpu", "cuda" or "cuda:N". By default that of any array given, or else the GPU if there is one.

    Returns:
        A new array.

    Example:
        >>> cn.random.uniform(size=(4, 3)).shape
        (4, 3)
    """
    return _generator_for(device, low, high).uniform(low, high, size, dtype=dtype)


def normal(
    loc: ArrayLike = 0.0, scale: ArrayLike = 1.0, size: Size = None, *, dtype: Any = None, device: DeviceLike = None
) -> Array:
    """Draws floats from a normal distribution, with the device's default generator.

    Args:
        loc: The mean, a number or an array.
        scale: The standard deviation, a number or an array.
        size: The shape of the result. By default that of `loc` and `scale`, which for numbers is ().
        dtype: A float type, by default float32.
        device: "cpu", "cuda" or "cuda:N". By default that of any array given, or else the GPU if there is one.

    Returns:
        A new array.

    Example:
        >>> cn.random.normal(0, 0.02, size=(4, 3)).shape
        (4, 3)
    """
    return _generator_for(device, loc, scale).normal(loc, scale, size, dtype=dtype)


def integers(
    low: int, high: int | None = None, size: Size = None, *, dtype: Any = None, device: DeviceLike = None
) -> Array:
    """Draws integers uniformly from [low, high), with the device's default generator.

    Args:
        low: The smallest integer. If it is given alone, it is `high`, and the integers begin at 0.
        high: The end of the range, which is not included.
        size: The shape of the result, by default ().
        dtype: An integer type, by default int64.
        device: "cpu", "cuda" or "cuda:N". By default the GPU if there is one, else the CPU.

    Returns:
        A new array.

    Example:
        >>> points = cn.zeros((1000, 3))
        >>> points[cn.random.integers(len(points), size=8)].shape
        (8, 3)
    """
    return default_generator(device).integers(low, high, size, dtype=dtype)


def permutation(x: ArrayLike, axis: int = 0, *, device: DeviceLike = None) -> Array:
    """Shuffles a copy of an array along one axis, with the device's default generator.

    Args:
        x: The array, or a number n, which stands for `arange(n)`.
        axis: The axis to shuffle along.
        device: "cpu", "cuda" or "cuda:N". By default that of `x`, or else the GPU if there is one.

    Returns:
        A new array.

    Example:
        >>> cn.random.permutation(cn.zeros((100, 3))).shape
        (100, 3)
    """
    return _generator_for(device, x).permutation(x, axis)


def choice(
    a: ArrayLike, size: Size = None, replace: bool = True, p: ArrayLike = None, *, device: DeviceLike = None
) -> Array:
    """Draws some elements or rows of an array, with the device's default generator.

    Args:
        a: The array, or a number n, which stands for `arange(n)`.
        size: The shape of the draw, by default ().
        replace: Whether one element may be drawn several times.
        p: Each element's probability, by default equal ones. Outside a captured step, the host waits to check them.
        device: "cpu", "cuda" or "cuda:N". By default that of any array given, or else the GPU if there is one.

    Returns:
        A new array of that shape, followed by the other axes of `a`.

    Example:
        >>> cn.random.choice(cn.zeros((100, 3)), size=8, replace=False).shape
        (8, 3)
    """
    return _generator_for(device, a, p).choice(a, size, replace, p)
