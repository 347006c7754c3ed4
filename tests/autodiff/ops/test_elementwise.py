import operator

import numpy as np
import pytest

import cupynn as cn
from cupynn.autodiff.lazy.fusion import deferred
from tests.autodiff.checks import assert_same, check_derivatives, normal
from tests.older import standard_numpy

SMOOTH = """negative square reciprocal sqrt exp expm1 log log1p log2 log10 sigmoid sin cos tan asin acos atan sinh cosh
    tanh asinh acosh atanh abs relu softplus""".split()
SMOOTH_BINARY = "add subtract multiply divide remainder pow logaddexp atan2 hypot maximum minimum".split()
STEPS = "sign floor ceil trunc round isnan isinf isfinite logical_not".split()
STEPS_BINARY = """floor_divide equal not_equal less less_equal greater greater_equal logical_and logical_or
    logical_xor""".split()
NOT_IN_NUMPY = {
    "sigmoid": lambda x: np.exp(-np.logaddexp(0, -x)),
    "relu": lambda x: np.maximum(x, 0),
    "softplus": lambda x: np.logaddexp(0, x),
}
SPECIAL = np.array([0.0, -0.0, 1, -1, 0.5, -0.5, 2.5, -3.5, 0.3, 7, 700, -700, 1e-30, np.inf, -np.inf, np.nan, -2])


@pytest.mark.parametrize("name", SMOOTH + SMOOTH_BINARY + STEPS + STEPS_BINARY)
def test_values_match_numpy_at_special_points(device, name):
    values = (SPECIAL[:, None], SPECIAL) if name in SMOOTH_BINARY + STEPS_BINARY else (SPECIAL,)
    with np.errstate(all="ignore"):
        expected = (NOT_IN_NUMPY.get(name) or getattr(standard_numpy, name))(*values)
    assert_same(getattr(cn, name)(*[cn.asarray(x, device=device) for x in values]), expected, rtol=1e-12)


@pytest.mark.parametrize("name", SMOOTH + SMOOTH_BINARY)
def test_derivatives_to_third_order(device, name):
    torch = pytest.importorskip("torch")
    values = [np.linspace(0.1, 0.9, 6).reshape(2, 3) + (name == "acosh")]
    if name in ("abs", "relu", "softplus", "atan2", "remainder"):
        values[0] = 4 * values[0] - 2
    if name in SMOOTH_BINARY:
        values.append(np.array([0.35, 0.8, 0.15]))
    theirs = getattr(torch, name, None) or getattr(torch.nn.functional, name)
    check_derivatives(getattr(cn, name), theirs, values, device, nestings=("rrr", "fff", "rfr"))


def test_float32_functions_in_one_kernel(device):
    names = [name for name in SMOOTH if name != "acosh"]
    x = np.linspace(0.1, 0.9, 1001, dtype=np.float32)
    array = cn.asarray(x, device=device)
    with deferred():
        total = sum(getattr(cn, name)(array) for name in names)
    expected = sum((NOT_IN_NUMPY.get(name) or getattr(standard_numpy, name))(x.astype(float)) for name in names)
    assert_same(total, expected.astype(np.float32), rtol=2e-6)


@pytest.mark.parametrize("dtype", [np.int8, np.uint64])
def test_integer_functions(device, dtype):
    info = np.iinfo(dtype)
    a = np.array([info.min, info.max, 0, 1, 2, 7, 64, 100, info.max - 1, *([-1, -7] if info.min else [])], dtype)

    def mixed(xp, x, y):
        floor = cn.floor if xp is cn else np.copy  # An older NumPy's floor gives floats.
        shifts = (x << y) ^ (x >> y) * 3
        return (x // y + 5 * (x % y)) ^ shifts ^ (~x & y | xp.abs(x)) + xp.sign(x) * floor(y) - x ** (y & 7)

    with np.errstate(all="ignore"):
        expected = mixed(np, a[:, None], a).astype(dtype)
    array = cn.asarray(a, device=device)
    with deferred():
        np.testing.assert_array_equal(mixed(cn, array[:, None], array), expected, strict=True)


def test_booleans(device):
    a, b = np.array([False, False, True, True, True]), np.array([False, True, False, True, True])
    x, y = cn.asarray(a, device=device), cn.asarray(b, device=device)
    with deferred():
        assert_same((x + y) ^ (x * y) | ~(x | y), (a + b) ^ (a * b) | ~(a | b))
    with pytest.raises(TypeError, match="subtract is not defined for bool"):
        x - y
    with pytest.raises(TypeError, match="bitwise_and is not defined for float32"):
        x & 1.0


def test_float16_rounds_after_every_operation(device, mode):
    a, b = normal(301, dtype=np.float16), normal(301, seed=1, dtype=np.float16)
    with mode():
        result = (cn.asarray(a, device=device) + 1000) * b
    assert_same(result, (a + np.float16(1000)) * b)


@pytest.mark.parametrize(
    ("left", "right", "result"),
    [
        ("float16", 2.0, "float16"),
        ("float32", 2, "float32"),
        ("float32", np.float64(2), "float64"),
        ("float32", np.ones(1, np.int64), "float64"),
        ("float16", np.ones(1, np.int8), "float16"),
        ("float32", [1.0], "float32"),
        ("uint8", 2, "uint8"),
        ("uint8", np.ones(1, np.int8), "int16"),
        ("int64", 0.5, "float32"),
        ("bool", 2, "int64"),
        ("bool", True, "bool"),
    ],
)
def test_promotion(left, right, result):
    x = cn.ones(1, dtype=left, device="cpu")
    assert (x * right).dtype == (right * x).dtype == result


def test_integers_become_float32_for_float_functions():
    x = cn.arange(1, 4, device="cpu")
    assert_same(x / 2, np.float32([0.5, 1, 1.5]))
    assert cn.sqrt(x).dtype == cn.mean(x).dtype == np.float32
    with pytest.raises(OverflowError):
        cn.ones(1, dtype="uint8", device="cpu") + 300
    with pytest.raises(ValueError, match="negative power"):
        x**-1


@pytest.mark.parametrize("name", "add sub mul truediv floordiv mod pow lt le gt ge eq ne".split())
def test_operators_with_numpy_on_either_side(device, name):
    apply, a, b = getattr(operator, name), np.array([1.0, 2.5, 3.0]), np.array([2.0, 2.5, 0.5])
    for result in (apply(cn.asarray(a, device=device), b), apply(a, cn.asarray(b, device=device))):
        assert result.device is device
        assert_same(result, apply(a, b), rtol=1e-14)


@pytest.mark.parametrize("exponent", [-3, -1, 0, 1, 2, 2.0, 5, 8, 11, 0.5, 1.7])
def test_powers(exponent):
    check_derivatives(lambda x: x**exponent, lambda x: x**exponent, [np.array([0.4, 1.3])], "cpu")


def test_powers_at_zero_and_below(device):
    x = cn.asarray([0.0, -2.0], "float64", device)
    first = cn.grad(lambda x: cn.sum(x**2 + x**0 + x ** np.array([1.0, 3.0])))
    assert_same(first(x), [1.0, 8.0], 1e-14)
    assert_same(cn.grad(lambda x: cn.sum(first(x)))(x), [2.0, -10.0], 1e-14)
    assert_same(cn.grad(lambda y: cn.sum(x[:1] ** y))(x[1:] + 4), [0.0])


@pytest.mark.parametrize(
    ("function", "slopes"),
    [
        (cn.abs, [-1, 0, 1, 1]),
        (cn.relu, [0, 0, 1, 1]),
        (lambda x: cn.clip(x, 0, 1), [0, 1, 1, 0]),
        (lambda x: cn.maximum(x, 0), [0, 0.5, 1, 1]),
        (lambda x: cn.minimum(1, x), [1, 1, 0.5, 0]),
        (lambda x: cn.where(x > 0, 2 * x, 3 * x), [3, 3, 2, 2]),
        (lambda x: cn.hypot(x, 0), [-1, 0, 1, 1]),
        (lambda x: cn.linalg.norm(x[:, None], axis=1), [-1, 0, 1, 1]),
        (lambda x: x - cn.floor(x) + x.astype("int32"), [1, 1, 1, 1]),
    ],
)
def test_kinks(device, function, slopes):
    x = cn.asarray([-1.0, 0.0, 1.0, 2.0], "float64", device)
    first = cn.grad(lambda x: cn.sum(function(x)))
    assert_same(first(x), np.float64(slopes))
    assert_same(cn.jvp(function, (x,), (cn.ones_like(x),))[1], np.float64(slopes))
    assert_same(cn.grad(lambda x: cn.sum(first(x)))(x), np.zeros(4))


def test_clip_and_where_differentiate_every_input():
    values = [normal(4, 5), normal(5, seed=1) - 1.5, normal(4, 1, seed=2) + 2.5]
    check_derivatives(lambda x, a, b: cn.clip(2 * x, a, b) ** 3, lambda x, a, b: (2 * x).clip(a, b) ** 3, values, "cpu")
    check_derivatives(lambda x, a, b: cn.where(x > 0, a, b) ** 3, lambda x, a, b: a.where(x > 0, b) ** 3, values, "cpu")


def test_softplus_is_stable_for_any_beta():
    x = cn.asarray([-1e4, 0.0, 1e4], device="cpu")
    assert_same(cn.softplus(x, beta=100), np.float32([0, np.log(2) / 100, 1e4]), 1e-6)
    assert_same(cn.grad(lambda x: cn.sum(cn.softplus(x, beta=100)))(x), np.float32([0, 0.5, 1]), 1e-6)


def test_gradients_keep_their_arguments_dtypes(device):
    x, y = cn.asarray([1.0, 2.0], "float16", device), cn.asarray([3.0, 4.0], "float64", device)
    dx, dy = cn.grad(lambda x, y: cn.sum(x * y), (0, 1))(x, y)
    assert_same(dx, np.float16([3, 4]))
    assert_same(dy, np.float64([1, 2]))


def test_shapes_that_do_not_broadcast():
    with pytest.raises(ValueError, match=r"\(2, 3\) and \(2,\)"):
        cn.ones((2, 3), device="cpu") + np.ones(2)
