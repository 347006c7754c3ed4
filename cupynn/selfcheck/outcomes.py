"""Runs a case beside NumPy, or only compiles it, and says how that went."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

from cupynn.runtime.device import CPU, Gpu, Limits
from cupynn.runtime.dry_run import DryRun
from cupynn.runtime.kernel import Kernel
from cupynn.selfcheck import passes
from cupynn.selfcheck.cases import Case

MOST_THREADS = 8  # Each compile takes a few hundred MB.


@dataclass(frozen=True)
class Outcome:
    case: Case
    path: str
    passed: bool
    detail: str


def kernels_of(case: Case, limits: Limits) -> list[Kernel]:
    device = DryRun(limits)
    case.compute(device)
    return list(dict.fromkeys(device.launched))


def path_of(kernels: Sequence[Kernel]) -> str:
    """How the network runs, if there is one."""
    entries = {kernel.entry for kernel in kernels}
    marks = {"layer": "layered", "weight_gradient": "streamed", "fused_network": "resident", "narrow_network": "narrow"}
    path = next((name for entry, name in marks.items() if entry in entries), "-")
    return f"{path}, wgmma" if any(kernel.warpgroups for kernel in kernels) else path


def outcomes(
    cases: Sequence[Case], limits: Limits, compile_kernel: Callable[[Kernel], object], gpu: Gpu | None
) -> Iterator[Outcome]:
    """Compiling takes nearly all the time, so it runs ahead on other threads. Without `gpu`, nothing else is done."""
    needs = [kernels_of(case, limits) for case in cases]
    pool = ThreadPoolExecutor(min(os.cpu_count() or 1, MOST_THREADS))
    try:
        compiles = {kernel: pool.submit(compile_kernel, kernel) for kernel in dict.fromkeys(sum(needs, []))}
        for case, kernels in zip(cases, needs, strict=True):
            try:
                for kernel in kernels:
                    compiles[kernel].result()
                passed, detail = _compare(case, gpu) if gpu else (True, f"{len(kernels)} kernel(s) compiled")
            except Exception as error:  # Whatever went wrong belongs in the table, with the other cases.
                passed, detail = False, f"{type(error).__name__}: {' '.join(str(error).split())[:500]}"
            yield Outcome(case, path_of(kernels), passed, detail)
    finally:
        pool.shutdown(cancel_futures=True)


def _compare(case: Case, gpu: Gpu) -> tuple[bool, str]:
    errors = passes.errors(case.compute(gpu), case.compute(CPU))
    worst = max(errors, key=errors.__getitem__)
    return errors[worst] <= case.tolerance, f"{errors[worst]:.1e} of {case.tolerance:.0e} allowed, in {worst}"
