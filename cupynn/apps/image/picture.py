"""Pictures: reading them, writing them, and the built-in one."""

from __future__ import annotations

import io
import warnings
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from cupynn.apps.files import parsing, read_bytes
from cupynn.common.files import PathLike, replacing

if TYPE_CHECKING:
    from PIL.Image import Image


@dataclass(frozen=True)
class Picture:
    pixels: np.ndarray  # (height, width, channels), uint8 or uint16: grey or RGB, then alpha if there is any.
    value_range: tuple[float, float]  # The file's values that the field's 0 and 1 stand for.
    profile: bytes | None = None  # ICC.

    @property
    def white(self) -> int:
        return int(np.iinfo(self.pixels.dtype).max)


def read_picture(path: PathLike) -> Picture:
    """The first frame, upright."""
    from PIL import Image, ImageOps

    data = read_bytes(path)
    with parsing("an image"), warnings.catch_warnings():
        # Pillow warns of large pictures and of damaged tags. It still refuses a size that must be a mistake.
        warnings.simplefilter("ignore")
        try:
            image = Image.open(io.BytesIO(data))
        except Image.UnidentifiedImageError:
            raise ValueError("it is in no format that Pillow knows") from None
        ImageOps.exif_transpose(image, in_place=True)
        profile = None if image.mode in ("CMYK", "LAB") else image.info.get("icc_profile")
        values = _values(image)
    return Picture(*_integers(values.reshape(*values.shape[:2], -1)), profile)


def _values(image: Image) -> np.ndarray:
    if image.mode.startswith(("I", "F")):
        return np.asarray(image)
    colour = "L" if image.mode in ("1", "L", "LA", "La") else "RGB"
    if not image.has_transparency_data:
        return np.asarray(image.convert(colour))
    values = np.asarray(image.convert(colour + "A"))
    return values[..., :-1] if values[..., -1].min() == 255 else values


def _integers(values: np.ndarray) -> tuple[np.ndarray, tuple[float, float]]:
    """Wider types are brought to 16 bits: from their usual range if they keep to it, else from their own."""
    if values.dtype == np.uint8:
        return values, (0, 255)
    low, high = values.min().item(), values.max().item()
    if not np.isfinite([low, high]).all():
        raise ValueError("some pixels are NaN or infinite")
    usual = 1 if values.dtype.kind == "f" else 65535
    low, high = (0, usual) if 0 <= low <= high <= usual else (low, high)
    return np.rint((values - np.float64(low)) * (65535 / (high - low or 1))).astype(np.uint16), (low, high)


def write_png(path: Path, picture: Picture) -> None:
    from PIL import Image

    pixels = picture.pixels[..., 0] if picture.pixels.shape[2] == 1 else picture.pixels
    with replacing(path) as partial:
        Image.fromarray(pixels).save(partial, icc_profile=picture.profile, compress_level=1)


def julia(side: int = 256) -> Picture:
    """A Julia set, which has smooth shading, sharp edges and detail at every scale."""
    ticks = np.linspace(-0.75, 0.75, 2 * side)
    z = ticks + 1j * ticks[:, None]
    nearness = np.zeros(z.shape)
    for _ in range(48):
        z = np.where(abs(z) < 100, z * z + (-0.78 + 0.16j), z)
        nearness += np.exp(-abs(z))
    colours = 0.5 - 0.5 * np.cos(0.2 * nearness[..., None] + [0.0, 0.5, 1.0])
    return Picture(np.rint(255 * colours.reshape(side, 2, side, 2, 3).mean(axis=(1, 3))).astype(np.uint8), (0, 255))
