"""Derivatives through torch.autograd: their values, and that no others are computed."""

import gc
import weakref

import pytest
import torch
from torch.autograd import forward_ad, grad

from tests.torch_bridge.support import (
    Twin,
    assert_close,
    assert_matches_twin,
    eikonal,
    points,
    slope,
    smooth_field,
    watch_runs,
)


@pytest.fixture
def passes(monkeypatch):
    """For each pass that runs: its number of ε's, the names of what it computes, and whether it had a residual."""
    seen = []

    def note(request, residual, sink, outputs):
        names = " ".join(name for name in ("y", "dx", "dparams") if getattr(request, name))
        seen.append((request.algebra.duals, names, residual is not None))

    watch_runs(monkeypatch, note)
    monkeypatch.setattr("cupynn.torch.rounding.Watch.if_due", lambda *_: None)  # The comparisons with float32.
    return seen


def test_three_orders_in_points_and_parameters(field, x):
    def orders(module):
        results, loss = [], module(x).sin().sum()
        for _ in range(3):
            dx, dparams = grad(loss, (x, module.params), create_graph=True)
            results += dx, dparams
            loss = (dx / 10).sin().sum() + (dparams / 10).cos().sum()
        return results

    assert_matches_twin(field, orders)


def test_fifth_order_works_and_the_sixth_is_refused():
    field, x = smooth_field("cpu"), points(3, device="cpu", dtype=torch.float64).requires_grad_()

    def fifth(module):
        y = module(x)
        for _ in range(5):
            y = slope(y[:, 0], x)
        return y

    assert_matches_twin(field, fifth, 1e-9)
    with pytest.raises(ValueError, match="up to order 4"):
        slope(fifth(field), x)


def test_fast_forms_and_their_gradients(field, x):
    twin = Twin(field)
    y = twin(x)
    gradient = slope(y[:, 1], x)
    laplacian = sum(slope(gradient[:, axis], x)[:, axis] for axis in range(3))
    for actual in field.value_and_grad(x, output=1), field.value_grad_laplacian(x, output=1):
        expected = (y, gradient, laplacian)[: len(actual)]
        assert_close(actual, expected)
        assert_close(
            grad(sum(part.sin().sum() for part in actual), (x, field.params)),
            grad(sum(part.sin().sum() for part in expected), (x, twin.params), retain_graph=True),
        )


def test_all_outputs_and_some_axes():
    field, x = smooth_field("cpu"), points(6, device="cpu", dtype=torch.float64).view(2, 3, 3).requires_grad_()
    y = Twin(field)(x)
    jacobian = torch.stack([slope(y[..., output], x) for output in range(2)], -2)
    laplacians = [sum(slope(jacobian[..., output, axis], x)[..., axis] for axis in (0, 2)) for output in range(2)]
    actual = field.value_grad_laplacian(x, output=None, axes=iter([0, 2]))
    assert_close(actual, (y, jacobian, torch.stack(laplacians, -1)))


def test_forward_mode_and_forward_over_reverse(field, x):
    def tangents(module):
        with forward_ad.dual_level():
            dual = forward_ad.make_dual(x, x.detach().cos())
            y = module(dual)
            return [forward_ad.unpack_dual(part).tangent for part in (y, slope(y.square(), dual))]

    assert_matches_twin(field, tangents)


def test_forward_mode_with_a_tangent_for_the_cotangent_alone(field, x):
    def tangent(module):
        with forward_ad.dual_level():
            y = module(x)
            cotangent = forward_ad.make_dual(torch.ones_like(y), y.detach())
            return forward_ad.unpack_dual(grad(y, x, cotangent, create_graph=True)[0]).tangent

    assert_matches_twin(field, tangent)


def test_only_wanted_gradients_are_computed(field, x, passes):
    def computed(action):
        y = field(x).sum()
        passes.clear()
        action(y)
        return [names for _, names, _ in passes]

    assert computed(lambda y: grad(y, x)) == ["dx"]
    assert computed(lambda y: grad(y, field.params)) == ["dparams"]
    assert computed(lambda y: grad(y, (field.params, x))) == ["dx dparams"]
    assert computed(lambda y: y.backward(inputs=[x])) == ["dx"]
    assert computed(lambda y: y.backward(inputs=[field.params])) == ["dparams"]
    assert computed(lambda y: y.backward()) == ["dx dparams"]
    field.requires_grad_(False)
    assert computed(lambda y: y.backward()) == ["dx"]


def test_gradients_of_intermediate_tensors_are_wanted_too(field, x):
    def gradients(module):
        inner, params = x * 0.9, module.params * 1.1
        y = module(inner, params).square().sum()
        return [grad(y, wanted, retain_graph=True) for wanted in ([inner], [params], [x, params], [inner, params])]

    assert_matches_twin(field, gradients)


def test_the_passes_of_an_eikonal_step(kernels, passes):
    field, x = smooth_field(kernels, "float16"), points(40, device=kernels)
    y, gradient = field.value_and_grad(x)
    (y.square().mean() + eikonal(gradient)).backward()
    assert passes == [(0, "y dx", False), (1, "dparams", True)]
    fast, field.params.grad = field.params.grad, None

    passes.clear()
    y = field(x.requires_grad_())
    (y.square().mean() + eikonal(slope(y[:, 0], x))).backward(inputs=[field.params])
    assert passes[:2] == [(0, "y", False), (0, "dx", True)]
    assert sorted(passes[2:]) == [(0, "dparams", True), (1, "dparams", True)]  # The engine may run either first.
    assert_close(field.params.grad, fast, 1e-2)


def test_an_unused_output_costs_no_order(field, x, passes):
    field.value_and_grad(x.detach())[0].sum().backward()
    assert passes[-1][:2] == (0, "dparams")


def test_a_node_called_by_hand_inside_another_backward_gives_every_gradient(field, x):
    y, other, results = field(x), torch.ones(1, requires_grad=True), []
    doubled = other * 2
    doubled.register_hook(lambda _: results.extend(y.grad_fn.apply(torch.ones_like(y))[1:3]))
    doubled.sum().backward()
    assert_close(results, grad(y.sum(), (x, field.params)))


def test_odd_cotangents(field, x):
    def gradients(module):
        y = module(x)
        negated = torch.complex(y, y).detach().conj().imag
        assert negated.is_neg()
        cotangents = [negated, y.detach().t().contiguous().t(), y.detach()[:1].expand_as(y)]
        return [grad(y, (x, module.params), cotangent, retain_graph=True) for cotangent in cotangents]

    assert_matches_twin(field, gradients)
    memoryless = torch._efficientzerotensor((7, 2), dtype=x.dtype, device=x.device)
    assert not any(gradient.any() for gradient in grad(field(x), (x, field.params), memoryless))


def test_one_call_on_inputs_of_many_forms(kernels):
    """The bridge checks each form once, and must tell them all apart."""
    field, wide = smooth_field(kernels), points(14, 8, device=kernels, dtype=torch.float64)
    plain, spare = field.params.detach(), torch.zeros(2 * field.n_params + 1, dtype=torch.float64, device=kernels)
    params = [plain, spare[1 : 1 + field.n_params], spare[:-1:2], torch.complex(plain, -plain).conj().imag]
    xs = [wide[:7, :3], wide[7:, :3], wide[:7, 1:4], wide[::2, :3], wide[:5, :3], wide[:7, :6:2]]
    gs = [wide[:7, :2], wide[:7, 1:3], wide[:7, :4:2], torch.complex(wide, wide).conj().imag[:7, :2]]
    for _ in range(2):
        for each in params:
            assert_close(field(xs[0], each if each.is_neg() else each.copy_(plain)), Twin(field)(xs[0]))
        assert_matches_twin(field, lambda module: [module(x) for x in xs])
        assert_matches_twin(field, lambda module: [grad(module(xs[0]), module.params, g) for g in gs])


def test_a_broadcast_cotangent_for_the_parameter_gradient(field, x):
    assert_matches_twin(field, lambda module: grad(slope(module(x), module.params).sum(), x))


def test_outputs_may_be_changed_in_place(field, x):
    assert_matches_twin(field, lambda module: grad(module(x).mul_(2).sin_().sum(), (x, module.params)))


def test_changes_between_forward_and_backward_are_noticed(field, x):
    y = field(x).sum()
    with torch.no_grad():
        field.params.mul_(2)
    with pytest.raises(RuntimeError, match="inplace"):
        y.backward()
    y = field(x).sum()
    field.max_level = 1
    with pytest.raises(RuntimeError, match="inplace"):
        y.backward()
    y = field(x).sum()
    field.params.data = field.params.data[:5]
    with pytest.raises(RuntimeError, match=rf"\({field.n_params},\).*got \(5,\)"):
        grad(y, x)


def test_backward_frees_what_was_saved(kernels):
    field, saved = smooth_field(kernels, "float16"), []

    def pack(tensor):
        saved.append(weakref.ref(tensor) if tensor.dtype == torch.uint8 else None)
        return tensor

    gc.disable()
    try:
        with torch.autograd.graph.saved_tensors_hooks(pack, lambda tensor: tensor):
            y = field(points(40, device=kernels))
        (residual,) = filter(None, saved)
        assert residual() is not None
        y.sum().backward()
        assert residual() is None
    finally:
        gc.enable()
