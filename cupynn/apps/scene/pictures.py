"""Loads the pictures and masks of frames, at any smaller size."""

from __future__ import annotations

import math
import os
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from cupynn.apps.files import parsing, read_bytes
from cupynn.apps.scene.checks import naming
from cupynn.apps.scene.frames import Frame, Pair, Size
from cupynn.common.checks import refusal

if TYPE_CHECKING:
    from PIL.Image import Image

Loaded = tuple[np.ndarray, np.ndarray | None]  # A picture and its mask.

_ORIENTATION = 0x0112  # The EXIF tag. From 5 up, it swaps the width and the height.
_PIXELS_IN_FLIGHT = 100_000_000
_MAX_THREADS = 16
_LARGEST_LABEL = 31  # A mask that is no brighter holds the numbers of objects, and not shades.


def scaled_size(size: Size, downscale: float) -> Size:
    if not 1 <= downscale < math.inf:
        raise refusal("downscale", "a number from 1 up", downscale)
    return max(1, int(size[0] / downscale + 0.5)), max(1, int(size[1] / downscale + 0.5))


def load(frame: Frame, downscale: float = 1) -> np.ndarray:
    """(height, width, 4) uint8 of `scaled_size(frame.size, downscale)`: sRGB, and alpha that is not premultiplied."""
    with naming(f"frame {frame.name}"):
        if frame.picture is None or frame.size is None:
            raise ValueError("it has no picture")
        size = scaled_size(frame.size, downscale)
        if callable(frame.picture):
            return frame.picture(size)
        matte = _matte(frame.mask.path, frame.size) if frame.mask and frame.mask.is_matte else None
        pixels, extent = _decode(frame.picture, size if matte is None else frame.size, frame.turned)
        if matte is not None:
            pixels[..., 3] = np.rint(pixels[..., 3] * matte)
        return _resized(pixels, size, extent or (pixels.shape[1], pixels.shape[0]))


def load_mask(frame: Frame, downscale: float = 1) -> np.ndarray | None:
    """(height, width) bool, true for the pixels to use. A pixel that covers any ignored one is ignored."""
    if frame.mask is None or frame.mask.is_matte or frame.size is None:
        return None
    with naming(f"frame {frame.name}"), _opened(frame.mask.path) as image:
        marked = _marked(image)
    ignored = marked if frame.mask.inverted else ~marked
    return _averaged(ignored, scaled_size(frame.size, downscale), (ignored.shape[1], ignored.shape[0])) < 1e-6


def load_all(frames: Sequence[Frame], downscale: float = 1) -> Iterator[Loaded]:
    """Each frame's picture and mask, in order. Threads work a few frames ahead."""
    return _ahead(frames, lambda frame: downscale)


def thumbnails(frames: Sequence[Frame], side: int) -> list[Loaded]:
    """The pictures and masks, with at most `side` pixels each way."""
    return list(_ahead(frames, lambda frame: max(1, max(frame.size or (0,)) / side)))


def _ahead(frames: Sequence[Frame], downscale: Callable[[Frame], float]) -> Iterator[Loaded]:
    def both(frame: Frame) -> Loaded:
        return load(frame, downscale(frame)), load_mask(frame, downscale(frame))

    largest = max((math.prod(frame.size) for frame in frames if frame.size), default=1)
    threads = max(1, min(os.cpu_count() or 1, _MAX_THREADS, _PIXELS_IN_FLIGHT // largest))
    pending: deque[Future[Loaded]] = deque()
    with ThreadPoolExecutor(threads) as pool:
        for frame in frames:
            pending.append(pool.submit(both, frame))
            if len(pending) > threads:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()


def stored_sizes(path: Path) -> tuple[Size, Size]:
    """From the header: the size as stored, and the size once the EXIF orientation has been applied."""
    from PIL import Image

    with _opened(path) as image:
        # PNG's own `getexif` decodes the picture, and Pillow turns a TIFF by itself.
        turns = image.format != "TIFF" and Image.Image.getexif(image).get(_ORIENTATION) in (5, 6, 7, 8)
        return image.size, (image.height, image.width) if turns else image.size


def may_be_transparent(frame: Frame) -> bool:
    """From the header."""
    if not isinstance(frame.picture, Path) or frame.mask and frame.mask.is_matte:
        return frame.picture is not None
    with naming(f"frame {frame.name}"), _opened(frame.picture) as image:
        return image.has_transparency_data


@contextmanager
def _opened(path: Path) -> Iterator[Image]:
    from PIL import Image

    with naming(str(path)), parsing("an image"):
        try:
            image = Image.open(path)
        except Image.UnidentifiedImageError:
            read_bytes(path)  # It knows the commonest causes.
            raise ValueError("it is in no format that Pillow knows") from None
        with image:
            yield image


def _decode(path: Path, size: Size, turned: bool) -> tuple[np.ndarray, Pair | None]:
    """A JPEG is decoded at less detail if `size` allows. It may then end within a pixel, so its extent is given."""
    from PIL import ImageOps

    with _opened(path) as image:
        if turned:
            ImageOps.exif_transpose(image, in_place=True)
        draft = None if turned else image.draft(None, size)
        return _eight_bits(image), (draft[1][2], draft[1][3]) if draft else None


def _eight_bits(image: Image) -> np.ndarray:
    if not image.mode.startswith(("I", "F")):
        return np.array(image.convert("RGBA"))
    values = np.asarray(image)  # Pillow would clip deep grey at 255 instead of scaling it.
    grey = np.rint(255 * np.nan_to_num(values / (1 if image.mode == "F" else 65535)).clip(0, 1))
    alpha = np.where(values == image.info.get("transparency", math.nan), 0, 255)
    return np.stack([grey, grey, grey, alpha], axis=-1).astype(np.uint8)


def _marked(image: Image) -> np.ndarray:
    """Where a mask is neither black nor transparent. JPEG leaves black only roughly black."""
    if image.mode.startswith(("I", "F")):
        return np.asarray(image) != 0
    red, green, blue, alpha = np.moveaxis(np.asarray(image.convert("RGBA")), -1, 0)
    return ((red | green | blue) > (127 if image.format == "JPEG" else 0)) & (alpha > 0)


def _matte(path: Path, size: Size) -> np.ndarray:
    """The share of each pixel that the object covers. The mask is a cut-out, a map of labels, or bright on dark."""
    with _opened(path) as image:
        if image.mode.startswith(("I", "F")):
            values = np.asarray(image)
        else:
            red, green, blue, alpha = np.moveaxis(np.asarray(image.convert("RGBA")), -1, 0)
            values = alpha if alpha.min() < 128 else np.maximum(np.maximum(red, green), blue)
    are_labels = values.dtype.kind != "f" and values.max() <= _LARGEST_LABEL
    return _averaged(values > (0 if are_labels else values.max() / 2), size, image.size)


def _resized(pixels: np.ndarray, size: Size, extent: Pair) -> np.ndarray:
    """Colours are weighted by alpha, so that those of transparent pixels do not show."""
    if extent == size:
        return pixels
    result = np.full((size[1], size[0], 4), 255, np.uint8)
    weights: Any = np.float32(1)
    total: Any = 1
    if pixels[..., 3].min() < 255:
        weights = pixels[..., 3].astype(np.float32)
        total = np.maximum(_averaged(weights, size, extent), 1e-9)
        result[..., 3] = np.rint(total)
    for channel in range(3):
        result[..., channel] = np.rint(_averaged(pixels[..., channel] * weights, size, extent) / total)
    return result


def _averaged(values: np.ndarray, size: Size, extent: Pair) -> np.ndarray:
    """The mean over each new pixel's exact area. Pillow's box filter counts an old pixel wholly or not at all."""
    rows = _overlaps(size[1], extent[1], values.shape[0]) @ values.astype(np.float32, copy=False)
    return (_overlaps(size[0], extent[0], values.shape[1]) @ rows.T).T


def _overlaps(new: int, extent: float, old: int) -> Any:
    """A sparse (new, old) matrix: which part of each new pixel is covered by each old one."""
    from scipy.sparse import csr_matrix

    borders = np.arange(new + 1) * extent / new
    edges = np.union1d(borders, np.arange(old))
    middles = (edges[:-1] + edges[1:]) / 2
    rows, columns = np.minimum(middles * new / extent, new - 1), np.minimum(middles, old - 1)
    return csr_matrix((np.diff(edges) * new / extent, (rows.astype(int), columns.astype(int))), (new, old), np.float32)
