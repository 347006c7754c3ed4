"""Runs the primitive operations on untraced arrays: by NumPy, by a kernel, or later, as part of a larger kernel.

Inside `deferred()`, a result on a GPU is an expression. It is computed when something needs its memory, when memory
that it reads is about to be overwritten, when it would grow too large, or when the block ends with it still in use.
"""

from __future__ import annotations

import math
import threading
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import reduce as fold
from functools import wraps
from typing import Any, NamedTuple, ParamSpec, TypeVar
from weakref import ref

import numpy as np

from cupynn.autodiff import dtypes, views
from cupynn.autodiff.array import Array, promise
from cupynn.autodiff.lazy import launches
from cupynn.autodiff.lazy.expressions import (
    ADD,
    SUM,
    Applied,
    Assembled,
    Constant,
    Expression,
    Function,
    Gathered,
    Reduction,
    Viewed,
    cast,
    constant,
    underlying,
)
from cupynn.autodiff.lazy.layout import extent, meet, overlap
from cupynn.runtime.device import CPU, Device, Gpu, Memory, Shape
from cupynn.runtime.stand_in import span
from cupynn.runtime.unknowns import applied, pinned

MAX_STEPS = 80  # Bounds a kernel's compile time, and keeps its arguments within CUDA's 4 KB.
SHORT_AXIS = 4  # A reduction over so few elements is written out, and fuses with what follows.
_TIDYING_INTERVAL = 1024

_DIVIDE = Function(np.divide, "{0} / {1}")
P = ParamSpec("P")
T = TypeVar("T")


def _quietly(function: Callable[P, T]) -> Callable[P, T]:
    """Kernels give infinities and NaNs without a warning, so NumPy does too."""
    if not np.__version__.startswith("1."):
        return np.errstate(all="ignore")(function)

    @wraps(function)
    def quiet(*args: P.args, **kwargs: P.kwargs) -> T:
        with np.errstate(all="ignore"):  # Before NumPy 2, one of these cannot serve nested calls, or two threads.
            return function(*args, **kwargs)

    return quiet


class Write(NamedTuple):
    counter: list[int]  # The array's `_writes`.
    start: int  # The addresses that it may reach.
    stop: int


class Changes(NamedTuple):
    written: list[Write]
    lent: list[Write]  # Another library may have written these.


class _Thread(threading.local):
    def __init__(self) -> None:
        self.deferring = False
        self.changes: Changes | None = None
        self.pending: list[ref[Array]] = []  # Oldest first. Some are gone, or have been computed since.


_thread = _Thread()


@contextmanager
def deferred() -> Iterator[None]:
    """Lets chains of elementwise operations in this thread, and a reduction at their end, run as one kernel.

    A graph capture goes outside the block, so that everything pending is computed while the capture lasts.
    """
    if _thread.deferring:
        yield
        return
    _thread.deferring = True
    try:
        yield
    finally:
        _thread.deferring = False
        while _thread.pending:  # Newest first: computing a result frees its intermediates, which then cost nothing.
            if (array := _thread.pending.pop()()) is not None:
                compute(array)
                del array


@contextmanager
def noting_changes() -> Iterator[Changes]:
    """Lists the writes into existing arrays on a GPU, which a replay will repeat without `writable`."""
    outer, _thread.changes = _thread.changes, Changes([], [])
    try:
        yield _thread.changes
    finally:
        _thread.changes = outer


def forget_pending() -> None:
    """After a sketch, which leaves some if it fails while they are computed."""
    _thread.pending.clear()


def is_deferring() -> bool:
    return _thread.deferring


def compute(array: Array) -> None:
    """Gives a pending array its memory."""
    expression = array._pending
    if expression is None:
        return
    if isinstance(expression, Viewed):
        memory = expression.view.of(expression.operands[0].memory)
    elif isinstance(expression, Assembled):
        memory = _assemble(array, expression)
    elif isinstance(expression, Constant) and applied(_is_all_zeros, [expression.value]):
        memory = array.device.zeros(array.shape, array.dtype)
    else:
        memory = array.device.empty(array.shape, array.dtype)
        write(memory, array)
    array._memory, array._pending = memory, None


def _is_all_zeros(value: np.generic) -> bool:
    return not any(value.tobytes())


def shares_memory(array: Array, memory: Memory) -> bool:
    """Whether a kernel that reads `array` directly may touch `memory`. NumPy looks after overlaps by itself."""
    stored = underlying(array)._memory
    return stored is not None and isinstance(array.device, Gpu) and overlap(array.device, stored, memory)


def settle(memory: Memory, device: Device) -> None:
    """Computes every pending value that reads `memory`, so that it can be overwritten."""
    if not (_thread.pending and isinstance(device, Gpu) and memory.size):
        return
    target = extent(device, memory)
    for reference in _still_pending():
        array = reference()
        if array is None or array.device is not device or array._pending is None or type(array._pending) is Viewed:
            continue
        for operand in array._pending.operands:
            stored = underlying(operand)._memory
            if stored is not None and stored.size and meet(target, extent(device, stored)):
                compute(array)
                break


def _still_pending() -> list[ref[Array]]:
    """Drops the others from the thread's list."""
    pending = _thread.pending
    pending[:] = kept = [each for each in pending if (array := each()) is not None and array._pending is not None]
    return kept


def writable(array: Array) -> Memory:
    """The memory of `array`, for a caller that is about to overwrite it."""
    memory = array.memory
    repeats = array.size and any(size > 1 and not step for size, step in zip(array.shape, memory.strides, strict=True))
    if repeats or not getattr(memory.flags, "writeable", True):
        raise ValueError("cannot write to a broadcast or read-only array; copy it with cupynn.asarray(a, copy=True)")
    settle(memory, array.device)
    array._writes[0] += 1
    if _thread.changes is not None and array.size and isinstance(array.device, Gpu):
        _thread.changes.written.append(Write(array._writes, *extent(array.device, memory)))
    return memory


def note_writes(arrays: Sequence[Array]) -> None:
    """`writable` for each, of contiguous arrays with memory. It is quick on a GPU, where none is read-only."""
    is_plain = not _thread.pending and _thread.changes is None
    for array in arrays:
        if is_plain and array.device is not CPU:
            array._writes[0] += 1
        else:
            writable(array)


def lendable(gpu: Gpu, array: Array) -> Memory:
    """The memory of `array`, for another library, which may write to it or launch a kernel on it."""
    memory = array.memory
    settle(memory, gpu)
    gpu.address(memory)  # A graph being captured now keeps it alive.
    if _thread.changes is not None and array.size:
        _thread.changes.lent.append(Write(array._writes, *extent(gpu, memory)))
    return memory


def contiguous(array: Array) -> Array:
    """`array` if its memory is in C order, else such a copy."""
    return array if views.is_contiguous(array.memory) else copied(array)


def copied(array: Array) -> Array:
    memory = array.device.empty(array.shape, array.dtype)
    write(memory, array)
    return Array(memory, array.device)


class _Unread(NamedTuple):
    gpu: Gpu
    stream: int
    memory: Memory
    reader: Callable[[np.ndarray], None]


_unread: deque[_Unread] = deque(maxlen=256)  # A program that never reads anything loses the oldest.


def on_host(array: Array) -> np.ndarray:
    """It waits for a GPU. On the CPU it is the array's own memory."""
    if not isinstance(array.device, Gpu):
        return array.memory
    values = array.device.download(contiguous(array).memory)
    if _unread:
        _read_finished(array.device)
    return values


def read_later(array: Array, reader: Callable[[np.ndarray], None]) -> None:
    """`reader` gets a small array's values: from a GPU, only once `on_host` has had to wait for this stream anyway."""
    if isinstance(device := array.device, Gpu):
        _unread.append(_Unread(device, device.stream(), contiguous(array).memory, reader))
    else:
        reader(array.memory)


def _read_finished(gpu: Gpu) -> None:
    """What another stream computes may not be ready."""
    stream = gpu.stream()
    for _ in range(len(_unread)):
        try:
            each = _unread.popleft()
        except IndexError:  # Another thread has taken the rest.
            return
        if each.gpu is gpu and each.stream == stream:
            each.reader(gpu.download(each.memory))
        else:
            _unread.append(each)


def _result(shape: Shape, dtype: np.dtype, device: Device, expression: Expression) -> Array:
    array = promise(shape, dtype, device, expression)
    if device is CPU or not _thread.deferring:
        compute(array)
        return array
    most_steps = 1
    for operand in expression.operands:
        most_steps += 1 if operand._pending is None else operand._pending.most_steps
    while most_steps > MAX_STEPS and (most_steps := len(_count_steps(array))) > MAX_STEPS:
        largest = max(expression.operands, key=lambda operand: len(_steps_of(operand)))
        if largest._pending is None:
            compute(array)
            return array
        compute(largest)
    expression.most_steps = most_steps
    pending = _thread.pending
    pending.append(ref(array))
    if not len(pending) % _TIDYING_INTERVAL:
        _still_pending()
    return array


def _own_step(array: Array) -> frozenset[object]:
    if not hasattr(array, "_token"):
        array._token = object()
    return frozenset([array._token])


def _steps_of(array: Array) -> frozenset[object]:
    return _own_step(array) if array._pending is None else array._pending.steps or _count_steps(array)


def _count_steps(array: Array) -> frozenset[object]:
    expression = array._pending
    steps = _own_step(array).union(*map(_steps_of, expression.operands))
    # Through a view, the same steps are taken again at other positions.
    expression.steps = frozenset([object() for _ in steps]) if isinstance(expression, Viewed) else steps
    return expression.steps


def full(value: Any, shape: Shape, dtype: np.dtype, device: Device) -> Array:
    return _result(shape, dtype, device, Constant(dtypes.scalar(value, dtype)))


def _values(array: Array) -> Any:
    """For NumPy, which broadcasts a constant by itself."""
    return array._pending.value if isinstance(array._pending, Constant) else array.memory


@_quietly
def _evaluate(function: Function, dtype: np.dtype, *values: Any) -> np.ndarray:
    return np.asarray(function.numpy(*values), dtype)


def apply(function: Function, operands: Sequence[Array], dtype: np.dtype) -> Array:
    """`function` of each element of the broadcast operands."""
    device: Any = operands[0].device
    if device is not CPU and not _thread.deferring:
        return launches.apply(device, function, operands, dtype)
    shape, values = operands[0].shape, []
    for operand in operands:
        if operand.shape and operand.shape != shape:
            shape = views.common_shape(*[each.shape for each in operands]) if shape else operand.shape
        source = operand._pending
        if type(source) is Viewed:
            source = underlying(operand)._pending
        if type(source) is Constant:
            values.append(source.value)
    if device is CPU:
        return Array(views.broadcast(_evaluate(function, dtype, *map(_values, operands)), shape), device)
    if len(values) == len(operands):
        return full(applied(_evaluate, (function, dtype, *values)), shape, dtype, device)
    merged = _merged(*operands) if function is ADD else None
    return _result(shape, dtype, device, merged or Applied(function, operands))


def view(array: Array, how: views.View) -> Array:
    if array._pending is None:
        result = Array(how.of(array._memory), array.device)
    else:
        result = _result(how.shape, array.dtype, array.device, Viewed(how, array))
    result._writes = array._writes
    return result


def write(target: Memory, source: Array) -> None:
    """Broadcasts and casts `source` into memory that no pending value reads."""
    if isinstance(source.device, Gpu):
        launches.write(source.device, target, source)
    else:
        with np.errstate(all="ignore"):
            np.copyto(target, _values(source), casting="unsafe")


@_quietly
def add_to(target: Memory, source: Array) -> None:
    """Like `write`, but adds."""
    device = source.device
    if isinstance(device, Gpu):
        dtype = np.promote_types(target.dtype, source.dtype)
        terms = [
            term if term.dtype == dtype else promise(term.shape, dtype, device, Applied(cast(dtype), [term]))
            for term in (Array(target, device), source)
        ]
        write(target, promise(target.shape, dtype, device, Applied(ADD, terms)))
    else:
        np.add(target, _values(source), out=target, casting="unsafe")


def assemble(shape: Shape, regions: Sequence[views.Slicing], pieces: Sequence[Array]) -> Array:
    """Zeros, with each piece written to its region. The regions do not overlap."""
    dtype, device = pieces[0].dtype, pieces[0].device
    if len(pieces) == 1:  # The gradient of a slice, which those of other slices are likely to join.
        return _result(shape, dtype, device, Assembled(regions, pieces))
    return Array(_fill(shape, list(zip(regions, pieces, strict=True))), device)


def _fill(shape: Shape, parts: Sequence[tuple[views.Slicing | None, Array]]) -> Memory:
    dtype, device = parts[0][1].dtype, parts[0][1].device
    covered = sum(piece.size for _, piece in parts) == math.prod(shape)
    memory = device.empty(shape, dtype) if covered else device.zeros(shape, dtype)
    for region, piece in parts:
        write(region.of(memory) if region else memory, piece)
    return memory


def _assemble(array: Array, expression: Assembled) -> Memory:
    apart: list[tuple[views.Slicing | None, Array]] = []
    on_top = []
    for region, piece in zip(expression.regions, expression.operands, strict=True):
        if region and any(other is None or region.may_overlap(other) for other, _ in apart):
            on_top.append((region, piece))
        else:
            apart.append((region, piece))
    memory = _fill(array.shape, apart)
    for region, piece in on_top:
        add_to(region.of(memory), piece)
    return memory


def _merged(left: Array, right: Array) -> Assembled | None:
    """Their sum as one list of pieces, if either is made of pieces."""
    if left.shape != right.shape or Assembled not in (type(left._pending), type(right._pending)):
        return None
    parts = [*pieces_of(left), *pieces_of(right)]
    if wholes := [piece for region, piece in parts if region is None]:
        whole = wholes[0] if len(wholes) == 1 else _result(left.shape, left.dtype, left.device, Applied(ADD, wholes))
        parts = [(None, whole), *[part for part in parts if part[0] is not None]]
    return Assembled(*zip(*parts, strict=True))


def pieces_of(array: Array) -> list[tuple[views.Slicing | None, Array]]:
    """Regions and values whose sum is `array`."""
    if isinstance(array._pending, Assembled):
        return list(zip(array._pending.regions, array._pending.operands, strict=True))
    return [(None, array)]


def reduce(reduction: Reduction, array: Array, axes: tuple[int, ...], dtype: np.dtype, divisor: int = 1) -> Array:
    """Reduces over `axes`, which are dropped, and divides a sum by `divisor`."""
    device = array.device
    if not isinstance(device, Gpu):
        return Array(_reduce_on_host(reduction, array.memory, axes, dtype, divisor), device)
    shape = tuple([size for axis, size in enumerate(array.shape) if axis not in axes])
    if array.size == 0:
        return full(0 if divisor else np.nan, shape, dtype, device)
    if _thread.deferring and len(axes) == 1 and array.shape[axes[0]] <= SHORT_AXIS and dtype != dtypes.FLOAT16:
        return _written_out(reduction, array, axes[0], dtype, divisor)
    memory = device.empty(shape, dtype)
    launches.reduce(device, memory, reduction, array, axes, divisor)
    return Array(memory, device)


@_quietly
def _reduce_on_host(
    reduction: Reduction, values: np.ndarray, axes: tuple[int, ...], dtype: np.dtype, divisor: int
) -> np.ndarray:
    # NumPy sums pairwise only along contiguous axes, so float32 would lose digits along the others.
    total = reduction.numpy.reduce(values, axes, dtypes.FLOAT64 if reduction is SUM and dtype.kind == "f" else dtype)
    return np.asarray(total if divisor == 1 else total / divisor, dtype)


def _written_out(reduction: Reduction, array: Array, axis: int, dtype: np.dtype, divisor: int) -> Array:
    terms = [view(array, views.along(array.shape, axis, position)) for position in range(pinned(array.shape[axis]))]
    if array.dtype != dtype or len(terms) == 1:
        terms = [apply(cast(dtype), [term], dtype) for term in terms]
    total = fold(lambda left, right: apply(reduction.pair, (left, right), dtype), terms)
    return total if divisor == 1 else apply(_DIVIDE, (total, constant(divisor, (), dtype, array.device)), dtype)


def _spread(indices: Sequence[Array], rest: int) -> list[Array]:
    """Gives the indices a unit axis for each of the `rest` axes that they do not index."""
    return [view(index, views.Slicing([*map(span, index.shape), *[None] * rest])) for index in indices]


def gather(source: Array, indices: Sequence[Array]) -> Array:
    """`source[indices]`, with one index array for each leading axis."""
    device, rest = source.device, source.shape[len(indices) :]
    if not isinstance(device, Gpu):
        picked = source.memory[tuple([index.memory for index in indices])]
        return Array(picked if any(index.shape for index in indices) else np.array(picked), device)
    shape = (*views.common_shape(*[index.shape for index in indices]), *rest)
    compute(source)
    return _result(shape, source.dtype, device, Gathered((source, *_spread(indices, len(rest)))))


@_quietly
def scatter_add(target: Memory, values: Array, indices: Sequence[Array]) -> None:
    """The transpose of `gather`, added to float32 or float64 memory that no pending value reads."""
    if isinstance(values.device, Gpu):
        launches.scatter("scatter", values.device, target, values, _spread(indices, target.ndim - len(indices)))
    else:
        np.add.at(target, tuple([index.memory for index in indices]), values.memory)


@_quietly
def put(target: Memory, values: Array, indices: Sequence[Array]) -> None:
    """Like `scatter_add`, but overwrites, in memory of any type."""
    if isinstance(values.device, Gpu):
        launches.scatter("put", values.device, target, values, _spread(indices, target.ndim - len(indices)))
    else:
        target[tuple([index.memory for index in indices])] = values.memory
