"""Times other libraries on each row's work, in every setup that can be the fastest for that row.

They run in a second process, which is replaced after a failure: a crash or a broken CUDA context costs one setup.
"""

from __future__ import annotations

from dataclasses import dataclass
from importlib import import_module
from types import ModuleType
from typing import Any

from benchmarks.worker import Worker
from cupynn.apps.bench.timing import Work, wall_times
from cupynn.apps.bench.workloads import LOSSES, poisson, squared_error

SECONDS_IN_TURNS = 4
GRID_PRECISIONS = "autocast", "half grid, TF32", "TF32"


class Unavailable(Exception):
    """The peer is not installed, or cannot use the GPU."""


@dataclass(frozen=True)
class Setup:
    name: str
    function: str  # "module:name". It takes `arguments` and returns `Work`.
    arguments: tuple[Any, ...] = ()

    def build(self) -> Work:
        module, name = self.function.split(":")
        return getattr(require(module), name)(*self.arguments)


def require(name: str) -> ModuleType:
    try:
        return import_module(name)
    except (ImportError, OSError) as error:
        raise Unavailable(str(error)) from error


def setups(row: str) -> list[Setup]:
    workload, kind = row.split("/")
    if workload == "sdf":
        return [_with_torch(f"tcnn grid + torch MLP, graph, {p}", "surface_fit", p) for p in ("float32", "TF32")]
    if LOSSES[workload] is poisson:
        forms = {"JAX forward Laplacian, bfloat16": False, "JAX forward Laplacian, bfloat16, stacked": True}
        return [Setup(name, "benchmarks.peers_jax:training", (workload, stacked)) for name, stacked in forms.items()]
    if LOSSES[workload] is not squared_error:
        launch = "graph" if kind == "train" else "eager"
        return [
            _with_torch(f"tcnn grid + torch MLP, {launch}, {precision}", "eikonal", workload, precision, launch)
            for precision in GRID_PRECISIONS
        ]
    interfaces = {"trainer": "tcnn C++ Trainer", "module": "tcnn torch module"}
    return [
        _with_torch(f"{interfaces[interface]}, JIT {'on' if jit else 'off'}", interface, workload, kind != "infer", jit)
        for interface in {"train": ["trainer"], "infer": ["trainer", "module"], "dropin": ["module"]}[kind]
        for jit in (True, False)
    ]


def _with_torch(name: str, function: str, *arguments: Any) -> Setup:
    return Setup(name, f"benchmarks.peers_torch:{function}", arguments)


def _wall_times(setups: list[Setup]) -> list[float]:
    works = [setup.build() for setup in setups]
    return wall_times(*works) if len(works) == 1 else wall_times(*works, seconds=SECONDS_IN_TURNS)


class Runner:
    """Times each setup once, even if several rows have it."""

    def __init__(self, worker: Worker) -> None:
        self._worker = worker
        self._outcomes: dict[Setup, dict[str, Any]] = {}

    def outcome(self, setup: Setup, steps: int = 1) -> dict[str, Any]:
        """Has one key: "wall_ms", for that many steps, or "unavailable" or "error", with the reason."""
        if setup not in self._outcomes:
            self._outcomes[setup] = self._run(setup)
        outcome = self._outcomes[setup]
        return {"wall_ms": steps * outcome["wall_ms"]} if "wall_ms" in outcome else outcome

    def in_turns(self, *setups: Setup) -> list[float]:
        """Their times, from alternating runs in one process. The host's speed drifts, and some rows are bound by it."""
        return self._worker.call(_wall_times, list(setups))

    def _run(self, setup: Setup) -> dict[str, Any]:
        try:
            return {"wall_ms": self.in_turns(setup)[0]}
        except Unavailable as reason:
            return {"unavailable": str(reason)}
        except Exception as error:
            self._worker.close()
            return {"error": repr(error)}


def best(outcomes: dict[str, dict[str, Any]], recorded_ms: float | None) -> tuple[str | None, float | None]:
    """The fastest setup and its time. The recorded time stands in for those that did not run, as one may be faster."""
    times = {name: outcome["wall_ms"] for name, outcome in outcomes.items() if "wall_ms" in outcome}
    if recorded_ms is not None and (not times or len(times) < len(outcomes)):
        times["recorded"] = recorded_ms
    return min(times.items(), key=lambda item: item[1]) if times else (None, None)
