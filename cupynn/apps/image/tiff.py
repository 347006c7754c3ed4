"""Reads and writes TIFF of any depth and any number of channels, with tifffile."""

from __future__ import annotations

import io
from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np

from cupynn.apps.files import optional_library, parsing
from cupynn.apps.image.common import read_common
from cupynn.apps.image.raster import Raster, check_shape, note_frames, upright

SIGNATURES = b"II*\0", b"MM\0*", b"II+\0", b"MM\0+"
_WHITE_IS_ZERO, _GREY, _RGB, _PALETTE, _CMYK = 0, 1, 2, 3, 5
_ALPHAS = 1, 2  # Kinds of extra sample: multiplied into the colours, and not.
_BUILT_IN = 1, 8, 32773, 32946  # The compressions that tifffile needs no imagecodecs for: none, Deflate and PackBits.
_ORIENTATION, _PROFILE = 274, 34675


def read_tiff(data: bytes) -> Raster:
    import tifffile

    with parsing("TIFF"):
        series = tifffile.TiffFile(io.BytesIO(data)).series[0]
        page: Any = series.keyframe
        sizes = dict(zip(series.axes, series.shape, strict=True))
    planes = sizes.get("C", 1) if page.samplesperpixel == 1 else 1  # Microscopes keep each channel on its own page.
    check_shape(page.imagelength, page.imagewidth, page.samplesperpixel * planes)
    note_frames(series.size // (page.imagelength * page.imagewidth * page.samplesperpixel * planes))
    needs_codecs = page.compression not in _BUILT_IN or page.predictor > 2 or page.bitspersample not in (8, 16, 32, 64)
    if planes == 1 and _suits_pillow(page, needs_codecs):
        return replace(read_common(data), suffix=".tif")
    if needs_codecs:
        optional_library("imagecodecs", "this kind of TIFF")
    with parsing("TIFF"):
        values, axes = (series.asarray(), series.axes) if planes > 1 else (page.asarray(), page.axes)
        order = [axes.index(axis) for axis in "YXCS" if axis in axes]
        values = np.moveaxis(values, order, range(-len(order), 0))[(0,) * (len(axes) - len(order))]
        values = values.reshape(page.imagelength, page.imagewidth, -1)
        if page.photometric == _PALETTE and planes == 1:
            values = np.dstack([page.colormap.T[values[..., 0]], values[..., 1:]])
    if values.dtype.kind not in "buif":
        raise ValueError(f"expected real numbers, but its pixels are {values.dtype}")
    if values.dtype.kind in "bu" and page.bitspersample < 8 and page.photometric != _PALETTE:
        values = values.astype(np.uint8) * np.uint8(255 // (2**page.bitspersample - 1))
    photometric = (
        _RGB if page.photometric == _PALETTE and planes == 1 else int(page.photometric) if planes == 1 else _GREY
    )
    has_alpha = bool(page.extrasamples) and page.extrasamples[-1] in _ALPHAS
    details = {"photometric": photometric, "alpha": int(page.extrasamples[-1]) if has_alpha else 0}
    profile = page.tags.valueof(_PROFILE) if photometric in (_GREY, _RGB) else None
    return Raster(upright(values, page.tags.valueof(_ORIENTATION, 1)), has_alpha, profile, ".tif", details)


def _suits_pillow(page: Any, needs_codecs: bool) -> bool:
    """Pillow turns palettes, CMYK and YCbCr into RGB, and has its own codecs, but it knows few layouts."""
    if page.sampleformat == 1 and page.bitspersample <= 8:
        extras = tuple(page.extrasamples)
        is_colour = page.photometric > _GREY and page.samplesperpixel <= 4 and extras in ((), (1,), (2,))
        return (
            is_colour
            or page.samplesperpixel == 1
            or (needs_codecs and extras in ((0,), (2,)) and not find_spec("imagecodecs"))
        )
    is_known = page.samplesperpixel == 1 and page.dtype in (np.uint16, np.int16, np.int32, np.float32)
    return is_known and needs_codecs and not find_spec("imagecodecs")


def write_tiff(path: Path, raster: Raster) -> None:
    import tifffile

    channels = raster.values.shape[2]
    photometric = raster.details.get("photometric", _RGB if channels > 2 else _GREY)
    extras = [0] * (channels - {_WHITE_IS_ZERO: 1, _GREY: 1, _CMYK: 4}.get(photometric, 3))
    if raster.has_alpha:
        extras[-1] = raster.details.get("alpha", _ALPHAS[1])
    tifffile.imwrite(
        path,
        raster.values[..., 0] if channels == 1 else raster.values,
        photometric=photometric,
        planarconfig=None if channels == 1 else "contig",
        extrasamples=extras or None,
        extratags=[(_PROFILE, 7, len(raster.profile), raster.profile, True)] if raster.profile else None,
    )
