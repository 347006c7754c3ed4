import numpy as np
import pytest

import cupynn as cn
from cupynn.autodiff.lazy.fusion import deferred
from cupynn.autodiff.tape import TraceError
from tests.autodiff.checks import assert_same, check_derivatives, normal


def host(values):
    return cn.asarray(values, "float64", "cpu")


@cn.custom_vjp
def sine_and_cosine(x, frequency):
    """Computed outside the tape."""
    angle = frequency * x.numpy()
    return {"sin": cn.asarray(np.sin(angle), device=x.device), "cos": cn.asarray(np.cos(angle), device=x.device)}


def forward(x, frequency):
    result = sine_and_cosine(x, frequency)
    return result, (result, frequency)


def backward(residuals, g):
    result, frequency = residuals
    return frequency * (g["sin"] * result["cos"] - g["cos"] * result["sin"]), None


sine_and_cosine.defvjp(forward, backward)


def test_it_nests_to_third_order(device):
    check_derivatives(
        lambda x: sine_and_cosine(x * x, 3)["sin"] ** 2, lambda x: (3 * x * x).sin() ** 2, [normal(4)], device
    )


def doubling(backward, forward=None):
    function = cn.custom_vjp(lambda x: 2 * x)
    function.defvjp(forward or (lambda x: (function(x), x)), backward)
    return function


def test_the_rule_replaces_the_body():
    function = doubling(lambda x, g: (7 * g,))
    assert float(function(host(1))) == 2
    assert float(cn.grad(function)(host(1))) == float(cn.jvp(function, (host(1),), (1.0,))[1]) == 7
    assert float(cn.jvp(doubling(lambda x, g: (None,)), (host(1),), (1.0,))[1]) == 0
    assert sine_and_cosine.__name__ == "sine_and_cosine"


def test_two_inputs_with_one_tangent():
    product = cn.custom_vjp(lambda a, b: (a * b, a > b))
    product.defvjp(lambda a, b: (product(a, b), (a, b)), lambda saved, g: (g[0] * saved[1], g[0] * saved[0]))
    assert float(cn.jvp(lambda b: product(host(2), b)[0], (host(3),), (5.0,))[1]) == 10


@pytest.mark.parametrize("opaque", [lambda g: g.numpy(), cn.stop_gradient])
def test_an_opaque_backward_works_once_and_then_raises(opaque):
    function = doubling(lambda x, g: (2 * opaque(g),))
    assert float(cn.grad(function)(host(1))) == 2
    with pytest.raises(TraceError):
        cn.grad(cn.grad(lambda x: function(x) ** 2))(host(1))
    with pytest.raises(TraceError):
        cn.jvp(function, (host(1),), (1.0,))


def test_an_opaque_cotangent_is_noticed_beside_a_traced_residual():
    function = doubling(lambda x, g: (x * cn.stop_gradient(g),))
    with pytest.raises(TraceError, match="does not depend on its cotangent"):
        cn.grad(lambda x: cn.jvp(function, (x,), (1.0,))[1])(host(1))


def test_closing_over_a_traced_array_raises():
    def loss(x):
        return doubling(lambda _, g: (g,), lambda y: (y * x, None))(x)

    with pytest.raises(TraceError, match="not among its positional arguments"):
        cn.grad(loss)(host(1))


@pytest.mark.parametrize(
    ("function", "error", "message"),
    [
        (cn.custom_vjp(cn.sin), TraceError, "call its defvjp"),
        (doubling(lambda x, g: g), TypeError, "tuple of 1 gradient"),
        (doubling(lambda x, g: (g[:1],)), ValueError, r"of shape \(2,\), got \(1,\)"),
        (doubling(lambda x, g: (g,), lambda x: x), TypeError, "pair"),
    ],
)
def test_broken_rules(function, error, message):
    with pytest.raises(error, match=message):
        cn.grad(lambda x: cn.sum(function(x)))(host([1, 2]))


@pytest.mark.gpu
@pytest.mark.parametrize("borrow", ["from_dlpack", "asarray"])
def test_a_users_kernel_in_a_captured_step(gpu, borrow):
    cupy = pytest.importorskip("cupy")
    code = """extern "C" __global__ void cube(const float* x, float* y, long long n) {
        long long i = blockIdx.x * 256LL + threadIdx.x;
        if (i < n) y[i] = x[i] * x[i] * x[i];
    }"""
    kernel, borrow = cupy.RawModule(code=code).get_function("cube"), getattr(cupy, borrow)

    @cn.custom_vjp
    def cube(x):
        y = cn.empty_like(x)
        kernel((x.size // 256 + 1,), (256,), (borrow(x), borrow(y), x.size))
        return y

    cube.defvjp(lambda x: (cube(x), x), lambda x, g: (3 * x * x * g,))
    x = cn.asarray(normal(1001, dtype=np.float32), device=gpu)

    def step():
        with deferred():
            return cn.grad(lambda x: cn.sum(cube(2 * x) ** 2))(x)

    assert_same(step(), 384 * x.numpy() ** 5, 1e-5)
    graph = gpu.capture(step)
    x[...] = x + 1
    graph.replay()
    assert_same(graph.result, 384 * x.numpy() ** 5, 1e-5)
