"""Whole fits to pictures of a ring, whose surface is known, with a model small enough for a test."""

import json
from dataclasses import replace

import numpy as np
import pytest
import trimesh
from click.testing import CliRunner
from PIL import Image

from cupynn.apps import fit_neus, render_nerf
from cupynn.apps.neus import fit, mesh, training
from cupynn.apps.scene.frames import Frame
from cupynn.apps.scene.geometry import looking, unit
from cupynn.apps.volume import job
from cupynn.cli import main
from tests.apps.cameras import write_projections

SMALL = replace(
    training.CPU_RECIPE,
    batch_size=2048,
    levels=2,
    level_features=2,
    log2_table_size=12,
    coarsest=6,
    finest=12,
    neurons=32,
    cells=16,
    steps_across=48,
    warm_steps=20,
)
QUIET = {"device": "cpu", "progress": False}
SIDE, FOCAL, AWAY = 24, 1.5, 3.0
CENTRE, SCALE = np.array([1e4, -300, 20]), 50  # Of the world.
FOOTPRINT = AWAY / FOCAL / SIDE


def ring(p):
    return np.hypot(np.hypot(p[..., 0], p[..., 1]) - 0.55, p[..., 2]) - 0.22


def paint(p):
    return 0.5 + 0.4 * np.sin(4 * p)


def photograph(pose):
    """By sphere tracing."""
    y, x = (np.indices((SIDE, SIDE)) + 0.5) / SIDE - 0.5
    rays, points = unit(np.dstack([x, -y, np.full_like(x, -FOCAL)]) @ pose[:, :3].T), pose[:, 3]
    for _ in range(50):
        points = points + np.minimum(ring(points), 2)[..., None] * rays
    return Image.fromarray(np.uint8(255 * paint(points))), Image.fromarray(ring(points) < 5e-3)


@pytest.fixture(scope="module", autouse=True)
def small():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(fit, "NEUS", fit.NEUS._replace(cpu_recipe=SMALL))
        patch.setattr(mesh, "CPU_RESOLUTION", 40)
        patch.setattr(job, "ORBIT_VIEWS", 2)
        patch.setattr(job, "write_preview", lambda *_: None)
        yield


def write_scene(folder, kinds):
    frames = []
    for index, back in enumerate(unit(np.random.default_rng(0).normal(size=(24, 3)))):
        pose = looking(AWAY * back, -back, np.array([0.0, 0.0, 1.0]))
        for kind, image in zip(kinds, photograph(pose), strict=False):
            (folder / kind).mkdir(exist_ok=True)
            image.save(folder / kind / f"{index:03}.png")
        pose[:, 3] = CENTRE + SCALE * pose[:, 3]
        frames.append(Frame("", pose, (SIDE, SIDE), (FOCAL, FOCAL)))
    write_projections(folder, frames, CENTRE, SCALE)
    return folder


def test_the_ring_comes_back_in_its_place_with_its_hole_and_its_colours(tmp_path):
    result = fit_neus(write_scene(tmp_path, ["image", "mask"]), out=tmp_path / "fit", steps=130, **QUIET)
    surface, report = trimesh.load(tmp_path / "fit" / "surface.ply", process=False), result.report
    points = (surface.vertices - CENTRE) / SCALE
    assert surface.is_volume and surface.euler_number == report["euler"] == 0 and report["components"] == 1
    assert abs(ring(points)).mean() < FOOTPRINT / 2 and not report["background"]
    assert abs(surface.visual.vertex_colors[:, :3] / 255 - paint(points)).mean() < 0.12
    assert abs(result.field((surface.vertices - report["centre"]) / report["side"] + 0.5).numpy()[:, 0]).mean() < 2e-3
    render_nerf(tmp_path / "fit", out=tmp_path / "views", cameras=tmp_path / "cameras_sphere.npz", **QUIET)
    for name, psnr in report["psnr_by_view"].items():
        drawn, image, mask = (
            np.asarray(Image.open(tmp_path / kind / f"{name}.png")) for kind in ("views", "image", "mask")
        )
        assert abs(10 * np.log10(np.mean((drawn / 255 - image / 255 * mask[..., None]) ** 2)) + psnr) < 0.05


def test_a_fit_with_a_background_resumes_and_is_drawn_as_it_was_scored(tmp_path):
    scene, out = write_scene(tmp_path, ["image"]), tmp_path / "fit"
    fit_neus(scene, out=out, steps=2, downscale=4, **QUIET)
    report = fit_neus(scene, out=out, steps=4, resume=True, **QUIET).report
    assert report["background"] and (report["first_step"], report["steps"]) == (2, 4)
    orbits = [render_nerf(each, out=tmp_path, **QUIET)[0].read_bytes() for each in (out, out / "radiance.safetensors")]
    assert orbits[0] == orbits[1] and np.asarray(Image.open(tmp_path / "orbit.gif").convert("RGB"))[0, 0].min() > 50


def test_a_fit_that_ends_with_no_surface_says_so_and_fails(tmp_path, monkeypatch):
    new_parts = training._new_parts

    def without_surface(*args):
        parts = new_parts(*args)
        parts["distance"].views()["layer1.bias"][0] += 1
        return parts

    monkeypatch.setattr(training, "_new_parts", without_surface)
    command = ["fit", "neus", str(write_scene(tmp_path, ["image", "mask"])), "--steps", "1", "--device", "cpu", "-q"]
    result = CliRunner().invoke(main, [*command, "--out", str(tmp_path / "fit")])
    assert result.exit_code == 1 and "ended with no surface" in result.output
    assert json.loads((tmp_path / "fit" / "report.json").read_text())["faces"] == 0
