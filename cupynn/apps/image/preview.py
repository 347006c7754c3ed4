"""The picture of an image fit: input, result, error and loss."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from cupynn.apps.figure import PANEL, preview
from cupynn.apps.image.picture import Picture
from cupynn.runtime.kernel import ceil_div


def write_preview(
    path: Path, source: Picture, result: Picture, psnr: float, losses: Sequence[tuple[int, float]]
) -> None:
    stride = ceil_div(max(source.pixels.shape[:2]), 2 * PANEL)
    before, after = (np.clip(picture.shown(stride) / np.float32(picture.white), 0, 1) for picture in (source, result))
    error = abs(after - before).mean(axis=2)
    brightest = max(float(np.quantile(error, 0.995)), 1 / (255 if source.white == 255 else 65535))
    with preview(path, 3, losses) as panels:
        panels[0].imshow(_colours(before))
        panels[1].imshow(_colours(after))
        panels[2].imshow(error, "magma", vmin=0, vmax=brightest)
        titles = "Input", f"Result, {psnr:.2f} dB", f"Absolute error, from 0 (black) to {brightest:.2g} (yellow)"
        for axes, title in zip(panels, titles, strict=True):
            axes.set(title=title, xticks=[], yticks=[])


def _colours(values: np.ndarray) -> np.ndarray:
    """RGB or RGBA."""
    channels = values.shape[2]
    return values if channels > 2 else values[..., [0, 0, 0, 1][: channels + 2]]
