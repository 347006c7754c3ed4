"""`render_nerf`: from a fitted scene to pictures, depth maps and animations."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

import cupynn as cn
from cupynn.apps.files import FitError, blaming, prepare_folder, refusing
from cupynn.apps.nerf.model import RadianceField
from cupynn.apps.neus.model import Background, Surface
from cupynn.apps.scene.frames import Frame
from cupynn.apps.scene.pictures import scaled_size
from cupynn.apps.scene.read import read_cameras
from cupynn.apps.volume.drawing import Painter, View, in_bytes
from cupynn.apps.volume.layer import RADIANCE, Layer, load
from cupynn.common import checks
from cupynn.common.files import PathLike, replacing
from cupynn.runtime.discovery import DeviceLike, resolve
from cupynn.training.progress import progress_bar

ORBIT, DEPTH = "orbit.gif", "depth"
BACKGROUNDS = {"black": 0.0, "white": 1.0}
ORBIT_SIDE, ORBIT_MILLISECONDS = 800, 70

_SIGNATURE = "cupynn render"
_NOT_OURS = "this file would be overwritten, and `cupynn render` did not write it"


def render_nerf(
    fit: PathLike,
    *,
    out: PathLike,
    cameras: PathLike | None = None,
    background: str = "black",
    depth: bool = False,
    device: DeviceLike = None,
    progress: bool = True,
) -> list[Path]:
    """Draws new views of a scene that `fit_nerf` or `fit_neus` has fitted.

    Args:
        fit: The folder of that fit, or its radiance.safetensors.
        out: The folder for the pictures. It is made if it does not exist.
        cameras: A camera file such as a fit reads, in the scene's coordinates. Its pictures need not exist. Each
            frame gives a PNG that is named after it, of the size in the file or else of the fit's pictures. Without
            cameras, the result is orbit.gif, which goes around the scene.
        background: "black" or "white", for where the scene is empty.
        depth: Whether to write depth maps too, in the folder "depth" inside `out`. A frame gets a PNG to look at, and
            a .npy file with each pixel's distance from the camera in the scene's units, which is NaN where it is empty.
        device: "cpu", "cuda" or "cuda:N". By default, the GPU if there is one.
        progress: Whether to show a progress bar.

    Returns:
        The paths of the files that it wrote.

    Raises:
        FitError: The fit, the cameras, a setting or the folder cannot be used. This comes before any file is written.

    Example:
        >>> import json
        >>> from pathlib import Path
        >>> from cupynn.apps import fit_nerf, render_nerf
        >>> result = fit_nerf(out="scene", steps=2, downscale=16, device="cpu", progress=False)
        >>> frame = {"file_path": "above", "transform_matrix": [[1, 0, 0, 0], [0, 1, 0, 0], [0, 0, 1, 4]]}
        >>> size = Path("path.json").write_text(json.dumps({"camera_angle_x": 0.7, "frames": [frame]}))
        >>> paths = render_nerf("scene", out="views", cameras="path.json", device="cpu", progress=False)
        >>> [path.name for path in paths]
        ['above.png']
    """
    source, folder = Path(fit) / RADIANCE if Path(fit).is_dir() else Path(fit), Path(out)
    try:
        level, place = BACKGROUNDS[checks.one_of(*BACKGROUNDS)("the background", background)], resolve(device)
    except (ValueError, RuntimeError) as error:
        raise FitError(str(error)) from error
    with blaming(source):
        layers, metadata = load(source, (RadianceField, Surface, Background), place)
        frames = _orbit(metadata)
    with refusing():
        frames = frames if cameras is None else [_sized(frame, metadata) for frame in read_cameras(cameras)]
        names = [ORBIT] if cameras is None else [f"{frame.name}.png" for frame in frames]
        folders = [folder, folder / DEPTH][: 1 + depth]
        _check_no_photograph_is_lost([each / name for each in folders for name in names])
        for picture in [folder / DEPTH / name for name in names] if depth and cameras is not None else ():
            if picture.with_suffix(".npy").exists() and not picture.exists():
                raise ValueError(f"{picture.with_suffix('.npy')}: {_NOT_OURS}")
        views = _views(layers, frames, progress)
    for each in folders:
        prepare_folder(each, names, None)
    if cameras is None:
        return _write_orbit(folder, views, level, depth)
    written = []
    for view, frame in zip(views, frames, strict=True):
        written.append(_write_pictures(folder / f"{frame.name}.png", [_colours(view, level)]))
        if depth:
            written += _write_depth(folder / DEPTH, frame.name, _distances(view) * layers[0].space.side)
    return written


def _orbit(metadata: dict[str, Any]) -> list[Frame]:
    try:
        (width, height), (fx, fy) = map(int, metadata["size"]), map(float, metadata["focal"])
        size = scaled_size((width, height), max(metadata["downscale"], max(width, height) / ORBIT_SIDE))
        return [Frame("", pose, size, (fx, fy)) for pose in np.array(metadata["orbit"], float).reshape(-1, 3, 4)]
    except (KeyError, TypeError, ValueError, OverflowError):
        raise ValueError("its cameras are damaged") from None


def _sized(frame: Frame, metadata: dict[str, Any]) -> Frame:
    """A focal length in pixels is that of the fit's pictures before they were scaled down."""
    if frame.size:
        return frame
    return frame.with_size(metadata["size"]).with_size(scaled_size(metadata["size"], metadata["downscale"]))


def _check_no_photograph_is_lost(paths: Sequence[Path]) -> None:
    """Our own pictures say so, and may be replaced."""
    from PIL import Image

    for path in filter(Path.is_file, paths):
        with blaming(path), Image.open(path) as image:
            if _SIGNATURE not in (image.info.get("Software"), image.info.get("comment", b"").decode(errors="replace")):
                raise ValueError(_NOT_OURS)


def _views(layers: Sequence[Layer], frames: Sequence[Frame], progress: bool) -> Iterator[View]:
    painter = Painter(layers, frames)

    def views() -> Iterator[View]:
        with progress_bar(len(frames), progress, str, "view") as advance:
            for index in range(len(frames)):
                yield painter.draw(index)
                advance()

    return views()


def _colours(view: View, background: float) -> np.ndarray:
    return in_bytes(view.colour + (1 - view.opacity) * background)


def _distances(view: View) -> np.ndarray:
    return cn.where(view.opacity > 0.5, view.depth / view.opacity, np.nan)[..., 0].numpy()


def _shades(distances: np.ndarray) -> np.ndarray:
    """The nearest is white, the farthest dark grey, and emptiness black."""
    nearness, is_seen = 1 / distances, np.isfinite(distances)
    low, high = np.quantile(nearness[is_seen], (0.01, 0.99)) if is_seen.any() else (0, 1)
    return np.where(is_seen, np.interp(nearness, (low, high), (48, 255)), 0).astype(np.uint8)


def _write_orbit(folder: Path, views: Iterator[View], background: float, depth: bool) -> list[Path]:
    colours, distances = [], []
    for view in views:
        colours.append(_colours(view, background))
        if depth:
            distances.append(_distances(view))
    written = [_write_pictures(folder / ORBIT, colours)]
    return [*written, _write_pictures(folder / DEPTH / ORBIT, list(_shades(np.array(distances))))] if depth else written


def _write_depth(folder: Path, name: str, distances: np.ndarray) -> list[Path]:
    picture = _write_pictures(folder / f"{name}.png", [_shades(distances)])  # First, since it shows whose they are.
    with replacing(folder / f"{name}.npy") as partial, open(partial, "wb") as file:
        np.save(file, distances)
    return [picture, folder / f"{name}.npy"]


def _write_pictures(path: Path, pictures: Sequence[np.ndarray]) -> Path:
    from PIL import Image, PngImagePlugin

    first, *rest = map(Image.fromarray, pictures)
    with replacing(path) as partial:
        if path.suffix == ".gif":
            first.save(
                partial, save_all=True, append_images=rest, duration=ORBIT_MILLISECONDS, loop=0, comment=_SIGNATURE
            )
        else:
            text = PngImagePlugin.PngInfo()
            text.add_text("Software", _SIGNATURE)
            first.save(partial, pnginfo=text, compress_level=1)
    return path
