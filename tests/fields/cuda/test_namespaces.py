"""A model's constants and types are never global, so one kernel can hold two models."""

import numpy as np

import cupynn as cn
from cupynn.fields import cuda
from cupynn.fields.request import Request
from cupynn.fields.spec.layout import build_model
from cupynn.runtime.device import Launch
from cupynn.runtime.kernel import Kernel, in_namespace
from cupynn.selfcheck.passes import relative_error, run
from tests.fields.cuda.compare import Limited, operands_for

BOTH = """#include "common.cuh"
{first}
{second}
struct Arguments {{ first::Arguments a; second::Arguments b; }};
KERNEL(both, Arguments, 1) {{
    first::run_network(args.a);
    sync_block();
    second::run_network(args.b);
}}
"""


class Held(Limited):
    """Keeps launches back."""

    def launch_all(self, launches):
        self.launched += launches


def test_two_fields_in_one_kernel(gpu, tmp_path):
    queue, calls = Held(gpu), []
    for encoding, network in (cn.Frequency(2), cn.MLP(16, 1, "Tanh")), (None, cn.MLP(32, 2, "GELU", bias=True)):
        request = Request(build_model(3, 2, encoding, network, "float16"), y=(0,))
        operands = operands_for(request.model, request.algebra, 45)
        inputs = gpu.upload(operands.x[0]), gpu.upload(operands.params[0])
        (y,), _ = cuda.plan(request, queue, inputs, False).run(queue, list(map(gpu.address, inputs)))
        calls.append((inputs, y, run(None, request, operands).y[0]))

    first, second = queue.launched
    assert first.kernel.threads == second.kernel.threads
    texts = {
        name: in_namespace(name, "fields/mlp/fused/network.cuh", launch.kernel.generated)
        for name, launch in [("first", first), ("second", second)]
    }
    (tmp_path / "both.cu").write_text(BOTH.format(**texts), encoding="utf-8")
    shared_bytes = max(first.kernel.shared_bytes, second.kernel.shared_bytes)
    kernel = Kernel(str(tmp_path / "both.cu"), "both", "", first.kernel.threads, shared_bytes)
    gpu.launch_all([Launch(kernel, 1, 1, 1, first.parameter + second.parameter)])

    for _, y, expected in calls:
        assert relative_error(np.asarray(gpu.download(y)), expected) < 1e-2
