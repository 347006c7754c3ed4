"""Finds the cameras in a folder, and splits its photographs into those to train on and those to score."""

from __future__ import annotations

import errno
import os
import posixpath
from dataclasses import replace
from pathlib import Path

from cupynn.apps.scene import idr
from cupynn.apps.scene.album import Album
from cupynn.apps.scene.colmap import cameras_file, read_model, read_points
from cupynn.apps.scene.frames import Frame, Scene
from cupynn.apps.scene.names import renamed, stem
from cupynn.apps.scene.transforms import read_transforms
from cupynn.common.files import PathLike
from cupynn.common.notices import Notices

HOLD_OUT_EVERY = 8

_MODEL_FOLDERS = (".", "0", "sparse/0", "sparse", "colmap/sparse/0", "colmap/sparse", "dense/0/sparse", "dense/sparse")
_MODEL_FILES = ("cameras", "images", "points3d", "frames", "rigs")


def read_scene(path: PathLike) -> Scene:
    """Reads a `transforms.json`, a COLMAP model or IDR's cameras, or a folder with one, and the pictures' sizes."""
    sources = _sources(Path(path))
    if _is_colmap(sources[0]):
        album, scene = _read_colmap(sources)
    else:
        album, scene = (_read_idr if _is_idr(sources[0]) else _read_json)(sources[0])
    if not scene.train:
        where = f": the first should be {album.root / album.missing[0]}" if album.missing else ""
        raise FileNotFoundError(f"{sources[0]}: none of the pictures to train on exists{where}")
    _warn_of_missing(album)
    train, test = (scene.train, scene.test) if scene.test else _held_out(scene.train)
    frames = renamed(train + test)
    return replace(scene, train=frames[: len(train)], test=frames[len(train) :])


def read_cameras(path: PathLike) -> list[Frame]:
    """Every frame of a file that `read_scene` reads, without pictures or masks. `size` is None if the file has none."""
    source = _sources(Path(path))[0]
    if _is_colmap(source):
        frames = read_model(source.parent, source.suffix)
    else:
        frames = idr.read_projections(source)[0] if _is_idr(source) else read_transforms(source).frames
    return renamed([replace(frame, mask=None) for frame in frames])


def _is_colmap(path: Path) -> bool:
    return path.stem.lower() in _MODEL_FILES and path.suffix.lower() in (".bin", ".txt")


def _is_idr(path: Path) -> bool:
    return path.suffix.lower() == ".npz"


def _sources(path: Path) -> list[Path]:
    """One JSON or IDR file, or a file of each COLMAP model, the likeliest first."""
    if not path.exists():
        raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), str(path))
    if not path.is_dir():
        return [path]
    if usual := [file for file in (path / "transforms_train.json", path / "transforms.json") if file.is_file()]:
        return _first_of(usual, usual)
    if archives := [path / name for name in idr.NAMES if (path / name).is_file()]:
        return archives[:1]
    if models := list(filter(None, (cameras_file(path / name) for name in _MODEL_FOLDERS))):
        return models
    others = sorted(path.glob("transforms*.json"))
    if len(others) > 1:
        raise ValueError(f"{path}: it holds {', '.join(file.name for file in others)}; give the path of the one to use")
    if not others:
        raise FileNotFoundError(
            f"{path}: found no cameras: expected transforms.json, transforms_train.json, cameras_sphere.npz, or a "
            "COLMAP model in sparse/0. COLMAP can compute them from the photographs."
        )
    return others


def _first_of(sources: list[Path], rivals: list[Path]) -> list[Path]:
    if others := [str(rival) for rival in rivals if rival != sources[0]]:
        Notices().warn("choice", f"using {sources[0]}; to use {' or '.join(others)} instead, give its path")
    return sources[:1]


def _read_json(path: Path) -> tuple[Album, Scene]:
    album, file = Album(path.parent), read_transforms(path)
    train = _listed(path, file.frames, file.train_names) or file.frames
    test = _listed(path, file.frames, file.test_names)
    if not file.train_names:
        train = [frame for frame in train if frame not in test] or train
    train = album.attach(train)
    test = _unseen(album.attach(test), train)
    for sibling in _held_out_files(path):
        test = test or _unseen(album.attach(read_transforms(sibling).frames), train)
    return album, Scene(train, test, file.aabb_scale)


def _listed(path: Path, frames: list[Frame], names: list[str]) -> list[Frame]:
    def key(name: str) -> str:
        return stem(posixpath.normpath(name))

    known, wanted = {key(frame.name) for frame in frames}, set(map(key, names))
    if unknown := [name for name in names if key(name) not in known]:
        raise ValueError(f"{path}: {unknown[0]} is listed for training or testing, but no frame has that file_path")
    return [frame for frame in frames if key(frame.name) in wanted]


def _held_out_files(path: Path) -> list[Path]:
    names = ("transforms_test.json", "transforms_val.json") if path.name == "transforms_train.json" else ()
    return [path.with_name(name) for name in names if path.with_name(name).is_file()]


def _unseen(test: list[Frame], train: list[Frame]) -> list[Frame]:
    """A picture that is trained on gives no fair score."""
    seen = {frame.picture for frame in train}
    return [frame for frame in test if frame.picture not in seen]


def _read_idr(path: Path) -> tuple[Album, Scene]:
    album, (frames, sphere) = Album(path.parent), idr.read_projections(path)
    return album, Scene(idr.checked(album.attach(idr.with_files(path, frames))), [], sphere=sphere)


def _read_colmap(sources: list[Path]) -> tuple[Album, Scene]:
    """The first model whose pictures exist."""
    failures = []
    for source in sources:
        folder = source.parent
        album, frames = Album(_colmap_root(folder)), read_model(folder, source.suffix)
        frames = [replace(frame, name=f"images/{frame.name}", mask=album.colmap_mask(frame.name)) for frame in frames]
        if train := album.attach(frames, may_shrink=True):
            if folder.name == "0" and cameras_file(folder.with_name("1")):
                _first_of([folder], [folder.with_name("1")])
            return album, Scene(train, [], points=read_points(folder, source.suffix))
        failures.append(album)
    return failures[0], Scene([], [])


def _colmap_root(model: Path) -> Path:
    """The nearest folder above the model that has `images`. A dense model's are never those of the project above it."""
    model = Path(os.path.abspath(model))
    folders = [model, *model.parents[:3]]
    for folder in folders:
        if folder.name == "dense" or folder.parent.name == "dense" and folder.name != "sparse":
            return folder
        if any(path.is_dir() for path in [folder / "images", *folder.glob("images_*")]):
            return folder
    return next((folder.parent for folder in folders if folder.name == "sparse"), model)


def _warn_of_missing(album: Album) -> None:
    if count := len(album.missing):
        frames = "1 frame whose picture is" if count == 1 else f"{count:,} frames whose pictures are"
        names = ", ".join(album.missing[:3]) + (f" and {count - 3:,} more" if count > 3 else "")
        Notices().warn("missing", f"{album.root}: skipping {frames} missing: {names}")


def _held_out(frames: list[Frame]) -> tuple[list[Frame], list[Frame]]:
    if len(frames) < HOLD_OUT_EVERY:
        return frames, []
    frames = sorted(frames, key=lambda frame: frame.name)
    return [frame for index, frame in enumerate(frames) if index % HOLD_OUT_EVERY], frames[::HOLD_OUT_EVERY]
