"""`python -m benchmarks.host_time`: the microseconds of calls so small that the host is all that counts."""

from __future__ import annotations

import statistics
import time
from collections.abc import Callable
from typing import Any

import cupy
import numpy as np
import torch

import cupynn as cn

Calls = dict[str, Callable[[], Any]]  # By library.
_ROUNDS, _CALLS = 9, 240  # A round holds several of the recordings with which `jit` checks itself.


def _loss(xp: Any, weights: list[Any], x: Any, target: Any) -> Any:
    first, bias, second = weights
    return xp.mean((xp.tanh(x @ first + bias) @ second - target) ** 2)


def _operators(values: np.ndarray) -> dict[str, Calls]:
    arrays = {"cupynn": cn.asarray(values), "CuPy": cupy.asarray(values), "PyTorch": torch.from_numpy(values).cuda()}
    return {
        "a + a": {name: (lambda a=a: a + a) for name, a in arrays.items()},  # type: ignore[misc]
        "a @ a": {name: (lambda a=a: a @ a) for name, a in arrays.items()},  # type: ignore[misc]
    }


def _gradients(values: list[np.ndarray]) -> dict[str, Calls]:
    *weights, x, target = map(cn.asarray, values)
    *tensors, their_x, their_target = (torch.from_numpy(each).cuda() for each in values)
    tensors = [tensor.requires_grad_() for tensor in tensors]
    gradient = cn.grad(lambda weights, x, target: _loss(cn, weights, x, target))
    jitted = cn.jit(gradient)

    def theirs() -> Any:
        return torch.autograd.grad(_loss(torch, tensors, their_x, their_target), tensors)

    return {
        "gradient": {"cupynn": lambda: gradient(weights, x, target), "PyTorch": theirs},
        "jitted gradient": {"cupynn": lambda: jitted(weights, x, target), "PyTorch": theirs},
    }


def _flat(result: Any) -> np.ndarray:
    parts = result if isinstance(result, list | tuple) else [result]
    return np.concatenate([cn.asarray(part).numpy().ravel() for part in parts])


def _microseconds(call: Callable[[], Any]) -> float:
    start = time.perf_counter()
    for _ in range(_CALLS):
        call()
    torch.cuda.synchronize()
    return (time.perf_counter() - start) / _CALLS * 1e6


def main() -> None:
    rng = np.random.default_rng(0)
    shapes = (64, 64), (3, 32), (32,), (32, 1), (256, 3), (256, 1)
    square, *others = (rng.standard_normal(shape).astype(np.float32) for shape in shapes)
    print(torch.cuda.get_device_name())
    for row, calls in (_operators(square) | _gradients(others)).items():
        rounds = [[_microseconds(call) for call in calls.values()] for _ in range(_ROUNDS)]  # They take turns.
        for call in calls.values():
            np.testing.assert_allclose(_flat(call()), _flat(calls["PyTorch"]()), rtol=1e-3, atol=1e-4)
        times = zip(calls, map(statistics.median, zip(*rounds, strict=True)), strict=True)
        print(f"{row:16}", ", ".join(f"{name} {each:.1f} µs" for name, each in times))


if __name__ == "__main__":
    main()
