"""A field's `bounds`: derivatives in the user's units, files, the sphere, meshes, and the warning about aliasing."""

import copy
import pickle
import warnings
from dataclasses import replace

import numpy as np
import pytest

import cupynn as cn
from cupynn.fields import files
from cupynn.selfcheck.passes import TOLERANCES, random_params, relative_error
from tests.fields.random_models import random_config

torch = pytest.importorskip("torch")
import cupynn.torch  # noqa: E402
from tests.fields import oracle  # noqa: E402
from tests.fields.test_hessian import GRID, NETWORK, assert_close, expected, leaves, loss  # noqa: E402

BOX = (-3.0, 100.0, 0.0), (5.0, 100.5, 0.125)
EVERY_READER = cn.Composite(
    [
        replace(GRID, include_input=True, n_dims_to_encode=2, dims_to_encode_begin=1),
        cn.Periodic(3.0, 2, n_dims_to_encode=2, dims_to_encode_begin=0),
        cn.Fourier(6, 0.7, n_dims_to_encode=3, dims_to_encode_begin=0),
    ]
)


def trained(field, batch=37):
    """Returns points inside its bounds."""
    rng = np.random.default_rng(0)
    field.params = random_params(field._model, rng)
    return rng.uniform(*field.bounds, (batch, field.n_input_dims)).astype(field._model.dtype)


def check_laplacian_training(field):
    x, tolerance = trained(field), TOLERANCES[field.precision]
    points, params = leaves(x, field.params)
    y, grad, hessian = expected(field._model, points, params, 0)
    wanted = y, grad, hessian.diagonal(0, 1, 2).sum(1)
    actual, pull = cn.vjp(field.value_grad_laplacian, cn.asarray(x, device=field.device), field.params)
    assert_close([*actual, *actual[1].T], [*wanted, *grad.T], tolerance)
    weights = [each.detach() / each.detach().square().mean().clamp(min=1e-20) for each in wanted]
    dx, dparams = pull(tuple(cn.asarray(each.numpy().astype(x.dtype), device=field.device) for each in weights))
    total = sum((each * weight).sum() for each, weight in zip(wanted, weights, strict=True))
    assert_close([*dx.T, dparams], [*oracle.gradient(total, points).T, oracle.gradient(total, params)], tolerance)


@pytest.mark.parametrize("seed", range(12))
def test_random_fields_have_derivatives_in_the_users_units(seed):
    n_inputs, *rest = random_config(seed, kinks=False)
    low, widths = np.random.default_rng(seed).uniform([[-9], [0.1]], 9, (2, n_inputs))
    field = cn.Field(n_inputs, *rest, "float64", bounds=(low, low + widths), device="cpu")
    x = trained(field)
    assert_close(field.value_grad_hessian(x), expected(field._model, *leaves(x, field.params), 0), 1e-10)


def test_training_on_a_laplacian(device):
    check_laplacian_training(cn.Field(3, 1, EVERY_READER, NETWORK, "float16", bounds=BOX, device=device))


@pytest.mark.gpu
@pytest.mark.parametrize("precision", TOLERANCES)
@pytest.mark.parametrize("encoding", [None, EVERY_READER, cn.SphericalHarmonics(3), cn.Planes((3, 5), 4)])
def test_training_on_a_laplacian_in_every_precision(gpu, encoding, precision):
    check_laplacian_training(cn.Field(3, 1, encoding, NETWORK, precision, bounds=BOX, device=gpu))


def test_the_gradient_of_more_inputs_than_registers_hold(device):
    sides = np.arange(1, 68)
    field = cn.Field(67, None, cn.Identity(), bounds=(-sides, sides), device=device)
    x = trained(field)
    assert relative_error(field(x).numpy(), (x / sides + 1) / 2) < 1e-6
    gradient = cn.grad(lambda x: cn.sum(field(x)))(cn.asarray(x, device=device))
    assert relative_error(gradient.numpy(), np.broadcast_to(0.5 / sides, x.shape)) < 1e-6


def test_a_module_trains_on_a_hessian():
    module = cupynn.torch.Field(3, 1, EVERY_READER, NETWORK, "float64", bounds=BOX)
    field = cn.Field(3, 1, EVERY_READER, NETWORK, "float64", bounds=BOX, device="cpu")
    points, params = leaves(trained(field), field.params)
    actual = module.value_grad_hessian(points.to(module.device), params.to(module.device))
    wanted = expected(field._model, points, params, 0)
    ours, theirs = ([*each, *torch.autograd.grad(loss(*each), (points, params))] for each in (actual, wanted))
    assert_close(ours, theirs, 1e-10)


def test_copies_and_files_keep_them(tmp_path):
    field, path = cn.Field(3, 1, EVERY_READER, NETWORK, bounds=BOX, device="cpu"), tmp_path / "field.safetensors"
    x = trained(field)
    field.save(path)
    module = pickle.loads(pickle.dumps(cupynn.torch.load(path, "cpu")))
    assert module.bounds == BOX and "bounds=" in repr(module)
    assert np.array_equal(module(torch.tensor(x)).detach().numpy(), field(x).numpy())
    module.save(path)
    for other in cn.load(path, "cpu"), pickle.loads(pickle.dumps(field)), copy.deepcopy(field):
        assert other.bounds == BOX and np.array_equal(other(x).numpy(), field(x).numpy())


def test_only_a_field_with_bounds_shuts_out_older_readers(tmp_path):
    plain, bounded = (cn.Field(3, 1, None, NETWORK, bounds=bounds, device="cpu") for bounds in (None, BOX))
    plain.save(tmp_path / "plain")
    bounded.save(tmp_path / "bounded")
    with files.reading(tmp_path / "plain", "field", 1) as contents:
        assert "bounds" not in contents.entry("config")
    with pytest.raises(ValueError, match="upgrade cupynn"), files.reading(tmp_path / "bounded", "field", 1):
        pass
    assert "config" in plain.__getstate__() and "config" not in bounded.__getstate__()


def test_a_checkpoint_is_only_for_the_same_bounds(tmp_path):
    def trainer(bounds):
        return cn.Trainer(cn.Field(3, 1, None, NETWORK, bounds=bounds, device="cpu"), "L2")

    first, second = trainer(BOX), trainer(BOX)
    first.step(trained(first.model), np.ones((37, 1)))
    first.save(tmp_path / "run")
    second.load(tmp_path / "run")
    assert np.array_equal(second.model.params.numpy(), first.model.params.numpy())
    for other in None, (0, 2):
        with pytest.raises(ValueError, match="bounds"):
            trainer(other).load(tmp_path / "run")


@pytest.mark.parametrize("kind", [cn.Field, cupynn.torch.Field])
def test_the_sphere_is_round_and_is_found_within_the_bounds(kind):
    network = cn.MLP(64, 2, cn.Softplus(beta=100), bias=True, init="sphere")
    field = kind(3, 1, None, network, bounds=([10, -20, 0], [30, 20, 10]), device="cpu")
    vertices, _ = cn.extract_mesh(field, resolution=(21, 41, 11))
    radii = np.linalg.norm(vertices - [20, 0, 5], axis=1)
    assert radii.min() > 2.6 and radii.max() < 3.4
    normals = np.asarray(field.value_and_grad(torch.tensor(vertices))[1].tolist())
    assert abs(np.linalg.norm(normals, axis=1).mean() - 1) < 0.1


@pytest.mark.parametrize(
    "bounds, message",
    [
        (([0, 1], [1, 1]), "input 1, from 1.0 to 1.0, have zero width"),
        ((1e9, 1e9 + 1), "zero width in float32"),
        (([-1, 1], [0, -1]), "reversed"),
        ((0, 1e-30), "must have a width"),
        ((0, np.inf), "finite"),
        ((0, [1, np.nan]), "finite"),
        ((0, [1, 1, 1]), "one for each of the 2 inputs"),
        (1, "a pair"),
    ],
)
def test_refusals(bounds, message):
    with pytest.raises(ValueError, match=message):
        cn.Field(2, 1, None, NETWORK, bounds=bounds, device="cpu")


def points(value, rows, device):
    return cn.asarray(np.full((rows, 2), value, np.float32), device=device)


def test_a_grid_warns_once_outside_the_unit_cube(device):
    field = cn.Field(2, None, GRID, device=device)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        field(points(1.01, 3, device)).numpy()
        assert not caught
        for rows in 5, 7:
            field(points(-1, rows, device)).numpy()
    assert len(caught) == 1 and "bounds=(low, high)" in str(caught[0].message) and caught[0].filename == __file__


def test_the_warning_never_waits(gpu, monkeypatch):
    field, x = cn.Field(2, None, GRID, device=gpu), points(2, 3, gpu)
    with monkeypatch.context() as patch:
        for name in "download", "synchronize":
            patch.setattr(type(gpu), name, lambda *_: pytest.fail("it waited for the GPU"))
        y = field(x)
    with pytest.warns(UserWarning, match="aliases"):
        y.numpy()


def test_the_warning_knows_the_bounds_and_what_the_grid_reads():
    encoding = cn.Composite([cn.Identity(n_dims_to_encode=1), GRID])
    field = cn.Field(2, 1, encoding, NETWORK, bounds=(-5, 5), device="cpu")
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        field([[99.0, -5.0], [0.0, np.nan]])
        field([[0.0, 0.0], [0.0, 99.0]], count=1)
        eval("field([0.0, 99.0])", {"__name__": "cupynn.apps.sdf.fit", "field": field})
        cupynn.torch.Field(2, None, GRID, device="cpu")(torch.full((3, 2), 9.0))
    with pytest.warns(UserWarning, match="outside its bounds"):
        cn.grad(lambda x: cn.sum(cn.vmap(field)(x)))(points(6, 2, "cpu"))
