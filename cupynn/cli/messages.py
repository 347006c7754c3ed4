"""How the commands show warnings."""

from __future__ import annotations

import warnings
from collections.abc import Iterator
from contextlib import contextmanager

import click


@contextmanager
def plain_warnings() -> Iterator[None]:
    """Without the file and the line of our source, which mean nothing to someone who typed a command."""
    with warnings.catch_warnings():
        warnings.showwarning = lambda message, *_, **__: click.echo(f"Warning: {message}", err=True)
        yield
