"""Writes into existing arrays, without changing any value that was computed from them."""

from __future__ import annotations

from cupynn.autodiff import views
from cupynn.autodiff.array import Array, ArrayLike
from cupynn.autodiff.lazy import fusion
from cupynn.autodiff.lazy.fusion import writable
from cupynn.autodiff.ops import conversion
from cupynn.runtime.device import Memory


def _prepared(target: Array, source: ArrayLike) -> tuple[Memory, Array]:
    """The target's memory, and a source that does not read it."""
    if not isinstance(source, Array):
        source = conversion.operand(source, target.dtype, target.device)
    if source.traced:
        _ = source.memory  # Raises, and says why.
    views.check_broadcast(source.shape, target.shape)
    source, memory = conversion.to_device(source, target.device), writable(target)
    return memory, conversion.copied(source) if fusion.shares_memory(source, memory) else source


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
