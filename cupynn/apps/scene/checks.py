"""The checks that a camera passes, whichever kind of file it comes from."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import numpy as np

from cupynn.common.checks import nearest, refusal

DISTORTION_KEYS = ("k1", "k2", "k3", "k4", "p1", "p2")
MAX_SIDE = 65_535  # Pixels.

_ORDINARY = ("SIMPLE_PINHOLE", "PINHOLE", "SIMPLE_RADIAL", "RADIAL", "OPENCV", "FULL_OPENCV", "PERSPECTIVE")
_FISHEYES = ("OPENCV_FISHEYE", "SIMPLE_RADIAL_FISHEYE", "RADIAL_FISHEYE", "SIMPLE_FISHEYE", "FISHEYE")


@contextmanager
def naming(subject: str) -> Iterator[None]:
    """Puts `subject` before the message of a `ValueError`."""
    try:
        yield
    except ValueError as error:
        raise ValueError(f"{subject}: {error}") from error


def number(key: str, value: Any) -> float:
    """Converters often leave numbers in quotes."""
    try:
        result = math.nan if isinstance(value, bool) else float(value)
    except (TypeError, ValueError, OverflowError):
        result = math.nan
    if not math.isfinite(result):
        raise refusal(key, "a finite number", value)
    return result


def positive(key: str, value: Any) -> float:
    if (result := number(key, value)) <= 0:
        raise refusal(key, "positive", value)
    return result


def side(key: str, value: Any) -> int:
    if not 1 <= (result := round(number(key, value))) <= MAX_SIDE:
        raise refusal(key, f"from 1 to {MAX_SIDE:,} pixels", value)
    return result


def lens(model: str, values: Mapping[str, Any]) -> tuple[tuple[float, ...], bool]:
    """A frame's `distortion` and `fisheye`, from COLMAP's name for a model and the coefficients by name."""
    name = model.strip().upper()
    if name not in _ORDINARY + _FISHEYES:
        raise ValueError(
            f"the lens model {model[:40]!r} is not supported{nearest(name, _ORDINARY + _FISHEYES)}; "
            "undistort the pictures first, for example with `colmap image_undistorter`"
        )
    divisors = ("k4", "k5", "k6") if name == "FULL_OPENCV" else ("k5", "k6")
    if any(number(key, values.get(key, 0)) for key in divisors):
        raise ValueError(f"the rational lens model is not supported: {', '.join(divisors)} must be 0")
    distortion = tuple(number(key, values.get(key, 0)) for key in DISTORTION_KEYS)
    return ((*distortion[:4], 0.0, 0.0), True) if name in _FISHEYES else (distortion, False)


def rigid(pose: np.ndarray) -> np.ndarray:
    """A (3, 4) pose without the scale of its axes, and without the errors of rounding."""
    if not (abs(pose) < 1e100).all():
        raise ValueError("the pose holds a number that is not finite")
    lengths = np.linalg.norm(pose[:, :3], axis=0)
    if lengths.min() <= 1e-6 * lengths.max() or abs(np.linalg.det(pose[:, :3] / lengths)) < 1e-3:
        raise ValueError("the pose is singular: its three axes do not span space")
    left, stretches, right = np.linalg.svd(pose[:, :3] / lengths)
    if np.linalg.det(left @ right) < 0:
        raise ValueError("the pose is mirrored; expected x to the right, y up, and the view along -z")
    if abs(stretches - 1).max() > 0.02:
        raise ValueError("the pose is sheared: its axes are not at right angles")
    is_rigid = abs(pose[:, :3] - left @ right).max() < 1e-13  # Then it is kept to the last bit.
    return pose if is_rigid else np.column_stack([left @ right, pose[:, 3]])
