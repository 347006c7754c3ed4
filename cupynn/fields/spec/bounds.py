"""A field's domain: the box that is mapped to the unit cube, which is what the encodings read."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np

from cupynn.common import checks

MOST_INPUTS = 1024  # The kernels keep the box in constant memory.
NARROWEST, WIDEST = 1e-15, 1e15  # A second derivative is divided by the width twice, and must fit float32.
_FORM = "bounds is (lowest corner, highest corner), and not a pair for each input"

Corner = tuple[float, ...]


@dataclass(frozen=True)
class Bounds:
    """An input x becomes (x - origin) * factor. Both are exact in the field's dtype, for the back ends to agree."""

    low: Corner  # As given.
    high: Corner
    origins: Corner
    factors: Corner

    @property
    def corners(self) -> tuple[Corner, Corner]:
        return self.low, self.high


def parse_bounds(bounds: Any, n_inputs: int, dtype: str) -> Bounds | None:
    if bounds is None:
        return None
    if n_inputs > MOST_INPUTS:
        raise ValueError(f"a field with bounds may have at most {MOST_INPUTS:,} inputs, got {n_inputs:,}")
    corners = _as_lists(bounds)
    if not isinstance(corners, list | tuple) or len(corners) != 2:
        raise checks.refusal("bounds", "a pair of the lowest corner and the highest", bounds)
    low, high = (_corner(corner, n_inputs) for corner in corners)
    origins, ends = np.array(low, dtype), np.array(high, dtype)
    for axis in range(n_inputs):
        if problem := _problem(low[axis], high[axis], float(ends[axis]) - float(origins[axis]), dtype):
            raise ValueError(f"the bounds of input {axis}, from {low[axis]!r} to {high[axis]!r}, {problem}")
    # A rounded w * (1 / w) is never above 1, so the highest corner stays inside the unit cube.
    return Bounds(low, high, tuple(origins.tolist()), tuple((1 / (ends - origins)).tolist()))


def _problem(low: float, high: float, rounded_width: float, dtype: str) -> str | None:
    if low == high:
        return f"have zero width; widen them, or leave that input out. Note that {_FORM}"
    if low > high:
        return f"are reversed; {_FORM}"
    if not rounded_width:
        return f"have zero width in {dtype}; move them toward the origin"
    if not NARROWEST <= high - low <= WIDEST:
        return f"must have a width from {NARROWEST:g} to {WIDEST:g}; use other units"
    return None


def _corner(corner: Any, n_inputs: int) -> Corner:
    values = _as_lists(corner)
    if not isinstance(values, list | tuple):
        values = [values] * n_inputs
    if len(values) != n_inputs:
        raise checks.refusal("each corner of bounds", f"one number, or one for each of the {n_inputs} inputs", corner)
    return tuple(checks.real("each coordinate of bounds", _as_lists(value)) for value in values)


def _as_lists(values: Any) -> Any:
    return values.tolist() if hasattr(values, "tolist") else values
