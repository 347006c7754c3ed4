"""Gives frames short names that can be the names of files."""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import replace

from cupynn.apps.scene.frames import Frame

SUFFIXES = (".png", ".jpg", ".jpeg", ".webp", ".tif", ".tiff", ".bmp", ".tga", ".ppm", ".pgm", ".gif", ".exr", ".heic")

_MAX_BYTES = 200  # File systems allow 255, and callers add endings.


def stem(path: str) -> str:
    """Only a picture's suffix is dropped, since a path without one may still hold a dot."""
    return path.rpartition(".")[0] if path.lower().endswith(SUFFIXES) else path


def renamed(frames: Sequence[Frame]) -> list[Frame]:
    """Frames that are named by paths get their stems, and as many folders as tell them apart: `train_r_0`."""
    paths = [[part for part in stem(frame.name).split("/") if part.strip(".")] for frame in frames]
    depths = range(1, max(map(len, paths), default=0) + 2)
    choices = [[_safe("_".join(parts[-depth:])) for parts in paths] for depth in depths]
    names = max(choices, key=lambda names: len({name.casefold() for name in names}))
    return [replace(frame, name=name) for frame, name in zip(frames, _numbered(names), strict=True)]


def _safe(name: str) -> str:
    """By the rules of Windows, which are the strictest."""
    name = re.sub(r'[\x00-\x1f<>:"\\|?*\ud800-\udfff]', "_", name).encode()[-_MAX_BYTES:].decode(errors="ignore")
    return re.sub(r"(?i)^(con|prn|aux|nul|com\d|lpt\d)(?=\.|$)", r"\1_", name.strip(". ")) or "frame"


def _numbered(names: list[str]) -> list[str]:
    """Repeats become `name_2`, `name_3` and so on."""
    taken = {name.casefold() for name in names}
    counts: dict[str, int] = {}
    result = []
    for name in names:
        key = name.casefold()
        counts[key] = counts.get(key, 0) + 1
        while counts[key] > 1 and f"{key}_{counts[key]}" in taken:
            counts[key] += 1
        result.append(name if counts[key] == 1 else f"{name}_{counts[key]}")
    return result
