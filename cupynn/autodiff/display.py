"""How an array looks in a terminal and in a notebook."""

from __future__ import annotations

import html

import numpy as np

from cupynn.autodiff import tape
from cupynn.autodiff.array import Array
from cupynn.runtime.device import Gpu

_EDGE = 5  # A table shows this many rows and columns from each end.


def _facts(array: Array) -> str:
    return f"shape={array.shape}, dtype={array.dtype}, device={array.device}" + ", traced" * array.traced


def _is_readable(array: Array) -> bool:
    return not (isinstance(array.device, Gpu) and array.device.capturing)


def text(array: Array) -> str:
    if not _is_readable(array):
        return f"Array(<being captured>, {_facts(array)})"
    values = np.array2string(np.asarray(tape.innermost(array)), separator=", ", prefix="Array(")
    return f"Array({values}, {_facts(array)})"


def _shown(size: int) -> list[int | None]:
    """The positions to show along an axis. None is the gap."""
    return [*range(size)] if size <= 2 * _EDGE + 1 else [*range(_EDGE), None, *range(size - _EDGE, size)]


def _row(label: object, cells: list[object], tag: str) -> str:
    filled = "".join(f"<{tag}>{'…' if cell is None else cell}</{tag}>" for cell in cells)
    return f"<tr><th>{'…' if label is None else label}</th>{filled}</tr>"


def table(array: Array) -> str:
    """The last axis runs across, and the others down."""
    if not (array.size and array.ndim and _is_readable(array)) or tape.detach(array).traced:
        return f"<pre>{html.escape(text(array))}</pre>"
    values = np.asarray(tape.detach(array)).reshape(-1, array.shape[-1])
    spec = ".5g" if array.dtype.kind == "f" else ""
    columns = _shown(values.shape[1])
    lines = [_row("", [*columns], "th")]
    for row in _shown(len(values)):
        label = None if row is None else ", ".join(map(str, np.unravel_index(row, array.shape[:-1] or (1,))))
        cells = [None if row is None or column is None else format(values[row, column], spec) for column in columns]
        lines.append(_row(label, [*cells], "td"))
    return f"<table><caption>Array: {html.escape(_facts(array))}</caption>{''.join(lines)}</table>"
