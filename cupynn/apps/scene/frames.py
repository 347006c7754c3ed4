"""A scene: photographs, and the cameras that took them."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

import numpy as np

Size = tuple[int, int]  # Width, height.
Pair = tuple[float, float]  # Across, down.

NO_DISTORTION = (0.0,) * 6


@dataclass(frozen=True)
class Mask:
    path: Path
    inverted: bool = False  # Whether black marks the pixels to use. Otherwise it marks those to ignore.
    is_matte: bool = False  # Whether it marks the object instead. The other pixels are then transparent.


class Sphere(NamedTuple):
    centre: np.ndarray
    radius: float


@dataclass(frozen=True, eq=False)
class Frame:
    """One camera, and its picture if it has one.

    `focal` and `centre` are fractions of the width and the height, so they hold for the picture at any size. The
    top left corner of the picture is (0, 0), and the middle of its first pixel is (0.5 / width, 0.5 / height).

    With q = x² + y² at depth 1, an ordinary lens scales the radius by 1 + k1 q + k2 q² + k3 q³ + k4 q⁴, and adds
    OpenCV's tangential terms. A fisheye puts the angle θ at radius θ (1 + k1 θ² + … + k4 θ⁸), and has no p1 or p2.
    """

    name: str  # Unique in its scene, and safe as a file name.
    pose: np.ndarray  # (3, 4) float64, camera to world, rigid. x is right, y is up, and the view is along -z.
    size: Size | None  # If None, `focal` and `centre` mean nothing until `with_size` has been called.
    focal: Pair
    centre: Pair = (0.5, 0.5)
    distortion: tuple[float, ...] = NO_DISTORTION  # k1, k2, k3, k4, p1, p2.
    fisheye: bool = False
    picture: Path | Callable[[Size], np.ndarray] | None = None  # A function draws what `load` returns.
    mask: Mask | None = None
    turned: bool = False  # Whether the camera describes the picture after its EXIF orientation has been applied.
    intrinsics: Callable[[Size], tuple[Pair, Pair]] | None = None  # Without a size: `focal` and `centre` for a size.

    def with_size(self, size: Size) -> Frame:
        """The same view with another number of pixels. A frame without a size takes this as its picture's own."""
        focal, centre = self.intrinsics(size) if self.intrinsics else (self.focal, self.centre)
        return replace(self, size=(int(size[0]), int(size[1])), focal=focal, centre=centre, intrinsics=None)


@dataclass(frozen=True, eq=False)
class Scene:
    train: list[Frame]  # Each has a size and a picture.
    test: list[Frame]  # Held out. There may be none.
    aabb_scale: float | None = None  # instant-ngp's ratio of the whole scene's side to its middle's.
    points: np.ndarray | None = None  # (n, 3), on the surfaces, from COLMAP.
    sphere: Sphere | None = None  # Around the object, from IDR.
