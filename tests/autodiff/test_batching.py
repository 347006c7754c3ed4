"""`vmap` against a loop, and `jacobian` and `hessian` against PyTorch's."""

import itertools

import numpy as np
import pytest
import torch

import cupynn as cn
from tests.autodiff.checks import assert_same, normal


@cn.custom_vjp
def cube(x):
    return cn.asarray(x.numpy() ** 3, device=x.device)


cube.defvjp(lambda x: (cube(x), x), lambda x, g: (3 * x**2 * g,))

FUNCTIONS = {
    "elementwise": lambda a, v: cn.where(a > 0, cn.sin(a) * v, v[0]),
    "views": lambda a, v: (a.T[::-1, None, 1:] * cn.broadcast_to(v[:2], (3, 2))).reshape(-1),
    "reductions": lambda a, v: cn.max(a * v, 0) + cn.var(a) + cn.prod(v) + cn.argmax(a * v),
    "joining": lambda a, v: cn.concat([a, cn.stack([v, v**2])]),
    "products": lambda a, v: (a @ v) @ a + (a.T @ a) @ v + cn.einsum("ij,j->j", a, v),
    "batched products": lambda a, v: cn.stack([a, a**2]) @ cn.stack([v, v])[..., None],
    "gathers": lambda a, v: a[:, cn.argsort(v)] + a[cn.argmin(v) % 3] + v[[0, 0, 3, 1]],
    "ordering": lambda a, v: cn.cumsum(cn.sort(a * v), 0) * cn.cumprod(v) + cn.interp(a, cn.sort(v), v),
    "linalg": lambda a, v: cn.linalg.solve(a.T @ a + cn.diag(v**2), v) + cn.linalg.svdvals(a * v)[0],
    "custom": lambda a, v: cube(a * v),
    "casts": lambda a, v: cn.copy((a * v).astype("float32")).astype("float64"),
}
A, V = normal(5, 3, 4), normal(5, 4)


def looped(function, in_axes):
    def each(*args):
        members = [[x if axis is None else x[i] for x, axis in zip(args, in_axes, strict=True)] for i in range(5)]
        return cn.stack([function(*member) for member in members])

    return each


@pytest.mark.parametrize("in_axes", [(0, 0), (0, None), (None, 0)], ids=str)
@pytest.mark.parametrize("name", FUNCTIONS)
def test_vmap_nests_with_derivatives(name, in_axes):
    args = [cn.asarray(x if axis == 0 else x[0], device="cpu") for x, axis in zip((A, V), in_axes, strict=True)]

    def gradient(f):
        return cn.grad(lambda *args: cn.sum(cn.sin(f(*args))), (0, 1))

    function = FUNCTIONS[name]
    ours, loop = cn.vmap(function, in_axes), looped(function, in_axes)
    assert_same(ours(*args), loop(*args).numpy(), 1e-9, 1e-12)
    for actual, expected in zip(gradient(ours)(*args), gradient(loop)(*args), strict=True):
        assert_same(actual, expected.numpy(), 1e-6, 1e-9)
    assert_same(cn.jvp(ours, args, args)[1], cn.jvp(loop, args, args)[1].numpy(), 1e-6, 1e-9)
    for at, actual in enumerate(cn.vmap(gradient(function), in_axes)(*args)):
        expected = looped(lambda *args, at=at: gradient(function)(*args)[at], in_axes)(*args)
        assert_same(actual, expected.numpy(), 1e-6, 1e-9)


@pytest.mark.parametrize("name", ["batched products", "gathers", "ordering"])
def test_vmap_by_kernels(name, gpu, mode):
    a, v = (cn.asarray(x, device=gpu) for x in (A, V))
    with mode():
        result = cn.vmap(FUNCTIONS[name])(a, v)
    assert_same(result, looped(FUNCTIONS[name], (0, 0))(a.to_device("cpu"), v.to_device("cpu")).numpy(), 1e-12, 1e-12)


def test_axes_trees_and_nesting():
    a, v = cn.asarray(A, device="cpu"), cn.asarray(V, device="cpu")
    function = cn.vmap(lambda d, k: {"y": d["a"] * d["v"] * k, "k": k}, ({"a": -1, "v": 1}, None), {"y": 1, "k": None})
    result = function({"a": a[0], "v": v[:3]}, 2)
    assert_same(result["y"], 2 * A[0] * V[:3])
    assert result["k"] == 2
    assert_same(cn.vmap(cn.vmap(cn.dot, (None, 0)), (0, None))(v, a[0]), V @ A[0].T, 1e-13)
    assert cn.vmap(cube)(v[:0]).shape == (0, 4)


def test_each_member_draws_its_own_numbers():
    generator = cn.random.Generator(0, "cpu")
    drawn = cn.vmap(cn.vmap(lambda x: x + generator.uniform(size=2)))(cn.zeros((3, 4), device="cpu"))
    assert drawn.shape == (3, 4, 2) and len(set(drawn.ravel().tolist())) == 24


@pytest.mark.parametrize(
    "function", [float, bool, np.asarray, lambda x: x[None][x[None] > 0], lambda x: x.__setitem__(..., 1)]
)
def test_what_needs_one_members_values_is_refused(function):
    with pytest.raises(TypeError, match="under vmap"):
        cn.vmap(function)(cn.ones(3, device="cpu"))


def test_wrong_axes_are_refused():
    a = cn.ones((2, 3), device="cpu")
    for in_axes, message in [((0, 1), "one size"), (2, "cannot map over axis 2"), ((0,), "in_axes"), (None, "none")]:
        with pytest.raises(ValueError, match=message):
            cn.vmap(cn.add, in_axes)(a, a)
    with pytest.raises(ValueError, match="out_axes is None"):
        cn.vmap(cn.sin, out_axes=None)(a)


@pytest.mark.parametrize("rows", [2, 40])  # The second has so many outputs that it goes by columns.
def test_jacobian_and_hessian(rows):
    matrix, values = normal(rows, 3), (normal(3, 2), normal(2))

    def function(xp):
        return lambda x, y: xp.tanh(xp.asarray(matrix, device="cpu") @ (x * y)) * y

    ours, theirs = [cn.asarray(x, device="cpu") for x in values], [torch.tensor(x) for x in values]
    first = torch.func.jacrev(function(torch), (0, 1))
    for actual, expected in zip(cn.jacobian(function(cn), (0, 1))(*ours), first(*theirs), strict=True):
        assert_same(actual, expected, 1e-10, 1e-12)
    actual, expected = cn.hessian(function(cn), (0, 1))(*ours), torch.func.jacrev(first, (0, 1))(*theirs)
    for i, j in itertools.product((0, 1), repeat=2):
        assert_same(actual[i][j], expected[i][j], 1e-10, 1e-12)


def trained_field(device):
    grid = cn.HashGrid(n_levels=2, log2_hashmap_size=6, base_resolution=3, interpolation="Smoothstep")
    field = cn.Field(3, 2, grid, cn.MLP(16, 1, "Tanh"), precision="float64", device=device)
    field.params = 0.4 * normal(field.params.size)
    return field


def test_a_fields_jacobians_and_hessians_at_many_points(device):
    field, x = trained_field(device), cn.asarray(0.5 + 0.1 * normal(7, 3), device=device)
    assert_same(cn.vmap(field)(x), field(x).numpy())
    jacobians, step = cn.vmap(cn.jacobian(field)), 1e-6 * np.eye(3)[2]
    assert_same(jacobians(x)[:, 1], field.value_and_grad(x, output=1)[1].numpy(), 1e-10)
    slope = (jacobians(x + step) - jacobians(x - step)) / 2e-6
    assert_same(cn.vmap(cn.hessian(field))(x)[..., 2], slope.numpy(), 1e-6, 1e-6)


def test_a_batch_of_parameter_vectors_and_per_sample_gradients(device):
    field, x = trained_field(device), cn.asarray(0.5 + 0.1 * normal(5, 3), device=device)
    params = cn.asarray(0.4 * normal(5, field.params.size), device=device)
    gradient = cn.grad(lambda p, x: cn.sum(field(x, p) ** 2))
    for in_axes in (0, 0), (0, None), (None, 0):
        args = [params if in_axes[0] == 0 else params[0], x]
        assert_same(cn.vmap(gradient, in_axes)(*args), looped(gradient, in_axes)(*args).numpy(), 1e-10, 1e-12)


def test_a_custom_function_must_take_what_is_mapped_by_position(device):
    scaled, x = cn.custom_vjp(lambda x, by: x * by), cn.ones(3, device=device)
    noisy = cn.custom_vjp(lambda x: x + cn.random.uniform(device=device))
    for function in lambda x: scaled(x, by=x), noisy:
        with pytest.raises(TypeError, match="pass those values as positional arguments"):
            cn.vmap(function)(x)
