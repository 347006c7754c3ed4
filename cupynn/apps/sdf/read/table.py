"""Reads a point cloud from a table of text, as scanners, scripts and spreadsheets save them."""

from __future__ import annotations

import io
import re
from array import array
from contextlib import suppress
from dataclasses import dataclass

import numpy as np

from cupynn.apps.files import check_size, plain_text
from cupynn.apps.sdf.geometry import Cloud
from cupynn.apps.sdf.read.columns import guessed, named
from cupynn.apps.sdf.read.dialect import COMMENT, Dialect, sniff
from cupynn.apps.sdf.read.polygons import MOST_ITEMS
from cupynn.apps.sdf.read.text import is_number, pieces

MOST_COLUMNS = 4096
_LONGEST_LINE = 2**17
_SUMMARY = re.compile(r"(grand |sub)?(totals?|sum|mean|average):?", re.IGNORECASE)  # Labels a row that is no point.
_SAMPLES = 1000  # Rows from which the dialect is told.


@dataclass(frozen=True)
class _Layout:
    dialect: Dialect
    first: int  # The number of the first row's line.
    width: int
    has_gaps: bool  # Whether empty cells count, which takes a header with a cell for each.
    used: list[int]
    preamble: frozenset[str]  # Joined files repeat it.

    def cells(self, line: str) -> list[str]:
        cells = self.dialect.cells(COMMENT.sub("", line))
        if not self.has_gaps:
            return [cell for cell in cells if cell]
        while cells and not cells[-1]:
            cells.pop()
        return cells + [""] * (self.width - len(cells)) if cells else []


def read_table(data: bytes) -> Cloud:
    text = plain_text(data)
    check_size(text.count("\n"), MOST_ITEMS, "lines")
    if any(text.find("\n", at, at + _LONGEST_LINE // 2) < 0 for at in range(0, len(text) - _LONGEST_LINE // 2, 2**14)):
        raise ValueError(f"a line is longer than {_LONGEST_LINE // 2:,} characters; expected one point in each")
    head = next(pieces(text), "").split("\n")
    first = next((index for index, line in enumerate(head) if _is_row(line)), None)
    if first is None:
        raise ValueError("no line holds a point: expected rows of the numbers x y z, and perhaps nx ny nz")
    start = sum(len(line) + 1 for line in head[:first])
    rows = _sample(text, start)
    dialect = sniff(rows)
    _check_above(head[:first], dialect, rows[0])
    header, has_gaps = _header(head[:first], dialect, rows[0])
    cells = [[cell for cell in dialect.cells(row) if cell or has_gaps] for row in rows]
    width = len(header) if has_gaps else len(cells[0])
    check_size(width, MOST_COLUMNS, "columns")

    position, normal = named(header)
    used = (
        position + normal if position and normal else _numeric(cells, width, dialect, position or normal or [], header)
    )
    layout = _Layout(dialect, first + 1, width, has_gaps, used, frozenset(line.strip() for line in head[:first]))
    table = _parse(text, start, layout)
    position, normal = (columns and [used.index(column) for column in columns] for columns in (position, normal))
    position, normal = guessed(table, position, normal)
    return Cloud(_columns(table, position), None if normal is None else _columns(table, normal))


def _columns(table: np.ndarray, columns: list[int]) -> np.ndarray:
    return table[:, columns[0] : columns[0] + 3] if np.diff(columns).tolist() == [1, 1] else table[:, columns]


def _is_row(line: str) -> bool:
    """Titles, headers and a count of points are not. A row with a name or a bad cell is, so that it is not lost."""
    words = Dialect("").cells(re.sub("['\"\u2019]", "", COMMENT.sub("", line)))
    numbers = [is_number(word) for word in words]
    if words == [str(column) for column in range(len(words))] and (len(words) > 3 or "," in line):
        return False  # They are pandas' names for unnamed columns.
    fractions = sum(number and "." in word for number, word in zip(numbers, words, strict=True))
    return sum(numbers) >= 3 and (numbers[0] or fractions >= 3 or sum(numbers) > 2 * numbers.count(False))


def _sample(text: str, start: int) -> list[str]:
    """The first row, and others from all over the file."""
    starts = {text.find("\n", at) + 1 for at in np.linspace(start, len(text), _SAMPLES, dtype=int).tolist()}
    lines = (text[at : text.find("\n", at) + 1 or None].rstrip("\n") for at in [start, *sorted(starts - {0})])
    return [COMMENT.sub("", line) for line in lines if _is_row(line)]


def _check_above(preamble: list[str], dialect: Dialect, row: str) -> None:
    """A first row of three cells, of which one is bad, must not pass for a title."""
    cells = dialect.cells(COMMENT.sub("", preamble[-1])) if preamble else []
    bad = [cell for cell in cells if not is_number(dialect.plain(cell))]
    if len(cells) == len(dialect.cells(row)) == 3 and len(bad) == 1:
        raise ValueError(f"line {len(preamble)}: expected a number, got {bad[0][:40]!r}")


def _header(preamble: list[str], dialect: Dialect, row: str) -> tuple[list[str], bool]:
    """A name for each of a row's cells, or none; and whether that counts the empty cells."""
    values = dialect.cells(row)
    width = sum(map(bool, values))
    for line in reversed(preamble):
        line = re.sub(r"^\s*[#/%]+ *", "", line)
        if dialect.separator.strip(" ") and len(cells := dialect.cells(line)) == len(values) and any(named(cells)):
            return cells, True
        # A unit or an index in brackets becomes one word with its name, and a title such as "Columns:" goes.
        line = re.sub(r"\s*(\(.*?\)|\[.*?\])", lambda found: "[" + re.sub(r"\W", "", found[1]) + "]", line)
        line = re.sub(r"^[\w\[\] ]+: |^\[\w*\]", "", line)
        splits = [re.split(r"[,;|\t]", line), re.split(r"\s{2,}", line), Dialect("").cells(line)]
        candidates = [[cell for cell in cells if cell.strip(" \"'")] for cells in splits]
        for cells in candidates:
            if width - len(cells) in (0, 1) and any(named(cells)):  # An index column often has no name.
                return [""] * (width - len(cells)) + cells, False
        for cells in candidates:
            if (position := named(cells)[0]) and dialect.separator.strip(" ") and len(cells) > len(values):
                return dialect.cells(line), True  # The rows leave out their last, empty cells.
            if (
                position
                and position != [0, 1, 2]
                and all(len(cell.split()) < 3 for cell in cells)
                and len(cells) < 2 * width
            ):
                if len(candidates[0]) > 1:
                    raise ValueError(f"its header names {len(cells)} columns, but its first row has {width} values")
    return [], False


def _numeric(cells: list[list[str]], width: int, dialect: Dialect, known: list[int], header: list[str]) -> list[int]:
    """The columns that hold numbers. Under a header that names the position, only those that may hold a normal."""
    rows = [row for row in cells if len(row) >= width] or [cells[0] + [""] * width]
    shares = [np.mean([is_number(dialect.plain(row[column])) for row in rows]) for column in range(width)]
    if not header:
        return [column for column in range(width) if shares[column] > 0.5]
    others = [column for column in range(width) if shares[column] == 1 and column not in known]
    return sorted(known + (others if len(others) >= 3 else []))


def _parse(text: str, start: int, layout: _Layout) -> np.ndarray:
    values, number = array("d"), layout.first
    for piece in pieces(text, start):
        values.frombytes(_parse_piece(piece, number, layout).tobytes())
        number += piece.count("\n")
    return np.frombuffer(values).reshape(-1, len(layout.used))


def _parse_piece(piece: str, first: int, layout: _Layout) -> np.ndarray:
    """NumPy reads a piece that is all numbers. Any other has to be gone through, to pass over or to name the rest."""
    dialect = layout.dialect
    if '"' not in piece and re.search(r"\d", piece):
        with suppress(ValueError):
            table = np.loadtxt(io.StringIO(dialect.spaced(piece)), comments=None, ndmin=2)
            if table.shape[1] == layout.width:
                return table[:, layout.used]
    values = array("d")
    for number, line in enumerate(piece.split("\n"), first):
        cells = layout.cells(line)
        if not cells or line.strip() in layout.preamble or _SUMMARY.fullmatch(cells[0]):
            continue
        if len(cells) != layout.width:
            if len(cells) == 1 and cells[0].isdigit() and any(map(str.isdigit, layout.preamble)):
                continue  # The count of the next scan's points.
            raise ValueError(f"line {number} has {len(cells)} values, but line {layout.first} has {layout.width}")
        for column in layout.used:
            try:
                values.append(float(dialect.plain(cells[column])))
            except ValueError:
                raise ValueError(f"line {number}: expected a number, got {cells[column][:40]!r}") from None
    return np.asarray(values)
