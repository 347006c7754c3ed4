"""The operators and methods of `Array`. They are attached here, so that the operations can import Array."""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from cupynn.autodiff import display, interchange, tape
from cupynn.autodiff.array import Array, ArrayLike
from cupynn.autodiff.lazy import fusion
from cupynn.autodiff.ops import conversion, elementwise, indexing, linalg, shapes
from cupynn.runtime.discovery import DeviceLike


def _operator(name: str, *, reflected: bool = False) -> Callable[[Array, ArrayLike], Array]:
    def method(self: Array, other: ArrayLike) -> Array:
        if other is None or isinstance(other, str):
            return NotImplemented
        function = getattr(elementwise, name)
        return function(other, self) if reflected else function(self, other)

    return method


class _Methods:
    _compute = fusion.compute

    @property
    def T(self: Any) -> Array:
        """A view with the order of all axes reversed. For a matrix, that is its transpose."""
        return shapes.permute_dims(self, tuple(reversed(range(self.ndim))))

    @property
    def mT(self: Any) -> Array:
        """A view with the last two axes swapped, which transposes each matrix of a batch."""
        return shapes.matrix_transpose(self)

    def reshape(self: Any, *shape: Any) -> Array:
        """Gives the same elements, in C order, another shape.

        Args:
            *shape: The new sizes, one by one or as a tuple. One of them may be -1, which takes what the others leave.

        Returns:
            A view if this array is contiguous, else a copy.

        Example:
            >>> cn.arange(6).reshape(2, -1).numpy().tolist()
            [[0, 1, 2], [3, 4, 5]]
        """
        return shapes.reshape(self, shape[0] if len(shape) == 1 else shape)

    def astype(self: Any, dtype: Any) -> Array:
        """Converts the elements to another type. A conversion between float types is differentiable.

        Args:
            dtype: The new type, such as `cupynn.float16` or "float16".

        Returns:
            This array if it has that dtype, else a converted copy.

        Example:
            >>> cn.asarray([1.75, -1.75]).astype(cn.int32).numpy().tolist()
            [1, -1]
        """
        return conversion.astype(self, dtype)

    def to_device(self: Any, device: DeviceLike) -> Array:
        """Brings the array to a device. Gradients flow back through the copy.

        Args:
            device: "cpu", "cuda" or "cuda:N".

        Returns:
            This array if it is on `device`, else a copy there.

        Example:
            >>> str(cn.ones(3).to_device("cpu").device)
            'cpu'
        """
        return conversion.to_device(self, device)

    def numpy(self: Any) -> np.ndarray:
        """Copies the values to the host. It waits for the GPU.

        An array that is being differentiated raises `TypeError`; call `cupynn.stop_gradient` on it first.

        Returns:
            A NumPy array of the same shape and dtype, which shares no memory with this one.

        Example:
            >>> cn.ones(2).numpy().tolist()
            [1.0, 1.0]
        """
        return interchange.to_numpy(self, copy=True)

    def item(self: Any) -> Any:
        """Reads an array that has exactly one element. It waits for the GPU.

        Returns:
            That element, as a Python float, int or bool.

        Example:
            >>> cn.sum(cn.arange(4)).item()
            6
        """
        if self.size != 1:
            raise ValueError(f"only an array of one element can become a Python number, got shape {self.shape}")
        return interchange.to_numpy(self).item()

    def __float__(self: Any) -> float:
        return float(self.item())

    def __int__(self: Any) -> int:
        return int(tape.detach(self).item())

    def __bool__(self: Any) -> bool:
        return bool(tape.detach(self).item())

    def __index__(self: Any) -> int:
        if self.shape or self.dtype.kind not in "iu":
            raise TypeError(f"expected an integer, got an array of {self.dtype} with shape {self.shape}")
        return operator.index(self.item())

    def __len__(self: Any) -> int:
        if not self.shape:
            raise TypeError("an array with no axes has no length")
        return self.shape[0]

    def __iter__(self: Any) -> Iterator[Array]:
        return (self[row] for row in range(len(self)))

    def __getitem__(self: Any, key: Any) -> Array:
        return indexing.index(self, key)

    def __setitem__(self: Any, key: Any, value: ArrayLike) -> None:
        indexing.set_slice(self, key, value)

    def __array__(self: Any, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return interchange.to_numpy(self, dtype, copy)

    def __dlpack__(
        self: Any, *, stream: Any = None, max_version: Any = None, dl_device: Any = None, copy: bool | None = None
    ) -> Any:
        return interchange.to_dlpack(self, stream, max_version, dl_device, copy)

    def __dlpack_device__(self: Any) -> tuple[int, int]:
        return self.memory.__dlpack_device__()

    @property
    def __cuda_array_interface__(self: Any) -> dict[str, Any]:
        return interchange.cuda_array_interface(self)

    def __reduce__(self: Any) -> tuple[Any, ...]:
        return interchange.unpickle, (interchange.to_numpy(self), self.device.name)

    def __copy__(self: Any) -> Array:
        return conversion.asarray(self, copy=True)

    def __deepcopy__(self: Any, memo: dict[int, Any]) -> Array:
        return conversion.asarray(self, copy=True)

    def __repr__(self: Any) -> str:
        return display.text(self)

    def __format__(self: Any, spec: str) -> str:
        return format(tape.detach(self).item(), spec) if spec else repr(self)

    def _repr_html_(self: Any) -> str:
        return display.table(self)

    def __neg__(self: Any) -> Array:
        return elementwise.negative(self)

    def __pos__(self: Any) -> Array:
        return self

    def __abs__(self: Any) -> Array:
        return elementwise.abs(self)

    def __invert__(self: Any) -> Array:
        return elementwise.bitwise_invert(self)

    def __matmul__(self: Any, other: ArrayLike) -> Array:
        return linalg.matmul(self, other)

    def __rmatmul__(self: Any, other: ArrayLike) -> Array:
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


for _name, _member in vars(_Methods).items():  # `__hash__` is among them, as None, because `==` compares elements.
    if _name == "__hash__" or callable(_member) or isinstance(_member, property):
        setattr(Array, _name, _member)
