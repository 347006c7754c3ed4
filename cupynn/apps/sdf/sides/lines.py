"""Samples a mesh where straight lines cross it.

Along a line, counting the faces that it enters and leaves by says exactly what is inside, however thin that is. Its
first and last crossings are the ones that can be seen from outside.
"""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from cupynn.apps.sdf.geometry import Mesh, dot, spans, unit

TOUCHING = 1e-4  # Parallel faces that are closer than this are in one place.
_DIRECTIONS = 24
_GRAZING = 0.15  # A crossing at a smaller cosine is counted, but cannot tell touching faces from a curved one.
_FACES_AT_ONCE = 2**14
_CLOSEST = 3e-4  # Between lines. A long face is met by every row of them, however little area it has.


@dataclass(frozen=True)
class Crossings:
    """In order along each line. Those in one place share a `stop`."""

    points: np.ndarray
    normals: np.ndarray
    faces: np.ndarray
    line: np.ndarray
    stop: np.ndarray
    entering: np.ndarray  # Whether the line comes from the face's front.
    steep: np.ndarray  # Whether the crossing is fit to be a sample.
    area: float  # That each one stands for.

    def counts(self, sides: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The winding number before and after each crossing, and at its line's end, where a hole can leave some.

        A side is 1 for a face as it is, -1 for one turned over, and 0 for one that is left out.
        """
        steps = np.where(self.entering, sides, -sides)
        by_stop, by_line = np.bincount(self.stop, steps), np.bincount(self.line, steps)
        after = np.cumsum(by_stop)[self.stop] - (np.cumsum(by_line) - by_line)[self.line]
        return after - by_stop[self.stop], after, by_line[self.line]

    def seen(self) -> tuple[np.ndarray, np.ndarray]:
        """Whether nothing hides the front of each crossing along its line, and likewise its back."""
        starts = np.flatnonzero(np.diff(self.line, prepend=-1))
        first, last = (self.stop == self.stop[ends][self.line] for ends in (starts, np.roll(starts, -1) - 1))
        return np.where(self.entering, first, last), np.where(self.entering, last, first)


def cross(mesh: Mesh, vectors: np.ndarray, count: int, rng: np.random.Generator) -> Crossings:
    """About `count` crossings, spread evenly by area. `vectors` are the faces' normals, times their areas."""
    area = float(np.sqrt(dot(vectors, vectors)).sum())
    spacing = max(np.sqrt(_DIRECTIONS * area / (2 * count)), _CLOSEST)
    vertices, corners, found = np.ascontiguousarray(mesh.vertices.T), np.ascontiguousarray(mesh.faces.T), []
    for number, direction in enumerate(_directions()):
        across = unit(np.cross(direction, rng.normal(size=3)))
        frame = np.array([across, np.cross(direction, across), direction])
        shift = rng.random(3)
        faces, places = _pierce(frame / spacing @ vertices + shift[:, None], corners)
        order = np.lexsort(places[::-1])
        faces, places = faces[order], places[:, order]
        is_new = np.diff(places[:2], prepend=np.inf).any(axis=0)
        found.append((faces, (places.T - shift) * spacing @ frame, is_new, np.full(len(faces), number)))
    faces, points, is_new, numbers = (np.concatenate(column) for column in zip(*found, strict=True))
    if len(faces) < 100:
        raise ValueError("the input has no surface: its faces have next to no area for their length")
    normals = unit(vectors[faces])
    cosines = dot(normals, _directions()[numbers])
    gaps = abs(dot(np.diff(points, axis=0, prepend=0), normals))
    apart = is_new | (gaps > TOUCHING) | (abs(dot(normals, np.roll(normals, 1, axis=0))) < 0.99)
    steep = abs(cosines) > _GRAZING
    line, stop = np.cumsum(is_new) - 1, np.cumsum(apart) - 1
    return Crossings(points, normals, faces, line, stop, cosines < 0, steep, area / max(int(steep.sum()), 1))


def _directions() -> np.ndarray:
    """A spiral over half of the sphere."""
    heights, angles = (np.arange(_DIRECTIONS) + 0.5) / _DIRECTIONS, np.pi * (3 - 5**0.5) * np.arange(_DIRECTIONS)
    return np.column_stack(
        [np.sqrt(1 - heights**2) * np.cos(angles), np.sqrt(1 - heights**2) * np.sin(angles), heights]
    )


def _pierce(vertices: np.ndarray, faces: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The faces that lines along z through whole x and y cross, and where. All but the first result are (3, N)."""
    columns, rows = np.ceil(vertices[:2]).astype(np.int32)
    # Most faces of a fine mesh lie between two rows of lines, or between two columns. One number tells both.
    a, b, c = ((columns << 16) | (rows & 0xFFFF)).take(faces)
    differences = (a ^ b) | (a ^ c)
    candidates = np.flatnonzero((differences >> 16 != 0) & (differences & 0xFFFF != 0))
    found = []
    for chosen in np.split(candidates, range(_FACES_AT_ONCE, len(candidates), _FACES_AT_ONCE)):
        corners = faces[:, chosen].T
        ranked: np.ndarray = np.take_along_axis(corners, np.argsort(vertices[1, corners], axis=1), axis=1).T
        # Each row of lines meets a face in a stretch, from its longest edge to one of the other two.
        face, row = spans(rows[ranked[2]] - rows[ranked[0]])
        low, middle, high = (ranks[face] for ranks in ranked)
        y = rows[low] + row
        below = y < rows[middle]
        start = _along(vertices, low, high, y)
        end = _along(vertices, np.where(below, low, middle), np.where(below, middle, high), y)
        left, right = np.ceil(np.minimum(start[0], end[0])), np.ceil(np.maximum(start[0], end[0]))
        stretch, column = spans((right - left).astype(np.intp))
        x, start, end = left[stretch] + column, start.take(stretch, axis=1), end.take(stretch, axis=1)
        z = start[2] + (x - start[0]) / (end[0] - start[0]) * (end[2] - start[2])
        found.append((chosen[face[stretch]], np.stack([x, y[stretch], z])))
    return np.concatenate([hit for hit, _ in found]), np.concatenate([places for _, places in found], axis=1)


def _along(vertices: np.ndarray, low: np.ndarray, high: np.ndarray, y: np.ndarray) -> np.ndarray:
    """Both faces at an edge get the very same point, so that no line slips between them."""
    start, end = vertices.take(low, axis=1), vertices.take(high, axis=1)
    return start + (y - start[1]) / (end[1] - start[1]) * (end - start)
