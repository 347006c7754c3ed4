"""Works out which inputs each encoding reads, and which columns it and its padding fill."""

from __future__ import annotations

import dataclasses
import math
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from cupynn.fields.encodings import NRC, Composite, Identity, OneBlob, TriangleWave
from cupynn.fields.encodings.base import Constant, Encoding, EncodingConfig
from cupynn.fields.encodings.composite import Concatenation, Reduction, side_by_side
from cupynn.fields.encodings.per_input import IdentityBasis
from cupynn.runtime.kernel import round_up


@dataclass(frozen=True)
class Part:
    """An encoding with its inputs. `width` includes the padding that the Composite around it has asked for."""

    config: EncodingConfig
    begin: int
    n_dims: int
    width: int
    alignment: int = 1
    children: tuple[Part, ...] = ()

    def padded_to(self, width: int) -> Part:
        children = self.children
        if isinstance(self.config, Composite) and self.config.reduction != "Concatenation":
            children = tuple(child.padded_to(width) for child in children)
        elif children:
            children = (*children[:-1], children[-1].padded_to(children[-1].width + width - self.width))
        return dataclasses.replace(self, width=width, children=children)

    def aligned(self, alignment: int) -> Part:
        return self.padded_to(round_up(self.width, alignment))


def plan(encoding: EncodingConfig, begin: int, n_dims: int) -> Part:
    """Lays out `encoding` over the `n_dims` inputs from `begin` on."""
    match encoding:
        case Composite():
            return _plan_composite(encoding, begin, n_dims)
        case NRC():
            if n_dims < 8:
                raise ValueError(f"NRC takes at least 8 inputs, got {n_dims}")
            waves = TriangleWave(encoding.n_frequencies, n_dims_to_encode=3)
            blobs = OneBlob(encoding.n_bins, n_dims_to_encode=5, formulas=encoding.formulas)
            return _plan_composite(Composite([waves, blobs, Identity()]), begin, n_dims)
    width = sum(each.width for each in encoding._place(begin, n_dims, 0, row_major=False))
    return Part(encoding, begin, n_dims, width, encoding._alignment)


def _plan_composite(composite: Composite, begin: int, n_dims: int) -> Part:
    parts = [plan(child, begin + first, count) for child, first, count in _input_ranges(composite, n_dims) if count]
    parts = [part.aligned(part.alignment) for part in parts]
    alignment = math.lcm(*(part.alignment for part in parts))
    if composite.reduction == "Concatenation":
        width = 0
        for index, part in enumerate(parts):
            end = round_up(width + part.width, parts[index + 1].alignment if index + 1 < len(parts) else 1)
            parts[index], width = part.padded_to(end - width), end
    else:
        parts = [part.aligned(alignment) for part in parts]
        widths = [part.width for part in parts]
        if len(set(widths)) > 1:
            raise ValueError(f"the reduction {composite.reduction} needs nested encodings of one width, got {widths}")
        width = max(widths, default=0)
    return Part(composite, begin, n_dims, width, alignment, tuple(parts))


def _input_ranges(composite: Composite, n_dims: int) -> list[tuple[EncodingConfig, int, int]]:
    """Each child with its first input and its number of inputs."""
    children: Any = composite.nested  # Parsing has left no dict in it.
    counts = [child.n_dims_to_encode for child in children]
    if None in counts and any(child.dims_to_encode_begin is not None for child in children):
        raise ValueError("in a Composite that uses dims_to_encode_begin, every nested encoding needs n_dims_to_encode")
    if counts.count(None) > 1:
        raise ValueError(f"only one nested encoding may omit n_dims_to_encode, but {counts.count(None)} do")
    rest = max(n_dims - sum(filter(None, counts)), 0)
    ranges, first = [], 0
    for child, count in zip(children, counts, strict=True):
        first = first if child.dims_to_encode_begin is None else child.dims_to_encode_begin
        count = rest if count is None else count
        if first + count > n_dims:
            raise ValueError(
                f"n_dims_to_encode and dims_to_encode_begin must stay within the Composite's {n_dims} inputs, but its "
                f"{type(child).__name__} would read {count} from input {first} on"
            )
        ranges.append((child, first, count))
        first += count
    return ranges


class Emitter:
    """Turns parts into encodings, handing out parameters from `offset` on."""

    def __init__(self, offset: int) -> None:
        self.offset = offset

    def emit(self, part: Part, row_major: bool) -> Encoding:
        """`row_major` is how tiny-cuda-nn would store the features, on which its OneBlob's values depend."""
        encoding = part.config
        if isinstance(encoding, Composite):
            if encoding.reduction == "Concatenation" or not part.children:
                return _concatenate([self.emit(child, row_major) for child in part.children])
            children = [self.emit(child, prefers_rows(part)) for child in part.children]
            operation: Any = encoding.reduction
            return Reduction(tuple(children), operation) if part.width and children[1:] else children[0]
        values = encoding._place(part.begin, part.n_dims, self.offset, row_major)
        self.offset += sum(table.size for each in values for table in each.tables)
        return _concatenate(encoding._padded(values, part.width - sum(each.width for each in values)))


def prefers_rows(part: Part) -> bool:
    """Whether tiny-cuda-nn stores this part sample by sample on its way into a network or a reduction."""
    while part.children:
        part = part.children[0]
    return part.config._prefers_rows


class Coordinate(NamedTuple):
    input: int
    column: int
    identity: IdentityBasis


def find_coordinates(encoding: Encoding) -> list[Coordinate]:
    """For each input that reaches the network as it is, one column that holds it, and that column's encoding."""
    found, column = {}, 0
    for child in side_by_side(encoding):
        if isinstance(child, IdentityBasis) and child.scale:
            found.update({child.begin + axis: (column + axis, child) for axis in range(child.n_dims)})
        column += child.width
    return [Coordinate(index, *place) for index, place in found.items()]


def padding(encoding: Encoding) -> np.ndarray:
    """Which columns are constant."""
    if isinstance(encoding, Concatenation):
        return np.concatenate([padding(child) for child in encoding.children])
    if isinstance(encoding, Reduction):
        return np.logical_and.reduce([padding(child) for child in encoding.children])
    return np.full(encoding.width, isinstance(encoding, Constant))


def columns_of_ones(encoding: Encoding) -> tuple[int, ...]:
    """The constant columns, unless all the padding is zeros."""
    has_ones = any(isinstance(leaf, Constant) and leaf.value for leaf in encoding.leaves())
    return tuple(np.flatnonzero(padding(encoding)).tolist()) if has_ones else ()


def _concatenate(children: list[Encoding]) -> Encoding:
    flat: list[Encoding] = []
    for child in children:
        if child.width:
            flat += side_by_side(child)
    if len(flat) > 1:
        return Concatenation(tuple(flat))
    return flat[0] if flat else Constant(0, 1.0)
