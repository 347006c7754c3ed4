import gc
import weakref
from collections import OrderedDict, namedtuple
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import cupynn as cn
from cupynn.autodiff.ops.inplace import assign
from cupynn.autodiff.tape import Operation, TraceError, bind
from cupynn.autodiff.transforms import accumulate_gradients
from tests.autodiff.checks import assert_same, normal

Pair = namedtuple("Pair", "first second")


def host(values):
    return cn.asarray(values, "float64", "cpu")


def by_reverse(function):
    return cn.grad(function)


def by_forward(function):
    return lambda x: cn.jvp(function, (x,), (1.0,))[1]


@pytest.mark.parametrize("outer", [by_reverse, by_forward])
@pytest.mark.parametrize("inner", [by_reverse, by_forward])
def test_nested_derivatives_are_not_confused(outer, inner):
    assert float(outer(lambda x: x * inner(lambda y: x + y)(x))(host(3.0))) == 1
    assert float(outer(lambda x: x * inner(lambda y: x * y)(host(2.0)))(host(3.0))) == 6
    assert float(outer(lambda x: x * inner(lambda y: x * x)(x))(host(3.0))) == 0


def test_sixth_order():
    function = cn.sin
    for derivative in [by_reverse, by_forward] * 3:
        function = derivative(function)
    assert float(function(host(0.7))) == pytest.approx(-np.sin(0.7), rel=1e-14)


def test_trees():
    def loss(tree, scale):
        return scale * cn.sum(tree["pair"].first * tree["list"][0]["x"]) + tree["pair"].second

    tree = {"pair": Pair(host([1, 2]), 5.0), "list": [OrderedDict(x=np.array([3.0, 4.0])), None], "idle": (host(1),)}
    gradient = cn.grad(loss)(tree, scale=2)
    assert type(gradient["pair"]) is Pair and type(gradient["list"][0]) is OrderedDict and gradient["list"][1] is None
    assert_same(gradient["pair"].first, [6.0, 8.0])
    assert_same(gradient["pair"].second, np.float32(1))
    assert_same(gradient["list"][0]["x"], [2.0, 4.0])
    assert_same(gradient["idle"][0], 0.0)


def test_argnums_and_aux():
    def function(a, label, b):
        return a * b * b, {"label": label, "product": a * b}

    (value, aux), (db, da) = cn.value_and_grad(function, (-1, 0), has_aux=True)(host(2), "hello", host(3))
    assert (float(value), float(da), float(db), aux["label"], float(aux["product"])) == (18, 9, 12, "hello", 6)
    outer = cn.grad(lambda a: cn.grad(function, 2, has_aux=True)(a, None, host(3))[1]["product"])
    assert float(outer(host(2))) == 3


def test_vjp_and_jvp_over_trees():
    def function(a, b):
        return {"product": a * b, "same": (a, a), "count": cn.sum(a > 0)}

    _, pull = cn.vjp(function, host([1, 2]), host(3))
    for _ in range(2):
        da, db = pull({"same": ([1.0, 1.0], None), "count": None, "product": np.array([1.0, 10.0])})
        assert_same(da, [4.0, 31.0])
        assert_same(db, 21.0)
    _, tangent = cn.jvp(function, (host([1, 2]), host(3)), (None, 2.0))
    assert_same(tangent["product"], [2.0, 4.0])
    assert_same(tangent["same"][0], [0.0, 0.0])


def test_a_pullback_is_differentiable_later_and_in_another_thread():
    _, pull = cn.vjp(cn.sin, host(0.5))
    with ThreadPoolExecutor(1) as pool:
        gradient = cn.grad(lambda g: pool.submit(pull, g * g).result()[0])(host(3))
    assert float(gradient) == pytest.approx(6 * np.cos(0.5))


def test_stop_gradient():
    def function(x):
        return x * cn.stop_gradient({"x": x})["x"] * float(cn.stop_gradient(x)) * x

    assert float(cn.grad(cn.grad(function))(host(3))) == 18


def test_control_flow_and_printing_see_values():
    def function(x):
        assert "traced" in repr(x) and f"{x:.1f}" == "2.0"
        return x * x if x > 1 else x

    assert float(cn.grad(function)(host(2))) == 4


@pytest.mark.parametrize(
    "leak",
    [
        float,
        np.asarray,
        np.sin,
        np.from_dlpack,
        cn.Array.numpy,
        cn.Array.item,
        cn.Array.__reduce__,
        lambda x: np.array([x, x]),
        lambda x: cn.softplus(x, beta=x),
        lambda x: assign(cn.zeros_like(x), x),
        lambda x: x.__setitem__(..., 1.0),
    ],
)
def test_leaving_the_tape_raises(leak):
    with pytest.raises(TraceError, match="stop_gradient"):
        cn.grad(leak)(host(1))


def test_an_escaped_array_raises():
    kept = []
    cn.grad(lambda x: kept.append(2 * x) or x)(host(1))
    for use in (lambda x: x + 1, float, cn.grad(cn.sin), lambda x: cn.grad(lambda y: x)(host(1))):
        with pytest.raises(TraceError, match="escaped"):
            use(kept[0])
    assert float(cn.stop_gradient(kept[0])) == 2


def test_lists_of_traced_arrays_keep_their_gradient():
    assert float(cn.grad(lambda x: cn.sum(cn.asarray([[x, 1.0], [2 * x, x]])))(host(1))) == 4


def test_overwriting_a_saved_value_raises():
    weights = host([1, 2])
    _, pull = cn.vjp(lambda x: x * weights, host([3, 4]))
    weights.reshape(2, 1)[0] = 5
    with pytest.raises(TraceError, match="overwritten"):
        pull([1.0, 1.0])


@pytest.mark.parametrize(
    ("action", "error", "message"),
    [
        (lambda x: cn.grad(cn.sin)(x), TypeError, r"one float scalar, got float64 of shape \(2,\)"),
        (lambda x: cn.grad(lambda x: None)(x), TypeError, "one float scalar, got NoneType"),
        (lambda x: cn.grad(cn.sum)(x.astype(int)), TypeError, "floats, got an array of int64"),
        (lambda x: cn.grad(cn.sum, 1)(x), TypeError, "argnums is 1"),
        (lambda x: cn.grad(cn.sum, has_aux=True)(x), TypeError, "pair"),
        (lambda x: cn.jvp(cn.sin, x, x), TypeError, "tuples"),
        (lambda x: cn.jvp(cn.sin, (x,), (x[:1],)), ValueError, r"tangent of shape \(2,\), got \(1,\)"),
        (lambda x: cn.jvp(cn.sin, (x,), (x, x)), ValueError, "structure"),
        (lambda x: cn.vjp(cn.sin, x)[1]({"a": x}), ValueError, "structure"),
    ],
)
def test_misuse(action, error, message):
    with pytest.raises(error, match=message):
        action(host([1, 2]))


def test_a_long_tape_needs_no_recursion():
    def function(x):
        for _ in range(5000):
            x = x + 1
        return x

    assert float(cn.grad(function)(host(0))) == 1
    cn.vjp(function, host(0))


class Product(Operation):
    """a b, which reports what its backward pass is asked for."""

    def __init__(self, report):
        self.report = report

    def apply(self, a, b):
        return (a * b,)

    def reverse(self, inputs, outputs, cotangents, wanted):
        self.report(list(wanted))
        return [cotangents[0] * other if want else None for other, want in zip(inputs[::-1], wanted, strict=True)]

    def reverse_into(self, inputs, outputs, cotangents, wanted, sinks):
        self.report("into")
        sinks[0][...] = sinks[0] + cotangents[0] * inputs[1]
        return [None, cotangents[0] * inputs[0]]


def test_only_wanted_gradients_are_computed():
    asked = []

    def function(a, b):
        bind(Product(asked.append), a, a)
        return bind(Product(asked.append), a, b)[0]

    assert float(cn.grad(lambda b: cn.grad(function)(host(2), b))(host(3))) == 1
    assert asked == [[True, False]]


def test_memory_is_freed_early_and_without_the_collector():
    memories, alive = {}, []

    def note(name, array):
        memories[name] = weakref.ref(cn.stop_gradient(array).memory)
        return array

    def report(_=None):
        alive.append({name for name, memory in memories.items() if memory() is not None})

    def function(x):
        y = note("needed late", bind(Product(report), x, x)[0])
        y = note("needed early", cn.exp(note("not needed", 2 * y + 1)))
        return cn.sum(y)

    gc.disable()
    try:
        cn.grad(lambda x: (function(x), report())[0])(host([1, 2]))
        report()
    finally:
        gc.enable()
    assert alive == [{"needed late", "needed early"}, {"needed late"}, set()]


def test_gradients_accumulate_into_sinks(device, mode):
    table, scale, rows = normal(5, 2), normal(2), np.array([4, 0, 4])
    leaves = [cn.asarray(x, device=device) for x in (table, scale, scale)]
    sinks, asked = [cn.ones_like(leaf) for leaf in leaves], []

    def loss(table, scale, idle):
        return cn.sum(table[rows]) + cn.sum(table[1:3]) + cn.sum(bind(Product(asked.append), scale, 3 * scale)[0])

    with mode():
        before = sinks[0] + 1
        value = accumulate_gradients(loss, leaves, sinks)
    assert_same(value, table[rows].sum() + table[1:3].sum() + 3 * scale @ scale, 1e-12)
    assert_same(sinks[0], np.array([[2.0], [2], [2], [1], [3]]).repeat(2, 1))
    assert_same(sinks[1], 1 + 6 * scale, 1e-12)
    assert_same(sinks[2], np.ones(2))
    assert_same(before, np.full((5, 2), 2.0))
    assert asked == ["into"]


def test_gradients_cross_devices(gpu):
    gradient = cn.grad(lambda x: cn.sum(cn.square(x.to_device(gpu))))(host([1, 2]))
    assert gradient.device is host(0).device
    assert_same(gradient, [2.0, 4.0])
