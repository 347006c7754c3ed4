"""Pictures as they are fitted: reading them, writing them back in kind, and the built-in one."""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np

from cupynn.apps.files import read_bytes
from cupynn.apps.image import common, exr, tiff
from cupynn.apps.image.raster import Raster
from cupynn.common.files import PathLike, replacing


@dataclass(frozen=True)
class Picture:
    pixels: np.ndarray  # (height, width, channels): uint8, uint16, or float32 from 0 to 1.
    value_range: tuple[float, float]  # The file's values that the field's 0 and 1 stand for, other than in alpha.
    kind: Raster = field(default_factory=lambda: Raster(np.empty(0, np.uint8), False))  # The file's, without pixels.

    @property
    def white(self) -> int:
        return _opaque(self.pixels.dtype)

    def shown(self, stride: int = 1) -> np.ndarray:
        """As grey or RGB, then alpha if there is any. Other channels have no place in a PNG."""
        colours = self.pixels.shape[2] - self.kind.has_alpha
        channels = [[0], [0, 1, 1], [0, 1, 2]][min(colours, 3) - 1] + [colours] * self.kind.has_alpha
        return self.pixels[::stride, ::stride, channels]


def read_picture(path: PathLike) -> Picture:
    """The first frame, upright. It has no alpha if every pixel is opaque."""
    data = read_bytes(path)
    if data.startswith(exr.SIGNATURE):
        raster = exr.read_exr(path)
    else:
        raster = tiff.read_tiff(data) if data.startswith(tiff.SIGNATURES) else common.read_common(data)
    values = raster.values.astype(raster.values.dtype.newbyteorder("="), copy=False)
    if raster.has_alpha and (values[..., -1] == _opaque(values.dtype)).all():
        values, raster = values[..., :-1], replace(raster, has_alpha=False)
    kind = replace(raster, values=np.empty(0, values.dtype))
    if values.dtype in (np.uint8, np.uint16):
        return Picture(values, (0, _opaque(values.dtype)), kind)
    if not np.isfinite(values).all():
        raise ValueError("some pixels are NaN or infinite")
    value_range = _value_range(values[..., : values.shape[2] - raster.has_alpha])
    low, span = _scales(kind, value_range, values.shape[2])
    pixels = np.empty(values.shape, np.float32)
    np.divide(values - low, span, out=pixels, casting="same_kind")
    return Picture(pixels, value_range, kind)


def _opaque(dtype: np.dtype) -> int:
    return 1 if dtype.kind == "f" else int(np.iinfo(dtype).max)


def _value_range(values: np.ndarray) -> tuple[float, float]:
    """The usual range if the values keep to it and use a fair part of it, and else their own."""
    low, high = values.min().item(), values.max().item()
    usual = min(_opaque(values.dtype), 65535)
    return (0, usual) if 0 <= low <= high <= usual and high - low >= usual / 16 * (high > low) else (low, high)


def _scales(kind: Raster, value_range: tuple[float, float], channels: int) -> tuple[np.ndarray, np.ndarray]:
    """For each channel, the file's value for 0, and how much more 1 stands for."""
    low, high = value_range
    lows, spans = np.full(channels, float(low)), np.full(channels, float(high - low or 1))
    if kind.has_alpha:
        lows[-1], spans[-1] = 0, _opaque(kind.values.dtype)
    return lows, spans


def write_png(path: Path, picture: Picture) -> None:
    values = picture.shown()
    if values.dtype.kind == "f":
        values = np.rint(np.clip(values, 0, 1) * 65535).astype(np.uint16)
    with replacing(path) as partial:
        common.write_png(partial, values, picture.kind.profile)


def write_in_kind(path: Path, picture: Picture) -> None:
    """As a TIFF or an EXR, with the type and the units of the input's values."""
    values, dtype = picture.pixels, picture.kind.values.dtype
    if values.dtype.kind == "f":
        low, span = _scales(picture.kind, picture.value_range, values.shape[2])
        limits = np.finfo(dtype) if dtype.kind == "f" else np.iinfo(dtype)
        values = low + span * values
        values = np.clip(
            values if dtype.kind == "f" else np.rint(values),
            limits.min,
            np.nextafter(float(limits.max), 0) if dtype.itemsize == 8 else limits.max,
        ).astype(dtype)
    with replacing(path) as partial:
        (exr.write_exr if picture.kind.suffix == ".exr" else tiff.write_tiff)(
            partial, replace(picture.kind, values=values)
        )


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
