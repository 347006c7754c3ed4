"""The operators and methods of `Array`. They are attached here, so that the operations can import Array."""

from __future__ import annotations

import operator
import sys
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from cupynn.autodiff import display, inspection, interchange, linalg, missing, tape
from cupynn.autodiff.array import Array, ArrayLike, Number
from cupynn.autodiff.augmented import augmented
from cupynn.autodiff.derived import arranging, diagonals, scans, sorting
from cupynn.autodiff.lazy import fusion
from cupynn.autodiff.linalg import products
from cupynn.autodiff.ops import conversion, elementwise, indexing, ordering, reductions, shapes
from cupynn.runtime.discovery import DeviceLike

_OPERATORS = {
    "add": ("+", elementwise.add),
    "sub": ("-", elementwise.subtract),
    "mul": ("*", elementwise.multiply),
    "truediv": ("/", elementwise.divide),
    "floordiv": ("//", elementwise.floor_divide),
    "mod": ("%", elementwise.remainder),
    "pow": ("**", elementwise.pow),
    "and": ("&", elementwise.bitwise_and),
    "or": ("|", elementwise.bitwise_or),
    "xor": ("^", elementwise.bitwise_xor),
    "lshift": ("<<", elementwise.bitwise_left_shift),
    "rshift": (">>", elementwise.bitwise_right_shift),
    "matmul": ("@", linalg.matmul),
}
_COMPARISONS = {
    "lt": elementwise.less,
    "le": elementwise.less_equal,
    "gt": elementwise.greater,
    "ge": elementwise.greater_equal,
    "eq": elementwise.equal,
    "ne": elementwise.not_equal,
}
# These functions are methods as they are, with the array as their first argument.
_FUNCTIONS: list[Any] = [reductions.all, reductions.any, reductions.argmax, reductions.argmin, reductions.max]
_FUNCTIONS += [reductions.mean, reductions.min, reductions.prod, reductions.std, reductions.sum, reductions.var]
_FUNCTIONS += [arranging.copy, arranging.ravel, arranging.repeat, arranging.swapaxes, shapes.squeeze, indexing.take]
_FUNCTIONS += [scans.cumprod, scans.cumsum, sorting.argsort, ordering.nonzero, diagonals.diagonal, diagonals.trace]
_FUNCTIONS += [elementwise.clip, elementwise.round, products.dot]
# NumPy's functions of these names would call our methods, with arguments that they lack, and return no NumPy array.
_CALLED_BY_NUMPY = {function.__name__ for function in _FUNCTIONS}
_CALLED_BY_NUMPY |= {"amax", "amin", "around", "moveaxis", "rollaxis", "round_", "transpose"}


def _operator(function: Callable[..., Array], *, reflected: bool = False) -> Callable[[Array, ArrayLike], Array]:
    def method(self: Array, other: ArrayLike) -> Array:
        if other is None or isinstance(other, str):
            return NotImplemented
        return function(other, self) if reflected else function(self, other)

    return method


def _among_numbers(name: str, on_device: Callable[..., Array] | None = None) -> Callable[..., Any]:
    """A method of Python's floats. Arithmetic stays on the device, in 64 bits, and all else is left to Python."""

    def method(self: Array, *other: ArrayLike) -> Any:
        if any(x.__class__ not in (Number, bool, int, float) for x in other):
            return getattr(Array, name)(self, *other)
        if on_device is None:
            return getattr(float(self), name)(*[float(x) if type(x) is Number else x for x in other])
        result = on_device(*[conversion.astype(x, np.float64) if type(x) is Number else x for x in (self, *other)])
        result.__class__ = Number
        return result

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

    @property
    def itemsize(self: Any) -> int:
        """The bytes of one element."""
        return self.dtype.itemsize

    @property
    def nbytes(self: Any) -> int:
        """The bytes of all the elements."""
        return self.size * self.dtype.itemsize

    def transpose(self: Any, *axes: Any) -> Array:
        """Puts all the axes in a new order.

        Args:
            *axes: Every axis, one by one or as a tuple. Without any, their order is reversed.

        Returns:
            A view of this array.

        Example:
            >>> cn.ones((2, 3, 4)).transpose(2, 0, 1).shape
            (4, 2, 3)
        """
        return arranging.transpose(self, axes[0] if len(axes) == 1 else axes or None)

    def flatten(self: Any) -> Array:
        """Copies all the elements into a vector, in C order.

        Returns:
            A new array. `ravel` gives a view where it can.

        Example:
            >>> cn.ones((2, 3)).flatten().shape
            (6,)
        """
        return arranging.copy(self).reshape(-1)

    def tolist(self: Any) -> Any:
        """Reads the values. It waits for the GPU.

        Returns:
            Nested lists of Python numbers, or one number for an array without axes.

        Example:
            >>> cn.arange(3).tolist()
            [0, 1, 2]
        """
        return interchange.to_numpy(self).tolist()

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

    def astype(self: Any, dtype: Any, *, copy: bool = False) -> Array:
        """Converts the elements to another type. A conversion between float types is differentiable.

        Args:
            dtype: The new type, such as `cupynn.float16` or "float16".
            copy: Whether to give new memory even if the type is the same.

        Returns:
            This array if it has that dtype, else a converted copy.

        Example:
            >>> cn.asarray([1.75, -1.75]).astype(cn.int32).numpy().tolist()
            [1, -1]
        """
        return conversion.astype(self, dtype, copy=copy)

    def to_device(self: Any, device: DeviceLike, *, stream: None = None) -> Array:
        """Brings the array to a device. Gradients flow back through the copy.

        Args:
            device: "cpu", "cuda" or "cuda:N".
            stream: Only None, since the copy is on CuPy's current stream.

        Returns:
            This array if it is on `device`, else a copy there.

        Example:
            >>> str(cn.ones(3).to_device("cpu").device)
            'cpu'
        """
        if stream is not None:
            raise ValueError("to_device takes no stream; make yours CuPy's current one with a `with` block")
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

    def __complex__(self: Any) -> complex:
        return complex(self.item())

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
        indexing.assign(self, key, value)

    def __array__(self: Any, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return interchange.to_numpy(self, dtype, copy)

    def __array_function__(self: Any, function: Any, types: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """NumPy's functions take our arrays as any other foreign ones, and give NumPy's."""
        if not hasattr(function, "_implementation"):
            return NotImplemented
        if function.__name__ in _CALLED_BY_NUMPY:
            args = tuple([np.asarray(x) if isinstance(x, Array) and not at else x for at, x in enumerate(args)])
            kwargs = {name: np.asarray(x) if isinstance(x, Array) and name == "a" else x for name, x in kwargs.items()}
        return function._implementation(*args, **kwargs)

    def __array_namespace__(self: Any, *, api_version: str | None = None) -> Any:
        if api_version is not None and api_version not in inspection.API_VERSIONS:
            raise ValueError(f"cupynn has the array API standard up to {inspection.API_VERSION}, not {api_version!r}")
        return sys.modules["cupynn"]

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
        return conversion.copied(self)

    def __abs__(self: Any) -> Array:
        return elementwise.abs(self)

    def __invert__(self: Any) -> Array:
        return elementwise.bitwise_invert(self)

    def __divmod__(self: Any, other: ArrayLike) -> tuple[Array, Array]:
        return self // other, self % other

    def __rdivmod__(self: Any, other: ArrayLike) -> tuple[Array, Array]:
        return other // self, other % self

    def __contains__(self: Any, value: ArrayLike) -> bool:
        return bool(reductions.any(self == value))

    def __dir__(self: Any) -> list[str]:
        return [name for name in object.__dir__(self) if name not in missing.ABSENT]


_members: dict[str, Any] = {"__hash__": None, **missing.ABSENT}  # `==` compares elements, so there is no hash.
_members |= {name: member for name, member in vars(_Methods).items() if callable(member) or type(member) is property}
_members |= {function.__name__: function for function in _FUNCTIONS}
_members |= {f"__{name}__": _operator(function) for name, function in _COMPARISONS.items()}
for _name, (_symbol, _function) in _OPERATORS.items():
    _members |= {f"__{_name}__": _operator(_function), f"__r{_name}__": _operator(_function, reflected=True)}
    _members[f"__i{_name}__"] = augmented(_symbol, _operator(_function))
for _name, _member in _members.items():
    setattr(Array, _name, _member)

_arithmetic = [f"__{side}{name}__" for name in "add sub mul truediv floordiv mod pow".split() for side in ("", "r")]
for _name in [*_arithmetic, "__pos__", "__neg__", "__abs__"]:
    setattr(Number, _name, _among_numbers(_name, _members[_name]))
for _name in _arithmetic[::2]:
    setattr(Number, f"__i{_name[2:]}", getattr(Number, _name))
for _name in [*_COMPARISONS, "round", "trunc", "hash", "str"]:
    setattr(Number, f"__{_name}__", _among_numbers(f"__{_name}__"))
