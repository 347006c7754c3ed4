"""The zero set of a sampled field, as a mesh and as a file."""

from __future__ import annotations

from pathlib import Path

import numpy as np

from cupynn.apps.sdf.geometry import Mesh
from cupynn.common.files import replacing


def extract(volume: np.ndarray) -> Mesh:
    """A closed mesh in the unit cube, with outward faces. It is empty if the volume is nowhere negative."""
    from skimage.measure import marching_cubes

    inside = volume < 0
    if not inside.any():
        return Mesh(np.empty((0, 3)), np.empty((0, 3), np.int32))
    # Only the box around the inside is searched, with a margin that closes it where it meets the cube's wall.
    spans = [np.flatnonzero(inside.any(axis=others))[[0, -1]] for others in ((1, 2), (0, 2), (0, 1))]
    cells = len(volume) - 1
    box = volume[tuple(slice(max(low - 1, 0), high + 2) for low, high in spans)]
    box = np.pad(box, [(int(low == 0), int(high == cells)) for low, high in spans], constant_values=1)
    # A value near zero would put several vertices in one place, which tools that merge them turn into a pinch.
    least = np.float32(1e-3 / cells)
    corners, faces, _, _ = marching_cubes(np.where(box < 0, np.minimum(box, -least), np.maximum(box, least)), 0)
    return Mesh((corners.astype(np.float64) + [low - 1 for low, _ in spans]) / cells, faces)


def topology(mesh: Mesh) -> dict[str, int]:
    """Of a closed mesh. The Euler number is 2 for each component, less 2 for each hole through one."""
    from scipy.sparse import coo_array, csgraph

    vertices, faces = len(mesh.vertices), len(mesh.faces)
    edges = (mesh.faces.ravel(), np.roll(mesh.faces, 1, axis=1).ravel())
    graph = coo_array((np.ones(3 * faces, bool), edges), shape=(vertices, vertices))
    components = int(csgraph.connected_components(graph, directed=False)[0])
    return {"vertices": vertices, "faces": faces, "components": components, "euler": vertices - faces // 2}


def write_ply(path: Path, mesh: Mesh) -> None:
    """In double precision, which a small shape far from the origin needs and trimesh's writer does not offer."""
    header = [
        "ply",
        "format binary_little_endian 1.0",
        f"element vertex {len(mesh.vertices)}",
        *(f"property double {axis}" for axis in "xyz"),
        f"element face {len(mesh.faces)}",
        "property list uchar int vertex_indices",
        "end_header\n",
    ]
    faces = np.empty(len(mesh.faces), [("count", "u1"), ("corners", "<i4", 3)])
    faces["count"], faces["corners"] = 3, mesh.faces
    with replacing(path) as partial:
        partial.write_bytes("\n".join(header).encode() + mesh.vertices.astype("<f8").tobytes() + faces.tobytes())
