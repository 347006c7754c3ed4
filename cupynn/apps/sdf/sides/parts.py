"""Splits a mesh into parts, within each of which neighbouring faces agree on which side is out."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from cupynn.apps.sdf.geometry import Mesh, dot, spans, unit
from cupynn.apps.sdf.sides.signs import agreeing

_WELD_BITS = 21  # Three coordinates fill one 64-bit key.
_FOLDED = -0.995  # The cosine between a face and its own back, or less.
_MOST_AT_AN_EDGE = 16
_SHARPEST, _WARPED = 150, 100  # Degrees.


@dataclass(frozen=True)
class Parts:
    mesh: Mesh  # With its seams welded.
    vectors: np.ndarray  # Each face's normal, times its area.
    part: np.ndarray  # Of each face.
    closed: np.ndarray  # Of each part: whether it has no rim.
    volumes: np.ndarray  # Of each closed part. It is negative if the faces point inward.
    branches: bool  # Whether more than two faces meet at some edge.
    is_uneven: bool  # Whether the faces at such an edge cannot all be paired as they are, as where a wall joins.
    is_cut: bool  # Whether some parts were made to end at those edges.


def split(mesh: Mesh, *, cut: np.ndarray | None = None) -> Parts:
    """`mesh` lies in the unit cube. Each part keeps the side that most of its area had.

    `cut` marks the faces of the welded mesh whose parts end wherever more than two faces meet.
    """
    mesh, unwelded = _welded(mesh)
    vectors = mesh.area_vectors()
    if not vectors.any():
        raise ValueError("the input has no surface: none of its faces has any area")
    start, end = mesh.faces.ravel(), np.roll(mesh.faces, -1, axis=1).ravel()
    rising, edges = start < end, np.minimum(start, end) * len(mesh.vertices) + np.maximum(start, end)
    order = np.argsort(edges)
    bounds = np.flatnonzero(np.diff(edges[order], prepend=-1, append=-1))
    starts, sizes = bounds[:-1], np.diff(bounds)
    branches = bool(sizes.max() > 2)
    is_uneven = branches and bool(((sizes > 2) & (2 * np.add.reduceat(rising[order], starts) != sizes)).any())
    runs = order, starts, sizes if cut is None else np.where((sizes > 2) & cut[order[starts] // 3], 0, sizes)
    one, other = _neighbours(mesh, unwelded, edges, runs, rising, unit(vectors).astype(np.float32))
    turn, part = agreeing(one // 3, other // 3, rising[one] == rising[other], np.sqrt(dot(vectors, vectors)))
    vectors[turn] *= -1

    # In a closed part, each edge is run along as often one way as the other.
    rising ^= np.repeat(turn, 3)
    alone = np.ones(len(edges), bool)
    alone[one] = alone[other] = rising[one] == rising[other]
    keys, key = np.unique(np.stack([part[np.flatnonzero(alone) // 3], edges[alone]]), axis=1, return_inverse=True)
    rims = keys[0, np.bincount(key.ravel(), np.where(rising[alone], 1, -1)) != 0]
    volumes = np.bincount(part, dot(mesh.vertices[mesh.faces[:, 0]] - 0.5, vectors)) / 3
    closed = np.bincount(rims, minlength=len(volumes)) == 0
    return Parts(mesh, vectors, part, closed, volumes, branches, is_uneven, cut is not None)


def _welded(mesh: Mesh) -> tuple[Mesh, np.ndarray]:
    """Merges vertices that coincide, and drops the faces that this collapses. Also gives the rest as they were."""
    keys = np.rint(mesh.vertices * 2**_WELD_BITS).astype(np.int64) @ (1 << _WELD_BITS * np.arange(3))
    _, first, merged = np.unique(keys, return_index=True, return_inverse=True)
    faces = merged.take(mesh.faces)
    whole = (faces[:, 0] != faces[:, 1]) & (faces[:, 1] != faces[:, 2]) & (faces[:, 2] != faces[:, 0])
    return Mesh(mesh.vertices[first], faces[whole]), mesh.faces[whole]


def _neighbours(
    mesh: Mesh,
    unwelded: np.ndarray,
    edges: np.ndarray,
    runs: tuple[np.ndarray, ...],
    rising: np.ndarray,
    normals: np.ndarray,
) -> tuple[np.ndarray, np.ndarray]:
    """The pairs of half-edges at which one face continues another. Half-edge h belongs to face h // 3.

    `runs` has the half-edges in the order of their edges, where each edge's start in that, and how many they are.
    """
    order, starts, sizes = runs
    one, other = order[starts[sizes == 2]], order[starts[sizes == 2] + 1]
    folded = (dot(normals.take(one // 3, axis=0), normals.take(other // 3, axis=0)) < _FOLDED) & (
        rising[one] != rising[other]
    )
    pairs = [(one[~folded], other[~folded])]

    # Where more faces meet, each goes with the next one behind it. That parts solids that touch, and fronts from backs.
    crowded = (sizes > 2) & (sizes <= _MOST_AT_AN_EDGE)
    starts, sizes = starts[crowded], sizes[crowded]
    edge, place = spans(sizes**2)
    one, other = (order[starts[edge] + index] for index in np.divmod(place, sizes[edge]))
    edge, one, other = edge[one < other], one[one < other], other[one < other]
    face, corner = np.divmod(one, 3)
    way = unit(mesh.vertices[mesh.faces[face, (corner + 1) % 3]] - mesh.vertices[mesh.faces[face, corner]])
    disagree = rising[one] == rising[other]
    mine, theirs = normals[face], np.where(disagree[:, None], -normals[other // 3], normals[other // 3])
    bend = np.rint(np.degrees(np.arctan2(dot(np.cross(mine, theirs), way), dot(mine, theirs))) / 10) * 10
    is_last = abs(bend) > _SHARPEST  # It is most likely the face's own back, which may be split another way.
    # A warped quad and its back, split along different diagonals, form a tetrahedron, which need not be so flat.
    if (steep := np.flatnonzero(~is_last & ~disagree & (abs(bend) > _WARPED) & (sizes[edge] == 4))).size:
        tips = np.sort([mesh.faces[half // 3, (half + 2) % 3] for half in (one[steep], other[steep])], axis=0)
        is_last[steep] = np.isin(tips[0] * len(mesh.vertices) + tips[1], edges)
    # Of faces in one place, the likeliest to be of the same part shares vertices in the file, or else is nearest in it.
    apart = ~(unwelded[other // 3] == unwelded[face, corner, None]).any(axis=1)
    left = np.lexsort((abs(face - other // 3), apart, np.where(disagree, abs(bend), -bend), disagree, is_last, edge))
    left, taken = left[~(is_last & disagree)[left]], np.zeros(len(edges), bool)
    while len(left):
        best = left[np.diff(edge[left], prepend=-1) != 0]
        pairs.append((one[best], other[best]))
        taken[one[best]] = taken[other[best]] = True
        left = left[~taken[one[left]] & ~taken[other[left]]]
    ones, others = zip(*pairs, strict=True)
    return np.concatenate(ones), np.concatenate(others)
