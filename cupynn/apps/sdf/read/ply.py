"""Reads PLY. trimesh reads no strips, and no binary file whose faces differ in size."""

from __future__ import annotations

import re
import struct
from array import array
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import islice

import numpy as np

from cupynn.apps.files import check_size, plain_text
from cupynn.apps.sdf.geometry import Cloud, Mesh, spans
from cupynn.apps.sdf.read.polygons import MOST_ITEMS, from_polygons, from_strips
from cupynn.apps.sdf.read.text import statements

_NAMES = "char uchar short ushort int uint float double int8 uint8 int16 uint16 int32 uint32 float32 float64"
_TYPES = dict(zip(_NAMES.split(), 2 * "bBhHiIfd", strict=True)) | {"int64": "q", "uint64": "Q", "float16": "e"}
_HEADER_BYTES = 2**20
_Lists = tuple[np.ndarray, np.ndarray]  # Their lengths, and their items end to end.


@dataclass
class _Element:
    name: str
    count: int
    properties: list[tuple[str, str, str]] = field(default_factory=list)  # Name, type, and a list's type of length.


def read_ply(data: bytes) -> Mesh | Cloud:
    elements, body = _parts(data)
    found, offset = {}, 0
    for element in elements:
        found[element.name], offset = _read_element(element, body, offset)
    if len(body) - offset >= 8 and any(body[offset : offset + 8].tobytes().strip(b"\0\r\n ")):
        raise ValueError("the file holds more values than its header promises")

    def vectors(*names: str) -> np.ndarray | None:
        columns = [found.get("vertex", {}).get(name) for name in names]
        if not all(isinstance(column, np.ndarray) for column in columns):
            return None
        with np.errstate(invalid="ignore"):
            return np.stack(columns, axis=1, dtype=np.float64)  # type: ignore[arg-type]

    points = vectors("x", "y", "z")
    if points is None:
        raise ValueError("the file has no points: expected vertices with the properties x, y and z")
    for name, build in (("face", from_polygons), ("tristrips", from_strips)):
        if found.get(name):
            every = {key: value for key, value in found[name].items() if isinstance(value, tuple)}
            lists = [value for key, value in every.items() if key.startswith("vertex_ind") or len(every) == 1]
            if not lists:
                raise ValueError(f"its element {name!r} has no list named vertex_indices")
            return build(points, lists[0][0], _whole(lists[0][1]))
    for element in elements:  # A range scan lists its points by pixel, and a wireframe by edge.
        has_corners = any(counter and name.startswith("vertex_ind") for name, _, counter in element.properties)
        if has_corners and element.count > 0 and element.name not in ("range_grid", "edge"):
            raise ValueError(f"its element {element.name!r} lists vertices as a face does; expected `element face`")
    return Cloud(points, vectors("nx", "ny", "nz"))


def _whole(numbers: np.ndarray) -> np.ndarray:
    if numbers.dtype.kind == "f" and not (np.isfinite(numbers) & (numbers == np.rint(numbers))).all():
        raise ValueError("a face has a vertex number that is not whole")
    return numbers.astype(np.intp)


def _parts(data: bytes) -> tuple[list[_Element], memoryview]:
    """The header's elements and the body. Text becomes doubles, since far from the origin all its digits count."""
    binary = re.search(rb"^format binary_(big|little).*?^end_header[ \r]*\n", data[:_HEADER_BYTES], re.DOTALL | re.M)
    text = plain_text(data[: binary.end()].replace(b"\0", b" ") if binary else data)
    end = re.search(r"^[ \t]*end_header\b.*", text[:_HEADER_BYTES], re.IGNORECASE | re.MULTILINE)
    lines = list(statements(text[: end.start()])) if end else []
    if not end or lines[:1] != [["ply"]]:
        raise ValueError("expected a header from `ply` to `end_header`")

    def code(name: str) -> str:
        return (">" if binary[1] == b"big" else "<") + _TYPES[name] if binary else "=d"

    elements: list[_Element] = []
    for keyword, *words in lines:
        try:
            if keyword == "element":
                elements.append(_Element(words[0], int(words[1])))
            elif keyword == "property":
                name = re.sub("^normal_?", "n", words[-1])  # The Point Cloud Library's names.
                types = (code(words[2]), code(words[1])) if words[0] == "list" else (code(words[0]), "")
                elements[-1].properties.append((name, *types))
        except (IndexError, KeyError, ValueError):
            raise ValueError(f"its header has a bad line: {' '.join([keyword, *words])[:60]!r}") from None
    for element in elements:
        check_size(element.count, MOST_ITEMS, f"rows of {element.name}")
    if binary:
        return elements, memoryview(data)[binary.end() :]
    numbers, rows = array("d"), statements(text, end.end())
    for element in elements:
        _add_rows(numbers, element, rows)
    if next(rows, None):
        raise ValueError("the file holds more values than its header promises")
    return elements, memoryview(numbers).cast("B")


def _add_rows(numbers: array[float], element: _Element, rows: Iterator[list[str]]) -> None:
    """A row may end in values that the header does not name, and may leave out a last list that is empty."""
    lists = [index for index, (_, _, counter) in enumerate(element.properties) if counter]
    done, width = 0, len(element.properties)
    for done, words in enumerate(islice(rows, max(element.count, 0)), 1):
        try:
            items = 0
            for index in lists:
                if index + items == len(words):
                    words.append("0")
                items += int(words[index + items])
            if len(words) < width + items:
                raise IndexError
            numbers.extend(map(float, words[: width + items]))
        except (IndexError, ValueError):
            raise ValueError(f"{element.name} {done} is cut off or damaged: {' '.join(words)[:60]!r}") from None
    if done < element.count:
        raise _cut_off(element)


def _read_element(element: _Element, body: memoryview, offset: int) -> tuple[dict[str, np.ndarray | _Lists], int]:
    """Its properties, and where it ends."""
    if element.count <= 0 or not element.properties:
        return {}, offset
    # Most often, every row is laid out as the first is.
    places, lengths, end = _walk(element, body, offset, 1)
    stride, values = end - offset, dict[str, np.ndarray | _Lists]()
    if offset + element.count * stride <= len(body):

        def column(kind: str, start: int, length: int) -> np.ndarray:
            return np.ndarray((element.count, length), kind, body, start, (stride, struct.calcsize(kind)))

        for (name, kind, counter), place, length in zip(element.properties, places[0], lengths[0], strict=True):
            if not counter:
                values[name] = column(kind, place, 1)[:, 0]
            elif (column(counter, place - struct.calcsize(counter), 1) == length).all():
                values[name] = np.full(element.count, length), column(kind, place, length).ravel()
            else:
                break
        else:
            return values, offset + element.count * stride
    if not any(counter for _, _, counter in element.properties):
        raise _cut_off(element)
    places, lengths, end = _walk(element, body, offset, element.count)
    for index, (name, kind, counter) in enumerate(element.properties):
        row, item = spans(lengths[:, index])
        at_every_byte: np.ndarray = np.ndarray(len(body) - struct.calcsize(kind) + 1, kind, body, 0, (1,))
        items = at_every_byte[places[row, index] + item * struct.calcsize(kind)]
        values[name] = (lengths[:, index], items) if counter else items
    return values, end


def _walk(element: _Element, body: memoryview, offset: int, rows: int) -> tuple[np.ndarray, np.ndarray, int]:
    """Where each property of each row starts and how many items it has, and where the last row ends."""
    steps = [(struct.calcsize(kind), counter and struct.Struct(counter)) for _, kind, counter in element.properties]
    found = array("q")
    try:
        for _ in range(rows):
            for size, counter in steps:
                length = 1
                if counter:
                    (length,) = counter.unpack_from(body, offset)
                    offset += counter.size
                    if length < 0 or length % 1:
                        raise _cut_off(element)
                found.extend((offset, int(length)))
                offset += size * int(length)
    except (struct.error, OverflowError):
        raise _cut_off(element) from None
    if offset > len(body):
        raise _cut_off(element)
    table = np.asarray(found).reshape(rows, -1, 2)
    return table[..., 0], table[..., 1], offset


def _cut_off(element: _Element) -> ValueError:
    return ValueError(f"the file is cut off or damaged: its header promises {element.count:,} rows of {element.name}")
