"""The NumPy back end, component by component, against autograd on the plain formulas."""

import math
import tracemalloc
from dataclasses import replace
from fractions import Fraction

import numpy as np
import pytest

from cupynn.fields import encodings
from cupynn.fields.activations import ACTIVATIONS
from cupynn.fields.calculus.numbers import REAL, Algebra
from cupynn.fields.encodings.grid.addressing import random_words
from cupynn.fields.encodings.grid.encoding import Grid
from cupynn.fields.encodings.grid.positions import locate
from cupynn.fields.encodings.grid.shape import Level
from cupynn.fields.reference import passes
from cupynn.fields.request import Request
from cupynn.fields.spec import config
from cupynn.fields.spec import model as m
from cupynn.fields.spec.layout import build_model
from cupynn.selfcheck.passes import Operands, random_params, random_points, run
from tests.fields.random_models import HASHES, INTERPOLATIONS, KINKED, SMOOTH, random_model

torch = pytest.importorskip("torch")
import mpmath  # noqa: E402 (PyTorch brings it)

from tests.fields import oracle  # noqa: E402

pytestmark = pytest.mark.filterwarnings("error")
SEEDS = range(130)
ALGEBRAS = [
    REAL,
    Algebra(0, 1),
    Algebra(0, 2),
    Algebra(2, 0),
    Algebra(0, 3),
    Algebra(3, 1),
    Algebra(0, 4),
    Algebra(1, 2),
]


def random_operands(model, algebra, rng, batch, density=0.7):
    def number(real):
        rest = [rng.normal(0, 0.2, real.shape).astype(model.dtype) for _ in range(algebra.size - 1)]
        return [real] + [part if rng.random() < density else None for part in rest]

    g = number(rng.normal(size=(batch, model.n_outputs)).astype(model.dtype))
    return Operands(number(random_points(model, rng, batch)), number(random_params(model, rng)), g)


def everything(model, algebra):
    return Request(model, algebra, *[tuple(range(algebra.size))] * 3)


class Curve:
    """Turns numbers into polynomials in real variables, whose Taylor coefficients multiply as the components do."""

    def __init__(self, algebra):
        self.algebra = algebra
        self.variables = torch.zeros(algebra.slopes + algebra.duals, dtype=torch.float64, requires_grad=True)

    def of(self, number):
        slopes, epsilons = self.variables[: self.algebra.slopes], self.variables[self.algebra.slopes :]
        monomials = [1 + 0 * self.variables.sum(), *slopes, slopes.square().mean()][: self.algebra.base_size]
        for epsilon in epsilons:
            monomials += [monomial * epsilon for monomial in monomials]
        return sum(
            torch.tensor(part).double() * h for part, h in zip(number, monomials, strict=True) if part is not None
        )

    def component(self, scalar, k):
        def partial(value, variable):
            return oracle.gradient(value, self.variables)[variable]

        slopes = self.algebra.slopes
        subset, base = divmod(k, self.algebra.base_size)
        for bit in range(self.algebra.duals):
            scalar = partial(scalar, slopes + bit) if subset >> bit & 1 else scalar
        if base > slopes:
            return sum(partial(partial(scalar, i), i) for i in range(slopes)).item() / 2
        return (partial(scalar, base - 1) if base else scalar).item()


@pytest.mark.parametrize("seed", SEEDS)
def test_components_match_autograd(seed):
    rng, model, algebra = np.random.default_rng(seed), random_model(seed), ALGEBRAS[seed % len(ALGEBRAS)]
    operands = random_operands(model, algebra, rng, batch=5)
    if algebra.size > 1 and operands.g[1] is not None and seed % 3 == 0:
        operands.g[0] = None
    max_level = [None, None, 1.25, 2, 1, 0, 99][seed % 7]
    operands.max_level = None if max_level is None else np.array([max_level], model.dtype)
    results = run(None, everything(model, algebra), operands)

    curve = Curve(algebra)
    x, params, g = map(curve.of, (operands.x, operands.params, operands.g))
    y = oracle.evaluate(model, x, params, max_level)
    expected = [y, oracle.gradient((y * g).sum(), x), oracle.gradient((y * g).sum(), params)]
    for parts, tensor in zip((results.y, results.dx, results.dparams), expected, strict=True):
        probe = rng.normal(size=tensor.shape)  # One random projection stands for the whole array.
        for k in {algebra.size - 1, rng.integers(algebra.size)}:
            assert parts[k].shape == tensor.shape and parts[k].dtype == np.float64 and parts[k].flags.c_contiguous
            wanted = curve.component((tensor * torch.tensor(probe)).sum(), k)
            assert math.isclose(np.vdot(parts[k], probe), wanted, abs_tol=1e-10 * (1 + np.linalg.norm(parts[k])))


def flatten(results):
    return [*results.y, *results.dx, *results.dparams]


def assert_close(actual, expected, tolerance):
    for a, b in zip(actual, expected, strict=True):
        assert a.shape == b.shape and np.linalg.norm(a - b) <= tolerance * np.linalg.norm(b)


def first_order(model, operands):
    x, params = (
        torch.tensor(number[0], dtype=torch.float64, requires_grad=True) for number in (operands.x, operands.params)
    )
    y = oracle.evaluate(model, x, params)
    scalar = (y * torch.tensor(operands.g[0])).sum()
    return [tensor.detach().numpy() for tensor in (y, oracle.gradient(scalar, x), oracle.gradient(scalar, params))]


def grid_model(n_dims, interpolation="Linear", hash="CoherentPrime", precision="float32", stochastic=False):
    """One level of each addressing, with sizes that are and are not powers of two."""
    shapes = [
        (3.0, 4, 40, "dense"),
        (12.7, 14, 64, "hashed"),
        (2047.3, 2049, 24, "hashed"),
        (70.0, 71, 8, "first_entry"),
    ]
    levels, offset = [], 0
    for scale, resolution, size, addressing in shapes:
        levels.append(Level(float(np.float32(scale)), resolution, size, offset, addressing))
        offset += 2 * size
    grid = Grid(0, n_dims, 2, tuple(levels), interpolation, hash, stochastic)
    return m.Model(n_dims, grid.width, offset, grid, None, precision)


def test_random_models_cover_every_feature():
    models = [random_model(seed) for seed in SEEDS]
    leaves = [leaf for model in models for leaf in model.encoding.leaves()]
    grids = [leaf for leaf in leaves if isinstance(leaf, Grid)]
    networks = [model.network for model in models if model.network]
    assert len({type(leaf) for leaf in leaves}) == 8
    assert {grid.interpolation for grid in grids} == set(INTERPOLATIONS)
    assert {grid.hash for grid in grids if grid.levels[-1].addressing == "hashed"} == set(HASHES)
    assert {network.activation.name for network in networks if len(network.layers) > 1} == set(ACTIVATIONS)
    assert {network.output_activation.name for network in networks} == set(ACTIVATIONS)
    assert any(None not in (layer.skip, layer.gain) for network in networks for layer in network.layers)
    assert all(any(operation in repr(model.encoding) for model in models) for operation in ("Sum", "Product"))


@pytest.mark.parametrize("seed", range(30))
def test_half_precisions_compute_in_float32(seed):
    model = random_model(seed, ["float16", "bfloat16", "float32"][seed % 3], kinks=False)
    operands = random_operands(model, REAL, np.random.default_rng(seed), batch=257)
    results = flatten(run(None, everything(model, REAL), operands))
    assert all(array.dtype == np.float32 for array in results)
    assert_close(results, first_order(model, operands), 2e-5)


@pytest.mark.parametrize("seed", range(40))
def test_chunks_residuals_and_unwanted_components_change_nothing(seed, monkeypatch):
    rng, model, algebra = np.random.default_rng(seed), random_model(seed), ALGEBRAS[seed % 4]
    operands = random_operands(model, algebra, rng, batch=23)
    whole = run(None, everything(model, algebra), operands)

    monkeypatch.setattr(passes, "_chunk_rows", lambda model: 7)
    monkeypatch.setattr(passes, "RESIDUAL_BYTES", [1, 2**26][seed % 5 > 0])
    earlier = Operands(operands.x[:1], operands.params[:1], operands.g[:1], keep_residual=True)
    residual = run(None, Request(model, REAL, y=(0,), dx=(0,) * (algebra != REAL)), earlier).residual
    for _ in range(3):
        wanted = [tuple(rng.permutation(algebra.size)[: rng.integers(3)].tolist()) for _ in range(3)]
        results = run(None, Request(model, algebra, *wanted), replace(operands, residual=residual, keep_residual=True))
        expected = [parts[k] for parts, ks in zip((whole.y, whole.dx, whole.dparams), wanted, strict=True) for k in ks]
        assert_close(flatten(results), expected, 1e-12)
        residual = results.residual


def test_a_residual_saves_the_second_look_up():
    model = grid_model(3)
    operands = random_operands(model, REAL, np.random.default_rng(0), batch=9)
    first = run(None, Request(model, REAL, y=(0,)), replace(operands, keep_residual=True))
    operands.params[0][:] = np.nan
    assert np.array_equal(
        run(None, Request(model, REAL, y=(0,)), replace(operands, residual=first.residual)).y, first.y
    )


@pytest.mark.parametrize("seed", range(40))
def test_bad_rows_spoil_no_others(seed):
    model, algebra = random_model(seed, ["float32", "float64"][seed % 2]), ALGEBRAS[seed // 2 % 4]
    operands = random_operands(model, algebra, np.random.default_rng(seed), batch=16)
    clean = run(None, everything(model, algebra), operands)
    operands.x[0][:6] = np.array([np.nan, np.inf, -np.inf, 1e30, -1e30, 3e38])[:, None]
    operands.g[0][6] = np.inf
    spoilt = run(None, everything(model, algebra), operands)
    for before, after in zip(clean.y + clean.dx, spoilt.y + spoilt.dx, strict=True):
        assert np.array_equal(before[7:], after[7:])
    assert not model.n_params or not np.isfinite(spoilt.dparams[0]).all()


@pytest.mark.parametrize("seed", range(20))
def test_an_empty_batch_has_a_zero_parameter_gradient(seed):
    model = random_model(seed)
    y, dx, dparams = flatten(
        run(None, everything(model, REAL), random_operands(model, REAL, np.random.default_rng(0), 0))
    )
    assert (y.shape, dx.shape) == ((0, model.n_outputs), (0, model.n_inputs))
    assert np.array_equal(dparams, np.zeros(model.n_params))


@pytest.mark.parametrize("network", [None, config.MLP(3, 1, "Tanh", bias=True, skips=[1])])
@pytest.mark.parametrize(
    "encoding", [encodings.Empty(), encodings.Frequency(0), encodings.SphericalHarmonics(1)], ids=repr
)
def test_encodings_that_ignore_their_inputs(encoding, network):
    model = build_model(3, network and 2, encoding, network, "float64")
    rng = np.random.default_rng(0)
    operands = Operands([rng.random((4, 3))], [rng.random(model.n_params)], [rng.random((4, model.n_outputs))])
    assert_close(flatten(run(None, everything(model, REAL), operands)), first_order(model, operands), 1e-12)


@pytest.mark.parametrize("seed", range(8))
def test_strided_and_broadcast_operands(seed):
    model, algebra = random_model(seed), Algebra(0, 1)
    operands = random_operands(model, algebra, np.random.default_rng(seed), batch=11, density=1)
    x = [np.asfortranarray(operands.x[0])[::-1], np.broadcast_to(operands.x[1][0], operands.x[1].shape)]
    g = [np.broadcast_to(1.0, operands.g[0].shape), operands.g[1]]
    strided = run(None, everything(model, algebra), replace(operands, x=x, g=g))
    copied = run(None, everything(model, algebra), replace(operands, x=[*map(np.copy, x)], g=[*map(np.copy, g)]))
    assert_close(flatten(strided), flatten(copied), 0)


@pytest.mark.parametrize("hash", HASHES)
@pytest.mark.parametrize(
    ("n_dims", "interpolation"), [(1, "Cubic"), (3, "Cubic"), (2, "Nearest"), (4, "Smoothstep"), (7, "Linear")]
)
def test_grids_wrap_and_saturate_far_outside_the_unit_cube(n_dims, interpolation, hash):
    rng, model = np.random.default_rng(0), grid_model(n_dims, interpolation, hash)
    operands = random_operands(model, REAL, rng, batch=60)
    operands.x[0] *= rng.choice(np.float32([1, -1, 10, -1e4, 1e7, 1e30, -1e30]), operands.x[0].shape)
    assert_close(flatten(run(None, everything(model, REAL), operands)), first_order(model, operands), 1e-5)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_positions_are_rounded_once(dtype):
    rng = np.random.default_rng(0)
    scales = rng.uniform(1, 4096, 3000).astype(np.float32).astype(dtype)
    half_step = float(np.spacing(dtype(0.5))) / 2
    near_ties = ((2 * rng.integers(0, 4, 2000) + 1) * half_step / scales[:2000].astype(np.float64)).astype(dtype)
    x = np.concatenate([near_ties, rng.uniform(0, 1, 1000).astype(dtype)])
    scales[0], x[0] = 641, 6700417 * 2.0**-57  # 2⁻²⁵ + 2⁻⁵⁷: just past a tie in float32, and on it in float64.

    def nearest(exact):
        guess = dtype(float(exact))
        candidates = [guess, np.nextafter(guess, dtype(0)), np.nextafter(guess, dtype(np.inf))]
        return min(candidates, key=lambda candidate: abs(Fraction(float(candidate)) - exact))

    expected = [
        nearest(Fraction(float(s)) * Fraction(float(v)) + Fraction(1, 2)) for s, v in zip(scales, x, strict=True)
    ]
    cell, fraction = locate(scales, x)
    assert np.array_equal(cell + fraction, expected)
    assert not np.array_equal(scales * x + 0.5, expected)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_cells_saturate(dtype):
    with np.errstate(all="ignore"):
        cell, _ = locate(np.array([2], dtype), np.array([np.nan, np.inf, -np.inf, 1e30, -1e30, -1, 3], dtype))
    assert cell.view(np.int32).tolist() == [0, 2**31 - 1, -(2**31), 2**31 - 1, -(2**31), -2, 6]


def test_pcg32_starts_as_tiny_cuda_nn_does_and_jumps_anywhere():
    assert random_words(np.arange(3, dtype=np.uint64)).tolist() == [634364130, 2023056239, 747258445]
    positions = np.random.default_rng(0).integers(0, 2**64, 100, np.uint64)
    assert np.array_equal(random_words(positions), oracle.pcg32(torch.tensor(positions.view(np.int64))).numpy())


@pytest.mark.parametrize("interpolation", ["Linear", "Smoothstep"])
def test_stochastic_interpolation_sends_each_gradient_to_one_corner(interpolation, monkeypatch):
    monkeypatch.setattr(passes, "_chunk_rows", lambda model: 128)
    plain, model = (grid_model(3, interpolation, precision="float64", stochastic=flag) for flag in (False, True))
    operands = random_operands(model, REAL, np.random.default_rng(0), batch=300)
    y, dx, dparams = flatten(run(None, everything(model, REAL), operands))
    assert_close([y, dx], first_order(plain, operands)[:2], 1e-12)

    expected = 0
    for index, level in enumerate(model.encoding.levels):
        cell, t = np.divmod(level.scale * operands.x[0] + 0.5, 1)
        draw = (oracle.pcg32(torch.arange(300) + 512 * index).numpy()[:, None] >> 9) / 2**23
        vertex = cell + (draw < (t if interpolation == "Linear" else 3 * t**2 - 2 * t**3))
        nearest = replace(model, encoding=replace(model.encoding, levels=(level,), interpolation="Nearest"))
        g = operands.g[0][:, 2 * index : 2 * index + 2]
        expected += first_order(nearest, Operands([vertex / level.scale], operands.params, [g]))[2]
    assert_close([dparams], [expected], 1e-12)

    dual = random_operands(model, Algebra(0, 1), np.random.default_rng(1), batch=300, density=1)
    assert_close(*(flatten(run(None, everything(each, Algebra(0, 1)), dual)) for each in (model, plain)), 0)


@pytest.mark.parametrize("batch", [5, 2**18])
def test_gradients_add_to_a_sink_and_long_sums_keep_their_digits(batch):
    model = grid_model(2)
    one = random_operands(model, REAL, np.random.default_rng(0), batch=1)
    x, g = ([np.broadcast_to(number[0], (batch, number[0].shape[1]))] for number in (one.x, one.g))
    sink = np.ones(model.n_params, np.float32)
    (total,) = run(None, Request(model, REAL, dparams=(0,)), Operands(x, one.params, g, sink=sink)).dparams
    assert total is sink
    assert_close([total], [1 + batch * first_order(model, one)[2]], 1e-6)


def test_scratch_and_residual_are_bounded(monkeypatch):
    monkeypatch.setattr(passes, "RESIDUAL_BYTES", 2**22)
    model = grid_model(3)
    operands = replace(random_operands(model, REAL, np.random.default_rng(0), batch=200_000), keep_residual=True)
    tracemalloc.start()
    results = run(None, everything(model, REAL), operands)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak - sum(array.nbytes for array in flatten(results)) < 2**25  # The indices alone would take 51 MB.


EXACT = {
    "Exponential": mpmath.exp,
    "Sine": lambda x: mpmath.sin(3 * x),
    "Sigmoid": mpmath.sigmoid,
    "SiLU": lambda x: x * mpmath.sigmoid(x),
    "GELU": lambda x: x * mpmath.ncdf(x),
    "Squareplus": lambda x: (10 * x + mpmath.sqrt(100 * x * x + 4)) / 20,
    "Softplus": lambda x: mpmath.log1p(mpmath.exp(3 * x)) / 3,
    "Tanh": mpmath.tanh,
}


@pytest.mark.parametrize("name", EXACT)
def test_activations_keep_their_digits_in_the_tails(name):
    x = np.array([-20, -7.25, -0.625, 0.03125, 1.75, 9, 20], np.float32)
    with mpmath.workdps(60):
        expected = np.array([[float(d) for d in mpmath.diffs(EXACT[name], float(point), 6)] for point in x]).T
    for wanted, actual in zip(expected, ACTIVATIONS[name].twin(x, 3.0), strict=False):
        assert actual.dtype == np.float32
        np.testing.assert_allclose(actual, wanted, rtol=3e-4, atol=1e-45)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("name", [name for name in SMOOTH + KINKED if name != "Exponential"])
def test_activations_are_finite_for_any_finite_input(name, dtype):
    sizes = np.array([0, 1e-40, 1, 88, 104, 750, 1e10, 1e30, np.finfo(dtype).max], dtype)
    with np.errstate(all="ignore"):
        for _, derivative in zip(
            range(7), ACTIVATIONS[name].twin(np.concatenate([sizes, -sizes]), 100.0), strict=False
        ):
            assert np.isfinite(derivative).all()


def test_high_octaves_of_a_triangle_wave_keep_their_phase_in_float32():
    x = np.random.default_rng(0).uniform(-2, 2, (200, 1)).astype(np.float32)
    model = build_model(1, None, encodings.TriangleWave(26), None, "float32")
    (y,) = run(None, Request(model, REAL, y=(0,)), Operands([x], [np.zeros(0, np.float32)])).y
    expected = oracle.evaluate(model, torch.tensor(x).double(), torch.zeros(0).double())
    np.testing.assert_allclose(y, expected, atol=1e-6)
