"""Looks for cliffs: varies one size at a time, in each precision, against the same model in plain PyTorch.

Usage: python -m benchmarks.sweep [--json FILE] [--compile-only SHARE/SHARES] [PATTERN]

Both sides take a training step (forward, mean squared error, backward, Adam) and an inference call, eagerly as far
as the user's code goes. PyTorch runs the half types under autocast, and float32 without TF32, which is its default.
"""

from __future__ import annotations

import argparse
import json
import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial
from itertools import pairwise, product
from pathlib import Path
from typing import Any

import cupynn as cn
from benchmarks.measure import on_gpu, release_memory
from cupynn.apps.bench.rows import Step
from cupynn.apps.bench.timing import milliseconds_per_step
from cupynn.fields.encodings.grid.encoding import Grid

OUTPUTS = 16
PRECISIONS = ("float16", "bfloat16", "float32", "float64")
MODES = ("training", "inference")
STEEP = 1.2
PRIMES = (1, 2654435761, 805459861)


@dataclass(frozen=True)
class Point:
    precision: str
    batch: int = 2**18
    inputs: int = 32
    width: int = 64
    depth: int = 2
    log2_table: int = 0  # 0 for no grid.

    @property
    def work(self) -> int:
        """The network's multiplications."""
        return self.batch * self.width * (self.inputs + (self.depth - 1) * self.width + OUTPUTS)

    def field(self) -> cn.Field:
        grid = cn.HashGrid(log2_hashmap_size=self.log2_table, max_resolution=2048) if self.log2_table else None
        return cn.Field(self.inputs, OUTPUTS, grid, cn.MLP(self.width, self.depth), precision=self.precision)


def points() -> dict[str, Point]:
    sizes = {
        "batch": [2**8, 2**12, 2**16, 2**20, 2**24],
        "width": [16, 32, 64, 96, 128, 192, 256, 384, 512],
        "inputs": [16, 17, 64, 128, 256, 512, 1024],
        "depth": [1, 4, 8, 16],
        "log2_table": [12, 15, 18, 21, 24],
    }
    found = {}
    for precision, (key, values) in product(PRECISIONS, sizes.items()):
        base = Point(precision, inputs=3 if key == "log2_table" else 32)
        for value in values:
            changes: dict[str, Any] = {key: value}
            found[f"{precision}/{key}={value}"] = replace(base, **changes)
    return found


def our_steps(point: Point, field: cn.Field) -> tuple[Step, Step]:
    dtype = field.params.dtype
    x, y = (cn.random.uniform(size=(point.batch, columns), dtype=dtype) for columns in (point.inputs, OUTPUTS))
    return partial(cn.Trainer(field, "L2", cn.Adam()).step, x, y), partial(field, x)


def _torch_grid(grid: Grid, dtype: Any) -> tuple[Any, list[Any]]:
    import torch

    shapes = [(level.size, grid.n_features) for level in grid.levels]
    tables = [torch.rand(shape, dtype=dtype, device="cuda", requires_grad=True) for shape in shapes]
    corners, primes = (torch.tensor(rows, device="cuda") for rows in (list(product((0, 1), repeat=3)), PRIMES))

    def encode(x: Any) -> Any:
        features = []
        for level, table in zip(grid.levels, tables, strict=True):
            position = (x * level.scale + 0.5)[:, None]
            u, v, w = (position.long() + corners).mul(primes if level.addressing == "hashed" else 1).unbind(2)
            side = level.resolution
            index = u ^ v ^ w if level.addressing == "hashed" else u + side * (v + side * w)
            weights = torch.where(corners.bool(), position.frac(), 1 - position.frac()).prod(2, keepdim=True)
            entries = table.index_select(0, (index % level.size).flatten()).view(len(x), 8, -1)
            features.append((entries * weights).sum(1))
        return torch.cat(features, 1)

    return encode, tables


def torch_steps(point: Point, field: cn.Field) -> tuple[Step, Step]:
    import torch

    precision, dtype = getattr(torch, point.precision), getattr(torch, field.params.dtype.name)
    grid = next((each for each in field._model.trainable if isinstance(each, Grid)), None)
    encode, tables = _torch_grid(grid, dtype) if grid else (lambda x: x, [])
    widths = [grid.width if grid else point.inputs, *[point.width] * point.depth, OUTPUTS]
    linears = [torch.nn.Linear(*shape, bias=False, device="cuda", dtype=dtype) for shape in pairwise(widths)]
    network = torch.nn.Sequential(*[layer for linear in linears for layer in (linear, torch.nn.ReLU(True))][:-1])
    adam = torch.optim.Adam([*network.parameters(), *tables], fused=True)
    x, y = (torch.rand(point.batch, columns, dtype=dtype, device="cuda") for columns in (point.inputs, OUTPUTS))

    def infer() -> Any:
        features = encode(x)
        with torch.autocast("cuda", precision if precision != dtype else None, enabled=precision != dtype):
            return network(features).to(dtype)

    def train() -> None:
        adam.zero_grad()
        torch.nn.functional.mse_loss(infer(), y).backward()
        adam.step()

    return train, torch.no_grad()(infer)


def _milliseconds(step: Step) -> float:
    """The best of three runs of about 5 ms."""
    work = on_gpu(step)
    milliseconds_per_step(work, 3)
    count = max(1, min(20, round(5 / milliseconds_per_step(work, 1))))
    return min(milliseconds_per_step(work, count) for _ in range(3))


def _cliffs(chosen: dict[str, Point], results: dict[str, Any]) -> Iterator[str]:
    """Neighbours between which our time grows much faster than the network's work."""
    for (first, small), (second, large) in pairwise(chosen.items()):
        if first.split("=")[0] != second.split("=")[0] or small.log2_table:
            continue
        work = large.work / small.work
        for mode, before, after in zip(MODES, results[first]["ours_ms"], results[second]["ours_ms"], strict=True):
            if after / before > STEEP * work:
                yield f"{first} to {second.split('=')[1]}, {mode}: {after / before:.1f}x the time, {work:.1f}x the work"


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.sweep", description=__doc__)
    parser.add_argument("pattern", nargs="?", default="", help="a regular expression")
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write the results here")
    parser.add_argument("--compile-only", metavar="SHARE/SHARES", help="fill the kernel cache, from several processes")
    options = parser.parse_args()
    chosen = [(name, point) for name, point in points().items() if re.search(options.pattern, name)]
    if options.compile_only:
        share, shares = map(int, options.compile_only.split("/"))
        for _, point in chosen[share::shares]:
            for step in our_steps(replace(point, batch=min(point.batch, 2**18)), point.field()):
                step()
        return
    results = {}
    print(f"{'point':24} {'train ms':>9} {'PyTorch':>9} {'ratio':>6} {'infer ms':>9} {'PyTorch':>9} {'ratio':>6}")
    for name, point in chosen:
        field = point.field()
        ours, theirs = ([*map(_milliseconds, steps(point, field))] for steps in (our_steps, torch_steps))
        results[name] = {"ours_ms": ours, "pytorch_ms": theirs}
        print(f"{name:24}", *(f"{a:9.3f} {b:9.3f} {b / a:6.2f}" for a, b in zip(ours, theirs, strict=True)))
        if point.batch * point.inputs > 2**25 or point.log2_table > 20:
            release_memory()
    print(*_cliffs(dict(chosen), results), sep="\n")
    if options.json:
        options.json.write_text(json.dumps(results, indent=1))


if __name__ == "__main__":
    main()
