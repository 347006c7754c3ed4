"""How a table of text separates its cells and writes its numbers."""

from __future__ import annotations

import csv
import re
from collections import Counter
from dataclasses import dataclass
from itertools import pairwise

COMMENT = re.compile(r"(#(?!N/A|[A-Z/0]+[!?])|//|%).*")  # But not a spreadsheet's error, which must be reported.
_ANY = ",;|"
_GROUPINGS = {".": ", '\u2019", ",": ". '\u2019"}  # What may stand between thousands, for each decimal mark.
_NUMBERS = {
    mark: re.compile(rf"[-+]?([1-9]\d{{0,2}}([{between}]\d{{3}})+|\d*)([{mark}]\d*)?([eE][-+]?\d+)?")
    for mark, between in _GROUPINGS.items()
}
_NUMERAL = re.compile(r"[-+]?[.,]?\d[\d.,' \u2019]*([eE][-+]?\d+)?(?<![, ])")


@dataclass(frozen=True)
class Dialect:
    separator: str  # One character; a space for any white space; or nothing, for that and commas, semicolons and bars.
    decimal: str = "."
    grouping: str = ""  # The marks between thousands.

    def cells(self, line: str) -> list[str]:
        """With the empty ones, if there is one separator."""
        if self.separator.strip(" "):
            cells = next(csv.reader([line], delimiter=self.separator, skipinitialspace=True), [])
            return [cell.strip().strip("'") for cell in cells]
        line = line if self.separator else line.translate(dict.fromkeys(map(ord, _ANY), " "))
        return [word.strip("\"'") for word in re.findall(r'"[^"]*"|\S+', line)]

    def plain(self, numbers: str) -> str:
        """As Python writes them."""
        if self.grouping:
            numbers = re.sub(rf"(?<=\d)[{self.grouping}](?=\d{{3}}(?!\d))", "", numbers)
        return numbers.translate({ord(","): ".", ord("."): ","}) if self.decimal == "," else numbers

    def spaced(self, rows: str) -> str:
        """Rows of nothing but numbers, as plain ones between spaces."""
        if self.separator == ",":
            return rows.replace(",", " ")
        rows = self.plain(rows)
        for mark in self.separator or _ANY:
            rows = rows.replace(mark, " ")
        return rows


def sniff(rows: list[str]) -> Dialect:
    """From some of the rows, without their comments."""
    for separator in ";|\t, ":
        if sum(separator in row.strip() for row in rows) <= len(rows) / 2:
            continue
        table = [Dialect(separator).cells(row) for row in rows]
        numerals = [[cell for cell in cells if _NUMERAL.fullmatch(cell)] for cells in table]
        if sum(len(found) >= 3 for found in numerals) <= len(rows) / 2:
            continue
        cells = {cell for found in numerals for cell in found}
        misfits = {mark: sum(not pattern.fullmatch(cell) for cell in cells) for mark, pattern in _NUMBERS.items()}
        if min(misfits.values()) > len(cells) / 20 or (separator == "," and _has_decimal_commas(rows)):
            continue
        if separator == ",":
            _check_commas(table)
        if separator in ", ":
            _check_split(table, separator)
        if not any(misfits.values()):
            _check_points(numerals)
        if misfits["."] == misfits[","] and (example := min((cell for cell in cells if "," in cell), default="")):
            raise ValueError(
                f"cannot tell whether the comma in {example!r} is a decimal mark or separates thousands; "
                "save the table with decimal points and no thousands separators"
            )
        decimal = min(".,", key=misfits.__getitem__)
        grouped = "".join(cell for cell in cells if _NUMBERS[decimal].fullmatch(cell))
        return Dialect(separator, decimal, "".join(mark for mark in _GROUPINGS[decimal] if mark in grouped))
    return Dialect("")


def _has_decimal_commas(rows: list[str]) -> bool:
    """Whether spaces separate the numbers, so that the commas are inside them."""
    return sum(len(re.findall(r"\d +[-+]?\d", row)) >= 2 and '"' not in row for row in rows) > len(rows) / 2


def _check_points(table: list[list[str]]) -> None:
    """Every point here stands before three digits. Beside 437 in one column, 1.512 may well be a whole number too."""
    for column in zip(*table, strict=False):
        dotted = [cell for cell in column if "." in cell]
        if len(dotted) > 3 and len({cell for cell in column if "." not in cell}) > 3:
            raise ValueError(
                f"cannot tell whether the point in {dotted[0]!r} is a decimal mark or separates thousands; "
                "save the table without thousands separators, and with as many decimals in each row"
            )


def _check_split(table: list[list[str]], separator: str) -> None:
    """Two columns that always hold a few digits and then three with a fraction are one number, as 5 651.18 is."""
    split = Counter(
        column
        for cells in table
        for column, pair in enumerate(pairwise(cells))
        if re.fullmatch(r"[-+]?\d{1,3} \d{3}[.,]\d+", " ".join(pair))
    )
    if sum(count > 0.9 * len(table) for count in split.values()) > 1:
        raise ValueError(
            f"{'commas' if separator == ',' else 'spaces'} seem to stand both between the values and inside them, as "
            f"in {separator.join(table[0])[:60]!r}; save the table with no thousands separators"
        )


def _check_commas(table: list[list[str]]) -> None:
    """A whole number before one with a leading zero is what is left of 12,045.6 or of 12,045 when commas separate."""
    split = {
        column: f"{before},{after}"
        for cells in table
        for column, (before, after) in enumerate(zip(cells, cells[1:], strict=False))
        if re.fullmatch(r"[-+]?(0|[1-9]\d*)", before) and re.fullmatch(r"0\d+(\.\d*)?", after)
    }
    if len(split) > 1:
        raise ValueError(
            f"commas seem to stand both between the values and inside them, as in {split[min(split)]!r}; "
            "save the table with decimal points and no thousands separators"
        )
