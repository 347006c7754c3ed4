"""Reads STL with trimesh and COLLADA with pycollada, and puts a scene's parts in their places."""

from __future__ import annotations

import io
import re
from collections.abc import Sequence
from functools import cache, reduce
from typing import Any

import numpy as np

from cupynn.apps.files import check_size, parsing, plain_text
from cupynn.apps.sdf.geometry import Cloud, Mesh
from cupynn.apps.sdf.read.polygons import MOST_ITEMS, check_indices, from_polygons
from cupynn.apps.sdf.read.text import statements
from cupynn.common.text import decode

MOST_DEPTH = 256  # Of nodes inside nodes.
_STL_HEADER_BYTES, _STL_FACE_BYTES = 84, 50


def read_stl(data: bytes) -> Mesh | Cloud:
    start = decode(data[:4096]).rstrip("\0").lower()
    if "facet" in start and "\0" not in start:  # A binary file's header may hold any words too.
        return load_scene(_plain_stl(data), "stl")
    count = int.from_bytes(data[_STL_HEADER_BYTES - 4 : _STL_HEADER_BYTES], "little")
    size = _STL_HEADER_BYTES + count * _STL_FACE_BYTES
    if not count or size > len(data):
        raise ValueError("the file has no faces, is cut off, or is not an STL file")
    if data[size:].strip(b"\0\x1a\r\n ")[_STL_FACE_BYTES // 2 :] and not (len(data) - size) % _STL_FACE_BYTES:
        found = (len(data) - _STL_HEADER_BYTES) // _STL_FACE_BYTES
        raise ValueError(f"its header promises {count:,} faces, but it has room for {found:,}; export it again")
    check_size(count, MOST_ITEMS, "triangles")
    return load_scene(data[:size], "stl")  # With any bytes after the last face, trimesh would take it for text.


def _plain_stl(data: bytes) -> bytes:
    """The vertices alone, since trimesh also finds its keywords inside a solid's name."""
    lines, last = ["solid"], []
    for last in statements(plain_text(data)):
        if last[0] == "vertex":
            lines.append(" ".join(last))
    if not "".join(last).startswith("endsolid"):
        raise ValueError("the file is cut off: it does not end with `endsolid`")
    return "\n".join([*lines, "endsolid\n"]).encode()


def load_scene(data: bytes, kind: str, **options: Any) -> Mesh | Cloud:
    """Every instance of every mesh in the file's scene; or, if it has none, of every cloud."""
    import trimesh

    with parsing(kind.upper()):
        scene: Any = trimesh.load(io.BytesIO(data), kind, force="scene", process=False, skip_materials=True, **options)
        placed = [(matrix, scene.geometry[name]) for matrix, name in map(scene.graph.get, scene.graph.nodes_geometry)]
    meshes = [
        (matrix, Mesh(np.asarray(part.vertices), np.asarray(part.faces)))
        for matrix, part in placed
        if isinstance(part, trimesh.Trimesh) and len(part.faces)
    ]
    clouds = [(matrix, np.asarray(part.vertices)) for matrix, part in placed if isinstance(part, trimesh.PointCloud)]
    if clouds and not meshes:
        check_size(sum(len(points) for _, points in clouds), MOST_ITEMS, "points")
        return Cloud(np.concatenate([_moved(matrix, points) for matrix, points in clouds]))
    return _joined(meshes)


def read_collada(data: bytes) -> Mesh:
    import collada

    meshes, positions = [], cache(_positions)
    with parsing("COLLADA"):
        document = collada.Collada(io.BytesIO(data), ignore=[collada.DaeError, *collada.DaeError.__subclasses__()])
        scene = document.scene or next(iter(document.scenes), None)
        _place_exactly(scene.nodes if scene else [])
        shapes = [*scene.objects("geometry")] if scene else []
        skins = [*scene.objects("controller")] if scene else []
        shapes += [skin.geometry for skin in skins if hasattr(skin, "geometry")]
        for shape in shapes:
            for part in shape.original.primitives:
                if len(part) and not isinstance(part, collada.lineset.LineSet):
                    corners = np.ravel(part.vertex_index).astype(np.intp)
                    sizes = np.asarray(getattr(part, "vcounts", np.full(len(corners) // 3, 3)), np.intp)
                    meshes.append(
                        (shape.matrix, from_polygons(positions(part.sources["VERTEX"][0][4]), sizes, corners))
                    )
    _check_complete(document, len(skins))
    return _joined(meshes)


def _numbers(element: Any) -> np.ndarray:
    """pycollada keeps only single precision, which cannot hold a building at its place on a map."""
    return np.array(element.text.split(), np.float64)


def _positions(source: Any) -> np.ndarray:
    """pycollada also takes no notice of an accessor's offset and stride."""
    accessor = source.xmlnode.find("{*}technique_common/{*}accessor")
    values = _numbers(source.xmlnode.find("{*}float_array"))[int(accessor.get("offset", 0)) :]
    return np.lib.stride_tricks.sliding_window_view(values, 3)[:: max(int(accessor.get("stride", 3)), 3)]


def _place_exactly(roots: Sequence[Any]) -> None:
    """Works out each node's matrix anew, in double precision."""
    from collada.scene import Node, NodeNode

    waiting, done = list(roots), set()
    while waiting:
        node = waiting.pop()
        if isinstance(node, NodeNode):
            waiting.append(node.node)
        elif isinstance(node, Node) and id(node) not in done:
            done.add(id(node))
            node.matrix = reduce(np.matmul, map(_matrix, node.transforms), np.eye(4))
            waiting += node.children


def _matrix(transform: Any) -> np.ndarray:
    from trimesh.transformations import rotation_matrix, translation_matrix

    kind, values = transform.xmlnode.tag.rpartition("}")[2], _numbers(transform.xmlnode)
    if kind == "rotate":  # Its axis may have any length.
        return rotation_matrix(np.radians(values[3]), values[:3]) if values[:3].any() else np.eye(4)
    if kind == "translate":
        return translation_matrix(values)
    return values.reshape(4, 4) if kind == "matrix" else transform.matrix


def _check_complete(document: Any, skins: int) -> None:
    """A broken material or light does not matter, but pycollada also leaves out the geometry that it cannot read."""

    def count(tag: str) -> int:
        return sum(1 for _ in document.xmlnode.iter(document.tag(tag)))

    lost = count("geometry") > len(document.geometries) or (count("instance_controller") and not skins)
    lost = lost or any(word in str(error).lower() for error in document.errors for word in ("geometry", "node"))
    if lost or count("ph"):
        causes = [error for error in document.errors if not re.search("effect|material", str(error), re.IGNORECASE)]
        cause = "a polygon has a hole" if count("ph") else str([*causes, "a controller"][0])[:200]
        raise ValueError(f"some of its geometry cannot be read ({cause}); export it as triangles")


def _moved(matrix: np.ndarray, points: np.ndarray) -> np.ndarray:
    with np.errstate(invalid="ignore"):  # Coordinates that are not finite get a message of their own.
        return points @ matrix[:3, :3].T + matrix[:3, 3]


def _joined(meshes: Sequence[tuple[np.ndarray, Mesh]]) -> Mesh:
    if not meshes:
        raise ValueError("the file has no faces")
    check_size(sum(len(mesh.faces) for _, mesh in meshes), MOST_ITEMS, "triangles")
    vertices, faces, count = [], [], 0
    for matrix, mesh in meshes:
        check_indices(mesh.faces, len(mesh.vertices))
        vertices.append(_moved(matrix, mesh.vertices))
        faces.append(count + mesh.faces[:, :: -1 if np.linalg.det(matrix[:3, :3]) < 0 else 1])
        count += len(mesh.vertices)
    return Mesh(np.concatenate(vertices), np.concatenate(faces))
