"""Which cells of space are worth sampling."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from cupynn.common import checks
from cupynn.render.cameras import Cameras
from cupynn.render.library import library_of, on_host, require_shape

MOST_LEVELS, MOST_RESOLUTION, MOST_CELLS = 16, 1024, 2**30


class OccupancyGrid:
    """A grid of booleans that lets `march` skip empty space. At first every cell is occupied.

    Args:
        bounds: The lowest and the highest corner of the first cascade, as two numbers or of shape (2, 3). If this is a
            tensor, the grid holds tensors.
        resolution: The cells along each axis, as one number or three.
        levels: The number of cascades. Each has the same centre and resolution as the one before, and twice its side.
        cameras: If these are given, cells that none of them sees stay empty.
        device: By default that of `bounds` or of the cameras, or else the GPU if there is one. A `torch.device` gives
            tensors.

    Attributes:
        bounds: The corners of the first cascade, as a NumPy array of shape (2, 3).
        occupied: Booleans of shape (levels, X, Y, Z). Write into it, as in `grid.occupied[...] = mask`, to set cells.
        values: The largest recent result of `update`'s function in each cell, of the same shape.

    Example:
        >>> from cupynn import render
        >>> render.OccupancyGrid((-1, 1), resolution=8, levels=2).occupied.shape
        (2, 8, 8, 8)
    """

    def __init__(
        self, bounds: Any, resolution: Any = 128, levels: int = 1, *, cameras: Cameras | None = None, device: Any = None
    ) -> None:
        if not isinstance(cameras, Cameras | None):
            raise TypeError(f"expected Cameras, got {type(cameras).__name__}")
        library = library_of(bounds, None if cameras is None else cameras.poses, device=device)
        self.bounds = _checked_bounds(bounds)
        require_shape("a resolution", on_host(resolution), (), (3,))
        sides = [checks.integer(1, MOST_RESOLUTION)("resolution", n) for n in np.broadcast_to(on_host(resolution), 3)]
        shape = checks.integer(1, MOST_LEVELS)("levels", levels), *sides
        if math.prod(shape) > MOST_CELLS:
            raise ValueError(f"a grid may have {MOST_CELLS:,} cells, and this one has {math.prod(shape):,}")
        self.values = library.zeros(shape, "float32")
        self._seen = ~library.zeros(shape, "bool")
        if cameras is not None:
            self._keep_to(cameras)
        self.occupied = self._seen & self._seen

    def update(self, function: Callable[[Any], Any], threshold: float, *, decay: float = 0.8) -> None:
        """Evaluates a function at a random point of every cell, and marks the cells where it has lately been large.

        The host does not wait for the device, and a captured step sees the new cells.

        Args:
            function: Takes points of shape (N, 3) to values of shape (N,) or (N, 1), such as densities. It is called
                once for each cascade.
            threshold: A cell is occupied if its value is above this. For densities, 0.01 / step_size is usual. While
                the mean of the first cascade is lower, the mean takes its place, so that a new model keeps some cells.
            decay: What a cell's earlier value is multiplied by, before the larger of that and the new one is kept.

        Example:
            >>> from cupynn import render
            >>> grid = render.OccupancyGrid((-1, 1), resolution=8)
            >>> grid.update(lambda x: 100.0 * (x[:, 0] > 0), threshold=1)
            >>> int(grid.occupied.sum())
            256
        """
        threshold, decay = checks.positive("threshold", threshold), checks.share("decay", decay)
        library = library_of(self.values)
        xp, (levels, *sides) = library.xp, self.values.shape
        for level in range(levels):
            points = self._points(level, library.uniform((*sides, 3))).reshape(-1, 3)
            found = library.detach(library.convert(function(points), "float32"))
            require_shape("the function's values", found, (len(points),), (len(points), 1))
            # An infinite value would never decay, and a NaN would spoil the mean.
            found = xp.clip(xp.nan_to_num(found.reshape(sides), nan=threshold), 0, 2.0**64)
            self.values[level] = xp.maximum(self.values[level] * decay, found) * self._seen[level]
        mean = self.values[0].sum() / xp.clip(self._seen[0].sum(), 1, None)
        # Slightly less, so that rounding does not empty the grid of a constant function.
        self.occupied[...] = self.values > xp.clip(0.999 * mean, None, threshold)

    def _points(self, level: int, within: Any) -> Any:
        """Of shape (X, Y, Z, 3). `within` is from 0 to 1 across a cell."""
        library, sides = library_of(self.values), self.values.shape[1:]
        centre, lengths = self.bounds.mean(0).tolist(), ((self.bounds[1] - self.bounds[0]) * 2**level).tolist()
        coordinates = []
        for axis, side in enumerate(sides):
            cells = library.convert(library.arange(side), "float32").reshape([-1 if a == axis else 1 for a in range(3)])
            coordinates.append(((cells + within[..., axis]) / side - 0.5) * lengths[axis] + centre[axis])
        return library.xp.stack(coordinates, -1)

    def _keep_to(self, cameras: Cameras) -> None:
        library, (levels, *sides) = library_of(self.values), self.values.shape
        frustums = library.convert(cameras._frustums(), "float32")
        for level in range(levels):
            centres = self._points(level, library.zeros((*sides, 3), "float32") + 0.5)
            x, y, z = (centres[..., axis] for axis in range(3))
            radius = float(np.linalg.norm((self.bounds[1] - self.bounds[0]) / sides)) * 2**level / 2
            seen = library.zeros(tuple(sides), "bool")
            for planes in frustums:
                heights = [x * plane[0] + y * plane[1] + z * plane[2] + plane[3] for plane in planes]
                seen[...] = seen | (library.xp.minimum(*map(library.xp.minimum, heights[:2], heights[2:])) > -radius)
            self._seen[level] = seen


def _checked_bounds(bounds: Any) -> np.ndarray:
    corners = on_host(bounds).astype(np.float64)
    require_shape("bounds", corners, (2,), (2, 3))
    corners = np.broadcast_to(corners.reshape(2, -1), (2, 3))
    if not (np.isfinite(corners).all() and (corners[0] < corners[1]).all()):
        raise checks.refusal("bounds", "finite, with the first corner below the second on every axis", corners.tolist())
    return corners
