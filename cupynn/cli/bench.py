"""`cupynn bench`."""

from __future__ import annotations

import click

from cupynn.cli.info import describe_installation
from cupynn.runtime import discovery

_ROW = "| {:20} | {:>9} | {} |"


@click.command()
@click.argument("pattern", default="")
def bench(pattern: str) -> None:
    """Time training and inference on this GPU, for the rows whose names match PATTERN.

    Each row is first compared with float64 on the CPU. It prints a table to paste into a report, and exits with status
    1 if a row fails.
    """
    from cupynn.apps.bench.rows import ROWS, matching
    from cupynn.apps.bench.timing import Work, wall_times

    try:
        names = matching(pattern, ROWS)
    except ValueError as error:
        raise click.UsageError(str(error)) from error
    if problem := discovery.gpu_problem():
        raise click.ClickException(f"it needs a GPU: {problem}")
    describe_installation()
    click.echo(f"\n{_ROW.format('Row', 'ms', 'Relative error')}\n{_ROW.format('-' * 20, '-' * 8 + ':', '-' * 14)}")
    gpu, failures = discovery.resolve("cuda"), 0
    for name in names:
        row = ROWS[name]
        try:
            error_found = row.check()
            milliseconds = wall_times(Work(row.set_up(), gpu.synchronize))[0] * row.steps_in_row
            click.echo(_ROW.format(name, f"{milliseconds:.3f}", f"{error_found:.1e}"))
        except (MemoryError, RuntimeError) as error:
            failures += 1
            click.echo(_ROW.format(name, "FAILED", str(error).replace("|", "/")))
    if failures:
        raise SystemExit(1)
