"""`cupynn render`."""

from __future__ import annotations

from typing import Any

import click

from cupynn.cli.messages import plain_warnings


@click.command()
@click.argument("fit", metavar="DIR", type=click.Path(readable=False))
@click.option("--out", metavar="DIR", required=True, help="The folder for the pictures. It is made if need be.")
@click.option("--cameras", metavar="FILE", help="A camera file, as for a fit. Its pictures need not exist.")
@click.option("--background", type=click.Choice(["black", "white"]), default="black", help="By default, black.")
@click.option("--depth", is_flag=True, help="Write depth maps too, in the folder depth.")
@click.option("--device", metavar="cpu|cuda|cuda:N", help="By default, the GPU if there is one.")
@click.option("--quiet", "-q", is_flag=True, help="Show no progress bar.")
def render(quiet: bool, **options: Any) -> None:
    """Draw new views of a fitted scene.

    DIR is the folder that `cupynn fit nerf` or `fit neus` wrote. Each frame of --cameras gives a PNG that is named
    after it. Without cameras, the result is orbit.gif.
    """
    from cupynn.apps import FitError, render_nerf

    try:
        with plain_warnings():
            written = render_nerf(progress=not quiet, **options)
    except (FitError, OSError) as error:
        raise click.ClickException(str(error)) from error
    except MemoryError as error:
        raise click.ClickException(f"out of memory ({error})") from error
    click.echo(f"Wrote {len(written):,} file(s) in {options['out']}.")
