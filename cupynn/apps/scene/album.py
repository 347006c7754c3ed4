"""Finds the picture and the mask of each frame, and checks their sizes."""

from __future__ import annotations

import re
import unicodedata
import warnings
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from cupynn.apps.scene.checks import naming
from cupynn.apps.scene.frames import Frame, Mask, Size
from cupynn.apps.scene.names import SUFFIXES, stem
from cupynn.apps.scene.pictures import stored_sizes
from cupynn.common.notices import Notices


class Album:
    """The files of a scene's folder. Names match in any case, as on the system where the cameras may have been made."""

    def __init__(self, root: Path) -> None:
        self.root = root
        self.missing: list[str] = []
        self._listings: dict[Path, dict[str, Path]] = {}

    def attach(self, frames: Sequence[Frame], *, may_shrink: bool = False) -> list[Frame]:
        """The frames whose pictures exist, with them. The others' names go to `missing`.

        Pictures in a folder such as `images_4` are smaller than their cameras say. With `may_shrink`, others may be.
        """
        for factor in [1, *self._factors()]:
            pictures = [self.picture(_in_smaller_folder(frame.name, factor)) for frame in frames]
            if any(pictures):
                break
        self.missing += [frame.name for frame, picture in zip(frames, pictures, strict=True) if not picture]
        found = [
            replace(frame, picture=picture, mask=self._mask(frame, picture, factor))
            for frame, picture in zip(frames, pictures, strict=True)
            if picture
        ]
        return _sized(found, factor, may_shrink)

    def picture(self, path: str) -> Path | None:
        """The suffix may be missing, and an absolute path may be that of another machine."""
        for place in _places(path):
            for suffix in ("", *SUFFIXES):
                if found := self._file(place + suffix):
                    return found
        return None

    def _file(self, path: str) -> Path | None:
        found = self.root
        with suppress(OSError):  # A name that is too long, or a folder that cannot be listed.
            for part in Path(path).parts:
                found = found / part if (found / part).exists() else self._listing(found).get(_key(part), found / part)
            return found if found.is_file() else None
        return None

    def _listing(self, folder: Path) -> dict[str, Path]:
        if folder not in self._listings:
            self._listings[folder] = {_key(path.name): path for path in sorted(folder.iterdir())}
        return self._listings[folder]

    def _factors(self) -> list[int]:
        matches = (re.fullmatch(r"images_([1-9]\d*)", path.name) for path in self.root.glob("images_*"))
        return sorted(int(match[1]) for match in matches if match)

    def _mask(self, frame: Frame, picture: Path, factor: int) -> Mask | None:
        if frame.mask:
            given = frame.mask.path.as_posix()
            if path := self.picture(_in_smaller_folder(given, factor)) or self.picture(given):
                return replace(frame.mask, path=path)
            raise FileNotFoundError(f"frame {frame.name}: its mask, {self.root / given}, does not exist")
        dynamic = picture.with_name(f"dynamic_mask_{picture.stem}.png")
        return Mask(dynamic, inverted=True) if dynamic.is_file() else None

    def colmap_mask(self, name: str) -> Mask | None:
        """COLMAP's own is `masks/a.jpg.png`. Other tools write `masks/a.png`."""
        for folder in ["masks", *(f"masks_{factor}" for factor in self._factors())]:
            if path := self._file(f"{folder}/{name}.png") or self.picture(f"{folder}/{stem(name)}"):
                return Mask(path.relative_to(self.root))
        return None


def _key(name: str) -> str:
    return unicodedata.normalize("NFKC", name).casefold()


def _places(path: str) -> Iterator[str]:
    yield path
    if re.match(r"/|[A-Za-z]:/", path):
        parts = [part for part in path.split("/")[1:] if part]
        yield from ("/".join(parts[start:]) for start in range(len(parts)))


def _in_smaller_folder(path: str, factor: int) -> str:
    return path if factor == 1 else re.sub(r"(^|/)(images|masks)/", rf"\1\2_{factor}/", path, count=1)


def _sized(frames: list[Frame], factor: float, may_shrink: bool) -> list[Frame]:
    sizes = [_picture_sizes(frame) for frame in frames]
    if may_shrink and factor == 1:
        factor = _common_factor(frames, sizes)
    # A file that gives no size has one camera for all its pictures, unless its frames have their own.
    usual: dict[object, list[Size]] = {}
    for frame, (stored, _) in zip(frames, sizes, strict=True):
        usual.setdefault(frame.intrinsics, []).append(stored)
    result = []
    for frame, (stored, upright) in zip(frames, sizes, strict=True):
        with naming(f"frame {frame.name}"):
            if frame.size is None:
                frame = _with_usual_size(frame, stored, usual[frame.intrinsics], factor)
            result.append(_matched(frame, stored, upright, factor))
    return result


def _picture_sizes(frame: Frame) -> tuple[Size, Size]:
    assert isinstance(frame.picture, Path)
    with naming(f"frame {frame.name}"), warnings.catch_warnings():
        warnings.simplefilter("ignore")  # Pillow warns of large pictures and of damaged tags.
        return stored_sizes(frame.picture)


def _common_factor(frames: list[Frame], sizes: list[tuple[Size, Size]]) -> float:
    """By which all the pictures have been made smaller than their cameras, or else 1."""
    pairs = [(frame.size, stored) for frame, (stored, _) in zip(frames, sizes, strict=True) if frame.size]
    factor = max(pairs[0][0]) / max(pairs[0][1]) if pairs else 1
    if factor < 1.1 or not all(_fits(stored, size, factor) for size, stored in pairs):
        return 1
    camera, picture = map(_text, pairs[0])
    Notices().warn(
        "size",
        f"frame {frames[0].name}: the picture's size is {picture}, but its camera's is {camera}. "
        "All the pictures are smaller by that factor, so the cameras are scaled to match.",
    )
    return factor


def _with_usual_size(frame: Frame, stored: Size, sizes: list[Size], factor: float) -> Frame:
    usual = max(dict.fromkeys(sizes), key=sizes.count)
    if stored != usual:
        raise ValueError(f"the picture's size is {_text(stored)}, but its camera's other pictures have {_text(usual)}")
    return frame.with_size((round(usual[0] * factor), round(usual[1] * factor)))


def _matched(frame: Frame, stored: Size, upright: Size, factor: float) -> Frame:
    """COLMAP, instant-ngp and nerfstudio ignore EXIF orientation, so it counts only if the size demands it."""
    assert frame.size
    size = next((size for size in (stored, upright) if _fits(size, frame.size, factor)), None)
    if size is None:
        shrunk = "" if factor == 1 else f", which should be {factor:g} times as large"
        raise ValueError(f"the picture's size is {_text(stored)}, but its camera's is {_text(frame.size)}{shrunk}")
    if frame.mask:
        mask = stored_sizes(frame.mask.path)[0]
        small, large = sorted([mask, size])
        if not _fits(small, large, max(large) / max(small)):
            raise ValueError(f"the size of its mask, {frame.mask.path}, is {_text(mask)}, not {_text(size)}")
    return replace(frame, size=size, turned=size != stored)


def _fits(size: Size, full: Size, factor: float) -> bool:
    """Tools round a smaller size up or down."""
    return size == full if factor == 1 else all(abs(a - b / factor) <= 1 for a, b in zip(size, full, strict=True))


def _text(size: Size) -> str:
    return f"{size[0]} x {size[1]}"
