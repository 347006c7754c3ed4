"""The sphere start: its radius and its sign, and that the weights of the padding's ones are constants."""

import pickle

import numpy as np
import pytest

import cupynn as cn
from cupynn.fields.spec.views import blocks
from cupynn.selfcheck.passes import errors, in_blocks, random_params, relative_error

torch = pytest.importorskip("torch")
from tests.fields import oracle  # noqa: E402


def sphere(device, levels, precision="float32", init="sphere", **options):
    grid = cn.HashGrid(n_levels=levels, log2_hashmap_size=8, max_resolution=64, include_input=True)
    return cn.Field(
        3, 1, grid, cn.MLP(16, 2, cn.Softplus(10), bias=True, init=init, **options), precision, device=device
    )


def test_the_first_step_moves_the_sphere_no_further_for_more_padding():
    x, moved = np.random.default_rng(0).random((512, 3), np.float32), []
    for field in sphere("cpu", 8), sphere("cpu", 6):  # With 13 columns of ones, and with 1.
        before = field(x).numpy()
        cn.Trainer(field, lambda field: cn.mean(field(x)), cn.Adam(5e-3)).step()
        moved.append(np.abs(field(x).numpy() - before).mean())
    assert moved[0] < 1.5 * moved[1]


@pytest.mark.parametrize("options", [{}, {"skips": (1,), "weight_norm": True}], ids=["plain", "skip and norm"])
def test_they_count_in_the_values_and_in_no_derivative(device, options):
    field, rng = sphere(device, 2, **options), np.random.default_rng(0)
    model, x = field._model, rng.random((33, 3), np.float32)
    field.params, tangent = random_params(model, rng), random_params(model, rng)
    ordinary = sphere("cpu", 2, init="xavier", **options)
    assert relative_error(field(x).numpy(), ordinary(x, field.params.numpy()).numpy()) < 1e-5

    def exact(params):
        return oracle.evaluate(model, torch.tensor(x), params).square().sum()

    gradient, product = cn.jvp(cn.grad(lambda params: cn.sum(field(x, params) ** 2)), [field.params], [tangent])
    params = torch.tensor(field.params.numpy()).double()
    expected = torch.func.jvp(torch.func.grad(exact), (params,), (torch.tensor(tangent).double(),))
    for ours, theirs in zip((gradient, product), expected, strict=True):
        assert max(errors(in_blocks(model, ours.numpy()), in_blocks(model, theirs.numpy())).values()) < 1e-4
        for name in {"layer0.weight", "layer1.skip"} & set(blocks(model)):
            assert field.views(ours)[name].numpy().any(axis=0).tolist() == [True] * 7 + [False] * 9


@pytest.mark.parametrize("inside_out", [False, True])
@pytest.mark.parametrize("radius", [0.1, 0.45, 1.2])
def test_the_radius_and_the_sign(radius, inside_out):
    options = {"sphere_radius": radius, "inside_out": inside_out, "weight_norm": True}
    field = cn.Field(3, 2, None, cn.MLP(64, 2, cn.Softplus(100), bias=True, init="sphere", **options), device="cpu")
    directions = np.random.default_rng(0).normal(size=(500, 3))
    directions /= np.linalg.norm(directions, axis=1, keepdims=True)
    for distance in -0.2 * radius, 0, 0.2 * radius:
        values = field(0.5 + (radius + distance) * directions).numpy()[:, 0]
        assert np.abs(values - (-distance if inside_out else distance)).mean() < max(0.012, 0.05 * radius)


def test_files_pickles_and_modules_keep_them(tmp_path):
    from cupynn.torch import Field

    field = sphere("cpu", 2, sphere_radius=0.4, inside_out=True)
    field.save(tmp_path / "field")
    for twin in cn.load(tmp_path / "field", "cpu"), pickle.loads(pickle.dumps(field)):
        assert "sphere_radius=0.4, inside_out=True" in repr(twin)
    module = Field(**field._config(), device="cpu")
    assert np.array_equal(module.params.detach().numpy(), field.params.numpy())


def test_the_defaults_add_no_key_to_a_file():
    keys = sphere("cpu", 2, sphere_radius=0.3, inside_out=False)._config()["network"]["cupynn"]
    assert list(keys) == ["bias", "skips", "weight_norm", "init", "beta"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"sphere_radius": 0}, "sphere_radius must be a positive number"),
        ({"inside_out": 1}, "inside_out must be true or false"),
        ({"init": "xavier", "sphere_radius": 0.4}, "with sphere_radius, MLP's init must be 'sphere'"),
        ({"init": "xavier", "inside_out": True}, "with inside_out, MLP's init must be 'sphere'"),
    ],
)
def test_refusals(options, message):
    with pytest.raises(ValueError, match=message):
        sphere("cpu", 2, **options)
