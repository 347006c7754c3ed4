"""`fit_sdf`: from a file to a field, a mesh, a preview and a report."""

from __future__ import annotations

from dataclasses import asdict, replace

import numpy as np

import cupynn as cn
from cupynn.apps.files import blaming
from cupynn.apps.lattice import evaluate
from cupynn.apps.run import PREVIEW, FitResult, Run
from cupynn.apps.sdf.geometry import Mesh, dot, gear
from cupynn.apps.sdf.preview import write_preview
from cupynn.apps.sdf.read import read_geometry
from cupynn.apps.sdf.shape import Shape, normalise
from cupynn.apps.sdf.surface import extract, topology, write_ply
from cupynn.apps.sdf.training import CPU_RECIPE, GPU_RECIPE, build_trainer
from cupynn.common.files import PathLike
from cupynn.runtime.device import Gpu
from cupynn.runtime.discovery import DeviceLike

SURFACE = "surface.ply"


def fit_sdf(
    source: PathLike | None = None,
    *,
    out: PathLike,
    steps: int | None = None,
    batch_size: int | None = None,
    device: DeviceLike = None,
    resume: bool = False,
    progress: bool = True,
) -> FitResult:
    """Fits a signed distance field to a mesh or to a point cloud with normals; by default, to a built-in gear.

    Args:
        source: A mesh (.obj, .ply, .stl, .off or .glb), or a cloud: a .ply file with normals, or rows of
            `x y z nx ny nz` in a text file such as .xyz or .csv.
        out: The folder for field.safetensors, surface.ply, preview.png, report.json and checkpoint.safetensors. It is
            made if it does not exist.
        steps: The total number of training steps. By default, 2,000 on a GPU and 1,000 on the CPU.
        batch_size: The number of points in a step. By default, 32,768 on a GPU and 4,096 on the CPU.
        device: "cpu", "cuda" or "cuda:N". By default, the GPU if there is one. A GPU gets a larger model.
        resume: Whether to go on from the checkpoint in `out`. It needs the same `source`, and takes the settings that
            are not given from the checkpoint.
        progress: Whether to show a progress bar.

    Returns:
        A `FitResult`. Its field maps points in the unit cube, of shape (..., 3), to distances of shape (..., 1), which
        are negative inside. `field.metadata["transform"]` has an `offset` and a `scale`: the input's point p is at
        (p - offset) / scale, and a distance in the input's units is scale times the field's value.

    Raises:
        FitError: An input, a setting, the checkpoint or the folder cannot be used. This comes before any training.
        KeyboardInterrupt: Ctrl-C stopped the training. All the files have been written, so the fit can be resumed.

    Example:
        >>> from cupynn.apps import fit_sdf
        >>> result = fit_sdf(out="gear", steps=50, progress=False)  # doctest: +SKIP
        >>> result.field(np.array([[0.5, 0.5, 0.5]])).shape  # doctest: +SKIP
        (1, 1)
    """
    run = Run("sdf", source, out, steps, batch_size, device, resume)
    shape = load_shape(source)
    recipe = GPU_RECIPE if run.large else CPU_RECIPE
    steps, batch_size = run.prepare([SURFACE], recipe.steps, recipe.batch_size)
    trainer = build_trainer(shape, replace(recipe, steps=steps, batch_size=batch_size), run.device)
    with run.trained(trainer, {"transform": asdict(shape.transform)}, progress) as field:
        volume = _sample(field, (GPU_RECIPE if isinstance(run.device, Gpu) else CPU_RECIPE).mesh_side)
        mesh = extract(volume)
        write_ply(run.folder / SURFACE, Mesh(shape.transform.to_input(mesh.vertices), mesh.faces))
        write_preview(run.folder / PREVIEW, volume, mesh, shape.transform, run.losses)
        return run.report(field, points=len(shape.points), **_errors(field, shape), **topology(mesh))


def load_shape(source: PathLike | None) -> Shape:
    if source is None:
        return normalise(gear())
    with blaming(source):
        return normalise(read_geometry(source))


def _sample(field: cn.Field, side: int) -> np.ndarray:
    """On the side³ lattice of the unit cube, indexed [x, y, z]."""
    planes = np.linspace([0, 0, 0], [1, 0, 0], side)
    within = np.indices((1, side, side)).reshape(3, -1).T / (side - 1)
    volume = np.empty((side, side**2, 1), np.float32)
    for part, values in evaluate(field, planes, within):
        volume[part] = values
    return volume.reshape(side, side, side)


def _errors(field: cn.Field, shape: Shape, count: int = 2**14) -> dict[str, float]:
    """Means over some of the input's points."""
    value, slope = (part.numpy() for part in field.value_and_grad(shape.points[:count].astype(np.float32)))
    normals = shape.normals[:count]
    angles = np.arctan2(np.linalg.norm(np.cross(slope, normals), axis=1), dot(slope, normals))
    return {
        "surface_error": float(abs(value).mean()) * shape.transform.scale,
        "normal_degrees": float(np.degrees(angles).mean()),
    }
