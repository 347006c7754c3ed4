"""A field's CUDA text, in a user's kernel: built for the host, compiled by NVRTC, and run by `cupy.RawModule`."""

import io
import re
import struct
from dataclasses import replace

import numpy as np
import pytest

import cupynn as cn
from cupynn.fields.cuda.device_function import device_function
from cupynn.runtime.device import Launch
from cupynn.runtime.kernel import Kernel, c_type
from cupynn.selfcheck.cases import EVERY_ENCODING, GRID
from cupynn.selfcheck.passes import TOLERANCES, random_params, random_points, relative_error
from tests.host.device import HERE, HostGpu
from tests.host.nvrtc import limits_for

ROWS = 96
SPHERE = cn.MLP(32, 2, cn.Softplus(beta=100), bias=True, init="sphere")
PLANES = cn.Composite([cn.Planes((4, 9, 5), 4, n_dims_to_encode=3), cn.Identity(2, -1)])
MANY_CORNERS = cn.HashGrid(n_levels=5, log2_hashmap_size=7, base_resolution=2, interpolation="Cubic")
WHOLE_GRID = replace(GRID, n_dims_to_encode=3, dims_to_encode_begin=0)
WAVES = cn.Composite([cn.Periodic(0.7, 2, n_dims_to_encode=1), cn.Fourier(6, n_dims_to_encode=2), GRID])
CASES = {
    "paired layers": (3, 3, GRID, cn.MLP(64, 2, output_activation="Sigmoid")),
    "sphere": (3, 1, replace(GRID, include_input=True, interpolation="Smoothstep"), SPHERE),
    "weight norm": (4, 5, PLANES, cn.MLP(18, 3, "GELU", bias=True, skips=[2, 3], weight_norm=True), "bfloat16"),
    "odd widths": (2, 3, None, cn.MLP(5, 3, "LeakyReLU", cn.Sine(3), bias=True), "float32"),
    "wide": (3, 2, MANY_CORNERS, cn.MLP(132, 2, "Tanh", skips=[1])),
    "float64": (8, 2, EVERY_ENCODING, cn.MLP(20, 1, "SiLU", bias=True), "float64"),
    "bounds": (6, 2, WAVES, cn.MLP(5, 1, "Tanh"), "float32", ([-1, -2, -3, -0.1, -5, -6], 1.1)),
    "no hidden layer": (9, 2, cn.NRC(2), cn.MLP(16, 0, output_activation="Exponential")),
    "no network": (3, None, cn.Composite([WHOLE_GRID, replace(WHOLE_GRID, interpolation="Nearest")], "Sum"), None),
}

# Names that cupynn's own source has too. A user's macros may come before the text, and the rest on either side.
BEFORE = "#define WIDTH 800\n#define N 3\n#define Real char\nstruct Sample {};\n"
AFTER = """
#if defined(CAPABILITY) || defined(KERNEL) || defined(CONSTANT) || defined(DEVICE) || defined(cupynn_DEVICE)
#error a macro leaked
#endif
static_assert(WIDTH == 800 && sizeof(Real) == 1, "a macro changed");
struct Vector {};
constexpr int BLOCK = 1, THREADS = 2, load = 3, uint32 = 4;
"""

# Every third thread asks for values alone, so a warp diverges. The rows go along y, which a field's own launches use
# for its levels.
ROW = """
    const int i = blockIdx.y * 32 + threadIdx.x;
    if (i % 3 == 0) {name}({leading}, x + {D} * i, y + {O} * i);
    else {name}_and_grad({leading}, x + {D} * i, y + {O} * i, grad + {D} * i, i % ({O} + 2) - 1);
"""
CUDA_KERNEL = """
extern "C" __global__ void
run_{name}(const {real}* params, {real} max_level, const {real}* x, {real}* y, {real}* grad) {{
    {row}
}}
"""
HOST_KERNEL = """
struct Arguments {{ const {real}* params; double max_level; const {real}* x; {real} *y, *grad; }};
KERNEL(rows, Arguments, 1) {{
    const auto [params, max_level, x, y, grad] = args;
    {row}
}}
"""
HOST_PRELUDE = """
#define __device__
#define __forceinline__ inline
using cupynn_Slot = Slot;
using cupynn_TwinOperand = TwinOperand;
"""


def trained(n_inputs, n_outputs, encoding, network, precision="float16", bounds=None, device="cpu"):
    field = cn.Field(n_inputs, n_outputs, encoding, network, precision, bounds=bounds, device=device)
    field.params = random_params(field._model, np.random.default_rng(0))
    return field


def kernel_text(template, field, name="f"):
    leading = "params" if field.max_level is None else "params, max_level"
    row = ROW.format(name=name, leading=leading, D=field.n_input_dims, O=field.n_output_dims)
    return template.format(name=name, real=c_type(field._model.dtype), row=row)


def assert_matches_float64(field, evaluate):
    """`evaluate(x, y, grad)` returns the last two, as ROW fills them."""
    x = random_points(field._model, np.random.default_rng(1), ROWS)
    y, grad = evaluate(x, np.zeros((ROWS, field.n_output_dims), x.dtype), np.zeros_like(x))

    exact = cn.Field._from_config(field._config() | {"precision": "float64"}, "cpu", field.params.numpy())
    exact.max_level = field.max_level
    values, jacobian = (each.numpy() for each in exact.value_and_grad(x, output=None))
    rows = np.flatnonzero(np.arange(ROWS) % 3)
    outputs = rows % (field.n_output_dims + 2) - 1
    exists = (outputs >= 0) & (outputs < field.n_output_dims)
    assert relative_error(y, values) < TOLERANCES[x.dtype.name]
    assert relative_error(grad[rows[exists]], jacobian[rows[exists], outputs[exists]]) < TOLERANCES[x.dtype.name]
    assert np.isnan(grad[rows[~exists]]).all()


def at_each_max_level(field):
    for max_level in [None] if field.max_level is None else [None, 1, 1.25]:
        field.max_level = max_level
        yield


def check_on_host(field, folder):
    text = device_function(field._model, "f", hardware=(HERE / "hardware.h").read_text())
    (folder / "user.cu").write_text(HOST_PRELUDE + text + kernel_text(HOST_KERNEL, field))
    host, kernel = HostGpu(), Kernel(str(folder / "user.cu"), "rows", threads=32)

    def evaluate(*arrays):
        params, x, y, grad = map(host.upload, (field.params.numpy(), *arrays))
        words = host.address(params), field.max_level or 0, *map(host.address, (x, y, grad))
        host.launch_all([Launch(kernel, 1, ROWS // 32, 1, struct.pack("<qd3q", *words))])
        return y, grad

    for _ in at_each_max_level(field):
        assert_matches_float64(field, evaluate)


@pytest.mark.parametrize("case", CASES)
def test_the_host_build_matches_numpy(case, tmp_path):
    check_on_host(trained(*CASES[case]), tmp_path)


def cupy_options():
    from cupynn.runtime import compiler

    return ("--std=c++17",) * (compiler.cupy_version() < (14, 0))


def compiler_log(code, capability):
    """Of the call behind `cupy.RawModule`, with no option but those that ask for a report."""
    limits_for(capability)
    import cupy

    from cupynn.runtime import compiler

    log, report = io.StringIO(), ("--ptxas-options=-v", *["--no-cache"] * (compiler.nvrtc_version() >= (12, 9)))
    with compiler.without_gpu(), compiler._keeping_locale():
        options = cupy_options() + report
        cupy._core.core.compile_with_cache(
            code, options, arch=str(capability), prepend_cupy_headers=False, log_stream=log
        )
    return log.getvalue()


def example_in(text):
    return re.sub(r"(?m)^//", "", re.search(r"(?s)'''(.*?)'''", text)[1])


def test_the_usual_model_compiles_without_spills():
    field = cn.Field(3, 1, cn.HashGrid(log2_hashmap_size=8), cn.MLP(64, 2), device="cpu")
    text = field.device_function("f")
    log = compiler_log(text + example_in(text) + kernel_text(CUDA_KERNEL, field), 90)
    assert set(re.findall(r"(\d+) bytes spill", log)) == {"0"} and "warning" not in log
    assert re.search(r"properties for evaluate\n\D*0 bytes stack frame", log)


def two_fields(device="cpu"):
    fields = {"a": trained(*CASES["float64"], device=device), "b": trained(*CASES["odd widths"], device=device)}
    texts = "".join(field.device_function(name) for name, field in fields.items())
    kernels = "".join(kernel_text(CUDA_KERNEL, field, name) for name, field in fields.items())
    return fields, f"#include <cuda_fp16.h>\n#include <cupy/complex.cuh>\n{BEFORE}{texts}{AFTER}{kernels}"


def test_two_fields_compile_among_a_users_names():
    assert "warning" not in compiler_log(two_fields()[1], 75)


def test_the_text_depends_only_on_the_config():
    field = trained(*CASES["sphere"])
    field.max_level = 1
    text = field.device_function("f")
    assert text == cn.Field(*CASES["sphere"], "float32", device="cpu").device_function("f") and text.isascii()


def test_a_module_gives_the_same_text():
    from cupynn.torch import Field

    module = Field(*CASES["sphere"], device="cpu")
    assert module.device_function("f") == trained(*CASES["sphere"]).device_function("f")
    with pytest.raises(TypeError, match="reads float32 parameters, got torch.float16"):
        module.half().device_function("f")


@pytest.mark.parametrize("name", ["", "2d", "my field", "f\n", "f(){}", "é", "_f", "a__b", None])
def test_a_bad_name_is_refused(name):
    with pytest.raises(ValueError, match="name must be"):
        cn.Field(1, encoding=cn.Identity(), device="cpu").device_function(name)


def test_a_field_too_large_for_a_thread_is_refused():
    with pytest.raises(ValueError, match="at most 8,192 inputs, features and neurons"):
        cn.Field(3, 1, network=cn.MLP(8192, 1), device="cpu").device_function("f")


def raw_module(code):
    import cupy

    return cupy.RawModule(code=code, options=cupy_options())


def check_on_gpu(field, kernel):
    import cupy

    def evaluate(*arrays):
        x, y, grad = map(cupy.asarray, arrays)
        kernel((1, ROWS // 32), (32,), (cupy.from_dlpack(field.params), x.dtype.type(field.max_level or 0), x, y, grad))
        return y.get(), grad.get()

    for _ in at_each_max_level(field):
        assert_matches_float64(field, evaluate)


@pytest.mark.gpu
@pytest.mark.parametrize("case", CASES)
def test_a_raw_module_matches_numpy(case):
    field = trained(*CASES[case], device="cuda")
    check_on_gpu(field, raw_module(field.device_function("f") + kernel_text(CUDA_KERNEL, field)).get_function("run_f"))


@pytest.mark.gpu
def test_the_parameters_may_be_in_shared_memory():
    field = trained(3, 2, GRID, cn.MLP(16, 1), device="cuda")
    copy = f"""{{
    __shared__ __align__(16) float params[{field.n_params}];
    for (int i = threadIdx.x; i < {field.n_params}; i += 32) params[i] = given[i];
    __syncthreads();
"""
    kernel = kernel_text(CUDA_KERNEL, field).replace("* params", "* given", 1).replace("{\n", copy, 1)
    check_on_gpu(field, raw_module(field.device_function("f") + kernel).get_function("run_f"))


@pytest.mark.gpu
def test_two_fields_run_among_a_users_names():
    fields, code = two_fields("cuda")
    module = raw_module(code)
    for name, field in fields.items():
        check_on_gpu(field, module.get_function(f"run_{name}"))


@pytest.mark.gpu
def test_the_example_in_the_text_follows_training():
    import cupy

    field = cn.Field(*CASES["sphere"], "float32", device="cuda")
    text = field.device_function("f")
    kernel, params = raw_module(text + example_in(text)).get_function("evaluate"), cupy.from_dlpack(field.params)
    x, y = cn.random.uniform(size=(1000, 3), device="cuda"), cupy.empty((1000, 1), "float32")
    trainer = cn.Trainer(field, lambda field: cn.mean((field(x) - 1) ** 2), cn.Adam(1e-2))
    for max_level in 1.5, None:
        field.max_level = max_level
        trainer.fit(10, progress=False)
        kernel((8,), (128,), (params, cupy.float32(field.max_level), cupy.from_dlpack(x), y, 1000))
        assert relative_error(y.get(), field(x).numpy()) < TOLERANCES["float32"]


TRACER = """
extern "C" __global__ void __launch_bounds__(512)
trace(const float* params, float max_level, const double* tint_params, float* points, double* tints) {
    float *x = points + 3 * threadIdx.x, distance;
    for (int step = 0; step < 200 && x[2] < 1; ++step) {
        sdf(params, max_level, x, &distance);
        if (fabsf(distance) < 1e-4f) {
            const double at[3] = {x[0], x[1], x[2]};
            return tint(tint_params, at, tints + threadIdx.x);
        }
        x[2] += distance;
    }
}
"""


@pytest.mark.gpu
def test_a_sphere_tracer_calls_two_fields():
    import cupy

    sdf = cn.Field(*CASES["sphere"], "float32", device="cuda")
    tint = trained(3, 1, cn.Frequency(2), cn.MLP(16, 1), "float64", device="cuda")
    kernel = raw_module(sdf.device_function("sdf") + tint.device_function("tint") + TRACER).get_function("trace")
    points = cupy.asarray(np.random.default_rng(0).uniform(0, (1, 1, 0), (512, 3)), "float32")
    tints = cupy.full(512, np.nan)
    kernel(
        (1,),
        (512,),
        (cupy.from_dlpack(sdf.params), cupy.float32(sdf.max_level), cupy.from_dlpack(tint.params), points, tints),
    )
    hit = ~np.isnan(tints.get())
    surface = points.get()[hit]
    assert 0.15 < hit.mean() < 0.45 and abs(sdf(surface).numpy()).max() < 2e-4
    assert relative_error(tints.get()[hit], tint(surface).numpy()[:, 0]) < TOLERANCES["float64"]
