"""A grid of 366 million parameters in PyTorch: several calls, and two Adams. Usage: python -m benchmarks.torch_tables

It also gives the host time of a small inference call of the drop-in.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

import cupynn.tinycudann as tcnn
from benchmarks.torch_rows import build_module
from cupynn.apps.bench.timing import Work, wall_times
from cupynn.torch import Adam

# Neuralangelo's grid, whose normals by finite differences take seven calls.
GRID = {
    "otype": "HashGrid",
    "n_levels": 16,
    "n_features_per_level": 8,
    "log2_hashmap_size": 22,
    "base_resolution": 32,
    "per_level_scale": 2**0.4,
}
ROWS, CALLS = 2**16, 7
SETTINGS: dict[str, Any] = {"lr": 1e-3, "betas": (0.9, 0.99), "eps": 1e-15}


def backward(module: Any, batches: Sequence[Tensor], cotangent: Tensor) -> Tensor:
    module.zero_grad()
    torch.autograd.backward([module(x) for x in batches], [cotangent] * len(batches))
    return module.params.grad


def step(module: Any, optimizer: Any, batches: Sequence[Tensor], cotangent: Tensor) -> None:
    backward(module, batches, cotangent)
    optimizer.step()


def _require_close(name: str, actual: Tensor, expected: Tensor) -> None:
    if not (error := float((actual - expected).norm() / expected.norm())) < 1e-3:
        raise AssertionError(f"{name} is off by {error:.2g}")


def check(module: Any, optimizers: Sequence[Any], batches: Sequence[Tensor], cotangent: Tensor) -> None:
    """The total against a backward pass for each call, and our first step against PyTorch's, which it should equal."""
    total = backward(module, batches, cotangent)
    _require_close("the total", total, sum(backward(module, [x], cotangent) for x in batches))  # type: ignore[arg-type]
    start, changes = module.params.detach().clone(), []
    for optimizer in optimizers:
        module.params.grad = total.clone()
        optimizer.step()
        changes.append(module.params.detach() - start)
        module.params.data.copy_(start)
    _require_close("Adam's step", *changes)


def _milliseconds(*calls: Any) -> list[float]:
    return wall_times(*[Work(call, torch.cuda.synchronize) for call in calls])


def large_table() -> None:
    module = tcnn.Encoding(3, GRID)
    x = torch.rand(ROWS, 3, device=module.params.device) * 0.99
    batches = [x + 0.001 * torch.rand(3).to(x) for _ in range(CALLS)]
    cotangent = torch.randn(ROWS, module.n_output_dims).to(x.device, module.dtype)
    optimizers = Adam(module.parameters(), **SETTINGS), torch.optim.Adam(module.parameters(), fused=True, **SETTINGS)
    check(module, optimizers, batches, cotangent)
    print(f"{module.params.numel():,} parameters, ms")
    print(f"{'':38}{'forward, backward':>18}{'with our Adam':>15}{'with fused Adam':>17}")
    cases = {
        f"1 call of {ROWS:,} rows": (batches[:1], cotangent),
        f"{CALLS} calls of {ROWS:,} rows": (batches, cotangent),
        f"1 call of the same {CALLS * ROWS:,} rows": ([torch.cat(batches)], cotangent.repeat(CALLS, 1)),
    }
    for name, case in cases.items():
        steps = [partial(step, module, optimizer, *case) for optimizer in optimizers]
        alone, ours, fused = _milliseconds(partial(backward, module, *case), *steps)
        print(f"{name:38}{alone:18.2f}{ours:15.2f}{fused:17.2f}")


@torch.no_grad()
def small_inference() -> None:
    module = build_module("image/dropin")
    x = torch.rand(256, module.n_input_dims, device=module.params.device)
    first, _, third = (module(x) for _ in range(3))
    _require_close("a repeated call", third.float(), first.float())
    print(f"inference on 256 rows: {1e3 * _milliseconds(partial(module, x))[0]:.1f} µs")


if __name__ == "__main__":
    print(torch.cuda.get_device_name())
    large_table()
    small_inference()
