"""The linear operations that rearrange elements. Their transposes are each other."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from cupynn.autodiff import views
from cupynn.autodiff.array import Array
from cupynn.autodiff.lazy import fusion
from cupynn.autodiff.lazy.expressions import SUM
from cupynn.autodiff.tape import Arrays, Derivatives, Linear, Operation, bind
from cupynn.autodiff.views import Slicing
from cupynn.runtime.device import Shape
from cupynn.runtime.stand_in import span
from cupynn.runtime.unknowns import cached


class View(Linear):
    def __init__(self, view: views.View) -> None:
        self.view = view

    def apply(self, *inputs: Array) -> tuple[Array, ...]:
        return (fusion.view(inputs[0], self.view),)

    def transpose(self, cotangent: Array, source: Array) -> Array:
        view = self.view
        if isinstance(view, views.Broadcasting):
            return sum_to(cotangent, source.shape)
        if isinstance(view, views.Permutation):
            return permuted(cotangent, tuple(sorted(range(source.ndim), key=view.axes.__getitem__)))
        if cotangent.size == source.size and not view.reverses:
            return reshaped(cotangent, source.shape)
        return bind(Assemble(source.shape, [view]), cotangent)[0]

    def batched(self, size: int, inputs: Arrays, mapped: Sequence[bool]) -> Arrays:
        view, (array,) = self.view, inputs
        if isinstance(view, views.Broadcasting):
            return [broadcast(aligned(array, len(view.shape)), (size, *view.shape))]
        if isinstance(view, views.Permutation):
            return [permuted(array, (0, *[axis + 1 for axis in view.axes]))]
        return [sliced(array, Slicing([span(size), *view.entries]))]


class Reshape(Linear):
    def __init__(self, shape: Shape) -> None:
        self.shape = shape

    def apply(self, *inputs: Array) -> tuple[Array, ...]:
        source = fusion.contiguous(inputs[0])
        result = Array(source.memory.reshape(self.shape), source.device)
        result._writes = source._writes
        return (result,)

    def transpose(self, cotangent: Array, source: Array) -> Array:
        return reshaped(cotangent, source.shape)

    def batched(self, size: int, inputs: Arrays, mapped: Sequence[bool]) -> Arrays:
        return [reshaped(inputs[0], (size, *self.shape))]


class Assemble(Operation):
    """Zeros, with each input in a region of its own: the transpose of slicing."""

    def __init__(self, shape: Shape, regions: Sequence[Slicing]) -> None:
        self.shape, self.regions = shape, regions

    def apply(self, *inputs: Array) -> tuple[Array, ...]:
        return (fusion.assemble(self.shape, self.regions, inputs),)

    def reverse(self, inputs: Arrays, outputs: Arrays, cotangents: Any, wanted: Sequence[bool]) -> Derivatives:
        return [
            sliced(cotangents[0], region) if want else None for region, want in zip(self.regions, wanted, strict=True)
        ]

    def forward(self, inputs: Arrays, outputs: Arrays, tangents: Derivatives) -> Derivatives:
        regions = [region for region, tangent in zip(self.regions, tangents, strict=True) if tangent is not None]
        return bind(Assemble(self.shape, regions), *[tangent for tangent in tangents if tangent is not None])

    def residuals(self, inputs: Arrays, outputs: Arrays, wanted: Sequence[bool]) -> tuple[Arrays, Arrays]:
        return (), ()

    def batched(self, size: int, inputs: Arrays, mapped: Sequence[bool]) -> Arrays:
        regions = [Slicing([span(size), *region.entries]) for region in self.regions]
        return bind(Assemble((size, *self.shape), regions), *all_mapped(size, inputs, mapped))


class Sum(Linear):
    """Over `axes`, which are dropped, divided by `divisor`."""

    def __init__(self, axes: tuple[int, ...], dtype: np.dtype, divisor: int = 1) -> None:
        self.axes, self.dtype, self.divisor = axes, dtype, divisor

    def apply(self, *inputs: Array) -> tuple[Array, ...]:
        return (fusion.reduce(SUM, inputs[0], self.axes, self.dtype, self.divisor),)

    def transpose(self, cotangent: Array, source: Array) -> Array:
        if self.divisor > 1:  # In float16, the divisor itself may overflow.
            cotangent = (cotangent.astype(np.float32) if self.dtype == np.float16 else cotangent) / self.divisor
        if cotangent.dtype != source.dtype:
            cotangent = cotangent.astype(source.dtype)
        if cotangent.shape:
            kept = [1 if axis in self.axes else size for axis, size in enumerate(source.shape)]
            cotangent = reshaped(cotangent, tuple(kept))
        return broadcast(cotangent, source.shape)

    def batched(self, size: int, inputs: Arrays, mapped: Sequence[bool]) -> Arrays:
        return bind(Sum(tuple([axis + 1 for axis in self.axes]), self.dtype, self.divisor), *inputs)


def all_mapped(size: int, inputs: Arrays, mapped: Sequence[bool]) -> list[Array]:
    """Gives those inputs a leading axis of that size that lack it."""
    return [x if has else broadcast(x, (size, *x.shape)) for x, has in zip(inputs, mapped, strict=True)]


def aligned(array: Array, ndim: int) -> Array:
    """With unit axes after its leading one, so that the rest broadcasts against `ndim` axes."""
    return reshaped(array, (array.shape[0], *[1] * (ndim + 1 - array.ndim), *array.shape[1:]))


def all_aligned(inputs: Arrays, mapped: Sequence[bool]) -> list[Array]:
    """Inputs that broadcast together without the mapped axis then do so with it."""
    ndim = max([x.ndim - has for x, has in zip(inputs, mapped, strict=True)])
    return [aligned(x, ndim) if has else x for x, has in zip(inputs, mapped, strict=True)]


def sum_to(array: Array, shape: Shape) -> Array:
    """The transpose of broadcasting from `shape`."""
    if array.shape == shape:
        return array
    padded = (1,) * (array.ndim - len(shape)) + shape
    axes = tuple([axis for axis, size in enumerate(padded) if size != array.shape[axis]])
    return reshaped(bind(Sum(axes, array.dtype), array)[0] if axes else array, shape)


def sliced(array: Array, slicing: Slicing) -> Array:
    return bind(View(slicing), array)[0]


def broadcast(array: Array, shape: Shape) -> Array:
    return array if array.shape == shape else bind(View(views.Broadcasting(shape)), array)[0]


def reshaped(array: Array, shape: Shape) -> Array:
    if shape == array.shape:
        return array
    slicing = views.with_unit_axes(array.shape, shape)
    return sliced(array, slicing) if slicing else bind(Reshape(shape), array)[0]


def permuted(array: Array, order: tuple[int, ...]) -> Array:
    if order == tuple(range(array.ndim)):
        return array
    return bind(View(views.Permutation(tuple([array.shape[axis] for axis in order]), order)), array)[0]


@cached
def _transposing(shape: Shape) -> View:
    *batch, rows, columns = range(len(shape))
    return View(views.Permutation((*shape[:-2], shape[-1], shape[-2]), (*batch, columns, rows)))


def transposed(matrices: Array) -> Array:
    """Every product's gradient takes this view, so it is cached."""
    return bind(_transposing(matrices.shape), matrices)[0]


def stack(parts: Arrays, axis: int) -> Array:
    """Of arrays of one dtype on one device."""
    first = parts[0].shape
    if any(part.shape != first for part in parts):
        raise ValueError(f"expected arrays of one shape, got {[part.shape for part in parts]}")
    axis = views.as_axis(axis, len(first) + 1)
    shape = (*first[:axis], len(parts), *first[axis:])
    return bind(Assemble(shape, [views.along(shape, axis, position) for position in range(len(parts))]), *parts)[0]
