"""A field as CUDA text that users put before their own kernels. `kernels_cu/fields/device_function` has the logic."""

from __future__ import annotations

import re
from dataclasses import replace

from cupynn.common import checks
from cupynn.fields.cuda.encoding.source import encoding_source
from cupynn.fields.cuda.source import FieldSource
from cupynn.fields.cuda.variant import Variant
from cupynn.fields.request import Request
from cupynn.fields.spec.model import Model, Network, Precision
from cupynn.runtime.dry_run import typical_limits
from cupynn.runtime.embedding import PREFIX, embedded
from cupynn.runtime.kernel import c_type

# A thread keeps these in local memory, which the driver reserves for every thread that the card can hold.
MOST_THREAD_VALUES = 8192
# Unrolling more reads of tables than this takes seconds to compile, and outgrows the instruction cache.
MOST_UNROLLED_CORNERS = 256

_NAME = re.compile(r"[A-Za-z][A-Za-z0-9]*(_[A-Za-z0-9]+)*")  # C++ reserves names with two underscores in a row.

_USAGE = """\
// A cupynn field, for any single thread to call. It reads {D} values at x, and writes {O} at y.
//
//   void {name}({leading}, const {real}* x, {real}* y);
//   void {name}_and_grad({leading}, const {real}* x, {real}* y, {real}* grad, int output = 0);
//
// The second also writes the gradient of y[output] in x, which is {D} values, at grad.
//
// Pass to your kernel, at each launch:
//   params: cupy.from_dlpack(field.params), or of field.params.detach() for a PyTorch module.
//           That is {n_params} values of {dtype}, at an address that is a multiple of 16.
{max_level}//
// For example, with this text as `source`:
//
//   code = source + '''
//   extern "C" __global__ void evaluate({leading}, const {real}* x, {real}* y, long long n) {{
//       long long i = blockIdx.x * 128LL + threadIdx.x;
//       if (i < n) {name}({passed}, x + {D} * i, y + {O} * i);
//   }}'''
//   kernel = cupy.RawModule(code=code).get_function("evaluate")
//   kernel((n // 128 + 1,), (128,), ({launched}, x, y, n))
"""

_MAX_LEVEL = """\
//   max_level: cupy.{dtype}(field.max_level). CuPy does not convert a Python number to the parameter's type.
"""

_FUNCTIONS = """\
__device__ __forceinline__ void {name}({leading}, const {real}* x, {real}* y) {{
    {namespace}::value(params, {levels}, x, y);
}}

__device__ __forceinline__ void {name}_and_grad(
    {leading}, const {real}* x, {real}* y, {real}* grad, int output = 0) {{
    {namespace}::value_and_grad(params, {levels}, x, y, grad, output);
}}

// The compiler's messages count the lines of what follows from 1.
#line 1 "after {name}"
"""


def device_function(model: Model, name: str, hardware: str | None = None) -> str:
    """It depends only on the config. `hardware` replaces the text of the hardware header."""
    if not (isinstance(name, str) and _NAME.fullmatch(name)):
        raise checks.refusal("name", "ASCII letters and digits from a letter on, with single underscores between", name)
    _check_size(model)
    namespace, real, has_levels = f"{PREFIX}field_{name}", c_type(model.dtype), bool(model.n_levels)
    words = {
        "name": name,
        "namespace": namespace,
        "real": real,
        "dtype": model.dtype,
        "D": model.n_inputs,
        "O": model.n_outputs,
        "n_params": model.n_params,
        "leading": f"const {real}* params" + f", {real} max_level" * has_levels,
        "passed": "params" + ", max_level" * has_levels,
        "launched": "cupy.from_dlpack(field.params)" + f", cupy.{model.dtype}(field.max_level)" * has_levels,
        "levels": "max_level" if has_levels else 0,
        "max_level": _MAX_LEVEL.format(dtype=model.dtype) * has_levels,
    }
    body = embedded(namespace, "fields/device_function/field.cuh", _generated(model), hardware)
    return f"{_USAGE.format(**words)}\n{body}\n{_FUNCTIONS.format(**words)}"


def _check_size(model: Model) -> None:
    neurons = sum(layer.n_out for layer in model.network.layers) if model.network else 0
    count = model.n_inputs + model.encoding.width + neurons
    if count > MOST_THREAD_VALUES:
        raise ValueError(
            f"a device function may have at most {MOST_THREAD_VALUES:,} inputs, features and neurons together, since "
            f"one thread holds them all, got {count:,}; call the field on a batch of points instead"
        )


def _generated(model: Model) -> str:
    precision: Precision = "float64" if model.dtype == "float64" else "float32"
    # A point's levels are unrolled. With a max_level for each row, they have one copy of their code instead of two.
    request = Request(replace(model, precision=precision), y=(0,), levels_by_row=True)
    variant = Variant(request, typical_limits(75))  # Any card will do.
    source = encoding_source(variant, lanes=1, has_network=True, reads_g=False, adds_to_tables=False)
    source.alias(Encoding=model.encoding.cuda_type(source))
    corners = sum(encoding.corners * len(encoding.tables) for encoding in model.trainable)
    source.define(N_OUTPUTS=model.n_outputs, SLICES=max(model.n_levels, 1) if corners <= MOST_UNROLLED_CORNERS else 1)
    if model.network:
        _add_network(source, model.network)
    else:
        source.include("fields/device_function/no_network.cuh")
    return "\n".join(source.lines)


def _add_network(source: FieldSource, network: Network) -> None:
    source.layers("LAYERS", network.layers)
    # Templates read this table, which they cannot do in constant memory.
    source.lines[-1] = source.lines[-1].replace("CONSTANT", "constexpr")
    source.define(N_LAYERS=len(network.layers))
    source.activation("Activation", network.activation)
    source.activation("OutputActivation", network.output_activation)
    source.include("fields/device_function/network.cuh")
