"""The array: strided memory on a device, or an expression that will fill it."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np

from cupynn.autodiff import dtypes
from cupynn.runtime.device import Device, Memory, Shape
from cupynn.runtime.discovery import DeviceLike

if TYPE_CHECKING:
    from cupynn.autodiff.expressions import Expression

ArrayLike = Any  # An Array, a number, nested lists of numbers, or another library's array.


def _operator(name: str, *, reflected: bool = False) -> Callable[[Array, ArrayLike], Array]:
    def method(self: Array, other: ArrayLike) -> Array:
        if other is None or isinstance(other, str):
            return NotImplemented
        function = getattr(elementwise, name)
        return function(other, self) if reflected else function(self, other)

    return method


class Array:
    """An n-dimensional array on the CPU or a GPU. Make one with `cupynn.asarray`."""

    __slots__ = ("__weakref__", "_loan", "_memory", "_pending", "_token", "_writes", "device", "dtype", "shape")
    __array_priority__ = 1000  # NumPy's and CuPy's operators then leave mixed arithmetic to ours.

    traced: ClassVar[bool] = False
    shape: Shape
    dtype: np.dtype
    device: Device
    _loan: Memory  # Set once `__cuda_array_interface__` has been read.
    _memory: Memory
    _pending: Expression | None
    _token: object  # Set once an expression reads the array. Unlike its id, no later array has the same.
    _writes: list[int]  # One counter, shared with every view, by which the tape notices an overwritten value.

    def __init__(self, memory: Memory, device: Device) -> None:
        if memory.dtype not in dtypes.SUPPORTED:
            dtypes.checked(memory.dtype)
        self.shape, self.dtype, self.device = memory.shape, memory.dtype, device
        self._memory = np.asarray(memory) if isinstance(memory, np.generic) else memory
        self._pending, self._writes = None, [0]

    @property
    def memory(self) -> Memory:
        """The storage, a NumPy or CuPy array."""
        if self._pending is not None:
            fusion.compute(self)
        return self._memory

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def T(self) -> Array:
        return shapes.permute_dims(self, tuple(reversed(range(self.ndim))))

    @property
    def mT(self) -> Array:
        return shapes.matrix_transpose(self)

    def reshape(self, *shape: Any) -> Array:
        return shapes.reshape(self, shape[0] if len(shape) == 1 else shape)

    def astype(self, dtype: Any) -> Array:
        return creation.astype(self, dtype)

    def to_device(self, device: DeviceLike) -> Array:
        """This array if it is on `device`, else a copy there. Gradients flow back through the copy."""
        return creation.to_device(self, device)

    def numpy(self) -> np.ndarray:
        """A copy of the values on the host. It waits for the GPU."""
        return interchange.to_numpy(self, copy=True)

    def item(self) -> Any:
        """The only element, as a Python number."""
        if self.size != 1:
            raise ValueError(f"only an array of one element can become a Python number, got shape {self.shape}")
        return interchange.to_numpy(self).item()

    def __float__(self) -> float:
        return float(self.item())

    def __int__(self) -> int:
        return int(tape.detach(self).item())

    def __bool__(self) -> bool:
        return bool(tape.detach(self).item())

    def __index__(self) -> int:
        if self.shape or self.dtype.kind not in "iu":
            raise TypeError(f"expected an integer, got an array of {self.dtype} with shape {self.shape}")
        return operator.index(self.item())

    def __len__(self) -> int:
        if not self.shape:
            raise TypeError("an array with no axes has no length")
        return self.shape[0]

    def __iter__(self) -> Iterator[Array]:
        return (self[row] for row in range(len(self)))

    def __getitem__(self, key: Any) -> Array:
        return indexing.index(self, key)

    def __setitem__(self, key: Any, value: ArrayLike) -> None:
        indexing.set_slice(self, key, value)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return interchange.to_numpy(self, dtype, copy)

    def __dlpack__(
        self, *, stream: Any = None, max_version: Any = None, dl_device: Any = None, copy: bool | None = None
    ) -> Any:
        return interchange.to_dlpack(self, stream, max_version, dl_device, copy)

    def __dlpack_device__(self) -> tuple[int, int]:
        return self.memory.__dlpack_device__()

    @property
    def __cuda_array_interface__(self) -> dict[str, Any]:
        return interchange.cuda_array_interface(self)

    def __reduce__(self) -> tuple[Any, ...]:
        return interchange.unpickle, (interchange.to_numpy(self), self.device.name)

    def __copy__(self) -> Array:
        return creation.asarray(self, copy=True)

    def __deepcopy__(self, memo: dict[int, Any]) -> Array:
        return creation.asarray(self, copy=True)

    def __repr__(self) -> str:
        return display.text(self)

    def __format__(self, spec: str) -> str:
        return format(tape.detach(self).item(), spec) if spec else repr(self)

    def _repr_html_(self) -> str:
        return display.table(self)

    def __neg__(self) -> Array:
        return elementwise.negative(self)

    def __pos__(self) -> Array:
        return self

    def __abs__(self) -> Array:
        return elementwise.abs(self)

    def __invert__(self) -> Array:
        return elementwise.bitwise_invert(self)

    def __matmul__(self, other: ArrayLike) -> Array:
        return linalg.matmul(self, other)

    def __rmatmul__(self, other: ArrayLike) -> Array:
        return linalg.matmul(other, self)

    __add__, __radd__ = _operator("add"), _operator("add", reflected=True)
    __sub__, __rsub__ = _operator("subtract"), _operator("subtract", reflected=True)
    __mul__, __rmul__ = _operator("multiply"), _operator("multiply", reflected=True)
    __truediv__, __rtruediv__ = _operator("divide"), _operator("divide", reflected=True)
    __floordiv__, __rfloordiv__ = _operator("floor_divide"), _operator("floor_divide", reflected=True)
    __mod__, __rmod__ = _operator("remainder"), _operator("remainder", reflected=True)
    __pow__, __rpow__ = _operator("pow"), _operator("pow", reflected=True)
    __and__ = __rand__ = _operator("bitwise_and")
    __or__ = __ror__ = _operator("bitwise_or")
    __xor__ = __rxor__ = _operator("bitwise_xor")
    __lshift__, __rlshift__ = _operator("bitwise_left_shift"), _operator("bitwise_left_shift", reflected=True)
    __rshift__, __rrshift__ = _operator("bitwise_right_shift"), _operator("bitwise_right_shift", reflected=True)
    __lt__, __gt__ = _operator("less"), _operator("greater")
    __le__, __ge__ = _operator("less_equal"), _operator("greater_equal")
    __eq__, __ne__ = _operator("equal"), _operator("not_equal")  # type: ignore[assignment]


def promise(shape: Shape, dtype: np.dtype, device: Device, expression: Expression | None) -> Array:
    """An array whose memory `expression` will fill. With None, it stands only for a shape, a dtype and a device."""
    array = Array.__new__(Array)
    array.shape, array.dtype, array.device = shape, dtype, device
    array._memory, array._pending, array._writes = None, expression, [0]
    return array


# Last, because each of them needs Array.
from cupynn.autodiff import (  # noqa: E402
    creation,
    display,
    elementwise,
    fusion,
    indexing,
    interchange,
    linalg,
    shapes,
    tape,
)
