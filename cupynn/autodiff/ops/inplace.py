"""Writes into existing arrays, without changing any value that was computed from them."""

from __future__ import annotations

from collections.abc import Sequence

from cupynn.autodiff import views
from cupynn.autodiff.array import Array, ArrayLike
from cupynn.autodiff.lazy import fusion
from cupynn.autodiff.lazy.fusion import writable
from cupynn.autodiff.ops import conversion, structure
from cupynn.runtime.device import Memory, Shape


def _checked(source: ArrayLike, like: Array, shape: Shape) -> Array:
    """`source` on the device of `like`. It broadcasts to `shape`, and as in NumPy may have spare leading unit axes."""
    if not isinstance(source, Array):
        source = conversion.operand(source, like.dtype, like.device)
    if source.traced:
        _ = source.memory  # Raises, and says why.
    while source.ndim > len(shape) and source.shape[0] == 1:
        source = source[0]
    views.check_broadcast(source.shape, shape)
    return conversion.to_device(source, like.device)


def fitted(source: ArrayLike, like: Array, shape: Shape) -> Array:
    """`source` on the device of `like`, and broadcast to `shape`."""
    return structure.broadcast(_checked(source, like, shape), shape)


def _prepared(target: Array, source: ArrayLike) -> tuple[Memory, Array]:
    """The target's memory, and a source that does not read it."""
    source = _checked(source, target, target.shape)
    memory = writable(target)
    return memory, _apart(source, memory)


def _apart(source: Array, memory: Memory) -> Array:
    return conversion.copied(source) if fusion.shares_memory(source, memory) else source


def put(target: Array, indices: Sequence[Array], values: Array) -> None:
    """`target[indices] = values`, for values of that very shape."""
    for array in indices:
        _ = array.memory  # Raises under `vmap`.
    memory = writable(target)
    fusion.put(memory, _apart(values, memory), [_apart(array, memory) for array in indices])


def assign(target: Array, source: ArrayLike) -> None:
    """Copies `source` into the memory of `target`, broadcasting and casting it."""
    fusion.write(*_prepared(target, source))


def accumulate(target: Array, source: Array) -> None:
    """Adds `source` to `target` in place."""
    memory, source = _prepared(target, source)
    for region, piece in fusion.pieces_of(source) if source.shape == target.shape else [(None, source)]:
        fusion.add_to(region.of(memory) if region else memory, piece)


def contiguous(array: Array) -> Array:
    """`array` if its memory is in C order, else such a copy."""
    if not array.traced and views.is_contiguous(array.memory):
        return array
    return conversion.copied(array)
