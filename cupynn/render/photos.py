"""Photographs on the device, from which training draws rays."""

from __future__ import annotations

from collections.abc import Iterable
from itertools import repeat
from typing import Any

import numpy as np

from cupynn.common import checks
from cupynn.render.cameras import Cameras, Rays, pixel_centres
from cupynn.render.library import library_of, on_host, require_shape

_MASKED = 255, 0, 0, 0  # A transparent pixel is stored as black, so this value is free.
_check_rays = checks.integer(1, 2**26)


class Photos:
    """The pictures that some cameras took. They stay on the cameras' device, at 4 bytes for a pixel.

    Args:
        cameras: `Cameras`.
        pictures: One for each camera, of shape (height, width, 3) or, with alpha, (height, width, 4). They hold uint8,
            or floats from 0 to 1, which are rounded to 8 bits. An iterator is read one picture at a time.
        masks: For each camera, None or booleans of shape (height, width) that are true for the pixels to use.

    Attributes:
        cameras: As given.

    Example:
        >>> from cupynn import render
        >>> cameras = render.Cameras(np.eye(4)[None], size=(8, 6), focal=10.0)
        >>> len(render.Photos(cameras, np.ones((1, 6, 8, 3))).cameras)
        1
    """

    def __init__(self, cameras: Cameras, pictures: Iterable[Any], masks: Iterable[Any] | None = None) -> None:
        if not isinstance(cameras, Cameras):
            raise TypeError(f"expected Cameras, got {type(cameras).__name__}")
        self.cameras, library = cameras, cameras._library
        ends = np.cumsum(cameras.sizes.prod(1))
        starts = ends - cameras.sizes.prod(1)
        self._pixels = library.zeros((int(ends[-1]), 4), "uint8")
        self._starts, self._ends, self._widths = map(library.convert, (starts, ends, cameras.sizes[:, 0].copy()))
        pictures, masks, missing = (
            iter(pictures),
            repeat(None, len(cameras)) if masks is None else iter(masks),
            object(),
        )
        has_pixels = False
        for index, (width, height) in enumerate(cameras.sizes.tolist()):
            picture, mask = next(pictures, missing), next(masks, missing)
            if picture is missing or mask is missing:
                kind = "pictures" if picture is missing else "masks"
                raise ValueError(f"expected {len(cameras)} {kind}, one for each camera, got {index}")
            usable = None if mask is None else on_host(mask)
            stored = _stored(index, on_host(picture), usable, width, height)
            self._pixels[int(starts[index]) : int(ends[index])] = library.convert(stored.reshape(-1, 4))
            has_pixels = has_pixels or usable is None or bool(usable.any())
        for kind, rest in ("pictures", pictures), ("masks", masks):
            if next(rest, missing) is not missing:
                raise ValueError(f"expected {len(cameras)} {kind}, one for each camera, got more")
        if not has_pixels:
            raise ValueError("the masks leave no pixel to train on; black, or false, marks those to ignore")

    def sample(self, n_rays: int, *, count: Any = None, background: Any = None, poses: Any = None) -> tuple[Rays, Any]:
        """Draws pixels at random from all the pictures, on the device and with the library's default generator.

        Args:
            n_rays: How many to draw, R.
            count: A number, or an array with one. Only so many of the rays are active. As an array, it lets a captured
                step change its number of rays.
            background: What shows where a picture is transparent: a number, or colours of shape (3,) or (R, 3). By
                default black.
            poses: Matrices to use in place of the cameras' own, such as those that are being trained.

        Returns:
            `(rays, colours)`: the `Rays` through the pixels' middles, and floats from 0 to 1 of shape (R, 3). The ray
            of a masked pixel is not active.

        Example:
            >>> from cupynn import render
            >>> cameras = render.Cameras(np.eye(4)[None], size=(8, 6), focal=10.0)
            >>> rays, colours = render.Photos(cameras, np.ones((1, 6, 8, 3))).sample(16)
            >>> rays.origins.shape, float(colours.mean())
            ((16, 3), 1.0)
        """
        rays, colours, alpha = self._sample(_check_rays("n_rays", n_rays), count, poses)
        if background is not None:
            background = library_of(self._pixels).convert(background, "float32")
            require_shape("a background", background, (), (3,), (n_rays, 3))
            colours = colours + (1 - alpha) * background
        return rays, colours

    def _sample(self, n_rays: int, count: Any, poses: Any = None) -> tuple[Rays, Any, Any]:
        """The rays, their colours on black, and their alphas."""
        library = library_of(self._pixels)
        picks = library.integers(len(self._pixels), n_rays)
        index = library.xp.searchsorted(self._ends, picks, side="right")
        places = pixel_centres(library, picks - self._starts[index], self._widths[index])
        stored = self._pixels[picks]
        active = (stored[:, 3] != 0) | (stored[:, 0] == 0)
        if count is not None:
            count = library.convert(count).reshape(-1)
            require_shape("a count", count, (1,))
            active = active & (library.arange(n_rays) < count)
        colours, alpha = (library.convert(part, "float32") / 255 for part in (stored[:, :3], stored[:, 3:]))
        return self.cameras.rays(index, places, poses=poses)._replace(active=active), colours * alpha, alpha


def _stored(index: int, picture: np.ndarray, mask: np.ndarray | None, width: int, height: int) -> np.ndarray:
    require_shape(f"picture {index}", picture, (height, width, 3), (height, width, 4))
    if picture.dtype != np.uint8:
        if picture.dtype.kind != "f" or not (picture.min() >= 0 and picture.max() <= 1):
            found = f"{picture.dtype} from {picture.min()} to {picture.max()}"
            raise ValueError(f"expected picture {index} to hold uint8, or floats from 0 to 1, got {found}")
        picture = np.rint(picture.astype(np.float32) * 255)
    stored = np.full((height, width, 4), 255, np.uint8)
    stored[..., : picture.shape[2]] = picture
    stored.view(np.uint32)[stored[..., 3] == 0] = 0
    if mask is not None:
        require_shape(f"mask {index}", mask, (height, width))
        stored[mask == 0] = _MASKED
    return stored
