"""The fitted surface as a mesh with colours."""

from __future__ import annotations

import warnings
from pathlib import Path
from typing import Any

import numpy as np

import cupynn as cn
from cupynn import render
from cupynn.apps.neus.model import Surface, lengths
from cupynn.apps.neus.training import SurfaceTraining
from cupynn.apps.sdf.geometry import Mesh
from cupynn.apps.sdf.surface import components, topology, write_ply
from cupynn.apps.volume.drawing import in_bytes
from cupynn.runtime.device import Gpu

SURFACE = "surface.ply"
GPU_RESOLUTION, CPU_RESOLUTION = 512, 128
SIGHT_BATCHES = 32  # Of rays, that look for the pieces.
LEAST_SEEN = 5e-4  # Of the rays that hit the surface. A piece with fewer is a speck.
_ROWS = 2**16


def write_surface(folder: Path, training: SurfaceTraining) -> dict[str, Any]:
    """Returns the mesh's figures."""
    surface = training.surface
    resolution = GPU_RESOLUTION if isinstance(surface.device, Gpu) else CPU_RESOLUTION
    mesh = seen_surface(training, resolution)
    if not len(mesh.faces):
        warnings.warn(
            f"the fit ended with no surface, so {SURFACE} is empty. It may need more steps, or the poses may be wrong",
            stacklevel=4,
        )
    colours = _colours(surface, mesh.vertices, training.photos.cameras.poses[:, :3, 3].astype("float32"))
    vertices = (mesh.vertices - 0.5) * surface.space.side + surface.space.centre
    write_ply(folder / SURFACE, Mesh(vertices, mesh.faces), colours)
    return {
        "background": training.background is not None,
        "blur": float(surface.blur[0]) * surface.space.side,
    } | topology(mesh)


def seen_surface(training: SurfaceTraining, resolution: int) -> Mesh:
    """In the unit cube. No photograph says anything of a hollow inside the object, or of a piece out of sight."""
    from scipy.spatial import KDTree

    vertices, faces = cn.extract_mesh(training.surface.distance, resolution=resolution, device=training.surface.device)
    mesh, hits = Mesh(vertices.astype(np.float64), faces), _hits(training)
    if not (len(faces) and len(hits)):
        return Mesh(mesh.vertices[:0], faces[:0])
    piece = components(mesh)
    nearest = KDTree(vertices, balanced_tree=False).query(hits, workers=-1)[1]
    is_kept = (np.bincount(piece[nearest], minlength=piece.max() + 1) > LEAST_SEEN * len(hits))[piece]
    return Mesh(mesh.vertices[is_kept], (np.cumsum(is_kept) - 1)[faces[is_kept[faces[:, 0]]]])


def _hits(training: SurfaceTraining) -> np.ndarray:
    """The points where some of the photographs' rays first come inside."""
    found = []
    for _ in range(SIGHT_BATCHES):
        rays = training.photos.sample(max(training.recipe.batch_size // 64, 16))[0]
        samples = training.samples(rays)
        is_inside = training.surface.distance(samples.positions) < 0
        picture = render.composite(samples, samples.positions, alpha=is_inside.astype("float32"))
        found.append(picture.values.numpy()[picture.opacity.numpy()[:, 0] > 0.5])
    return np.concatenate(found)


def _colours(surface: Surface, vertices: np.ndarray, eyes: cn.Array) -> np.ndarray:
    """Each vertex is seen from the camera that faces it best, since the colour field knows no other directions."""
    result = np.empty((len(vertices), 3), np.uint8)
    bearings = (eyes - 0.5) / lengths(eyes - 0.5)[:, None]
    for first in range(0, len(vertices), _ROWS):
        points = cn.asarray(vertices[first : first + _ROWS], "float32", surface.device)
        features, gradient = surface.parts["distance"].value_and_grad(points)
        sights = points - eyes[cn.argmax(gradient @ bearings.T, axis=1)]
        normals, directions = (each / lengths(each)[:, None] for each in (gradient, sights))
        inputs = cn.concat([features, normals, surface.encoded(directions)], axis=1)
        result[first : first + _ROWS] = in_bytes(surface.parts["colour"](inputs))
    return result
