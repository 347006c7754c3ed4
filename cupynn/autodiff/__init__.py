"""Arrays, their operations and the tape. Programs use these names from `cupynn`."""

from math import e, inf, nan, pi

from numpy import bool_ as bool
from numpy import float16, float32, float64, int8, int16, int32, int64, uint8, uint16, uint32, uint64

from cupynn.autodiff import inspection as _inspection
from cupynn.autodiff import linalg
from cupynn.autodiff import methods as _methods  # noqa: F401 (it gives Array its operators)
from cupynn.autodiff.array import Array
from cupynn.autodiff.batching import vmap
from cupynn.autodiff.capture.jit import jit
from cupynn.autodiff.custom import custom_vjp
from cupynn.autodiff.derived.arranging import (
    array,
    array_split,
    atleast_1d,
    atleast_2d,
    broadcast_arrays,
    column_stack,
    copy,
    hstack,
    pad,
    ravel,
    repeat,
    roll,
    split,
    swapaxes,
    tile,
    transpose,
    vstack,
)
from cupynn.autodiff.derived.diagonals import diag, diagonal, trace, tril, triu
from cupynn.autodiff.derived.numerics import (
    allclose,
    array_equal,
    conj,
    deg2rad,
    isclose,
    logsumexp,
    nan_to_num,
    rad2deg,
    real,
    softmax,
)
from cupynn.autodiff.derived.scans import cumprod, cumsum, cumulative_prod, cumulative_sum, diff
from cupynn.autodiff.derived.sets import (
    argwhere,
    count_nonzero,
    unique,
    unique_all,
    unique_counts,
    unique_inverse,
    unique_values,
)
from cupynn.autodiff.derived.sorting import argsort, interp, median, percentile, quantile, searchsorted, sort
from cupynn.autodiff.inspection import can_cast, finfo, iinfo, isdtype, result_type
from cupynn.autodiff.jacobians import hessian, jacobian
from cupynn.autodiff.linalg.einsum import einsum
from cupynn.autodiff.linalg.products import cross, dot, matmul, outer, tensordot, vecdot
from cupynn.autodiff.ops import random
from cupynn.autodiff.ops.conversion import asarray, astype, from_dlpack
from cupynn.autodiff.ops.creation import (
    arange,
    empty,
    empty_like,
    eye,
    full,
    full_like,
    linspace,
    ones,
    ones_like,
    zeros,
    zeros_like,
)
from cupynn.autodiff.ops.elementwise import (
    abs,
    acos,
    acosh,
    add,
    asin,
    asinh,
    atan,
    atan2,
    atanh,
    bitwise_and,
    bitwise_invert,
    bitwise_left_shift,
    bitwise_or,
    bitwise_right_shift,
    bitwise_xor,
    cbrt,
    ceil,
    clip,
    copysign,
    cos,
    cosh,
    divide,
    equal,
    erf,
    exp,
    exp2,
    expm1,
    floor,
    floor_divide,
    greater,
    greater_equal,
    hypot,
    isfinite,
    isinf,
    isnan,
    less,
    less_equal,
    log,
    log1p,
    log2,
    log10,
    logaddexp,
    logical_and,
    logical_not,
    logical_or,
    logical_xor,
    maximum,
    minimum,
    multiply,
    negative,
    nextafter,
    not_equal,
    positive,
    pow,
    reciprocal,
    relu,
    remainder,
    round,
    sigmoid,
    sign,
    signbit,
    sin,
    sinh,
    softplus,
    sqrt,
    square,
    subtract,
    tan,
    tanh,
    trunc,
    where,
)
from cupynn.autodiff.ops.indexing import take, take_along_axis
from cupynn.autodiff.ops.ordering import nonzero
from cupynn.autodiff.ops.reductions import all, any, argmax, argmin, max, mean, min, prod, std, sum, var
from cupynn.autodiff.ops.shapes import (
    broadcast_to,
    concat,
    expand_dims,
    flip,
    matrix_transpose,
    meshgrid,
    moveaxis,
    permute_dims,
    reshape,
    squeeze,
    stack,
    unstack,
)
from cupynn.autodiff.transforms import grad, jvp, stop_gradient, value_and_grad, vjp

__array_api_version__, __array_namespace_info__ = _inspection.API_VERSION, _inspection.NamespaceInfo
newaxis = None

# NumPy's spellings.
absolute, concatenate, mod, power = abs, concat, remainder, pow
arccos, arcsin, arctan, arctan2, arccosh, arcsinh, arctanh = acos, asin, atan, atan2, acosh, asinh, atanh

__all__ = [
    "Array", "abs", "absolute", "acos", "acosh", "add", "all", "allclose", "any", "arange", "arccos", "arccosh",
    "arcsin", "arcsinh", "arctan", "arctan2", "arctanh", "argmax", "argmin", "argsort", "argwhere", "array",
    "array_equal", "array_split", "asarray", "asin", "asinh", "astype", "atan", "atan2", "atanh", "atleast_1d",
    "atleast_2d", "bitwise_and", "bitwise_invert", "bitwise_left_shift", "bitwise_or", "bitwise_right_shift",
    "bitwise_xor", "bool", "broadcast_arrays", "broadcast_to", "can_cast", "cbrt", "ceil", "clip", "column_stack",
    "concat", "concatenate", "conj", "copy", "copysign", "cos", "cosh", "count_nonzero", "cross", "cumprod", "cumsum",
    "cumulative_prod", "cumulative_sum", "custom_vjp", "deg2rad", "diag", "diagonal", "diff", "divide", "dot", "e",
    "einsum", "empty", "empty_like", "equal", "erf", "exp", "exp2", "expand_dims", "expm1", "eye", "finfo", "flip",
    "float16", "float32", "float64", "floor", "floor_divide", "from_dlpack", "full", "full_like", "grad", "greater",
    "greater_equal", "hessian", "hstack", "hypot", "iinfo", "inf", "int16", "int32", "int64", "int8", "interp",
    "isclose", "isdtype", "isfinite", "isinf", "isnan", "jacobian", "jit", "jvp", "less", "less_equal", "linalg",
    "linspace", "log", "log10", "log1p", "log2", "logaddexp", "logical_and", "logical_not", "logical_or", "logical_xor",
    "logsumexp", "matmul", "matrix_transpose", "max", "maximum", "mean", "median", "meshgrid", "min", "minimum", "mod",
    "moveaxis", "multiply", "nan", "nan_to_num", "negative", "newaxis", "nextafter", "nonzero", "not_equal", "ones",
    "ones_like", "outer", "pad", "percentile", "permute_dims", "pi", "positive", "pow", "power", "prod", "quantile",
    "rad2deg", "random", "ravel", "real", "reciprocal", "relu", "remainder", "repeat", "reshape", "result_type", "roll",
    "round", "searchsorted", "sigmoid", "sign", "signbit", "sin", "sinh", "softmax", "softplus", "sort", "split",
    "sqrt", "square", "squeeze", "stack", "std", "stop_gradient", "subtract", "sum", "swapaxes", "take",
    "take_along_axis", "tan", "tanh", "tensordot", "tile", "trace", "transpose", "tril", "triu", "trunc", "uint16",
    "uint32", "uint64", "uint8", "unique", "unique_all", "unique_counts", "unique_inverse", "unique_values", "unstack",
    "value_and_grad", "var", "vecdot", "vjp", "vmap", "vstack", "where", "zeros", "zeros_like",
]  # fmt: skip
