"""Checks, then times, each row whose name matches PATTERN, and compares it with the best peer on the same card."""

from __future__ import annotations

import argparse
import json
import re
import sys
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from cupynn.runtime.discovery import gpu_problem

RECORDED = json.loads(Path(__file__).with_name("recorded.json").read_text())  # The best peer's milliseconds.


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__)
    parser.add_argument("pattern", nargs="?", default="", help="a regular expression")
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write the results here")
    parser.add_argument("--kernels", action="store_true", help="list each launch's time")
    options = parser.parse_args()
    if problem := gpu_problem():
        sys.exit(f"the benchmarks need a GPU: {problem}")
    card, results = run(options.pattern)
    print(f"{card}; peers' times are recorded ones\n{'row':22}    wall ms     GPU ms    MiB   peer ms  ratio target")
    for name, result in results.items():
        print(f"{name:22}", _line(result))
        for kernel, times in result.get("kernels_us", {}).items() if options.kernels else ():
            print(f"    {kernel[:40]:40}", *(f"{time:.1f}" for time in times))
    if options.json:
        options.json.write_text(json.dumps({"card": card, "rows": results}, indent=1))
    sys.exit(any("error" in result for result in results.values()))


def run(pattern: str) -> tuple[str, dict[str, dict[str, Any]]]:
    from benchmarks import measure, rows, torch_rows
    from cupynn.runtime.cuda import Cuda, current_index

    card, has_torch = Cuda(current_index()).model, find_spec("torch") is not None
    available = rows.ROWS | (torch_rows.ROWS if has_torch else {})
    chosen = {name: available[name] for name in RECORDED if name in available and re.search(pattern, name)}
    results: dict[str, dict[str, Any]] = {}
    for name, row in chosen.items():
        try:
            result: dict[str, Any] = {"check_error": row.check()}
            measure.release_memory()
            result |= measure.wall_and_memory(row.set_up)
            result["wall_ms"] *= row.steps_in_row
            peer = next((time for model, time in RECORDED[name].items() if model in card), None)
            result |= {"peer_ms": peer, "ratio": peer and peer / result["wall_ms"], "target": RECORDED[name]["target"]}
        except Exception as error:  # One broken row should not cost the others' results.
            result = {"error": repr(error)}
        results[name] = result
    for name, row in chosen.items():  # Last, because the profiler slows every launch after it.
        if has_torch and "error" not in results[name]:
            kernels = measure.kernel_times(row.set_up())
            results[name] |= {"gpu_ms": sum(map(sum, kernels.values())) / 1e3 * row.steps_in_row, "kernels_us": kernels}
    return card, results


def _line(result: dict[str, Any]) -> str:
    columns = {
        "wall_ms": (10, 4),
        "gpu_ms": (10, 4),
        "peak_mib": (6, 0),
        "peer_ms": (9, 3),
        "ratio": (6, 2),
        "target": (6, 1),
    }
    cells = [
        " " * size if result.get(key) is None else f"{result[key]:{size}.{digits}f}"
        for key, (size, digits) in columns.items()
    ]
    return str(result.get("error") or " ".join(cells))


if __name__ == "__main__":
    main()
