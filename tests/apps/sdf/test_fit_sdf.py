import json
from dataclasses import replace

import numpy as np
import pytest
import trimesh
from click.testing import CliRunner
from PIL import Image

import cupynn as cn
from benchmarks.surface_quality import is_inside, measure
from cupynn.apps import fit_sdf
from cupynn.apps.sdf import fit
from cupynn.apps.sdf.geometry import Cloud, gear
from cupynn.apps.sdf.shape import normalise
from cupynn.apps.sdf.training import GPU_RECIPE, NEAR, SurfaceLoss, target_rows
from cupynn.cli import main
from cupynn.runtime.device import CPU
from cupynn.runtime.dry_run import DryRun, typical_limits
from tests.older import require

_ANGLES = np.linspace(0, 2 * np.pi, 33)
RING = trimesh.creation.revolve(0.45 * np.column_stack([np.cos(_ANGLES), np.sin(_ANGLES)]) + [1, 0], sections=64)


def test_the_inside_test_matches_the_torus_formula():
    points = np.random.default_rng(0).uniform(-1.5, 1.5, (20_000, 3))
    distance = np.hypot(np.hypot(points[:, 0], points[:, 1]) - 1, points[:, 2]) - 0.45
    clear = abs(distance) > 0.01
    np.testing.assert_array_equal(is_inside(RING, points)[clear], distance[clear] < 0)


def test_a_small_ring_far_from_the_origin(tmp_path, small_recipes):
    place, size = np.array([4e6, -5e5, 30]), 0.01
    ring = trimesh.Trimesh(RING.vertices * size + place, RING.faces, process=False)
    (tmp_path / "ring.obj").write_text(ring.export(file_type="obj", include_normals=False))
    result = fit_sdf(tmp_path / "ring.obj", out=tmp_path / "a" / "b", device="cpu", progress=False)
    out = tmp_path / "a" / "b"

    require("trimesh", "4.0")  # To measure it.
    quality = measure(ring, out, probes=2**15)
    assert quality["iou"] > 0.95 and quality["normal_degrees"] < 10
    assert (quality["components"], quality["closed"], quality["euler"]) == (1, True, 0)
    surface = trimesh.load_mesh(out / "surface.ply", process=False)
    assert trimesh.Trimesh((surface.vertices - place) / size, surface.faces).volume == pytest.approx(RING.volume, 0.05)

    assert json.loads((out / "report.json").read_text()) == result.report
    assert result.report["normal_degrees"] == pytest.approx(quality["normal_degrees"], rel=0.1)
    assert (result.report["faces"], result.report["euler"]) == (len(surface.faces), 0)
    transform = result.field.metadata["transform"]
    in_the_hole = float(result.field(np.float32([(place - transform["offset"]) / transform["scale"]]))[0, 0])
    assert in_the_hole * transform["scale"] == pytest.approx(0.55 * size, rel=0.3)
    assert np.asarray(Image.open(out / "preview.png"))[100:500, 100:500, 2].min() < 150  # The clay.
    assert len(list(out.iterdir())) == 5


def test_a_full_run_that_misses_its_input_fails_and_keeps_its_files(tmp_path, small_recipes, monkeypatch):
    monkeypatch.setattr(fit, "CPU_RECIPE", replace(fit.CPU_RECIPE, steps=2, batch_size=64))
    monkeypatch.setattr(fit, "write_preview", lambda path, *_: path.touch())
    (tmp_path / "room.stl").write_bytes(trimesh.Trimesh(RING.vertices, RING.faces[:, ::-1]).export(file_type="stl"))

    def run(*options):
        command = ["fit", "sdf", tmp_path / "room.stl", "--out", tmp_path / "out", "--device", "cpu", "-q", *options]
        return CliRunner().invoke(main, list(map(str, command)))

    short = run("--steps", 1, "--smooth")
    assert short.exit_code == 0 and "--keep-sides" in short.output and "does not match the input" in short.output
    changed = run("--resume", "--keep-sides")
    assert changed.exit_code == 1 and "began with another --keep-sides" in changed.output
    assert run("--resume", "--steps", 2).exit_code == 3 and len(list((tmp_path / "out").iterdir())) == 5
    report = json.loads((tmp_path / "out" / "report.json").read_text())
    assert report["turned"] and report["input_missed"] > 0.5 and not report["matches_input"]
    assert not any("level" in name for name in cn.load(tmp_path / "out" / "field.safetensors").views())


def test_the_loss_is_the_documented_one():
    """On a ball, whose guide is known, and with a stand-in field whose value and slope are too."""
    directions = np.array(trimesh.creation.icosphere(4).vertices)
    guide = np.linalg.norm(np.moveaxis(np.indices((65,) * 3), 0, -1) / 64 - 0.5, axis=-1) - 0.4
    loss = SurfaceLoss(target_rows(normalise(Cloud(directions, directions))), guide.astype(np.float32), 4096, CPU)
    seen = []

    class Plane:
        def value_and_grad(self, points):
            seen.append(points.numpy())
            return 0.5 * points[:, :1], cn.asarray([[0.5, 0, 0]], np.float32, CPU) + 0 * points

    value, _ = float(loss(Plane())), loss(Plane())
    points, distance = seen[0], np.linalg.norm(seen[0] - 0.5, axis=1) - 0.4
    error = abs(0.5 * points[:, 0] - distance)
    normal_error = np.linalg.norm([0.5, 0, 0] - (points[:2048] - 0.5) / 0.4, axis=1)
    expected = 10 * error[:2048].mean() + 0.1 * normal_error.mean() + 10 * error[2048:].mean() + 0.1 * 0.25
    assert value == pytest.approx(expected, rel=1e-3)
    assert abs(distance[:2048]).max() < 1e-6 and abs(points[:2048].mean(axis=0) - 0.5).max() < 0.01
    assert distance[2048:3072].std() == pytest.approx(NEAR, rel=0.15)
    np.testing.assert_allclose(points[3072:].std(axis=0), 12**-0.5, rtol=0.1)
    assert not np.array_equal(*seen)


def test_the_kernels_follow_numpy_and_a_fit_moves_between_them(tmp_path, small_recipes, gpu, monkeypatch):
    monkeypatch.setattr(fit, "CPU_RECIPE", replace(fit.GPU_RECIPE))
    for name, device in {"gpu": gpu, "cpu": "cpu"}.items():
        fit_sdf(out=tmp_path / name, device=device, progress=False)
    ours, twin = (cn.Trainer.read_metadata(tmp_path / name / "checkpoint.safetensors") for name in ("gpu", "cpu"))
    assert len(ours["losses"]) == 6
    np.testing.assert_allclose(ours["losses"], twin["losses"], rtol=0.03)

    monkeypatch.setattr(fit, "CPU_RECIPE", replace(fit.GPU_RECIPE, levels=2, batch_size=8))
    report = fit_sdf(out=tmp_path / "gpu", steps=8, device="cpu", resume=True, progress=False).report
    assert (report["first_step"], report["steps"], report["batch_size"]) == (6, 8, 127)


@pytest.mark.gpu
def test_the_defaults_on_a_gpu(tmp_path):
    report = fit_sdf(out=tmp_path, device="cuda", progress=False).report
    quality = measure(trimesh.Trimesh(gear().vertices, gear().faces), tmp_path)
    assert quality["iou"] > 0.995 and quality["normal_degrees"] < 4 and report["skipped_steps"] == 0
    assert (quality["components"], quality["closed"], quality["euler"]) == (1, True, 0)


def test_the_slow_kernels_are_asked_for_before_the_input_is_read(tmp_path, monkeypatch):
    class Device(DryRun):
        def compile_soon(self, kernels):
            assert not self.launched
            self.foreseen = set(kernels)

    directions = np.random.default_rng(0).normal(size=(500, 3))
    directions /= np.linalg.norm(directions, axis=1, keepdims=True)
    monkeypatch.setattr("cupynn.apps.sdf.fit.gear", lambda: Cloud(directions, directions))
    monkeypatch.setattr("cupynn.apps.sdf.fit.GPU_RECIPE", replace(GPU_RECIPE, guide_cells=32, mesh_side=40))
    monkeypatch.setattr("cupynn.apps.sdf.fit.write_preview", lambda *args: None)
    device = Device(typical_limits(80))
    with pytest.warns(UserWarning, match="does not match"):  # Nothing is computed.
        fit_sdf(out=tmp_path, steps=2, device=device, progress=False)
    assert {kernel.entry for kernel in set(device.launched) - device.foreseen} <= {"elementwise"}
    assert device.foreseen <= set(device.launched)
