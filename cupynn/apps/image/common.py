"""Reads the everyday formats with Pillow, and with pypng the PNGs that Pillow would cut down. Writes PNG."""

from __future__ import annotations

import io
import warnings
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from cupynn.apps.files import parsing
from cupynn.apps.image.raster import Raster, note_frames, upright

if TYPE_CHECKING:
    from PIL.Image import Image

_ORIENTATION = 0x0112
_PNG_DEPTH, _PNG_KIND = 24, 25  # Places in the file. Kind 0 is grey.


def read_common(data: bytes) -> Raster:
    from PIL import Image, ImageOps

    with parsing("an image"), warnings.catch_warnings():
        # Pillow warns of large pictures and of damaged tags. It still refuses a size that must be a mistake.
        warnings.simplefilter("ignore")
        try:
            image = Image.open(io.BytesIO(data))
        except Image.UnidentifiedImageError:
            raise ValueError("it is in no format that Pillow knows") from None
        profile = None if image.mode in ("CMYK", "LAB") else image.info.get("icc_profile")
        frames = 1 if image.format in ("MPO", "PSD", "TIFF") else getattr(image, "n_frames", 1)  # Those are not frames.
        is_cut = image.format == "PPM" and image.mode == "RGB" and _largest_in_ppm(image) > 255
        if image.format == "PNG" and _is_beyond_pillow(image, data):
            values = upright(_png_values(data), image.getexif().get(_ORIENTATION, 1))
        else:
            ImageOps.exif_transpose(image, in_place=True)
            values = _values(image).reshape(image.height, image.width, -1)
    note_frames(frames)
    if is_cut:
        warnings.warn("the picture's colours were cut to 8 bits; save it as PNG or TIFF to keep them", stacklevel=2)
    return Raster(values, values.shape[2] in (2, 4), profile)


def _largest_in_ppm(image: Image) -> int:
    decoder, _, _, arguments = image.tile[0]  # type: ignore[attr-defined]
    return 255 if decoder == "raw" else int(arguments[-1])


def _is_beyond_pillow(image: Image, data: bytes) -> bool:
    if data[_PNG_KIND] == 0:
        return data[_PNG_DEPTH] != 8 and "transparency" in image.info
    return data[_PNG_DEPTH] == 16


def _png_values(data: bytes) -> np.ndarray:
    import png

    width, height, rows, info = png.Reader(bytes=data).read()
    kind = np.uint16 if info["bitdepth"] > 8 else np.uint8
    values = np.stack([np.asarray(row, kind) for row in rows]).reshape(height, width, -1)
    largest = 2 ** info["bitdepth"] - 1
    if "transparent" in info:  # One colour stands for no colour.
        values = np.dstack([values, (values != info["transparent"]).any(axis=2) * kind(largest)])
    return values * kind((255 if kind is np.uint8 else 65535) // largest)


def _values(image: Image) -> np.ndarray:
    if image.mode.startswith(("I", "F")):
        return np.asarray(image).astype(np.uint16) if (image.format, image.mode) == ("PPM", "I") else np.asarray(image)
    colour = "L" if image.mode in ("1", "L", "LA", "La") else "RGB"
    return np.asarray(image.convert(colour + "A" * image.has_transparency_data))


def write_png(path: Path, values: np.ndarray, profile: bytes | None) -> None:
    """Of uint8 or uint16, with one to four channels."""
    import zlib

    import png
    from PIL import Image

    height, width, channels = values.shape
    if values.dtype == np.uint8 or channels == 1:
        Image.fromarray(values[..., 0] if channels == 1 else values).save(path, icc_profile=profile, compress_level=1)
        return
    writer = png.Writer(width, height, greyscale=channels < 3, alpha=channels % 2 == 0, bitdepth=16, compression=1)
    plain = io.BytesIO()
    writer.write_packed(plain, (row.astype(">u2").tobytes() for row in values))
    header, *chunks = png.Reader(bytes=plain.getvalue()).chunks()
    with path.open("wb") as file:
        png.write_chunks(
            file, [header, *([(b"iCCP", b"ICC\0\0" + zlib.compress(profile))] if profile else []), *chunks]
        )
