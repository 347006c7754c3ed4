"""Regular lattices on the device: reading between their points, and evaluating a field at all of them."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from functools import reduce
from itertools import product
from operator import mul

import numpy as np

import cupynn as cn
from cupynn.runtime.device import Device, Gpu

_GPU_ROWS, _CPU_ROWS = 2**21, 2**15  # Evaluated in one call.


class Lattice:
    """Interpolates `values`, whose last axis holds channels, linearly along the others.

    Its first and last points lie at 0 and 1, or half a cell inside if they are `centred`, as pixels are.
    """

    def __init__(self, values: np.ndarray, device: Device, *, centred: bool = False) -> None:
        self._values, self._centred = cn.asarray(values, device=device), centred
        corners = np.array(list(product((0, 1), repeat=values.ndim - 1)), np.float32)
        self._corners = [cn.asarray(along_axis, device=device) for along_axis in corners.T]

    def at(self, coordinates: Sequence[cn.Array]) -> cn.Array:
        """(N, channels), from an (N, 1) column for each axis. All the corners of all the cells are gathered at once."""
        indices, weights = [], []
        for coordinate, size, corner in zip(coordinates, self._values.shape[:-1], self._corners, strict=True):
            position = coordinate * size - 0.5 if self._centred else coordinate * (size - 1)
            point = cn.floor(position) + corner
            indices.append(cn.clip(point, 0, size - 1).astype(np.int32))
            weights.append(1 - abs(position - point))
        return cn.sum(self._values[tuple(indices)] * reduce(mul, weights)[..., None], axis=1)


def evaluate(field: cn.Field, slices: np.ndarray, within: np.ndarray) -> Iterator[tuple[slice, np.ndarray]]:
    """The field at each sum of a row of `slices` and a row of `within`, a few slices at a time.

    The sums are formed on the device, so that only the results cross to the host.
    """
    starts, offsets = (cn.asarray(rows, np.float32, field.device) for rows in (slices[:, None], within))
    count = max(1, (_GPU_ROWS if isinstance(field.device, Gpu) else _CPU_ROWS) // len(within))
    for first in range(0, len(slices), count):
        part = slice(first, first + count)
        yield part, field(starts[part] + offsets).numpy()
