"""Compares a model with photographs, and pictures the result."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

import cupynn as cn
from cupynn.apps.figure import PANEL, preview
from cupynn.apps.scene.frames import Frame
from cupynn.apps.scene.pictures import load_all, scaled_size
from cupynn.apps.volume.drawing import Painter, in_bytes
from cupynn.apps.volume.layer import Layer
from cupynn.runtime.kernel import ceil_div

SHOWN = 2  # Views.
_SMALLEST_ERROR = 1e-10


@dataclass
class Scores:
    psnrs: dict[str, float] = field(default_factory=dict)
    shown: list[tuple[str, np.ndarray, np.ndarray]] = field(default_factory=list)  # A name, the photograph and ours.

    @property
    def mean(self) -> float | None:
        return float(np.mean(list(self.psnrs.values()))) if self.psnrs else None


def resized(frames: Sequence[Frame], downscale: float) -> list[Frame]:
    return [frame.with_size(scaled_size(frame.size, downscale)) for frame in frames if frame.size]


def score(layers: Sequence[Layer], frames: Sequence[Frame], downscale: float) -> Scores:
    """On black, through the pixels' middles, and without masked pixels."""
    scores, device = Scores(), layers[0].device
    painter = Painter(layers, resized(frames, downscale))
    for index, (frame, (picture, mask)) in enumerate(zip(frames, load_all(frames, downscale), strict=True)):
        stored, colour = cn.asarray(picture, device=device).astype("float32") / 255, painter.draw(index).colour
        target = stored[..., :3] * stored[..., 3:]
        squares = cn.mean((cn.clip(cn.nan_to_num(colour), 0, 1) - target) ** 2, axis=2).numpy()
        if mask is None or mask.any():
            error = float((squares if mask is None else squares[mask]).mean(dtype=np.float64))
            scores.psnrs[frame.name] = round(-10 * math.log10(max(error, _SMALLEST_ERROR)), 3)
            if index % ceil_div(len(frames), SHOWN) == 0:
                stride = ceil_div(max(picture.shape), 2 * PANEL)
                photograph, result = (in_bytes(each[::stride, ::stride]) for each in (target, colour))
                scores.shown.append((frame.name, photograph, result))
    return scores


def write_preview(path: Path, scores: Scores, is_held_out: bool, losses: Sequence[tuple[int, float]]) -> None:
    with preview(path, 2 * len(scores.shown), losses) as panels:
        for index, (name, photograph, result) in enumerate(scores.shown):
            label = name[-30:].encode("ascii", "replace").decode().replace("$", "")  # What the font can draw.
            titles = f"{'Held-out' if is_held_out else 'Training'} view {label}", f"Result, {scores.psnrs[name]:.2f} dB"
            for axes, picture, title in zip(panels[2 * index :], (photograph, result), titles, strict=False):
                axes.imshow(picture)
                axes.set(title=title, xticks=[], yticks=[])
