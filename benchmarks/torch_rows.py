"""The rows that go through PyTorch, eagerly, with its fused Adam."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from benchmarks import checks
from benchmarks.rows import Row, Step
from benchmarks.timing import Work
from benchmarks.workloads import WORKLOADS

Setting = tuple[Any, Callable[[Any, Any], Any]]  # A module, and its loss at points and targets.


def _eikonal_loss(y: Any, slope: Any, targets: Any) -> Any:
    from torch.nn.functional import mse_loss

    return mse_loss(y.float(), targets) + 0.1 * (slope.norm(dim=1) - 1).square().mean()


def _field(name: str) -> Setting:
    from cupynn.torch import Field

    workload = WORKLOADS[name]
    field = Field(workload.n_inputs, workload.n_outputs, workload.encoding, workload.network, device="cuda")

    def eikonal(x: Any, targets: Any) -> Any:
        y, slope = field.value_and_grad(x)
        return _eikonal_loss(y, slope, targets)

    return field, eikonal


def _drop_in(name: str) -> Setting:
    import torch

    import cupynn.tinycudann as tcnn

    workload = WORKLOADS[name]
    module = tcnn.NetworkWithInputEncoding(workload.n_inputs, workload.n_outputs, workload.encoding, workload.network)

    def eikonal(points: Any, targets: Any) -> Any:
        x = points.detach().requires_grad_()
        y = module(x)
        return _eikonal_loss(y, torch.autograd.grad(y[:, 0].sum(), x, create_graph=True)[0], targets)

    def squared_error(x: Any, targets: Any) -> Any:
        return torch.nn.functional.mse_loss(module(x).float(), targets)

    return module, eikonal if name == "eikonal" else squared_error


def _step(name: str, build: Callable[[str], Setting]) -> Step:
    import torch

    module, loss_of = build(name)
    x, targets = (torch.tensor(array, device="cuda") for array in WORKLOADS[name].data())
    adam = torch.optim.Adam(module.parameters(), lr=1e-3, betas=(0.9, 0.99), eps=1e-15, fused=True, capturable=True)

    def step() -> Any:
        adam.zero_grad()
        loss = loss_of(x, targets)
        loss.backward()
        adam.step()
        return loss.detach()

    return step


def _gradient(name: str, build: Callable[[str], Setting], *arrays: np.ndarray) -> np.ndarray:
    import torch

    module, loss_of = build(name)
    module.params.data, x, targets = (torch.tensor(array, device="cuda") for array in arrays)
    loss_of(x, targets).backward()
    return np.asarray(module.params.grad.cpu())


def _row(name: str, build: Callable[[str], Setting]) -> Row:
    return Row(partial(checks.check_gradient, name, partial(_gradient, name, build)), partial(_step, name, build))


ROWS = {"eikonal/torch_field": _row("eikonal", _field)}
ROWS |= {f"{name}/dropin": _row(name, _drop_in) for name in ("eikonal", "image", "nerf_rays")}


def work(row: str) -> Work:
    """For the process that times the peers."""
    import torch

    return Work(ROWS[row].set_up(), torch.cuda.synchronize)
