"""The rows that go through PyTorch, eagerly, with its fused Adam."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from cupynn.apps.bench import checks
from cupynn.apps.bench.rows import Row, Step
from cupynn.apps.bench.timing import Work
from cupynn.apps.bench.workloads import WORKLOADS


def _eikonal_loss(y: Any, slope: Any, targets: Any) -> Any:
    from torch.nn.functional import mse_loss

    return mse_loss(y.float(), targets) + 0.1 * (slope.norm(dim=1) - 1).square().mean()


def _eikonal_in_one_call(module: Any, x: Any, targets: Any) -> Any:
    y, slope = module.value_and_grad(x)
    return _eikonal_loss(y, slope, targets)


def _eikonal_by_autograd(module: Any, points: Any, targets: Any) -> Any:
    import torch

    x = points.detach().requires_grad_()
    y = module(x)
    return _eikonal_loss(y, torch.autograd.grad(y[:, 0].sum(), x, create_graph=True)[0], targets)


def _squared_error(module: Any, x: Any, targets: Any) -> Any:
    from torch.nn.functional import mse_loss

    return mse_loss(module(x).float(), targets)


LOSSES: dict[str, Callable[[Any, Any, Any], Any]] = {
    "eikonal/torch_field": _eikonal_in_one_call,
    "eikonal/dropin": _eikonal_by_autograd,
    "image/dropin": _squared_error,
    "nerf_rays/dropin": _squared_error,
}


def build_module(row: str) -> Any:
    from cupynn.tinycudann import NetworkWithInputEncoding
    from cupynn.torch import Field

    name, kind = row.split("/")
    workload, build = WORKLOADS[name], NetworkWithInputEncoding if kind == "dropin" else Field
    return build(workload.n_inputs, workload.n_outputs, workload.encoding, workload.network)


def _step(row: str, module: Any = None) -> Step:
    import torch

    module, loss_of = build_module(row) if module is None else module, LOSSES[row]
    x, targets = (torch.tensor(array, device="cuda") for array in WORKLOADS[row.split("/")[0]].data())
    adam = torch.optim.Adam(module.parameters(), lr=1e-3, betas=(0.9, 0.99), eps=1e-15, fused=True, capturable=True)

    def step() -> Any:
        adam.zero_grad()
        loss = loss_of(module, x, targets)
        loss.backward()
        adam.step()
        return loss.detach()

    return step


def _gradient(row: str, *arrays: np.ndarray) -> np.ndarray:
    import torch

    module = build_module(row)
    module.params.data, x, targets = (torch.tensor(array, device="cuda") for array in arrays)
    LOSSES[row](module, x, targets).backward()
    return np.asarray(module.params.grad.cpu())


ROWS = {
    row: Row(partial(checks.check_gradient, row.split("/")[0], partial(_gradient, row)), partial(_step, row))
    for row in LOSSES
}


def work(row: str) -> Work:
    """For the process that times the peers."""
    import torch

    return Work(_step(row), torch.cuda.synchronize)


def inference_work(name: str) -> Work:
    """The drop-in's module without gradients."""
    import torch

    x = torch.tensor(WORKLOADS[name].data()[0], device="cuda")
    return Work(partial(build_module(f"{name}/dropin").requires_grad_(False), x), torch.cuda.synchronize)


def idle_work(row: str) -> Work:
    """The same step around a module that computes nothing."""
    import torch

    from benchmarks.idle import IdleModule

    real = build_module(row)
    idle = IdleModule(real.params.numel(), real.n_output_dims, getattr(real, "dtype", torch.float32), "cuda")
    return Work(_step(row, idle), torch.cuda.synchronize)
