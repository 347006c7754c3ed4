"""Which columns of a table are the position and the normal: by their names, or else by their values."""

from __future__ import annotations

import re
from collections import defaultdict

import numpy as np

from cupynn.apps.sdf.geometry import dot

_NAME_THEM = "add a header row that names the columns x y z, and nx ny nz if there are normals"
_POSITION = re.compile(r"|p|x|pts?|points?|pos(itions?)?|(point|coord)?coor(d(inate)?s?)?|vert(ex|ices)?|loc(ation)?")
_NORMAL = re.compile(r"n|nrm|.*norm(al)?(s|en?)?(vector)?")
_NOT_POSITION = re.compile(r".*(colou?r|rgb|tcoord|tex|vel|force|disp|scale|rot).*")
_LENGTH = r"([mcdkuμn]?m|ft|in|inch|met(?:er|re)s?)"
_UNITS = rf"\((?![xyz0-3]\)).*?\)|\[(?![xyz0-3]\]).*?\]|[\s_/]+(in )?{_LENGTH}$"  # P[0] and pos(x) have none.
_SYNONYMS = {"easting": "x", "east": "x", "northing": "y", "north": "y", "elevation": "z", "elev": "z", "height": "z"}
_INITIALS = {"e": "x", "n": "y", "h": "z", "u": "z"}  # A surveyor's, which mean that only when they come together.


def named(header: list[str]) -> tuple[list[int] | None, list[int] | None]:
    """The position's columns and the normal's, where the header names them."""
    names = [re.sub(r"[\W_]", "", re.sub(_UNITS, "", cell.lower().strip())) for cell in header]
    vectors = _vectors(names)
    whole = [stem for stem, axes in vectors.items() if len(axes) == 3]
    normals = [stem for stem in whole if _NORMAL.fullmatch(stem)]
    others = [stem for stem in whole if stem not in normals and not _NOT_POSITION.fullmatch(stem)]
    positions = [""] if "" in whole else [stem for stem in others if _POSITION.fullmatch(stem)] or others
    if not positions and {name[:3] for name in names} >= {"lat", "lon"}:
        raise ValueError("its positions are latitudes and longitudes; project them to x, y and z in one unit")
    if not positions and len(vectors.get("", ())) == 2:
        lacking = next(letter for axis, letter in enumerate("xyz") if axis not in vectors[""])
        raise ValueError(f"its header names no column {lacking}; {_NAME_THEM}")

    def columns(stems: list[str], what: str) -> list[int] | None:
        found = [column for stem in stems for axis in range(3) for column in vectors[stem][axis]]
        if len(found) > 3:
            listed = ", ".join(header[column] for column in sorted(found))[:120]
            raise ValueError(f"cannot tell which of the columns {listed} are the {what}; rename the others")
        return found or None

    position = columns(positions, "position")
    _check_units([header[column] for column in position or []])
    return position, columns(normals, "normal")


def _vectors(names: list[str]) -> dict[str, dict[int, list[int]]]:
    """For each stem, the columns of each of its axes. Numbered ones run from 0 to 2 or from 1 to 3, and no further."""
    is_survey = {"e", "n"} <= set(names) and not {"x", "y"} & set(names)
    synonyms = _SYNONYMS | (_INITIALS if is_survey else {})
    vectors: dict[str, dict[int, list[int]]] = defaultdict(lambda: defaultdict(list))
    numbered: dict[str, list[tuple[int, int]]] = defaultdict(list)
    for column, name in enumerate(names):
        if name in synonyms and synonyms[name] not in names:
            name = synonyms[name]
        if found := re.fullmatch(r"(.*\D)(\d{1,9})", name):
            numbered[found[1]].append((int(found[2]), column))
        for axis, letter in enumerate("xyz"):
            for stem in {name.removeprefix(letter), name.removesuffix(letter)} - {name}:
                vectors[stem][axis].append(column)
    for stem, entries in numbered.items():
        if (numbers := {number for number, _ in entries}) in ({0, 1, 2}, {1, 2, 3}):
            for number, column in entries:
                vectors[stem][number - min(numbers)].append(column)
    return vectors


def _check_units(cells: list[str]) -> None:
    units = {unit for cell in cells for unit in re.findall(rf"[\s_/(\[]{_LENGTH}\W*$", cell.lower())}
    if len({re.sub("^met.*", "m", unit).replace("μ", "u").removesuffix("ch") for unit in units}) > 1:
        raise ValueError(f"its columns {', '.join(cells)[:120]} are in different units; convert them to one")


def guessed(
    table: np.ndarray, position: list[int] | None, normal: list[int] | None
) -> tuple[list[int], list[int] | None]:
    """What the header left open. The position comes first, after an id if there is one. A normal has unit length."""
    rest = [column for column in range(table.shape[1]) if column not in (position or []) + (normal or [])]
    sample = table[:: 1 + len(table) // 2**16]
    is_headless = position is None
    if position is None:
        while len(rest) > 3 and _is_id(table[:, rest[0]], sample[:, rest[1]]):
            rest.pop(0)
        if len(rest) < 3:
            raise ValueError(f"expected the three columns x y z, got {len(rest)} with numbers")
        if normal is None and len(rest) > 5 and _is_unit(sample[:, rest[:3]]) and _is_other(sample, rest):
            return rest[3:6], rest[:3]
        if len(rest) > 3 and not _is_unit(sample[:, rest[3:6]]) and _may_be_label(table[:, rest[0]], sample[:, rest]):
            raise ValueError(f"cannot tell whether column {rest[0] + 1} is x, or a label or a time; {_NAME_THEM}")
        position, rest = rest[:3], rest[3:]
    if normal is not None:
        return position, normal
    triples = [rest[start : start + 3] for start in range(len(rest) - 2)]
    found = [triple for triple in triples if (sample[:, triple] < 0).any()]  # Colours never are.
    if len(triples) > 1 or not is_headless:
        found = [triple for triple in found if _is_unit(sample[:, triple])]
    if len(found) > 1:
        raise ValueError(f"cannot tell which of the {table.shape[1]} columns are the normals; {_NAME_THEM}")
    return position, found[0] if found else None


def _is_whole(values: np.ndarray) -> bool:
    return bool((values == np.rint(values)).all())


def _all_differ(column: np.ndarray) -> bool:
    return len(column) > 8 and bool(np.diff(np.sort(column)).all())


def _is_id(column: np.ndarray, following: np.ndarray) -> bool:
    """Whole numbers that all differ, in any order and with any gaps.

    Before another whole column, they must be too close together to differ by chance, as whole coordinates may.
    """
    if not _is_whole(column) or not _all_differ(column):
        return False
    return not _is_whole(following) or bool(np.ptp(column) < len(column) * max(len(column) / 20, 2))


def _may_be_label(first: np.ndarray, sample: np.ndarray) -> bool:
    """Whether the first column is whole or always rises, while three later ones look like a position.

    `sample` has some of the rows of that column and of those after it.
    """
    whole = [_is_whole(column) for column in sample.T]
    if not whole[0]:
        return bool((np.diff(first) > 0).all()) and not any(whole[1:4])
    if whole[1] and len(whole) > 5 and _is_colour(sample[:, 3:6]):
        return False
    if all(whole[:3]) and not _is_colour(sample[:, :3]):
        return whole[3] and _all_differ(first)
    has_normal = any(_is_unit(sample[:, start : start + 3]) for start in range(3, len(whole) - 2))
    return whole.count(False) - 3 * has_normal >= 3


def _is_colour(values: np.ndarray) -> bool:
    return bool((values >= 0).all() and (values.max() <= 1 or (values.max() <= 255 and _is_whole(values))))


def _is_unit(vectors: np.ndarray) -> bool:
    with np.errstate(over="ignore", invalid="ignore"):
        squares = dot(vectors, vectors)
    given = squares[squares > 0]
    return vectors.shape[1] == 3 and len(given) > len(squares) / 2 and np.mean(abs(given - 1) < 0.04) > 0.8


def _is_other(sample: np.ndarray, columns: list[int]) -> bool:
    """Whether the second three columns are a position, and not the normals or the colours of a unit sphere."""
    first, second = sample[:, columns[:3]], sample[:, columns[3:6]]
    along = np.linalg.norm(np.cross(first, second), axis=1) <= 0.05 * np.linalg.norm(second, axis=1)
    is_steady = np.ptp(np.linalg.norm(second, axis=1)) < 0.01 * abs(second).max()
    return not _is_unit(second) and not _is_colour(second) and (along.mean() < 0.9 or bool(is_steady))
