"""COLMAP's sparse models, in text and in binary.

`pycolmap` is a large wheel that some platforms lack, and only three simple tables are needed here.
"""

from __future__ import annotations

import struct
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import numpy as np

from cupynn.apps.files import read_bytes, text_lines
from cupynn.apps.scene.checks import lens, naming, number, positive, rigid, side
from cupynn.apps.scene.frames import Frame

Row = TypeVar("Row")

# In the order of the numbers that binary files use. Those without parameters here are not supported.
_MODELS = {
    "SIMPLE_PINHOLE": "f cx cy",
    "PINHOLE": "fx fy cx cy",
    "SIMPLE_RADIAL": "f cx cy k1",
    "RADIAL": "f cx cy k1 k2",
    "OPENCV": "fx fy cx cy k1 k2 p1 p2",
    "OPENCV_FISHEYE": "fx fy cx cy k1 k2 k3 k4",
    "FULL_OPENCV": "fx fy cx cy k1 k2 p1 p2 k3 k4 k5 k6",
    "FOV": "",
    "SIMPLE_RADIAL_FISHEYE": "f cx cy k1",
    "RADIAL_FISHEYE": "f cx cy k1 k2",
    "THIN_PRISM_FISHEYE": "",
    "RAD_TAN_THIN_PRISM_FISHEYE": "",
    "SIMPLE_DIVISION": "",
    "DIVISION": "",
    "SIMPLE_FISHEYE": "f cx cy",
    "FISHEYE": "fx fy cx cy",
    "EUCM": "",
    "EQUIRECTANGULAR": "",
}


class _Camera(NamedTuple):
    id: int
    model: str
    width: Any
    height: Any
    parameters: Sequence[Any]


class _Image(NamedTuple):
    name: str
    camera: int
    pose: Sequence[float]  # World to camera: a quaternion wxyz, then a translation.


class _Cursor:
    """Reads little-endian values one after another."""

    def __init__(self, data: bytes) -> None:
        self.data, self.offset = data, 0

    def skip(self, size: int) -> int:
        start, self.offset = self.offset, self.offset + size
        if self.offset > len(self.data):
            raise ValueError("the file is cut off, or is not a COLMAP model")
        return start

    def take(self, layout: str) -> tuple[Any, ...]:
        return struct.unpack_from("<" + layout, self.data, self.skip(struct.calcsize("<" + layout)))

    def name(self) -> str:
        end = self.data.find(b"\0", self.offset)
        start = self.skip((len(self.data) if end < 0 else end) + 1 - self.offset)
        return self.data[start:end].decode(errors="replace")


def cameras_file(folder: Path) -> Path | None:
    """That of the folder's model, binary before text, if it has one."""
    return next(filter(Path.is_file, (_file(folder, f"cameras{suffix}") for suffix in (".bin", ".txt"))), None)


def _file(folder: Path, name: str) -> Path:
    """Its name may be in any case, as on Windows."""
    others = (path for path in sorted(folder.glob("*.*")) if path.name.lower() == name.lower())
    return folder / name if (folder / name).exists() else next(others, folder / name)


def read_model(folder: Path, suffix: str) -> list[Frame]:
    """The frames in name order. Their names are the paths that the model gives, and they have no pictures yet."""
    images = sorted(_rows(_file(folder, f"images{suffix}"), _binary_image, _text_image))
    if not images:
        raise ValueError(f"{folder}: the model has no images")
    cameras: dict[int, _Camera] = {}
    for camera in _rows(_file(folder, f"cameras{suffix}"), _binary_camera, _text_camera):
        if cameras.setdefault(camera.id, camera) != camera:
            raise ValueError(f"{folder}: two different cameras have the id {camera.id}")
        if not _MODELS.get(camera.model):  # Its length is unknown, so nothing after it can be read.
            user = next((f"frame {image.name}" for image in images if image.camera == camera.id), f"camera {camera.id}")
            with naming(f"{folder}: {user}"):
                lens(camera.model, {})
    with naming(str(folder)):
        return [_frame(image, cameras) for image in images]


def read_points(folder: Path, suffix: str) -> np.ndarray | None:
    """A model that was written from known poses has none."""
    path = _file(folder, f"points3D{suffix}")
    if not path.is_file() or path.stat().st_size < 8:
        return None
    points = np.array(list(_rows(path, _binary_point, _text_point)), np.float64).reshape(-1, 3)
    points = points[np.isfinite(points).all(axis=1)]
    return points if len(points) else None


def _rows(path: Path, binary: Callable[[_Cursor], Row], text: Callable[[str], Row | None]) -> Iterator[Row]:
    with naming(str(path)):
        data = read_bytes(path)
        if path.suffix.lower() == ".bin":
            cursor = _Cursor(data)
            yield from (binary(cursor) for _ in range(cursor.take("Q")[0]))
            return
        for index, line in enumerate(text_lines(data), 1):
            with naming(f"line {index}"):
                row = text(line) if line and not line.startswith("#") else None
            if row is not None:
                yield row


def _binary_camera(cursor: _Cursor) -> _Camera:
    camera, index, width, height = cursor.take("IIQQ")
    model = list(_MODELS)[index] if index < len(_MODELS) else f"number {index}"
    return _Camera(camera, model, width, height, cursor.take(f"{len(_MODELS.get(model, '').split())}d"))


def _binary_image(cursor: _Cursor) -> _Image:
    _, *pose, camera = cursor.take("I7dI")
    name = cursor.name()
    cursor.skip(24 * cursor.take("Q")[0])  # Keypoints.
    return _Image(name, camera, pose)


def _binary_point(cursor: _Cursor) -> Sequence[float]:
    *position, sightings = cursor.take("8x3d11xQ")
    cursor.skip(8 * sightings)
    return position


def _text_camera(line: str) -> _Camera:
    words = line.split()
    if len(words) < 5 or not words[0].isdecimal():
        raise ValueError(f"expected a camera's id, model, width, height and parameters, got {line[:60]!r}")
    return _Camera(int(words[0]), words[1].upper(), words[2], words[3], words[4:])


def _text_image(line: str) -> _Image | None:
    """Lines of keypoints are known by their form, since editors and scripts drop the empty ones."""
    words = line.split()
    if len(words) % 3 == 0 and words[-1].lstrip("-").isdecimal():
        return None
    if len(words) < 10 or not (words[0] + words[8]).isdecimal():
        raise ValueError(f"expected an image's id, quaternion, translation, camera id and name, got {line[:60]!r}")
    name = line.split(maxsplit=9)[9]
    with naming(f"frame {name}"):
        return _Image(name, int(words[8]), [number("each part of the pose", word) for word in words[1:8]])


def _text_point(line: str) -> Sequence[float]:
    words = line.split(maxsplit=4)
    if len(words) < 4:
        raise ValueError(f"expected a point's id and three coordinates, got {line[:60]!r}")
    return [float(word) for word in words[1:4]]


def _frame(image: _Image, cameras: dict[int, _Camera]) -> Frame:
    with naming(f"frame {image.name}"):
        if image.camera not in cameras:
            raise ValueError(f"its camera, {image.camera}, is not in the model")
        camera = cameras[image.camera]
        keys = _MODELS.get(camera.model, "").split()
        if len(camera.parameters) != len(keys):
            raise ValueError(f"a {camera.model} camera has {len(keys)} parameters, got {len(camera.parameters)}")
        values = dict(zip(keys, camera.parameters, strict=True))
        width, height = side("the width", camera.width), side("the height", camera.height)
        fx, fy = (positive("the focal length", values.get(key, values.get("f"))) for key in ("fx", "fy"))
        centre = number("cx", values["cx"]) / width, number("cy", values["cy"]) / height
        name, focal = image.name.replace("\\", "/"), (fx / width, fy / height)
        return Frame(name, _pose(image.pose), (width, height), focal, centre, *lens(camera.model, values))


def _pose(values: Sequence[float]) -> np.ndarray:
    from scipy.spatial.transform import Rotation

    if not (np.abs(values) < 1e100).all():
        raise ValueError("the pose holds a number that is not finite")
    if np.linalg.norm(values[:4]) < 1e-6:
        raise ValueError("the pose is singular: its quaternion is 0")
    axes = Rotation.from_quat(np.roll(values[:4], -1)).as_matrix().T
    return rigid(np.column_stack([axes * [1, -1, -1], -axes @ values[4:]]))  # COLMAP's y is down, and its z forward.
