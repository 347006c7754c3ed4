"""Where cameras stand, where they look, and where points fall in their pictures."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from cupynn.apps.scene.frames import Frame


def positions(frames: Sequence[Frame]) -> np.ndarray:
    return np.array([frame.pose[:, 3] for frame in frames])


def directions(frames: Sequence[Frame]) -> np.ndarray:
    return np.array([-frame.pose[:, 2] for frame in frames])


def distances(points: np.ndarray, centre: np.ndarray) -> np.ndarray:
    return np.linalg.norm(points - centre, axis=-1)


def spread(points: np.ndarray) -> float:
    """The root of the mean squared distance from the mean."""
    return float(np.sqrt(points.var(axis=0).sum()))


def unit(vectors: np.ndarray) -> np.ndarray:
    return vectors / np.maximum(np.linalg.norm(vectors, axis=-1, keepdims=True), np.finfo(vectors.dtype).tiny)


def looking(position: np.ndarray, direction: np.ndarray, up: np.ndarray) -> np.ndarray:
    """A pose. If `direction` is along `up`, any roll will do."""
    back = -unit(direction)
    right = np.cross(up, back)
    right = unit(right if np.linalg.norm(right) > 1e-9 else np.cross(np.eye(3)[abs(back).argmin()], back))
    return np.column_stack([right, np.cross(back, right), back, position])


def project(frame: Frame, points: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """For (..., 3) points: their fractions of the width and of the height, and their depths.

    The fractions are NaN behind the camera, and so far to the side that the lens's polynomial turns back.
    """
    x, y, back = np.tensordot(frame.pose[:, :3].T, points - frame.pose[:, 3], (1, -1))
    with np.errstate(all="ignore"):
        scale = np.where(back < 0, -1 / back, np.nan)
        x, y = x * scale, -y * scale
        if frame.fisheye or any(frame.distortion):
            x, y = _distorted(frame, x, y)
    return frame.focal[0] * x + frame.centre[0], frame.focal[1] * y + frame.centre[1], -back


def _distorted(frame: Frame, x: np.ndarray, y: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    k1, k2, k3, k4, p1, p2 = frame.distortion
    if frame.fisheye:
        radius = np.maximum(np.hypot(x, y), 1e-12)
        x, y = np.arctan(radius) / radius * np.array([x, y])
    q = x * x + y * y
    turns = [root.real for root in np.roots([9 * k4, 7 * k3, 5 * k2, 3 * k1, 1]) if not root.imag and root.real > 0]
    factor = np.where(q < min(turns, default=np.inf), np.polyval([k4, k3, k2, k1, 1], q), np.nan)
    return x * factor + 2 * p1 * x * y + p2 * (q + 2 * x * x), y * factor + 2 * p2 * x * y + p1 * (q + 2 * y * y)


def sees(frame: Frame, points: np.ndarray) -> np.ndarray:
    across, down, _ = project(frame, points)
    return (abs(across - 0.5) < 0.5) & (abs(down - 0.5) < 0.5)


def unlikeness(frames: Sequence[Frame], index: int) -> np.ndarray:
    """Roughly by which angle each view differs from one, if what they see is a few times the cameras' spread away."""
    places, axes = positions(frames), directions(frames)
    return distances(axes, axes[index]) + distances(places, places[index]) / (4 * spread(places))


def varied(frames: Sequence[Frame], count: int) -> list[int]:
    """The indices of up to `count` views, each the least like those before it."""
    chosen, nearest = [0], unlikeness(frames, 0)
    while len(chosen) < count and nearest.max() > 0:
        chosen.append(int(np.argmax(nearest >= nearest.max() * (1 - 1e-6))))  # Rounding must not decide a tie.
        nearest = np.minimum(nearest, unlikeness(frames, chosen[-1]))
    return chosen
