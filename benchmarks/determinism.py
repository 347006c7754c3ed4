"""What `deterministic=True` costs a training step. Usage: python -m benchmarks.determinism"""

from __future__ import annotations

from benchmarks.measure import on_gpu, release_memory
from cupynn.apps.bench.rows import training_step
from cupynn.apps.bench.timing import wall_times
from cupynn.apps.bench.workloads import WORKLOADS


def main() -> None:
    print(f"{'workload':16} {'usual ms':>9} {'deterministic':>14} {'ratio':>6}")
    for name in WORKLOADS:
        usual, deterministic = wall_times(*[on_gpu(training_step(name, flag)) for flag in (False, True)])
        print(f"{name:16} {usual:9.3f} {deterministic:14.3f} {deterministic / usual:6.2f}")
        release_memory()


if __name__ == "__main__":
    main()
