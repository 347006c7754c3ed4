"""Passes that skip work: those that read a saved Jacobian, and those that encode inside the network's kernel."""

from dataclasses import replace

import numpy as np
import pytest

import cupynn as cn
from cupynn.fields.calculus.numbers import REAL
from cupynn.fields.cuda import kernels as field_kernels
from cupynn.fields.cuda.mlp import staged
from cupynn.fields.request import Request
from cupynn.fields.spec.layout import build_model
from cupynn.runtime.dry_run import DryRun, typical_limits
from cupynn.selfcheck.passes import TOLERANCES, by_name, run, upload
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
from tests.host.nvrtc import compile_for, limits_for

# The grid starts at an odd column and a later input, beside features that are no table's.
MIXED = cn.Composite(
    [
        cn.SphericalHarmonics(3, n_dims_to_encode=3),
        replace(GRID, n_levels=3, n_features_per_level=4, interpolation="Cubic", n_dims_to_encode=2),
        cn.Frequency(3),
    ]
)
MODELS = {
    "grid": SMOOTH,
    "mixed": build_model(6, 2, MIXED, cn.MLP(16, 1, "Tanh", weight_norm=True), "float16", (-1, [1, 2, 3, 1, 2, 3])),
}
MAX_LEVELS = {"all": None, "fading": np.array([1.4], np.float32), "by row": np.linspace(0, 4, 301, dtype="f")[:, None]}


def assert_every_value_matches(queue, model, operands):
    request = Request(model, y=(0,))
    (found,), (expected,) = on_kernels(queue, request, operands).values(), on_numpy(request, operands).values()
    np.testing.assert_allclose(found, expected, atol=2 * TOLERANCES[model.precision] * np.abs(expected).max())


def reads_jacobian(queue):
    return [kernel.entry for kernel in queue.launched if "Jacobian::Read" in kernel.generated]


@pytest.mark.parametrize("name, levels", [*[("grid", levels) for levels in MAX_LEVELS], ("mixed", "fading")])
def test_training_on_a_gradient_gathers_once(gpu, monkeypatch, name, levels):
    monkeypatch.setattr(field_kernels, "SCRATCH_BYTES", 30_000)  # Several chunks, of a size for each pass.
    model, queue = MODELS[name], Limited(gpu, multiprocessors=7)
    operands = replace(operands_for(model, DUAL, 301), max_level=MAX_LEVELS[levels])
    real = replace(operands, x=operands.x[:1], params=operands.params[:1], g=operands.g[:1], keep_residual=True)
    slope, training = Request(model, y=(0,), dx=(0,)), Request(model, DUAL, y=(1,), dparams=(1,))

    first = run(queue, slope, upload(gpu, real))
    assert_close(by_name(gpu, model, first), on_numpy(slope, real), 1e-2)
    queue.launched.clear()
    second = run(queue, training, replace(upload(gpu, operands), residual=first.residual))
    assert_close(by_name(gpu, model, second), on_numpy(training, operands), 1e-2)
    encodes = [kernel.entry for kernel in queue.launched if kernel.entry == "encode"]
    assert len(encodes) > 1 and encodes == reads_jacobian(queue)


def test_a_residual_without_a_jacobian_is_not_taken_for_one(gpu):
    operands, queue = operands_for(SMOOTH, DUAL, 50), Limited(gpu)
    real = replace(operands, x=operands.x[:1], params=operands.params[:1], g=operands.g[:1])
    features = run(queue, Request(SMOOTH, y=(0,)), replace(upload(gpu, real), keep_residual=True)).residual
    for request, given in (
        (Request(SMOOTH, DUAL, y=(1,), dparams=(1,)), operands),
        (Request(SMOOTH, y=(0,), dx=(0,)), real),
    ):
        results = run(queue, request, replace(upload(gpu, given), residual=features))
        assert_close(by_name(gpu, SMOOTH, results), on_numpy(request, given), 1e-2)


@pytest.mark.parametrize("activation, size", [("None", 2e-4), ("None", 4000), ("Softplus", 1e-6), ("Softplus", 1e-12)])
def test_a_saved_jacobian_holds_small_and_large_tables(gpu, activation, size):
    model = build_model(3, 1, GRID, cn.MLP(16, 1, activation), "float16")
    operands = operands_for(model, REAL, 70)
    tables = operands.params[0][model.trainable[0].tables[0].offset :]
    tables[:] = size * np.sign(tables)  # Neighbours differ by twice their size.
    assert_matches_numpy(gpu, Request(model, dx=(0,)), operands)


@pytest.mark.parametrize("max_level", [None, 0.0, 1.4, 2.0])
@pytest.mark.parametrize("name", MODELS)
def test_values_take_one_launch(gpu, name, max_level):
    model, queue = MODELS[name], Limited(gpu)
    for batch in 1, 33, 1301:
        levels = None if max_level is None else np.array([max_level], np.float32)
        assert_matches_numpy(queue, Request(model, y=(0,)), replace(operands_for(model, REAL, batch), max_level=levels))
    assert {kernel.entry for kernel in queue.launched} - {"plain_copy"} == {"fused_network"}


@pytest.mark.parametrize("width, depth, precision", [(64, 3, "float16"), (128, 4, "bfloat16"), (24, 2, "float32")])
def test_teams_of_one_block_cover_every_row(gpu, width, depth, precision):
    """The batches leave teams idle, end within a later team, and take a second round."""
    model, queue = build_model(5, 3, None, cn.MLP(width, depth, bias=True), precision), Limited(gpu, multiprocessors=2)
    for batch in 1, 130, 401, 1100:
        assert_every_value_matches(queue, model, operands_for(model, REAL, batch))
    assert queue.launched[-1].threads > 128


@pytest.mark.parametrize(
    "few_rows, batch, l2_bytes, is_staged",
    [(100, 100, 20_000, True), (100, 101, 20_000, False), (0, 7, 20_000, True), (0, 101, 1000, True)],
)
def test_large_tables_are_read_in_slices_if_that_keeps_them_in_l2(
    gpu, monkeypatch, few_rows, batch, l2_bytes, is_staged
):
    monkeypatch.setattr(staged, "FEW_ROWS", few_rows)
    queue = Limited(gpu, l2_bytes=l2_bytes)
    assert_matches_numpy(queue, Request(SMOOTH, y=(0,)), operands_for(SMOOTH, REAL, batch))
    assert [kernel.entry for kernel in queue.launched] == ["encode"] * (not is_staged) + ["fused_network"]


@pytest.mark.parametrize("features, max_level, is_staged", [(4, 1.4, True), (8, None, True), (8, 1.4, False)])
def test_two_lanes_each_finish_half_of_an_entry(gpu, features, max_level, is_staged):
    """The first batch leaves most warps idle, and the second takes the largest block through a second round."""
    model = build_model(3, 2, replace(GRID, n_features_per_level=features), cn.MLP(64, 2), "float16")
    queue = Limited(gpu, multiprocessors=1)
    levels = None if max_level is None else np.array([max_level], np.float32)
    for batch in 19, 501:
        operands = replace(operands_for(model, REAL, batch), max_level=levels, keep_residual=not is_staged)
        assert_every_value_matches(queue, model, operands)
    assert (queue.launched[0].entry == "fused_network") == is_staged


@pytest.mark.parametrize("depth, batch, is_staged", [(3, 2**13, False), (3, 2**12, True), (1, 2**13, True)])
def test_a_staged_block_leaves_room_for_l1_unless_the_host_sets_the_time(depth, batch, is_staged):
    grid = cn.HashGrid(n_levels=16, n_features_per_level=8, log2_hashmap_size=10, per_level_scale=1.1)
    model, queue = build_model(3, 1, grid, cn.MLP(128, depth), "float16"), DryRun(typical_limits(90, True))
    run(queue, Request(model, y=(0,)), upload(queue, operands_for(model, REAL, batch)))
    assert [kernel.entry for kernel in queue.launched] == ["encode"] * (not is_staged) + ["fused_network"]


@pytest.mark.parametrize("levels, features", [(16, 8), (33, 1)])
def test_a_row_that_reads_many_entries_is_not_staged(levels, features):
    grid = replace(GRID, n_levels=levels, n_features_per_level=features, per_level_scale=1.1)
    model, queue = build_model(4, 1, grid, cn.MLP(16, 1), "float16"), DryRun(typical_limits(90))
    run(queue, Request(model, y=(0,)), upload(queue, operands_for(model, REAL, 5)))
    assert [kernel.entry for kernel in queue.launched] == ["encode", "fused_network"]


@pytest.mark.parametrize("width, features", [(64, 2), (64, 4), (64, 8), (128, 2)])
def test_a_staged_block_has_no_more_warps_than_its_products_have_registers_for(width, features):
    grid = replace(GRID, n_levels=12, n_features_per_level=features, per_level_scale=1.1)
    model, queue = build_model(2, 3, grid, cn.MLP(width, 2), "float16"), DryRun(limits_for(90))
    run(queue, Request(model, y=(0,)), upload(queue, operands_for(model, REAL, 5)))
    report = compile_for(queue.launched[-1], 90)
    assert not report.serialises_products and report.spilled_bytes <= 32


@pytest.mark.parametrize("capability", [75, 90])
def test_a_staged_kernel_compiles_without_spilling(capability):
    model, queue = MODELS["mixed"], DryRun(limits_for(capability))
    run(queue, Request(model, y=(0,)), upload(queue, operands_for(model, REAL, 5)))
    assert compile_for(queue.launched[-1], capability).spilled_bytes == 0
