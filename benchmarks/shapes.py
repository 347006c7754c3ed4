"""Checks and times randomly drawn models, beside tiny-cuda-nn's fastest mode on each.

A ratio is the peer's time over ours. `module` compares calls without gradients through the two PyTorch modules. Where
tiny-cuda-nn cannot be imported, only our own times are given.
"""

from __future__ import annotations

import argparse
import json
import os
import statistics
import sys
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from benchmarks import draws, peers, torch_rows
from benchmarks.worker import Worker
from cupynn.apps.bench import checks, rows
from cupynn.apps.bench.timing import STEPS, Work, milliseconds_per_step, wall_times
from cupynn.apps.bench.workloads import LOSSES, WORKLOADS, Workload, squared_error
from cupynn.runtime.discovery import gpu_problem

Result = dict[str, Any]

MODES = {"infer": 1.0, "train": 1.3, "module": 1.0}  # With the ratio that the project aims for.
DEADLINE_SECONDS = 600  # tiny-cuda-nn can take minutes to compile a wide network.
MOST_JIT_WEIGHTS = 220_000  # It compiles 256 x 4 on 32 features, but had not finished that on 128 after five minutes.
SECONDS = 0.03  # For each setup.
BYTES_FOR_A_PROCESS, BYTES_FOR_A_ROW = 2**30, 4096
BYTES_FOR_A_PARAMETER = {False: 40, True: 120}  # Without and with the peer's setups.

_works: dict[str, dict[str, Work]] = {}  # In a worker: the setups of its draw, by mode. Ours comes first.


def _suits_jit(workload: Workload) -> bool:
    model = workload.model()
    return model.n_params - model.n_table_values <= MOST_JIT_WEIGHTS


def prepare(seed: int, with_peer: bool) -> Result:
    """Checks our results, and builds and compiles every setup."""
    from benchmarks.measure import on_gpu

    name = f"draw {seed}"
    WORKLOADS[name], LOSSES[name] = draws.draw(seed), squared_error
    checks.check_values(name)
    rows.check_training(name)
    _works["infer"] = {"ours": on_gpu(rows.inference_step(name))}
    _works["train"] = {"ours": on_gpu(rows.training_step(name))}
    missing = {}
    for mode in ("infer", "train") if with_peer else ():
        for setup in peers.setups(f"{name}/{mode}"):
            try:
                if "JIT on" in setup.name and not _suits_jit(WORKLOADS[name]):
                    raise peers.Unavailable("its JIT would compile for too long")
                _works[mode][setup.name] = setup.build()
            except (peers.Unavailable, RuntimeError) as error:
                missing[f"{mode}, {setup.name}"] = repr(error)
    if modules := {setup: work for setup, work in _works["infer"].items() if "module" in setup}:
        _works["module"] = {"ours": torch_rows.inference_work(name), **modules}
    for works in _works.values():
        for work in works.values():
            milliseconds_per_step(work, 10)
    return {"missing": missing}


def time_setups() -> Result:
    def in_turns(works: dict[str, Work]) -> dict[str, float]:
        """A small call is bound by the host, whose speed drifts."""
        is_slow = max(milliseconds_per_step(work, 2) for work in works.values()) > 0.5
        times = wall_times(*works.values(), seconds=SECONDS * len(works), steps=4 if is_slow else STEPS)
        return dict(zip(works, times, strict=True))

    return {mode: in_turns(works) for mode, works in _works.items()}


def profile() -> Result:
    from benchmarks.measure import launch_times

    return {"kernels_us": {mode: launch_times(_works[mode]["ours"].step) for mode in ("infer", "train")}}


def ratio(times: dict[str, float]) -> float | None:
    ours, *others = times.values()
    return min(others) / ours if others else None


def _lines(seed: int, result: Result) -> Iterator[str]:
    cells = []
    for times in map(result.get, MODES):
        cells.append(f"{1e3 * times['ours']:9.1f}" if times else " " * 9)
        cells.append(f"{found:6.2f}" if times and (found := ratio(times)) else " " * 6)
    yield f"{seed:5} {' '.join(cells)}  {draws.describe(draws.draw(seed))} {result.get('error', '')}"
    for mode, kernels in result.get("kernels_us", {}).items():
        yield f"{mode:>15}: " + ", ".join(f"{kernel[:20]} {sum(times):.1f}" for kernel, times in kernels.items())


def _summary(mode: str, results: dict[int, Result]) -> str:
    ratios = sorted(filter(None, (ratio(result[mode]) for result in results.values() if mode in result)))
    if not ratios:
        return f"{mode}: no peer was timed"
    reached = sum(each >= MODES[mode] for each in ratios)
    spread = f"worst {ratios[0]:.2f}, median {statistics.median(ratios):.2f}, best {ratios[-1]:.2f}"
    return f"{mode}: {spread}; {reached} of {len(ratios)} reach {MODES[mode]}"


def _groups(seeds: Iterable[int], with_peer: bool) -> Iterator[list[int]]:
    """Draws that the card and the processor can prepare side by side."""
    import cupy

    free, group, used = cupy.cuda.runtime.memGetInfo()[0], list[int](), 0
    for seed in seeds:
        workload = draws.draw(seed)
        n_params = workload.model().n_params
        need = BYTES_FOR_A_PROCESS + BYTES_FOR_A_ROW * workload.batch + BYTES_FOR_A_PARAMETER[with_peer] * n_params
        if group and (used + need > free or len(group) == os.cpu_count()):
            yield group
            group, used = [], 0
        group.append(seed)
        used += need
    yield group


def _measure(seeds: list[int], with_peer: bool, kernels: bool) -> dict[int, Result]:
    """Each draw has a process. They are timed one at a time, once all are ready."""
    results: dict[int, Result] = {seed: {} for seed in seeds}
    with ExitStack() as stack, ThreadPoolExecutor(len(seeds)) as threads:
        workers = {seed: stack.enter_context(closing(Worker(DEADLINE_SECONDS))) for seed in seeds}

        def run(seed: int, function: Callable[..., Result], *arguments: Any) -> None:
            try:
                if "error" not in results[seed]:
                    results[seed] |= workers[seed].call(function, *arguments)
            except Exception as error:  # One broken draw should not cost the others' results.
                results[seed]["error"] = repr(error)

        list(threads.map(lambda seed: run(seed, prepare, seed, with_peer), seeds))
        for function in [time_setups] + [profile] * kernels:
            for seed in seeds:
                run(seed, function)
        list(threads.map(Worker.close, workers.values()))
    return results


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.shapes", description=__doc__)
    parser.add_argument("seeds", type=int, nargs="*", default=range(24), help="by default, 0 to 23")
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write every setup's milliseconds here")
    parser.add_argument("--kernels", action="store_true", help="list the time of each of our kernels")
    parser.add_argument("--no-peers", action="store_true", help="time only cupynn")
    options = parser.parse_args()
    if problem := gpu_problem():
        sys.exit(f"the benchmarks need a GPU: {problem}")
    results: dict[int, Result] = {}
    with_peer = not options.no_peers and any(map(find_spec, ("tinycudann", "native")))
    print(" seed", *(f"{mode + ' us':>9}  ratio" for mode in MODES), flush=True)
    for group in _groups(options.seeds, with_peer):
        results |= _measure(group, with_peer, options.kernels)
        print(*(line for seed in group for line in _lines(seed, results[seed])), sep="\n", flush=True)
        if options.json:
            options.json.write_text(json.dumps(results, indent=1))
    print(*(_summary(mode, results) for mode in MODES), sep="\n")
    sys.exit(any("error" in result for result in results.values()))


if __name__ == "__main__":
    main()
