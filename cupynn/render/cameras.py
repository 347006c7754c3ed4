"""Cameras, and the rays through their pixels."""

from __future__ import annotations

import numbers
from typing import Any, NamedTuple

import numpy as np

from cupynn.autodiff.array import Array
from cupynn.common import checks
from cupynn.render.array_library import Library
from cupynn.render.library import is_tensor, library_of, on_host, require_shape
from cupynn.render.passes.unproject import Unproject, local_directions

MOST_SIDE = 2**16  # Pixels.
_BORDER_POINTS = 17  # On each side of a picture.


class Rays(NamedTuple):
    """R rays, as arrays or as tensors.

    Args:
        origins: Where they start, of shape (R, 3).
        directions: Of shape (R, 3), and of any length. A ray whose direction is zero or not finite is left out.
        active: Booleans of shape (R,), or None for all true. The other rays are left out.

    Example:
        >>> from cupynn import render
        >>> render.Rays(cn.zeros((4, 3)), cn.ones((4, 3))).directions.shape
        (4, 3)
    """

    origins: Any
    directions: Any
    active: Any = None


class Cameras:
    """K cameras. Each argument but `poses` gives either one value for all of them, or one for each.

    Args:
        poses: Camera-to-world matrices, of shape (K, 3, 4) or (K, 4, 4). A camera's x points right, its y up, and it
            looks along its -z, as in Blender's files. If this is a tensor, so are the rays.
        size: A picture's (width, height), in pixels.
        focal: The focal length in pixels: a number, a pair (fx, fy), or an array of shape (K, 1) or (K, 2).
        centre: The principal point (cx, cy), in pixels from the top left corner. By default the middle.
        distortion: OpenCV's coefficients, in the order (k1, k2, k3, k4, p1, p2). The radius grows by the factor
            1 + k1 r² + k2 r⁴ + k3 r⁶ + k4 r⁸.
        fisheye: Whether that radius is the angle from the axis, and not its tangent.
        device: By default that of `poses`, or else the GPU if there is one. A `torch.device` gives tensors.

    Attributes:
        poses: As given, on the device.
        sizes: A NumPy array of shape (K, 2), with each camera's width and height.

    Example:
        >>> from cupynn import render
        >>> cameras = render.Cameras(np.eye(4)[None], size=(8, 6), focal=10.0)
        >>> len(cameras), cameras.rays(0).directions.shape
        (1, (48, 3))
    """

    def __init__(
        self,
        poses: Any,
        size: Any,
        focal: Any,
        centre: Any = None,
        distortion: Any = None,
        fisheye: Any = False,
        *,
        device: Any = None,
    ) -> None:
        self._library = library_of(poses, device=device)
        self.poses = _checked_poses(self._library, poses, "K")
        count = len(self.poses)
        if not count:
            raise ValueError("expected at least one camera, got none")
        sizes, focal = _for_each("size", size, count, 2), _for_each("focal", focal, count, 2, may_be_one=True)
        _require("size", f"whole numbers from 1 to {MOST_SIDE:,}", sizes == np.clip(np.rint(sizes), 1, MOST_SIDE))
        _require("focal", "positive", focal > 0)
        centre = sizes / 2 if centre is None else _for_each("centre", centre, count, 2)
        distortion = _for_each("distortion", np.zeros(6) if distortion is None else distortion, count, 6)
        fisheye = _for_each("fisheye", on_host(fisheye).reshape(-1, 1), count, 1)
        self.sizes = sizes.astype(np.int64)
        self._host_lenses = np.concatenate([focal, centre, distortion, fisheye], axis=1).astype(np.float32)
        self._lenses = self._library.convert(self._host_lenses)
        if self._library.is_readable():
            matrices = on_host(self._library.detach(poses) if self._library.is_traced(self.poses) else poses)[:, :3]
            _require("pose", "finite", np.isfinite(matrices))
            _require("pose", "invertible", np.linalg.matrix_rank(matrices[:, :, :3].astype(np.float32)) == 3)

    def __len__(self) -> int:
        return len(self.sizes)

    def rays(self, index: Any, pixels: Any = None, *, poses: Any = None) -> Rays:
        """Finds the rays through some pixels. They are differentiable in the poses.

        Args:
            index: A camera's number, or integers of shape (R,) with a camera for each pixel.
            pixels: Places (x, y) of shape (R, 2), where the middle of the top left pixel is (0.5, 0.5). By default the
                middles of all the camera's pixels, row by row.
            poses: Matrices to use in place of the cameras' own, such as those that are being trained.

        Returns:
            `Rays`. Their directions have length 1 if the poses are rigid. The direction is zero where the lens lets no
            ray through, or where an array gives the number of no camera.

        Example:
            >>> from cupynn import render
            >>> cameras = render.Cameras(np.eye(4)[None], size=(8, 6), focal=10.0)
            >>> float(cameras.rays(0, [[4.0, 3.0]]).directions[0, 2])
            -1.0
        """
        library = self._library if poses is None else library_of(poses, self.poses)
        poses = (self.poses if poses is None else _checked_poses(library, poses, len(self)))[:, :3]
        indices, pixels = self._pixels(library, index, pixels)
        is_traced = library.is_traced(poses)
        inputs = {"indices": indices, "pixels": pixels, "lenses": self._lenses, "poses": poses}
        rays = Rays(**library.run(Unproject(has_poses=not is_traced), inputs))
        if not is_traced:
            return rays
        own = poses[library.xp.clip(indices, 0, len(self) - 1)]
        return Rays(own[:, :, 3], (own[:, :, :3] * rays.directions[:, None, :]).sum(2))

    def _pixels(self, library: Library, index: Any, pixels: Any) -> tuple[Any, Any]:
        is_one = isinstance(index, numbers.Number)
        if is_one:
            index = checks.integer(-len(self), len(self) - 1)("the index of a camera", index) % len(self)
        elif pixels is None:
            raise ValueError("expected pixels, since the index is not the number of one camera")
        if pixels is None:
            width, height = map(int, self.sizes[index])
            pixels = pixel_centres(library, library.arange(width * height), width)
        pixels = library.convert(pixels, "float32")
        library.require_constant("pixels", pixels)
        require_shape("pixels", pixels, ("R", 2))
        indices = library.zeros((len(pixels),), "int64") + index if is_one else library.convert(index)
        require_shape("camera indices", indices, (len(pixels),))
        if "int" not in library.dtype(indices):
            raise TypeError(f"expected camera indices of an integer dtype, got {indices.dtype}")
        return library.convert(indices, "int64"), pixels

    def _frustums(self) -> np.ndarray:
        """(K, 4, 4): planes with unit normals, such that all that a camera sees is on their positive sides."""
        side = np.linspace(0, 1, _BORDER_POINTS)
        lattice = np.stack(np.meshgrid(side, side), -1).reshape(-1, 2)
        planes = np.zeros((len(self), 4, 4))
        for camera, pose in enumerate(on_host(self._library.detach(self.poses))[:, :3].astype(np.float64)):
            with np.errstate(all="ignore"):
                lenses = np.repeat(self._host_lenses[camera, None], len(lattice), axis=0)
                directions = local_directions(lenses, lattice * self.sizes[camera])
            if (directions[:, 2] < 0).all():  # A wider lens counts as seeing everything.
                x, y = (directions[:, :2] / -directions[:, 2:]).T
                local = np.array([[1, 0, x.min()], [-1, 0, -x.max()], [0, 1, y.min()], [0, -1, -y.max()]])
                normals = local @ np.linalg.inv(pose[:, :3])
                normals /= np.linalg.norm(normals, axis=1, keepdims=True)
                planes[camera] = np.column_stack([normals, -normals @ pose[:, 3]])
        return planes


def pixel_centres(library: Library, places: Any, widths: Any) -> Any:
    """Of pixels that are counted row by row."""
    return library.convert(library.xp.stack([places % widths, places // widths], 1), "float32") + 0.5


def _checked_poses(library: Library, poses: Any, count: int | str) -> Any:
    poses = library.convert(poses)
    require_shape("poses", poses, (count, 3, 4), (count, 4, 4))
    return poses if library.is_traced(poses) else library.convert(poses, "float32")


def _for_each(name: str, values: Any, count: int, width: int, may_be_one: bool = False) -> np.ndarray:
    if is_tensor(values) or isinstance(values, Array):
        library_of(values).require_constant(f"a camera's {name}", values)
    array = on_host(values).astype(np.float64)
    shapes: list[tuple[int, ...]] = [(width,), (count, width), *[(), (count, 1)] * may_be_one]
    require_shape(name, array[0] if array.shape == (1, width) else array, *shapes)
    array = np.broadcast_to(array, (count, width))
    _require(name, "finite", np.isfinite(array))
    return array


def _require(name: str, what: str, holds: np.ndarray) -> None:
    if not holds.all():
        raise ValueError(f"the {name} of camera {np.argwhere(~holds)[0, 0]} must be {what}")
