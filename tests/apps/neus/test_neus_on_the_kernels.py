"""A small surface with a background trains in captured steps, and is drawn as NeuS's formula says."""

import warnings
from dataclasses import replace

import numpy as np
import pytest
from scipy.special import expit

from cupynn.apps.neus.model import DEEP
from cupynn.apps.neus.training import CPU_RECIPE, SurfaceTraining
from cupynn.apps.scene.built_in import built_in_scene
from cupynn.apps.scene.framing import Framing
from cupynn.apps.volume import drawing
from cupynn.apps.volume.job import photos_in

TINY = replace(CPU_RECIPE, batch_size=1024, levels=3, log2_table_size=8, neurons=16, cells=8, steps_across=32)
SCENE = built_in_scene(8, 6)


def tiny_training(device, transparent):
    framing = Framing(np.zeros(3), 1.3, 1, np.eye(3)[2], transparent)
    return SurfaceTraining(framing, TINY, photos_in(SCENE, 1, device))


def test_one_captured_step_trains_every_part(gpu):
    training = tiny_training(gpu, transparent=False)
    parts = training.trainer.model
    before = {name: getattr(part, "params", part).numpy() for name, part in parts.items()}
    with warnings.catch_warnings():
        warnings.simplefilter("error")  # Such as that a step is not captured.
        losses = training.trainer.fit(6, lambda step: training.schedule(step / 20), progress=False)
    assert np.isfinite(losses).all() and not training.trainer.skipped_steps and len(parts) == 5
    assert all((getattr(part, "params", part).numpy() != before[name]).any() for name, part in parts.items())


def test_the_opacity_is_that_of_the_nearest_approach(device, monkeypatch):
    """Along a ray that only nears a surface, NeuS's alphas multiply to 1 - sigmoid(least distance / blur)."""
    monkeypatch.setattr(drawing, "FIRST_ROUNDS", drawing.FIRST_ROUNDS[-1:])
    training = tiny_training(device, transparent=True)
    surface = training.surface
    opacity = drawing.Painter([surface], SCENE.train).draw(0).opacity.numpy().ravel()
    origins, directions = (each.numpy()[:, None] for each in training.photos.cameras.rays(0)[:2])
    points = (origins + np.linspace(0.5, 2.5, 200)[:, None] * directions).astype(np.float32)
    distances = surface.distance(points.reshape(-1, 3)).numpy().reshape(64, -1)
    heights = np.where(abs(points - 0.5).max(2) < 0.5, distances, 1).min(1) / float(surface.blur[0])
    assert heights.min() < -DEEP / 2 and np.sum(abs(heights) < 2) > 4
    np.testing.assert_allclose(opacity, expit(-heights), atol=0.06)


def test_the_background_begins_where_a_ray_leaves_the_cube():
    training = tiny_training("cpu", transparent=False)
    background = training.background
    rays = background.space.cameras(SCENE.train, background.device).rays(0)
    points = rays.origins.numpy() + background.start(rays).numpy()[:, None] * rays.directions.numpy()
    reach = abs(points - 0.5).max(1) / (background.space.inner_side / 2)
    assert reach.min() > 1 - 1e-5 and np.mean(reach < 1 + 1e-5) > 0.9


@pytest.mark.parametrize(("half_side", "is_room"), [(1.3, False), (8.0, True), (4.5, False)])
def test_the_cameras_start_outside_the_solid(half_side, is_room):
    framing = Framing(np.zeros(3), half_side, 1, np.eye(3)[2], True)
    training = SurfaceTraining(framing, replace(TINY, neurons=64), photos_in(SCENE, 1, "cpu"))
    assert float(training.surface.distance(training.photos.cameras.poses[:, :3, 3]).min()) > 0.05
    assert (float(training.surface.distance(np.full((1, 3), 0.5))[0]) > 0) == is_room
