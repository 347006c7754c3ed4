"""The host twin of the hardware header does what the hardware does."""

from pathlib import Path

import numpy as np
import pytest

from cupynn.runtime.kernel import Kernel, constants
from tests.host.device import HostGpu, older

SOURCE = str(Path(__file__).with_name("operations.cu"))
INPUTS = np.random.default_rng(0).normal(size=(128, 16)).astype(np.float32)


def results(device):
    outputs = [device.zeros(shape, np.float32) for shape in [(64, 128), (120, 128), (6,)]]
    inputs = device.upload(INPUTS)
    warpgroups = device.limits.warpgroups
    kernel = Kernel(SOURCE, "operations", constants(WARPGROUPS=warpgroups), 128, 2048, warpgroups)
    exact, approximate, sums = map(device.address, outputs)
    device.launch(kernel, 1, inputs=device.address(inputs), exact=exact, approximate=approximate, sums=sums)
    return list(map(device.download, outputs))


def test_the_twin_rounds_multiplies_and_adds():
    exact, approximate, sums = results(HostGpu())
    halves = INPUTS[:32, :8].astype(np.float16).astype(np.float32)
    left = halves.reshape(2, 2, 8, 8).transpose(1, 2, 0, 3).reshape(16, 16)
    right = halves[:, :4].reshape(8, 4, 2, 2).transpose(0, 2, 1, 3).reshape(8, 16)
    product = (left @ right.T).reshape(2, 8, 4, 2).transpose(1, 2, 0, 3).reshape(32, 4)
    np.testing.assert_array_equal(exact[0, :32], halves[:, 0])
    np.testing.assert_allclose(approximate[:4, :32].T, product + INPUTS[:32, 10:14], atol=1e-5)
    np.testing.assert_allclose(sums[:4], INPUTS[:, :4].sum(0), atol=1e-4)


@pytest.mark.gpu
@pytest.mark.parametrize("capability", [75, 80, 120])
def test_each_operation_matches_its_twin(gpu, capability):
    gpu = older(gpu, capability)
    (exact, *close), (twin_exact, *twin_close) = results(gpu), results(HostGpu(gpu.limits))
    np.testing.assert_array_equal(exact, twin_exact)
    for actual, expected in zip(close, twin_close, strict=True):
        np.testing.assert_allclose(actual, expected, atol=1e-4)
