"""The rendering kernels compile for the oldest card and for Hopper, and those of a training step do not spill."""

import numpy as np
import pytest

import cupynn as cn
from cupynn import render
from tests.host.device import HostGpu
from tests.host.nvrtc import compile_for, limits_for


class Noting(HostGpu):
    def __init__(self):
        super().__init__()
        self.kernels = set()

    def launch_all(self, launches, stream=None):
        self.kernels |= {launch.kernel for launch in launches if launch.kernel.file.startswith("render/")}
        super().launch_all(launches, stream)


@pytest.mark.parametrize("capability", [75, 90])
def test_nvrtc_compiles_a_step(capability):
    limits_for(capability)
    gpu = Noting()
    rays = render.Cameras(np.eye(4)[None], (2, 2), 2.0, device=gpu).rays(0)
    samples = render.march(rays, render.OccupancyGrid((-1, 1), 2, device=gpu), 0.1, 9)
    samples = render.visible(samples, 9, density=np.ones(9))

    def loss(values):
        picture = render.composite(samples, values, density=values[:, 0])
        return cn.sum(picture.values + render.distortion(samples, picture.weights))

    cn.grad(loss)(cn.ones((9, 3), device=gpu))
    assert {kernel.entry for kernel in gpu.kernels} == {
        "unproject",
        "bricks",
        "march",
        "pack",
        "visible",
        "composite",
        "distortion",
    }
    assert not any(compile_for(kernel, capability).spilled_bytes for kernel in gpu.kernels)
