"""Measures a finished `cupynn fit sdf` against the closed mesh that it was fitted to.

Usage: python -m benchmarks.surface_quality MESH OUT_DIR

Prints one JSON object. Lengths are in the field's unit cube, where the mesh's longest side is 0.8.
"""

from __future__ import annotations

import json
import sys
from pathlib import Path

import numpy as np
import trimesh
from scipy.spatial import KDTree

import cupynn as cn

PROBES, FRESH_POINTS = 2**20, 100_000
_ROWS_A_CALL = 2**16


def is_inside(mesh: trimesh.Trimesh, points: np.ndarray) -> np.ndarray:
    """Exact: counts the faces that a ray along z leaves by, less those that it enters by."""
    points = points.astype(np.float64)
    columns, crossings = KDTree(points[:, :2], balanced_tree=False), np.zeros(len(points), int)
    for corners in np.asarray(mesh.triangles):
        low, high = corners[:, :2].min(axis=0), corners[:, :2].max(axis=0)
        near = np.array(columns.query_ball_point((low + high) / 2, 0.501 * (high - low).max(), p=np.inf), int)
        x, y, z = corners.T[:, :, None] - points[near].T[:, None]
        weights = x[[1, 2, 0]] * y[[2, 0, 1]] - x[[2, 0, 1]] * y[[1, 2, 0]]  # Barycentric, times the signed area.
        height = (weights * z).sum(axis=0)
        crossings[near] += (weights > 0).all(axis=0) & (height > 0)
        crossings[near] -= (weights < 0).all(axis=0) & (height < 0)
    return crossings != 0


def _value_and_slope(field: cn.Field, points: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    chunks = np.split(points.astype(np.float32), range(_ROWS_A_CALL, len(points), _ROWS_A_CALL))
    values, slopes = zip(*[[part.numpy() for part in field.value_and_grad(chunk)] for chunk in chunks], strict=True)
    return np.concatenate(values)[:, 0], np.concatenate(slopes)


def field_quality(field: cn.Field, mesh: trimesh.Trimesh, probes: int = PROBES) -> dict[str, float]:
    """`mesh` is in the field's unit cube."""
    points = np.random.default_rng(0).random((probes, 3), dtype=np.float32)
    inside, (value, slope) = is_inside(mesh, points), _value_and_slope(field, points)
    fresh, faces = trimesh.sample.sample_surface(mesh, min(FRESH_POINTS, probes), seed=1)[:2]
    on_surface, normals = _value_and_slope(field, fresh)
    cosine = (normals * mesh.face_normals[faces]).sum(1) / np.linalg.norm(normals, axis=1)
    figures = {
        "iou": ((value < 0) & inside).sum() / ((value < 0) | inside).sum(),
        "surface_error": abs(on_surface).mean(),
        "normal_degrees": np.degrees(np.arccos(np.clip(cosine, -1, 1))).mean(),
        "eikonal_error": abs(np.linalg.norm(slope, axis=1) - 1).mean(),
    }
    return {name: float(f"{figure:.5g}") for name, figure in figures.items()}


def measure(mesh: trimesh.Trimesh, folder: Path, probes: int = PROBES) -> dict[str, float]:
    """`mesh` is in the input's coordinates. Components, closedness and the Euler number are those of surface.ply."""
    field = cn.load(folder / "field.safetensors")
    transform = field.metadata["transform"]
    unit = trimesh.Trimesh((mesh.vertices - transform["offset"]) / transform["scale"], mesh.faces, process=False)
    surface = trimesh.load_mesh(folder / "surface.ply", process=False)
    return field_quality(field, unit, probes) | {
        "components": int(surface.body_count),
        "closed": bool(surface.is_watertight and surface.is_winding_consistent),
        "euler": int(surface.euler_number),
    }


if __name__ == "__main__":
    if len(sys.argv) != 3:
        sys.exit(__doc__)
    print(json.dumps(measure(trimesh.load_mesh(sys.argv[1]), Path(sys.argv[2]))))
