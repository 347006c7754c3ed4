"""`fit_nerf`: from photographs to a radiance field, its scores, a preview and a report."""

from __future__ import annotations

import hashlib
import math
import warnings
from collections.abc import Iterator
from dataclasses import asdict, replace
from typing import Any

import numpy as np

from cupynn import render
from cupynn.apps.files import blaming, refusing
from cupynn.apps.nerf.scores import SHOWN, resized, score, write_preview
from cupynn.apps.nerf.training import CPU_RECIPE, GPU_RECIPE, Recipe, Training, new_model, space_of
from cupynn.apps.nerf.views import RADIANCE, viewing_metadata
from cupynn.apps.run import CHECKPOINT, PREVIEW, FitResult, Run
from cupynn.apps.scene.built_in import built_in_scene
from cupynn.apps.scene.frames import Scene
from cupynn.apps.scene.framing import Framing, frame_scene
from cupynn.apps.scene.pictures import load_all, scaled_size
from cupynn.apps.scene.read import read_scene
from cupynn.common import checks
from cupynn.common.files import PathLike
from cupynn.runtime.device import Device
from cupynn.runtime.discovery import DeviceLike

GPU_BUILT_IN, CPU_BUILT_IN = (400, 64), (64, 40)  # The side of a picture, and the number of views.
CPU_SCORED = 4  # Views, at most.


def fit_nerf(
    source: PathLike | None = None,
    *,
    out: PathLike,
    steps: int | None = None,
    seconds: float | None = None,
    downscale: float | None = None,
    batch_size: int | None = None,
    device: DeviceLike = None,
    resume: bool = False,
    progress: bool = True,
) -> FitResult:
    """Fits a radiance field to photographs with known cameras; by default, to a built-in scene.

    Args:
        source: A Blender, instant-ngp or nerfstudio `transforms` file, a COLMAP model, or a folder with one of them.
        out: The folder for radiance.safetensors, field.safetensors, preview.png, report.json and
            checkpoint.safetensors. It is made if it does not exist.
        steps: The total number of training steps. By default, 10,000 on a GPU and 500 on the CPU.
        seconds: The total time to train for, without loading and compiling. Beside `steps`, the first limit to be
            reached ends the fit. The learning rate falls so as to make the most of either.
        downscale: What the pictures' sides are divided by. By default 1, or more if they would take too much memory.
        batch_size: The number of samples that a step trains on. By default, 262,144 on a GPU and 8,192 on the CPU.
        device: "cpu", "cuda" or "cuda:N". By default, the GPU if there is one. A GPU gets a larger model.
        resume: Whether to go on from the checkpoint in `out`. It needs the same scene, and takes the settings that are
            not given from the checkpoint.
        progress: Whether to show a progress bar.

    Returns:
        A `FitResult`. `report["psnr"]` is the mean over the held-out views, in dB, or None if the scene has too few
        pictures to hold any out. The field takes points of the unit cube to 16 values, of which the first is the
        logarithm of the density. `render_nerf` draws new views from `out`.

    Raises:
        FitError: An input, a setting, the checkpoint or the folder cannot be used. This comes before any training.
        KeyboardInterrupt: Ctrl-C stopped the training. All the files have been written, so the fit can be resumed.

    Example:
        >>> from cupynn.apps import fit_nerf
        >>> fit_nerf(out="scene", steps=2, downscale=8, device="cpu", progress=False).report["steps"]
        2
    """
    with refusing():
        scene = None if source is None else read_scene(source)
    run = Run("nerf", source, out, steps, batch_size, device, resume, seconds=seconds, digest=_digest(scene))
    recipe = GPU_RECIPE if run.large else CPU_RECIPE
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
        recipe = replace(recipe, batch_size=run.prepare([RADIANCE], recipe.steps, recipe.batch_size)[1])
        for _ in load_all(scene.test, downscale) if source else ():
            pass  # A damaged picture is found now, and not after the training.
        training = prepare(scene, framing, recipe, downscale, run.device)
    model, space = training.model, training.model.space
    metadata = {"centre": list(space.centre), "side": space.side, "cascades": space.levels, "downscale": downscale}
    with run.trained(training.trainer, metadata, progress, training.schedule) as field:
        if not training.has_grid:
            training.update_grid()
        model.save(run.folder / RADIANCE, viewing_metadata(scene.train, framing, downscale))
        frames = scene.test or scene.train[:SHOWN]
        scores = score(model, frames if run.large else frames[:: math.ceil(len(frames) / CPU_SCORED)], downscale)
        write_preview(run.folder / PREVIEW, scores, bool(scene.test), run.losses)
        figures = (
            {"psnr": scores.mean, "psnr_by_view": scores.psnrs} if scene.test else {"psnr": None, "psnr_by_view": {}}
        )
        return run.report(field, training_views=len(scene.train), **figures)


def prepare(scene: Scene, framing: Framing, recipe: Recipe, downscale: float, device: Device) -> Training:
    space = space_of(framing, recipe)
    cameras = space.cameras(resized(scene.train, downscale), device)
    masks: list[np.ndarray | None] = []

    def pictures() -> Iterator[np.ndarray]:
        for picture, mask in load_all(scene.train, downscale):
            masks.append(mask)
            yield picture

    photos = render.Photos(cameras, pictures(), (masks.pop() for _ in scene.train))  # It reads them in turns.
    return Training(new_model(space, recipe, cameras), photos, recipe)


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
