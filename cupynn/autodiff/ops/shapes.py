"""Operations that move elements without changing them, and the sum that undoes a broadcast."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence

from cupynn.autodiff import views
from cupynn.autodiff.array import Array, ArrayLike
from cupynn.autodiff.ops import conversion, structure
from cupynn.autodiff.ops.structure import Assemble, sliced
from cupynn.autodiff.tape import bind
from cupynn.autodiff.views import Axes, Slicing


def broadcast_to(x: ArrayLike, /, shape: int | Sequence[int]) -> Array:
    """A view that repeats `x` along new leading axes and along axes of size 1."""
    x, shape = conversion.as_array(x), views.as_shape(shape)
    views.check_broadcast(x.shape, shape)
    return structure.broadcast(x, shape)


def reshape(x: ArrayLike, /, shape: int | Sequence[int]) -> Array:
    """The same elements in C order, as a view if `x` is contiguous. One size may be -1."""
    x, asked = conversion.as_array(x), views.as_integers(shape)
    known = math.prod([size for size in asked if size != -1])
    shape = tuple([x.size // known if size == -1 and known else size for size in asked])
    if asked.count(-1) > 1 or math.prod(shape) != x.size or any(size < 0 for size in shape):
        raise ValueError(f"cannot reshape an array of shape {x.shape} to {asked}")
    return structure.reshaped(x, shape)


def expand_dims(x: ArrayLike, /, axis: int | Sequence[int] = 0) -> Array:
    """A view with a new axis of size 1 at each position of the result that `axis` names."""
    x = conversion.as_array(x)
    ndim = x.ndim + len(views.as_integers(axis))
    axes, sizes = views.as_axes(axis, ndim), iter(x.shape)
    return sliced(x, Slicing([None if position in axes else range(next(sizes)) for position in range(ndim)]))


def squeeze(x: ArrayLike, /, axis: int | Sequence[int]) -> Array:
    """A view without the given axes, which have size 1."""
    x = conversion.as_array(x)
    axes = views.as_axes(axis, x.ndim)
    if any(x.shape[position] != 1 for position in axes):
        raise ValueError(f"can only squeeze axes of size 1, got axis {axis} of shape {x.shape}")
    return sliced(x, Slicing([0 if position in axes else range(size) for position, size in enumerate(x.shape)]))


def permute_dims(x: ArrayLike, /, axes: Sequence[int]) -> Array:
    """A view whose axis i is axis `axes[i]` of `x`."""
    x = conversion.as_array(x)
    order = views.as_axes(axes, x.ndim)
    if len(order) != x.ndim:
        raise ValueError(f"expected an order for all {x.ndim} axes, got {axes}")
    return structure.permuted(x, order)


def matrix_transpose(x: ArrayLike, /) -> Array:
    """A view with the last two axes swapped."""
    return moveaxis(x, -1, -2)


def moveaxis(x: ArrayLike, source: int | Sequence[int], destination: int | Sequence[int], /) -> Array:
    """A view with the `source` axes at `destination`, and the others in their old order."""
    x = conversion.as_array(x)
    old, new = views.as_axes(source, x.ndim), views.as_axes(destination, x.ndim)
    if len(old) != len(new):
        raise ValueError(f"expected as many destinations as sources, got {destination} for {source}")
    others = (axis for axis in range(x.ndim) if axis not in old)
    return permute_dims(x, [old[new.index(axis)] if axis in new else next(others) for axis in range(x.ndim)])


def flip(x: ArrayLike, /, axis: Axes = None) -> Array:
    """A view with the given axes, or all, reversed."""
    x = conversion.as_array(x)
    axes = views.as_axes(axis, x.ndim)
    return sliced(x, Slicing([range(size)[:: -1 if at in axes else 1] for at, size in enumerate(x.shape)]))


def _joinable(arrays: Sequence[ArrayLike]) -> list[Array]:
    if len(arrays) == 0:
        raise ValueError("expected at least one array to join")
    return conversion.promote(list(arrays))


def concat(arrays: Sequence[ArrayLike], /, axis: int | None = 0) -> Array:
    """Joins arrays along an existing axis. With None, it flattens them first."""
    parts = _joinable(arrays)
    if axis is None:
        parts, axis = [reshape(part, -1) for part in parts], 0
    first = parts[0].shape
    axis = views.as_axis(axis, len(first))
    before, after = first[:axis], first[axis + 1 :]
    if any(part.ndim != len(first) or part.shape != (*before, part.shape[axis], *after) for part in parts):
        raise ValueError(f"expected shapes that differ only along axis {axis}, got {[part.shape for part in parts]}")
    edges = [0, *itertools.accumulate(part.shape[axis] for part in parts)]
    shape = (*before, edges[-1], *after)
    regions = [views.along(shape, axis, range(start, stop)) for start, stop in itertools.pairwise(edges)]
    return bind(Assemble(shape, regions), *parts)[0]


def stack(arrays: Sequence[ArrayLike], /, axis: int = 0) -> Array:
    """Joins arrays of one shape along a new axis."""
    return structure.stack(_joinable(arrays), axis)


def unstack(x: ArrayLike, /, axis: int = 0) -> tuple[Array, ...]:
    """A view for each position along `axis`."""
    return tuple(moveaxis(x, axis, 0))


def meshgrid(*arrays: ArrayLike, indexing: str = "xy") -> list[Array]:
    """Views of each coordinate over the grid that they span. "xy" swaps the first two axes, and "ij" does not."""
    if indexing not in ("xy", "ij"):
        raise ValueError(f'expected the indexing "xy" or "ij", got {indexing!r}')
    lines = [reshape(line, -1) for line in _joinable(arrays)]
    shape = [line.size for line in lines]
    grids = [
        broadcast_to(reshape(line, (line.size, *[1] * (len(lines) - 1 - axis))), shape)
        for axis, line in enumerate(lines)
    ]
    return [moveaxis(grid, 0, 1) for grid in grids] if indexing == "xy" and len(grids) > 1 else grids
