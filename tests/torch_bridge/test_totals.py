"""The calls of a module within one backward pass add into one gradient, and nobody can tell."""

import gc
import threading
import weakref

import pytest
import torch
from torch import func
from torch.autograd import forward_ad, grad
from torch.utils.checkpoint import checkpoint

import cupynn.tinycudann as tcnn
from cupynn.torch import internals, totals
from tests.torch_bridge.support import (
    Twin,
    assert_close,
    assert_matches_twin,
    eikonal,
    points,
    slope,
    smooth_field,
    trained,
    watch_runs,
)


@pytest.fixture
def made(monkeypatch):
    """The address of each dense parameter gradient that a pass makes, and a weak reference to it."""
    made = []

    def note(request, residual, sink, outputs):
        if request.dparams and sink is None:
            made.append((outputs[-1].data_ptr(), weakref.ref(outputs[-1])))

    watch_runs(monkeypatch, note)
    return made


def terms(module, x, count=3):
    return [module(x[index:] * 0.9**index).sin().sum() for index in range(count)]


def backward(loss, module, **options):
    module.zero_grad()
    loss.backward(**options)
    return module.params.grad


def test_seven_calls_make_one_gradient_which_becomes_the_grad(field, x, made):
    assert_matches_twin(field, lambda module: backward(sum(terms(module, x, 7)), module))
    assert [address for address, _ in made] == [field.params.grad.data_ptr()]


def test_the_drop_in_with_an_eikonal_loss(place, made):
    grid = {"otype": "HashGrid", "n_levels": 2, "log2_hashmap_size": 5, "base_resolution": 2}
    encoding, x = trained(tcnn.Encoding(3, grid, dtype=torch.float64), place), points(7, device=place).double()

    def gradient(module):
        y = module(x.requires_grad_())
        return grad(y.square().sum() + eikonal(slope(y, x)) + sum(terms(module, x)), (x, module.params))

    assert_matches_twin(encoding, gradient)
    assert len(made) == 1


def test_two_modules_and_calls_that_feed_each_other(field, x, made):
    def gradients(module):
        other = (module.params.detach() * 0.5).requires_grad_()
        y = x
        for params in (module.params, other) * 2:
            y = torch.cat([module(y, params).sigmoid(), x[:, :1]], 1)
        return grad(y.sum(), (x, module.params, other))

    assert_matches_twin(field, gradients)
    assert len(made) == 2


def test_ordinary_uses_of_the_parameters_between_the_calls(field, x, made):
    def gradient(module):
        loss = sum(term + module.params.square().sum() + module.params.sum() for term in terms(module, x))
        return backward(loss + module(x, module.params * 2).sum(), module)

    assert_matches_twin(field, gradient)
    assert len(made) == 2


def test_parameters_that_are_results_and_change_between_the_calls(field, x):
    def gradients(module):
        first, second = torch.stack([module.params, module.params * 2]).unbind()
        changing, loss = module.params * 1, 0
        with torch.autograd.graph.saved_tensors_hooks(lambda saved: saved.detach().clone(), lambda saved: saved):
            for params in (first, second, changing) * 2:
                loss = loss + module(x, params).sin().sum()
                changing.mul_(0.9)
        return grad(loss, (first, second, module.params))

    assert_matches_twin(field, gradients)


def test_several_passes_over_parts_of_a_retained_graph(field, x, made):
    def gradients(module):
        a, b, c, _unused = terms(module, x, 4)
        found = [grad(loss, module.params, retain_graph=True)[0] for loss in (a + b, b + c, a + b + c, c)]
        found += grad(a + b, x, retain_graph=True)
        backward(a + c, module, retain_graph=True, inputs=[module.params])
        torch.autograd.backward([a, b])
        return [*found, module.params.grad]

    assert_matches_twin(field, gradients)
    assert len(made) == 6


def test_gradients_in_the_outputs_of_calls(field, x):
    def gradients(module):
        first = module(x)
        second = module(x * first[:, :1].sigmoid())
        loss = (first * second).sum()
        backward(loss, module, inputs=[first], retain_graph=True)
        assert module.params.grad is None
        found = [first.grad.clone(), *grad(loss, first, retain_graph=True)]
        found += grad(second, module.params, torch.ones_like(second), retain_graph=True)
        return [*found, *grad(loss, (first, second, module.params))]

    assert_matches_twin(field, gradients)


class Blocked(torch.autograd.Function):
    forward = staticmethod(lambda ctx, y: y.clone())
    backward = staticmethod(lambda ctx, cotangent: None)


@pytest.mark.parametrize("blocked", range(3))
def test_a_call_that_gets_no_cotangent(field, x, blocked):
    ys = [field(x * 0.9**index) for index in range(3)]
    loss = sum((Blocked.apply(y) if index == blocked else y).sum() for index, y in enumerate(ys))
    twin = Twin(field)
    expected = sum(twin(x * 0.9**index).sum() for index in range(3) if index != blocked)
    assert_close(backward(loss, field), backward(expected, twin))


@pytest.mark.parametrize("odd", range(3))
def test_a_call_that_cannot_add_among_calls_that_can(field, x, odd, monkeypatch):
    ys, twin, active = [field(x * 0.9**index) for index in range(3)], Twin(field), []
    for index, y in enumerate(ys):
        y.register_hook(lambda cotangent, index=index: active.append(index))
    monkeypatch.setattr(internals, "may_carry_tangents", lambda: active[-1:] == [odd])
    expected = sum(twin(x * 0.9**index) for index in range(3))
    assert_close(backward(sum(ys).sin().sum(), field), backward(expected.sin().sum(), twin))


def test_derivatives_of_the_total(field, x):
    def derivatives(module):
        (first,) = grad(sum(terms(module, x)), module.params, create_graph=True)
        return first, *grad(first.square().sum(), (x, module.params))

    def tangent(module):
        with forward_ad.dual_level():
            (dual,) = grad(sum(terms(module, forward_ad.make_dual(x, x.detach()))), module.params)
            return forward_ad.unpack_dual(dual).tangent

    def transformed(module):
        loss, seeds = sum(terms(module, x)), torch.tensor([1.0, -2.0]).to(x)
        mapped = func.vmap(lambda seed: grad(loss, module.params, seed, retain_graph=True)[0])(seeds)
        return mapped, func.grad(lambda params: sum(terms(lambda z: module(z, params), x)))(module.params)

    for compute in derivatives, tangent, transformed:
        assert_matches_twin(field, compute)


def test_hooks_on_the_parameters_run_once_and_see_the_total(field, x, made):
    def seen(module):
        seen = []
        module.params.register_hook(lambda gradient: (seen.append(gradient), gradient * 2)[1])
        module.params.register_post_accumulate_grad_hook(lambda params: seen.append(params.grad.clone()))
        for _ in range(2):
            sum(terms(module, x)).backward()
        assert len(seen) == 4
        return seen

    assert_matches_twin(field, seen)
    assert len(made) == 2


@pytest.mark.parametrize("hooked", range(3))
def test_a_hook_on_a_calls_node_gets_that_calls_gradient(field, x, hooked):
    ys, twin = [field(x * 0.9**index) for index in range(3)], Twin(field)
    ys[hooked].grad_fn.register_hook(lambda gradients, _: (gradients[0], 5 * gradients[1], *gradients[2:]))
    expected = sum(twin(x * 0.9**index).sum() * (5 if index == hooked else 1) for index in range(3))
    assert_close(backward(sum(ys).sum(), field), backward(expected, twin))


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpoints_between_plain_calls(field, x, made, reentrant):
    def gradient(module):
        before = sum(terms(module, x, 2))
        inner = checkpoint(lambda z: sum(terms(module, z)), x * 0.8, use_reentrant=reentrant)
        return backward(before + inner + sum(terms(module, x * 0.7, 2)), module)

    assert_matches_twin(field, gradient)
    assert len(made) == 1 + reentrant


def test_a_failed_pass_leaves_nothing_behind(field, x, made):
    parts, twin = terms(field, x), Twin(field)
    failing = parts[1].register_hook(lambda cotangent: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        sum(parts).backward(retain_graph=True)
    failing.remove()
    assert field.params.grad is None
    assert_close(backward(sum(parts), field), backward(sum(terms(twin, x)), twin))
    gc.collect()
    assert len(made) == 2 and made[0][1]() is None


def test_threads_whose_passes_over_one_graph_overlap(field, x):
    parts, twin, found, meeting = terms(field, x), Twin(field), {}, threading.Barrier(2, timeout=60)
    parts[1].register_hook(lambda cotangent: (meeting.wait(), None)[1])

    def work(factor):
        with torch.autograd.set_multithreading_enabled(False):
            (found[factor],) = grad(factor * sum(parts), field.params, retain_graph=True)

    threads = [threading.Thread(target=work, args=(factor,)) for factor in (1, -3)]
    [thread.start() for thread in threads]
    [thread.join() for thread in threads]
    expected = backward(sum(terms(twin, x)), twin)
    assert_close([found[1], found[-3]], [expected, -3 * expected])


@pytest.mark.parametrize("spoiled", range(3))
def test_a_cotangent_that_is_not_finite_reaches_the_total(field, x, spoiled):
    loss = sum(term * (torch.inf if index == spoiled else 1) for index, term in enumerate(terms(field, x)))
    assert not backward(loss, field).isfinite().all()


def test_a_call_that_never_comes_is_an_error(field, x, monkeypatch):
    a, b, _unused = terms(field, x)
    monkeypatch.setattr(internals, "will_surely_run", lambda node: True)
    with pytest.raises(RuntimeError, match="incomplete"):
        (a + b).backward()


def test_a_backward_pass_within_a_compiled_function(field, x):
    def step(module):
        loss = sum(terms(module, x))
        loss.backward()
        return module.params.grad

    assert_close(torch.compile(step, backend="eager")(field), step(Twin(field)))


def test_calls_are_forgotten(field, x):
    gc.collect()
    before, kept = len(totals._streams), sum(terms(field, x))
    terms(field, x)
    kept.backward()
    del kept
    gc.collect()
    assert len(totals._streams) <= before


@pytest.mark.gpu
@pytest.mark.filterwarnings("ignore:The AccumulateGrad node's stream")
def test_each_stream_has_a_total_of_its_own(cuda, made):
    field, x, side = smooth_field(cuda), points(999, device=cuda).double(), torch.cuda.Stream()
    twin = Twin(field)
    for _ in range(2):  # The first round compiles, which would outlast the sleep.
        parts = terms(field, x, 2)
        side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side):
            parts += terms(field, x * 0.8, 2)
        parts[-1].register_hook(lambda cotangent: torch.cuda._sleep(10**8))
        torch.cuda.current_stream().wait_stream(side)
        found = backward(sum(parts), field)
    assert_close(found, backward(sum(terms(twin, x, 2) + terms(twin, x * 0.8, 2)), twin))
    assert len(made) == 4
