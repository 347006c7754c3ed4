"""What a batch size that changes at every step costs, against a fixed one. Usage: python -m benchmarks.sizes

A first run spends most of its time compiling, above all the float32 kernels that the drop-in compares itself with.
"""

from __future__ import annotations

import logging
import time
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch

import cupynn as cn
from benchmarks import torch_rows
from benchmarks.measure import on_gpu, release_memory, reserved_bytes
from cupynn.apps.bench import checks
from cupynn.apps.bench.timing import STEPS, Work, milliseconds_per_step, wall_times
from cupynn.apps.bench.workloads import LOSSES, WORKLOADS

CASES = "eikonal/own loss", "nerf_rays/own loss", "nerf_rays/named loss", "eikonal/dropin", "nerf_rays/dropin"
SPREAD = 0.25  # Of the sizes, about their mean.
WARM_UP = 200  # Steps, by which most sizes have a formula.
_CHECKED_SIZES, _CHECKED_STRIDE = 40, 256  # These and the full batch share one formula, which gives the last step.
_SLOW_MILLISECONDS = 2  # A slower step is timed in shorter runs.
_MOST_STEPS = 3000


def _trainer(case: str, optimizer: Any) -> cn.Trainer:
    name, kind = case.split("/")
    return cn.Trainer(WORKLOADS[name].field(), "L2" if kind == "named loss" else LOSSES[name], optimizer, widen=False)


def _on_device(case: str, values: np.ndarray) -> Any:
    return torch.tensor(values, device="cuda") if case.endswith("dropin") else cn.asarray(values)


def _gradient(case: str, params: np.ndarray, *rows: np.ndarray) -> np.ndarray:
    """From a full batch of copies of the rows, whose size comes after many others."""
    copies = WORKLOADS[case.split("/")[0]].batch // len(rows[0])
    start, x, targets = (_on_device(case, each) for each in (params, *[np.tile(each, (copies, 1)) for each in rows]))
    sizes = range(len(x) - _CHECKED_SIZES * _CHECKED_STRIDE, len(x) + 1, _CHECKED_STRIDE)
    batches = [(x[:size], targets[:size]) for size in sizes]
    if case.endswith("dropin"):
        module = torch_rows.build_module(case)
        module.params.data = start
        for batch in batches:  # The factor keeps the cotangents within float16's range.
            (gradient,) = torch.autograd.grad(copies * torch_rows.LOSSES[case](module, *batch), module.params)
        return gradient.cpu().numpy() / copies
    trainer = _trainer(case, cn.optimizers.SGD(rate := 2.0**20, l2_reg=0))
    for batch in batches:
        trainer.model.params = start
        trainer.step(*batch)
    return (params - trainer.model.params.numpy()) / rate


def _step(case: str) -> Callable[[Any, Any], Any]:
    if not case.endswith("dropin"):
        return _trainer(case, cn.Adam(1e-3, beta2=0.99, epsilon=1e-15)).step
    module = torch_rows.build_module(case)
    adam = torch.optim.Adam(module.parameters(), lr=1e-3, betas=(0.9, 0.99), eps=1e-15, fused=True)

    def step(x: Any, targets: Any) -> None:
        adam.zero_grad()
        torch_rows.LOSSES[case](module, x, targets).backward()
        adam.step()

    return step


def _sizes(mean: int) -> Iterator[int]:
    """None comes twice, and each pair has that mean."""
    for distance in np.random.default_rng(0).permutation(np.arange(1, int(SPREAD * mean)))[: _MOST_STEPS // 2].tolist():
        yield from (mean - distance, mean + distance)


def _works(case: str) -> tuple[Work, Work]:
    """A fixed size and a changing one, each with a model of its own."""
    workload = WORKLOADS[case.split("/")[0]]
    largest = replace(workload, batch=int((1 + SPREAD) * workload.batch))
    x, targets = (_on_device(case, each) for each in largest.data())
    fixed, *changing = [(x[:size], targets[:size]) for size in (workload.batch, *_sizes(workload.batch))]
    step, other, batches = _step(case), _step(case), iter(changing)
    return on_gpu(partial(step, *fixed)), on_gpu(lambda: other(*next(batches)))


def _host_milliseconds(work: Work, steps: int) -> float:
    """Of so few steps that the GPU's queue never fills. One of the trainer's waits may fall into any one run."""

    def run() -> float:
        work.wait()
        start = time.perf_counter()
        for _ in range(steps):
            work.step()
        return 1e3 * (time.perf_counter() - start) / steps

    return sorted(run() for _ in range(3))[1]


def _check(name: str) -> float:
    """All of a workload's cases at once, to share its float64 result. The error is no less than any one's."""
    cases = [case for case in CASES if case.startswith(f"{name}/")]
    return checks.check_gradient(name, lambda *arrays: np.stack([_gradient(case, *arrays) for case in cases]))


def _timed(case: str) -> str:
    works = _works(case)
    for work in works:
        milliseconds_per_step(work, WARM_UP)
    steps = STEPS // 2 if milliseconds_per_step(works[0], 3) > _SLOW_MILLISECONDS else STEPS
    before = reserved_bytes() >> 20
    fixed, changing = wall_times(*works, steps=steps)
    host = _host_milliseconds(works[1], steps)
    return f"{fixed:8.3f} {changing:8.3f} {changing / fixed:5.2f} {host:7.3f} {before:5} {reserved_bytes() >> 20:5}"


def main() -> None:
    logging.basicConfig()
    logging.getLogger("cupynn.sizes").setLevel(logging.INFO)  # It says so if a loss gets no formula.
    for name in "eikonal", "nerf_rays":
        print(f"The gradients of {name} are within {_check(name):.1e} of float64's.", flush=True)
    print(f"{'':21} {'fixed ms':>8} {'changing':>8} {'ratio':>5} {'host ms':>7} {'MiB':>5} {'later':>5}")
    for case in CASES:
        release_memory()
        print(f"{case:21} {_timed(case)}", flush=True)


if __name__ == "__main__":
    main()
