"""Marching cubes over a whole lattice, a slab of planes at a time.

A *site* is a point together with the three edges and the cell that end at it. So a plane of sites needs only the plane
before it, which is kept from one slab to the next: each value is read once, and each vertex is made once.

The lattice is surrounded by points that are all on one side of the level, which closes the surface at the walls. So
there is one more site than points along each axis.
"""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from cupynn.autodiff.array import Array
from cupynn.autodiff.ops import inplace
from cupynn.geometry import twin
from cupynn.geometry.cases import case_table
from cupynn.geometry.lattice import Block, Lattice
from cupynn.geometry.slab import Slab, launch
from cupynn.runtime.device import Device, Gpu

# In a slab, unless one plane has more. A GPU's slab takes 320 MiB, and the CPU's stays near its cache.
GPU_SITES, CPU_SITES = 2**24, 2**20

Reader = Callable[[Block], Array]  # Gives the values at those points, in float32 or float64, with their three axes.

_ALL = slice(None)


def march(
    read: Reader, lattice: Lattice, level: float, device: Device, most_sites: int | None = None
) -> tuple[np.ndarray, np.ndarray]:
    """The vertices and faces. `read` gives its values on `device`."""
    most_sites = most_sites or (GPU_SITES if isinstance(device, Gpu) else CPU_SITES)
    n_planes, rows, columns = (side + 1 for side in lattice.sides)
    step = max(most_sites // (rows * columns), 1)
    corner = read((slice(1),) * 3).numpy()
    level = float(corner.dtype.type(level))
    is_low_beyond = corner.item() < level and _walls_are_low(read, lattice, level)

    table, vertices, faces, n_vertices = device.upload(case_table()), [], [], 0
    plane_before = names_before = None
    for first in range(0, n_planes, step):
        if first < lattice.sides[0]:
            values = inplace.contiguous(read((slice(first, first + step), _ALL, _ALL))).memory
        else:
            values = device.empty((0, *lattice.sides[1:]), corner.dtype)
        planes = min(step, n_planes - first)
        slab = Slab(lattice, table, level, is_low_beyond, first, planes, values, plane_before, names_before, n_vertices)
        with device.compiling_ahead():
            piece = launch(device, slab) if isinstance(device, Gpu) else twin.run(slab)
        vertices.append(piece.vertices)
        faces.append(piece.faces)
        n_vertices += len(piece.vertices)
        plane_before, names_before = values[-1] if len(values) else None, piece.names[-1]
    return np.concatenate(vertices), np.concatenate(faces)


def _walls_are_low(read: Reader, lattice: Lattice, level: float) -> bool:
    """Then the surface does not meet them, and a cap would be a box around it."""
    for axis, side in enumerate(lattice.sides):
        for index in 0, side - 1:
            x, y, z = (slice(index, index + 1) if d == axis else _ALL for d in range(3))
            if not (read((x, y, z)).numpy() < level).all():
                return False
    return True
