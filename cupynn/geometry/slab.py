"""Marching cubes on some planes of a lattice, as launches of marching_cubes.cu."""

from __future__ import annotations

import math
from dataclasses import dataclass
from functools import cache
from typing import NamedTuple

import numpy as np

from cupynn.autodiff.array import Array
from cupynn.autodiff.derived.scans import cumsum
from cupynn.geometry.cases import CENTRE, MOST_TRIANGLES
from cupynn.geometry.lattice import Lattice
from cupynn.runtime.arguments import Struct
from cupynn.runtime.device import Gpu, Memory
from cupynn.runtime.kernel import Kernel, c_type, ceil_div, constants

# In cells, how far a vertex stays from the ends of its edge. Otherwise a value at the level would put several vertices
# in one place, and tools that merge those would pinch the mesh. Points on a wall move half as far inward, so that the
# vertices of two caps do not meet either.
MARGIN = 2.0**-10
LARGEST = 1e300  # What an infinite value counts as, so that differences stay finite.
MOST_VERTICES = 2**31 - 1
_THREADS = 256


@dataclass(frozen=True)
class Slab:
    lattice: Lattice
    table: Memory  # Of the cases.
    level: float  # As the values' dtype holds it.
    is_low_beyond: bool  # What the points around the lattice count as.
    first_plane: int
    planes: int  # Of sites. The lattice's last plane of sites has no values.
    values: Memory  # (planes, y, z), contiguous.
    plane_before: Memory | None  # The last plane of values of the slab before,
    names_before: Memory | None  # and that of its names.
    earlier_vertices: int

    @property
    def sites(self) -> tuple[int, int, int]:
        return self.planes, self.lattice.sides[1] + 1, self.lattice.sides[2] + 1

    def refuse_nan(self, site: int) -> None:
        index = np.add(np.unravel_index(site, self.sites), (self.first_plane, 0, 0))
        point = [axis[i] for axis, i in zip(self.lattice.axes(np.dtype("float64")), index, strict=True)]
        raise ValueError(
            f"the field is NaN at ({', '.join(f'{x:.7g}' for x in point)}), so that point is on neither side of the "
            "surface; if NaN stands for empty space, replace it by a number"
        )

    def check_size(self, vertices: int) -> None:
        if self.earlier_vertices + vertices > MOST_VERTICES:
            raise ValueError(f"a mesh may have at most {MOST_VERTICES:,} vertices; lower the resolution")


class Piece(NamedTuple):
    vertices: np.ndarray
    faces: np.ndarray
    names: Memory  # (*sites, 4): the numbers of the vertices that a site has, on its three edges and within its cell.


@cache
def _kernel(entry: str, dtype: np.dtype) -> Kernel:
    generated = constants(MOST_TRIANGLES=MOST_TRIANGLES, CENTRE=CENTRE, MARGIN=MARGIN, LARGEST=LARGEST)
    return Kernel("geometry/marching_cubes.cu", entry, f"using Real = {c_type(dtype)};\n{generated}", _THREADS)


def launch(gpu: Gpu, slab: Slab) -> Piece:
    sites = math.prod(slab.sites)
    blocks = ceil_div(sites, _THREADS)

    def address(memory: Memory | None) -> int:
        return 0 if memory is None else gpu.address(memory)

    def run(entry: str, **arguments: object) -> None:
        described = Struct(
            values=address(slab.values),
            plane_before=address(slab.plane_before),
            table=address(slab.table),
            sides=list(slab.lattice.sides),
            first_plane=slab.first_plane,
            sites=sites,
            level=slab.level,
            is_low_beyond=int(slab.is_low_beyond),
        )
        gpu.launch(_kernel(entry, slab.values.dtype), blocks, slab=described, **arguments)

    counts, first_nan = gpu.empty((blocks * _THREADS // 32,), "int64"), gpu.zeros((1,), "int32")
    run("count_surface", counts=address(counts), first_nan=address(first_nan))
    ends = cumsum(Array(counts, gpu)).memory
    n_faces, n_vertices = divmod(gpu.download(ends[-1:]).item(), 2**32)
    if from_end := gpu.download(first_nan).item():
        slab.refuse_nan(sites - from_end)
    slab.check_size(n_vertices)

    vertices, faces = gpu.empty((n_vertices, 3), "float64"), gpu.empty((n_faces, 3), "int32")
    names = gpu.empty((*slab.sites, 4), "int32")
    run(
        "place_vertices",
        ends=address(ends),
        lowest=list(slab.lattice.lowest),
        highest=list(slab.lattice.highest),
        earlier_vertices=slab.earlier_vertices,
        vertices=address(vertices),
        names=address(names),
    )
    names_before = address(slab.names_before)
    run("connect_vertices", ends=address(ends), names=address(names), names_before=names_before, faces=address(faces))
    return Piece(gpu.download(vertices), gpu.download(faces), names)
