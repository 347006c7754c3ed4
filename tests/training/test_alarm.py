"""With a named loss, a step searches the tables' gradient only if the backward pass has raised the alarm."""

import numpy as np
import pytest

import cupynn as cn
from cupynn.fields.cuda.encoding import shared_tables


def trainer_with(gpu, first_layer, **options):
    """The tables are zero and the network is linear, so only the tables' gradient grows with the first layer."""
    grid = cn.HashGrid(n_levels=8, log2_hashmap_size=8, base_resolution=3, per_level_scale=1.3)
    field = cn.Field(2, 1, grid, cn.MLP(16, 1, "None"), "float32", device=gpu, **options)
    field.params = np.zeros(field.params.shape, np.float32)
    field.views()["layer1.weight"][...] = 1
    field.views()["layer0.weight"][...] = first_layer
    return cn.Trainer(field, "L2", cn.Adam(l2_reg=0))


@pytest.mark.parametrize("way", ["atomics", "shared memory", "fixed point"])
@pytest.mark.parametrize("first_layer, is_skipped", [(1, False), (1e12, False), (1e21, True), (1e38, True)])
def test_a_step_is_skipped_just_when_a_table_gets_too_large_a_gradient(gpu, monkeypatch, way, first_layer, is_skipped):
    if way == "shared memory":
        monkeypatch.setattr(shared_tables, "LEAST_ROWS", 1)
        monkeypatch.setattr(shared_tables, "ROWS_FOR_AN_ENTRY", 0)
    trainer = trainer_with(gpu, first_layer, deterministic=way == "fixed point")
    x, before = np.random.default_rng(0).random((77, 2), np.float32), trainer.model.params.numpy()
    trainer.step(x, np.ones((77, 1), np.float32))
    assert trainer.skipped_steps == is_skipped
    assert np.array_equal(trainer.model.params.numpy(), before) == is_skipped
    assert trainer._stage.objective.alarm.flag.item() == (first_layer > 1 or way == "fixed point")


@pytest.mark.parametrize("target, is_skipped", [(1, False), (1e21, True)])
def test_the_parameters_after_the_tables_are_always_searched(gpu, target, is_skipped):
    """With every parameter zero, only the last bias gets a gradient."""
    grid = cn.HashGrid(n_levels=3, n_features_per_level=1, log2_hashmap_size=1)  # It ends inside a vector.
    field = cn.Field(2, 1, grid, cn.MLP(16, 0, bias=True), "float32", device=gpu)
    field.params = np.zeros(field.params.shape, np.float32)
    trainer = cn.Trainer(field, "L2", cn.Adam())
    trainer.step(np.full((7, 2), 0.5, np.float32), np.full((7, 1), target, np.float32))
    assert trainer.skipped_steps == is_skipped
    assert np.count_nonzero(field.params.numpy()) == (not is_skipped)
