"""`extract_mesh`."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from cupynn.common import checks
from cupynn.geometry.lattice import Lattice, as_lists
from cupynn.geometry.marching import march
from cupynn.geometry.sampling import Sampler, own_bounds


def extract_mesh(
    field: Callable[[Any], Any],
    *,
    resolution: int | Sequence[int] = 256,
    level: float = 0.0,
    bounds: Any = None,
    output: int = 0,
    device: Any = None,
) -> tuple[np.ndarray, np.ndarray]:
    """Finds the surface on which a function of three coordinates equals `level`, by marching cubes.

    The mesh is closed, and its triangles share their vertices. Where the surface meets the bounds, a flat cap closes
    the region that is below the level. A value that equals the level counts as above it.

    Args:
        field: A `cupynn.Field`, a PyTorch module, or a function from points of shape (N, 3) to values of shape (N,) or
            (N, O). A function gets the first kind of array that it accepts, of cupynn's, NumPy's and PyTorch's.
        resolution: The number of points along each axis, from 2 to 4,096, as one number or three. The first and the
            last lie on the bounds.
        level: The value on the surface.
        bounds: The lowest and the highest corner of the box to search, each as one number or three. By default, a
            field's own bounds, or else the unit cube.
        output: Which of the O outputs to use.
        device: Where the work is done: "cpu", "cuda" or "cuda:N". By default, where a field or a module is, and else
            the GPU if there is one. With a `torch.device`, a function gets tensors on it.

    Returns:
        `(vertices, faces)`: NumPy arrays of float64 with shape (V, 3), and of int32 with shape (F, 3). A face is
        anticlockwise as seen from the larger values. Both are empty if the function does not cross the level.

    Raises:
        ValueError: The function is NaN at one of the points. The message says at which.

    Example:
        >>> vertices, faces = cn.extract_mesh(lambda x: cn.linalg.norm(x - 0.5, axis=1) - 0.3, resolution=16)
        >>> len(vertices) - len(faces) // 2  # The Euler number of a sphere.
        2
    """
    bounds = own_bounds(field) if bounds is None else bounds
    lattice, level = Lattice.checked(resolution, bounds), checks.real("level", as_lists(level))
    sampler = Sampler(field, lattice, output, device)
    return march(sampler, lattice, level, sampler.device)
