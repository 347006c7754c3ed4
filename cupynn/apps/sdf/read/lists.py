"""Reads OBJ and OFF, which list vertices and then polygons, a line for each.

trimesh cuts a concave polygon wrongly, and does not keep the corners from which to do better.
"""

from __future__ import annotations

import re
from array import array
from itertools import islice

import numpy as np

from cupynn.apps.files import check_size, plain_text
from cupynn.apps.sdf.geometry import Cloud, Mesh
from cupynn.apps.sdf.read.polygons import MOST_ITEMS, from_polygons
from cupynn.apps.sdf.read.text import statements


def read_obj(data: bytes) -> Mesh | Cloud:
    """A file without faces is a cloud."""
    points, sizes, corners = array("d"), array("q"), array("q")
    text = re.sub(r"\\[ \t]*\n(?!\s*[vVfF]\w?\s)", " ", plain_text(data))  # A folder's name may end in a backslash too.
    for words in statements(text):
        if words[0] == "v":
            _add_vector(points, words[1:], "vertex")
        elif words[0] == "f":
            try:
                face = [int(word.partition("/")[0]) for word in words[1:]]
                if len(face) < 3 or min(face) < 1:  # A negative number counts back from the face's place in the file.
                    face = [len(points) // 3 + 1 + corner if corner < 0 else corner for corner in face]
                    if len(face) < 3 or min(face) < 1:
                        raise ValueError
                corners.extend(face)
            except (ValueError, OverflowError):
                got = _shown(words)
                raise ValueError(
                    f"expected a face of three or more vertex numbers, counted from 1, got {got}"
                ) from None
            sizes.append(len(face))
        elif words[0] == "surf":
            raise ValueError("it has free-form surfaces; export it as a polygon mesh")
    if sizes:
        return from_polygons(_rows(points), np.asarray(sizes), np.asarray(corners) - 1)
    if not points:
        raise ValueError("the file has no faces and no points")
    normals = array("d")
    for words in statements(text):
        if words[0] == "vn":
            _add_vector(normals, words[1:], "normal")
    return Cloud(_rows(points), _rows(normals) if len(normals) == len(points) else None)


def read_off(data: bytes) -> Mesh | Cloud:
    rows = statements(plain_text(data))
    first = " ".join(next(rows, []))
    if first.endswith("off"):
        first += " " + " ".join(next(rows, []))
    header = re.match(r"(?:(?:st)?c?(n?)c?off ?)?(\d+) (\d+)( \d+)?$", first)
    if not header:
        raise ValueError(
            "expected the word OFF, then the numbers of vertices and faces, as text and in three dimensions"
        )
    vertices, faces = int(header[2]), int(header[3])
    check_size(max(vertices, faces), MOST_ITEMS, "vertices or faces")
    points, normals, sizes, corners = array("d"), array("d"), array("q"), array("q")
    for words in islice(rows, vertices):
        _add_vector(points, words, "vertex")
        if header[1] and not faces:
            _add_vector(normals, words[3:], "normal")
    for words in islice(rows, faces):  # A colour may follow the corners.
        try:
            size = int(words[0])
            if not 0 <= size < len(words):
                raise ValueError
            corners.extend(map(int, words[1 : 1 + size]))
        except (ValueError, OverflowError):
            expected = "a count and that many vertex numbers"
            raise ValueError(
                f"face {len(sizes) + 1} is cut off or damaged: expected {expected}, got {_shown(words)}"
            ) from None
        sizes.append(size)
    if (found := len(points) // 3 + len(sizes)) < vertices + faces:
        raise ValueError(f"the file is cut off: its header promises {vertices + faces:,} rows, and it has {found:,}")
    if sum(len(words) > 2 for words in rows) > int(header[4] or 0):
        raise ValueError(f"the file has more than the {vertices + faces:,} rows that its header promises")
    if not points:
        raise ValueError("the file has no points")
    if faces:
        return from_polygons(_rows(points), np.asarray(sizes), np.asarray(corners))
    return Cloud(_rows(points), _rows(normals) if normals else None)


def _add_vector(values: array[float], words: list[str], name: str) -> None:
    try:
        values.extend((float(words[0]), float(words[1]), float(words[2])))
    except IndexError:
        raise ValueError(f"{name} {len(values) // 3 + 1} has fewer than three coordinates: {_shown(words)}") from None
    except ValueError:
        raise ValueError(f"{name} {len(values) // 3 + 1}: expected three numbers, got {_shown(words)}") from None


def _rows(values: array[float]) -> np.ndarray:
    return np.asarray(values).reshape(-1, 3)


def _shown(words: list[str]) -> str:
    return repr(" ".join(words)[:60])
