"""Reads the formats of scanners: PCD with pypcd4, and LAS and LAZ with laspy."""

from __future__ import annotations

import io
import re

import numpy as np

from cupynn.apps.files import check_size, optional_library, parsing, plain_text
from cupynn.apps.sdf.geometry import Cloud
from cupynn.apps.sdf.read.polygons import MOST_ITEMS
from cupynn.apps.sdf.read.text import statements

_NOISE = 7, 18  # Classes of LAS points.


def read_pcd(data: bytes) -> Cloud:
    library = optional_library("pypcd4", "PCD")
    binary = re.search(rb"^DATA binary\w*[ \r]*\n", data[:65536], re.MULTILINE)
    rows, header = statements(plain_text(data[: binary.end()] if binary else data)), {}
    for key, *values in rows:
        header[key] = values
        if key == "data":
            break
    if not {"fields", "size", "type", "points", "data"} <= set(header):
        raise ValueError("expected a header with the lines FIELDS, SIZE, TYPE, POINTS and DATA")
    with parsing("PCD"):
        promised = int(header["points"][0])
    check_size(promised, MOST_ITEMS, "points")
    # pypcd4 takes only version 0.7, with single spaces. Text is read as doubles, so that all its digits count.
    ones = ["1"] * len(header["fields"])
    header = {"count": ones, "width": header["points"], **header, "version": ["0.7"]}
    header["type"] = [kind.upper() if binary else "F" for kind in header["type"]]
    header["size"] = header["size"] if binary else ["8"] * len(ones)
    keys = "version", "fields", "size", "type", "count", "width", "points", "data"
    plain = "".join(f"{key.upper()} {' '.join(header[key])}\n" for key in keys).encode()
    body = data[binary.end() :] if binary else "\n".join(map(" ".join, rows)).encode()
    with parsing("PCD"):
        table = np.atleast_1d(library.PointCloud.from_fileobj(io.BytesIO(plain + body)).pc_data)
    if len(table) != promised:
        raise ValueError(
            f"the file is cut off or damaged: its header promises {promised:,} points, and it has {len(table):,}"
        )

    def vectors(prefix: str) -> np.ndarray | None:
        names = [prefix + axis for axis in "xyz"]
        if not set(names) <= set(header["fields"]):
            return None
        with np.errstate(invalid="ignore"):
            return np.stack([table[name] for name in names], axis=1, dtype=np.float64)

    points, normals = vectors(""), vectors("normal_" if "normal_x" in header["fields"] else "n")
    if points is None:
        raise ValueError("the file has no points: expected the fields x, y and z")
    return _only(Cloud(points, normals), ~np.isnan(points).any(axis=1))  # NaN marks a pixel that saw nothing.


def read_las(data: bytes) -> Cloud:
    """Points that the file marks as noise or as withheld are left out."""
    import laspy

    with parsing("LAS"):
        header = laspy.LasHeader.read_from(io.BytesIO(data))
    check_size(header.point_count, MOST_ITEMS, "points")
    if header.are_points_compressed:
        optional_library("lazrs", "LAZ")
    elif header.offset_to_point_data + header.point_count * header.point_format.size > len(data):
        raise ValueError(f"the file is cut off: its header promises {header.point_count:,} points")
    with parsing("LAS"):
        scan = laspy.read(io.BytesIO(data))
    extras = {re.sub(r"[\W_]|ormal", "", name.lower()): name for name in scan.point_format.extra_dimension_names}
    names = [extras[key] for key in ("nx", "ny", "nz") if key in extras]
    normals = np.column_stack([np.asarray(scan[name], np.float64) for name in names]) if len(names) == 3 else None
    wanted = ~np.isin(np.asarray(scan.classification), _NOISE) & ~np.asarray(scan.withheld, bool)
    return _only(Cloud(np.column_stack([scan.x, scan.y, scan.z]), normals), wanted)


def _only(cloud: Cloud, chosen: np.ndarray) -> Cloud:
    if not chosen.any():
        raise ValueError("the file has no points")
    return (
        cloud if chosen.all() else Cloud(cloud.points[chosen], None if cloud.normals is None else cloud.normals[chosen])
    )
