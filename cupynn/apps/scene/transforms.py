"""The `transforms.json` of Blender's scenes, instant-ngp and nerfstudio."""

from __future__ import annotations

import json
import math
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from cupynn.apps.files import read_bytes
from cupynn.apps.scene.checks import DISTORTION_KEYS, lens, naming, number, positive, rigid, side
from cupynn.apps.scene.frames import Frame, Mask, Pair, Size
from cupynn.common.checks import nearest, refusal
from cupynn.common.notices import Notices
from cupynn.common.text import decode

Keys = dict[str, Any]

_FOCAL_KEYS = (("fl_x", "camera_angle_x", "x_fov"), ("fl_y", "camera_angle_y", "y_fov"))
_OTHER_LENSES = ("latlong", "equirectangular", "orthographic", "ftheta_p1")  # instant-ngp's.


@dataclass(frozen=True)
class Transforms:
    frames: list[Frame]  # Their names and masks are the paths that the file gives. They have no pictures yet.
    aabb_scale: float | None
    train_names: list[str]  # nerfstudio's splits. Either may be empty.
    test_names: list[str]


@dataclass(frozen=True)
class _Intrinsics:
    """What a file says of a camera, in units that may need the picture's size."""

    pixels: tuple[float | None, ...]  # The focal lengths across and down.
    fractions: tuple[float | None, ...]  # The same, where the file gives an angle.
    centre: tuple[float | None, ...]  # In pixels.

    def __call__(self, size: Size) -> tuple[Pair, Pair]:
        fx, fy = (pixels or (part or 0) * n for pixels, part, n in zip(self.pixels, self.fractions, size, strict=True))
        cx, cy = (0.5 if pixels is None else pixels / n for pixels, n in zip(self.centre, size, strict=True))
        return ((fx or fy) / size[0], (fy or fx) / size[1]), (cx, cy)


def read_transforms(path: Path) -> Transforms:
    with naming(str(path)):
        shared = _parse(decode(read_bytes(path)))
        entries = shared.pop("frames")
        _warn_of_conflicts(path, shared, entries)
        frames = [_frame(shared, entry, index) for index, entry in enumerate(entries)]
        aabb_scale = positive("aabb_scale", shared["aabb_scale"]) if "aabb_scale" in shared else None
        held_out = _paths(shared, "test_filenames") or _paths(shared, "val_filenames")
        return Transforms(frames, aabb_scale, _paths(shared, "train_filenames"), held_out)


def _parse(text: str) -> Keys:
    try:
        content = _load_json(text)
    except RecursionError:
        raise ValueError("the JSON is nested too deeply") from None
    if not isinstance(content, dict) or not isinstance(content.get("frames"), list):
        raise ValueError('expected a JSON object with a list of "frames"')
    if not content["frames"]:
        raise ValueError('the list of "frames" is empty')
    for index, entry in enumerate(content["frames"]):
        if not isinstance(entry, dict):
            raise refusal(f"frame {index}", 'an object with a "transform_matrix"', entry)
    return content


def _load_json(text: str) -> Any:
    try:
        return json.loads(text, object_pairs_hook=_object)
    except json.JSONDecodeError as error:
        import json5  # It allows comments, as instant-ngp does, but is hundreds of times slower.

        with suppress(ValueError):
            return json5.loads(text, object_pairs_hook=_object)
        raise ValueError(f"not valid JSON at line {error.lineno}, column {error.colno}: {error.msg}") from None


def _object(pairs: Iterable[tuple[str, Any]]) -> Keys:
    """A null counts as absent. Keys are read in any case, since a missed one would silently take its default."""
    given = [(key.strip().lower(), value) for key, value in pairs if value is not None]
    keys = dict(given)
    if repeated := [key for key, value in given if keys[key] is not value and keys[key] != value]:
        raise ValueError(f"{repeated[0]!r} has two different values in one object")
    return keys


def _warn_of_conflicts(path: Path, shared: Keys, entries: list[Keys]) -> None:
    keys = [key for key in ("fl_x", "fl_y", "cx", "cy", "w", "h", *DISTORTION_KEYS) if key in shared]
    conflicts = [key for key in keys if any(entry.get(key, shared[key]) != shared[key] for entry in entries)]
    if conflicts and "camera_model" in shared:  # instant-ngp's files have no such key.
        Notices().warn(
            "conflicts",
            f"{path}: the file and its frames give different values of {', '.join(conflicts)}. Each frame's own are "
            "used, as in instant-ngp; nerfstudio would use the file's.",
        )


def _paths(keys: Keys, key: str) -> list[str]:
    paths = keys.get(key, [])
    if not isinstance(paths, list):
        raise refusal(key, "a list of paths", paths)
    return [_path(key, path) for path in paths]


def _path(key: str, value: Any) -> str:
    if not isinstance(value, str) or not value.strip() or "\0" in value:
        raise refusal(key, "a path", value)
    return value.strip().replace("\\", "/")


def _frame(shared: Keys, entry: Keys, index: int) -> Frame:
    with naming(f"frame {entry.get('file_path', index)}"):
        keys = _merged(shared, entry)
        name = _path("file_path", entry.get("file_path", f"{index:04}"))
        mask = Mask(Path(_path("mask_path", entry["mask_path"]))) if entry.get("mask_path") else None
        intrinsics = _intrinsics(keys)
        frame = Frame(name, _pose(entry), None, (1.0, 1.0), (0.5, 0.5), *_lens(keys), mask=mask, intrinsics=intrinsics)
        if "w" not in keys and "h" not in keys:
            return frame
        return frame.with_size((side("w", keys.get("w")), side("h", keys.get("h"))))


def _merged(shared: Keys, entry: Keys) -> Keys:
    """A frame's keys override the file's, also where the two spell the same thing differently."""
    if any(shared.keys() & set(keys) and entry.keys() & set(keys) for keys in _FOCAL_KEYS):
        shared = {key: value for key, value in shared.items() if key not in _FOCAL_KEYS[0] + _FOCAL_KEYS[1]}
    return _spelt_out(shared) | _spelt_out(entry)


def _spelt_out(keys: Keys) -> Keys:
    values = keys.get("distortion_params", [])
    if not isinstance(values, list) or len(values) not in (0, 6):
        raise refusal("distortion_params", f"a list of {', '.join(DISTORTION_KEYS)}", values)
    return keys | dict(zip(DISTORTION_KEYS, values, strict=False))


def _pose(entry: Keys) -> np.ndarray:
    if "transform_matrix" not in entry:
        raise ValueError(f"it has no transform_matrix{nearest('transform_matrix', entry)}")
    try:
        matrix = np.array(entry["transform_matrix"], np.float64)
    except (TypeError, ValueError, OverflowError):
        matrix = np.empty(0)
    if matrix.shape not in ((4, 4), (3, 4), (16,), (12,)):
        raise refusal("transform_matrix", "three or four rows of four numbers", entry["transform_matrix"])
    matrix = matrix.reshape(-1, 4)
    pose = rigid(matrix[:3])
    if len(matrix) == 4 and not np.allclose(matrix[3], [0, 0, 0, 1], atol=1e-4):
        raise ValueError(f"the pose's last row must be 0, 0, 0, 1, got {matrix[3].tolist()}; is it transposed?")
    return pose


def _intrinsics(keys: Keys) -> _Intrinsics:
    pixels = tuple(positive(key, keys[key]) if key in keys else None for key, _, _ in _FOCAL_KEYS)
    fractions = tuple(None if key in keys else _from_angle(keys, *angles) for key, *angles in _FOCAL_KEYS)
    if not any(pixels + fractions):
        raise ValueError("it has no focal length: expected fl_x or camera_angle_x, in the frame or in the file")
    return _Intrinsics(
        pixels, fractions, tuple(number(key, keys[key]) if key in keys else None for key in ("cx", "cy"))
    )


def _from_angle(keys: Keys, radians: str, degrees: str) -> float | None:
    """The focal length as a fraction of the picture's side."""
    for key, half_turn, unit in (radians, math.pi, "π, in radians"), (degrees, 180, "180, in degrees"):
        if key in keys:
            if not 1e-9 < (angle := number(key, keys[key])) < half_turn:
                raise refusal(key, f"between 0 and {unit}", keys[key])
            return 0.5 / math.tan(angle / half_turn * math.pi / 2)
    return None


def _lens(keys: Keys) -> tuple[tuple[float, ...], bool]:
    flag = str(keys.get("is_fisheye", False)).strip().lower()
    if flag not in ("true", "false", "1", "0", "1.0", "0.0"):
        raise refusal("is_fisheye", "true or false", keys["is_fisheye"])
    model = next((key for key in _OTHER_LENSES if keys.get(key)), str(keys.get("camera_model", "OPENCV")))
    return lens("OPENCV_FISHEYE" if flag in ("true", "1", "1.0") and model == "OPENCV" else model, keys)
