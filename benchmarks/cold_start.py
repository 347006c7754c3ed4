"""Times first steps and whole fits in new processes: with an empty kernel cache, and again with the cache that left.

Usage: python -m benchmarks.cold_start [NAME...]

A name is one of the workloads, or third_order, fit_sdf, fit_nerf or fit_neus. The two runs must give the same losses.
"""

from __future__ import annotations

import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

import numpy as np

import cupynn as cn
from cupynn.apps.bench.workloads import LOSSES, WORKLOADS

DEFAULTS = "nerf_rays", "eikonal", "third_order", "fit_sdf"


class Timing(NamedTuple):
    seconds: float
    losses: list[float]
    messages: str


def third_order(field: cn.Field, x: cn.Array, targets: cn.Array) -> cn.Array:
    slope_of_laplacian = cn.grad(lambda x: cn.sum(field.value_grad_laplacian(x)[2]))(x)
    return cn.mean((slope_of_laplacian - targets) ** 2)


def first_step(name: str) -> tuple[float, list[float]]:
    """Its seconds, and three steps' losses. The later ones show what the first did to the weights."""
    workload = WORKLOADS["laplacian" if name == "third_order" else name]
    trainer = cn.Trainer(workload.field(), LOSSES.get(name, third_order), cn.Adam(1e-2))
    batch = [cn.asarray(values) for values in workload.data()]
    began = time.perf_counter()
    first = float(trainer.step(*batch))
    return time.perf_counter() - began, [first, *[float(trainer.step(*batch)) for _ in range(2)]]


def in_new_process(name: str, folder: Path) -> Timing:
    """NVRTC has a cache of its own, which CUDA_CACHE_PATH moves."""
    caches = {"CUPY_CACHE_DIR": str(folder / "cupy"), "CUDA_CACHE_PATH": str(folder / "cuda")}
    kind = name.removeprefix("fit_")
    command = ["benchmarks.cold_start", "--child", name]
    if kind != name:
        command = ["cupynn", "fit", kind, "--out", str(folder / "fit"), *["--steps", "500"] * (kind != "sdf")]
    began = time.perf_counter()
    done = subprocess.run([sys.executable, "-m", *command], env=os.environ | caches, capture_output=True, text=True)
    seconds = time.perf_counter() - began
    if done.returncode:
        raise RuntimeError(f"{name} failed:\n{done.stderr[-3000:]}")
    if kind == name:
        return Timing(*json.loads(done.stdout), done.stderr)  # type: ignore[call-arg]
    curve = cn.Trainer.read_metadata(folder / "fit" / "checkpoint.safetensors")["losses"]
    return Timing(seconds, [curve[0][1]], done.stderr)  # Later steps drift apart, since atomics add in any order.


def main(names: list[str]) -> int:
    print(f"{os.cpu_count()} cores\n{'':14} {'cold, s':>8} {'warm, s':>8}  losses  notice")
    all_agree = True
    for name in names:
        with tempfile.TemporaryDirectory() as folder:
            cold, warm = (in_new_process(name, Path(folder)) for _ in range(2))
        agree = np.allclose(cold.losses, warm.losses, rtol=1e-2, atol=0)
        told = " and ".join(word for word, run in (("cold", cold), ("warm", warm)) if "is compiling" in run.messages)
        verdict = "agree " if agree else f"DIFFER: {cold.losses}, {warm.losses}"
        print(f"{name:14} {cold.seconds:8.2f} {warm.seconds:8.2f}  {verdict}  {told or 'none'}", flush=True)
        all_agree &= agree
    return 0 if all_agree else 1


if __name__ == "__main__":
    if sys.argv[1:2] == ["--child"]:
        print(json.dumps(first_step(sys.argv[2])))
    else:
        sys.exit(main(sys.argv[1:] or list(DEFAULTS)))
