"""Configs: what they resolve to, and what they refuse."""

import copy
import dataclasses
import json
import math
import re

import numpy as np
import pytest

from cupynn.fields import encodings
from cupynn.fields.encodings import Composite, DenseGrid, Frequency, HashGrid, Identity, OneBlob
from cupynn.fields.encodings.base import Constant
from cupynn.fields.encodings.composite import Reduction
from cupynn.fields.encodings.grid.encoding import Grid
from cupynn.fields.encodings.grid.shape import Level
from cupynn.fields.encodings.harmonics import Harmonics
from cupynn.fields.encodings.per_input import FrequencyBasis, IdentityBasis, OneBlobBasis
from cupynn.fields.spec import config
from cupynn.fields.spec.config import MLP, Sine, Softplus
from cupynn.fields.spec.dicts import parse_encoding, parse_network, to_dict
from cupynn.fields.spec.layout import build_model
from cupynn.fields.spec.model import Activation
from cupynn.fields.spec.views import blocks
from tests.fields.random_models import random_config

SMALL = HashGrid(n_levels=4, log2_hashmap_size=12, base_resolution=4)
JIT = {"cupynn": {"formulas": "tcnn_jit"}}


def grid(n_levels, log2_size, base, scale, **more):
    keys = ("n_levels", "log2_hashmap_size", "base_resolution", "per_level_scale")
    return {"otype": "HashGrid", **dict(zip(keys, (n_levels, log2_size, base, scale), strict=True)), **more}


def mlp(n_neurons, n_hidden_layers, **more):
    return {"otype": "FullyFusedMLP", "n_neurons": n_neurons, "n_hidden_layers": n_hidden_layers, **more}


def reading(count, encoding, begin=None):
    return dataclasses.replace(encoding, n_dims_to_encode=count, dims_to_encode_begin=begin)


def alone(n_inputs, encoding, **options):
    return build_model(n_inputs, None, encoding, None, **options)


def columns(n_inputs, encoding, network=None):
    return list(build_model(n_inputs, network and 1, encoding, network).encoding.leaves())


def scale_for(finest, n_levels):
    return np.exp(np.log(finest / 16) / (n_levels - 1))


NGP_PL = grid(16, 19, 16, scale_for(1024, 16), otype="Grid", type="Hash", interpolation="Linear")


@pytest.mark.parametrize(
    ("arguments", "n_params"),
    [
        ((3, None, SMALL, None), 17_536),
        ((1, None, SMALL, None), 128),
        ((5, None, SMALL, None), 26_624),
        ((6, None, SMALL, None), 32_768),
        ((7, None, SMALL, None), 32_768),
        ((3, None, HashGrid(), None), 14_229_504),
        ((3, None, grid(17, 24, 256, 1.2, n_features_per_level=8), None), 2_281_701_376),
        ((3, 16, grid(16, 19, 16, 1.2599210498948732), mlp(64, 1)), 10_526_448),
        (
            (3, 16, grid(16, 19, 16, np.nextafter(np.float32(1.2599210498948732), np.float32(0))), mlp(64, 1)),
            10_495_120,
        ),
        ((16, 1, None, mlp(32, 1)), 1_024),
        ((2, 1, None, mlp(256, 3, otype="CutlassMLP", activation="Sine")), 139_264),
        ((3, 16, grid(16, 19, 16, scale_for(2048, 16)), mlp(64, 1)), 12_199_312),
        ((3, 16, HashGrid(max_resolution=2048), MLP(64, 1)), 12_199_312),
        ((63, 3, None, mlp(64, 2, output_activation="Sigmoid")), 9_216),
        ((3, None, grid(5, 17, 16, scale_for(128, 5)), None), 766_528),
        ((3, None, grid(5, 17, 16, scale_for(256, 5)), None), 860_160),
        ((10, 1, None, mlp(16, 1)), 512),
        ((3, 16, NGP_PL, mlp(64, 1)), 11_448_112),
        ((32, 3, None, mlp(64, 2)), 7_168),
        ((1, 1, None, mlp(64, 1)), 2_048),
        ((3, None, {"otype": "Frequency", "n_frequencies": 2}, None), 0),
    ],
)
def test_parameter_counts_of_published_models(arguments, n_params):
    assert build_model(*arguments).n_params == n_params


def test_nerfacto_has_its_matrices_and_then_its_levels():
    found = blocks(build_model(3, 16, HashGrid(max_resolution=2048), MLP(64, 1)))
    entries = [4_096, 12_168, 29_792, 79_512, 205_384] + 11 * [524_288]
    assert [block.shape for block in found.values()] == [(64, 32), (16, 64), *[(size, 2) for size in entries]]
    assert found["grid0.level0"].offset == 3_072


def test_extensions_follow_the_parameters_that_tiny_cuda_nn_has():
    plain = build_model(3, 16, SMALL, MLP(24, 2))
    extended = build_model(3, 16, SMALL, MLP(24, 2, bias=True, skips=[2, 1], weight_norm=True))
    assert list(blocks(extended).items())[: len(blocks(plain))] == list(blocks(plain).items())
    spans = [block.span for block in blocks(extended).values()]
    assert [span.start for span in spans] + [extended.n_params] == [0] + [span.stop for span in spans]
    assert extended.n_params - plain.n_params == 2 * (24 + 24 + 16) + (24 + 16) * 16


@pytest.mark.parametrize(("config_", "finest"), [(HashGrid(n_levels=7, max_resolution=300), 300), (DenseGrid(), 256)])
def test_the_last_level_has_the_resolution_asked_for(config_, finest):
    levels = alone(2, config_).encoding.levels
    assert (levels[0].scale, levels[-1].scale) == (15, pytest.approx(finest - 1, rel=1e-5))


@pytest.mark.parametrize(
    "config_", [DenseGrid(n_levels=1), HashGrid(n_levels=1, max_resolution=64), grid(1, 19, 16, 1)]
)
def test_one_level_has_the_base_resolution(config_):
    assert alone(2, config_).encoding.levels == (Level(15.0, 16, 256, 0, "dense"),)


def test_addressing_changes_where_a_level_stops_fitting():
    def addressing(config_):
        return [level.addressing for level in alone(4, config_).encoding.levels]

    assert addressing(HashGrid(n_levels=3, base_resolution=4, log2_hashmap_size=12)) == ["dense", "dense", "hashed"]
    assert addressing(encodings.TiledGrid(n_levels=3, base_resolution=4, per_level_scale=8)) == ["dense"] * 2 + [
        "first_entry"
    ]


def test_dicts_have_the_padding_quirks_and_classes_do_not():
    harmonics, ones = Harmonics(0, 3), Constant(7, 1.0)
    keys = {"otype": "SphericalHarmonics", "degree": 3}
    assert columns(3, keys, MLP()) == [ones, harmonics]
    assert columns(3, keys | JIT, MLP()) == columns(3, encodings.SphericalHarmonics(3), MLP()) == [harmonics, ones]
    empty = {"otype": "Composite", "nested": [{"otype": "Identity", "n_dims_to_encode": 2}, {"otype": "Empty"}]}
    assert columns(3, empty, MLP()) == [IdentityBasis(0, 2), Constant(14, 1.0)]
    assert columns(3, empty | JIT, MLP()) == [IdentityBasis(0, 2), Constant(14, 0.0)]
    assert columns(3, SMALL, MLP())[1:] == [Constant(8, 0.0)]
    assert columns(3, None, MLP()) == [IdentityBasis(0, 3), Constant(13, 1.0)]


def test_one_blob_wraps_only_where_tiny_cuda_nn_stores_rows():
    def wrap(encoding, network=None):
        return next(leaf.wrap for leaf in columns(2, encoding, network) if isinstance(leaf, OneBlobBasis))

    blob = {"otype": "OneBlob", "n_bins": 64, "n_dims_to_encode": 1}
    table = grid(32, 4, 2, 1.1, n_dims_to_encode=1)
    assert (wrap({}), wrap({"n_bins": 64}), wrap(JIT), wrap(OneBlob(64))) == (16, 32, 0, 0)
    after, before = ({"otype": "Composite", "nested": nested} for nested in ([table, blob], [blob, table]))
    assert (wrap(after), wrap(after, MLP()), wrap(before, MLP())) == (32, 0, 32)
    assert (wrap(after | {"reduction": "Sum"}), wrap(before | {"reduction": "Sum"})) == (0, 32)
    assert (wrap(before | JIT), wrap(Composite([blob, table]))) == (0, 32)


def test_a_grid_can_pass_its_inputs_through():
    found = columns(5, Composite([reading(2, Identity()), dataclasses.replace(SMALL, include_input=True)]), MLP())
    assert [type(leaf) for leaf in found[:2]] == [IdentityBasis, Grid]
    assert found[2:] == [IdentityBasis(2, 3), Constant(3, 1.0)]


def test_composites_overlap_nest_and_drop_children_without_inputs():
    inner = Composite([reading(1, Frequency(1), begin=1), reading(2, Identity(), begin=0)], reduction="Product")
    outer = Composite([reading(1, Identity()), reading(0, SMALL), reading(2, inner, begin=3), reading(1, Identity())])
    product = Reduction((FrequencyBasis(4, 1, 1), IdentityBasis(3, 2)), "Product")
    assert alone(7, outer).encoding.children == (IdentityBasis(0, 1), product, IdentityBasis(5, 1))


def test_padding_goes_to_every_child_of_a_reduction():
    total = Composite([reading(2, Identity()), Identity()], reduction="Sum")
    assert columns(4, total, MLP()) == [
        IdentityBasis(0, 2),
        Constant(14, 1.0),
        IdentityBasis(2, 2),
        Constant(14, 1.0),
    ]


def test_a_nested_composite_is_padded_to_its_alignment():
    inner = Composite([reading(1, HashGrid(n_levels=1, n_features_per_level=4)), Identity()])
    widths = [leaf.width for leaf in columns(4, Composite([reading(1, Identity()), reading(2, inner), Identity()]))]
    assert widths == [1, 3, 4, 1, 3, 1]


def test_dicts_are_read_as_people_write_them_and_left_alone():
    encoding = {"otype": "grid", "type": "TILE", "n_features": np.int64(8), "per_level_scale": np.float32(1.5)}
    encoding |= {"base_resolution": 4.0, "log2_hashmap_size": 9, "stochastic_interpolation": np.True_}
    network = {"otype": "cutlassmlp", "activation": "Leaky ReLU", "output_activation": "softplus", "n_output_dims": 9}
    network |= {"cupynn": {"output_beta": 3, "skips": [np.int32(2)]}}
    before = copy.deepcopy((encoding, network))
    tiled = encodings.TiledGrid(n_levels=4, per_level_scale=1.5, base_resolution=4, stochastic_interpolation=True)
    assert parse_encoding(encoding) == tiled and type(parse_encoding(encoding).base_resolution) is int
    assert parse_network(network) == MLP(activation="LeakyReLU", output_activation=Softplus(3), skips=(2,))
    assert build_model(np.int64(3), np.uint8(2), encoding, network).n_outputs == 2
    assert (encoding, network) == before


def test_activations_carry_their_parameters():
    def activations(network):
        built = build_model(1, 1, None, network).network
        return built.activation, built.output_activation

    assert activations(MLP(activation="Softplus", output_activation=None)) == (
        Activation("Softplus", 10),
        Activation("None"),
    )
    assert activations(MLP(activation=Sine(30), output_activation="sine")) == (
        Activation("Sine", 30),
        Activation("Sine", 1),
    )
    assert activations({"activation": "Softplus", "cupynn": {"beta": 100}})[0] == Activation("Softplus", 100)


def test_the_lenient_reader_takes_what_tiny_cuda_nn_takes():
    extras = {"start_level": 4, "include_xyz": True, "max_resolution": 9, "n_dims_to_encode": 2}
    encoding = {"otype": "Composite", "nested": [grid(4.7, 12, 4, 2.5, **extras)], **extras}
    expected = Composite([reading(2, dataclasses.replace(SMALL, per_level_scale=2.5))])
    assert parse_encoding(encoding, lenient=True) == expected
    assert parse_network(mlp(64.0, 2.9, bias=True), lenient=True) == MLP(64, 2)
    with pytest.raises(ValueError, match="unknown key 'bais' under 'cupynn'"):
        parse_network({"cupynn": {"bais": True}}, lenient=True)


@pytest.mark.parametrize("seed", range(60))
def test_configs_survive_json(seed):
    _, _, encoding, network = random_config(seed)
    for parse, source in ((parse_encoding, encoding), (parse_network, network)):
        parsed = parse(source)
        assert parse(json.loads(json.dumps(to_dict(parsed)))) == parsed
        assert eval(repr(parsed), vars(config) | vars(encodings)) == parsed


def nested(depth, width=1):
    return {"otype": "Composite", "nested": [nested(depth - 1, width)] * width} if depth else {"otype": "Identity"}


def circular():
    encoding = {"otype": "Composite", "nested": []}
    encoding["nested"].append(encoding)
    return encoding


@pytest.mark.parametrize(
    ("n_inputs", "encoding", "message"),
    [
        (3, {"otype": "HashGrd"}, "otype must be one of .*HashGrid, .*did you mean 'HashGrid'"),
        (3, {"otype": "HashGrid", "n_level": 3}, "unknown key 'n_level' for HashGrid .did you mean 'n_levels'"),
        (3, {"otype": "HashGrid", "max_resolution": 64}, "belongs under the key 'cupynn'"),
        (3, {"otype": "HashGrid", "cupynn": {"n_levels": 4}}, "belongs outside the key 'cupynn'"),
        (3, {"otype": "HashGrid", "cupynn": 4}, "'cupynn' must be a dict"),
        (3, {"otype": "Grid", "type": "Sparse"}, "type must be one of Hash, Dense, Tiled"),
        (3, grid(0, 19, 16, 2), "n_levels must be an integer from 1 to 128, got 0"),
        (3, grid(2.5, 19, 16, 2), "n_levels must be an integer"),
        (3, grid("4); evil(", 19, 16, 2), "n_levels must be an integer"),
        (3, grid(True, 19, 16, 2), "n_levels must be an integer"),
        (3, grid(math.inf, 19, 16, 2), "n_levels must be an integer"),
        (3, grid(4, 32, 16, 2), "log2_hashmap_size must be an integer from 0 to 31"),
        (3, grid(4, 19, 16, math.nan), "per_level_scale must be a positive number"),
        (3, grid(4, 19, 16, 10**400), "per_level_scale must be a positive number"),
        (3, grid(4, 19, 16, None), "per_level_scale must be a positive number"),
        (3, grid(128, 19, 16, 1e30), "last resolution.*below 2.32"),
        (3, grid(4, 19, 16, 2, n_features_per_level=3), "n_features_per_level must be 1, 2, 4 or 8, got 3"),
        (3, grid(4, 19, 16, 2, interpolation="Quintic"), "Nearest, Linear, Smoothstep, Cubic"),
        (3, grid(4, 19, 16, 2, n_features=8), "n_levels or n_features, not both"),
        (3, grid(4, 19, 16, 2, cupynn={"max_resolution": 64}), "per_level_scale or max_resolution, not both"),
        (3, {"otype": "Grid", "cupynn": {"max_resolution": 8}}, "at least its base_resolution, 16"),
        (3, {"otype": "Grid", "n_features": 7}, "a multiple of n_features_per_level, 2"),
        (3, grid(16, 31, 4096, 2), "at most 17,179,869,184 parameters"),
        (8, SMALL, "HashGrid takes 1 to 7 inputs, got 8"),
        (2, {"otype": "SphericalHarmonics"}, "takes 3 inputs, got 2"),
        (3, {"otype": "SphericalHarmonics", "degree": 9}, "degree must be an integer from 1 to 8"),
        (7, {"otype": "NRC"}, "at least 8 inputs"),
        (3, {"n_bins": 12}, "n_bins must be a power of two"),
        (5, {"n_bins": 4096}, "at most 16,384 features"),
        (3, {"otype": "Identity", "scale": 1e39}, "scale must be a finite number"),
        (3, {"otype": "Composite"}, "nested must be a list of 1 to 256 encodings"),
        (3, {"otype": "Composite", "nested": ["Identity"]}, "each of Composite's nested must be an encoding"),
        (3, Composite([Identity(), Identity()]), "only one nested encoding may omit n_dims_to_encode"),
        (3, Composite([reading(2, Identity()), reading(2, Identity())]), "within the Composite's 3 inputs"),
        (3, Composite([reading(2, Identity(), begin=2)]), "would read 2 from input 2 on"),
        (3, Composite([reading(2, Identity(), begin=0), Identity()]), "every nested encoding needs n_dims_to_encode"),
        (3, Composite([reading(2, Identity()), Identity()], "Sum"), r"of one width, got \[2, 1\]"),
        (3, reading(2, Identity()), "only inside a Composite"),
        (3, nested(9), "at most 8 deep"),
        (3, circular(), "at most 8 deep"),
        (3, nested(8, 200), "at most 256 nested encodings"),
        (3, "HashGrid", "encoding must be an encoding such as"),
        (3, HashGrid, "encoding must be an encoding such as"),
        (3, None, "needs an encoding, a network or both"),
        (0, Identity(), "n_input_dims must be an integer from 1 to 16,384"),
    ],
)
def test_impossible_encodings_are_refused(n_inputs, encoding, message):
    with pytest.raises(ValueError, match=message):
        alone(n_inputs, encoding)


@pytest.mark.parametrize(
    ("network", "message"),
    [
        ({"otype": "ResNet"}, "otype must be one of FullyFusedMLP"),
        ({"activation": "Mish"}, "activation must be one of None, ReLU, LeakyReLU"),
        ({"n_neuron": 3}, "did you mean 'n_neurons'"),
        ({"bias": True}, "belongs under the key 'cupynn'"),
        (mlp(0, 1), "n_neurons must be an integer from 1 to 16,384"),
        (mlp(8, 129), "n_hidden_layers must be an integer from 0 to 128"),
        (mlp(16_384, 128), "at most 17,179,869,184 parameters"),
        (mlp(8, 2, cupynn={"skips": [3]}), "skips must be layers from 1 to n_hidden_layers, 2"),
        (mlp(8, 2, cupynn={"skips": 1}), "skips must be a list"),
        ({"cupynn": {"bias": "yes"}}, "bias must be true or false"),
        ({"cupynn": {"omega": 30}}, "with omega, the network's activation must be Sine"),
        ({"activation": "Softplus", "cupynn": {"beta": 0}}, "beta must be a positive number"),
        ({"cupynn": {"init": "siren"}}, "activation must be Sine"),
        ({"cupynn": {"init": "sphere"}}, "bias must be True"),
        ({"activation": "Tanh", "cupynn": {"init": "sphere", "bias": True}}, "activation must be one of ReLU"),
        (Identity(), "network must be a cupynn.MLP"),
    ],
)
def test_impossible_networks_are_refused(network, message):
    with pytest.raises(ValueError, match=message):
        build_model(3, 1, None, network)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((3, None, None, MLP()), "with a network, n_output_dims must be an integer"),
        ((3, 5, SMALL, None), "must be None or the encoding's width, 8, got 5"),
        ((3, 1, None, MLP(), "half"), "precision must be one of float16, bfloat16, float32, float64"),
        ((3, 1, SMALL, MLP(bias=True, init="sphere")), "include_input=True"),
        ((3, 1, encodings.Empty(), MLP(weight_norm=True)), "weight_norm needs an encoding with at least one feature"),
    ],
)
def test_impossible_combinations_are_refused(arguments, message):
    with pytest.raises(ValueError, match=re.escape(message)):
        build_model(*arguments)


def test_classes_check_their_values_at_once_and_are_frozen():
    with pytest.raises(ValueError, match="per_level_scale or max_resolution, not both"):
        HashGrid(per_level_scale=1.5, max_resolution=512)
    with pytest.raises(dataclasses.FrozenInstanceError):
        SMALL.n_levels = 3
    assert len({MLP(skips=[2]), MLP(skips=(2,)), MLP(activation="relu", skips=range(2, 3))}) == 1
