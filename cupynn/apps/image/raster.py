"""A picture's values as its file stores them."""

from __future__ import annotations

import warnings
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from cupynn.apps.files import check_size

MOST_PIXELS = 178_956_970  # Where Pillow stops.
MOST_CHANNELS = 256


@dataclass(frozen=True)
class Raster:
    values: np.ndarray  # (height, width, channels), upright.
    has_alpha: bool  # In the last channel.
    profile: bytes | None = None  # ICC.
    suffix: str = ".png"  # Of the format that it is written back in.
    details: dict[str, Any] = field(default_factory=dict)  # What that format's writer needs besides the values.


def check_shape(height: int, width: int, channels: int) -> None:
    check_size(height * width, MOST_PIXELS, "pixels")
    check_size(channels, MOST_CHANNELS, "channels")
    check_size(height * width * channels, 4 * MOST_PIXELS, "values")


def note_frames(count: int) -> None:
    if count > 1:
        warnings.warn(f"the file holds {count:,} pictures, and only the first is fitted", stacklevel=2)


def upright(values: np.ndarray, orientation: int) -> np.ndarray:
    """By the tag of EXIF and TIFF."""
    values = values.swapaxes(0, 1) if orientation in (5, 6, 7, 8) else values
    return values[:: -1 if orientation in (3, 4, 7, 8) else 1, :: -1 if orientation in (2, 3, 6, 7) else 1]
