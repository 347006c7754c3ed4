"""Whole fits of the built-in scene, saved as files, with a model small enough for a test."""

import json
import os
import signal
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from click.testing import CliRunner
from PIL import Image

from cupynn.apps import FitError, fit_nerf, render_nerf, views
from cupynn.apps.nerf import fit, training
from cupynn.apps.scene.built_in import built_in_scene
from cupynn.apps.scene.pictures import load
from cupynn.apps.volume import job
from cupynn.cli import main
from tests.apps.cameras import write_cameras

SMALL = replace(training.CPU_RECIPE, batch_size=2048, levels=2, finest=32, neurons=16, cells=16, steps_across=32)
QUIET = {"device": "cpu", "progress": False}


@pytest.fixture(scope="module", autouse=True)
def small():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(fit, "NERF", fit.NERF._replace(cpu_recipe=SMALL))
        patch.setattr(job, "ORBIT_VIEWS", 4)
        yield


@pytest.fixture(scope="module")
def scene(tmp_path_factory):
    """In a world that is far from the origin, and in other units."""
    folder, frames = tmp_path_factory.mktemp("scene"), []
    for frame in built_in_scene(20, 17).train:
        Image.fromarray(load(frame)).save(folder / f"{frame.name}.png")
        pose = np.column_stack([frame.pose[:, :3], 50 * frame.pose[:, 3] + 1e4])
        frames.append(replace(frame, pose=pose, picture=folder / f"{frame.name}.png"))
    write_cameras(folder / "transforms.json", frames)
    return folder


@pytest.fixture(scope="module")
def fitted(scene, small, tmp_path_factory):
    folder = tmp_path_factory.mktemp("fit")
    return folder, fit_nerf(scene, out=folder, steps=120, **QUIET).report


def on_black(path):
    pixels = np.asarray(Image.open(path).convert("RGBA")) / 255
    return pixels[..., :3] * pixels[..., 3:]


def test_the_files_draw_the_views_that_were_scored(scene, fitted, tmp_path):
    folder, report = fitted
    assert report["psnr"] > 20 and report["training_views"] == 14 and len(report["psnr_by_view"]) == 3
    command = ["render", str(folder), "--cameras", str(scene / "transforms.json"), "--device", "cpu", "--depth", "-q"]
    result = CliRunner().invoke(main, [*command, "--out", str(tmp_path)])
    assert result.exit_code == 0 and len(list(tmp_path.glob("*.png"))) == 17
    for name, psnr in report["psnr_by_view"].items():
        error = np.mean((on_black(tmp_path / f"{name}.png") - on_black(scene / f"{name}.png")) ** 2)
        assert abs(-10 * np.log10(error) - psnr) < 0.05
        distances, alpha = (
            np.load(tmp_path / "depth" / f"{name}.npy"),
            np.asarray(Image.open(scene / f"{name}.png"))[..., 3],
        )
        assert np.mean(np.isfinite(distances) == (alpha > 127)) > 0.9
        to_middle = 50 * np.linalg.norm(built_in_scene(20, 17).train[0].pose[:, 3])
        assert abs(np.nanmedian(distances) - to_middle) < 40


def test_cameras_without_pictures_or_a_size_on_white(scene, fitted, tmp_path):
    first = json.loads((scene / "transforms.json").read_text())["frames"][0]
    frames = [{"file_path": "./test/r_7", "transform_matrix": first["transform_matrix"]}]
    (tmp_path / "path.json").write_text(json.dumps({"camera_angle_x": 1.0, "frames": frames}))
    for _ in range(2):  # It may replace its own pictures.
        (path,) = render_nerf(fitted[0], out=tmp_path, cameras=tmp_path / "path.json", background="white", **QUIET)
    pixels = on_black(path)
    assert path.name == "r_7.png" and pixels.shape == (20, 20, 3) and pixels[0, 0].min() > 0.95 > pixels[10, 10].min()


def test_an_orbit_from_a_file_of_the_first_version(tmp_path):
    paths = render_nerf(Path(__file__).with_name("radiance-v1.safetensors"), out=tmp_path, depth=True, **QUIET)
    assert [Image.open(path).n_frames for path in paths] == [4, 4]
    assert on_black(paths[0])[6:14, 6:14].mean() > 0.4 and on_black(paths[0])[0, 0].max() < 0.1


def test_a_photograph_is_never_overwritten(scene, fitted):
    with pytest.raises(FitError, match="would be overwritten"):
        render_nerf(fitted[0], out=scene, cameras=scene / "transforms.json", **QUIET)


@pytest.mark.parametrize("name", ["train_000.png", "train_000.npy"])
def test_a_depth_map_of_the_users_is_never_overwritten(scene, fitted, tmp_path, name):
    (tmp_path / "depth").mkdir()
    (tmp_path / "depth" / name).write_bytes((scene / "train_001.png").read_bytes())
    with pytest.raises(FitError, match=f"{name}: this file would be overwritten"):
        render_nerf(fitted[0], out=tmp_path, cameras=scene / "transforms.json", depth=True, **QUIET)


@pytest.mark.skipif(os.name == "nt", reason="it sends itself a signal")
def test_ctrl_c_then_resume(scene, tmp_path, monkeypatch, request):
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)  # A background job ignores it.
    request.addfinalizer(lambda: signal.signal(signal.SIGINT, previous))
    schedule = training.Training.schedule

    def interrupting(self, share):
        if self.trainer.steps == 4:
            os.kill(os.getpid(), signal.SIGINT)
        return schedule(self, share)

    monkeypatch.setattr(training.Training, "schedule", interrupting)
    monkeypatch.setattr(job, "write_preview", lambda *_: None)
    with pytest.raises(KeyboardInterrupt, match="after step 5 of 9"):
        fit_nerf(scene, out=tmp_path, steps=9, downscale=2, **QUIET)
    assert json.loads((tmp_path / "report.json").read_text())["interrupted"]
    monkeypatch.delattr(job, "frame_scene")  # The box must be the checkpoint's.
    report = fit_nerf(scene, out=tmp_path, resume=True, **QUIET).report
    assert (report["first_step"], report["steps"], report["downscale"], report["interrupted"]) == (5, 9, 2, False)
    with pytest.raises(FitError, match="another input"):
        fit_nerf(out=tmp_path, resume=True, **QUIET)


def test_seconds_end_a_fit_and_are_counted_across_a_resume(scene, tmp_path, monkeypatch):
    monkeypatch.setattr(job, "write_preview", lambda *_: None)
    command = ["fit", "nerf", str(scene), "--out", str(tmp_path), "--device", "cpu"]
    result = CliRunner().invoke(main, [*command, "--seconds", "0.05"])
    assert result.exit_code == 0 and "held-out" in result.output
    first = json.loads((tmp_path / "report.json").read_text())
    assert first["training_seconds"] >= 0.05 and not first["interrupted"]
    assert fit_nerf(scene, out=tmp_path, resume=True, **QUIET).report["steps"] == first["steps"]
    with pytest.raises(FitError, match="has already trained for"):
        fit_nerf(scene, out=tmp_path, resume=True, seconds=0.01, **QUIET)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"seconds": 0}, "seconds"),
        ({"downscale": 0.5}, "downscale"),
        ({"batch_size": 8}, "batch size must be at least"),
    ],
)
def test_a_bad_setting_is_refused_before_the_folder_is_made(scene, tmp_path, options, message):
    with pytest.raises(FitError, match=message):
        fit_nerf(scene, out=tmp_path / "out", **options, **QUIET)
    assert not (tmp_path / "out").exists()


def test_pictures_that_are_too_many_are_scaled_down_aloud():
    with pytest.warns(UserWarning, match="divided by 3"):
        assert job._downscale(built_in_scene(4000, 300), training.GPU_RECIPE, None) == 3


def test_a_damaged_file_is_named(fitted, tmp_path):
    (tmp_path / views.RADIANCE).write_bytes((fitted[0] / views.RADIANCE).read_bytes()[:-9])
    with pytest.raises(FitError, match=r"radiance\.safetensors.*cut off"):
        render_nerf(tmp_path, out=tmp_path, **QUIET)
