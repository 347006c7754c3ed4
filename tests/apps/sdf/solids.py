"""Polygon meshes whose volume and area are plain, as vertices and lists of corners."""

import numpy as np

from cupynn.apps.sdf.geometry import Mesh


def prism(outline, bottom, top):
    n = len(outline)
    vertices = np.vstack([np.column_stack([np.array(outline, float), np.full(n, z)]) for z in (bottom, top)])
    sides = [[i, (i + 1) % n, (i + 1) % n + n, i + n] for i in range(n)]
    return vertices, [[0, *range(n - 1, 0, -1)], list(range(n, 2 * n)), *sides]


def box(low=(0, 0, 0), high=(3, 2, 1)):
    (x0, y0, z0), (x1, y1, z1) = low, high
    return prism([(x0, y0), (x1, y0), (x1, y1), (x0, y1)], z0, z1)


def turned(mesh):
    return mesh[0], [face[::-1] for face in mesh[1]]


def joined(*meshes):
    """Of convex polygons, as triangles."""
    starts = np.cumsum([0] + [len(vertices) for vertices, _ in meshes])
    polygons = [start + np.array(face) for start, (_, faces) in zip(starts, meshes, strict=False) for face in faces]
    faces = [(face[0], face[i], face[i + 1]) for face in polygons for i in range(1, len(face) - 1)]
    return Mesh(np.vstack([vertices for vertices, _ in meshes]), np.array(faces))
