"""The built-in scene: toys on a plate, drawn by ray casting. Arrays of vectors and of colours are (3, n)."""

from __future__ import annotations

import math
from functools import partial

import numpy as np

from cupynn.apps.scene.frames import Frame, Scene, Size
from cupynn.apps.scene.geometry import looking, unit
from cupynn.apps.scene.solids import Solid, dot, vector

_FOCAL = 1.45
_DISTANCE = 4.0
_CHUNK = 1 << 14  # Rays whose arrays fit in the cache.
_SUN = unit(np.float32([0.25, -0.65, 0.8]))[:, None]
_CREAM, _NAVY, _TEAL = vector(0.85, 0.8, 0.68), vector(0.02, 0.05, 0.16), vector(0.01, 0.42, 0.42)
_CORAL, _GOLD, _BLUE = vector(0.85, 0.1, 0.06), vector(0.95, 0.52, 0.03), vector(0.04, 0.2, 0.75)


def built_in_scene(size: int, views: int) -> Scene:
    """`views` square pictures to train on, and an eighth as many to test. Each is drawn when it is loaded. z is up."""
    tests = max(2, views // 8)
    heights = 0.05 + 0.9 * (np.arange(views) + 0.5) / views
    train = [_frame(f"train_{i:03}", size, i * math.pi * (3 - math.sqrt(5)), z) for i, z in enumerate(heights)]
    return Scene(train, [_frame(f"test_{i:03}", size, 2 * math.pi * i / tests - 1.75, 0.47) for i in range(tests)])


def _frame(name: str, size: int, azimuth: float, height: float) -> Frame:
    level = math.sqrt(1 - height**2)
    back = np.array([level * math.cos(azimuth), level * math.sin(azimuth), height])
    pose = looking(_DISTANCE * back + [0, 0, 0.15], -back, np.array([0.0, 0.0, 1.0]))
    return Frame(name, pose, (size, size), (_FOCAL, _FOCAL), picture=partial(_draw, pose))


def _mix(first: np.ndarray, second: np.ndarray, signal: np.ndarray) -> np.ndarray:
    """`second` where the signal is positive, with a soft edge."""
    return first + (second - first) * np.clip(0.5 + signal, 0, 1)


def _plate(p: np.ndarray) -> np.ndarray:
    tiles = _mix(_CREAM, vector(0.3, 0.42, 0.5), 9 * np.sin(4 * math.pi * p[0]) * np.sin(4 * math.pi * p[1]))
    radius = np.hypot(p[0], p[1])
    return _mix(_mix(tiles, _GOLD, 150 * (radius - 0.89)), _NAVY, 150 * (radius - 0.92))


def _swirl(p: np.ndarray) -> np.ndarray:
    return _mix(_CORAL, _CREAM, 6 * (np.sin(6 * np.arctan2(p[1], p[0]) + 7 * p[2]) - 0.35))


def _die(p: np.ndarray) -> np.ndarray:
    from_middle = np.sqrt(np.maximum(dot(p, p) - 1, 0))  # Of the face.
    return _mix(_mix(_TEAL, _CREAM, 25 * (0.68 - from_middle)), _NAVY, 25 * (0.17 - abs(from_middle - 0.34)))


def _tower(p: np.ndarray) -> np.ndarray:
    return _mix(_BLUE, _CREAM, 5 * (np.sin(13 * p[2] + np.sin(5 * np.arctan2(p[1], p[0]))) - 0.4))


def _ball(x: float, y: float, base: float, radius: float, colour: np.ndarray) -> Solid:
    return Solid(3, (x, y, base + radius), (radius,) * 3, lambda p: colour, gloss=1.0)


_SOLIDS = (
    Solid(2, (0, 0, -0.06), (1.2, 1.2, 0.06), _plate, gloss=0.05),
    Solid(3, (-0.33, 0.3, 0.46), (0.46,) * 3, _swirl, gloss=0.8),
    Solid(0, (0.45, -0.4, 0.25), (0.25,) * 3, _die, turn=0.5),
    Solid(2, (0.52, 0.5, 0.36), (0.2, 0.2, 0.36), _tower),
    _ball(0.52, 0.5, 0.72, 0.16, _GOLD),
    _ball(-0.42, -0.56, 0, 0.21, _GOLD),
    _ball(-0.02, -0.86, 0, 0.11, vector(0.35, 0.06, 0.6)),
    _ball(0.02, 0.9, 0, 0.12, vector(0.15, 0.55, 0.05)),
)


def _draw(pose: np.ndarray, size: Size) -> np.ndarray:
    """One ray through each pixel, and then nine through those that differ from a neighbour."""
    from scipy.ndimage import morphological_gradient

    width, height = size
    places = np.indices((height, width), np.float32).reshape(2, -1) + 0.5
    pixels = _trace(pose, size, places)
    edges = (morphological_gradient(pixels.reshape(4, height, width), (1, 3, 3)) > 0.12).any(axis=0).ravel()
    shifts = (np.indices((3, 3), np.float32).reshape(2, 9, 1) - 1) / 3
    finer = _trace(pose, size, (places[:, None, edges] + shifts).reshape(2, -1))
    pixels[:, edges] = finer.reshape(4, 9, -1).mean(axis=1)
    pixels[:3] /= np.maximum(pixels[3], 1e-6)
    return np.rint(255 * pixels.T).astype(np.uint8, order="C").reshape(height, width, 4)


def _trace(pose: np.ndarray, size: Size, places: np.ndarray) -> np.ndarray:
    """(4, n): sRGB and alpha at (2, n) rows and columns."""
    axes, eye = np.split(pose.astype(np.float32), [3], axis=1)
    pixels = np.zeros((4, places.shape[1]), np.float32)
    for start in range(0, places.shape[1], _CHUNK):
        row, column = places[:, start : start + _CHUNK]
        rays = axes @ np.stack([column / size[0] - 0.5, 0.5 - row / size[1], np.full_like(row, -_FOCAL)])
        pixels[:, start : start + _CHUNK] = _seen(eye, rays / np.sqrt(dot(rays, rays)))
    return pixels


def _seen(eye: np.ndarray, rays: np.ndarray) -> np.ndarray:
    depths = np.array([solid.cast(eye, rays) for solid in _SOLIDS])
    nearest = depths.min(axis=0)
    hit = np.flatnonzero(nearest < np.inf)
    owners, pixels = depths[:, hit].argmin(axis=0), np.zeros((4, len(nearest)), np.float32)
    rays = rays.take(hit, axis=1)
    light = _shaded(eye + nearest[hit] * rays, rays, owners).clip(1e-6, 1)
    pixels[:3, hit] = np.where(light < 0.0031308, 12.92 * light, 1.055 * light ** (1 / 2.4) - 0.055)
    pixels[3, hit] = 1
    return pixels


def _shaded(points: np.ndarray, rays: np.ndarray, owners: np.ndarray) -> np.ndarray:
    """Linear light from a warm sun, which casts shadows and makes highlights, and from a cool sky."""
    normals, colours, gloss = np.empty_like(points), np.empty_like(points), np.empty_like(points[0])
    for index, solid in enumerate(_SOLIDS):
        own = np.flatnonzero(owners == index)
        local = solid.local(points.take(own, axis=1))
        normals[:, own], colours[:, own], gloss[own] = solid.normals(local), solid.paint(local), solid.gloss
    lit = np.all([solid.cast(points + 1e-3 * normals, _SUN) == np.inf for solid in _SOLIDS[1:]], axis=0)
    sun = lit * np.maximum(dot(normals, _SUN), 0) * vector(0.95, 0.87, 0.74)
    sky = _openness(points, normals, owners) * (0.8 + 0.2 * normals[2]) * vector(0.36, 0.4, 0.48)
    mirrored = rays - 2 * dot(rays, normals) * normals
    highlight = np.exp(25 * np.maximum(dot(mirrored, _SUN) - 1, -1))
    return colours * (sun + sky) + gloss * highlight * sun


def _openness(points: np.ndarray, normals: np.ndarray, owners: np.ndarray) -> np.ndarray:
    """The share of the sky that the toys leave open, as if each were a ball."""
    share = np.ones_like(points[0])
    for index, solid in enumerate(_SOLIDS[1:], 1):
        offsets = vector(*solid.centre) - points
        squared = dot(offsets, offsets)
        hidden = solid.radii[0] * solid.radii[2] * dot(offsets, normals) / (squared * np.sqrt(squared))
        share *= 1 - (owners != index) * hidden.clip(0, 0.9)
    return share
