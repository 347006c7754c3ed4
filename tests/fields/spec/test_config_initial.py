"""Initial parameters: the random stream, and what each scheme is for."""

import itertools
import tracemalloc

import numpy as np
import pytest

from cupynn.fields.calculus import pcg
from cupynn.fields.calculus.numbers import REAL
from cupynn.fields.encodings import Composite, Frequency, HashGrid, Identity
from cupynn.fields.request import Request
from cupynn.fields.spec import initial
from cupynn.fields.spec.config import MLP, Sine, Softplus
from cupynn.fields.spec.dicts import parse_network
from cupynn.fields.spec.layout import build_model
from cupynn.fields.spec.views import blocks
from cupynn.selfcheck.passes import Operands, run
from tests.fields.random_models import random_config

GRID = HashGrid(n_levels=4, log2_hashmap_size=10, base_resolution=4, include_input=True)


def initialise(n_inputs, n_outputs, encoding, network, seed=1337):
    model = build_model(n_inputs, n_outputs, encoding, network, "float64")
    params = initial.initial_params(model, seed, parse_network(network).init if network else "xavier")
    return model, params, {name: params[block.span].reshape(block.shape) for name, block in blocks(model).items()}


def value_and_slope(model, params, x):
    g = np.zeros((len(x), model.n_outputs))
    g[:, 0] = 1
    results = run(None, Request(model, REAL, y=(0,), dx=(0,)), Operands([x], [params], [g]))
    return results.y[0][:, 0], results.dx[0]


def stepped(seed):
    """PCG32, one step at a time."""
    state = ((seed + 3) * 6364136223846793005 + 3) % 2**64
    while True:
        word, rotation = ((state ^ state >> 18) >> 27) % 2**32, state >> 59
        yield (word >> rotation | word << (32 - rotation)) % 2**32
        state = (state * 6364136223846793005 + 3) % 2**64


@pytest.mark.parametrize(("seed", "position", "stride"), [(1337, 0, 1), (0, 77, 4), (2**64 - 1, 40_001, 1)])
def test_jumping_ahead_equals_stepping(seed, position, stride):
    assert list(itertools.islice(stepped(1337), 3)) == [634364130, 2023056239, 747258445]
    count = 2 * pcg._CHUNK + 5
    words = np.array(list(itertools.islice(stepped(seed), position, position + count * stride, stride)))
    np.testing.assert_array_equal(pcg.uniform(seed, position, count, stride), (words >> 9) * 2.0**-23)


@pytest.mark.parametrize("seed", range(40))
def test_pieces_cover_every_parameter_once_whatever_their_size(seed, monkeypatch):
    arguments = random_config(seed)
    model, whole, _ = initialise(*arguments)
    monkeypatch.setattr("cupynn.fields.encodings.base.PIECE_SIZE", 37)
    covered = np.zeros(model.n_params, int)
    for offset, values in initial.initial_pieces(model, 1337, parse_network(arguments[3] or MLP()).init):
        covered[offset : offset + len(values)] += 1
        np.testing.assert_array_equal(values, whole[offset : offset + len(values)])
    assert (covered == 1).all() and np.isfinite(whole).all()


def test_a_table_past_2_to_the_31_is_made_in_little_memory():
    grid = HashGrid(n_levels=17, n_features_per_level=8, log2_hashmap_size=24, base_resolution=256, per_level_scale=1.2)
    tracemalloc.start()
    try:
        for _, values in itertools.islice(initial.initial_pieces(build_model(3, None, grid, None), 1, "xavier"), 3):
            assert 0.99e-4 < np.abs(values).max() <= 1e-4
        assert tracemalloc.get_traced_memory()[1] < 2**26
    finally:
        tracemalloc.stop()


def test_extensions_leave_the_other_values_alone():
    _, plain, _ = initialise(3, 2, GRID, MLP(16, 2))
    _, extended, views = initialise(3, 2, GRID, MLP(16, 2, bias=True, skips=(1,)))
    np.testing.assert_array_equal(extended[: len(plain)], plain)
    assert not views["layer1.bias"].any() and views["layer1.skip"].std() == pytest.approx((2 / 32) ** 0.5, rel=0.15)


@pytest.mark.parametrize(("init", "activation"), [("xavier", "Tanh"), ("siren", Sine(30)), ("sphere", "Softplus")])
def test_weight_norm_starts_as_the_same_function(init, activation):
    x = np.random.default_rng(0).random((20, 3))
    networks = [MLP(24, 3, activation, bias=True, skips=(2, 3), weight_norm=norm, init=init) for norm in (False, True)]
    plain, normalised = (value_and_slope(*initialise(3, 2, GRID, network)[:2], x)[0] for network in networks)
    np.testing.assert_allclose(normalised, plain, atol=1e-5)


@pytest.mark.parametrize("omega", [5, 30])
def test_siren_keeps_unit_variance_through_a_deep_network(omega):
    network = MLP(128, 8, Sine(omega), bias=True, skips=(4,), init="siren")
    _, _, views = initialise(2, 1, None, network)
    assert not views["layer0.weight"][:, 2:].any() and not views["layer4.skip"][:, 2:].any()
    assert 0.48 < np.abs(views["layer0.weight"]).max() <= 0.5
    x = hidden = np.pad(np.random.default_rng(0).random((500, 2)), [(0, 0), (0, 14)], constant_values=1)
    for layer in range(8):
        angle = omega * (hidden @ views[f"layer{layer}.weight"].T + (x @ views["layer4.skip"].T if layer == 4 else 0))
        assert layer == 0 or 0.85 < angle.std() < 1.15
        hidden = np.sin(angle + omega * views[f"layer{layer}.bias"])


@pytest.mark.parametrize(
    ("n_inputs", "encoding", "network", "error"),
    [
        (3, None, dict(n_neurons=64, n_hidden_layers=4, activation=Softplus(100), skips=(2,), weight_norm=True), 0.02),
        (3, GRID, dict(n_neurons=64, n_hidden_layers=2, activation="Softplus"), 0.04),
        (3, GRID, dict(n_neurons=32, n_hidden_layers=1, activation="LeakyReLU", skips=(1,)), 0.03),
        (2, Identity(2, -1), dict(n_neurons=64, n_hidden_layers=3, activation="SiLU"), 0.05),
        (3, None, dict(n_neurons=64, n_hidden_layers=3, activation="GELU"), 0.05),
        (
            3,
            Composite([Frequency(6, n_dims_to_encode=3), Identity(n_dims_to_encode=3, dims_to_encode_begin=0)]),
            dict(n_neurons=256, n_hidden_layers=8, activation="ReLU", skips=(4,)),
            0.02,
        ),
    ],
)
def test_sphere_starts_as_the_distance_to_a_sphere(n_inputs, encoding, network, error):
    model, params, views = initialise(n_inputs, 3, encoding, MLP(**network, bias=True, init="sphere"))
    x = np.random.default_rng(0).random((1000, n_inputs))
    radius = np.linalg.norm(x - 0.5, axis=1)
    value, slope = value_and_slope(model, params, x)
    assert np.sqrt(np.mean((value - (radius - 0.3)) ** 2)) < error
    assert (value[radius < 0.2] < 0).all() and (value[radius > 0.42] > 0).all()
    assert np.median(np.sum(slope * (x - 0.5), axis=1) / radius) == pytest.approx(1, abs=0.2)
    assert np.count_nonzero(views["layer0.weight"].any(axis=0)) == n_inputs
    assert np.abs(params).max() < 8
