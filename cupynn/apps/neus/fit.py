"""`fit_neus`: from photographs to a surface with colours."""

from __future__ import annotations

from cupynn.apps.neus.mesh import SURFACE, write_surface
from cupynn.apps.neus.training import CPU_RECIPE, GPU_RECIPE, SurfaceTraining
from cupynn.apps.run import FitResult
from cupynn.apps.volume.job import Method, fit_photographs
from cupynn.common.files import PathLike
from cupynn.runtime.discovery import DeviceLike

NEUS = Method("neus", SurfaceTraining, GPU_RECIPE, CPU_RECIPE, (SURFACE,), write_surface)


def fit_neus(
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
    """Fits a surface to photographs with known cameras; by default, to a built-in scene.

    Args:
        source: Whatever `fit_nerf` reads. Where the pictures are opaque, a radiance field explains the background.
        out: The folder for surface.ply and the files of `fit_nerf`. It is made if it does not exist.
        steps: The total number of training steps. By default, 20,000 on a GPU and 400 on the CPU.
        seconds, downscale, device, resume, progress: As for `fit_nerf`.
        batch_size: The number of samples that a step trains on. By default, 262,144 on a GPU and 6,144 on the CPU.

    Returns:
        A `FitResult`, with `report["psnr"]` as for `fit_nerf`. If the fit ends with no surface, it warns, and
        `report["faces"]` is 0. The field takes points of the unit cube to 13 values, of which the first is the signed
        distance. `render_nerf` draws new views from `out`.

    Raises:
        FitError, KeyboardInterrupt: As for `fit_nerf`.

    Example:
        >>> from cupynn.apps import fit_neus
        >>> fit_neus(out="scene", steps=2, downscale=8, device="cpu", progress=False).report["components"]
        1
    """
    return fit_photographs(NEUS, source, out, steps, seconds, downscale, batch_size, device, resume, progress)
