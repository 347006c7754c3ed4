"""Works out the triangles of a cell, for each way in which the surface can pass through it.

Bit d of a corner's number is its coordinate along axis d. An edge's number is 4 × its upper corner + its axis, and a
face's is 2 × its axis + its side. Bit c of a *case* says that corner c is low, which is below the level. A face is
*ambiguous* if its low corners are just one diagonal, and bit 8 + f says that face f joins those two.

On each face, segments separate the low corners from the high ones. They depend on the face alone, so the two cells that
share it agree, and the mesh has no cracks. The segments join into loops, and each loop is cut into triangles.
"""

from __future__ import annotations

from collections.abc import Iterator
from functools import cache
from itertools import product
from typing import Any

import numpy as np

MOST_TRIANGLES = 12
CENTRE = 4 * 7 + 3  # In place of an edge: a vertex within the cell, at the mean of its neighbours.

Triangle = tuple[int, int, int]


def _corners_of(axis: int, side: int) -> list[int]:
    """Anticlockwise as seen from outside."""
    u, v = 1 << (axis + 1) % 3, 1 << (axis + 2) % 3
    return [side << axis | step for step in ((0, u, u | v, v) if side else (0, v, u | v, u))]


FACES = [_corners_of(axis, side) for axis in range(3) for side in range(2)]


def is_ambiguous(case: Any, face: int) -> Any:
    """For one case or an array of them."""
    a, b, c, d = (case >> corner & 1 for corner in FACES[face])
    return (a == c) & (b == d) & (a != b)


@cache
def case_table() -> np.ndarray:
    """A row for each case: the number of triangles, and then their edges. It starts with CENTRE if it has that."""
    table = np.zeros((2**14, 1 + 3 * MOST_TRIANGLES), np.uint8)
    for low in range(256):
        for joins in product(*[(0, 256 << face) for face in range(6) if is_ambiguous(low, face)]):
            case = low + sum(joins)
            cut = sorted(map(_triangles, _loops(case)), reverse=True)
            edges = [edge for triangles in cut for triangle in triangles for edge in triangle]
            table[case, : 1 + len(edges)] = len(edges) // 3, *edges
    return table


def _edge(a: int, b: int) -> int:
    return 4 * max(a, b) + (a ^ b).bit_length() - 1


def _loops(case: int) -> Iterator[tuple[int, ...]]:
    """The edges that each passes, anticlockwise as seen from the high side."""
    following: dict[int, int] = {}
    for face, corners in enumerate(FACES):
        low = [case >> corner & 1 for corner in corners]
        crossings = [i for i in range(4) if low[i - 1] != low[i]]
        edges = [_edge(corners[i - 1], corners[i]) for i in crossings]
        turn = -1 if case & 256 << face else 1  # Back around a high corner, or on around the low ones.
        following |= {edges[n]: edges[(n + turn) % len(edges)] for n, i in enumerate(crossings) if low[i]}
    while following:
        loop = [min(following)]
        while (edge := following.pop(loop[-1])) != loop[0]:
            loop.append(edge)
        yield tuple(loop)


def _triangles(loop: tuple[int, ...]) -> list[Triangle]:
    return _best_cut(loop) or [(CENTRE, loop[i - 1], loop[i]) for i in range(len(loop))]


@cache
def _best_cut(chain: tuple[int, ...]) -> list[Triangle] | None:
    """A polygon's triangles with the shortest diagonals, or None if a diagonal must lie in a face of the cell.

    The next cell could have that diagonal too, and then four triangles would meet there.
    """
    if len(chain) == 2:
        return []
    cuts = []
    for apex in range(1, len(chain) - 1):
        sides = chain[: apex + 1], chain[apex:]
        if not any(len(side) > 2 and _share_a_face(side[0], side[-1]) for side in sides):
            before, after = map(_best_cut, sides)
            if before is not None and after is not None:
                cuts.append([*before, (chain[0], chain[apex], chain[-1]), *after])
    return min(cuts, key=lambda cut: sum(_squared_length(a, c) for a, _, c in cut), default=None)


@cache
def _middle(edge: int) -> tuple[int, ...]:
    """In half cells."""
    corner, axis = divmod(edge, 4)
    return tuple(1 if d == axis else 2 * (corner >> d & 1) for d in range(3))


@cache
def _share_a_face(a: int, b: int) -> bool:
    return any(p == q != 1 for p, q in zip(_middle(a), _middle(b), strict=True))


@cache
def _squared_length(a: int, b: int) -> int:
    return sum((p - q) ** 2 for p, q in zip(_middle(a), _middle(b), strict=True))
