"""NVRTC compiles a spread of specialisations for every supported generation, within each one's shared memory."""

import itertools
import re

import numpy as np
import pytest

import cupynn as cn
from cupynn.fields.calculus.numbers import REAL, Algebra
from cupynn.fields.cuda.mlp.paths import PATHS
from cupynn.fields.spec.layout import build_model
from cupynn.runtime.dry_run import DryRun, typical_limits
from cupynn.selfcheck.cases import EVERY_ENCODING
from cupynn.selfcheck.passes import random_operands, run, training_pass, upload
from tests.host.nvrtc import compile_for, limits_for, ptx_for_warpgroups

MOST_SPILLED_BYTES = 512
GRID = cn.HashGrid(n_levels=16, log2_hashmap_size=8)
SPREAD = {
    "resident": (build_model(3, 1, GRID, cn.MLP(32, 2, "Softplus", bias=True), "float16"), Algebra(0, 1), "resident"),
    "streamed": (build_model(20, 3, None, cn.MLP(64, 2), "bfloat16"), REAL, "streamed"),
    "walking": (build_model(1000, 3, None, cn.MLP(32, 1), "float16"), REAL, "streamed"),
    "in place": (build_model(200, 3, None, cn.MLP(32, 1), "float32"), REAL, "streamed"),
    "float64": (build_model(8, 2, EVERY_ENCODING, cn.MLP(20, 1, "SiLU", weight_norm=True), "float64"), REAL, "layered"),
    "layered": (build_model(3, 1, None, cn.MLP(256, 2, "Sine", skips=[1]), "float16"), Algebra(3, 0), "layered"),
}


def kernels_of(model, algebra, path, limits):
    queue = DryRun(limits)
    operands = random_operands(model, algebra, np.random.default_rng(0), 5)
    run(queue, training_pass(model, algebra), upload(queue, operands), path)
    return dict.fromkeys(queue.launched)


@pytest.mark.parametrize("capability", [75, 80, 89, 90, 120])
@pytest.mark.parametrize("name", SPREAD)
def test_compiles(name, capability):
    for kernel in kernels_of(*SPREAD[name], limits_for(capability)):
        report = compile_for(kernel, capability)
        print(kernel.entry, report)
        assert report.spilled_bytes <= MOST_SPILLED_BYTES, (kernel.entry, report)


@pytest.mark.parametrize(
    "activation, depth, algebra", [("ReLU", 2, REAL), ("Softplus", 2, Algebra(0, 1)), ("Softplus", 3, Algebra(0, 1))]
)
def test_a_resident_gradient_on_hopper_neither_waits_nor_spills_much(activation, depth, algebra):
    model = build_model(3, 1, GRID, cn.MLP(64, depth, activation, bias=True), "float16")
    (fused,) = [each for each in kernels_of(model, algebra, "resident", limits_for(90)) if "network" in each.entry]
    report = compile_for(fused, 90)
    assert not report.serialises_products and report.spilled_bytes <= MOST_SPILLED_BYTES


@pytest.mark.parametrize("path", ["resident", "streamed"])
def test_every_sum_has_a_value_before_a_warpgroup_adds_to_it(path):
    """Undefined sums would share their registers, which the host build cannot see."""
    limits = limits_for(90)
    if not limits.warpgroups:
        pytest.skip("this NVRTC has no warpgroup products")
    model = build_model(16, 1, None, cn.MLP(128, 1), "float16")
    ptx = [ptx_for_warpgroups(kernel) for kernel in kernels_of(model, REAL, path, limits) if kernel.warpgroups]
    assert ptx
    for text in ptx:
        sums = {name for names in re.findall(r"wgmma\.mma_async\S* \{(.*?)\}", text) for name in names.split(", ")}
        results = re.findall(r"^\s*(?!wgmma)\w+\.\S+\s+(%\w+|\{.*?\}),", text, re.MULTILINE)
        assert sums and sums <= set(re.findall(r"%\w+", " ".join(results)))


def test_a_fourth_derivative_in_float64_compiles_for_turing():
    """Eight parts of four tiles would be all of Turing's shared memory."""
    model = build_model(3, 1, None, cn.MLP(16, 1, "Tanh"), "float64")
    layers = [each for each in kernels_of(model, Algebra(0, 3), "layered", limits_for(75)) if each.entry == "layer"]
    assert compile_for(layers[0], 75).registers


@pytest.mark.parametrize("capability", [75, 89])
@pytest.mark.parametrize("precision", ["float16", "float64"])
def test_every_kernel_fits_shared_memory(capability, precision):
    algebras = [Algebra(slopes, duals) for slopes in (0, 2, 3, 4) for duals in range(3 if slopes else 5)]
    models = [build_model(40, 20, None, cn.MLP(width, 3), precision) for width in (16, 64, 128, 200)]
    models += [build_model(1000, 1, None, cn.MLP(64, 3), precision)]
    limits = typical_limits(capability)
    for model, algebra, path in itertools.product(models, algebras, PATHS):
        for kernel in kernels_of(model, algebra, path, limits):
            least = kernel.entry in ("fused_network", "layer", "weight_gradient")  # A pipeline of no stages takes none.
            assert least <= kernel.shared_bytes <= limits.shared_bytes, (kernel.entry, model.network, algebra, path)
            assert "STAGES = 0" not in kernel.generated
