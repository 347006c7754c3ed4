"""A network's speed has no cliff in the number of its inputs, because each width takes the same kernels."""

import numpy as np
import pytest

import cupynn as cn
from tests.host.device import HostGpu


def kernels_of_a_step(n_inputs):
    gpu, files = HostGpu(), []
    gpu.launch_all = lambda launches: files.extend(launch.kernel.file for launch in launches)
    field, x = cn.Field(n_inputs, 1, None, cn.MLP(64, 2), device=gpu), np.zeros((1000, n_inputs), np.float32)
    cn.Trainer(field, "L2").step(x, field(x))
    return [file for file in files if file.startswith("fields/")]


@pytest.mark.parametrize("n_inputs", [17, 32, 64, 128, 256])
def test_more_than_16_inputs_stay_on_the_fused_path(n_inputs):
    files = kernels_of_a_step(n_inputs)
    assert files == kernels_of_a_step(16) and files.count("fields/mlp/fused/network.cu") == 2
