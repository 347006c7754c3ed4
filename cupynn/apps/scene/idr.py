"""IDR's and NeuS's `cameras_sphere.npz`, with the folders `image` and `mask` beside it."""

from __future__ import annotations

import io
import re
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

import numpy as np

from cupynn.apps.files import parsing, read_bytes
from cupynn.apps.scene.checks import naming, rigid
from cupynn.apps.scene.frames import Frame, Mask, Pair, Size, Sphere
from cupynn.apps.scene.names import SUFFIXES

NAMES = "cameras_sphere.npz", "cameras.npz"

_MOST_SKEW = 1e-3  # Of the focal length. That moves a pixel in the corner of a large picture by about a half.
_MOST_OFF_CENTRE = 0.24  # Of a side. Twice the size gives 0.25, and half of it 0.5.


def read_projections(path: Path) -> tuple[list[Frame], Sphere | None]:
    """The frames are named by their numbers, and have no size. The sphere holds the object."""
    with naming(str(path)):
        data = read_bytes(path)
        with parsing("a NumPy .npz archive"), np.load(io.BytesIO(data)) as archive:
            keys = filter(None, (re.fullmatch(r"(world|scale)_mat_(\d+)", key) for key in archive))
            matrices = {f"{key[1]}_mat_{int(key[2])}": archive[key[0]] for key in keys}
        numbers = sorted(int(key.rpartition("_")[2]) for key in matrices if key.startswith("world"))
        if not numbers:
            raise ValueError("it has no cameras: expected the arrays world_mat_0, world_mat_1 and so on")
        return [_frame(matrices, number) for number in numbers], _sphere(matrices)


def _matrix(matrices: Mapping[str, np.ndarray], key: str) -> np.ndarray:
    matrix = matrices.get(key, np.empty(0))
    if matrix.shape not in ((4, 4), (3, 4)) or matrix.dtype.kind not in "fiu" or not np.isfinite(matrix).all():
        raise ValueError(f"{key} must be three or four rows of four finite numbers")
    # A projection means the same at any scale.
    if len(matrix) == 4 and (matrix[3, :3].any() or key.startswith("scale") and abs(matrix[3, 3] - 1) > 1e-6):
        raise ValueError(f"the last row of {key} must be 0, 0, 0, 1; is it transposed?")
    return matrix[:3].astype(np.float64)


def _frame(matrices: Mapping[str, np.ndarray], number: int) -> Frame:
    from scipy.linalg import rq

    with naming(f"frame {number}"):
        projection = _matrix(matrices, f"world_mat_{number}")
        if np.linalg.cond(projection[:, :3]) > 1e9:
            raise ValueError("the pose is singular: its three axes do not span space")
        lens, rotation = rq(projection[:, :3] * np.sign(np.linalg.det(projection[:, :3])))
        signs = np.sign(np.diag(lens))
        lens, rotation = lens * signs / abs(lens[2, 2]), signs[:, None] * rotation
        if abs(lens[0, 1]) > _MOST_SKEW * lens[0, 0]:
            raise ValueError("the camera's pixels are skewed, which is not supported")
        position = -np.linalg.solve(projection[:, :3], projection[:, 3])
        pose = rigid(np.column_stack([rotation.T * [1, -1, -1], position]))

    def intrinsics(size: Size) -> tuple[Pair, Pair]:
        """As in NeuS, the middles of pixels are at whole numbers."""
        return tuple((np.diag(lens)[:2] / size).tolist()), tuple(((lens[:2, 2] + 0.5) / size).tolist())

    return Frame(f"{number:03}", pose, None, (1.0, 1.0), intrinsics=intrinsics)


def _sphere(matrices: Mapping[str, np.ndarray]) -> Sphere | None:
    scales = {key: _matrix(matrices, key) for key in matrices if key.startswith("scale")}
    if not scales:
        return None
    (name, first), *_ = scales.items()
    if not (radius := float(np.linalg.norm(first[:, :3], 2))):
        raise ValueError(f"{name} is zero")
    if others := [key for key, scale in scales.items() if abs(scale - first).max() > 1e-4 * radius]:
        raise ValueError(f"{others[0]} differs from {name}, but the object has only one sphere")
    return Sphere(first[:, 3], radius)


def with_files(path: Path, frames: list[Frame]) -> list[Frame]:
    """Names each frame by its picture's path, and gives it its mask if there are any."""
    pictures = _paired(path, frames, "image", "images")
    masks = _paired(path, frames, "mask", "masks")
    result = []
    for frame in frames:
        if masks and frame.name in pictures and frame.name not in masks:
            raise ValueError(f"{path}: frame {pictures[frame.name]} has no mask, but others do")
        mask = Mask(Path(masks[frame.name]), is_matte=True) if frame.name in masks else None
        result.append(replace(frame, name=pictures.get(frame.name, f"image/{frame.name}"), mask=mask))
    return result


def _paired(path: Path, frames: list[Frame], *folders: str) -> dict[str, str]:
    """By the frames' names. Files pair with the cameras by their numbers if they can, and otherwise in order."""
    folder = next((each for each in sorted(path.parent.iterdir()) if each.name.lower() in folders), None)
    files = sorted(file for file in folder.glob("[!.]*") if file.suffix.lower() in SUFFIXES) if folder else []
    names, paths = [frame.name for frame in frames], [f"{file.parent.name}/{file.name}" for file in files]
    numbers, rename = _numbers(files), "name them 000, 001 and so on, after their cameras"
    if len(set(numbers)) == len(files) and all(len(each) == 1 for each in numbers):
        numbered = {f"{number:03}": path for (number,), path in zip(numbers, paths, strict=True)}
        if numbered.keys() <= set(names):
            if numbered and names[0] not in numbered:
                raise ValueError(
                    f"{folder}: it is unclear whether picture {names[0]} is missing, or the pictures are counted from "
                    f"a later number than the cameras; add that picture, or {rename}"
                )
            return numbered
    if len(files) != len(frames):
        raise ValueError(f"{path}: it has {len(frames):,} cameras, but {folder} has {len(files):,} pictures")
    if sorted(files, key=_natural) != files:
        raise ValueError(f"{folder}: the order of its pictures is unclear; {rename}")
    return dict(zip(names, paths, strict=True))


def _numbers(files: list[Path]) -> list[tuple[int, ...]]:
    """Those in each name, without any that all the names share, such as the 24 of scan24_7.png."""
    numbers = [tuple(map(int, re.findall(r"[0-9]+", file.stem))) for file in files]
    if len(set(numbers)) < 2 or len(set(map(len, numbers))) > 1:
        return numbers
    return list(zip(*(column for column in zip(*numbers, strict=True) if len(set(column)) > 1), strict=True))


def _natural(file: Path) -> str:
    """Sorts 9 before 10."""
    return re.sub(r"[0-9]+", lambda digits: digits[0].zfill(20), file.name)


def checked(frames: list[Frame]) -> list[Frame]:
    """The file has no sizes. A picture that was scaled after its camera was found shows in where its centre lies."""
    for frame in frames:
        if max(abs(share - 0.5) for share in frame.centre) > _MOST_OFF_CENTRE and frame.size:
            x, y = np.multiply(frame.centre, frame.size)
            raise ValueError(
                f"frame {frame.name}: the picture's size is {frame.size[0]} x {frame.size[1]}, but its camera's centre "
                f"is at {x:.0f}, {y:.0f}; was it scaled?"
            )
    return frames
