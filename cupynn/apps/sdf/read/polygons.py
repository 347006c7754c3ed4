"""Turns polygons and strips into triangles."""

from __future__ import annotations

import numpy as np

from cupynn.apps.files import check_size
from cupynn.apps.sdf.geometry import Mesh, dot, spans, unit

MOST_ITEMS = 2**27  # Points, or triangles.
MOST_CORNERS = 2**16  # Of one polygon.


def check_indices(indices: np.ndarray, count: int) -> None:
    if indices.size and (indices.min() < 0 or indices.max() >= count):
        raise ValueError(f"a face uses a vertex that is not among the file's {count:,}")


def from_polygons(vertices: np.ndarray, sizes: np.ndarray, corners: np.ndarray) -> Mesh:
    """`corners` holds the polygons' vertex numbers end to end. Those with fewer than three have no area."""
    check_indices(corners, len(vertices))
    check_size(int(sizes.max()), MOST_CORNERS, "corners in one face")
    check_size(int(np.maximum(sizes - 2, 0).sum()), MOST_ITEMS, "triangles")
    if (sizes == 3).all():
        return Mesh(vertices, corners.reshape(-1, 3))
    if sizes.max() < 3:
        raise ValueError("no face has three or more corners")
    starts, faces = np.cumsum(sizes) - sizes, []
    for size in np.unique(sizes[sizes >= 3]):
        with np.errstate(all="ignore"):  # Coordinates that are not finite get a message of their own.
            faces += _triangles(vertices, corners[starts[sizes == size, None] + np.arange(size)])
    return Mesh(vertices, np.concatenate(faces))


def _triangles(vertices: np.ndarray, polygons: np.ndarray) -> list[np.ndarray]:
    """Of polygons of one size: a fan where none of its triangles is turned over, and else by cutting off ears."""
    from mapbox_earcut import triangulate_float64

    size = polygons.shape[1]
    if size == 3:
        return [polygons]
    spokes = vertices[polygons[:, 1:]] - vertices[polygons[:, :1]]
    spokes /= abs(spokes).max(axis=(1, 2), keepdims=True)
    blades = np.cross(spokes[:, :-1], spokes[:, 1:])
    normals = unit(blades.sum(axis=1))
    concave = (dot(blades, normals[:, None]) < -1e-9).any(axis=1)
    fan = np.column_stack([np.zeros(size - 2, int), np.arange(1, size - 1), np.arange(2, size)])
    found = [polygons[~concave][:, fan].reshape(-1, 3)]
    if size == 4:  # The other diagonal is the right one.
        return [*found, np.roll(polygons[concave], 1, axis=1)[:, fan].reshape(-1, 3)]
    normals, spokes = normals[concave], np.pad(spokes[concave], [(0, 0), (1, 0), (0, 0)])
    across = unit(np.cross(normals, np.eye(3)[np.argmin(abs(normals), axis=1)]))
    outlines = spokes @ np.stack([across, np.cross(normals, across)], axis=2)
    for polygon, outline in zip(polygons[concave], outlines, strict=True):
        ears = triangulate_float64(outline, np.array([size], np.uint32)).reshape(-1, 3)
        found.append(polygon[np.sort(ears, axis=1)])  # In the polygon's own order, each faces as that does.
    return found


def from_strips(vertices: np.ndarray, sizes: np.ndarray, corners: np.ndarray) -> Mesh:
    """As `from_polygons`. The number -1 also ends a strip."""
    breaks = np.flatnonzero(corners == -1)
    check_indices(np.delete(corners, breaks), len(vertices))
    bounds = np.unique(np.concatenate([[0], np.cumsum(sizes), breaks, breaks + 1]))
    strip, place = spans(np.maximum(np.diff(bounds) - 2, 0))
    if not len(strip):
        raise ValueError("no strip has three or more corners")
    return Mesh(vertices, corners[(bounds[strip] + place)[:, None] + np.array([[0, 1, 2], [1, 0, 2]])[place % 2]])
