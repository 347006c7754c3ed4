"""Makes the neighbouring faces of a mesh agree on which side is out."""

from __future__ import annotations

import numpy as np

from cupynn.apps.sdf.geometry import Mesh

_WELD_BITS = 21  # Three coordinates fill one 64-bit key.


def consistent(mesh: Mesh) -> tuple[Mesh, np.ndarray]:
    """The mesh, which lies in the unit cube, with its seams welded; and the connected part that each face is in.

    Each part keeps the side that most of its area had.
    """
    from scipy.sparse import coo_array, csgraph

    mesh = _welded(mesh)
    count = len(mesh.faces)
    one, other, disagree = _neighbours(mesh)
    # Node f is a face as it is, and f + count the face turned over. Sides that belong together are joined.
    rows = np.concatenate([one, one + count])
    columns = np.concatenate([other + count * disagree, other + count * ~disagree])
    graph = coo_array((np.ones(len(rows), bool), (rows, columns)), shape=(2 * count, 2 * count))
    sheets, sheet = csgraph.connected_components(graph, directed=False)
    front, back = sheet[:count], sheet[count:]
    votes = np.bincount(front, np.linalg.norm(mesh.area_vectors(), axis=1), sheets)
    turn = (votes[back] > votes[front]) | ((votes[back] == votes[front]) & (back < front))
    return Mesh(mesh.vertices, np.where(turn[:, None], mesh.faces[:, ::-1], mesh.faces)), np.minimum(front, back)


def _welded(mesh: Mesh) -> Mesh:
    """Merges vertices that coincide, and drops collapsed faces and the second side of double-sided ones."""
    keys = np.rint(mesh.vertices * 2**_WELD_BITS).astype(np.int64) @ (1 << _WELD_BITS * np.arange(3))
    _, first, merged = np.unique(keys, return_index=True, return_inverse=True)
    faces = merged[mesh.faces]
    corners = np.sort(faces, axis=1)
    order = np.lexsort((corners[:, 2], corners[:, 0] * len(first) + corners[:, 1]))
    corners = corners[order]
    keep = np.diff(corners, axis=1).all(axis=1) & np.diff(corners, axis=0, prepend=-1).any(axis=1)
    return Mesh(mesh.vertices[first], faces[order[keep]])


def _neighbours(mesh: Mesh) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The pairs of faces that alone share an edge, and whether both run along it the same way."""
    start, end = mesh.faces.ravel(), np.roll(mesh.faces, -1, axis=1).ravel()
    keys = np.minimum(start, end) * len(mesh.vertices) + np.maximum(start, end)
    order = np.argsort(keys)
    runs = np.flatnonzero(np.diff(keys[order], prepend=-1, append=-1))
    pairs = runs[:-1][np.diff(runs) == 2]
    one, other = order[pairs], order[pairs + 1]
    return one // 3, other // 3, start[one] == start[other]
