"""Tensors and arrays sharing memory, and functions of arrays on PyTorch's tape."""

import gc
import weakref

import pytest
import torch
from torch import func
from torch.autograd import forward_ad, grad, gradcheck, gradgradcheck

import cupynn as cn
from cupynn.torch import wrap
from tests.older import has
from tests.torch_bridge.support import HAS_GPU, Twin, assert_close, eikonal, points, slope, smooth_field


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def where(request):
    return request.getfixturevalue("cuda") if request.param == "cuda" else torch.device("cpu")


@pytest.fixture
def x(where):
    return points(4, device=where, dtype=torch.float64).requires_grad_()


def mixture(library):
    return lambda a, b: (library.sin(a @ b.T) * library.exp(a[:, :1]), library.sum(a * a * b))


def test_memory_is_shared_both_ways(where):
    tensor = torch.arange(12.0, device=where).view(3, 4)
    array = cn.from_dlpack(tensor.t()[1:])
    tensor.mul_(2)
    assert array.numpy().tolist() == tensor.t()[1:].tolist()
    back = torch.from_dlpack(array)
    assert (back.data_ptr(), back.stride(), back.device) == (tensor[0, 1:].data_ptr(), (1, 4), where)
    assert torch.equal(torch.from_dlpack(array + 1), tensor.t()[1:] + 1)


def test_three_orders(x):
    def orders(function):
        other = x.detach().cos().requires_grad_()
        results = list(function(x, other))
        for _ in range(3):
            results += grad(sum(part.sin().sum() for part in results[-2:]), (x, other), create_graph=True)
        return results

    assert_close(orders(wrap(mixture(cn))), orders(mixture(torch)))


def test_torchs_own_checks():
    inputs = [points(2, device="cpu", dtype=torch.float64, seed=seed).requires_grad_() for seed in range(2)]
    assert gradcheck(wrap(mixture(cn)), inputs, check_forward_ad=True)
    assert gradgradcheck(wrap(mixture(cn)), inputs, check_fwd_over_rev=True)


@pytest.mark.parametrize("outer", [func.jacfwd, func.jacrev, func.vmap])
@pytest.mark.parametrize("inner", [func.jacfwd, func.jacrev])
def test_transforms(outer, inner):
    x = points(2, device="cpu", dtype=torch.float64)
    actual, expected = wrap(lambda a: cn.sin(a * cn.sum(a))), lambda a: torch.sin(a * a.sum())
    assert_close(outer(inner(actual))(x), outer(inner(expected))(x))


def test_forward_over_a_backward_that_makes_no_graph(x):
    with forward_ad.dual_level():
        dual = forward_ad.make_dual(x, torch.ones_like(x))
        assert_close(forward_ad.unpack_dual(grad(wrap(cn.sin)(dual).sum(), dual)[0]).tangent, -x.sin())


def test_trees_keywords_and_integers(x):
    @wrap
    def pick(batch, *, power):
        """Picks rows."""
        return {"rows": batch["x"][batch["rows"]] ** power, "rest": [batch["x"] > 0.5, "label", None]}

    rows = torch.tensor([2, 2, 0], device=x.device)
    result = pick({"x": x, "rows": rows}, power=3)
    assert pick.__doc__ == "Picks rows." and result["rest"][1:] == ["label", None]
    assert torch.equal(result["rest"][0], x > 0.5)
    assert_close(grad(result["rows"].sum(), x), grad((x[rows] ** 3).sum(), x))


def test_a_field_of_arrays_with_its_own_gradient_inside(x):
    module = smooth_field(x.device)
    field, twin = cn.Field._from_config(module._config(), str(x.device), module.params.detach()), Twin(module)
    loss = eikonal(wrap(lambda x, params: field.value_and_grad(x, params)[1])(x, module.params))
    assert_close(grad(loss, module.params), grad(eikonal(slope(twin(x)[:, 0], x)), twin.params))


def test_a_first_backward_reuses_the_tape_and_then_frees_it(x):
    kept = []

    @wrap
    def function(a):
        inner = cn.sin(a)
        kept.append(weakref.ref(cn.stop_gradient(inner).memory))
        return cn.sum(inner * inner)

    gc.disable()
    try:
        y = function(x)
        assert_close([*grad(y, x, retain_graph=True), *grad(y, x)], [torch.sin(2 * x)] * 2)
        assert len(kept) == 1
        assert kept[0]() is None or not has("torch", "2.6")  # An older one does not say when a graph is done with.
    finally:
        gc.enable()


def test_writes_in_place_cannot_spoil_a_gradient(x):
    before = x.detach().clone()
    wrap(lambda a: a[1:])(x).detach().zero_()
    assert torch.equal(x, before)
    with pytest.raises(RuntimeError, match="inplace"):
        wrap(cn.exp)(x).mul_(2).sum().backward()


def test_compiled_code_steps_around_it(x):
    function = wrap(cn.sin)
    assert_close(grad(torch.compile(lambda a: function(a * 2).sum(), backend="aot_eager")(x), x)[0], 2 * (2 * x).cos())


def test_bfloat16_is_computed_in_float32(where):
    x = torch.linspace(-2, 2, 9, device=where).bfloat16().requires_grad_()
    y = wrap(cn.sin)(x)
    assert y.dtype == torch.float32
    assert_close(y, x.float().sin(), 1e-6)
    assert torch.equal(grad(y.sum(), x)[0], x.float().cos().bfloat16())


def test_bad_arguments():
    function = wrap(lambda a, b=0: a + b)
    with pytest.raises(TypeError, match="at least one tensor"):
        function(1.0)
    with pytest.raises(ValueError, match="cpu and (meta|cuda)"):
        function(torch.ones(2), torch.ones(2, device="cuda" if HAS_GPU else "meta"))
    with pytest.raises(RuntimeError, match="cannot be traced"):
        func.linearize(function, torch.ones(2))
