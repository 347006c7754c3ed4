"""`Field`: its derivatives against the float64 oracle, and what it takes as input."""

from types import SimpleNamespace

import numpy as np
import pytest
import torch

import cupynn as cn
from cupynn.autodiff import primitives
from cupynn.autodiff.transforms import accumulate_gradients
from cupynn.runtime.device import CPU
from cupynn.runtime.discovery import gpu_problem
from cupynn.selfcheck.passes import random_params
from tests.fields import oracle
from tests.golden import relative_error

GRID = cn.HashGrid(n_levels=3, log2_hashmap_size=7, base_resolution=3, interpolation="Cubic", include_input=True)
NETWORK = cn.MLP(16, 2, cn.Softplus(3), bias=True)


def trained(device, n_inputs=3, n_outputs=2, encoding=GRID, network=NETWORK, precision="float32"):
    field = cn.Field(n_inputs, n_outputs, encoding, network, precision=precision, device=device)
    field.params = random_params(field._model, np.random.default_rng(0))
    return field


def points(batch, n_inputs=3):
    return np.random.default_rng(1).random((batch, n_inputs), np.float32)


def assert_close(actual, expected, tolerance=2e-5):
    expected = expected.detach() if isinstance(expected, torch.Tensor) else expected
    assert relative_error(actual, expected) <= tolerance


class Expected:
    """The oracle's values, Jacobian (batch, O, D) and Hessian diagonal (batch, O, D)."""

    def __init__(self, field, x, max_level=None):
        self.x, self.params = (
            torch.tensor(np.asarray(a), dtype=torch.float64, requires_grad=True) for a in (x, field.params)
        )
        self.y = oracle.evaluate(field._model, self.x, self.params, max_level)
        self.jacobian = torch.stack([oracle.gradient(column.sum(), self.x) for column in self.y.T], 1)

    @property
    def curvatures(self):
        rows = self.jacobian.unbind(1)
        diagonals = [[oracle.gradient(row[:, i].sum(), self.x)[:, i] for i in range(row.shape[1])] for row in rows]
        return torch.stack([torch.stack(diagonal, 1) for diagonal in diagonals], 1)


@pytest.fixture
def passes(monkeypatch):
    """Every pass that runs: its request, its options, and the residual that it left."""
    seen, run = [], primitives.run

    def recording(primitive, request, inputs, residual=None, keep_residual=False, sink=None):
        outputs, left = run(primitive, request, inputs, residual, keep_residual, sink)
        options = SimpleNamespace(residual=residual, keep_residual=keep_residual, sink=sink)
        seen.append((request, options, SimpleNamespace(residual=left)))
        return outputs, left

    monkeypatch.setattr(primitives, "run", recording)
    return seen


def eikonal(field, x):
    y, slope = field.value_and_grad(x, output=1)
    return cn.sum(y**2) + cn.sum((cn.linalg.norm(slope, axis=-1) - 1) ** 2)


def expected_eikonal(expected):
    return expected.y.square().sum() + (expected.jacobian[:, 1].norm(dim=-1) - 1).square().sum()


def test_an_eikonal_step_is_two_passes_and_adds_into_its_sink(device, passes):
    field, x = trained(device), points(37)
    sink = cn.ones(field.n_params, device=device)
    value = accumulate_gradients(lambda params: eikonal(field._bound(params), x), [field.params], [sink])
    expected = Expected(field, x)
    assert_close(value, expected_eikonal(expected))
    assert_close(sink, 1 + oracle.gradient(expected_eikonal(expected), expected.params))
    (first, _, results), (second, operands, _) = passes
    assert (first.dx, first.dparams, second.y, second.dx, second.dparams) == ((0,), (), (), (), (1,))
    assert operands.sink is sink.memory and operands.residual is results.residual and not operands.keep_residual


@pytest.mark.parametrize("layout", ["offset", "strided"])
def test_parameters_and_sinks_may_be_slices(device, layout):
    field, x = trained(device), points(37)
    key = slice(1, field.n_params + 1) if layout == "offset" else slice(None, None, 2)
    params, sink = (cn.zeros(2 * field.n_params, device=device)[key] for _ in range(2))
    params[...] = field.params
    accumulate_gradients(lambda params: eikonal(field._bound(params), x), [params], [sink])
    expected = Expected(field, x)
    assert_close(sink, oracle.gradient(expected_eikonal(expected), expected.params))


def test_a_residual_is_kept_only_for_a_tape(passes):
    field, x = trained(CPU), points(5)
    field(x)
    cn.grad(lambda x: cn.sum(field(x)))(cn.asarray(x, device=CPU))
    assert [operands.keep_residual for _, operands, _ in passes] == [False, True, False]
    assert passes[2][1].residual is passes[1][2].residual is not None and not passes[2][0].dparams


def test_a_laplacian_and_its_parameter_gradient(device, passes):
    field, x = trained(device), points(37)
    outputs, pull = cn.vjp(lambda params: field.value_grad_laplacian(x, params, output=1), field.params)
    (gradient,) = pull(outputs)
    expected = Expected(field, x)
    wanted = expected.y, expected.jacobian[:, 1], expected.curvatures[:, 1].sum(-1)
    for actual, value in zip(outputs, wanted, strict=True):
        assert_close(actual, value)
    assert_close(gradient, oracle.gradient(sum(value.square().sum() / 2 for value in wanted), expected.params))
    assert len(passes) == 2


@pytest.mark.parametrize("output", [0, -1, None])
@pytest.mark.parametrize(
    ("n_inputs", "n_outputs", "axes"),
    [(1, 1, None), (2, 5, None), (3, 2, (-1, 0)), (3, 4, [1]), (4, 1, range(4)), (9, 2, None), (9, 3, np.arange(2, 8))],
)
def test_every_choice_of_output_and_axes(n_inputs, n_outputs, axes, output):
    field, x = trained(CPU, n_inputs, n_outputs, cn.Frequency(1), precision="float64"), points(6, n_inputs)
    expected, which = Expected(field, x), slice(None) if output is None else output
    laplacian = expected.curvatures[:, which][..., slice(None) if axes is None else list(axes)].sum(-1)
    wanted = (expected.y, expected.jacobian[:, which]) * 2 + (laplacian,)

    def both(x, params):
        x = x.reshape(2, 3, n_inputs)
        return *field.value_and_grad(x, params, output=output), *field.value_grad_laplacian(
            x, params, output=output, axes=axes
        )

    outputs, pull = cn.vjp(both, cn.asarray(x, np.float64, CPU), field.params)
    for actual, value in zip(outputs, wanted, strict=True):
        assert_close(actual, value.reshape(2, 3, *value.shape[1:]), 1e-12)
    loss = sum(value.square().sum() / 2 for value in wanted)
    for actual, argument in zip(pull(outputs), (expected.x, expected.params), strict=True):
        assert_close(actual, oracle.gradient(loss, argument), 1e-12)


@pytest.mark.parametrize("modes", ["rrr", "fff", "rfr", "frf", "rrff", "frrr"])
def test_transforms_nest_in_x_and_the_parameters_at_once(modes):
    """Each step takes a directional derivative and bends it, so that every cotangent and tangent is present."""
    field, x = trained(CPU, precision="float64"), points(4).astype(np.float64)
    rng, expected = np.random.default_rng(2), Expected(field, x)

    def step(inner, mode, directions):
        def outer(*arguments):
            if mode == "f":
                value, slope = cn.jvp(inner, arguments, directions)
            else:
                value, gradients = cn.value_and_grad(inner, argnums=(0, 1))(*arguments)
                slope = sum(cn.sum(a * b) for a, b in zip(gradients, directions, strict=True))
            return slope * cn.cos(value)

        return outer

    def function(x, params):
        return cn.sum(cn.sin(field(x, params)))

    value = expected.y.sin().sum()
    for mode in modes:
        directions = [rng.normal(0, 0.03, a.shape) for a in (x, field.params)]
        function = step(function, mode, tuple(cn.asarray(d, device=CPU) for d in directions))
        gradients = [oracle.gradient(value, argument) for argument in (expected.x, expected.params)]
        value = sum((a * torch.tensor(b)).sum() for a, b in zip(gradients, directions, strict=True)) * value.cos()
    assert_close(function(cn.asarray(x, device=CPU), field.params), value, 1e-10)


def test_an_order_past_the_limit_is_refused_before_any_pass_of_that_order(passes):
    field = trained(CPU, 1, 1, None)

    def function(x):
        return cn.sum(field(x))

    for _ in range(5):
        function = (lambda inner: lambda x: cn.sum(cn.grad(inner)(x)))(function)
    x = cn.ones((1, 1), device=CPU)
    assert np.isfinite(float(function(x)))
    with pytest.raises(ValueError, match="up to order 4"):
        cn.grad(function)(x)
    assert max(request.algebra.order for request, _, _ in passes) == 4


def test_a_network_with_every_extension_equals_the_same_layers_in_torch(device):
    network = cn.MLP(64, 4, "Softplus", bias=True, skips=(2,), weight_norm=True, init="sphere")
    field, x = cn.Field(3, 1, None, network, precision="float32", device=device), points(37)
    views = {name: torch.tensor(view.numpy()).double().requires_grad_() for name, view in field.views().items()}
    inputs = torch.tensor(x).double().requires_grad_()
    hidden = features = torch.nn.functional.pad(inputs, (0, 13), value=1.0)
    for layer in range(5):
        weight = views[f"layer{layer}.weight"]
        if layer == 2:
            weight, hidden = torch.cat([weight, views["layer2.skip"]], 1), torch.cat([hidden, features], 1)
        if layer in (0, 2):  # The sphere's weights for the padding are constants.
            weight = torch.cat([weight[:, :-13], weight[:, -13:].detach()], 1)
        weight = views[f"layer{layer}.gain"][:, None] * torch.nn.functional.normalize(weight)
        y = torch.nn.functional.linear(hidden, weight, views[f"layer{layer}.bias"])
        hidden = torch.nn.functional.softplus(y, beta=10, threshold=50)
    loss = (oracle.gradient(y.sum(), inputs).norm(dim=1) - 1).square().sum() + y.sum()

    (values, slope), pull = cn.vjp(lambda params: field.value_and_grad(x, params), field.params)
    (gradient,) = pull((cn.ones_like(values), 2 * slope * (1 - 1 / cn.linalg.norm(slope, axis=1, keepdims=True))))
    assert_close(values, y)
    for name, view in field.views(gradient).items():
        assert_close(view, oracle.gradient(loss, views[name]), 1e-3)


def test_any_type_dtype_and_strides_of_input(device):
    field = trained(device)
    x = points(12).astype(np.float16).astype(np.float32)
    expected = field(x).numpy()
    assert_close(expected, Expected(field, x).y)
    big = cn.asarray(np.pad(x, [(1, 0), (2, 1)]), device=device)
    forms = [
        x.tolist(),
        x.astype(np.float64),
        x.astype(np.float16),
        np.asfortranarray(x),
        torch.tensor(x),
        big[1:, 2:5],
    ]
    forms += [
        cn.asarray(x.T.copy(), device=device).T,
        cn.asarray(x[::-1].copy(), device=device)[::-1],
        cn.asarray(x, device=CPU),
    ]
    for form in forms:
        y = field(form)
        assert y.dtype == np.float32 and y.device is device
        np.testing.assert_array_equal(y.numpy(), expected)
    assert_close(field(cn.broadcast_to(big[1, 2:5], (4, 3))), expected[[0] * 4], 1e-6)
    assert_close(field(x.reshape(2, 2, 3, 3)), expected.reshape(2, 2, 3, 2), 0)
    assert_close(field(x[5]), expected[5], 1e-6)
    assert_close(field([[0, 1, 0]]), field(np.array([[0.0, 1.0, 0.0]])).numpy(), 0)


@pytest.mark.parametrize("dtype", [np.float16, np.float64])
def test_the_gradient_in_x_has_the_dtype_of_x(dtype):
    field, x = trained(CPU), points(5).astype(dtype)
    gradient = cn.grad(lambda x: cn.sum(field(x)))(cn.asarray(x, device=CPU))
    assert gradient.dtype == dtype
    assert_close(gradient, Expected(field, x).jacobian.sum(1), 1e-3)


@pytest.mark.parametrize("batch", [(0,), (4, 0)])
def test_an_empty_batch_gives_empty_values_and_a_zero_gradient(device, batch):
    field, x = trained(device), np.zeros((*batch, 3))
    outputs, pull = cn.vjp(lambda params: (field(x, params), *field.value_grad_laplacian(x, params)), field.params)
    assert [y.shape for y in outputs] == [(*batch, 2), (*batch, 2), (*batch, 3), batch]
    assert field.value_and_grad(x, output=None)[1].shape == (*batch, 2, 3)
    np.testing.assert_array_equal(pull(outputs)[0].numpy(), np.zeros(field.n_params))


@pytest.mark.parametrize("network", [None, cn.MLP(16, 1, "Tanh", bias=True), cn.MLP(16, 0)])
def test_an_empty_encoding_has_zero_derivatives(device, network):
    field, x = cn.Field(3, network and 2, cn.Empty(), network, device=device), cn.asarray(points(5), device=device)
    field.params = np.random.default_rng(0).uniform(-1, 1, field.n_params)
    y, pull = cn.vjp(field, x, field.params)
    dx, dparams = pull(cn.ones_like(y))
    params = torch.tensor(field.params.numpy(), requires_grad=True)
    expected = oracle.evaluate(field._model, torch.tensor(x.numpy()), params)
    assert_close(y, expected, 2e-3)
    assert_close(dparams, oracle.gradient(expected.sum(), params), 2e-3)
    np.testing.assert_array_equal(dx.numpy(), np.zeros((5, 3)))


def test_bad_arguments_are_refused_before_any_pass(passes):
    field, x = trained(CPU), points(8)
    refusals = {
        r"expected points of shape \(..., 3\), got \(8, 4\)": lambda: field(points(8, 4)),
        r"expected points of shape \(..., 3\), got \(\)": lambda: field(0.5),
        f"expected {field.n_params:,} parameters in one axis, got 1,000": lambda: field(x, np.zeros(1000)),
        "output must be an integer from -2 to 1, got 2": lambda: field.value_and_grad(x, output=2),
        "each of axes must be an integer from -3 to 2, got 3": lambda: field.value_grad_laplacian(x, axes=[3]),
        r"one or more different inputs, got \[2, -1\]": lambda: field.value_grad_laplacian(x, axes=[2, -1]),
        r"one or more different inputs, got \[\]": lambda: field.value_grad_laplacian(x, axes=()),
        "seed must be an integer": lambda: cn.Field(3, None, GRID, seed=-1),
    }
    for message, call in refusals.items():
        with pytest.raises(ValueError, match=message):
            call()
    assert not passes


def test_a_warm_call_uploads_nothing(gpu, monkeypatch):
    field, x = trained(gpu), cn.asarray(points(9), device=gpu)
    field.value_and_grad(x), field.value_grad_laplacian(x, output=1)
    monkeypatch.setattr(gpu, "upload", lambda values: pytest.fail("uploaded"))
    field.value_and_grad(x[:5], output=1), field.value_grad_laplacian(x[:5], output=1)
    field.max_level = 1


def test_max_level_masks_levels_and_reaches_a_captured_graph(gpu):
    field, x = trained(gpu), cn.asarray(points(9), device=gpu)
    field(x)
    graph = gpu.capture(lambda: field(x))
    for level, in_use in [(1, 1), (0, 0), (np.int64(2), 2), (np.float32(1.25), 1.25), (None, 3)]:
        field._bound(field.params).max_level = level
        graph.replay()
        assert field.max_level == in_use
        assert_close(graph.result, Expected(field, x, in_use).y)


def test_a_gradient_uses_the_max_level_of_its_own_forward_pass(device):
    field, x = trained(device), points(9)

    def loss(params):
        total = 0
        for level in (1, 3, 1.5):
            field.max_level = level
            total += eikonal(field._bound(params), x)
        field.max_level = 0
        return total

    parts = [Expected(field, x, level) for level in (1, 3, 1.5)]
    assert_close(cn.grad(loss)(field.params), sum(oracle.gradient(expected_eikonal(e), e.params) for e in parts))


def test_a_gradient_refuses_parameters_overwritten_since_its_forward_pass():
    field = trained(CPU)
    y, pull = cn.vjp(field, cn.asarray(points(3), device=CPU))
    field.params = field.params * 2
    with pytest.raises(TypeError, match="overwritten in place"):
        pull(y)


SMALL = {"otype": "HashGrid", "n_levels": 4, "log2_hashmap_size": 12, "base_resolution": 4}


def test_a_grid_is_not_clamped_and_far_rows_spoil_no_other(device):
    field = trained(device, 3, None, SMALL, None)
    x = np.array([[0, 0, 0], [1, 1, 1], [-1, -1, -1], [-10, 3, 10], [1e30, -1e30, 0], [np.nan] * 3], np.float32)
    assert_close(field(x)[:4], Expected(field, x[:4]).y)
    assert_close(field(x, np.ones(field.n_params))[:4], np.ones((4, 8)))


def test_spherical_harmonics_are_not_normalised():
    y = cn.Field(3, None, {"otype": "SphericalHarmonics", "degree": 3}, device=CPU)([2, 2, 2])
    np.testing.assert_allclose(y, [0.282, -1.466, 1.466, -1.466, 9.83, -9.83, 8.20, -9.83, 0], rtol=1e-3)


def test_a_huge_row_saturates_and_a_nan_row_stays_alone(device):
    network = {"n_neurons": 64, "n_hidden_layers": 2, "output_activation": "Sigmoid"}
    field, x = cn.Field(3, 3, None, network, device=device), points(20)
    clean = field(x).numpy()
    x[3], x[11] = 1e4, np.nan
    y = field(x).numpy()
    np.testing.assert_allclose(y[3], Expected(field, x[3:4]).y.detach()[0].round(), atol=1e-6)
    np.testing.assert_array_equal(np.delete(y, [3, 11], 0), np.delete(clean, [3, 11], 0))


@pytest.mark.parametrize("cotangent", [1.0, 2.0**-20])
def test_identical_points_sum_to_their_count_in_every_level(device, cotangent):
    count = 2**11 if device is not CPU and gpu_problem() else 2**18 if device is CPU else 2**20
    field = cn.Field(3, None, SMALL, device=device)
    x = cn.broadcast_to(cn.asarray([0.3, 0.6, 0.77], device=device), (count, 3))
    y, pull = cn.vjp(lambda params: field(x, params), field.params)
    for level in field.views(pull(cn.full(y.shape, cotangent, device=device))[0]).values():
        np.testing.assert_allclose(level.numpy().sum(0), count * cotangent, rtol=2e-3)


@pytest.mark.gpu
@pytest.mark.parametrize("precision", ["float16", "bfloat16", "float32"])
def test_an_eikonal_gradient_at_full_size(gpu, precision):
    arguments = 3, 2, cn.HashGrid(max_resolution=512, log2_hashmap_size=15), cn.MLP(64, 2, "Softplus", bias=True)
    field, x = trained(gpu, *arguments, precision), points(100_003)
    actual, expected = (cn.grad(lambda p, f=f: eikonal(f._bound(p), x))(f.params) for f in (field, field.to(CPU)))
    assert_close(actual, expected, {"float16": 1e-2, "bfloat16": 5e-2, "float32": 1e-3}[precision])
