"""Reads meshes and point clouds with trimesh.

Given a file as it was saved, trimesh can return a wrong mesh without an error: for a byte-order mark, tabs, capitals,
OBJ's relative indices, or a text file that is cut off. So text goes to it in a plain form, with its length checked.
"""

from __future__ import annotations

import io
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from cupynn.apps.files import parsing, read_bytes, text_lines
from cupynn.apps.sdf.geometry import Cloud, Mesh
from cupynn.apps.sdf.xyz import NO_NORMALS, read_xyz
from cupynn.common.files import PathLike
from cupynn.common.text import decode

_STL_HEADER_BYTES, _STL_FACE_BYTES = 84, 50


def read_geometry(path: PathLike) -> Mesh | Cloud:
    data = read_bytes(path)
    suffix = Path(path).suffix.lower()
    if suffix not in _READERS:
        raise ValueError(f"expected a file name that ends in one of {', '.join(_READERS)}")
    return _READERS[suffix](data)


def _statements(data: bytes) -> list[str]:
    """The lines that are not blank, without comments, and with single spaces."""
    lines = (" ".join(line.partition("#")[0].split()) for line in text_lines(data))
    return [line for line in lines if line]


def _encode(lines: list[str]) -> bytes:
    return "\n".join([*lines, ""]).encode()


def _read_obj(data: bytes) -> Mesh:
    """Keeps positions and faces alone, since textures and materials would only split the mesh."""
    vertices: list[str] = []
    faces: list[str] = []
    for line in "\n".join(_statements(data)).replace("\\\n", " ").lower().split("\n"):
        if line.startswith("v "):
            words = line.split()
            if len(words) < 4:
                raise ValueError(f"vertex {len(vertices) + 1} has fewer than three coordinates: {line[:60]!r}")
            vertices.append(" ".join(words[:4]))
        elif line.startswith("f "):
            faces.append(_absolute_face(line, len(vertices)))
    if not faces:
        raise ValueError("the file has no faces; a point cloud must be a PLY or XYZ file with normals")
    return _load_mesh(_encode(vertices + faces), "obj")


def _absolute_face(line: str, vertices_so_far: int) -> str:
    """A negative index counts back from the face's own place in the file, where trimesh counts from the end."""
    corners = [corner.partition("/")[0] for corner in line.split()[1:]]
    if "-" in line:
        corners = [str(vertices_so_far + 1 - int(c[1:])) if c[:1] == "-" and c[1:].isdigit() else c for c in corners]
    if len(corners) < 3 or "0" in corners or not all(map(str.isdigit, corners)):
        raise ValueError(f"expected a face of three or more vertex numbers, counted from 1, got {line[:60]!r}")
    return "f " + " ".join(corners)


def _read_off(data: bytes) -> Mesh:
    text = "\n".join(_statements(data))
    header = re.match(r"(?:ST)?C?N?OFF\s*(\d+) (\d+).*\n?", text, re.IGNORECASE)
    if not header:
        raise ValueError("expected the word OFF, then the numbers of vertices and faces")
    rows = text[header.end() :].splitlines()
    _check_rows(len(rows), int(header[1]) + int(header[2]))
    return _load_mesh(_encode(["OFF", f"{header[1]} {header[2]} 0", *rows]), "off")


def _check_rows(found: int, promised: int) -> None:
    if found < promised:
        raise ValueError(f"the file is cut off: its header promises {promised:,} rows, and it has {found:,}")


def _read_stl(data: bytes) -> Mesh:
    start = decode(data[:4096]).rstrip("\0").lower()
    if "facet" in start and "\0" not in start:  # A binary file's header may hold any words too.
        return _read_text_stl(data)
    count = int.from_bytes(data[_STL_HEADER_BYTES - 4 : _STL_HEADER_BYTES], "little")
    size = _STL_HEADER_BYTES + count * _STL_FACE_BYTES
    if not count or size > len(data):
        raise ValueError("the file has no faces, is cut off, or is not an STL file")
    return _load_mesh(data[:size], "stl")  # With any bytes after the last face, trimesh would take it for text.


def _read_text_stl(data: bytes) -> Mesh:
    """Keeps the vertices alone, since trimesh also finds its keywords inside a solid's name."""
    lines = [line.lower() for line in _statements(data)]
    if not lines or not lines[-1].replace(" ", "").startswith("endsolid"):
        raise ValueError("the file is cut off: it does not end with `endsolid`")
    return _load_mesh(_encode(["solid", *(line for line in lines if line.startswith("vertex ")), "endsolid"]), "stl")


def _read_glb(data: bytes) -> Mesh:
    if required := re.search(rb'"extensionsRequired"\s*:\s*\[[^\]]*"(\w+_compression)"', data):
        raise ValueError(f"the mesh is compressed ({required[1].decode()}); export it without compression")
    return _load_mesh(data, "glb")


def _load_mesh(data: bytes, kind: str) -> Mesh:
    """Every instance of every mesh in the file's scene, in its place."""
    import trimesh

    vertices, faces, count = [], [], 0
    with parsing(kind.upper()):
        scene: Any = trimesh.load(io.BytesIO(data), kind, force="scene", process=False, skip_materials=True)
        for node in scene.graph.nodes_geometry:
            matrix, name = scene.graph[node]
            part = scene.geometry[name]
            if isinstance(part, trimesh.Trimesh) and len(part.faces):
                _check_indices(part.faces, len(part.vertices))
                mirrored = np.linalg.det(matrix[:3, :3]) < 0
                with np.errstate(invalid="ignore"):  # Coordinates that are not finite get a message of their own.
                    vertices.append(np.asarray(part.vertices) @ matrix[:3, :3].T + matrix[:3, 3])
                faces.append(count + np.asarray(part.faces)[:, :: -1 if mirrored else 1])
                count += len(part.vertices)
    if not faces:
        raise ValueError("the file has no faces")
    return Mesh(np.concatenate(vertices), np.concatenate(faces))


def _check_indices(faces: np.ndarray, count: int) -> None:
    if faces.min() < 0 or faces.max() >= count:
        raise ValueError(f"a face uses a vertex that is not among the file's {count:,}")


def _read_ply(data: bytes) -> Mesh | Cloud:
    from trimesh.exchange.ply import load_ply
    from trimesh.geometry import triangulate_quads

    plain = _plain_ply(data)
    with parsing("PLY"):
        loaded = load_ply(io.BytesIO(plain), fix_texture=False, skip_materials=True)
        points = np.asarray(loaded.get("vertices", ()), np.float64)
        normals = _ply_normals(loaded["metadata"]["_ply_raw"]["vertex"]) if len(points) else None
        faces = triangulate_quads(loaded.get("faces", ()))
    if not len(points):
        raise ValueError("the file has no points")
    if len(faces):
        _check_indices(faces, len(points))
        return Mesh(points, faces)
    if normals is None:
        raise ValueError(f"{NO_NORMALS} (the properties nx, ny and nz)")
    return Cloud(points, normals)


def _ply_normals(vertex: dict[str, Any]) -> np.ndarray | None:
    """From the element as it was parsed, since an older trimesh passes no normals on."""
    names = "nx", "ny", "nz"
    if not all(name in vertex["properties"] for name in names):
        return None
    return np.column_stack([vertex["data"][name] for name in names]).astype(np.float64)


def _plain_ply(data: bytes) -> bytes:
    binary = re.search(rb"^format binary.*?^end_header[ \r]*\n", data[:65536], re.DOTALL | re.MULTILINE)
    lines = _statements(data[: binary.end()] if binary else data)
    end = next((number for number, line in enumerate(lines, 1) if line.lower() == "end_header"), 0)
    if not end or lines[0].lower() != "ply":
        raise ValueError("expected a header from `ply` to `end_header`")
    header = [line.lower() for line in lines[:end] if not line.lower().startswith(("comment", "obj_info"))]
    header = [re.sub(r" normal_([xyz])$", r" n\1", line) for line in header]  # The Point Cloud Library's names.
    if binary:
        return _encode(header) + data[binary.end() :]
    _check_rows(len(lines) - end, sum(map(int, re.findall(r"^element \S+ (\d+)$", "\n".join(header), re.MULTILINE))))
    # Text may hold more digits than the type that it declares, and far from the origin they all count.
    return _encode([re.sub(r"^property float(32)? ", "property double ", line) for line in header] + lines[end:])


_READERS: dict[str, Callable[[bytes], Mesh | Cloud]] = {
    ".obj": _read_obj,
    ".ply": _read_ply,
    ".stl": _read_stl,
    ".off": _read_off,
    ".glb": _read_glb,
    **dict.fromkeys((".xyz", ".xyzn", ".pts", ".asc", ".csv", ".tsv", ".txt"), read_xyz),
}
