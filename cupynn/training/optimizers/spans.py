"""Runs of parameters as an optimizer sees them, and the buffers that their gradients gather in."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Literal

import numpy as np

from cupynn.fields.spec.model import Model
from cupynn.fields.spec.views import blocks, tables
from cupynn.runtime.device import Device, Memory
from cupynn.runtime.kernel import round_up

_ALIGNMENT = 64  # Elements. Each gradient starts on a cache line, and its buffer ends on a whole vector.


@dataclass(frozen=True)
class Group:
    """A matrix, a bias or gain, an encoding's level, or a plain array."""

    kind: Literal["network", "table", "array"]
    begin: int
    end: int
    rows: int = 0  # Zero unless it is a whole matrix.
    shape: tuple[int, ...] | None = None  # If it is a whole block. Surplus rows or padding may follow that.


@dataclass(frozen=True)
class Span:
    """Consecutive parameters of one field or array."""

    name: str  # Of that field or array.
    start: int  # Within it.
    position: int  # Among all the model's parameters.
    weights: Memory  # (size,), contiguous
    gradient: Memory  # The same.
    groups: tuple[Group, ...]  # In order, without gaps, counted from the start of the span.

    @property
    def size(self) -> int:
        return self.weights.shape[0]

    @property
    def dtype(self) -> np.dtype:
        return self.weights.dtype

    @property
    def non_matrix(self) -> tuple[int, int]:
        """Where the parameters that are not a network's begin and end."""
        others = [group for group in self.groups if group.kind != "network"]
        return (others[0].begin, others[-1].end) if others else (0, 0)

    def between(self, begin: int, end: int) -> Span | None:
        """The part that lies between two positions among all the model's parameters, if any."""
        begin, end = max(begin - self.position, 0), min(end - self.position, self.size)
        if begin >= end:
            return None
        groups = tuple(_clip(group, begin, end) for group in self.groups if group.begin < end and group.end > begin)
        part = slice(begin, end)
        return Span(
            self.name, self.start + begin, self.position + begin, self.weights[part], self.gradient[part], groups
        )


def _clip(group: Group, begin: int, end: int) -> Group:
    is_whole = begin <= group.begin and group.end <= end
    rows = group.rows if is_whole else 0
    shape = group.shape if is_whole else None
    return replace(
        group, begin=max(group.begin, begin) - begin, end=min(group.end, end) - begin, rows=rows, shape=shape
    )


def field_groups(model: Model) -> tuple[Group, ...]:
    """Each reaches to the next, so that the last matrix keeps its surplus rows."""
    named = [(name, block) for name, block in blocks(model).items() if all(block.shape)]
    ends = [block.offset for _, block in named[1:]] + [model.n_params]
    groups, levels = [], tables(model)
    for (name, (begin, shape)), end in zip(named, ends, strict=False):
        if name in levels:
            groups.append(Group("table", begin, end, shape=shape))
        else:
            groups.append(
                Group("network", begin, end, rows=(end - begin) // shape[1] if len(shape) == 2 else 0, shape=shape)
            )
    return tuple(groups)


def allocate_gradients(device: Device, parameters: Sequence[Memory]) -> tuple[list[Memory], list[Memory]]:
    """One buffer of zeros for each dtype, and a flat view into them for each of `parameters`."""
    sizes: dict[np.dtype, int] = {}
    places = []
    for memory in parameters:
        start = sizes.get(memory.dtype, 0)
        places.append((memory.dtype, slice(start, start + memory.size)))
        sizes[memory.dtype] = start + round_up(memory.size, _ALIGNMENT)
    buffers = {dtype: device.zeros((size,), dtype) for dtype, size in sizes.items()}
    return list(buffers.values()), [buffers[dtype][place] for dtype, place in places]
