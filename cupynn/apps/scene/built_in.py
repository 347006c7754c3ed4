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
_SHIFTS = np.array([[-2, -1, 1, 2], [-1, 2, -2, 1]], np.float32) / 5  # With the middle, one in each row and column.
_SUN = unit(np.array([0.25, -0.65, 0.8], np.float32))[:, None]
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
    """One ray through each pixel, and four more through those that differ from a neighbour."""
    width, height = size
    places = np.indices((height, width), np.float32).reshape(2, -1) + 0.5
    pixels = _trace(pose, size, places)
    edges = _edges(pixels.reshape(4, height, width))
    finer = _trace(pose, size, (places[:, None, edges] + _SHIFTS[..., None]).reshape(2, -1))
    pixels[:, edges] = (pixels[:, edges] + finer.reshape(4, 4, len(edges)).sum(axis=1)) / 5
    pixels[:3] /= np.maximum(pixels[3], 1e-6)
    return np.rint(255 * pixels.T).astype(np.uint8, order="C").reshape(height, width, 4)


def _edges(picture: np.ndarray) -> np.ndarray:
    """The flat indices of the pixels on both sides of each sharp change."""
    edges = np.zeros(picture.shape[1:], bool)
    for values, marks in (picture, edges), (picture.swapaxes(1, 2), edges.T):
        sharp = (abs(np.diff(values)) > 0.1).any(axis=0)
        marks[:, 1:] |= sharp
        marks[:, :-1] |= sharp
    return np.flatnonzero(edges)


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
    depths, owners = np.full_like(rays[0], np.inf), np.full(rays.shape[1], -1, np.int8)
    for index, solid in enumerate(_SOLIDS):
        near = solid.near(eye, rays)
        found = solid.cast(eye, rays.take(near, axis=1))
        nearer = found < depths[near]
        depths[near[nearer]], owners[near[nearer]] = found[nearer], index
    hit = np.argsort(owners, kind="stable")[np.count_nonzero(owners < 0) :]
    pixels, rays = np.zeros((4, len(depths)), np.float32), rays.take(hit, axis=1)
    light = _shaded(eye + depths[hit] * rays, rays, owners[hit]).clip(0, 1)
    for channel, values in zip(pixels, [*light ** (1 / 2.2), 1], strict=True):
        channel[hit] = values
    return pixels


def _shaded(points: np.ndarray, rays: np.ndarray, owners: np.ndarray) -> np.ndarray:
    """Linear light from a warm sun, which casts shadows and makes highlights, and a cool sky. `owners` is sorted."""
    normals, colours, gloss = np.empty_like(points), np.empty_like(points), np.empty_like(points[0])
    for index, solid in enumerate(_SOLIDS):
        own = slice(*np.searchsorted(owners, [index, index + 1]))
        if own.start < own.stop:
            local = solid.local(points[:, own])
            normals[:, own], colours[:, own], gloss[own] = solid.normals(local), solid.paint(local), solid.gloss
    lit = _sunlit(points + 1e-3 * normals)
    sun = lit * np.maximum(dot(normals, _SUN), 0) * vector(0.95, 0.87, 0.74)
    sky = _openness(points, normals, owners) * (0.8 + 0.2 * normals[2]) * vector(0.36, 0.4, 0.48)
    mirrored = rays - 2 * dot(rays, normals) * normals
    highlight = np.exp(25 * np.maximum(dot(mirrored, _SUN) - 1, -1))
    return colours * (sun + sky) + gloss * highlight * sun


def _sunlit(points: np.ndarray) -> np.ndarray:
    lit = np.ones(points.shape[1], bool)
    for solid in _SOLIDS[1:]:
        near = solid.near(points, _SUN)
        lit[near] &= solid.cast(points.take(near, axis=1), _SUN) == np.inf
    return lit


def _openness(points: np.ndarray, normals: np.ndarray, owners: np.ndarray) -> np.ndarray:
    """The share of the sky that the toys leave open, as if each were a ball."""
    share = np.ones_like(points[0])
    for index, solid in enumerate(_SOLIDS[1:], 1):
        offsets = vector(*solid.centre) - points
        squared = dot(offsets, offsets)
        hidden = solid.radii[0] * solid.radii[2] * dot(offsets, normals) / (squared * np.sqrt(squared))
        share *= 1 - (owners != index) * hidden.clip(0, 0.9)
    return share
