"""A regular lattice in a box, and its points on a device."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any

import numpy as np

from cupynn.common import checks
from cupynn.runtime.device import Device, Gpu, Memory
from cupynn.runtime.kernel import Kernel, c_type, ceil_div

MOST_POINTS = 4096  # Along an axis.

Block = tuple[slice, slice, slice]  # Some of a lattice's points, by their indices along each axis.


@dataclass(frozen=True)
class Lattice:
    """Its first and last points lie on the box's walls."""

    sides: tuple[int, ...]  # The number of points along each axis.
    lowest: tuple[float, ...] = (0.0, 0.0, 0.0)
    highest: tuple[float, ...] = (1.0, 1.0, 1.0)

    @classmethod
    def checked(cls, resolution: Any, bounds: Any) -> Lattice:
        sides = tuple(checks.integer(2, MOST_POINTS)("resolution", side) for side in _three("resolution", resolution))
        if bounds is None:
            return cls(sides)
        corners = as_lists(bounds)
        if not isinstance(corners, list | tuple) or len(corners) != 2:
            raise checks.refusal("bounds", "a pair of the lowest corner and the highest", bounds)
        key = "each corner of bounds"
        lowest, highest = (tuple(checks.real(key, value) for value in _three(key, corner)) for corner in corners)
        if not all(low < high for low, high in zip(lowest, highest, strict=True)):
            raise checks.refusal("bounds", "a lowest corner that is below the highest along every axis", bounds)
        return cls(sides, lowest, highest)

    def axes(self, dtype: np.dtype) -> list[np.ndarray]:
        """The coordinates along each."""
        axes = [np.linspace(*axis).astype(dtype) for axis in zip(self.lowest, self.highest, self.sides, strict=True)]
        if not all(np.diff(axis).all() for axis in axes):
            raise ValueError(
                f"{dtype} cannot tell neighbouring points apart between {self.lowest} and {self.highest}; lower the "
                "resolution, or move the bounds toward the origin"
            )
        return axes


def as_lists(values: Any) -> Any:
    return values.tolist() if hasattr(values, "tolist") else values


def _three(key: str, values: Any) -> Sequence[Any]:
    values = as_lists(values)
    if not isinstance(values, list | tuple):
        return [values] * 3
    if len(values) != 3:
        raise checks.refusal(key, "one number, or one for each of the three axes", values)
    return [as_lists(value) for value in values]


@cache
def _kernel(dtype: np.dtype) -> Kernel:
    return Kernel("geometry/lattice_points.cu", "lattice_points", f"using Real = {c_type(dtype)};")


def points(device: Device, axes: Sequence[Memory], first: int, count: int) -> Memory:
    """(count, 3): the points from number `first` on, in C order, of the lattice with these contiguous axes."""
    if not isinstance(device, Gpu):
        indices = np.unravel_index(np.arange(first, first + count), [len(axis) for axis in axes])
        return np.stack([axis[index] for axis, index in zip(axes, indices, strict=True)], axis=1)
    result, kernel = device.empty((count, 3), axes[0].dtype), _kernel(axes[0].dtype)
    device.launch(
        kernel,
        ceil_div(count, kernel.threads),
        **{name: device.address(axis) for name, axis in zip("xyz", axes, strict=True)},
        y_count=len(axes[1]),
        z_count=len(axes[2]),
        first=first,
        count=count,
        points=device.address(result),
    )
    return result
