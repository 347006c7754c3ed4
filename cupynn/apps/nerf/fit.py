"""`fit_nerf`: from photographs to a radiance field, its scores, a preview and a report."""

from __future__ import annotations

from cupynn.apps.nerf.training import CPU_RECIPE, GPU_RECIPE, RadianceTraining
from cupynn.apps.run import FitResult
from cupynn.apps.volume.job import Method, fit_photographs
from cupynn.common.files import PathLike
from cupynn.runtime.discovery import DeviceLike

NERF = Method("nerf", RadianceTraining, GPU_RECIPE, CPU_RECIPE)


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
        source: A Blender, instant-ngp or nerfstudio `transforms` file, a COLMAP model, IDR's cameras_sphere.npz, or a
            folder with one of them.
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
    return fit_photographs(NERF, source, out, steps, seconds, downscale, batch_size, device, resume, progress)
