"""NVRTC compiles a spread of specialisations for every supported generation, within each one's shared memory."""

import numpy as np
import pytest

import cupynn as cn
from cupynn.fields import cuda
from cupynn.fields.cuda.paths import PATHS
from cupynn.fields.layout import build_model
from cupynn.fields.numbers import REAL, Algebra
from cupynn.runtime.device import Limits
from tests.fields.cuda.compare import random_operands, training_pass, upload
from tests.host.device import Listener
from tests.host.nvrtc import compile_for

SHARED_KIB = {75: 64, 80: 163, 89: 99, 90: 227, 120: 99}
MOST_SPILLED_BYTES = 512
GRID = cn.HashGrid(n_levels=16, log2_hashmap_size=8)
EVERY_ENCODING = cn.Composite(
    [
        cn.SphericalHarmonics(3, n_dims_to_encode=3),
        cn.Composite(
            [cn.Frequency(2, n_dims_to_encode=1), cn.OneBlob(4, n_dims_to_encode=1)], "Product", n_dims_to_encode=2
        ),
        cn.DenseGrid(n_levels=2, base_resolution=2, per_level_scale=2, interpolation="Cubic", n_dims_to_encode=2),
        cn.TriangleWave(2),
    ]
)
SPREAD = {
    "resident": (build_model(3, 1, GRID, cn.MLP(32, 2, "Softplus", bias=True), "float16"), Algebra(0, 1), "resident"),
    "streamed": (build_model(20, 3, None, cn.MLP(64, 2), "bfloat16"), REAL, "streamed"),
    "walking": (build_model(1000, 3, None, cn.MLP(32, 1), "float16"), REAL, "streamed"),
    "in place": (build_model(200, 3, None, cn.MLP(32, 1), "float32"), REAL, "streamed"),
    "float64": (build_model(8, 2, EVERY_ENCODING, cn.MLP(20, 1, "SiLU", weight_norm=True), "float64"), REAL, "layered"),
    "layered": (build_model(3, 1, None, cn.MLP(256, 2, "Sine", skips=[1]), "float16"), Algebra(3, 0), "layered"),
}


def kernels_of(model, algebra, path, capability, **options):
    queue = Listener(Limits(capability, 100, SHARED_KIB[capability] * 1024, 2**25))
    operands = random_operands(model, algebra, np.random.default_rng(0), 5, **options)
    cuda.run(queue, training_pass(model, algebra), upload(queue, operands), path)
    return dict.fromkeys(queue.launched)


@pytest.mark.parametrize("capability", SHARED_KIB)
@pytest.mark.parametrize("name", SPREAD)
def test_compiles(name, capability):
    pytest.importorskip("cupy")
    for kernel in kernels_of(*SPREAD[name], capability):
        report = compile_for(kernel, capability)
        print(kernel.entry, report)
        assert report.spilled_bytes <= MOST_SPILLED_BYTES, (kernel.entry, report)


@pytest.mark.parametrize("capability", [75, 89])
@pytest.mark.parametrize("precision", ["float16", "float64"])
def test_every_kernel_fits_shared_memory(capability, precision):
    algebras = [REAL, Algebra(0, 1), Algebra(3, 0), Algebra(4, 0), Algebra(0, 3), Algebra(0, 4), Algebra(4, 2)]
    models = [build_model(40, 20, None, cn.MLP(width, 3), precision) for width in (16, 64, 128, 200)]
    models.append(build_model(1000, 20, None, cn.MLP(64, 3), precision))
    for model in models:
        for algebra in algebras:
            for path in PATHS:
                largest = max(kernel.shared_bytes for kernel in kernels_of(model, algebra, path, capability))
                assert largest <= SHARED_KIB[capability] * 1024, (model.network, algebra, path)
