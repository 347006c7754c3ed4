"""A loss on `y = field(x)` and another on `grad(y, x)`, however the backward passes are arranged."""

import gc
import weakref
from contextlib import nullcontext

import pytest
import torch
from torch.autograd import forward_ad, grad
from torch.utils.checkpoint import checkpoint

import cupynn as cn
from cupynn.torch import Field
from tests.older import require
from tests.torch_bridge.support import (
    Twin,
    assert_close,
    assert_matches_twin,
    eikonal,
    points,
    slope,
    smooth_field,
    trained,
)


@pytest.fixture(params=["values first", "pullback first"])
def in_order(request):
    """Has the engine prefer one of the two nodes. It runs the highest number that is ready."""
    require("torch", "2.4")

    def arrange(y, gradient):
        first, second = (y, gradient) if request.param == "values first" else (gradient, y)
        first.grad_fn._set_sequence_nr(1)
        second.grad_fn._set_sequence_nr(0)

    return arrange


def losses(module, x, in_order=lambda y, gradient: None):
    y = module(x)
    gradient = slope(y[:, 0], x)
    in_order(y, gradient)
    return y.sin().mean(), eikonal(gradient)


def both_gradients(module, x, loss):
    return grad(loss, (x, module.params))


def test_either_order(field, x, in_order):
    assert_matches_twin(field, lambda module: both_gradients(module, x, sum(losses(module, x, in_order))))


def test_a_cotangent_that_depends_on_the_values(field, x):
    def gradients(module):
        y = module(x).tanh()
        return both_gradients(module, x, y.mean() + eikonal(slope(y.square(), x)))

    assert_matches_twin(field, gradients)


@pytest.mark.parametrize("wanted", ["x", "params", "g", "y", "x g", "params y", "g y", "x params g y"])
def test_any_choice_of_gradients(wanted, in_order):
    x = points(7, device="cpu", dtype=torch.float64).requires_grad_()

    def gradients(module):
        y, g = module(x), x[:, :2].detach().requires_grad_()
        (gradient,) = grad(y, x, g, create_graph=True)
        in_order(y, gradient)
        named = {"x": x, "params": module.params, "g": g, "y": y}
        return grad(y.sin().sum() + eikonal(gradient), [named[name] for name in wanted.split()])

    if "y" in wanted and wanted != "y":  # The twin's gradient may depend on its y, so compare the others.
        assert_matches_twin(smooth_field("cpu"), lambda module: gradients(module)[:-1])
    else:
        assert_matches_twin(smooth_field("cpu"), gradients)


@pytest.fixture
def on_cpu():
    return smooth_field("cpu"), points(7, device="cpu", dtype=torch.float64).requires_grad_()


@pytest.mark.parametrize("order", [(0, 1), (1, 0)])
def test_each_loss_may_have_its_own_backward_and_free_its_graph(on_cpu, order):
    field, x = on_cpu
    parts, twin = losses(field, x), Twin(field)
    for index in order:
        assert_close(both_gradients(field, x, parts[index]), both_gradients(twin, x, losses(twin, x)[index]))


def test_a_kept_graph_together_and_apart(on_cpu, in_order):
    def gradients(module):
        data, penalty = losses(module, x, in_order)
        return [
            grad(loss, module.params, retain_graph=True) for loss in (data + penalty, data, penalty, data - penalty)
        ]

    field, x = on_cpu
    assert_matches_twin(field, gradients)


def test_several_pullbacks_of_one_call(on_cpu):
    def gradients(module):
        y = module(x)
        slope(y, x)  # Dropped at once.
        first, second, in_params = slope(y[:, 0], x), slope(y[:, 1], x), slope(y, module.params)
        return both_gradients(module, x, y.sin().sum() + eikonal(first) + second.cos().sum() + in_params.sin().sum())

    field, x = on_cpu
    assert_matches_twin(field, gradients)


def test_a_pullback_in_points_and_parameters(on_cpu, in_order):
    def gradients(module):
        y = module(x)
        dx, dparams = grad(y.sum(), (x, module.params), create_graph=True)
        in_order(y, dx)
        return both_gradients(module, x, y.sin().sum() + eikonal(dx) + dparams.sin().sum())

    field, x = on_cpu
    assert_matches_twin(field, gradients)


def test_a_laplacian_whose_pullback_had_only_some_cotangents(on_cpu):
    field, x = on_cpu
    twin = Twin(field)
    gradient = slope(twin(x)[:, 0], x)
    expected = twin(x), gradient, sum(slope(gradient[:, axis], x)[:, axis] for axis in range(3))

    def gradients(module, y, gradient, laplacian):
        return both_gradients(module, x, y.sin().sum() + eikonal(gradient) + eikonal(slope(laplacian, x)))

    assert_close(gradients(field, *field.value_grad_laplacian(x)), gradients(twin, *expected))


def test_third_order_and_forward_mode_through_both(on_cpu):
    def third(module):
        return both_gradients(module, x, eikonal(slope(sum(losses(module, x)), x)) + sum(losses(module, x)))

    def tangent(module):
        with forward_ad.dual_level():
            dual = forward_ad.make_dual(x, x.detach().cos())
            return forward_ad.unpack_dual(grad(sum(losses(module, dual)), module.params)[0]).tangent

    field, x = on_cpu
    assert_matches_twin(field, third)
    assert_matches_twin(field, tangent)


@pytest.mark.parametrize("kind", ["checkpoint", "copies"])
def test_saved_tensor_hooks(on_cpu, in_order, kind):
    def gradients(module):
        copies = torch.autograd.graph.saved_tensors_hooks(lambda t: t.detach().clone(), lambda t: t)
        with copies if kind == "copies" else nullcontext():
            run = (lambda z: checkpoint(module, z, use_reentrant=False)) if kind == "checkpoint" else module
            return both_gradients(module, x, sum(losses(run, x, in_order)))

    field, x = on_cpu
    assert_matches_twin(field, gradients)


def test_parameters_frozen_between_the_two_nodes(on_cpu):
    field, x = on_cpu
    y, twin = field(x), Twin(field)
    field.requires_grad_(False)
    gradient = slope(y[:, 0], x)
    field.requires_grad_(True)
    (y.sin().mean() + eikonal(gradient)).backward()
    assert_close(field.params.grad, grad(losses(twin, x)[0], twin.params)[0])


def test_the_values_among_the_inputs_of_backward(on_cpu):
    def gradient(module):
        y, head = module(x), torch.ones(2, dtype=x.dtype, requires_grad=True)
        (y.square().sum() + eikonal(slope((y * head).tanh(), x))).backward(inputs=[y, head])
        return head.grad

    field, x = on_cpu
    assert_matches_twin(field, gradient)


def test_a_backward_pass_keeps_nothing_alive(on_cpu):
    field, x = on_cpu
    gc.disable()
    try:
        y, g = field(x), torch.ones(7, 2, dtype=x.dtype)
        (gradient,) = grad(y, x, g, create_graph=True)
        references = [weakref.ref(each) for each in (g, y.grad_fn, gradient.grad_fn)]
        del g
        (y.sum() + eikonal(gradient)).backward()
        assert references[0]() is None
        del y, gradient
        assert not any(reference() for reference in references)
    finally:
        gc.enable()


@pytest.mark.parametrize("weight", [1e-9, 1e-4, 1.0, 1e4])
@pytest.mark.parametrize("activation", ["LeakyReLU", "Softplus"])
def test_in_float16_parameters_that_only_the_smaller_loss_reaches(kernels, activation, weight):
    grid = cn.HashGrid(n_levels=4, log2_hashmap_size=8, base_resolution=4, max_resolution=256)
    field, x = trained(Field(3, 2, grid, cn.MLP(16, 1, activation, bias=True)), kernels), points(300, device=kernels)

    def last_layer(module):
        z = x.to(module.params.dtype).requires_grad_()
        y = module(z)
        views = field.views(grad(weight * y.sin().mean() + 1e-2 * eikonal(slope(y[:, 0], z)), module.params)[0])
        return views["layer1.weight"][1], views["layer1.bias"]

    assert_matches_twin(field, last_layer, 1e-2)
