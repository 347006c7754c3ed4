"""Runs the bridge on each back end, and gives the float64 results to compare it with."""

from functools import partial

import numpy as np
import pytest
import torch

import cupynn as cn
from cupynn.runtime.discovery import gpu_problem
from cupynn.selfcheck.passes import random_params
from cupynn.torch import Field, backend, queue
from cupynn.torch.spec import read
from tests.fields import oracle
from tests.host.device import HostGpu

HAS_GPU = gpu_problem() is None and torch.cuda.is_available()


class HostQueue(queue.TorchQueue):
    """The bridge's own queue, over the host build of the kernels. New memory is poisoned with NaN."""

    def empty(self, shape, dtype):
        assert all(type(size) is int for size in shape)  # The GPU's quick allocator takes nothing else.
        return super().empty(shape, dtype).fill_(torch.nan if "float" in dtype else 0xFF)


@pytest.fixture
def kernels(monkeypatch):
    """A torch device whose tensors go to the kernels: the GPU, or else the CPU with the host build."""
    if HAS_GPU:
        return torch.device("cuda", torch.cuda.current_device())
    host = HostGpu()
    monkeypatch.setattr(queue, "current", lambda tensor: HostQueue(host, tensor.device, 0))
    return torch.device("cpu")


@pytest.fixture(params=["numpy", "kernels"])
def place(request):
    """A torch device for each back end in turn."""
    return torch.device("cpu") if request.param == "numpy" else request.getfixturevalue("kernels")


@pytest.fixture
def cuda():
    if not HAS_GPU:
        pytest.skip("PyTorch has no GPU")
    return torch.device("cuda", torch.cuda.current_device())


def watch_runs(monkeypatch, note):
    """Calls `note(request, residual, sink, outputs)` after each pass, whether or not its form was known."""
    run, known_run, running = backend.run, backend.known_run, []

    def noted(work, request, residual=None, keep_residual=False, sink=None):
        running.append(request)
        results = work(residual, keep_residual, sink)
        running.pop()
        if not running:
            note(request, residual, sink, results[0])
        return results

    def watched_run(primitive, request, inputs, *rest):
        return noted(partial(run, primitive, request, inputs), request, *rest)

    def watched_known_run(primitive, request, inputs):
        known = known_run(primitive, request, inputs)
        return known and partial(noted, known, request)

    monkeypatch.setattr(backend, "run", watched_run)
    monkeypatch.setattr(backend, "known_run", watched_known_run)


def model_of(module):
    return read(module._spec).model


def trained(module, device, seed=0):
    """The module on `device`, with parameters of the size that training gives."""
    module.to(device).params.data.copy_(torch.from_numpy(random_params(model_of(module), np.random.default_rng(seed))))
    return module


def smooth_field(device, precision="float64", **options):
    encoding = cn.HashGrid(n_levels=2, log2_hashmap_size=5, base_resolution=2, interpolation="Smoothstep")
    network = cn.MLP(n_neurons=16, n_hidden_layers=1, activation="Tanh", bias=True)
    return trained(Field(3, 2, encoding, network, precision=precision, device=device, **options), device)


class Twin(torch.nn.Module):
    """The same function of a copy of the same parameters, in plain float64 PyTorch."""

    def __init__(self, module):
        super().__init__()
        self.model, self.max_level = model_of(module), getattr(module, "max_level", None)
        self.params = torch.nn.Parameter(module.params.detach().double().clone())

    def forward(self, x, params=None):
        params = self.params if params is None else params
        y = oracle.evaluate(self.model, x.reshape(-1, x.shape[-1]), params, self.max_level)
        return y.reshape(*x.shape[:-1], y.shape[-1])


def points(batch, n_inputs=3, *, device, dtype=torch.float32, seed=0):
    return torch.rand(batch, n_inputs, dtype=dtype, generator=torch.Generator().manual_seed(seed)).to(device)


def away_from_kinks(module, rows, inputs, margin=5e-3):
    """The `rows` for which no ReLU of the module, at `inputs`, is so near zero that half rounding could switch it."""
    return rows[oracle.kink_distance(model_of(module), inputs, module.params) > margin]


def slope(y, x):
    return torch.autograd.grad(y.sum(), x, create_graph=True)[0]


def eikonal(gradient):
    return (gradient.norm(dim=-1) - 1).square().mean()


def assert_close(actual, expected, tolerance=1e-10):
    """In the relative L2 norm, over tensors or nested sequences of them. An expected zero would prove nothing."""
    if not isinstance(expected, torch.Tensor):
        for pair in zip(actual, expected, strict=True):
            assert_close(*pair, tolerance)
        return
    actual, expected = actual.detach().double().cpu(), expected.detach().double().cpu()
    assert actual.shape == expected.shape
    assert expected.norm() > 0
    assert (actual - expected).norm() / expected.norm() <= tolerance


def assert_matches_twin(module, compute, tolerance=1e-10):
    """`compute` takes a module, and returns tensors."""
    assert_close(compute(module), compute(Twin(module)), tolerance)
