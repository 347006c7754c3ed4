"""Reads and writes EXR, with OpenEXR."""

from __future__ import annotations

import warnings
from pathlib import Path

import numpy as np

from cupynn.apps.files import optional_library, parsing
from cupynn.apps.image.raster import Raster, check_shape, note_frames
from cupynn.common.files import PathLike

SIGNATURE = b"v/1\x01"
_KEPT = "dataWindow", "displayWindow", "chromaticities", "pixelAspectRatio"


def read_exr(path: PathLike) -> Raster:
    library = optional_library("OpenEXR", "EXR")
    with parsing("EXR"):
        header = library.File(str(path), header_only=True).header()
        (left, top), (right, bottom) = (corner.tolist() for corner in header["dataWindow"])
    check_shape(bottom - top + 1, right - left + 1, len(header["channels"]))
    with parsing("EXR"):
        file = library.File(str(path), separate_channels=True)
        if not file.parts:
            raise ValueError("it is cut off or damaged")
        planes = {name: channel.pixels for name, channel in file.channels().items()}
    note_frames(len(file.parts))
    if "RY" in planes or any(
        plane.dtype == object or plane.shape != (bottom - top + 1, right - left + 1) for plane in planes.values()
    ):
        raise ValueError("it has deep pixels, subsampled channels, or luminance and chroma; save it as flat RGB")
    names, has_alpha = _chosen(list(planes))
    if left_out := sorted(set(planes) - set(names)):
        warnings.warn(f"the channels {', '.join(names)} are fitted, and not {', '.join(left_out)[:200]}", stacklevel=2)
    details = {"names": names, "header": {key: header[key] for key in _KEPT if key in header}}
    return Raster(np.dstack([planes[name] for name in names]), has_alpha, None, ".exr", details)


def _chosen(names: list[str]) -> tuple[list[str], bool]:
    """The colours of the main layer, else of the first that has any, else every channel; and whether with alpha."""
    layers = sorted(
        {name[: name.rfind(".") + 1] for name in names}, key=lambda layer: (layer != "", "Combined" not in layer, layer)
    )
    for layer in layers:
        for colours in ("RGB", "Y") if not layer else ("RGB",):
            chosen = [layer + letter for letter in colours]
            if set(chosen) <= set(names) and (colours == "RGB" or "X" not in names):
                return ([*chosen, layer + "A"], True) if layer + "A" in names else (chosen, False)
    return sorted(names), False


def write_exr(path: Path, raster: Raster) -> None:
    library = optional_library("OpenEXR", "EXR")
    header = {**raster.details["header"], "compression": library.ZIP_COMPRESSION, "type": library.scanlineimage}
    planes = zip(
        raster.details["names"], np.moveaxis(raster.values, 2, 0), strict=False
    )  # Alpha may have been dropped.
    library.File(header, {name: np.ascontiguousarray(plane) for name, plane in planes}).write(str(path))
