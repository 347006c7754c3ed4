"""What the kernel back end does besides the arithmetic: paths, chunks, scales, residuals, sinks and named losses."""

from dataclasses import replace

import numpy as np
import pytest

import cupynn as cn
from cupynn.autodiff import inplace
from cupynn.fields import cuda, reference
from cupynn.fields.call import FusedLoss, Operands, Pass
from cupynn.fields.cuda import plan, shared_tables
from cupynn.fields.cuda.paths import PATHS
from cupynn.fields.layout import build_model
from cupynn.fields.numbers import REAL, Algebra
from tests.fields.cuda.compare import (
    assert_close,
    assert_matches_numpy,
    flat,
    on_kernels,
    random_operands,
    relative_error,
    training_pass,
    upload,
)
from tests.host.device import older

DUAL = Algebra(0, 1)
GRID = cn.HashGrid(n_levels=6, log2_hashmap_size=9, base_resolution=3, per_level_scale=1.7)
SMOOTH = build_model(3, 3, GRID, cn.MLP(32, 2, "Softplus", bias=True), "float16")
RELU = build_model(3, 3, GRID, cn.MLP(48, 2, "ReLU", bias=True), "float16")


class Limited:
    """A queue that plans for a smaller card, and notes what it launches."""

    def __init__(self, gpu, **limits):
        self.gpu, self.limits, self.launched = gpu, replace(gpu.limits, **limits), []

    def __getattr__(self, name):
        return getattr(self.gpu, name)

    def launch(self, kernel, *arguments):
        assert kernel.shared_bytes <= self.limits.shared_bytes
        self.launched.append(kernel)
        self.gpu.launch(kernel, *arguments)


def operands_for(model, algebra, batch, seed=0):
    return random_operands(model, algebra, np.random.default_rng(seed), batch)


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


@pytest.mark.parametrize("path", PATHS)
def test_rows_of_very_different_sizes_keep_their_own_precision(gpu, path):
    operands, pass_ = operands_for(SMOOTH, DUAL, 601), training_pass(SMOOTH, DUAL)
    rng = np.random.default_rng(1)
    rising = 2.0 ** np.linspace(-30, 20, 601)[:, None]  # So that the sums' scale must rise again and again.
    operands.x[1] *= (2.0 ** rng.integers(-20, 20, (601, 1))).astype(np.float32)
    for part in operands.g:
        part *= (rising * 2.0 ** rng.integers(-20, 0, (601, 1))).astype(np.float32)
    expected = flat(reference.run(pass_, operands))
    actual = on_kernels(Limited(gpu, multiprocessors=1), pass_, operands, path)
    assert_close(actual, expected, 1e-2)
    for name in ("y[1]", "dx[0]", "dx[1]"):
        by_row = list(map(relative_error, actual[name], expected[name]))
        assert np.quantile(by_row, 0.98) < 1e-2, name


@pytest.mark.parametrize("path", PATHS)
@pytest.mark.parametrize("bad", [np.inf, np.nan])
def test_a_non_finite_cotangent_reaches_the_gradient_and_no_other_row(gpu, path, bad):
    operands, pass_ = operands_for(RELU, DUAL, 40), training_pass(RELU, DUAL)
    clean = on_kernels(gpu, pass_, operands, path)
    operands.g[1][7, 1] = bad
    spoilt = on_kernels(gpu, pass_, operands, path)
    assert not np.isfinite(spoilt["dparams[0]"]).all()
    np.testing.assert_array_equal(np.delete(spoilt["dx[1]"], 7, 0), np.delete(clean["dx[1]"], 7, 0))


@pytest.mark.parametrize("path", PATHS)
def test_wild_coordinates_spoil_no_other_row(gpu, path):
    operands, pass_ = operands_for(SMOOTH, DUAL, 40), training_pass(SMOOTH, DUAL)
    clean = on_kernels(gpu, pass_, operands, path)
    operands.x[0][[3, 4, 20, 21, 39]] = np.array([np.nan, np.inf, 1e30, -1e30, -np.inf])[:, None]
    wild = on_kernels(gpu, pass_, operands, path)
    for name in ("y[0]", "y[1]", "dx[0]", "dx[1]"):
        np.testing.assert_array_equal(*(np.delete(result[name], [3, 4, 20, 21, 39], 0) for result in (wild, clean)))


@pytest.mark.parametrize("path", PATHS)
def test_a_batch_in_several_chunks(gpu, path, monkeypatch):
    monkeypatch.setattr(plan, "SCRATCH_BYTES", 50_000)
    queue = Limited(gpu, multiprocessors=5)  # Limits of its own, so that no remembered launches apply.
    assert_matches_numpy(queue, training_pass(SMOOTH, DUAL), operands_for(SMOOTH, DUAL, 601), path)
    assert [kernel.entry for kernel in queue.launched].count("encode") > 2


@pytest.mark.parametrize("shared_kib", [64, 99])
def test_small_cards_get_a_path_that_fits(gpu, shared_kib):
    model = build_model(3, 1, None, cn.MLP(128, 3, "Tanh"), "float16")
    queue = Limited(gpu, shared_bytes=shared_kib * 1024)
    assert_matches_numpy(queue, training_pass(model, REAL), operands_for(model, REAL, 33))


@pytest.mark.parametrize("algebra", [REAL, DUAL], ids=str)
@pytest.mark.parametrize("width, activation", [(256, "ReLU"), (200, "Tanh")])
def test_weights_too_large_to_hold_pass_through_shared_memory(gpu, width, activation, algebra):
    model = build_model(3, 3, GRID, cn.MLP(width, 4, activation, bias=True), "float16")
    operands, queue = operands_for(model, algebra, 300), Limited(gpu, multiprocessors=1)
    pass_ = training_pass(model, algebra)
    fused, layered = (on_kernels(queue, pass_, operands, path) for path in ("streamed", "layered"))
    assert_close(fused, layered, 3e-2 if activation == "ReLU" else 2e-3)
    assert_close(fused, flat(reference.run(pass_, operands)), 0.1 if activation == "ReLU" else 1e-2)
    assert gpu.limits.shared_bytes < 200_000 or any("PassingWeights<" in kernel.generated for kernel in queue.launched)


def test_a_laplacian_too_large_for_its_sums_to_stay_in_registers(gpu):
    model, algebra = build_model(3, 1, None, cn.MLP(64, 3, "Tanh", bias=True), "float16"), Algebra(3, 0)
    queue = Limited(gpu, multiprocessors=1)
    assert_matches_numpy(queue, training_pass(model, algebra), operands_for(model, algebra, 200))
    assert gpu.limits.shared_bytes < 200_000 or "ResidentGradient<false, false>" in queue.launched[0].generated


@pytest.mark.parametrize("activation", ["ReLU", "Tanh"])
def test_an_input_gradient_alone_is_the_same(gpu, activation):
    model = build_model(3, 3, GRID, cn.MLP(48, 2, activation, bias=True), "float16")
    operands = operands_for(model, REAL, 99)
    alone = on_kernels(gpu, Pass(model, REAL, dx=(0,)), operands)
    assert_close(on_kernels(gpu, training_pass(model, REAL), operands), alone, 1e-6)


@pytest.mark.parametrize(
    "encoding", [cn.OneBlob(64, formulas="tcnn"), cn.OneBlob(4), cn.Frequency(3), cn.TriangleWave(5)]
)
def test_encodings_computed_inside_the_network(gpu, encoding):
    model, queue = build_model(2, 2, encoding, cn.MLP(16, 1, "Tanh"), "float16"), Limited(gpu)
    operands = operands_for(model, REAL, 301)
    operands.x[0][:] = np.random.default_rng(4).uniform(-1.5, 2.5, (301, 2))
    assert_matches_numpy(queue, Pass(model, REAL, y=(0,), dparams=(0,)), operands)
    assert [kernel.entry for kernel in queue.launched] == ["fused_network"]


@pytest.mark.parametrize("algebra", [REAL, DUAL], ids=str)
@pytest.mark.parametrize("shared_kib, launches", [(64, 2), (30, 2), (15, 1)])
def test_tables_in_shared_memory(gpu, monkeypatch, shared_kib, launches, algebra):
    monkeypatch.setattr(shared_tables, "LEAST_ROWS", 1)
    monkeypatch.setattr(shared_tables, "ROWS_FOR_AN_ENTRY", 0)
    grid = replace(GRID, log2_hashmap_size=12, n_features_per_level=4, include_input=True)
    model = build_model(3, 2, grid, cn.MLP(16, 1, "Tanh"), "float16")
    operands = replace(operands_for(model, algebra, 2100), max_level=np.array([5], np.int32))
    queue = Limited(gpu, multiprocessors=12, shared_bytes=shared_kib * 1024)
    assert_matches_numpy(queue, training_pass(model, algebra), operands)
    assert [kernel.entry for kernel in queue.launched].count("shared_tables") == launches


@pytest.mark.parametrize("path", PATHS)
@pytest.mark.parametrize("batch", [1201, pytest.param(100_003, marks=pytest.mark.gpu)])
def test_a_deterministic_gradient_has_the_same_bits_every_time(gpu, batch, path):
    operands, pass_ = replace(operands_for(SMOOTH, DUAL, batch), deterministic=True), training_pass(SMOOTH, DUAL)
    first = on_kernels(gpu, pass_, operands, path)
    assert_close(first, flat(reference.run(pass_, operands)), 1e-2)
    for _ in range(2):
        np.testing.assert_array_equal(on_kernels(gpu, pass_, operands, path)["dparams[0]"], first["dparams[0]"])
        cn.ones(1, device=gpu) + 1  # On the host, one more launch reverses the order of all that follow.


@pytest.mark.parametrize("factor", [0, 1e-200, 1e200, np.nan, np.inf])
def test_fixed_point_sums_at_any_scale_and_order(gpu, factor):
    model, algebra = build_model(3, 2, GRID, cn.MLP(5, 1, "Tanh", weight_norm=True), "float64"), Algebra(0, 2)
    operands = random_operands(model, algebra, np.random.default_rng(5), 70, real_params=False)
    pass_ = Pass(model, algebra, dparams=(1, 3))
    expected = flat(reference.run(pass_, operands))
    actual = on_kernels(gpu, pass_, replace(operands, g=[part * factor for part in operands.g], deterministic=True))
    if factor == 0:
        assert not any(part.any() for part in actual.values())
    elif np.isfinite(factor):
        assert_close({name: part / factor for name, part in actual.items()}, expected, 1e-10)
    else:
        assert all(np.isnan(part[model.encoding.children[0].levels[0].offset]) for part in actual.values())


@pytest.mark.parametrize("path", PATHS)
@pytest.mark.parametrize("precision, activation", [("float32", "ReLU"), ("float64", "SiLU")])
def test_every_path_in_full_precision(gpu, precision, activation, path):
    model = build_model(3, 3, GRID, cn.MLP(24, 2, activation, bias=True), precision)
    queue = Limited(gpu, multiprocessors=1)
    assert_matches_numpy(queue, training_pass(model, REAL), operands_for(model, REAL, 301), path)
    assert any(kernel.entry == "fused_network" for kernel in queue.launched) == (path != "layered")


def test_the_largest_number_type_on_the_smallest_card(gpu):
    model, algebra = build_model(3, 1, None, cn.MLP(40, 1, "Tanh"), "float64"), Algebra(4, 2)
    queue = Limited(gpu, shared_bytes=64 * 1024)
    assert_matches_numpy(queue, training_pass(model, algebra), operands_for(model, algebra, 5))


def test_rows_along_rays_share_their_atomics(gpu):
    model = build_model(3, None, GRID, None, "float32")
    operands = operands_for(model, DUAL, 1003)
    steps = np.random.default_rng(2).exponential(0.01, (1003, 3)) * (np.arange(1003) % 200 > 40)[:, None]
    operands.x[0][:] = steps.cumsum(0) % 1  # Runs of every length, up to whole warps at one point.
    assert_matches_numpy(gpu, training_pass(model, DUAL), operands)


@pytest.mark.parametrize("max_level", [0, 4])
def test_stochastic_gradients_and_max_level(gpu, max_level):
    model = build_model(3, None, replace(GRID, stochastic_interpolation=True), None, "float32")
    operands = replace(operands_for(model, REAL, 300), max_level=np.array([max_level], np.int32))
    assert_matches_numpy(gpu, training_pass(model, REAL), operands)


def test_strided_inputs_a_sink_a_residual_and_odd_addresses(gpu):
    operands, pass_ = operands_for(SMOOTH, REAL, 50), training_pass(SMOOTH, REAL)
    operands.g[0][:] = operands.g[0][0]
    expected = flat(reference.run(pass_, operands))
    x = gpu.upload(np.repeat(operands.x[0].T, 2, axis=1))[:, ::2].T
    params = gpu.upload(np.concatenate([[0], operands.params[0]], dtype=np.float32))[1:]
    g = cn.broadcast_to(cn.asarray(operands.g[0][0], device=gpu), (50, 3)).memory
    queue, sink = Limited(gpu), gpu.upload(np.ones(SMOOTH.n_params, np.float32))

    forward = cuda.run(queue, Pass(SMOOTH, REAL, y=(0,)), Operands([x], [params], keep_residual=True))
    results = cuda.run(queue, pass_, Operands([x], [params], [g], sink=sink, residual=forward.residual))

    assert results.dparams[0] is sink
    assert [kernel.entry for kernel in queue.launched].count("encode") == 1
    actual = {name: gpu.download(part) for name, part in flat(results).items()}
    assert_close(actual | {"dparams[0]": actual["dparams[0]"] - 1}, expected, 1e-2)


@pytest.mark.parametrize("network", [None, cn.MLP(16, 1, "Tanh")])
def test_a_named_loss_is_its_cotangent(gpu, network):
    model = build_model(3, network and 12, GRID, network, "float16")
    operands, rng = operands_for(model, REAL, 70), np.random.default_rng(3)
    target, pdf = rng.uniform(0.5, 2, (2, 70, 12)).astype(np.float32)
    (y,) = reference.run(Pass(model, REAL, y=(0,)), operands).y
    weight = 1 / (((y[:, :3] + y[:, 3:6]) @ [0.299, 0.587, 0.114])[:, None] ** 2 + 0.01) / pdf / y.size
    pass_ = Pass(model, REAL, dparams=(0,))
    (expected,) = reference.run(pass_, replace(operands, g=[(2 * (y - target) * weight).astype(np.float32)])).dparams

    loss = FusedLoss("RelativeL2Luminance", gpu.upload(target), gpu.upload(pdf), gpu.zeros((1,), np.float32))
    (actual,) = cuda.run(gpu, pass_, replace(upload(gpu, operands), g=(), loss=loss)).dparams

    assert relative_error(gpu.download(actual), expected) < 1e-2
    assert gpu.download(loss.total)[0] == pytest.approx(((y - target) ** 2 * weight).sum(), rel=1e-2)


def test_a_network_without_inputs_learns_its_biases(gpu):
    model = build_model(2, 3, cn.Empty(), cn.MLP(16, 1, "Tanh", bias=True), "float16")
    x, params, g = (np.random.default_rng(0).random(shape, np.float32) for shape in [(21, 2), model.n_params, (21, 3)])
    for path in PATHS:
        assert_matches_numpy(gpu, training_pass(model, REAL), Operands([x], [params], [g]), path)


def test_remembered_launches_see_new_values(gpu):
    class Reusing(Limited):
        """Hands out the same memory on each pass, as a pool does."""

        def empty(self, shape, dtype):
            return pool.setdefault((shape, dtype), gpu.empty(shape, dtype))

    pool, pass_ = {}, Pass(SMOOTH, REAL, y=(0,))
    queue, operands = Reusing(gpu), upload(gpu, operands_for(SMOOTH, REAL, 50))
    for seed in range(3):
        fresh = operands_for(SMOOTH, REAL, 50, seed)
        for target, values in (operands.x[0], fresh.x[0]), (operands.params[0], fresh.params[0]):
            inplace.assign(cn.Array(target, gpu), cn.asarray(values, device=gpu))
        actual = gpu.download(cuda.run(queue, pass_, operands).y[0])
        assert relative_error(actual, reference.run(pass_, fresh).y[0]) < 1e-2


def test_a_new_batch_size_compiles_nothing(gpu):
    queue, kernels = Limited(gpu), []
    for path in PATHS:
        for batch in (1, 300):
            on_kernels(queue, training_pass(SMOOTH, DUAL), operands_for(SMOOTH, DUAL, batch), path)
            kernels.append(set(queue.launched))
        assert kernels[-1] == kernels[-2]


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
    operands, pass_ = operands_for(model, algebra, 2003), training_pass(model, algebra)
    expected = flat(reference.run(pass_, operands))
    for path in PATHS:
        assert_close(on_kernels(Limited(gpu, multiprocessors=3), pass_, operands, path), expected, 1e-2)
