"""Small networks in float64 have a kernel of their own."""

from dataclasses import replace

import numpy as np
import pytest

import cupynn as cn
from cupynn.fields.calculus.numbers import Algebra
from cupynn.fields.cuda import kernels as field_kernels
from cupynn.fields.cuda.mlp.narrow import narrow_shape
from cupynn.fields.cuda.variant import Variant
from cupynn.fields.request import Request
from cupynn.fields.spec.layout import build_model
from cupynn.runtime.dry_run import typical_limits
from cupynn.selfcheck.passes import random_operands, random_params, relative_error, training_pass
from tests.fields.cuda.compare import DUAL, GRID, Limited, assert_matches_numpy, operands_for
from tests.fields.cuda.test_count import check as check_count

PERIODIC = cn.Composite([cn.Identity(n_dims_to_encode=1), cn.Periodic()])
BURGERS = build_model(2, 1, PERIODIC, cn.MLP(20, 4, "Tanh", bias=True), "float64")
PLAIN = build_model(2, 3, None, cn.MLP(30, 3, "SiLU", "Sigmoid", bias=True, weight_norm=True), "float64")
GRIDDED = build_model(3, 2, replace(GRID, n_levels=9, per_level_scale=1.2), cn.MLP(7, 1, "ReLU"), "float64")
WIDEST = build_model(3, 19, cn.Frequency(8), cn.MLP(61, 2, "Sine"), "float64")


@pytest.mark.gpu  # The host build is slow to compile, and has one such case among those of `cupynn check`.
@pytest.mark.parametrize(
    "model, algebra, wanted",
    [
        (BURGERS, Algebra(2, 0), "dparams"),
        (BURGERS, Algebra(2, 1), "dparams"),
        (BURGERS, Algebra(), "dparams"),
        (BURGERS, Algebra(1, 0), "y"),
        (BURGERS, DUAL, "dx"),
        (PLAIN, Algebra(0, 2), "dparams"),
        (GRIDDED, DUAL, "dparams"),
        (WIDEST, DUAL, "dparams"),
    ],
)
def test_it_matches_numpy(gpu, model, algebra, wanted):
    if gpu.limits.capability < 80:
        pytest.skip("this card has no float64 tensor cores")
    queue, parts = Limited(gpu, multiprocessors=1), tuple(range(algebra.size))  # So that blocks take several turns.
    request = Request(model, algebra, **{"y": parts, wanted: parts})
    request = training_pass(model, algebra) if wanted == "dparams" else request
    assert_matches_numpy(queue, request, operands_for(model, algebra, 203))
    entries = {kernel.entry for kernel in queue.launched}
    assert "narrow_network" in entries and "layer" not in entries


@pytest.mark.gpu
def test_parameters_with_parts_match_numpy(gpu):
    operands = random_operands(BURGERS, DUAL, np.random.default_rng(0), 37, real_params=False)
    assert_matches_numpy(gpu, Request(BURGERS, DUAL, dparams=(0, 1)), operands)


def test_what_the_kernel_cannot_take_is_left_to_the_others():
    def shape(model, algebra, **parts):
        return narrow_shape(Variant(Request(model, algebra, **parts), typical_limits(90)), model.network)

    assert shape(BURGERS, Algebra(2, 0), dparams=(3,)).warps == 12
    assert shape(BURGERS, DUAL, dparams=(0, 1)) is None
    assert shape(BURGERS, DUAL, y=(1,), params=(0, 1)) is None
    assert shape(BURGERS, Algebra(3, 1), y=(4,)) is None
    assert shape(build_model(2, 1, None, cn.MLP(65, 2), "float64"), DUAL, y=(1,)) is None


@pytest.mark.parametrize("encoding", [PERIODIC, replace(GRID, interpolation="Smoothstep")], ids=["waves", "grid"])
def test_a_laplacian_over_one_axis_leaves_the_other_out(gpu, encoding):
    """The Hessian comes from another number type."""
    rng = np.random.default_rng(0)
    field = cn.Field(2, 1, encoding, cn.MLP(12, 1, "Tanh", bias=True), "float64", deterministic=True, device=gpu)
    twin = cn.Field(2, 1, encoding, cn.MLP(12, 1, "Tanh", bias=True), "float64", device="cpu")
    field.params = twin.params = random_params(field._model, rng)
    x = rng.random((37, 2))

    def ours(params):
        value, slope, u_yy = field.value_grad_laplacian(x, params, axes=[1])
        return cn.sum((value[:, 0] * slope[:, 1] + slope[:, 0] - u_yy) ** 2)

    def theirs(params):
        value, slope, hessian = twin.value_grad_hessian(x, params)
        return cn.sum((value[:, 0] * slope[:, 1] + slope[:, 0] - hessian[:, 1, 1]) ** 2)

    expected = cn.grad(theirs)(twin.params).numpy()
    np.testing.assert_allclose(cn.grad(ours)(field.params).numpy(), expected, atol=1e-11 * abs(expected).max())


def test_tanh_is_right_to_the_last_bits_at_every_size(gpu):
    sizes = np.r_[0, np.geomspace(1e-300, 1e300, 601), np.linspace(0, 21, 2001), np.nan]
    x = np.r_[sizes, -sizes][:, None]
    field = cn.Field(1, 1, None, cn.MLP(1, 1, "Tanh"), "float64", device=gpu)
    field.params = np.zeros(field.params.shape)
    for name in "layer0.weight", "layer1.weight":
        field.views()[name][0, 0] = 1
    is_finite = np.isfinite(x)
    found = field(x).numpy()
    np.testing.assert_array_max_ulp(found[is_finite], np.tanh(x[is_finite].astype(np.longdouble)).astype(float), 3)
    assert np.isnan(found[np.isnan(x)]).all()


def test_a_large_bias_does_not_overflow_in_the_padding(gpu):
    field = cn.Field(1, 1, None, cn.MLP(3, 1, "Exponential", bias=True), "float64", device=gpu)
    field.params = np.zeros(field.params.shape)
    views = field.views()
    views["layer0.weight"][:, 0], views["layer0.bias"][...], views["layer1.weight"][...] = -1, 1000, 1
    np.testing.assert_allclose(field(np.array([[999.0]])).numpy(), 3 * np.e)


def test_a_deep_network_keeps_its_layers_off_the_stack(gpu):
    """Its forward pass is still narrow, and leaves features that the backward pass has no use for."""
    x, gradients = np.random.default_rng(0).random((37, 2)), []
    for device in gpu, "cpu":
        field = cn.Field(2, 1, None, cn.MLP(8, 65, "None"), "float64", device=device)
        gradients.append(cn.grad(lambda params, field: cn.sum(field(x, params) ** 2))(field.params, field).numpy())
    assert relative_error(*gradients) < 1e-10
    variant = Variant(Request(field._model, dparams=(0,)), typical_limits(90))
    assert narrow_shape(variant, field._model.network) is None


@pytest.mark.parametrize(
    "encoding, network, outputs, algebra",
    [
        (None, cn.MLP(1, 2, "Tanh", bias=True), 64, DUAL),
        (PERIODIC, cn.MLP(64, 1, "Softplus", "Sigmoid", bias=True, weight_norm=True), 9, Algebra(2, 1)),
    ],
    ids=["one neuron", "eight parts"],
)
def test_the_extreme_shapes(gpu, encoding, network, outputs, algebra):
    model, queue = build_model(2, outputs, encoding, network, "float64"), Limited(gpu, multiprocessors=1)
    assert_matches_numpy(queue, training_pass(model, algebra), operands_for(model, algebra, 77))


def test_a_count_in_chunks_and_deterministic(gpu, monkeypatch):
    monkeypatch.setattr(field_kernels, "SCRATCH_BYTES", 2**16)
    model = build_model(3, 3, GRID, cn.MLP(10, 2, "Tanh", bias=True), "float64")
    for count in 0, 301:
        check_count(Limited(gpu, multiprocessors=2), model, Algebra(), count, deterministic=True)
