"""Reads glTF and GLB with trimesh, after settling what it would pass over without a word."""

from __future__ import annotations

import json
import struct
import warnings
from pathlib import Path
from typing import Any
from urllib.parse import unquote, urlsplit

from cupynn.apps.files import blaming, check_size, parsing, read_bytes
from cupynn.apps.sdf.geometry import Cloud, Mesh
from cupynn.apps.sdf.read.polygons import MOST_ITEMS
from cupynn.apps.sdf.read.scenes import MOST_DEPTH, load_scene
from cupynn.common.text import decode

_ONE = {5120: 127, 5121: 255, 5122: 32767, 5123: 65535}  # What stands for 1 in each type of normalised integer.
_TRIANGLE_FAN = 6


def read_gltf(data: bytes, folder: Path) -> Mesh | Cloud:
    """`folder` has the files of its buffers."""
    with parsing("GLB or glTF"):
        document, blob = _unpacked(data)
        refusal = _unsupported(document)
        addresses = [buffer.get("uri", "") for buffer in document.get("buffers", [])]
    if refusal:
        raise ValueError(refusal)
    buffers = {}
    for number, address in enumerate(addresses):
        if not str(address).startswith("data:"):
            document["buffers"][number]["uri"] = name = f"{number}.bin"
            buffers[name] = _buffer(folder, str(address)) if address else blob
    with parsing("glTF"):
        _root(document)
        _dequantise(document)
        for unused in ("materials", "textures", "images", "extensionsRequired"):
            document.pop(unused, None)
    return load_scene(json.dumps(document).encode(), "gltf", resolver=buffers)


def _unpacked(data: bytes) -> tuple[dict[str, Any], bytes]:
    """The document, and a GLB's own buffer."""
    if not data.startswith(b"glTF"):
        return json.loads(decode(data)), b""
    version, total, length = struct.unpack_from("<3I", data, 4)
    if version != 2 or total > len(data):
        raise ValueError("it is cut off" if version == 2 else f"its version is {version}, not 2")
    return json.loads(data[20 : 20 + length].rstrip(b"\0")), data[28 + length : total]


def _unsupported(document: dict[str, Any]) -> str | None:
    for name in document.get("extensionsRequired", []):
        if name.endswith("_compression"):
            return f"the mesh is compressed ({name}); export it without compression"
    if not str(document.get("asset", {}).get("version", "2")).startswith("2"):
        return "it is not in version 2 of glTF"
    if "EXT_mesh_gpu_instancing" in document.get("extensionsUsed", []):
        return "it places meshes with EXT_mesh_gpu_instancing; export it without GPU instances"
    if any("skin" in node for node in document.get("nodes", [])):
        warnings.warn("a mesh is posed by a skeleton, which is left out; its base shape is fitted", stacklevel=2)
    for mesh in document.get("meshes", []):
        mesh["primitives"] = [part for part in mesh["primitives"] if "POSITION" in part["attributes"]]
        if any(mesh.get("weights", [])):
            warnings.warn("a mesh has morph weights, which are left out; its base shape is fitted", stacklevel=2)
        for part in mesh["primitives"]:
            part["attributes"] = {"POSITION": part["attributes"]["POSITION"]}
            part.pop("material", None)
            used = [part["attributes"]["POSITION"], *([part["indices"]] if "indices" in part else [])]
            if part.get("mode") == _TRIANGLE_FAN or any("sparse" in document["accessors"][index] for index in used):
                return "a mesh has triangle fans or sparse positions; export it as plain triangles"
    for accessor in document.get("accessors", []):
        check_size(accessor["count"], 3 * MOST_ITEMS, "values in one accessor")
    return None


def _buffer(folder: Path, address: str) -> bytes:
    if urlsplit(address).scheme or Path(unquote(address)).is_absolute():
        raise ValueError(f"its buffer {address[:80]!r} is not a path from the file's own folder")
    with blaming(f"its buffer {address}"):
        return read_bytes(folder / unquote(address))


def _root(document: dict[str, Any]) -> None:
    """Gives a document without a scene one that holds everything, and checks that the nodes form a shallow tree."""
    nodes = document.setdefault("nodes", [{"mesh": index} for index in range(len(document.get("meshes", [])))])
    children = [child for node in nodes for child in node.get("children", [])]
    if len(set(children)) < len(children):
        raise ValueError("a node has two parents")
    level = sorted(set(range(len(nodes))) - set(children))
    if not document.get("scenes"):
        document["scene"], document["scenes"] = 0, [{"nodes": level}]
    for _ in range(MOST_DEPTH):
        level = [child for index in level for child in nodes[index].get("children", [])]
    if level:
        raise ValueError(f"its nodes are nested more than {MOST_DEPTH} deep")
    for node in nodes:  # trimesh takes a node with a camera for nothing else, and one named "world" for its own root.
        node.pop("camera", None)
        node.pop("name", None)


def _dequantise(document: dict[str, Any]) -> None:
    """trimesh takes normalised integers as they are, so a mesh of them moves into a node that scales it."""
    nodes = document["nodes"]
    for node in [node for node in nodes if "mesh" in node]:
        parts = document["meshes"][node["mesh"]]["primitives"]
        positions = [document["accessors"][part["attributes"]["POSITION"]] for part in parts]
        ones = {_ONE.get(each["componentType"], 1) if each.get("normalized") else 1 for each in positions}
        if len(ones) > 1:
            raise ValueError("the parts of one mesh are quantised in different ways")
        if ones - {1}:
            node.setdefault("children", []).append(len(nodes))
            nodes.append({"mesh": node.pop("mesh"), "scale": [1 / ones.pop()] * 3})
