"""Every way of running a network gives the same results."""

from dataclasses import replace

import numpy as np
import pytest

import cupynn as cn
from cupynn.fields.calculus.numbers import REAL, Algebra
from cupynn.fields.cuda import kernels as field_kernels
from cupynn.fields.cuda.mlp.paths import PATHS
from cupynn.fields.request import Request
from cupynn.fields.spec.layout import build_model
from cupynn.selfcheck.passes import TOLERANCES, Operands, by_name, random_operands, run, training_pass, upload
from tests.fields.cuda.compare import (
    DUAL,
    GRID,
    RELU,
    SMOOTH,
    Limited,
    assert_close,
    assert_matches_numpy,
    on_kernels,
    on_numpy,
    operands_for,
)
from tests.host.device import older


@pytest.mark.parametrize("path", PATHS)
def test_each_path_over_several_rounds_of_blocks(gpu, path):
    queue = Limited(gpu, multiprocessors=1)
    assert_matches_numpy(queue, training_pass(SMOOTH, DUAL), operands_for(SMOOTH, DUAL, 601), path)
    entries = {kernel.entry for kernel in queue.launched}
    assert ("layer" in entries, "weight_gradient" in entries) == (path == "layered", path != "resident")


@pytest.mark.parametrize("path", PATHS)
def test_relu_away_from_its_kinks(gpu, path):
    torch = pytest.importorskip("torch")
    from tests.fields.oracle import kink_distance

    operands = operands_for(RELU, DUAL, 400)
    clear = kink_distance(RELU, torch.tensor(operands.x[0]).double(), torch.tensor(operands.params[0]).double()) > 2e-3
    x, g = ([part[clear.numpy()] for part in number] for number in (operands.x, operands.g))
    assert len(x[0]) > 100
    assert_matches_numpy(gpu, training_pass(RELU, DUAL), replace(operands, x=x, g=g), path)


@pytest.mark.parametrize("shared_kib", [64, 99])
def test_small_cards_get_a_path_that_fits(gpu, shared_kib):
    model = build_model(3, 1, None, cn.MLP(128, 3, "Tanh"), "float16")
    queue = Limited(gpu, shared_bytes=shared_kib * 1024)
    assert_matches_numpy(queue, training_pass(model, REAL), operands_for(model, REAL, 33))


@pytest.mark.gpu
@pytest.mark.parametrize("width, inputs, outputs", [(64, 3, 1), (64, 32, 16), (128, 20, 3), (192, 3, 17), (256, 16, 1)])
@pytest.mark.parametrize("algebra", [REAL, DUAL], ids=str)
def test_padding_and_absent_parts_beside_warpgroup_products(gpu, algebra, width, inputs, outputs):
    model = build_model(inputs, outputs, None, cn.MLP(width, 3, "SiLU"), "float16")
    operands = random_operands(model, algebra, np.random.default_rng(0), 515, density=0)
    for request in Request(model, algebra, y=(0,)), Request(model, algebra, (0,), (0,)), training_pass(model, algebra):
        assert_matches_numpy(gpu, request, operands)


@pytest.mark.gpu
@pytest.mark.parametrize("depth", [1, 3])
@pytest.mark.parametrize("width", [64, 128, 256])
@pytest.mark.parametrize(
    "inputs, encoding", [(3, replace(GRID, n_levels=16, n_features_per_level=1)), (2, cn.TriangleWave(12))]
)
def test_products_that_start_from_zero_keep_their_own_sums(gpu, inputs, encoding, width, depth):
    model = build_model(inputs, 3, encoding, cn.MLP(width, depth), "float16")
    operands, request = operands_for(model, REAL, 531), Request(model, y=(0,), dparams=(0,))
    assert_matches_numpy(gpu, Request(model, y=(0,)), operands)
    assert_close(on_kernels(gpu, request, operands), on_numpy(request, operands), 0.1)  # Some rows cross a kink.


@pytest.mark.parametrize("algebra", [REAL, DUAL], ids=str)
@pytest.mark.parametrize("width, activation", [(256, "ReLU"), (200, "Tanh")])
def test_weights_too_large_to_hold_pass_through_shared_memory(gpu, width, activation, algebra):
    model = build_model(3, 3, GRID, cn.MLP(width, 4, activation, bias=True), "float16")
    operands, queue = operands_for(model, algebra, 300), Limited(gpu, multiprocessors=1)
    request = training_pass(model, algebra)
    fused, layered = (on_kernels(queue, request, operands, path) for path in ("streamed", "layered"))
    assert_close(fused, layered, 3e-2 if activation == "ReLU" else 2e-3)
    assert_close(fused, on_numpy(request, operands), 0.1 if activation == "ReLU" else 1e-2)
    assert gpu.limits.shared_bytes < 200_000 or any("PassingWeights<" in kernel.generated for kernel in queue.launched)


MANY_FEATURES = cn.HashGrid(n_levels=35, n_features_per_level=8, log2_hashmap_size=6, per_level_scale=1.05)
WALKS, RING, ONE_TILE = "WALKS_INPUTS = true", "PassingWeights<", "ROW_TILES = 1"
SUMS_HELD, SUMS_SENT = "ResidentGradient<true, true>", "ResidentGradient<false, false>"


@pytest.mark.parametrize(
    "inputs, encoding, width, depth, outputs, precision, algebra, marks",
    [
        (20, None, 120, 2, 3, "float16", REAL, [ONE_TILE, SUMS_HELD]),
        (250, None, 64, 2, 3, "bfloat16", REAL, [ONE_TILE, SUMS_HELD]),
        (3, GRID, 60, 14, 3, "float16", REAL, [SUMS_SENT]),
        (3, GRID, 290, 3, 3, "float16", REAL, [ONE_TILE, RING, "HIDDEN_BLOCKS = 20"]),
        (384, None, 512, 2, 3, "float16", REAL, [ONE_TILE, RING]),
        (20, None, 128, 7, 270, "float16", REAL, [RING]),
        (5, None, 370, 1, 1, "float16", REAL, [ONE_TILE, "HIDDEN_BLOCKS = 24"]),
        (901, None, 40, 1, 3, "float16", REAL, [WALKS]),
        (2001, None, 96, 2, 3, "float16", REAL, [WALKS, RING]),
        (520, None, 48, 2, 3, "float16", DUAL, [WALKS]),
        (3, MANY_FEATURES, 48, 2, 3, "float64", REAL, [WALKS]),
        (700, None, 90, 2, 3, "float32", REAL, [WALKS, RING]),
        (20, None, 90, 2, 3, "float32", REAL, ["BUFFERS_RESULTS = true"]),
        (20, None, 120, 3, 3, "float64", REAL, ["BUFFERS_RESULTS = true", RING]),
    ],
)
def test_shapes_at_the_edge_of_the_fused_kernel(
    gpu, inputs, encoding, width, depth, outputs, precision, algebra, marks
):
    model = build_model(inputs, outputs, encoding, cn.MLP(width, depth, "Tanh", bias=True), precision)
    operands, queue = operands_for(model, algebra, 273), Limited(gpu, multiprocessors=1)
    assert_matches_numpy(queue, training_pass(model, algebra), operands)
    if gpu.limits.warpgroups:
        (fused,) = [kernel for kernel in queue.launched if kernel.entry == "fused_network"]
        assert [mark for mark in marks if mark in fused.generated] == marks
    if RING in marks:  # Each kind of pass packs its own sequence of matrices.
        for request in Request(model, algebra, y=(0,)), Request(model, algebra, dparams=(algebra.size - 1,)):
            assert_matches_numpy(queue, request, operands)


@pytest.mark.parametrize(
    "inputs, encoding, width, precision, in_place",
    [
        (300, None, 40, "float32", True),
        (150, None, 60, "float64", True),
        (102, None, 90, "float32", True),
        (301, None, 40, "float32", False),
        (300, cn.Identity(2.0, -1.0), 40, "float32", False),
    ],
)
def test_the_weight_gradient_reads_wide_inputs_in_place(gpu, monkeypatch, inputs, encoding, width, precision, in_place):
    monkeypatch.setattr(field_kernels, "SCRATCH_BYTES", 400_000)
    model = build_model(inputs, 3, encoding, cn.MLP(width, 2, "Tanh", bias=True), precision)
    operands, queue = operands_for(model, REAL, 709), Limited(gpu, multiprocessors=1)
    request, rows_with_gaps = training_pass(model, REAL), gpu.upload(np.tile(operands.x[0], 2))[:, inputs:]
    results = run(queue, request, replace(upload(gpu, operands), x=[rows_with_gaps]), "streamed")
    actual = by_name(gpu, request.model, results)
    assert_close(actual, on_numpy(request, operands), TOLERANCES[precision])
    if gpu.limits.capability == 90:
        fused = [kernel for kernel in queue.launched if kernel.entry == "fused_network"]
        assert len(fused) > 1 and ("READS_X = true" in fused[0].generated) == in_place


@pytest.mark.parametrize(
    "inputs, encoding, width, depth, outputs, activation, precision, algebra, warps",
    [
        (3, GRID, 64, 1, 3, "Softplus", "float16", DUAL, 4),
        (41, None, 57, 2, 35, "SiLU", "float16", REAL, 4),
        (70, None, 63, 2, 17, "None", "float16", DUAL, 8),
        (3, GRID, 64, 5, 1, "Tanh", "float16", REAL, 8),
        (33, None, 125, 1, 18, "Sigmoid", "bfloat16", REAL, 4),
        (33, None, 125, 2, 18, "Sigmoid", "bfloat16", REAL, 8),
    ],
)
def test_warpgroups_sum_the_weight_gradient(
    gpu, inputs, encoding, width, depth, outputs, activation, precision, algebra, warps
):
    """Eight warps split each layer between two warpgroups. Widths that are no power of two take several products."""
    model = build_model(inputs, outputs, encoding, cn.MLP(width, depth, activation, bias=True), precision)
    queue = Limited(gpu, multiprocessors=1)
    assert_matches_numpy(queue, training_pass(model, algebra), operands_for(model, algebra, 531))
    if gpu.limits.warpgroups:
        (fused,) = [kernel for kernel in queue.launched if kernel.entry == "fused_network"]
        assert "SUMS_ON_WARPGROUPS = true" in fused.generated and fused.threads == 32 * warps


def test_a_network_too_deep_to_keep_its_slopes_over_dual_numbers(gpu):
    model = build_model(70, 17, None, cn.MLP(63, 3, "None", bias=True), "float16")
    assert_matches_numpy(Limited(gpu, multiprocessors=1), training_pass(model, DUAL), operands_for(model, DUAL, 531))


def test_a_laplacian_too_large_for_its_sums_to_stay_in_registers(gpu):
    model, algebra = build_model(3, 1, None, cn.MLP(64, 3, "Tanh", bias=True), "float16"), Algebra(3, 0)
    queue = Limited(gpu, multiprocessors=1)
    assert_matches_numpy(queue, training_pass(model, algebra), operands_for(model, algebra, 200))
    assert gpu.limits.shared_bytes < 200_000 or SUMS_SENT in queue.launched[-1].generated


@pytest.mark.parametrize("activation", ["ReLU", "Tanh"])
def test_an_input_gradient_alone_is_the_same(gpu, activation):
    model = build_model(3, 3, GRID, cn.MLP(48, 2, activation, bias=True), "float16")
    operands = operands_for(model, REAL, 99)
    alone = on_kernels(gpu, Request(model, REAL, dx=(0,)), operands)
    assert_close(on_kernels(gpu, training_pass(model, REAL), operands), alone, 1e-6)


@pytest.mark.parametrize(
    "encoding", [cn.OneBlob(64, formulas="tcnn"), cn.OneBlob(4), cn.Frequency(3), cn.TriangleWave(5)]
)
def test_encodings_computed_inside_the_network(gpu, encoding):
    model, queue = build_model(2, 2, encoding, cn.MLP(16, 1, "Tanh"), "float16"), Limited(gpu)
    operands = operands_for(model, REAL, 301)
    operands.x[0][:] = np.random.default_rng(4).uniform(-1.5, 2.5, (301, 2))
    assert_matches_numpy(queue, Request(model, REAL, y=(0,), dparams=(0,)), operands)
    assert [kernel.entry for kernel in queue.launched] == ["clear", "fused_network"]


@pytest.mark.parametrize("path", PATHS)
@pytest.mark.parametrize("precision, activation", [("float32", "ReLU"), ("float64", "SiLU")])
def test_every_path_in_full_precision(gpu, precision, activation, path):
    model = build_model(3, 3, GRID, cn.MLP(40, 2, activation, bias=True), precision)  # Not a narrow network.
    queue = Limited(gpu, multiprocessors=1)
    assert_matches_numpy(queue, training_pass(model, REAL), operands_for(model, REAL, 301), path)
    assert any(kernel.entry == "fused_network" for kernel in queue.launched) == (
        path != "layered" and gpu.limits.capability >= 80
    )


def test_the_largest_number_type_on_the_smallest_card(gpu):
    model, algebra = build_model(3, 1, None, cn.MLP(40, 1, "Tanh"), "float64"), Algebra(4, 2)
    queue = Limited(gpu, shared_bytes=64 * 1024)
    assert_matches_numpy(queue, training_pass(model, algebra), operands_for(model, algebra, 5))


def test_a_network_without_inputs_learns_its_biases(gpu):
    model = build_model(2, 3, cn.Empty(), cn.MLP(16, 1, "Tanh", bias=True), "float16")
    x, params, g = (np.random.default_rng(0).random(shape, np.float32) for shape in [(21, 2), model.n_params, (21, 3)])
    for path in PATHS:
        assert_matches_numpy(gpu, training_pass(model, REAL), Operands([x], [params], [g]), path)


@pytest.mark.gpu
@pytest.mark.parametrize("path", PATHS)
@pytest.mark.parametrize("capability", [75, 80])
def test_the_instructions_of_older_cards(gpu, capability, path):
    queue = older(gpu, capability, shared_bytes=min(gpu.limits.shared_bytes, {75: 64, 80: 163}[capability] * 1024))
    wide = build_model(3, 3, GRID, cn.MLP(128, 3, "Tanh"), "float16")
    for model, algebra in (SMOOTH, DUAL), (wide, REAL):
        assert_matches_numpy(queue, training_pass(model, algebra), operands_for(model, algebra, 601), path)


@pytest.mark.gpu
@pytest.mark.parametrize("algebra", [REAL, DUAL, Algebra(3, 0), Algebra(0, 2)], ids=str)
@pytest.mark.parametrize("width, depth, inputs, outputs", [(64, 4, 3, 1), (128, 5, 100, 3), (300, 2, 39, 257)])
def test_large_networks_on_every_path(gpu, width, depth, inputs, outputs, algebra):
    model = build_model(inputs, outputs, None, cn.MLP(width, depth, "Tanh", bias=True), "float16")
    operands, request = operands_for(model, algebra, 2003), training_pass(model, algebra)
    expected = on_numpy(request, operands)
    for path in PATHS:
        assert_close(on_kernels(Limited(gpu, multiprocessors=3), request, operands, path), expected, 1e-2)
