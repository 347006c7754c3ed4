"""A fit to photographs, from the user's files to the scores, the preview and the report."""

from __future__ import annotations

import hashlib
import math
import warnings
from collections.abc import Callable, Iterator, Sequence
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from cupynn import render
from cupynn.apps.files import blaming, refusing
from cupynn.apps.run import CHECKPOINT, PREVIEW, FitResult, Run
from cupynn.apps.scene.built_in import built_in_scene
from cupynn.apps.scene.frames import Frame, Scene
from cupynn.apps.scene.framing import Framing, frame_scene
from cupynn.apps.scene.orbit import orbit
from cupynn.apps.scene.pictures import load_all, scaled_size
from cupynn.apps.scene.read import read_scene
from cupynn.apps.volume.layer import RADIANCE, save
from cupynn.apps.volume.scores import SHOWN, resized, score, write_preview
from cupynn.apps.volume.space import Space
from cupynn.apps.volume.training import PhotosIn, Recipe, Training
from cupynn.common import checks
from cupynn.common.files import PathLike
from cupynn.runtime.device import Device
from cupynn.runtime.discovery import DeviceLike

GPU_BUILT_IN, CPU_BUILT_IN = (400, 64), (64, 40)  # The side of a picture, and the number of views.
CPU_SCORED = 4  # Views, at most.
ORBIT_VIEWS = 60


class Method(NamedTuple):
    kind: str
    training: Callable[[Framing, Recipe, PhotosIn], Training]
    gpu_recipe: Recipe
    cpu_recipe: Recipe
    outputs: tuple[str, ...] = ()  # The names of its own files.
    write: Callable[[Path, Any], dict[str, Any]] = lambda folder, training: {}  # Returns figures for the report.


def fit_photographs(
    method: Method,
    source: PathLike | None,
    out: PathLike,
    steps: int | None,
    seconds: float | None,
    downscale: float | None,
    batch_size: int | None,
    device: DeviceLike,
    resume: bool,
    progress: bool,
) -> FitResult:
    with refusing():
        scene = None if source is None else read_scene(source)
    run = Run(method.kind, source, out, steps, batch_size, device, resume, seconds=seconds, digest=_digest(scene))
    recipe = method.gpu_recipe if run.large else method.cpu_recipe
    scene = scene or built_in_scene(*(GPU_BUILT_IN if run.large else CPU_BUILT_IN))
    with refusing():
        downscale = _downscale(scene, recipe, (run.config or {}).get("downscale") if downscale is None else downscale)
        if run.batch_size and run.batch_size < (least := 2 * recipe.steps_across):
            raise ValueError(
                f"the batch size must be at least {least:,}, so that a long ray fits, got {run.batch_size}"
            )
        with blaming(run.folder / CHECKPOINT if resume else source or ""):
            framing = _recalled_framing(run.config) if resume else frame_scene(scene)
        run.config = {"downscale": downscale, "framing": asdict(framing)}
        recipe = replace(
            recipe, batch_size=run.prepare([RADIANCE, *method.outputs], recipe.steps, recipe.batch_size)[1]
        )
        for _ in load_all(scene.test, downscale) if source else ():
            pass  # A damaged picture is found now, and not after the training.
        with run.device.compiling_ahead():
            training = method.training(framing, recipe, photos_in(scene, downscale, run.device))
    layers, space = training.layers, training.layers[0].space
    metadata = {"centre": list(space.centre), "side": space.side, "cascades": space.levels, "downscale": downscale}
    with run.trained(training.trainer, metadata, progress, training.schedule) as field:
        if not training.has_grid:
            training.update(0)
        save(run.folder / RADIANCE, layers, _viewing_metadata(scene.train, framing, downscale))
        frames = scene.test or scene.train[:SHOWN]
        scores = score(layers, frames if run.large else frames[:: math.ceil(len(frames) / CPU_SCORED)], downscale)
        write_preview(run.folder / PREVIEW, scores, bool(scene.test), run.losses)
        figures: dict[str, Any] = (
            {"psnr": scores.mean, "psnr_by_view": scores.psnrs} if scene.test else {"psnr": None, "psnr_by_view": {}}
        )
        with run.device.compiling_ahead():
            figures |= method.write(run.folder, training)
        return run.report(field, training_views=len(scene.train), **figures)


def photos_in(scene: Scene, downscale: float, device: Device) -> PhotosIn:
    masks: list[np.ndarray | None] = []

    def pictures() -> Iterator[np.ndarray]:
        for picture, mask in load_all(scene.train, downscale):
            masks.append(mask)
            yield picture

    def load(space: Space) -> render.Photos:
        cameras = space.cameras(resized(scene.train, downscale), device)
        return render.Photos(cameras, pictures(), (masks.pop() for _ in scene.train))  # It reads them in turns.

    return load


def _viewing_metadata(frames: Sequence[Frame], framing: Framing, downscale: float) -> dict[str, Any]:
    """What drawing needs to know of the training views."""
    path = orbit(frames, framing, ORBIT_VIEWS)
    return {"size": path[0].size, "focal": path[0].focal, "downscale": downscale, "orbit": [view.pose for view in path]}


def _recalled_framing(config: Any) -> Framing:
    """The weights mean nothing in another box, and a new one would follow small changes to the pictures."""
    try:
        saved = config["framing"]
        centre, up = (np.array(saved[key], np.float64).reshape(3) for key in ("centre", "up"))
        return Framing(centre, float(saved["half_side"]), int(saved["levels"]), up, bool(saved["transparent"]))
    except (KeyError, TypeError, ValueError, OverflowError):
        raise ValueError("its config is damaged") from None


def _digest(scene: Scene | None) -> str | None:
    """Of the training views' names, poses and fields of view, so that a scene may be moved to another folder."""
    if scene is None:
        return None
    digest = hashlib.sha256()
    for frame in scene.train:
        numbers = np.concatenate([np.round(frame.pose, 6).ravel(), np.round(frame.focal, 2)])
        digest.update(frame.name.encode(errors="replace") + numbers.astype("<f4").tobytes())
    return digest.hexdigest()


def _downscale(scene: Scene, recipe: Recipe, given: float | None) -> float:
    if given is not None:
        scaled_size((1, 1), checks.real("downscale", given))
        return float(given)
    pixels = sum(math.prod(frame.size or ()) for frame in scene.train)
    factor = math.ceil(math.sqrt(pixels / recipe.most_pixels))
    if factor > 1:
        warnings.warn(
            f"the pictures have {pixels / 1e6:,.0f} megapixels in all, so their sides are divided by {factor}; "
            "choose another factor with --downscale",
            stacklevel=3,
        )
    return float(factor)
