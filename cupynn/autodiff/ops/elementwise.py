"""The elementwise functions. Each is one row: its name, its NumPy twin, its CUDA expression and its derivatives.

A derivative multiplies `g`, and reads the inputs `a`, `b` and `c` and the result `out`, as it needs.
Helpers in the CUDA expressions are in arrays/functions.cuh.
"""

from __future__ import annotations

import builtins
import math
import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from cupynn.autodiff import dtypes
from cupynn.autodiff.array import Array, ArrayLike
from cupynn.autodiff.lazy.expressions import ADD, MAX, MIN, Function
from cupynn.autodiff.ops import conversion, creation, ordering
from cupynn.autodiff.ops.pointwise import ANY, BITS, FLOAT, INTEGER, NUMBER, Pointwise, binary, binary_from, unary
from cupynn.autodiff.tape import bind, detach

Unary = Callable[[ArrayLike], Array]
Binary = Callable[[ArrayLike, ArrayLike], Array]

_LARGEST_MULTIPLIED_POWER = 8

# ---- Arithmetic

add: Binary = binary_from("add", ADD, lambda g: g, lambda g: g, takes=ANY)
subtract: Binary = binary("subtract", np.subtract, "minus({0}, {1})", lambda g: g, lambda g: -g, takes=NUMBER)
multiply: Binary = binary("multiply", np.multiply, "times({0}, {1})", lambda g, b: g * b, lambda g, a: g * a, takes=ANY)
divide: Binary = binary("divide", np.divide, "{0} / {1}", lambda g, b: g / b, lambda g, b, out: -g * (out / b))
negative: Unary = unary("negative", np.negative, "-{0}", lambda g: -g, takes=NUMBER)
positive: Unary = unary("positive", np.positive, "{0}", lambda g: g, takes=NUMBER)
square: Unary = unary("square", np.square, "times({0}, {0})", lambda g, a: g * 2 * a, takes=NUMBER)
reciprocal: Unary = unary("reciprocal", np.reciprocal, "1 / {0}", lambda g, out: -g * square(out))
sqrt: Unary = unary("sqrt", np.sqrt, "sqrt({0})", lambda g, out: g * 0.5 / out)
cbrt: Unary = unary("cbrt", np.cbrt, "cbrt({0})", lambda g, out: g / (3 * square(out)))
floor_divide: Binary = binary("floor_divide", np.floor_divide, "floored({0}, {1}).quotient", takes=NUMBER)
remainder: Binary = binary(
    "remainder", np.remainder, "floored({0}, {1}).remainder", lambda g: g, lambda g, a, b: -g * (a // b), takes=NUMBER
)
_power: Binary = binary(
    "pow",
    np.power,
    "power({0}, {1})",
    lambda g, a, b: g * b * _power(a, where((b == 0) & ~isfinite(1 / a), 1, b - 1)),
    lambda g, a, out: g * out * log(where(a == 0, 1, a)),
    takes=NUMBER,
)

# ---- Exponentials

exp: Unary = unary("exp", np.exp, "exp({0})", lambda g, out: g * out)
expm1: Unary = unary("expm1", np.expm1, "expm1({0})", lambda g, a: g * exp(a))
exp2: Unary = unary("exp2", np.exp2, "exp2({0})", lambda g, out: g * out * math.log(2))
log: Unary = unary("log", np.log, "log({0})", lambda g, a: g / a)
log1p: Unary = unary("log1p", np.log1p, "log1p({0})", lambda g, a: g / (1 + a))
log2: Unary = unary("log2", np.log2, "log2({0})", lambda g, a: g / (a * math.log(2)))
log10: Unary = unary("log10", np.log10, "log10({0})", lambda g, a: g / (a * math.log(10)))
logaddexp: Binary = binary(
    "logaddexp",
    np.logaddexp,
    "log_add_exp({0}, {1})",
    lambda g, a, b: g * sigmoid(a - b),
    lambda g, a, b: g * sigmoid(b - a),
)
sigmoid: Unary = unary(
    "sigmoid", lambda x: 1 / (1 + np.exp(-x)), "1 / (1 + exp(-{0}))", lambda g, out: g * out * (1 - out)
)
erf: Unary = unary("erf", lambda x: _erf(x), "erf({0})", lambda g, a: g * exp(-square(a)) * (2 / math.sqrt(math.pi)))

# ---- Circular and hyperbolic

sin: Unary = unary("sin", np.sin, "sin({0})", lambda g, a: g * cos(a))
cos: Unary = unary("cos", np.cos, "cos({0})", lambda g, a: -g * sin(a))
tan: Unary = unary("tan", np.tan, "tan({0})", lambda g, out: g * (1 + square(out)))
asin: Unary = unary("asin", np.arcsin, "asin({0})", lambda g, a: g / sqrt((1 - a) * (1 + a)))
acos: Unary = unary("acos", np.arccos, "acos({0})", lambda g, a: -g / sqrt((1 - a) * (1 + a)))
atan: Unary = unary("atan", np.arctan, "atan({0})", lambda g, a: g / (1 + square(a)))
atan2: Binary = binary(
    "atan2",
    np.arctan2,
    "atan2({0}, {1})",
    lambda g, a, b: g * ratio(b, square(a) + square(b)),
    lambda g, a, b: -g * ratio(a, square(a) + square(b)),
)
sinh: Unary = unary("sinh", np.sinh, "sinh({0})", lambda g, a: g * cosh(a))
cosh: Unary = unary("cosh", np.cosh, "cosh({0})", lambda g, a: g * sinh(a))
tanh: Unary = unary("tanh", np.tanh, "tanh({0})", lambda g, out: _through_tanh(g, out))
# Networks are made of tanh, so its derivative is one launch and not three.
_through_tanh: Binary = binary(
    "tanh",
    lambda g, y: g * (1 - y * y),
    "times({0}, 1 - times({1}, {1}))",
    lambda g, b: _through_tanh(g, b),
    lambda g, a, b: -2 * g * a * b,
)
asinh: Unary = unary("asinh", np.arcsinh, "asinh({0})", lambda g, a: g / hypot(a, 1))
acosh: Unary = unary("acosh", np.arccosh, "acosh({0})", lambda g, a: g / sqrt((a - 1) * (a + 1)))
atanh: Unary = unary("atanh", np.arctanh, "atanh({0})", lambda g, a: g / ((1 - a) * (1 + a)))

# ---- Functions with kinks

abs: Unary = unary("abs", np.abs, "magnitude({0})", lambda g, a: g * sign(a), takes=ANY)
relu: Unary = unary(
    "relu", lambda x: np.maximum(x, 0), "{0} < 0 ? 0 : {0}", lambda g, out: where(out <= 0, 0, g), takes=NUMBER
)
maximum: Binary = binary_from(
    "maximum", MAX.pair, lambda g, a, b: _share(g, a, b), lambda g, a, b: _share(g, b, a), takes=ANY
)
minimum: Binary = binary_from(
    "minimum", MIN.pair, lambda g, a, b: _share(g, b, a), lambda g, a, b: _share(g, a, b), takes=ANY
)
hypot: Binary = binary(
    "hypot", np.hypot, "hypot({0}, {1})", lambda g, a, out: g * ratio(a, out), lambda g, b, out: g * ratio(b, out)
)
copysign: Binary = binary(
    "copysign", np.copysign, "copysign({0}, {1})", lambda g, a, b: g * sign(a) * copysign(1, b), lambda g: 0 * g
)

# A quotient and a square root that are flat where they would be singular. Lengths are built from them.
ratio: Binary = binary(
    "ratio",
    lambda a, b: np.where(b == 0, 0, a / b),
    "{1} == 0 ? 0 : {0} / {1}",
    lambda g, b: ratio(g, b),
    lambda g, b, out: -g * ratio(out, b),
)
root: Unary = unary("root", np.sqrt, "sqrt({0})", lambda g, out: ratio(g * 0.5, out))

# Unlike maximum and minimum, these give the whole gradient of a tie to their first input.
_at_least: Binary = binary_from(
    "clip", MAX.pair, lambda g, a, b: where(a < b, 0, g), lambda g, a, b: where(a < b, g, 0), takes=NUMBER
)
_at_most: Binary = binary_from(
    "clip", MIN.pair, lambda g, a, b: where(a > b, 0, g), lambda g, a, b: where(a > b, g, 0), takes=NUMBER
)

_select = Pointwise(
    "where",
    Function(np.where, "{0} ? {1} : {2}"),
    [None, lambda g, a: where(a, g, 0), lambda g, a: where(a, 0, g)],
    ANY,
)

# ---- Piecewise constant


def _rounding(name: str, numpy: Callable[..., Any], cuda: str) -> Unary:
    return unary(name, lambda x: numpy(x) if x.dtype.kind == "f" else x.copy(), cuda, takes=NUMBER)


def _test(name: str, numpy: Callable[..., Any], cuda: str) -> Binary:
    return binary(name, numpy, cuda, takes=ANY, gives_bool=True)


sign: Unary = unary("sign", np.sign, "{0} > 0 ? 1 : {0} < 0 ? -1 : {0}", takes=NUMBER)
floor = _rounding("floor", np.floor, "rounded({0}, [](auto x) {{ return floor(x); }})")
ceil = _rounding("ceil", np.ceil, "rounded({0}, [](auto x) {{ return ceil(x); }})")
trunc = _rounding("trunc", np.trunc, "rounded({0}, [](auto x) {{ return trunc(x); }})")
_nearest = _rounding("round", np.rint, "rounded({0}, [](auto x) {{ return rint(x); }})")
_next_after = binary("nextafter", np.nextafter, "nextafter({0}, {1})")
_next_half = Pointwise("nextafter", Function(np.nextafter, "next_half({0}, {1})"), (), FLOAT)

equal = _test("equal", np.equal, "{0} == {1}")
not_equal = _test("not_equal", np.not_equal, "{0} != {1}")
less = _test("less", np.less, "{0} < {1}")
less_equal = _test("less_equal", np.less_equal, "{0} <= {1}")
greater = _test("greater", np.greater, "{0} > {1}")
greater_equal = _test("greater_equal", np.greater_equal, "{0} >= {1}")
logical_and = _test("logical_and", np.logical_and, "{0} && {1}")
logical_or = _test("logical_or", np.logical_or, "{0} || {1}")
logical_xor = _test("logical_xor", np.logical_xor, "!{0} != !{1}")
logical_not: Unary = unary("logical_not", np.logical_not, "!{0}", takes=ANY, gives_bool=True)
isnan: Unary = unary("isnan", np.isnan, "isnan({0})", gives_bool=True)
isinf: Unary = unary("isinf", np.isinf, "isinf({0})", gives_bool=True)
signbit: Unary = unary("signbit", np.signbit, "signbit({0})", gives_bool=True)
isfinite: Unary = unary("isfinite", np.isfinite, "isfinite({0})", gives_bool=True)

bitwise_and: Binary = binary("bitwise_and", np.bitwise_and, "{0} & {1}", takes=BITS)
bitwise_or: Binary = binary("bitwise_or", np.bitwise_or, "{0} | {1}", takes=BITS)
bitwise_xor: Binary = binary("bitwise_xor", np.bitwise_xor, "{0} ^ {1}", takes=BITS)
bitwise_invert: Unary = unary("bitwise_invert", np.invert, "inverted({0})", takes=BITS)
bitwise_left_shift: Binary = binary("bitwise_left_shift", np.left_shift, "shifted_left({0}, {1})", takes=INTEGER)
bitwise_right_shift: Binary = binary("bitwise_right_shift", np.right_shift, "shifted_right({0}, {1})", takes=INTEGER)


def _erf(x: np.ndarray) -> np.ndarray:
    from scipy.special import erf  # SciPy is slow to import.

    return erf(x)


def nextafter(x1: ArrayLike, x2: ArrayLike, /) -> Array:
    """Takes each element to the next float of its dtype. Like rounding, it has the derivative 0.

    Args:
        x1: Where to start.
        x2: Which way to go. It broadcasts with `x1`.

    Returns:
        Floats with the shape that both broadcast to.

    Example:
        >>> float(cn.nextafter(cn.ones(()), 2)) == 1 + 2**-23
        True
    """
    start, goal = conversion.promote((x1, x2), floating=True)
    return _next_half(start, goal) if start.dtype == dtypes.FLOAT16 else _next_after(start, goal)


def round(x: ArrayLike, /, decimals: int = 0) -> Array:
    """Rounds each element to the nearest whole number, and halves to the even one. Its derivative is 0.

    Args:
        x: An array or a number, of an integer or float dtype.
        decimals: How many decimal places to keep. Negative numbers round to tens, hundreds and so on.

    Returns:
        An array with the shape and dtype of `x`.

    Example:
        >>> cn.round(cn.asarray([0.5, 1.5, 126.0]), -1).tolist()
        [0.0, 0.0, 130.0]
    """
    x = conversion.as_array(x)
    if not operator.index(decimals) or (decimals > 0 and x.dtype.kind != "f"):
        return _nearest(x)
    wide, scale = x.astype(dtypes.FLOAT64), 10.0 ** builtins.abs(decimals)
    rounded = _nearest(wide * scale) / scale if decimals > 0 else _nearest(wide / scale) * scale
    return where(isfinite(rounded), rounded, detach(wide)).astype(x.dtype)


def _share(g: Array, winner: Array, loser: Array) -> Array:
    return where(winner < loser, 0, where(winner == loser, g * 0.5, g))


def where(condition: ArrayLike, x1: ArrayLike = None, x2: ArrayLike = None, /) -> Any:
    """Chooses each element from one of two arrays.

    The gradient goes to the chosen array. An infinite slope in the other branch still gives NaN, so keep that branch's
    input in a safe range too.

    Args:
        condition: Booleans. Any other type counts as true where it is not zero.
        x1: The array or number to take where `condition` holds.
        x2: The array or number to take elsewhere.

    Returns:
        An array with the shape that all three broadcast to, and the common dtype of `x1` and `x2`. Without those two,
        it gives `nonzero(condition)`.

    Example:
        >>> x = cn.asarray([-1.0, 2.0])
        >>> cn.where(x > 0, x, 0).numpy().tolist()
        [0.0, 2.0]
    """
    if x1 is None and x2 is None:
        return ordering.nonzero(condition)
    if x1 is None or x2 is None:
        raise ValueError("expected both of x1 and x2, or neither")
    device = conversion.common_device((condition, x1, x2))
    return bind(
        _select, conversion.operand(condition, dtypes.BOOL, device), *conversion.promote((x1, x2), device=device)
    )[0]


def clip(x: ArrayLike, /, min: ArrayLike = None, max: ArrayLike = None) -> Array:
    """Limits each element to a range. The gradient passes to `x` inside that range and on its ends.

    Args:
        x: An array of any shape.
        min: The lower bound: a number, an array that broadcasts with `x`, or None for no bound.
        max: The upper bound, in the same form.

    Returns:
        An array with the shape that `x` and the bounds broadcast to.

    Example:
        >>> cn.clip(cn.asarray([-1.0, 0.5, 2.0]), 0, 1).numpy().tolist()
        [0.0, 0.5, 1.0]
    """
    if min is None and max is None:
        return conversion.copied(conversion.as_array(x))
    x = conversion.as_array(x) if min is None else _at_least(x, min)
    return x if max is None else _at_most(x, max)


def softplus(x: ArrayLike, /, beta: float = 1.0) -> Array:
    """Computes log(1 + exp(beta x)) / beta for each element, without overflow. It is a smooth `relu`.

    Args:
        x: An array of any shape.
        beta: A positive number. The larger it is, the sharper the bend. Note that the default of `cupynn.Softplus`,
            the activation of networks, is 10.

    Returns:
        Floats with the shape of `x`.

    Example:
        >>> round(float(cn.softplus(0.0)), 3)
        0.693
    """
    beta = float(beta)
    if not 0 < beta < math.inf:
        raise ValueError(f"expected a positive, finite beta, got {beta}")
    return logaddexp(x, 0) if beta == 1 else logaddexp(multiply(x, beta), 0) / beta


def pow(x1: ArrayLike, x2: ArrayLike, /) -> Array:
    """Raises each element to a power, as `x1 ** x2` does.

    Args:
        x1: The base, an array or a number.
        x2: The exponent, which broadcasts with `x1`. A whole Python number from -8 to 8 gives multiplications, and 0.5
            a square root. With integers as the base, a negative Python integer raises `ValueError`.

    Returns:
        An array with the shape that both broadcast to.

    Example:
        >>> cn.pow(cn.asarray([2.0, 3.0]), 2).numpy().tolist()
        [4.0, 9.0]
    """
    if x2.__class__ not in (int, float):
        return _power(x1, x2)
    base, _ = conversion.promote((x1, x2))
    if base.dtype.kind != "f" and x2 < 0:
        raise ValueError(f"cannot raise integers to the negative power {x2}; convert them to floats first")
    if x2 == 0.5:
        return sqrt(base)
    if x2 not in range(-_LARGEST_MULTIPLIED_POWER, _LARGEST_MULTIPLIED_POWER + 1):
        return _power(base, x2)
    if x2 == 0:
        return creation.ones_like(base)
    if x2 == 1:
        return conversion.copied(base)
    return _multiplied(base, int(x2)) if x2 > 0 else _multiplied(reciprocal(base), -int(x2))


def _multiplied(base: Array, exponent: int) -> Array:
    if exponent == 1:
        return base
    return _multiplied(base, exponent - 1) * base if exponent % 2 else square(_multiplied(base, exponent // 2))
