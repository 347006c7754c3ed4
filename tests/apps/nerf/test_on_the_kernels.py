"""A small radiance field trains in captured steps, and is drawn in rounds as it would be in one."""

import warnings
from dataclasses import replace

import numpy as np

import cupynn as cn
from cupynn import render
from cupynn.apps.nerf.training import CPU_RECIPE, RadianceTraining
from cupynn.apps.scene.built_in import built_in_scene
from cupynn.apps.scene.framing import Framing
from cupynn.apps.volume import drawing
from cupynn.apps.volume.job import photos_in

TINY = replace(
    CPU_RECIPE,
    batch_size=512,
    levels=2,
    log2_table_size=8,
    finest=32,
    neurons=16,
    colour_layers=2,
    cells=8,
    steps_across=32,
)


def tiny_training(device, transparent):
    framing = Framing(np.zeros(3), 1.3, 1 if transparent else 2, np.eye(3)[2], transparent)
    return RadianceTraining(framing, TINY, photos_in(built_in_scene(12, 6), 1, device))


def test_a_captured_step_follows_the_grid_and_fills_its_batch(gpu):
    training = tiny_training(gpu, transparent=False)
    with warnings.catch_warnings():
        warnings.simplefilter("error")  # Such as that a step is not captured.
        losses = training.trainer.fit(6, lambda step: training.schedule(0), progress=False)
    assert np.isfinite(losses).all() and 16 < float(training.n_rays[0]) < training.most_rays
    training.model.grid.occupied[...] = False
    training.trainer.step(1.0)
    assert float(training.n_rays[0]) == training.most_rays


def test_rounds_draw_what_one_march_does(device, monkeypatch):
    monkeypatch.setattr(drawing, "LEAST_CAPACITY", 256)
    monkeypatch.setattr(drawing, "FIRST_ROUNDS", drawing.FIRST_ROUNDS[:2])
    monkeypatch.setattr(drawing, "GPU_TILE", 100)
    monkeypatch.setattr(drawing, "CPU_TILE", 100)
    monkeypatch.setattr(drawing, "FEW_RAYS", 0.3)
    training = tiny_training(device, transparent=False)
    model, cameras = training.model, training.photos.cameras
    field = model.parts["density"]
    field.params = np.random.default_rng(0).normal(0, 0.5, field.n_params)
    painter = drawing.Painter([model], built_in_scene(12, 6).train)
    for index in range(2):
        samples = model.march(cameras.rays(index), model.space.step_size, 6000, jitter=False)
        density, colours = model.shade(samples, model.parts)
        picture = render.composite(samples, colours, density=density)
        assert bool(cn.all(picture.complete)) and float(picture.values.std()) > 0.02
        for actual, expected in zip(painter.draw(index), picture, strict=False):
            np.testing.assert_allclose(actual.numpy().reshape(144, -1), expected.numpy(), atol=2 * drawing.STOP)
