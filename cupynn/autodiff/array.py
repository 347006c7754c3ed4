"""The array: strided memory on a device, or an expression that will fill it."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np

from cupynn.autodiff import dtypes
from cupynn.runtime.device import Device, Memory, Shape
from cupynn.runtime.discovery import DeviceLike

ArrayLike = Any  # An Array, a number, nested lists of numbers, or another library's array.


class Array:
    """An n-dimensional array on the CPU or a GPU.

    Do not call this class. Make arrays with `cupynn.asarray`, `cupynn.zeros`, `cupynn.random.uniform` and the like.

    Python's operators, broadcasting and indexing work as in NumPy, and are differentiable. `a[key] = value` writes in
    place, while `a += 1` makes a new array. Other libraries share an array's memory through
    DLPack, as in `torch.from_dlpack(a)`.

    Attributes:
        shape: The size of each axis, as a tuple.
        dtype: The element type, as a NumPy dtype.
        device: Where the elements are. `str(device)` is "cpu" or "cuda:N".

    Example:
        >>> a = cn.asarray([[1.0, 2.0], [3.0, 4.0]])
        >>> a.shape
        (2, 2)
        >>> (10 * a[:, 0] + 1).numpy().tolist()
        [11.0, 31.0]
    """

    __slots__ = (
        "__weakref__",
        "_is_parameter",
        "_loan",
        "_memory",
        "_pending",
        "_token",
        "_writes",
        "device",
        "dtype",
        "shape",
    )
    __array_priority__ = 1000  # NumPy's and CuPy's operators then leave mixed arithmetic to ours.

    traced: ClassVar[bool] = False
    shape: Shape
    dtype: np.dtype
    device: Device
    _is_parameter: bool  # Set once a field or a trainer owns it.
    _loan: Memory  # Set once `__cuda_array_interface__` has been read.
    _memory: Memory
    _pending: Any  # The `Expression` that will fill the memory, or None.
    _token: object  # Set once an expression reads the array. Unlike its id, no later array has the same.
    _writes: list[int]  # One counter, shared with every view, by which the tape notices an overwritten value.

    def __init__(self, memory: Memory, device: Device) -> None:
        self.shape, self.dtype, self.device = memory.shape, memory.dtype, device
        if self.dtype not in dtypes.SUPPORTED:
            dtypes.checked(self.dtype)
        self._memory = np.asarray(memory) if isinstance(memory, np.generic) else memory
        self._pending, self._writes = None, [0]

    @property
    def memory(self) -> Memory:
        """The storage, a NumPy or CuPy array."""
        if self._pending is not None:
            self._compute()
        return self._memory

    @property
    def ndim(self) -> int:
        """The number of axes."""
        return len(self.shape)

    @property
    def size(self) -> int:
        """The number of elements."""
        return math.prod(self.shape)

    if TYPE_CHECKING:  # `methods.py` attaches these, since each of them needs operations that need Array.
        T: Array
        mT: Array
        reshape: Callable[..., Array]
        astype: Callable[..., Array]
        to_device: Callable[[DeviceLike], Array]
        numpy: Callable[[], np.ndarray]
        item: Callable[[], Any]
        __float__: Callable[[], float]
        __int__: Callable[[], int]
        __len__: Callable[[], int]
        __iter__: Callable[[], Iterator[Array]]
        __setitem__: Callable[[Any, ArrayLike], None]
        __dlpack_device__: Callable[[], tuple[int, int]]
        _compute: Callable[[], None]

        def _unary(self) -> Array: ...
        def _binary(self, other: ArrayLike, /) -> Array: ...

        __pos__ = __neg__ = __abs__ = __invert__ = _unary
        __add__ = __radd__ = __sub__ = __rsub__ = __mul__ = __rmul__ = __truediv__ = __rtruediv__ = _binary
        __floordiv__ = __mod__ = __pow__ = __rpow__ = __matmul__ = __and__ = __or__ = __xor__ = __lshift__ = _binary
        __lt__ = __gt__ = __le__ = __ge__ = __eq__ = __ne__ = __getitem__ = _binary  # type: ignore[assignment]


class Number(Array):
    """A Python float that `jit` keeps on the device, in 64 bits. Like one, it takes on the dtype of what it meets."""

    __slots__ = ()


def promise(shape: Shape, dtype: np.dtype, device: Device, expression: Any) -> Array:
    """An array whose memory `expression` will fill. With None, it stands only for a shape, a dtype and a device."""
    array = Array.__new__(Array)
    array.shape, array.dtype, array.device = shape, dtype, device
    array._memory, array._pending, array._writes = None, expression, [0]
    return array


def stored(memory: Memory, shape: Shape, dtype: np.dtype, device: Device) -> Array:
    """`Array(memory, device)`, for a caller that has just allocated the memory and so has nothing to check."""
    array = Array.__new__(Array)
    array.shape, array.dtype, array.device = shape, dtype, device
    array._memory, array._pending, array._writes = memory, None, [0]
    return array
