"""How the commands show warnings."""

from __future__ import annotations

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import click


@contextmanager
def plain_warnings() -> Iterator[None]:
    """Without the file and the line of our source, which mean nothing to someone who typed a command."""
    show_others = warnings.showwarning

    def show(message: Warning | str, category: type[Warning], *args: Any, **kwargs: Any) -> None:
        if category is UserWarning:
            click.echo(f"Warning: {message}", err=True)
        else:
            show_others(message, category, *args, **kwargs)

    with warnings.catch_warnings():
        warnings.showwarning = show
        yield
