"""The derivative rule alone, on the NumPy back end and without a tape."""

import numpy as np
import pytest

from cupynn.fields.calculus.numbers import REAL, Algebra
from cupynn.fields.encodings import HashGrid
from cupynn.fields.primitive import FIELD
from cupynn.fields.request import Request
from cupynn.fields.rule import MAX_ORDER
from cupynn.fields.spec.config import MLP
from cupynn.fields.spec.layout import build_model

GRID = HashGrid(n_levels=2, base_resolution=3, log2_hashmap_size=4, interpolation="Cubic", include_input=True)
MODEL = build_model(2, 3, GRID, MLP(5, 2, "Tanh", "Sigmoid", bias=True), "float64")
EVALUATE = Request(MODEL, REAL, y=(0,))
PULLBACK = Request(MODEL, REAL, y=(0,), dx=(0,), dparams=(0,), g=(0,))
LAPLACE = Request(MODEL, Algebra(slopes=2), y=(0, 1, 2, 3), x=(0, 1, 2))
BATCH = 3
SHAPES = {"x": (BATCH, 2), "params": (MODEL.n_params,), "g": (BATCH, 3)}


def run(asked, inputs):
    return FIELD.twin(asked, inputs)[0]


def draw_inputs(asked, rng):
    return [rng.uniform(-0.7, 0.7, shape) for name, shape in SHAPES.items() for _ in getattr(asked, name)]


def derive(derivative, inputs, seeds, count):
    if derivative is None:
        return [None] * count
    return derivative.scatter(run(derivative.request, derivative.gather(inputs, seeds)))


def some(rng, count):
    """A random non-empty subset."""
    mask = rng.random(count) < 0.7
    mask[rng.integers(count)] = True
    return tuple(mask.tolist())


def draw_seeds(arrays, present, rng):
    return [rng.normal(size=array.shape) if here else None for array, here in zip(arrays, present, strict=True)]


def inner(left, right):
    return sum(np.vdot(a, b) for a, b in zip(left, right, strict=True) if a is not None and b is not None)


def differences(asked, inputs, tangents, step=1e-6):
    moved = [[a if t is None else a + h * t for a, t in zip(inputs, tangents, strict=True)] for h in (step, -step)]
    return [(a - b) / (2 * step) for a, b in zip(run(asked, moved[0]), run(asked, moved[1]), strict=True)]


@pytest.mark.parametrize("seed", range(12))
@pytest.mark.parametrize("asked", [EVALUATE, PULLBACK, LAPLACE], ids=["evaluate", "pullback", "laplace"])
def test_every_derived_call_is_the_derivative_of_the_one_before(asked, seed):
    """Walks a random chain of derivatives. At each link, forward matches differences and reverse is its adjoint."""
    rng = np.random.default_rng(seed)
    for _ in range(6):
        if asked.algebra.order == MAX_ORDER:
            break
        inputs = draw_inputs(asked, rng)
        outputs = run(asked, inputs)
        moving, seeded = some(rng, len(inputs)), some(rng, len(outputs))
        tangents, cotangents = draw_seeds(inputs, moving, rng), draw_seeds(outputs, seeded, rng)
        forward, reverse = FIELD.forward(asked, moving), FIELD.reverse(asked, seeded, moving)
        pushed, pulled = (
            derive(forward, inputs, tangents, len(outputs)),
            derive(reverse, inputs, cotangents, len(inputs)),
        )

        for actual, expected in zip(pushed, differences(asked, inputs, tangents), strict=True):
            tolerance = 1e-5 * (1 + np.abs(expected).max())
            np.testing.assert_allclose(0 if actual is None else actual, expected, rtol=0, atol=tolerance)
        assert inner(pulled, tangents) == pytest.approx(inner(pushed, cotangents), rel=1e-9, abs=1e-12)
        assert all(gradient is None for gradient, want in zip(pulled, moving, strict=True) if not want)
        derivative = reverse if rng.random() < 0.7 else forward
        asked = derivative.request if derivative else asked


def test_only_wanted_gradients_are_asked_for():
    assert FIELD.reverse(EVALUATE, (True,), (True, False)).request == Request(MODEL, REAL, dx=(0,), g=(0,))
    assert FIELD.reverse(EVALUATE, (True,), (False, True)).request == Request(MODEL, REAL, dparams=(0,), g=(0,))


def test_an_eikonal_step_reverses_in_one_pass_over_dual_numbers():
    asked = Request(MODEL, REAL, y=(0,), dx=(0,), g=(0,))
    derivative = FIELD.reverse(asked, (True, True), (False, True, False))
    assert derivative.request == Request(MODEL, Algebra(duals=1), dparams=(1,), x=(0, 1), g=(0, 1))
    assert derivative.gather(["x", "params", "g"], ["c", "u"]) == ["x", "u", "params", "g", "c"]
    assert derivative.scatter(["gradient"]) == [None, "gradient", None]


def test_no_epsilon_is_added_without_need():
    reverse = FIELD.reverse(PULLBACK, (True, False, False), (True, True, True))
    assert reverse.request.algebra == REAL and reverse.results == (0, 1, None)
    assert reverse.gather(["x", "params", "g"], ["c", None, None]) == ["x", "params", "c"]
    forward = FIELD.forward(PULLBACK, (False, False, True))
    assert forward.request.algebra == REAL and forward.results == (None, 0, 1)


def test_a_call_that_wants_no_gradient_drops_g():
    derivative = FIELD.reverse(PULLBACK, (True, True, False), (False, False, True))
    assert derivative.request == Request(MODEL, Algebra(duals=1), y=(1,), x=(0, 1))


def test_zero_derivatives_need_no_call():
    assert FIELD.reverse(PULLBACK, (False,) * 3, (True,) * 3) is None
    assert FIELD.reverse(PULLBACK, (True,) * 3, (False,) * 3) is None
    assert FIELD.reverse(PULLBACK, (True, False, False), (False, False, True)) is None
    assert FIELD.forward(EVALUATE, (False, False)) is None


def test_the_output_dtype_is_inherited():
    asked = Request(MODEL, REAL, y=(0,), output_dtype="float16")
    assert FIELD.reverse(asked, (True,), (True, True)).request.output_dtype == "float16"


@pytest.mark.parametrize(("asked", "steps"), [(EVALUATE, MAX_ORDER + 1), (LAPLACE, MAX_ORDER - 1)])
def test_orders_past_the_limit_are_refused(asked, steps):
    def step(asked):
        n_inputs = len(asked.x + asked.params + asked.g)
        n_outputs = len(asked.y + asked.dx + asked.dparams)
        return FIELD.reverse(asked, (True,) * n_outputs, (True,) * n_inputs).request

    for _ in range(steps):
        asked = step(asked)
    with pytest.raises(ValueError, match=f"up to order {MAX_ORDER}"):
        step(asked)
