"""A grid's gradient, however it is summed."""

from dataclasses import replace

import numpy as np
import pytest

import cupynn as cn
from cupynn.fields.calculus.numbers import REAL, Algebra
from cupynn.fields.cuda.encoding import shared_tables
from cupynn.fields.cuda.mlp.paths import PATHS
from cupynn.fields.request import Request
from cupynn.fields.spec.layout import build_model
from cupynn.selfcheck.passes import random_operands, training_pass
from tests.fields.cuda.compare import (
    DUAL,
    GRID,
    SMOOTH,
    Limited,
    assert_close,
    assert_matches_numpy,
    on_kernels,
    on_numpy,
    operands_for,
)


@pytest.mark.parametrize("algebra", [REAL, DUAL], ids=str)
@pytest.mark.parametrize("shared_kib, launches", [(64, 2), (30, 2), (15, 1)])
def test_tables_in_shared_memory(gpu, monkeypatch, shared_kib, launches, algebra):
    monkeypatch.setattr(shared_tables, "LEAST_ROWS", 1)
    monkeypatch.setattr(shared_tables, "ROWS_FOR_AN_ENTRY", 0)
    monkeypatch.setattr(shared_tables, "MOST_SHARES", 32)
    grid = replace(GRID, log2_hashmap_size=12, n_features_per_level=4, include_input=True)
    model = build_model(3, 2, grid, cn.MLP(16, 1, "Tanh"), "float16")
    operands = replace(operands_for(model, algebra, 2100), max_level=np.array([4.3], model.dtype))
    queue = Limited(gpu, multiprocessors=12, shared_bytes=shared_kib * 1024)
    assert_matches_numpy(queue, replace(training_pass(model, algebra), dx=()), operands)
    assert [kernel.entry for kernel in queue.launched].count("shared_tables") == launches


@pytest.mark.parametrize("n_dims, features, resolution", [(2, 8, 70), (3, 1, 13)])
def test_a_shared_table_gives_several_rows_at_once_and_then_one_by_one(gpu, monkeypatch, n_dims, features, resolution):
    """The first table takes two rounds to fill. Two blocks share the rows of a level, unevenly."""
    monkeypatch.setattr(shared_tables, "LEAST_ROWS", 1)
    monkeypatch.setattr(shared_tables, "ROWS_FOR_AN_ENTRY", 0)
    if gpu.limits.shared_bytes < 4 * features * resolution**n_dims:
        pytest.skip("the table does not fit this card's shared memory")
    grid = cn.HashGrid(n_levels=1, n_features_per_level=features, base_resolution=resolution)
    model, queue = build_model(n_dims, 2, grid, cn.MLP(16, 1), "float16"), Limited(gpu, multiprocessors=2)
    assert_matches_numpy(queue, Request(model, y=(0,)), operands_for(model, REAL, 8700))
    assert queue.launched[0].entry == "shared_tables"


@pytest.mark.parametrize("path", PATHS)
@pytest.mark.parametrize("batch", [1201, pytest.param(100_003, marks=pytest.mark.gpu)])
def test_a_deterministic_gradient_has_the_same_bits_every_time(gpu, batch, path):
    operands, request = replace(operands_for(SMOOTH, DUAL, batch), deterministic=True), training_pass(SMOOTH, DUAL)
    first = on_kernels(gpu, request, operands, path)
    assert_close(first, on_numpy(request, operands), 1e-2)
    for _ in range(2):
        assert_close(on_kernels(gpu, request, operands, path), first, 0)
        cn.ones(1, device=gpu) + 1  # On the host, one more launch reverses the order of all that follow.


@pytest.mark.parametrize("factor", [0, 1e-200, 1e200, np.nan, np.inf])
def test_fixed_point_sums_at_any_scale_and_order(gpu, factor):
    model, algebra = build_model(3, 2, GRID, cn.MLP(5, 1, "Tanh", weight_norm=True), "float64"), Algebra(0, 2)
    operands = random_operands(model, algebra, np.random.default_rng(5), 70, real_params=False)
    request = Request(model, algebra, dparams=(1, 3))
    expected = on_numpy(request, operands)
    actual = on_kernels(gpu, request, replace(operands, g=[part * factor for part in operands.g], deterministic=True))
    if factor == 0:
        assert not any(part.any() for part in actual.values())
    elif np.isfinite(factor):
        assert_close({name: part / factor for name, part in actual.items()}, expected, 1e-10)
    else:
        assert all(np.isnan(actual[f"dparams[{part}] grid0.level0"][0]) for part in range(2))


def test_rows_along_rays_share_their_atomics(gpu):
    model = build_model(3, None, GRID, None, "float32")
    operands = operands_for(model, DUAL, 1003)
    steps = np.random.default_rng(2).exponential(0.01, (1003, 3)) * (np.arange(1003) % 200 > 40)[:, None]
    operands.x[0][:] = steps.cumsum(0) % 1  # Runs of every length, up to whole warps at one point.
    assert_matches_numpy(gpu, training_pass(model, DUAL), operands)


@pytest.mark.parametrize("max_level", [0, 4, 2.7])
def test_stochastic_gradients_and_max_level(gpu, max_level):
    model = build_model(3, None, replace(GRID, stochastic_interpolation=True), None, "float32")
    operands = replace(operands_for(model, REAL, 300), max_level=np.array([max_level], model.dtype))
    assert_matches_numpy(gpu, training_pass(model, REAL), operands)


@pytest.mark.parametrize("deterministic", [False, True])
@pytest.mark.parametrize("features, interpolation", [(1, "Nearest"), (2, "Cubic"), (4, "Linear"), (8, "Smoothstep")])
def test_rows_trade_the_pieces_of_an_entry_along_rays(gpu, features, interpolation, deterministic):
    """A float64 or a fixed-point atomic carries one value, as a float32 one does before Hopper."""
    grid = replace(GRID, n_features_per_level=features, interpolation=interpolation)
    model = build_model(2, None, grid, None, "float32" if deterministic else "float64")
    operands = replace(operands_for(model, REAL, 203), deterministic=deterministic)
    operands.x[0][:] = np.random.default_rng(2).normal(0, 0.03, (203, 2)).cumsum(0)
    assert_matches_numpy(gpu, Request(model, dparams=(0,)), operands)
