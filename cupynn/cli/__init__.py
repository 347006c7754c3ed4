"""The `cupynn` command. Each subcommand is a module that imports what it needs only when it runs."""

import click

from cupynn._version import __version__
from cupynn.cli.bench import bench
from cupynn.cli.check import check
from cupynn.cli.fit import fit
from cupynn.cli.info import info
from cupynn.cli.render import render
from cupynn.cli.run import run


@click.group(commands=[bench, check, fit, info, render, run], context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(__version__, prog_name="cupynn")
def main() -> None:
    """Neural fields as CUDA kernels compiled at run time."""
