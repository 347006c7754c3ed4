"""Compares a fitted surface with the input, in both directions, and removes from it what the input does not hold."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from cupynn.apps.sdf.geometry import Mesh, dot, unit
from cupynn.apps.sdf.shape import SPAN, Shape
from cupynn.apps.sdf.winding import BLUR

FAR = 0.015 * SPAN
MOST_FAR = 0.05  # Of either surface.
_SAMPLES = 2**14
_SPECK = 0.02  # The largest share of the area that one can have. A larger piece stays, for the comparison to report.


def without_specks(mesh: Mesh, shape: Shape) -> tuple[Mesh, int]:
    """Drops the small closed pieces, specks or bubbles, on which hardly any of the input lies, and counts them."""
    from scipy.sparse import coo_array, csgraph
    from scipy.spatial import KDTree

    edges = mesh.faces[:, :2].ravel(), mesh.faces[:, 1:].ravel()
    graph = coo_array((np.ones(len(edges[0]), bool), edges), shape=(len(mesh.vertices),) * 2)
    pieces, piece = csgraph.connected_components(graph, directed=False)
    if pieces < 2:
        return mesh, 0
    vectors = mesh.area_vectors()
    areas = np.bincount(piece[mesh.faces[:, 0]], np.linalg.norm(vectors, axis=1), pieces)
    small = areas < _SPECK * areas.sum()
    if not small.any():
        return mesh, 0
    tree = KDTree(mesh.vertices, balanced_tree=False)
    distance, nearest = tree.query(shape.points, distance_upper_bound=FAR, workers=-1)
    near = np.isfinite(distance)
    # A part of the input lies all around its piece, where a surface that a speck has settled on faces one way.
    owner, weights = piece[nearest[near]], shape.areas[near]
    held = np.bincount(owner, weights, pieces)
    facing = np.linalg.norm([np.bincount(owner, weights * column, pieces) for column in shape.normals[near].T], axis=0)
    is_sheet = np.bincount(owner, weights * (shape.skin.thickness[near] == 0), pieces) > held / 2
    specks = small & np.where(is_sheet, held < 0.05 * areas, (held < 0.3 * areas) | (facing > 0.8 * held))
    return _only(mesh, ~specks[piece[mesh.faces[:, 0]]]), int(specks.sum())


def seen_part(mesh: Mesh, shape: Shape) -> Mesh:
    """The faces that lie on the input, without the backs and the rims of its slabs."""
    from scipy.spatial import KDTree

    distance, nearest = KDTree(shape.points, balanced_tree=False).query(mesh.vertices, workers=-1)
    depth = dot(shape.points[nearest] - mesh.vertices, shape.normals[nearest])
    on_input = (depth < shape.thickness[nearest] / 2) & (
        distance < np.clip(3 * _radii(shape)[nearest], FAR / 2, 2 * FAR)
    )
    facing = dot(unit(mesh.area_vectors()), shape.normals[nearest[mesh.faces[:, 0]]]) > 0.2
    on_input, touching = (near[mesh.faces].all(axis=1) for near in (on_input, distance < FAR / 3))
    return _only(mesh, on_input & (facing | touching))


def _only(mesh: Mesh, chosen: np.ndarray) -> Mesh:
    used = np.bincount(mesh.faces[chosen].ravel(), minlength=len(mesh.vertices)) > 0
    return Mesh(mesh.vertices[used], (np.cumsum(used) - 1)[mesh.faces[chosen]])


def _radii(shape: Shape) -> np.ndarray:
    return np.sqrt(shape.areas / np.pi)


def far_shares(mesh: Mesh, shape: Shape, distance: Callable[[np.ndarray], np.ndarray]) -> tuple[float, float]:
    """The share of the input that is far from `mesh`, and the share of `mesh` that is far from the input.

    A buried point need only be inside, which `distance` tells. The lids of holes and the backs of slabs count as input.
    """
    from scipy.spatial import KDTree

    if not len(mesh.faces):
        return 1.0, 0.0
    rng, skin = np.random.default_rng(0), shape.skin
    points, tree = shape.points[:_SAMPLES], KDTree(mesh.vertices, balanced_tree=False)
    sides = np.linalg.norm(np.subtract(*mesh.vertices[mesh.faces[:_SAMPLES, :2].T]), axis=1)
    # The nearest vertex may lie half of a face to the side of the nearest point.
    reach = np.hypot(FAR, np.median(sides) / 2)
    missed = np.isinf(tree.query(points, distance_upper_bound=reach, workers=-1)[0]).mean() * len(shape.points)
    if len(skin.buried):
        missed += np.mean(distance(rng.choice(skin.buried, _SAMPLES // 4)) > FAR) * len(skin.buried)

    areas = np.linalg.norm(mesh.area_vectors(), axis=1)
    points = mesh.vertices[mesh.faces[rng.choice(len(areas), _SAMPLES, p=areas / areas.sum())]].mean(axis=1)
    slack = FAR + 2 * _radii(shape) + np.where(skin.thickness == 0, shape.thickness, 0)
    gap, nearest = KDTree(shape.points, balanced_tree=False).query(points, distance_upper_bound=slack.max(), workers=-1)
    far = gap > np.append(slack, 0)[nearest]
    if len(skin.lids):
        far[far] = KDTree(skin.lids[:, :3]).query(points[far])[0] > FAR + BLUR
    return float(missed / (len(shape.points) + len(skin.buried))), float(far.mean())
