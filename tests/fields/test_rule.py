"""The derivative rule alone, on the NumPy back end and without a tape."""

import numpy as np
import pytest

from cupynn.fields import dispatch, rule
from cupynn.fields.calculus.numbers import REAL, Algebra
from cupynn.fields.call import MAX_ORDER, Pass
from cupynn.fields.rule import Call
from cupynn.fields.spec.config import MLP, HashGrid
from cupynn.fields.spec.layout import build_model

GRID = HashGrid(n_levels=2, base_resolution=3, log2_hashmap_size=4, interpolation="Cubic", include_input=True)
MODEL = build_model(2, 3, GRID, MLP(5, 2, "Tanh", "Sigmoid", bias=True), "float64")
EVALUATE = Call(Pass(MODEL, REAL, y=(0,)))
PULLBACK = Call(Pass(MODEL, REAL, y=(0,), dx=(0,), dparams=(0,)), g=(0,))
LAPLACE = Call(Pass(MODEL, Algebra(slopes=2), y=(0, 1, 2, 3)), x=(0, 1, 2))
BATCH = 3
SHAPES = {"x": (BATCH, 2), "params": (MODEL.n_params,), "g": (BATCH, 3)}


def run(call, inputs):
    results = dispatch.run(None, call.pass_, call.operands(inputs))
    return [*results.y, *results.dx, *results.dparams]


def draw_inputs(call, rng):
    return [rng.uniform(-0.7, 0.7, shape) for name, shape in SHAPES.items() for _ in getattr(call, name)]


def derive(derivative, inputs, seeds, count):
    if derivative is None:
        return [None] * count
    return derivative.scatter(run(derivative.call, derivative.gather(inputs, seeds)))


def some(rng, count):
    """A random non-empty subset."""
    mask = rng.random(count) < 0.7
    mask[rng.integers(count)] = True
    return tuple(mask.tolist())


def draw_seeds(arrays, present, rng):
    return [rng.normal(size=array.shape) if here else None for array, here in zip(arrays, present, strict=True)]


def inner(left, right):
    return sum(np.vdot(a, b) for a, b in zip(left, right, strict=True) if a is not None and b is not None)


def differences(call, inputs, tangents, step=1e-6):
    moved = [[a if t is None else a + h * t for a, t in zip(inputs, tangents, strict=True)] for h in (step, -step)]
    return [(a - b) / (2 * step) for a, b in zip(run(call, moved[0]), run(call, moved[1]), strict=True)]


@pytest.mark.parametrize("seed", range(12))
@pytest.mark.parametrize("call", [EVALUATE, PULLBACK, LAPLACE], ids=["evaluate", "pullback", "laplace"])
def test_every_derived_call_is_the_derivative_of_the_one_before(call, seed):
    """Walks a random chain of derivatives. At each link, forward matches differences and reverse is its adjoint."""
    rng = np.random.default_rng(seed)
    for _ in range(6):
        if call.pass_.algebra.order == MAX_ORDER:
            break
        inputs = draw_inputs(call, rng)
        outputs = run(call, inputs)
        moving, seeded = some(rng, len(inputs)), some(rng, len(outputs))
        tangents, cotangents = draw_seeds(inputs, moving, rng), draw_seeds(outputs, seeded, rng)
        forward, reverse = rule.forward(call, moving), rule.reverse(call, seeded, moving)
        pushed, pulled = (
            derive(forward, inputs, tangents, len(outputs)),
            derive(reverse, inputs, cotangents, len(inputs)),
        )

        for actual, expected in zip(pushed, differences(call, inputs, tangents), strict=True):
            tolerance = 1e-5 * (1 + np.abs(expected).max())
            np.testing.assert_allclose(0 if actual is None else actual, expected, rtol=0, atol=tolerance)
        assert inner(pulled, tangents) == pytest.approx(inner(pushed, cotangents), rel=1e-9, abs=1e-12)
        assert all(gradient is None for gradient, want in zip(pulled, moving, strict=True) if not want)
        derivative = reverse if rng.random() < 0.7 else forward
        call = derivative.call if derivative else call


def test_only_wanted_gradients_are_asked_for():
    assert rule.reverse(EVALUATE, (True,), (True, False)).call == Call(Pass(MODEL, REAL, dx=(0,)), g=(0,))
    assert rule.reverse(EVALUATE, (True,), (False, True)).call == Call(Pass(MODEL, REAL, dparams=(0,)), g=(0,))


def test_an_eikonal_step_reverses_in_one_pass_over_dual_numbers():
    call = Call(Pass(MODEL, REAL, y=(0,), dx=(0,)), g=(0,))
    derivative = rule.reverse(call, (True, True), (False, True, False))
    assert derivative.call == Call(Pass(MODEL, Algebra(duals=1), dparams=(1,)), x=(0, 1), g=(0, 1))
    assert derivative.gather(["x", "params", "g"], ["c", "u"]) == ["x", "u", "params", "g", "c"]
    assert derivative.scatter(["gradient"]) == [None, "gradient", None]


def test_no_epsilon_is_added_without_need():
    reverse = rule.reverse(PULLBACK, (True, False, False), (True, True, True))
    assert reverse.call.pass_.algebra == REAL and reverse.results == (0, 1, None)
    assert reverse.gather(["x", "params", "g"], ["c", None, None]) == ["x", "params", "c"]
    forward = rule.forward(PULLBACK, (False, False, True))
    assert forward.call.pass_.algebra == REAL and forward.results == (None, 0, 1)


def test_a_call_that_wants_no_gradient_drops_g():
    derivative = rule.reverse(PULLBACK, (True, True, False), (False, False, True))
    assert derivative.call == Call(Pass(MODEL, Algebra(duals=1), y=(1,)), x=(0, 1))


def test_zero_derivatives_need_no_call():
    assert rule.reverse(PULLBACK, (False,) * 3, (True,) * 3) is None
    assert rule.reverse(PULLBACK, (True,) * 3, (False,) * 3) is None
    assert rule.reverse(PULLBACK, (True, False, False), (False, False, True)) is None
    assert rule.forward(EVALUATE, (False, False)) is None


def test_the_output_dtype_is_inherited():
    call = Call(Pass(MODEL, REAL, y=(0,), output_dtype="float16"))
    assert rule.reverse(call, (True,), (True, True)).call.pass_.output_dtype == "float16"


@pytest.mark.parametrize(("call", "steps"), [(EVALUATE, MAX_ORDER + 1), (LAPLACE, MAX_ORDER - 1)])
def test_orders_past_the_limit_are_refused(call, steps):
    def step(call):
        n_inputs = len(call.x + call.params + call.g)
        n_outputs = len(call.pass_.y + call.pass_.dx + call.pass_.dparams)
        return rule.reverse(call, (True,) * n_outputs, (True,) * n_inputs).call

    for _ in range(steps):
        call = step(call)
    with pytest.raises(ValueError, match=f"up to order {MAX_ORDER}"):
        step(call)
