"""The docstrings of the elementwise functions that are made from a row of the table, and so have no `def`."""

from __future__ import annotations

_SUMMARIES = {
    "add": "Computes `x1 + x2` for each element.",
    "subtract": "Computes `x1 - x2` for each element.",
    "multiply": "Computes `x1 * x2` for each element.",
    "divide": "Computes `x1 / x2` for each element.",
    "floor_divide": "Computes `x1 // x2`, the quotient rounded down, for each element. Integers divided by 0 give 0.",
    "remainder": "Computes `x1 % x2` for each element. As in Python, the result has the sign of `x2`.",
    "negative": "Computes `-x` for each element.",
    "square": "Computes `x * x` for each element.",
    "reciprocal": "Computes `1 / x` for each element.",
    "sqrt": "Computes the square root of each element. Its derivative at 0 is infinite.",
    "exp": "Raises e to the power of each element.",
    "expm1": "Computes exp(x) - 1 for each element, accurately even near 0.",
    "log": "Computes the natural logarithm of each element.",
    "log1p": "Computes log(1 + x) for each element, accurately even near 0.",
    "log2": "Computes the base-2 logarithm of each element.",
    "log10": "Computes the base-10 logarithm of each element.",
    "logaddexp": "Computes log(exp(x1) + exp(x2)) for each element, without overflow.",
    "sigmoid": "Computes 1 / (1 + exp(-x)) for each element.",
    "sin": "Computes the sine of each element, an angle in radians.",
    "cos": "Computes the cosine of each element, an angle in radians.",
    "tan": "Computes the tangent of each element, an angle in radians.",
    "asin": "Computes the inverse sine of each element, from -π/2 to π/2. Outside [-1, 1] it is NaN.",
    "acos": "Computes the inverse cosine of each element, from 0 to π. Outside [-1, 1] it is NaN.",
    "atan": "Computes the inverse tangent of each element, from -π/2 to π/2.",
    "atan2": "Computes the angle, from -π to π, of each point whose y is `x1` and whose x is `x2`.",
    "sinh": "Computes the hyperbolic sine of each element.",
    "cosh": "Computes the hyperbolic cosine of each element.",
    "tanh": "Computes the hyperbolic tangent of each element.",
    "asinh": "Computes the inverse hyperbolic sine of each element.",
    "acosh": "Computes the inverse hyperbolic cosine of each element. Below 1 it is NaN.",
    "atanh": "Computes the inverse hyperbolic tangent of each element. Outside [-1, 1] it is NaN.",
    "abs": "Computes the absolute value of each element. Its derivative at 0 is 0.",
    "relu": "Computes max(x, 0) for each element. Its derivative at 0 is 0.",
    "maximum": "Takes the larger of each pair of elements, or NaN if either is. Ties share the gradient equally.",
    "minimum": "Takes the smaller of each pair of elements, or NaN if either is. Ties share the gradient equally.",
    "hypot": "Computes sqrt(x1² + x2²) for each element. Its gradient at (0, 0) is zero.",
    "sign": "Gives -1, 0 or 1 for each element, by its sign. Its derivative is 0.",
    "floor": "Rounds each element down to a whole number, and keeps its dtype. Its derivative is 0.",
    "ceil": "Rounds each element up to a whole number, and keeps its dtype. Its derivative is 0.",
    "trunc": "Rounds each element towards 0 to a whole number, and keeps its dtype. Its derivative is 0.",
    "positive": "Computes `+x`, which copies each element.",
    "cbrt": "Computes the cube root of each element, with its sign.",
    "exp2": "Raises 2 to the power of each element.",
    "erf": "Computes the error function of each element.",
    "copysign": "Gives each element of `x1` the sign of `x2`.",
    "signbit": "Tests whether each element's sign bit is set, as it is for -0.0.",
    "equal": "Tests `x1 == x2` for each element.",
    "not_equal": "Tests `x1 != x2` for each element.",
    "less": "Tests `x1 < x2` for each element.",
    "less_equal": "Tests `x1 <= x2` for each element.",
    "greater": "Tests `x1 > x2` for each element.",
    "greater_equal": "Tests `x1 >= x2` for each element.",
    "logical_and": "Tests whether both of each pair of elements are true, or not zero.",
    "logical_or": "Tests whether at least one of each pair of elements is true, or not zero.",
    "logical_xor": "Tests whether exactly one of each pair of elements is true, or not zero.",
    "logical_not": "Tests whether each element is false, or zero.",
    "isnan": "Tests whether each element is NaN.",
    "isinf": "Tests whether each element is infinite, with either sign.",
    "isfinite": "Tests whether each element is neither infinite nor NaN.",
    "bitwise_and": "Computes `x1 & x2` for each element.",
    "bitwise_or": "Computes `x1 | x2` for each element.",
    "bitwise_xor": "Computes `x1 ^ x2` for each element.",
    "bitwise_invert": "Computes `~x` for each element, which flips every bit of an integer and negates a boolean.",
    "bitwise_left_shift": "Computes `x1 << x2` for each element.",
    "bitwise_right_shift": "Computes `x1 >> x2` for each element.",
}
_DTYPES = {  # By the kinds of dtype that a function takes.
    "biuf": "of any dtype",
    "iuf": "of an integer or float dtype",
    "biu": "of an integer or boolean dtype",
    "iu": "of an integer dtype",
    "f": "of any dtype. Integers and booleans are converted to floats",
}


def elementwise(name: str, n_inputs: int, takes: str, gives_bool: bool) -> str | None:
    """None for a private function."""
    if name not in _SUMMARIES:
        return None
    inputs = "x: An array or a number" if n_inputs == 1 else "x1, x2: Arrays or numbers"
    result = "An array of booleans" if gives_bool else "An array"
    shape = "the shape of `x`" if n_inputs == 1 else "the shape that `x1` and `x2` broadcast to"
    return f"{_SUMMARIES[name]}\n\nArgs:\n    {inputs}, {_DTYPES[takes]}.\n\nReturns:\n    {result} with {shape}.\n"
