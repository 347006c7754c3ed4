"""Chooses the part of the world to fit, by rules that do not depend on its unit, origin or axes."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from cupynn.apps.scene.frames import Frame, Scene
from cupynn.apps.scene.geometry import directions, distances, positions, project, sees, spread, unit
from cupynn.apps.scene.hull import Outline, carve, outlines
from cupynn.apps.scene.stereo import View, match, neighbours
from cupynn.common.notices import Notices

DEFAULT_LEVELS = 5
MAX_LEVELS = 8

_HALF_SIDE = 0.375  # Of the cameras' distance. instant-ngp's converter puts them 4 away from a cube of ±1.5.
_MARGIN = 1.04
_MOST_OUTSIDE = 0.2  # Of the opaque pixels, that may look past the object's sphere without a warning.
_LEAST_CONVERGENCE = math.radians(5)  # Axes that are more nearly parallel meet where the shaking of a hand puts them.
_NO_VOLUME = "the cameras see no common volume"
_CONVENTION = "A pose must be camera-to-world, with x to the right, y up, and the view along -z"


@dataclass(frozen=True, eq=False)
class Framing:
    centre: np.ndarray  # (3,), of the innermost cube, in world units. Its edges are along the world's axes.
    half_side: float
    levels: int  # Each further level doubles the cube.
    up: np.ndarray  # (3,), of length 1.
    transparent: bool  # Whether the pictures have empty parts. If these enclose an object, `levels` is 1.


def frame_scene(scene: Scene) -> Framing:
    """Raises `ValueError` if the training cameras cannot describe a volume."""
    frames = scene.train
    _check_baseline(frames, 1e-12)
    focus, views = _focus(frames), outlines(frames)
    if scene.sphere:
        _check_sphere(frames, scene.sphere.centre)
        _check_outlines(views, *scene.sphere)
        return Framing(*scene.sphere, 1 if views else DEFAULT_LEVELS, _up(frames), bool(views))
    if focus is not None and _share_seeing(frames, focus) >= 0.5:
        centre, half_side = focus, _HALF_SIDE * float(distances(positions(frames), focus).mean())
    else:
        centre, half_side = _around_surfaces(frames, _depth(scene, focus))
    if views and (box := _object(views, frames, centre)) is not None:
        return Framing(box.mean(axis=0), _MARGIN * float(np.max(box[1] - box[0])) / 2, 1, _up(frames), True)
    return Framing(centre, half_side, _levels(scene, centre, half_side), _up(frames), bool(views))


def _check_baseline(frames: Sequence[Frame], precision: float) -> None:
    places = positions(frames)
    if len(frames) == 1:
        raise ValueError(f"{_NO_VOLUME}: frame {frames[0].name} is the only one, and depth takes at least two")
    if spread(places) <= precision * abs(places).max():
        raise ValueError(f"{_NO_VOLUME}: {_all(frames)} all stand at one point. {_CONVENTION}")


def _check_sphere(frames: Sequence[Frame], centre: np.ndarray) -> None:
    places = positions(frames)
    if spread(places) < 1e-3 * distances(places, centre).mean():
        raise ValueError(f"{_NO_VOLUME}: seen from the object's sphere, {_all(frames)} all stand at nearly one point")
    if _share_seeing(frames, centre) < 0.5:
        raise ValueError(f"{_NO_VOLUME}: most of {_all(frames)} do not see the middle of the object's sphere")


def _check_outlines(views: list[Outline], centre: np.ndarray, radius: float) -> None:
    """The object is within its sphere, so its opaque pixels look at that."""
    missing = total = 0
    for view in views:
        pose, (rows, columns) = view.frame.pose, np.nonzero(view.opaque)
        shares = (np.column_stack([columns, rows]) + 0.5) / view.opaque.shape[::-1]
        x, y = ((shares - view.frame.centre) / view.frame.focal).T
        rays = unit(np.column_stack([x, -y, -np.ones_like(x)]) @ pose[:, :3].T)
        missing += int(np.sum(np.linalg.norm(np.cross(rays, centre - pose[:, 3]), axis=1) > radius))
        total += len(rays)
    if views and not total:
        raise ValueError("the masks or the pictures are empty: white must mark the object, and transparency the rest")
    if missing > _MOST_OUTSIDE * total:
        Notices().warn(
            "sphere",
            f"{missing / total:.0%} of the object's pixels lie outside its sphere, and cannot be fitted. White must "
            "mark the object in the masks, and scale_mat must take the unit sphere to one that holds it",
        )


def _all(frames: Sequence[Frame]) -> str:
    return f"frames {frames[0].name} to {frames[-1].name}"


def _focus(frames: Sequence[Frame]) -> np.ndarray | None:
    """The point nearest to the optical axes, in front of the cameras or not. Parallel axes have none."""
    places, axes = positions(frames), directions(frames)
    middle = places.mean(axis=0)
    across = np.eye(3) - axes[:, :, None] * axes[:, None, :]
    if np.linalg.eigvalsh(across.mean(axis=0))[0] < math.sin(_LEAST_CONVERGENCE) ** 2:
        return None
    return middle + np.linalg.solve(across.sum(axis=0), np.einsum("nij,nj->i", across, places - middle))


def _share_seeing(frames: Sequence[Frame], point: np.ndarray) -> float:
    return float(np.mean([sees(frame, point[None]) for frame in frames]))


def _depth(scene: Scene, focus: np.ndarray | None) -> float:
    """The typical distance from a camera to what it sees."""
    frames = scene.train
    if scene.points is not None:
        points = scene.points[:: len(scene.points) // 2000 + 1]
        depths = np.concatenate([project(frame, points)[2][sees(frame, points)] for frame in frames])
        if len(depths):
            return float(np.median(depths))
    _check_baseline(frames, 2e-7)  # Poses are often rounded to float32.
    pairs = neighbours(frames)
    if not pairs:
        return 4 * spread(positions(frames))
    correlations, depths = np.array([match(*pair) for pair in pairs]).T
    if focus is not None:
        _check_convention(frames, pairs, focus, float(correlations.mean()))
    _check_agreement(frames, pairs, correlations)
    return float(np.median(depths[correlations >= np.median(correlations)]))


def _check_agreement(frames: Sequence[Frame], pairs: list[tuple[View, View]], correlations: np.ndarray) -> None:
    """Refuses poses that the pictures contradict, and warns of those that they hardly support.

    A failed calibration leaves its cameras huddled together, looking at a distant origin. So might a good one with an
    odd origin, but its pictures would agree closely.
    """
    places, typical = positions(frames), np.median(correlations)
    first, second = (view.frame.name for view in pairs[np.argsort(correlations)[len(pairs) // 2]])
    evidence = f"neighbours such as frames {first} and {second} do not match at any depth"
    is_huddled = spread(places) < 0.01 * np.linalg.norm(places.mean(axis=0))
    if typical < 0.8 and is_huddled and _share_seeing(frames, np.zeros(3)) >= 0.5:
        raise ValueError(f"{_NO_VOLUME}: they all stand at nearly one point, and {evidence}")
    if np.quantile(correlations, 0.75) < 0.27:
        raise ValueError(f"{_NO_VOLUME}: their axes do not meet, and {evidence}. {_CONVENTION}")
    if typical < 0.5:
        Notices().warn("poses", f"the poses may be wrong: the cameras' axes do not meet, and {evidence}")


def _check_convention(frames: Sequence[Frame], pairs: list[tuple[View, View]], focus: np.ndarray, score: float) -> None:
    """Refuses cameras whose pictures fit better around the point behind them than they do in front."""
    turned = [(first.reversed(), second.reversed()) for first, second in pairs]
    if _share_seeing([first.frame for first, _ in turned], focus) < 0.5:
        return
    depths = np.geomspace(0.65, 2, 32)
    scores = [match(a, b, depths * distances(a.frame.pose[:, 3], focus)).correlation for a, b in turned]
    if np.mean(scores) > score:
        raise ValueError(
            f"{_NO_VOLUME}: {_all(frames)} look away from the point where their axes meet. {_CONVENTION}; "
            "for OpenCV's or COLMAP's axes, negate its second and third columns"
        )


def _around_surfaces(frames: Sequence[Frame], depth: float) -> tuple[np.ndarray, float]:
    """A cube in front of cameras that face one way, and around those that look out at a room."""
    targets = positions(frames) + depth * directions(frames)
    return targets.mean(axis=0), max(_HALF_SIDE * depth, spread(targets))


def _object(views: list[Outline], frames: Sequence[Frame], centre: np.ndarray) -> np.ndarray | None:
    """The box of the visual hull, or None if the outlines leave it open."""
    if 2 * sum(view.is_enclosed for view in views) < len(views):
        return None
    distance = float(np.median(distances(positions(frames), centre)))
    reach = distance * min(1.0, 3 / min(min(frame.focal) for frame in frames))
    box = carve(views, centre, reach)
    if box is None and _share_seeing(frames, centre) >= 0.5:
        raise ValueError(f"{_NO_VOLUME}: no point lies within the opaque parts of {_all(frames)}. {_CONVENTION}")
    return box if box is not None and abs(box - centre).max() < 0.999 * reach else None


def _levels(scene: Scene, centre: np.ndarray, half_side: float) -> int:
    if scene.aabb_scale is not None:
        ratio = scene.aabb_scale
    elif scene.points is not None:  # A few of them are always false, and far away.
        farthest = max(
            np.quantile(distances(scene.points, centre), 0.99), distances(positions(scene.train), centre).max()
        )
        ratio = farthest / half_side
    else:
        return DEFAULT_LEVELS
    return min(1 + math.ceil(math.log2(max(ratio, 1))), MAX_LEVELS)


def _up(frames: Sequence[Frame]) -> np.ndarray:
    """People tilt a camera freely, but keep its rows level: or its columns, in a portrait stored on its side."""
    level, upward = np.array([frame.pose[:, :2] for frame in frames]).transpose(2, 0, 1)
    if np.linalg.norm(level.mean(axis=0)) > np.linalg.norm(upward.mean(axis=0)) + 0.5:
        level, upward = upward, -level
    guess = unit(upward.mean(axis=0))
    up = np.linalg.eigh(level.T @ level / len(frames) - 0.05 * np.outer(guess, guess))[1][:, 0]
    return up if up @ guess >= 0 else -up
