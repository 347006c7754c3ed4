"""Checks, then times, each row whose name matches PATTERN, and compares it with the best peer on the same card.

A peer that is importable (tiny-cuda-nn, or JAX with Optax) is timed on the same work. Otherwise its recorded time
stands in, and the last column says so. `ratio` is the peer's time over ours, and `x floor` is ours over the floor.
"""

from __future__ import annotations

import argparse
import json
import os
import sys
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from benchmarks import floors, peers, torch_rows
from benchmarks.worker import Worker
from cupynn.apps.bench import rows
from cupynn.runtime.discovery import gpu_problem
from cupynn.runtime.dry_run import SHARED_KIB

Result = dict[str, Any]

RECORDED = json.loads(Path(__file__).with_name("recorded.json").read_text())  # The best peer's milliseconds.
_COLUMNS = {  # A heading and the number of decimals.
    "wall_ms": ("wall ms", 4),
    "gpu_ms": ("GPU ms", 4),
    "peak_mib": ("MiB", 0),
    "floor_ms": ("floor ms", 3),
    "over_floor": ("x floor", 1),
    "peer_ms": ("peer ms", 3),
    "recorded_ms": ("recorded", 3),
    "ratio": ("ratio", 2),
    "target": ("target", 1),
}


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__)
    parser.add_argument("pattern", nargs="?", default="", help="a regular expression")
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write the results here")
    parser.add_argument("--kernels", action="store_true", help="list each launch's time, and each setup of a peer")
    parser.add_argument("--no-peers", action="store_true", help="use the peers' recorded times")
    parser.add_argument("--capability", type=int, choices=SHARED_KIB, help="use only an older card's instructions")
    options = parser.parse_args()
    try:
        names = rows.matching(options.pattern, RECORDED)
    except ValueError as error:
        parser.error(str(error))
    if problem := gpu_problem():
        sys.exit(f"the benchmarks need a GPU: {problem}")
    if options.capability:
        os.environ["BENCHMARK_CAPABILITY"] = str(options.capability)  # For `measure`, in every process.
    card, results = run(names)
    report(card, results, options)
    sys.exit(any("error" in result for result in results.values()))


def run(names: list[str]) -> tuple[str, dict[str, Result]]:
    """The card's name, and our own figures."""
    from benchmarks import measure
    from cupynn.runtime.cuda import Cuda, current_index

    card, has_torch = Cuda(current_index()).model, find_spec("torch") is not None
    chosen = {name: measure.ROWS[name] for name in names if has_torch or name in rows.ROWS}
    results: dict[str, Result] = {name: {} for name in chosen}

    def prepare(name: str) -> None:
        with _noting_failure(results[name], "measuring memory and checking"), closing(Worker()) as worker:
            results[name]["peak_mib"] = worker.call(measure.peak_mib, name)
            results[name]["check_error"] = worker.call(measure.check, name)

    with ThreadPoolExecutor(measure.processes_at_once()) as threads:  # It also compiles the rows side by side.
        list(threads.map(prepare, chosen))
    for name, row in chosen.items():
        if "error" not in results[name]:
            with _noting_failure(results[name], "timing"):
                measure.release_memory()
                results[name]["wall_ms"] = measure.wall_ms(row.set_up()) * row.steps_in_row
    measure.release_memory()
    with closing(Worker()) as worker:
        for name, row in chosen.items():
            if has_torch and "error" not in results[name]:
                with _noting_failure(results[name], "profiling"):
                    results[name]["kernels_us"] = kernels = worker.call(measure.kernel_times, name)
                    results[name]["gpu_ms"] = sum(map(sum, kernels.values())) / 1e3 * row.steps_in_row
    return card, results


@contextmanager
def _noting_failure(result: Result, doing: str) -> Iterator[None]:
    """One broken row should not cost the others' results."""
    try:
        yield
    except Exception as error:
        result.setdefault("error", f"while {doing}: {error!r}")


def report(card: str, results: dict[str, Result], options: argparse.Namespace) -> None:
    """Prints and saves each row as soon as its peers have run, so that an interruption keeps what was measured."""

    def save() -> None:
        if options.json:
            options.json.write_text(json.dumps({"card": card, "rows": results}, indent=1))

    print(f"{card}\n{'row':20}", *(f"{heading:>9}" for heading, _ in _COLUMNS.values()), " peer", flush=True)
    save()
    with closing(Worker()) as worker:
        runner = peers.Runner(worker)
        for name, result in results.items():
            steps = (rows.ROWS | torch_rows.ROWS)[name].steps_in_row
            setups = [] if options.no_peers else peers.setups(name)
            result["peer_setups"] = {setup.name: runner.outcome(setup, steps) for setup in setups}
            if name in torch_rows.ROWS and "wall_ms" in result:
                _time_in_turns(runner, name, setups, result)
            result |= _comparison(name, card, result)
            print(*_lines(name, result, options.kernels), sep="\n", flush=True)
            save()


def _time_in_turns(runner: peers.Runner, name: str, setups: list[peers.Setup], result: Result) -> None:
    """Replaces the times of a row that the host bounds, and of its peers, with ones taken side by side."""
    working = [setup for setup in setups if "wall_ms" in result["peer_setups"][setup.name]]
    ours, idle = (peers.Setup(name, f"benchmarks.torch_rows:{work}", (name,)) for work in ("work", "idle_work"))
    result["wall_ms"], result["idle_ms"], *times = runner.in_turns(ours, idle, *working)
    result["peer_setups"] |= {setup.name: {"wall_ms": time} for setup, time in zip(working, times, strict=True)}


def _comparison(name: str, card: str, result: Result) -> Result:
    recorded = next((time for model, time in RECORDED[name].items() if model in card), None)
    peer, peer_ms = peers.best(result["peer_setups"], recorded)
    stages, wall_ms = floors.stages(name, card), result.get("wall_ms")
    floor_ms = floors.floor(stages) if stages else None
    return {
        "floor_ms": floor_ms,
        "floor_stages_ms": stages,
        "over_floor": wall_ms and floor_ms and wall_ms / floor_ms,
        "peer": peer,
        "peer_ms": peer_ms,
        "recorded_ms": recorded,
        "ratio": wall_ms and peer_ms and peer_ms / wall_ms,
        "target": RECORDED[name]["target"],
    }


def _lines(name: str, result: Result, in_detail: bool) -> list[str]:
    cells = [
        " " * 9 if result.get(key) is None else f"{result[key]:9.{digits}f}" for key, (_, digits) in _COLUMNS.items()
    ]
    lines = [f"{name:20} {' '.join(cells)}  {result['peer'] or ''}"]
    if "error" in result:
        lines.append(f"    {result['error']}")
    if "idle_ms" in result:
        ratio = f", a ratio of {result['peer_ms'] / result['idle_ms']:.2f}" if result["peer_ms"] else ""
        lines.append(f"    around a module that computes nothing: {result['idle_ms']:.3f} ms{ratio}")
    for kernel, times in result.get("kernels_us", {}).items() if in_detail else ():
        lines.append(f"    {kernel[:40]:40} {' '.join(f'{time:.1f}' for time in times)}")
    for setup, outcome in result["peer_setups"].items():
        ((kind, value),) = outcome.items()
        if in_detail or kind == "error":
            lines.append(f"    {setup}: " + (f"{value:.4f} ms" if kind == "wall_ms" else f"{kind}: {value[:300]}"))
    return lines


if __name__ == "__main__":
    main()
