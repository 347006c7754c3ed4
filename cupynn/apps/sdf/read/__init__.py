"""Reads a mesh or a point cloud, in the format that its file's suffix names."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from pathlib import Path

from cupynn.apps.files import read_bytes
from cupynn.apps.sdf.geometry import Cloud, Mesh
from cupynn.apps.sdf.read.gltf import read_gltf
from cupynn.apps.sdf.read.lists import read_obj, read_off
from cupynn.apps.sdf.read.ply import read_ply
from cupynn.apps.sdf.read.scans import read_las, read_pcd
from cupynn.apps.sdf.read.scenes import read_collada, read_stl
from cupynn.apps.sdf.read.table import read_table
from cupynn.apps.sdf.read.threemf import read_3mf
from cupynn.common.files import PathLike


def read_geometry(path: PathLike) -> Mesh | Cloud:
    readers: dict[str, Callable[[bytes], Mesh | Cloud]] = {
        ".obj": read_obj,
        ".ply": read_ply,
        ".stl": read_stl,
        ".off": read_off,
        **dict.fromkeys((".glb", ".gltf"), partial(read_gltf, folder=Path(path).parent)),
        ".3mf": read_3mf,
        ".dae": read_collada,
        ".pcd": read_pcd,
        **dict.fromkeys((".las", ".laz"), read_las),
        **dict.fromkeys((".xyz", ".xyzn", ".xyzrgb", ".pts", ".asc", ".csv", ".tsv", ".txt"), read_table),
    }
    data, suffix = read_bytes(path), Path(path).suffix.lower()
    if suffix not in readers:
        raise ValueError(f"expected a file name that ends in one of {', '.join(readers)}")
    return readers[suffix](data)
