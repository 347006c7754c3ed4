"""Under init="sphere", the weights of the padding's ones are constants."""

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
