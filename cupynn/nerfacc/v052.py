"""What differs in nerfacc 0.5.2."""

from __future__ import annotations

from typing import Any

from cupynn.nerfacc import grid
from cupynn.nerfacc.data_specs import RayIntervals, RaySamples


def traverse_grids(*args: Any, **kwargs: Any) -> tuple[RayIntervals, RaySamples]:
    """As 0.5.3's, without its third result."""
    return grid.traverse_grids(*args, **kwargs)[:2]
