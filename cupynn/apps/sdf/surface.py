"""The zero set of a sampled field, as a mesh and as a file."""

from __future__ import annotations

from pathlib import Path

import numpy as np

import cupynn as cn
from cupynn.apps.sdf.geometry import Mesh
from cupynn.common.files import replacing
from cupynn.geometry.lattice import Lattice
from cupynn.geometry.marching import march
from cupynn.runtime.discovery import DeviceLike, resolve


def extract(volume: np.ndarray, device: DeviceLike = "cpu") -> Mesh:
    """A closed mesh in the unit cube, with outward faces. It is empty if the volume does not change sign."""
    home = resolve(device)
    return Mesh(*march(lambda block: cn.asarray(volume[block], np.float32, home), Lattice(volume.shape), 0.0, home))


def components(mesh: Mesh) -> np.ndarray:
    """The number of each vertex's connected piece."""
    from scipy.sparse import coo_array, csgraph

    edges = (mesh.faces.ravel(), np.roll(mesh.faces, 1, axis=1).ravel())
    graph = coo_array((np.ones(mesh.faces.size, bool), edges), shape=(len(mesh.vertices),) * 2)
    return csgraph.connected_components(graph, directed=False)[1]


def topology(mesh: Mesh) -> dict[str, int]:
    """Of a closed mesh. The Euler number is 2 for each component, less 2 for each hole through one."""
    vertices, faces, pieces = len(mesh.vertices), len(mesh.faces), int(components(mesh).max(initial=-1)) + 1
    return {"vertices": vertices, "faces": faces, "components": pieces, "euler": vertices - faces // 2}


def write_ply(path: Path, mesh: Mesh, colours: np.ndarray | None = None) -> None:
    """In double precision, which a small shape far from the origin needs and trimesh's writer does not offer."""
    channels = () if colours is None else ("red", "green", "blue")
    header = [
        "ply",
        "format binary_little_endian 1.0",
        f"element vertex {len(mesh.vertices)}",
        *(f"property double {axis}" for axis in "xyz"),
        *(f"property uchar {channel}" for channel in channels),
        f"element face {len(mesh.faces)}",
        "property list uchar int vertex_indices",
        "end_header\n",
    ]
    vertices = np.empty(len(mesh.vertices), [("place", "<f8", 3), ("colour", "u1", (len(channels),))])
    vertices["place"], vertices["colour"] = mesh.vertices, 0 if colours is None else colours
    faces = np.empty(len(mesh.faces), [("count", "u1"), ("corners", "<i4", 3)])
    faces["count"], faces["corners"] = 3, mesh.faces
    with replacing(path) as partial:
        partial.write_bytes("\n".join(header).encode() + vertices.tobytes() + faces.tobytes())
