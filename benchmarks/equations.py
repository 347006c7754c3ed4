"""Solves two equations with Adam and then BFGS, and gives the training time until each error is first reached.

The errors are relative L2, against a spectral solution. Times are medians over the seeds, without compiling.
"""

from __future__ import annotations

import argparse
import math
import time
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

import cupynn as cn

ROUND = 500  # Steps on one draw of the points. Adam takes the first round.


class Problem(NamedTuple):
    is_burgers: bool
    viscosity: float
    errors: tuple[float, ...]


PROBLEMS = {
    "burgers": Problem(True, 0.01 / math.pi, (1e-3, 1e-4, 1e-6, 1e-7)),
    "allen_cahn": Problem(False, 1e-4, (1e-3, 1e-4, 2e-5)),
}


def solution(problem: Problem, field: cn.Field, points: cn.Array) -> tuple[cn.Array, cn.Array]:
    """The value and the residual. Burgers' start is built in. Allen-Cahn's has a kink, so it is a term of the loss."""
    value, slope, u_xx = field.value_grad_laplacian(points, axes=[0])
    x, t, u, u_x, u_t = points[:, 0], points[:, 1], value[:, 0], slope[:, 0], slope[:, 1]
    if not problem.is_burgers:
        return u, u_t - problem.viscosity * u_xx + 5 * u**3 - 5 * u
    sin, cos = cn.sin(math.pi * x), cn.cos(math.pi * x)
    u, u_t, u_x, u_xx = t * u - sin, u + t * u_t, t * u_x - math.pi * cos, t * u_xx + math.pi**2 * sin
    return u, u_t + u * u_x - problem.viscosity * u_xx


def rounds(problem: Problem, seed: int, n_points: int) -> Iterator[cn.Field]:
    encoding = cn.Composite([cn.Periodic(2.0, n_dims_to_encode=1), cn.Identity()])
    network = cn.MLP(24, 4, "Tanh", bias=True)
    field = cn.Field(2, 1, encoding, network, "float64", bounds=([-1, 0], [1, 1]), seed=seed)
    generator, x = cn.random.Generator(seed), cn.linspace(-1, 1, 512, dtype="float64")
    at_start, start = cn.stack([x, 0 * x], axis=1), x**2 * cn.cos(math.pi * x)

    def loss(field: cn.Field, points: cn.Array) -> cn.Array:
        inside = cn.mean(solution(problem, field, points)[1] ** 2)
        return inside if problem.is_burgers else inside + 100 * cn.mean((field(at_start)[:, 0] - start) ** 2)

    trainer = cn.Trainer(field, loss, cn.Adam(3e-3, epsilon=1e-20, l2_reg=0))
    while True:
        if trainer.steps == ROUND:
            trainer.optimizer = cn.optimizers.BFGS()
        points = generator.uniform(np.array([-1.0, 0.0]), 1.0, (12 * n_points, 2), dtype="float64")
        size = abs(solution(problem, field, points)[1])  # They are kept in proportion to this plus its mean.
        waits = -cn.log(generator.uniform(size=size.shape, dtype="float64")) / (size + cn.mean(size))
        trainer.fit(ROUND, (points[cn.argsort(waits)[:n_points]],), progress=False)
        yield field


def reference(problem: Problem, modes: int = 8192, steps: int = 4000) -> tuple[np.ndarray, np.ndarray]:
    """512 places at 101 times, and their values: by Fourier modes and Runge-Kutta with an integrating factor."""
    x, k = np.linspace(-1, 1, modes, endpoint=False), np.pi * np.arange(modes // 2 + 1)
    half = np.exp(-problem.viscosity * k**2 / steps / 2)

    def change(v: np.ndarray) -> np.ndarray:
        u = np.fft.irfft(v)
        return (-0.5j * k * np.fft.rfft(u**2) if problem.is_burgers else np.fft.rfft(5 * u - 5 * u**3)) / steps

    v, rows = np.fft.rfft(-np.sin(np.pi * x) if problem.is_burgers else x**2 * np.cos(np.pi * x)), []
    for step in range(steps + 1):
        if step % (steps // 100) == 0:
            rows.append(np.fft.irfft(v)[:: modes // 512])
        a = change(v)
        b = change(half * (v + a / 2))
        c = change(half * v + b / 2)
        v = half**2 * (v + a / 6) + half * (b + c) / 3 + change(half**2 * v + half * c) / 6
    return np.stack(np.meshgrid(x[:: modes // 512], np.linspace(0, 1, 101)), -1).reshape(-1, 2), np.ravel(rows)


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.equations", description=__doc__)
    parser.add_argument("problem", choices=PROBLEMS)
    parser.add_argument("--seconds", type=float, default=20, help="the most for each seed")
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--points", type=int, default=8192)
    options = parser.parse_args()
    problem = PROBLEMS[options.problem]
    places, exact = reference(problem)
    for _ in zip(range(2), rounds(problem, 0, options.points), strict=False):
        pass  # Compiles.
    reached = np.full((options.seeds, len(problem.errors)), np.inf)
    for seed in range(options.seeds):
        spent, began = 0.0, time.perf_counter()
        for number, field in enumerate(rounds(problem, seed, options.points), 1):
            spent += time.perf_counter() - began
            error = np.linalg.norm(solution(problem, field, cn.asarray(places))[0].numpy() - exact) / np.linalg.norm(
                exact
            )
            reached[seed] = np.minimum(reached[seed], np.where(error < np.array(problem.errors), spent, np.inf))
            if spent > options.seconds or error < problem.errors[-1]:
                print(
                    f"seed {seed}: an error of {error:.1e} after {number * ROUND:,} steps and {spent:.2f} s", flush=True
                )
                break
            began = time.perf_counter()
    for target, seconds in zip(problem.errors, np.median(reached, axis=0), strict=True):
        print(f"{target:.0e}: " + (f"{seconds:.2f} s" if np.isfinite(seconds) else "not reached"))


if __name__ == "__main__":
    main()
