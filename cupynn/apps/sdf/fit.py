"""`fit_sdf`: from a file to a field, a mesh, a preview and a report."""

from __future__ import annotations

import warnings
from dataclasses import asdict, replace
from functools import partial
from typing import Any

import numpy as np

import cupynn as cn
from cupynn.apps.files import blaming, refusing
from cupynn.apps.run import CHECKPOINT, PREVIEW, FitResult, Run
from cupynn.apps.sdf import check
from cupynn.apps.sdf.geometry import Mesh, dot, gear
from cupynn.apps.sdf.preview import write_preview
from cupynn.apps.sdf.read import read_geometry
from cupynn.apps.sdf.shape import Choices, Shape, normalise
from cupynn.apps.sdf.surface import extract, topology, write_ply
from cupynn.apps.sdf.training import CPU_RECIPE, GPU_RECIPE, Recipe, build_trainer, doubled, doublings, stand_in_trainer
from cupynn.apps.sdf.volume import refined, sample
from cupynn.common import checks
from cupynn.common.files import PathLike
from cupynn.runtime.device import Gpu
from cupynn.runtime.discovery import DeviceLike
from cupynn.runtime.dry_run import compiling_for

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
    keep_sides: bool = False,
    keep_open: bool = False,
    thickness: float | None = None,
    smooth: bool = False,
) -> FitResult:
    """Fits a signed distance field to a mesh or to a point cloud; by default, to a built-in gear.

    Args:
        source: A mesh (.obj, .ply, .stl, .off, .glb, .gltf, .3mf or .dae), or a cloud with or without normals (.ply,
            .pcd, .las, .laz, or a table in a text file such as .xyz or .csv).
        out: The folder for field.safetensors, surface.ply, preview.png, report.json and checkpoint.safetensors. It is
            made if it does not exist.
        steps: The total number of training steps. By default, 2,000 on a GPU and 1,000 on the CPU.
        batch_size: The number of points in a step. By default, 32,768 on a GPU and 4,096 on the CPU.
        device: "cpu", "cuda" or "cuda:N". By default, the GPU if there is one. A GPU gets a larger model.
        resume: Whether to go on from the checkpoint in `out`. It needs the same `source`, and takes the settings that
            are not given from the checkpoint.
        progress: Whether to show a progress bar.
        keep_sides: Whether the faces or normals already point to the air, even if that is inward, as in a room. By
            default, they are turned outward.
        keep_open: Whether to leave holes open, and fit an open surface as a thin slab. By default, holes are closed.
        thickness: What a sheet gets, and the least that a thin wall is given, in the input's units. By default, a
            sheet gets 2.5% of the input's length.
        smooth: Whether to fit a network without a grid, whose curvature is right but which holds less detail.

    Returns:
        A `FitResult`. Its field maps points in the unit cube, of shape (..., 3), to distances of shape (..., 1), which
        are negative inside. `field.metadata["transform"]` has an `offset` and a `scale`: the input's point p is at
        (p - offset) / scale, and a distance in the input's units is scale times the field's value.
        `report["matches_input"]` is False, and there is a warning, if the surface and the input are far apart.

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
    is_older = resume and run.config is None  # A checkpoint from before there were any of these settings.
    with refusing():
        given = _settings(keep_sides=keep_sides, keep_open=keep_open, thickness=thickness, smooth=smooth)
    with blaming(run.folder / CHECKPOINT):
        settings = _resumed({"doublings": 0, "frame_strays": True} if is_older else run.config, given)
    choices = Choices(settings["keep_sides"], settings["keep_open"], settings["thickness"])
    recipe = GPU_RECIPE if run.large else CPU_RECIPE
    likely = replace(doubled(recipe, settings["doublings"] or 0), smooth=settings["smooth"])
    with compiling_for(run.device, partial(_rehearse, likely)):  # Meanwhile the host works on the input.
        shape = load_shape(source, choices, frame_strays=settings["frame_strays"])
        steps, batch_size = run.prepare([SURFACE], recipe.steps, recipe.batch_size)
    if settings["doublings"] is None:
        settings["doublings"] = doublings(shape, recipe)
    run.config = settings
    _explain(shape, choices)
    chosen = replace(
        doubled(recipe, settings["doublings"]), steps=steps, batch_size=batch_size, smooth=settings["smooth"]
    )
    trainer = build_trainer(shape, chosen, run.device)
    with run.trained(trainer, {"transform": asdict(shape.transform)}, progress) as field:
        volume, mesh, figures = _surface(field, shape)
        write_ply(run.folder / SURFACE, Mesh(shape.transform.to_input(mesh.vertices), mesh.faces))
        write_preview(run.folder / PREVIEW, volume, mesh, shape, run.losses)
        figures |= {"turned": shape.skin.turned, "full_run": trainer.steps >= max(steps, recipe.steps)}
        result = run.report(field, points=len(shape.points), **_errors(field, shape), **figures)
    if not figures["matches_input"]:
        far = f"more than {check.FAR * shape.transform.scale:.2g}"
        warnings.warn(
            f"the surface does not match the input: {figures['input_missed']:.1%} of the input is {far} from it, and "
            f"{figures['surface_invented']:.1%} of it is that far from the input",
            stacklevel=2,
        )
    return result


def _rehearse(recipe: Recipe, device: Gpu) -> None:
    """Launches the slow kernels of a fit."""
    trainer = stand_in_trainer(recipe, device)
    trainer.step()
    extract(sample(trainer.model, 33), device)


def _settings(**values: Any) -> dict[str, Any]:
    """The given ones, checked, with defaults for the rest."""
    flags = {name: values.get(name, False) for name in ("keep_sides", "keep_open", "smooth", "frame_strays")}
    return {name: checks.boolean(name, value) for name, value in flags.items()} | {
        "thickness": checks.optional(checks.positive)("the thickness", values.get("thickness")),
        "doublings": checks.optional(checks.integer(0, 2))("doublings", values.get("doublings")),
    }


def _resumed(saved: dict[str, Any] | None, given: dict[str, Any]) -> dict[str, Any]:
    """A resumed fit keeps its settings, since any other would change the shape or the model."""
    if saved is None:
        return given
    settings = _settings(**saved)
    for name, value in given.items():
        if value and value != settings[name]:
            raise ValueError(f"this fit began with another --{name.replace('_', '-')}; start it anew to change that")
    return settings


def load_shape(source: PathLike | None, choices: Choices | None = None, *, frame_strays: bool = False) -> Shape:
    with refusing() if source is None else blaming(source):
        return normalise(gear() if source is None else read_geometry(source), choices, frame_strays=frame_strays)


def _explain(shape: Shape, choices: Choices) -> None:
    """Says what was decided where the input could have meant something else."""
    skin, notes = shape.skin, []
    if skin.turned:
        notes.append("the input faces inward, so it was turned outward; if it is a room, pass --keep-sides")
    if skin.lid_share > 0.05:
        notes.append(f"holes of {skin.lid_share:.0%} of the input's area were closed; --keep-open leaves them open")
    sheets = skin.thickness == 0
    if (share := skin.areas[sheets].sum() / skin.areas.sum()) > 0.01 and not choices.keep_open:
        slab = f"the field has a slab {shape.thickness[sheets][0] * shape.transform.scale:.2g} thick behind it"
        shown = f", and {SURFACE} holds only the side that was seen" if skin.seen_only else ""
        notes.append(f"{share:.0%} of the input encloses nothing, so {slab}{shown}")
    for note in notes:
        warnings.warn(note, stacklevel=3)


def _surface(field: cn.Field, shape: Shape) -> tuple[np.ndarray, Mesh, dict[str, Any]]:
    """The sampled field, its surface in the unit cube, and what the report says of that."""

    def distance(points: np.ndarray) -> np.ndarray:
        return field(points.astype(np.float32)).numpy()[:, 0]

    recipe = GPU_RECIPE if isinstance(field.device, Gpu) else CPU_RECIPE
    spared = 0 if isinstance(field.device, Gpu) else 1  # The CPU takes too long over the points far from the surface.
    volume = sample(field, (recipe.mesh_side >> spared) + spared)
    for _ in range(spared + doublings(shape, recipe)):
        volume = refined(volume, distance, band=2.5)
    # The solid around a room reaches the cube's walls, which are no part of its surface.
    mesh = extract(-volume if shape.is_hollow else volume, field.device)
    mesh, specks = check.without_specks(Mesh(mesh.vertices, mesh.faces[:, :: -1 if shape.is_hollow else 1]), shape)
    if shape.skin.seen_only and len(mesh.faces):
        mesh = check.seen_part(mesh, shape)
    missed, invented = check.far_shares(mesh, shape, distance)
    figures: dict[str, Any] = {**topology(mesh), "closed": not shape.skin.seen_only, "specks_removed": specks}
    if shape.skin.seen_only:  # Its edges are not each between two faces.
        edges = np.sort(mesh.faces[:, [[0, 1], [1, 2], [2, 0]]], axis=2) @ [len(mesh.vertices), 1]
        figures["euler"] = len(mesh.vertices) - len(np.unique(edges)) + len(mesh.faces)
    far = {
        "input_missed": missed,
        "surface_invented": invented,
        "matches_input": max(missed, invented) <= check.MOST_FAR,
    }
    return volume, mesh, figures | far


def _errors(field: cn.Field, shape: Shape, count: int = 2**14) -> dict[str, float]:
    """Means over some of the input's points."""
    value, slope = (part.numpy() for part in field.value_and_grad(shape.points[:count].astype(np.float32)))
    normals = shape.normals[:count]
    angles = np.arctan2(np.linalg.norm(np.cross(slope, normals), axis=1), dot(slope, normals))
    return {
        "surface_error": float(abs(value).mean()) * shape.transform.scale,
        "normal_degrees": float(np.degrees(angles).mean()),
    }
