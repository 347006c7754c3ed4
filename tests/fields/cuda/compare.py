"""Runs one pass on the kernels and on NumPy. Tests share these models, since each new one must be compiled."""

from dataclasses import replace

import numpy as np

import cupynn as cn
from cupynn.fields.calculus.numbers import Algebra
from cupynn.fields.spec.layout import build_model
from cupynn.runtime.device import CPU, Launcher
from cupynn.selfcheck.passes import TOLERANCES, by_name, errors, random_operands, run, upload

DUAL = Algebra(0, 1)
GRID = cn.HashGrid(n_levels=6, log2_hashmap_size=9, base_resolution=3, per_level_scale=1.7)
SMOOTH = build_model(3, 3, GRID, cn.MLP(32, 2, "Softplus", bias=True), "float16")
RELU = build_model(3, 3, GRID, cn.MLP(48, 2, "ReLU", bias=True), "float16")


def on_numpy(request, operands):
    """Each matrix, bias and level of a parameter gradient has an entry of its own."""
    return by_name(CPU, request.model, run(None, request, operands))


def on_kernels(gpu, request, operands, path="resident"):
    return by_name(gpu, request.model, run(gpu, request, upload(gpu, operands), path))


def assert_close(actual, expected, tolerance):
    wrong = {name: error for name, error in errors(actual, expected).items() if not error <= tolerance}
    assert not wrong, wrong


def assert_matches_numpy(gpu, request, operands, path="resident"):
    assert_close(
        on_kernels(gpu, request, operands, path), on_numpy(request, operands), TOLERANCES[request.model.precision]
    )


class Limited(Launcher):
    """A queue that plans for a smaller card, and notes what it launches."""

    def __init__(self, gpu, **limits):
        self.gpu, self.limits, self.launched = gpu, replace(gpu.limits, **limits), []

    def __getattr__(self, name):
        return getattr(self.gpu, name)

    def empty(self, shape, dtype):
        return self.gpu.empty(shape, dtype)

    def address(self, memory):
        return self.gpu.address(memory)

    def launch_all(self, launches):
        assert all(launch.kernel.shared_bytes <= self.limits.shared_bytes for launch in launches)
        self.launched += [launch.kernel for launch in launches]
        self.gpu.launch_all(launches)


def operands_for(model, algebra, batch, seed=0):
    return random_operands(model, algebra, np.random.default_rng(seed), batch)
