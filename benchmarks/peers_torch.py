"""tiny-cuda-nn's setups, with PyTorch for what it lacks: memory, biases and an MLP's second derivatives.

Its PyTorch package does not expose its C++ `Trainer`, which is faster. That is timed if a module `native` is
importable, whose `Trainer(n_inputs, n_outputs, config_json)` has a `jit_fusion` property, and the methods
`training_step` and `inference`. Both take a stream, a batch size and the addresses of float32 inputs and outputs.
"""

from __future__ import annotations

import gc
import json
import math
from collections.abc import Callable
from functools import cache, partial
from itertools import count, pairwise
from types import ModuleType
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from benchmarks.floors import surface_workload
from benchmarks.peers import Unavailable, require
from cupynn.apps.bench.timing import Work
from cupynn.apps.bench.workloads import LOSSES, WORKLOADS, Workload, supervised_eikonal
from cupynn.apps.sdf import fit, guide, training

_ACTIVATIONS: dict[str, Callable[[], nn.Module]] = {"ReLU": nn.ReLU, "Softplus": partial(nn.Softplus, beta=10)}
_ADAM = {"otype": "Adam", "learning_rate": 1e-2, "beta1": 0.9, "beta2": 0.99, "epsilon": 1e-15, "l2_reg": 1e-6}


def tiny_cuda_nn() -> ModuleType:
    """The real one: our drop-in can answer to the same name."""
    module = require("tinycudann")
    if not hasattr(module, "Encoding") or module.Encoding.__module__.partition(".")[0] != "tinycudann":
        raise Unavailable("`import tinycudann` gives something other than tiny-cuda-nn, such as cupynn's drop-in")
    return module


@cache
def _device() -> torch.device:
    if not torch.cuda.is_available():
        raise Unavailable("PyTorch has no GPU")
    torch.cuda.set_stream(torch.cuda.Stream())  # Nothing can be captured on the default stream, as the Trainer needs.
    return torch.device("cuda")


@cache
def _data(name: str) -> tuple[Tensor, Tensor]:
    x, targets = WORKLOADS[name].data()
    return torch.tensor(x, device=_device()), torch.tensor(targets, device=_device())


def _network(workload: Workload) -> dict[str, Any]:
    return {key: value for key, value in workload.network.items() if key != "cupynn"} | {"output_activation": "None"}


def _with_jit(model: Any, jit: bool, step: Callable[[], Any]) -> Work:
    model.jit_fusion = jit
    step()
    if model.jit_fusion != jit:
        raise RuntimeError("tiny-cuda-nn could not compile its fused kernel, and turned the JIT off")
    return Work(step, torch.cuda.synchronize)


def trainer(name: str, train: bool, jit: bool) -> Work:
    native, workload = require("native"), WORKLOADS[name]
    x, targets = _data(name)
    config = {"encoding": workload.encoding, "network": _network(workload), "loss": {"otype": "L2"}, "optimizer": _ADAM}
    model = native.Trainer(workload.n_inputs, workload.n_outputs, json.dumps(config))
    method, y = (model.training_step, targets) if train else (model.inference, torch.empty_like(targets))
    stream = torch.cuda.current_stream().cuda_stream
    return _with_jit(model, jit, lambda: method(stream, workload.batch, x.data_ptr(), y.data_ptr()))


def module(name: str, train: bool, jit: bool) -> Work:
    tcnn, workload = tiny_cuda_nn(), WORKLOADS[name]
    x, targets = _data(name)
    model = tcnn.NetworkWithInputEncoding(workload.n_inputs, workload.n_outputs, workload.encoding, _network(workload))
    if train:
        return _with_jit(model, jit, adam_step(model, lambda: functional.mse_loss(model(x).float(), targets)))
    return _with_jit(model.requires_grad_(False), jit, partial(model, x))


class GridAndMlp(nn.Module):
    """The grid is in half if `precision` has "half grid" or is "autocast", which also puts the MLP in half."""

    def __init__(self, tcnn: ModuleType, workload: Workload, precision: str) -> None:
        super().__init__()
        self.autocast = precision == "autocast"
        dtype = torch.float16 if self.autocast or "half grid" in precision else torch.float32
        self.grid = tcnn.Encoding(workload.n_inputs, workload.encoding, dtype=dtype)
        widths = [self.grid.n_output_dims, *[workload.width] * workload.depth, workload.n_outputs]
        self.layers = nn.ModuleList(nn.Linear(*pair, bias=workload.bias) for pair in pairwise(widths))
        self.activation = _ACTIVATIONS[workload.activation]()

    def forward(self, points: Tensor) -> tuple[Tensor, Tensor]:
        """The outputs, and the first one's gradient."""
        x = points.detach().requires_grad_()
        # A graph cannot replay autocast's cached casts.
        with torch.autocast(x.device.type, torch.float16, enabled=self.autocast, cache_enabled=False):
            y = self.grid(x) if self.autocast else self.grid(x).float()
            for index, layer in enumerate(self.layers):
                y = layer(self.activation(y) if index else y)
        (slope,) = torch.autograd.grad(y[:, 0].sum(), x, create_graph=True)
        return y, slope


def _grid_and_mlp(workload: Workload, precision: str) -> GridAndMlp:
    tcnn, device = tiny_cuda_nn(), _device()
    torch.manual_seed(0)
    torch.backends.cuda.matmul.allow_tf32 = precision != "float32"
    return GridAndMlp(tcnn, workload, precision).to(device)


def eikonal_loss(name: str, model: GridAndMlp, x: Tensor, targets: Tensor) -> Tensor:
    y, slope = model(x)
    penalty = (slope.norm(dim=1) - 1).square().mean()
    return functional.mse_loss(y.float(), targets) + 0.1 * penalty if LOSSES[name] is supervised_eikonal else penalty


def eikonal(name: str, precision: str, launch: str) -> Work:
    model = _grid_and_mlp(WORKLOADS[name], precision)
    step = adam_step(model, partial(eikonal_loss, name, model, *_data(name)))
    return Work(_Replay(step) if launch == "graph" else step, torch.cuda.synchronize)


def draw_near_surface(cloud: Tensor, batch: int) -> tuple[Tensor, Tensor]:
    """Points, of which the first half are rows of `cloud`, and the normals of those."""
    points, normals = cloud[torch.randint(len(cloud), (batch // 2,), device=cloud.device)].chunk(2, dim=1)
    beside = points[: batch // 4] + training.NEAR * torch.randn(batch // 4, 3, device=cloud.device)
    return torch.cat([points, beside.clamp(0, 1), torch.rand_like(beside)]), normals


def surface_loss(model: GridAndMlp, volume: Tensor, points: Tensor, normals: Tensor) -> Tensor:
    """`volume` holds rough distances, indexed [z, y, x]."""
    (value, slope), half = model(points), len(normals)
    rough = functional.grid_sample(volume[None, None], (2 * points[half:] - 1)[None, None, None], align_corners=True)
    distance_error = value[:half].abs().mean() + (value[half:, 0] - rough.flatten()).abs().mean()
    slope_error = (slope[:half] - normals).norm(dim=1).mean() + (slope[half:].norm(dim=1) - 1).square().mean()
    return training.DISTANCE_WEIGHT * distance_error + training.SLOPE_WEIGHT * slope_error


@cache
def _gear() -> tuple[Tensor, Tensor]:
    gear = fit.load_shape(None)
    volume = guide.rough_distance(gear, training.GPU_RECIPE.guide_cells)
    cloud = torch.hstack([torch.tensor(gear.points), torch.tensor(gear.normals)])
    return cloud.to(_device(), torch.float32), torch.tensor(volume.T.copy(), dtype=torch.float32, device=_device())


def surface_fit(precision: str) -> Work:
    recipe = training.GPU_RECIPE
    model = _grid_and_mlp(surface_workload(recipe), precision)
    (cloud, volume), rate, steps = _gear(), torch.zeros((), device=_device()), count()
    replay = _Replay(
        adam_step(model, lambda: surface_loss(model, volume, *draw_near_surface(cloud, recipe.batch_size)), rate)
    )

    def step() -> None:
        rate.fill_(recipe.learning_rate * (0.505 + 0.495 * math.cos(math.pi * next(steps) / recipe.steps)))
        replay()

    return Work(step, torch.cuda.synchronize)


def adam_step(model: nn.Module, loss: Callable[[], Tensor], rate: float | Tensor = 1e-3) -> Callable[[], None]:
    on_gpu = next(model.parameters()).is_cuda
    optimizer = torch.optim.Adam(model.parameters(), rate, (0.9, 0.99), 1e-15, fused=True, capturable=on_gpu)

    def step() -> None:
        optimizer.zero_grad()
        loss().backward()
        optimizer.step()

    return step


class _Replay:
    """A step as a CUDA graph. It keeps the step, which owns memory that the graph uses."""

    def __init__(self, step: Callable[[], None]) -> None:
        self._step, self._graph = step, torch.cuda.CUDAGraph()
        for _ in range(3):  # tiny-cuda-nn has an arena for each stream, which cannot grow during a capture.
            step()
        gc.collect()  # Nor may an earlier setup's memory be freed then.
        with torch.cuda.graph(self._graph, stream=torch.cuda.current_stream()):
            step()

    def __call__(self) -> None:
        self._graph.replay()
