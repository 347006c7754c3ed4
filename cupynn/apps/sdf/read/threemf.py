"""Reads 3MF with trimesh, which passes over a part that it cannot find. So the triangles are counted first."""

from __future__ import annotations

import io
import zipfile
from collections import Counter, defaultdict
from xml.parsers import expat

from cupynn.apps.files import MOST_BYTES, check_size, parsing
from cupynn.apps.sdf.geometry import Cloud, Mesh
from cupynn.apps.sdf.read.polygons import MOST_ITEMS
from cupynn.apps.sdf.read.scenes import MOST_DEPTH, load_scene

_MOST_INSTANCES = 2**16
_Key = tuple[str, str]  # A model's file in the archive, and an object's id in that.
_BUILD = "", ""


def read_3mf(data: bytes) -> Mesh | Cloud:
    with parsing("3MF"), zipfile.ZipFile(io.BytesIO(data)) as archive:
        check_size(sum(member.file_size for member in archive.infolist()), MOST_BYTES, "bytes once unpacked")
        expected = _count_triangles(archive)
    check_size(expected, MOST_ITEMS, "triangles")
    try:
        mesh = load_scene(data, "3mf")
    except ValueError as error:
        if not expected or "no faces" not in str(error):
            raise
        mesh = None
    if not isinstance(mesh, Mesh) or len(mesh.faces) < expected:
        raise ValueError("trimesh cannot find all of its parts; upgrade trimesh, or save the model as one object")
    return mesh


def _count_triangles(archive: zipfile.ZipFile) -> int:
    """Of all that is to be built."""
    triangles: Counter[_Key] = Counter()
    parts: dict[_Key, list[_Key]] = defaultdict(list)
    owner = _BUILD

    def visit(tag: str, attributes: dict[str, str]) -> None:
        nonlocal owner
        tag = tag.rpartition(":")[2]
        if tag == "triangle":
            triangles[owner] += 1
        elif tag == "object":
            owner = name.lower(), attributes["id"]
        elif tag in ("item", "component"):
            path = next((value for key, value in attributes.items() if key.endswith(":path")), name)
            parts[_BUILD if tag == "item" else owner].append((path.strip("/").lower(), attributes["objectid"]))

    for name in archive.namelist():
        if name.lower().endswith(".model"):
            parser = expat.ParserCreate()
            parser.StartElementHandler = visit
            with archive.open(name) as file:
                parser.ParseFile(file)
    level, total, instances = [_BUILD], 0, 0
    for _ in range(MOST_DEPTH + 1):
        instances += sum(len(parts[key]) for key in level)
        check_size(instances, _MOST_INSTANCES, "or more parts")
        level = [part for key in level for part in parts[key]]
        total += sum(triangles[key] for key in level)
    if level:
        raise ValueError(f"its components are nested more than {MOST_DEPTH} deep")
    return total
