"""`fit_image`: from a picture to a field, its reconstruction, a preview and a report."""

from __future__ import annotations

import math
from dataclasses import replace
from pathlib import Path

import numpy as np

import cupynn as cn
from cupynn.apps.files import FitError, blaming
from cupynn.apps.image.picture import Picture, julia, read_picture, write_in_kind, write_png
from cupynn.apps.image.preview import write_preview
from cupynn.apps.image.training import CPU_RECIPE, GPU_RECIPE, ImageLoss, Model, default_model
from cupynn.apps.lattice import evaluate
from cupynn.apps.run import CHECKPOINT, PREVIEW, FitResult, Run
from cupynn.common.files import PathLike
from cupynn.runtime.discovery import DeviceLike
from cupynn.training.files.config import from_config, plain_config

RECONSTRUCTION = "reconstruction.png"


def fit_image(
    source: PathLike | None = None,
    *,
    out: PathLike,
    config: PathLike | None = None,
    steps: int | None = None,
    batch_size: int | None = None,
    device: DeviceLike = None,
    resume: bool = False,
    progress: bool = True,
    instant_ngp: bool = False,
) -> FitResult:
    """Fits a field to a picture; by default, to a built-in one.

    Args:
        source: A PNG, a TIFF, an EXR, or a picture in any other format that Pillow reads.
        out: The folder for field.safetensors, reconstruction.png, preview.png, report.json and checkpoint.safetensors.
            It is made if it does not exist. A TIFF also gets reconstruction.tif, and an EXR reconstruction.exr.
        config: A JSON file of tiny-cuda-nn or instant-ngp, whose model, loss and optimizer replace the default ones.
        steps: The total number of training steps. By default, 2,000 on a GPU and 800 on the CPU.
        batch_size: The number of points in a step. By default, 262,144 on a GPU and 8,192 on the CPU.
        device: "cpu", "cuda" or "cuda:N". By default, the GPU if there is one. A GPU gets a larger model.
        resume: Whether to go on from the checkpoint in `out`. It needs the same `source`, and takes the settings that
            are not given from the checkpoint.
        progress: Whether to show a progress bar.
        instant_ngp: Whether a grid in `config` that has no `per_level_scale` ends at half the picture's longer side,
            as in instant-ngp. By default its scale is 2, unless only instant-ngp could read the file.

    Returns:
        A `FitResult`. Its field maps (x, y) in the unit square, counted from the top left and of shape (..., 2), to
        values from 0 to 1 of shape (..., channels). There is one channel for grey or three for colour, and one more if
        the picture has transparency. `report["psnr"]` is the quality of the fit, in dB.

    Raises:
        FitError: An input, a setting, the checkpoint or the folder cannot be used. This comes before any training.
        KeyboardInterrupt: Ctrl-C stopped the training. All the files have been written, so the fit can be resumed.

    Example:
        >>> from PIL import Image
        >>> from cupynn.apps import fit_image
        >>> Image.new("RGB", (16, 12), "orange").save("orange.png")
        >>> result = fit_image("orange.png", out="orange", steps=2, batch_size=64, device="cpu", progress=False)
        >>> result.field(np.array([[0.5, 0.5]])).shape  # The colour at the centre.
        (1, 3)
    """
    run = Run("image", source, out, steps, batch_size, device, resume)
    picture = _load_picture(source)
    height, width, channels = picture.pixels.shape
    model = _configured_model(run, config, picture, instant_ngp)
    recipe = GPU_RECIPE if run.large else CPU_RECIPE
    in_kind = Path(RECONSTRUCTION).with_suffix(picture.kind.suffix).name
    steps, batch_size = run.prepare([RECONSTRUCTION, in_kind], recipe.steps, recipe.batch_size)
    field, comparison, optimizer = model or default_model(picture, replace(recipe, steps=steps), run.device)
    with blaming(config or run.folder / CHECKPOINT):
        loss = ImageLoss(picture, comparison, batch_size, run.device)
        # The built-in model does not need float32, and compiling for the comparison would take longer than its fit.
        trainer = cn.Trainer(field, loss, optimizer, widen=model is not None)
    metadata = {"width": width, "height": height, "channels": channels, "value_range": picture.value_range}
    with run.trained(trainer, metadata, progress) as field:
        result, psnr = _reconstruct(field, picture)
        write_png(run.folder / RECONSTRUCTION, result)
        if in_kind != RECONSTRUCTION:
            write_in_kind(run.folder / in_kind, result)
        write_preview(run.folder / PREVIEW, picture, result, psnr, run.losses)
        return run.report(field, psnr=psnr if math.isfinite(psnr) else None)


def _load_picture(source: PathLike | None) -> Picture:
    if source is None:
        return julia()
    with blaming(source):
        return read_picture(source)


def _configured_model(run: Run, config: PathLike | None, picture: Picture, instant_ngp: bool) -> Model | None:
    """From the file, or else from the config that the checkpoint keeps."""
    height, width, channels = picture.pixels.shape
    if instant_ngp and config is None:
        raise FitError("--instant-ngp says how to read a config, so it needs --config")
    with blaming(config or run.folder / CHECKPOINT):
        if config is not None:
            run.config = plain_config(config, 2, instant_ngp, finest=max(height, width) / 2, option="--instant-ngp")
        return None if run.config is None else from_config(run.config, 2, channels, device=run.device)


def _reconstruct(field: cn.Field, picture: Picture) -> tuple[Picture, float]:
    """The field at every pixel's centre, and its PSNR there before clamping and rounding."""
    height, width, _ = picture.pixels.shape
    rows, columns = np.outer(np.arange(height) + 0.5, [0, 1 / height]), np.outer(np.arange(width) + 0.5, [1 / width, 0])
    pixels, squares, white = np.empty_like(picture.pixels), 0.0, np.float32(picture.white)
    for part, values in evaluate(field, rows, columns):
        squares += float(np.square(values - picture.pixels[part] / white).sum(dtype=np.float64))
        # NaN comes out black.
        pixels[part] = (
            np.nan_to_num(values) if pixels.dtype.kind == "f" else np.rint(np.fmin(np.fmax(values, 0), 1) * white)
        )
    return replace(picture, pixels=pixels), -10 * math.log10(squares / pixels.size) if squares else math.inf
