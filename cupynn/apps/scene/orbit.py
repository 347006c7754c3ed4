"""A closed path of cameras for an animation. It stays among the photographs, where a fit is good."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from cupynn.apps.scene.frames import NO_DISTORTION, Frame
from cupynn.apps.scene.framing import Framing
from cupynn.apps.scene.geometry import directions, distances, looking, positions, unit

_WIDEST_GAP = math.radians(125)  # Between the headings of cameras that still go all round.


def orbit(frames: Sequence[Frame], framing: Framing, n: int) -> list[Frame]:
    """`n` cameras without distortion, with the size and the focal length of a typical frame."""
    typical = sorted(frames, key=lambda frame: frame.focal[0])[len(frames) // 2]
    plain = replace(typical, centre=(0.5, 0.5), distortion=NO_DISTORTION, fisheye=False, picture=None, mask=None)
    angles = np.linspace(0, 2 * math.pi, n, endpoint=False)
    path = _circle if _goes_all_round(frames, framing.up) else _ellipse
    poses = path(frames, framing, np.column_stack([np.cos(angles), np.sin(angles)]))
    return [replace(plain, name=f"{index:04}", pose=pose) for index, pose in enumerate(poses)]


def _ground(frames: Sequence[Frame], up: np.ndarray) -> np.ndarray:
    """(2, 3): two level directions. The first is opposite to the first camera's heading."""
    right, ahead = looking(np.zeros(3), -up, -frames[0].pose[:, 2]).T[:2]
    return np.array([-ahead, right])


def _goes_all_round(frames: Sequence[Frame], up: np.ndarray) -> bool:
    axes = directions(frames)
    headings = np.sort(np.arctan2(*_ground(frames, up) @ axes.T))
    gap = np.diff(headings, append=headings[0] + 2 * math.pi).max()
    return bool(gap < _WIDEST_GAP and np.linalg.norm(axes.mean(axis=0)) < 0.97)  # A survey from above faces one way.


def _circle(frames: Sequence[Frame], framing: Framing, turns: np.ndarray) -> list[np.ndarray]:
    """At the cameras' usual height and distance. It looks outward if they do."""
    up, axes, offsets = framing.up, directions(frames), positions(frames) - framing.centre
    spokes = turns @ _ground(frames, up)
    rise = float(np.median(unit(offsets) @ up))
    path = np.median(distances(offsets, np.zeros(3))) * (math.sqrt(max(0, 1 - rise**2)) * spokes + rise * up)
    views = -path
    if np.mean(np.sum(unit(offsets) * axes, axis=1)) > -0.5:
        tilt = float(np.median(axes @ up))
        views = math.sqrt(max(0, 1 - tilt**2)) * spokes + tilt * up
    return [looking(framing.centre + offset, view, up) for offset, view in zip(path, views, strict=True)]


def _ellipse(frames: Sequence[Frame], framing: Framing, turns: np.ndarray) -> list[np.ndarray]:
    """Around the middle camera, as wide and as high as the cameras' standard deviations, and looking at the centre."""
    offsets = positions(frames) - framing.centre
    distance = np.median(distances(offsets, np.zeros(3)))
    up = np.mean([frame.pose[:, 1] for frame in frames], axis=0)
    *plane, back = looking(np.zeros(3), directions(frames).mean(axis=0), up).T[:3]
    sideways = offsets @ np.transpose(plane)
    variances, axes = np.linalg.eigh(np.cov(sideways.T, bias=True) + (0.01 * distance) ** 2 * np.eye(2))
    ellipse = sideways.mean(axis=0) + turns @ (axes * np.sqrt(variances)) @ axes.T
    path = distance * unit(ellipse @ plane + np.median(offsets @ back) * back)
    return [looking(framing.centre + offset, -offset, plane[1]) for offset in path]
