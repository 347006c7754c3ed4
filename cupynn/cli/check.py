"""`cupynn check`."""

from __future__ import annotations

import time
from collections.abc import Iterator
from functools import partial
from typing import TYPE_CHECKING

import click

from cupynn.cli.info import describe_installation
from cupynn.runtime import discovery, disk_cache
from cupynn.runtime.dry_run import SHARED_KIB, typical_limits

if TYPE_CHECKING:
    from cupynn.selfcheck.outcomes import Outcome

_ROW = "| {:39} | {:15} | {:6} | {} |"


@click.command()
@click.option("--device", metavar="cuda:N", help="The GPU to check. By default, the current one.")
@click.option(
    "--arch",
    type=click.Choice(list(map(str, SHARED_KIB))),
    metavar="NN",
    help="Only compile, for a compute capability such as 86 for 8.6. This needs no GPU.",
)
def check(device: str | None, arch: str | None) -> None:
    """Run the kernels on this GPU, and compare them with NumPy.

    It prints a table to paste into a bug report, and exits with status 1 if any result differs.
    """
    if device and arch:
        raise click.UsageError("--arch only compiles, so it takes no --device")
    start, failures = time.monotonic(), 0
    describe_installation()
    outcomes = _compiled(int(arch)) if arch else _compared(device or "cuda")
    click.echo("\n" + _ROW.format("Case", "Path", "Result", "Detail"))
    click.echo(_ROW.format("-" * 39, "-" * 15, "-" * 6, "-" * 6))
    for total, outcome in enumerate(outcomes, 1):  # noqa: B007 (the total is read after the loop)
        failures += not outcome.passed
        detail = outcome.detail.replace("|", "/")
        click.echo(_ROW.format(outcome.case.name, outcome.path, "ok" if outcome.passed else "FAILED", detail))
    verdict = f"compiled for sm_{arch}, and none was run" if arch else f"agree with NumPy on {device or 'the GPU'}"
    click.echo(f"\n{total - failures} of {total} cases {verdict} ({time.monotonic() - start:.0f} s).")
    if failures:
        raise SystemExit(1)


def _compared(name: str) -> Iterator[Outcome]:
    from cupynn.selfcheck.cases import CASES
    from cupynn.selfcheck.outcomes import outcomes

    if name == "cpu":
        raise click.UsageError("the CPU is what a GPU is compared with; give --device cuda:N, or --arch")
    try:
        gpu = discovery.resolve(name)
    except (RuntimeError, ValueError) as error:
        raise click.ClickException(f"{error}. To compile without a GPU, add --arch") from error
    from cupynn.runtime.cuda import Cuda

    assert isinstance(gpu, Cuda)
    return outcomes(CASES, gpu.limits, gpu.load, gpu)


def _compiled(capability: int) -> Iterator[Outcome]:
    from cupynn.selfcheck.cases import CASES
    from cupynn.selfcheck.outcomes import outcomes

    disk_cache.prepare()
    try:
        from cupynn.runtime import compiler

        compiler.check_target(f"sm_{capability}", capability)
    except ModuleNotFoundError as error:
        raise click.ClickException(f"compiling needs CuPy; run: {discovery.install_command(12)}") from error
    except (ImportError, RuntimeError) as error:
        raise click.ClickException(f"CuPy cannot compile: {error}") from error

    def each() -> Iterator[Outcome]:
        limits = typical_limits(capability, compiler.has_warpgroups(capability))
        with compiler.without_gpu():
            yield from outcomes(CASES, limits, partial(compiler.compile_only, capability=capability), None)

    return each()
