"""Reads a point cloud from a table of text, as scanners, scripts and spreadsheets save them."""

from __future__ import annotations

import re
from array import array
from collections.abc import Mapping, Sequence
from operator import itemgetter

import numpy as np

from cupynn.apps.files import text_lines
from cupynn.apps.sdf.geometry import Cloud

NO_NORMALS = "the point cloud has no normals"
_COLUMNS = ("x", "y", "z", "nx", "ny", "nz")
_NAME_THEM = f"add a header row that names the columns {' '.join(_COLUMNS)}"
_COMMENT = re.compile(r"#(?!N/A|[A-Z/0]+[!?])|//|%")  # But not a spreadsheet's error, which must be reported.
_Marks = Mapping[int, str]
_SEPARATORS = str.maketrans(dict.fromkeys(",;|", " "))
_DECIMAL_COMMAS = str.maketrans({",": ".", ";": " ", "|": " "})


def read_xyz(data: bytes) -> Cloud:
    lines = [line.replace('"', "").replace("'", "") for line in text_lines(data)]
    first = next((index for index, line in enumerate(lines) if _is_row(line)), None)
    if first is None:
        raise ValueError("no line holds a point: expected rows of the numbers x y z nx ny nz")
    marks = _DECIMAL_COMMAS if _has_decimal_commas(lines[first : first + 1000]) else _SEPARATORS
    width = len(_words(lines[first], marks))
    named = _named_columns(lines[:first], width)
    table = _parse(lines, first, marks, width, named or range(width))
    table = table if named else table[:, _guess_columns(table)]
    return Cloud(table[:, :3], table[:, 3:])


def _content(line: str) -> str:
    return _COMMENT.split(line, 1)[0]


def _words(line: str, marks: _Marks) -> list[str]:
    return _content(line).translate(marks).split()


def _is_number(word: str) -> bool:
    try:
        float(word)
    except ValueError:
        return False
    return True


def _is_row(line: str) -> bool:
    """Titles, headers and a count of points are not. A row with one bad cell is, so that it gets reported."""
    numbers = [_is_number(word) for word in _words(line, _SEPARATORS)]
    return sum(numbers) >= 3 and (numbers[0] or sum(numbers) > 2 * numbers.count(False) + 1)


def _has_decimal_commas(rows: list[str]) -> bool:
    """A comma is a decimal mark where something else separates the numbers."""
    text = "\n".join(map(_content, rows))
    return "." not in text and bool(re.search(r"\d,\d", text)) and bool(re.search(r"\d *[;|\t ] *[-+\d]", text))


def _parse(lines: list[str], first: int, marks: _Marks, width: int, columns: Sequence[int]) -> np.ndarray:
    values, pick = array("d"), itemgetter(*columns)
    for number, line in enumerate(lines[first:], first + 1):
        words = _words(line, marks)
        if not words or (first and line == lines[first - 1]):  # Joined files repeat their header.
            continue
        if len(words) != width:
            raise ValueError(f"line {number} has {len(words)} values, but line {first + 1} has {width}")
        try:
            values.extend(map(float, pick(words)))
        except ValueError:
            word = next(word for word in pick(words) if not _is_number(word))
            raise ValueError(f"line {number}: expected a number, got {word[:40]!r}") from None
    return np.frombuffer(values).reshape(-1, len(columns))


def _named_columns(preamble: list[str], width: int) -> list[int] | None:
    for line in reversed(preamble):
        line = re.sub(r"\(.*?\)|\[.*?\]|^[#/%\s]+", "", line.lower())  # Units, and the mark of a comment.
        cells = re.split(r"[,;|\t]", line) if re.search(r"[,;|\t]", line) else line.split()
        names = [re.sub(r"^norm(al)?s?", "n", re.sub(r"[\W_]", "", cell)) for cell in cells]
        names = [name for name in names if name]
        if set(names) >= set(_COLUMNS) and width - len(names) in (0, 1):  # An index column often has no name.
            return [width - len(names) + names.index(name) for name in _COLUMNS]
    return None


def _guess_columns(table: np.ndarray) -> list[int]:
    """Positions come first, after an index if there is one. Colours and intensities may lie around the normals."""
    start = int(table.shape[1] > 6 and bool(np.all(np.diff(table[:, 0]) == 1)))
    triples = {column: table[:, column : column + 3] for column in range(start + 3, table.shape[1] - 2)}
    if not triples:
        raise ValueError(f"{NO_NORMALS}: expected the six columns x y z nx ny nz, got {table.shape[1]}")
    found = [column for column, triple in triples.items() if (triple < 0).any()]
    if not found:
        raise ValueError(f"{NO_NORMALS}: the columns after x y z are never negative, so they seem to be colours")
    if len(triples) > 1:
        found = [column for column in found if np.mean(abs(np.linalg.norm(triples[column], axis=1) - 1) < 0.02) > 0.8]
    if len(found) != 1:
        raise ValueError(f"cannot tell which of the {table.shape[1]} columns are the normals; {_NAME_THEM}")
    return [*range(start, start + 3), *range(found[0], found[0] + 3)]
