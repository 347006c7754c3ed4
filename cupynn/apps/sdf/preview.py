"""The picture of a surface fit: a shaded view, a slice through the distances, and the loss."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from cupynn.apps.figure import PANEL, preview
from cupynn.apps.sdf.geometry import Mesh
from cupynn.apps.sdf.shape import Shape, Transform
from cupynn.apps.sdf.winding import interpolate

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_TO_CAMERA = np.array([0.68, 0.45, -0.58])  # y is up.
_CLAY = np.array([0.86, 0.66, 0.48])
_LIGHTS = (((-0.45, 0.65, 0.6), (0.80, 0.76, 0.70)), ((0.8, -0.1, 0.4), (0.10, 0.13, 0.20)))  # In the camera's axes.
_MOST_MARCHES = 96


def write_preview(
    path: Path, volume: np.ndarray, mesh: Mesh, shape: Shape, losses: Sequence[tuple[int, float]]
) -> None:
    """`mesh` is the zero set of `volume`, in the unit cube. A room is drawn as seen from outside."""
    with preview(path, 2, losses) as (view, section):
        view.set_title("Surface" if len(mesh.faces) else "No surface")
        view.set_axis_off()
        if len(mesh.faces):
            view.imshow(render(-volume if shape.is_hollow else volume, mesh.vertices), interpolation="none")
        _draw_slice(section, volume, shape.transform)


def render(volume: np.ndarray, vertices: np.ndarray) -> np.ndarray:
    """An orthographic view that just holds `vertices`, by sphere tracing. The alpha smooths its outline."""
    back = _unit(_TO_CAMERA)
    right = _unit(np.cross([0, 1, 0], back))
    camera = np.array([right, np.cross(back, right), back])
    seen = vertices @ camera.T
    low, high = seen.min(axis=0), seen.max(axis=0)
    pixel = 1.06 * (high - low)[:2].max() / PANEL
    rows, columns = np.indices((PANEL, PANEL)).reshape(2, -1) - (PANEL - 1) / 2
    origins = np.column_stack([columns * pixel, -rows * pixel, np.full(PANEL**2, high[2])])
    origins = (origins + [*(low + high)[:2] / 2, 0]) @ camera
    points, gaps = _trace(volume, origins, -back, (vertices.min(axis=0), vertices.max(axis=0)), pixel)
    picture = np.ones((PANEL**2, 4))
    picture[:, 3] = np.clip(1.25 - gaps / pixel, 0, 1)
    covered = picture[:, 3] > 0
    picture[covered, :3] = _shade(volume, points[covered], camera)
    return picture.reshape(PANEL, PANEL, 4)


def _unit(vectors: np.ndarray) -> np.ndarray:
    return vectors / np.maximum(np.linalg.norm(vectors, axis=-1, keepdims=True), 1e-12)


def _trace(
    volume: np.ndarray, origins: np.ndarray, direction: np.ndarray, box: tuple[np.ndarray, np.ndarray], pixel: float
) -> tuple[np.ndarray, np.ndarray]:
    """For each ray, its closest point to the surface, and the distance there."""
    walls = (box[0] - 2 * pixel - origins) / direction, (box[1] + 2 * pixel - origins) / direction
    depth, leave = np.minimum(*walls).max(axis=1), np.maximum(*walls).min(axis=1)
    best, gaps = depth.copy(), np.full(len(origins), np.inf)
    rays = np.flatnonzero(depth < leave)
    for _ in range(_MOST_MARCHES):
        distance = interpolate(volume, origins[rays] + depth[rays, None] * direction)
        closer = distance < gaps[rays]
        best[rays[closer]], gaps[rays[closer]] = depth[rays[closer]], distance[closer]
        depth[rays] += np.maximum(distance, pixel)
        rays = rays[(distance > pixel / 4) & (depth[rays] < leave[rays])]
    return origins + best[:, None] * direction, gaps


def _shade(volume: np.ndarray, points: np.ndarray, camera: np.ndarray) -> np.ndarray:
    nudges = np.eye(3) * 0.75 / len(volume)
    slopes = [interpolate(volume, points + nudge) - interpolate(volume, points - nudge) for nudge in nudges]
    normals = _unit(np.column_stack(slopes))
    # Where the distance grows more slowly than the way walked along the normal, something blocks the sky.
    room = [interpolate(volume, points + reach * normals) / reach for reach in (0.02, 0.06)]
    openness = np.clip(np.mean(room, axis=0), 0, 1)[:, None]
    normals = normals @ camera.T
    light = (0.2 + 0.1 * normals[:, 1:2]) * openness
    for direction, colour in _LIGHTS:
        light = light + np.maximum(normals @ _unit(np.array(direction)), 0)[:, None] * colour * (0.4 + 0.6 * openness)
    halfway = _unit(_unit(np.array(_LIGHTS[0][0])) + [0, 0, 1])
    gloss = 0.15 * np.maximum(normals @ halfway, 0)[:, None] ** 40
    return np.clip(_CLAY**2.2 * light + gloss, 0, 1) ** (1 / 2.2)


def _draw_slice(axes: Axes, volume: np.ndarray, transform: Transform) -> None:
    """Through the centre, across the axis that shows most of the inside, in the input's units."""
    middle = len(volume) // 2
    planes = [volume[middle], volume[:, middle], volume[:, :, middle]]
    normal = int(np.argmax([np.count_nonzero(plane < 0) for plane in planes]))
    # y stays up where it is in the plane.
    (across, up), plane = [((2, 1), planes[0]), ((0, 2), planes[1].T), ((0, 1), planes[2].T)][normal]
    ticks = transform.to_input(np.linspace(0, 1, len(volume))[:, None])
    x, y, step = ticks[:, across], ticks[:, up], 0.025
    axes.imshow(plane, "RdBu", vmin=-0.4, vmax=0.4, origin="lower", extent=(x[0], x[-1], y[0], y[-1]))
    levels = np.arange(-24, 40)
    axes.contour(x, y, plane, step * levels, colors="k", linestyles="-", linewidths=np.where(levels, 0.35, 1.6))
    title = f"Distance at {'xyz'[normal]} = {ticks[middle, normal]:.6g}, contours {step * transform.scale:.3g} apart"
    axes.set(title=title, xlabel="xyz"[across], ylabel="xyz"[up])
    axes.locator_params(nbins=5)
