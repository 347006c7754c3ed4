"""A field's table of parameters, for notebooks."""

from __future__ import annotations

import html
import math
from collections.abc import Iterable

from cupynn.fields.spec.model import Model
from cupynn.fields.spec.views import blocks, tables


def html_table(title: str, model: Model) -> str:
    notes = {name: table.note for name, table in tables(model).items()}
    rows = [_row("th", ("View", "Shape", "Parameters", ""))]
    for name, (_, shape) in blocks(model).items():
        sizes = " × ".join(f"{size:,}" for size in shape)
        rows.append(_row("td", (name, sizes, f"{math.prod(shape):,}", notes.get(name, ""))))
    rows.append(_row("th", ("Stored in all", "", f"{model.n_params:,}", "")))
    return f"<div><code>{html.escape(title)}</code><table>{''.join(rows)}</table></div>"


def _row(tag: str, cells: Iterable[str]) -> str:
    return f"<tr>{''.join(f'<{tag}>{cell}</{tag}>' for cell in cells)}</tr>"
