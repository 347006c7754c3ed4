"""Puts a factorisation on the tape. It needs only its forward derivative: the reverse one is the transpose of that."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Sequence

from numpy.linalg import LinAlgError

from cupynn.autodiff import dtypes
from cupynn.autodiff.array import Array, ArrayLike
from cupynn.autodiff.lazy import fusion
from cupynn.autodiff.linalg.factors import LARGEST_SIDE
from cupynn.autodiff.ops import conversion, creation, elementwise, reductions, structure
from cupynn.autodiff.ops.elementwise import where
from cupynn.autodiff.tape import Arrays, Derivatives, Operation, bind
from cupynn.autodiff.transforms import Recording
from cupynn.runtime.device import Gpu


class Factorisation(Operation):
    """`compute` is from `factors`. `push` takes the inputs, the outputs and the tangents, and is linear in the last."""

    def __init__(self, compute: Callable[..., Arrays], push: Callable[..., Derivatives]) -> None:
        self.compute, self.push = compute, push

    def __call__(self, *inputs: Array) -> tuple[Array, ...]:
        return bind(self, *inputs)

    def apply(self, *inputs: Array) -> tuple[Array, ...]:
        batch, dtype = inputs[0].shape[:-2], inputs[0].dtype
        with fusion.deferred():
            a, *others = (x.astype(dtypes.FLOAT64).reshape(math.prod(batch), *x.shape[-2:]) for x in inputs)
            is_finite = reductions.all(elementwise.isfinite(a), (1, 2))  # LAPACK may never return from the others.
            results = self.compute(where(is_finite[:, None, None], a, 0), *others)
            results = [where(is_finite[(..., *[None] * (y.ndim - 1))], y, math.nan).astype(dtype) for y in results]
            return tuple([y.reshape((*batch, *y.shape[1:])) for y in results])

    def forward(self, inputs: Arrays, outputs: Arrays, tangents: Derivatives) -> Derivatives:
        return self.push(*inputs, *outputs, *tangents)

    def reverse(self, inputs: Arrays, outputs: Arrays, cotangents: Derivatives, wanted: Sequence[bool]) -> Derivatives:
        def pushed(varied: Arrays) -> list[Array]:
            supply = iter(varied)
            tangents = self.forward(inputs, outputs, [next(supply) if want else None for want in wanted])
            return [creation.zeros_like(y) if t is None else t for y, t in zip(outputs, tangents, strict=True)]

        zeros = [creation.zeros_like(x) for x in itertools.compress(inputs, wanted)]
        gradients = iter(Recording(pushed, zeros, zeros).pull(cotangents, release=True))
        return [next(gradients) if want else None for want in wanted]

    def batched(self, size: int, inputs: Arrays, mapped: Sequence[bool]) -> Arrays:
        return bind(self, *structure.all_mapped(size, inputs, mapped))


def matrices(x: ArrayLike, *, square: bool = False) -> Array:
    """`x` as floats, checked."""
    (x,) = conversion.promote([x], floating=True)
    if x.ndim < 2 or (square and x.shape[-1] != x.shape[-2]):
        raise LinAlgError(f"expected a {'square ' * square}matrix or a batch of them, got shape {x.shape}")
    if isinstance(x.device, Gpu) and max(x.shape[-2:]) > LARGEST_SIDE:
        raise ValueError(
            f"on a GPU, linalg factorises matrices of at most {LARGEST_SIDE} rows and columns, got shape {x.shape}; "
            'to_device("cpu") takes any size, and keeps the gradient'
        )
    return x


def identity_like(x: Array) -> Array:
    """The size of its last axis."""
    return creation.eye(x.shape[-1], dtype=x.dtype, device=x.device)
