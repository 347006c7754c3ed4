"""The protocol of an encoding, and the base of the config class that makes one."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import ClassVar, NamedTuple

import numpy as np

from cupynn.common.checks import MAX_COLUMNS, integer, one_of, optional
from cupynn.common.config import Config, setting
from cupynn.fields.calculus.chunk import Chunk, Pullback
from cupynn.fields.calculus.jets import Jet
from cupynn.runtime.source import Source

Encoded = tuple[Jet, Pullback]  # The features, and what to do with their gradient.
Piece = tuple[int, np.ndarray]  # An offset, and the float32 values that go there.

PIECE_SIZE = 1 << 22  # Values made at a time, so that the host never holds a table that is bound for a GPU.


def pieces(count: int) -> Iterator[tuple[int, int]]:
    """The start and the length of each piece of that many values."""
    return ((start, min(PIECE_SIZE, count - start)) for start in range(0, count, PIECE_SIZE))


def to_float32(value: float) -> float:
    return float(np.float32(value))


class Table(NamedTuple):
    """The parameters of one level of an encoding."""

    offset: int  # In the flat parameter vector.
    shape: tuple[int, ...]
    note: str  # For the summary in a notebook.

    @property
    def size(self) -> int:
        return math.prod(self.shape)


class Encoding(ABC):
    """An encoding whose inputs and parameters have their places. This is all that the rest of cupynn asks of one."""

    name: ClassVar[str] = ""  # If it has tables. Their views are called "grid0.level3" and the like.
    lanes: ClassVar[int] = 1  # The threads among which its kernels can divide a row.

    @property
    @abstractmethod
    def width(self) -> int:
        """The number of features."""

    @property
    @abstractmethod
    def steepness(self) -> float:
        """About the largest slope of a feature, relative to its size. It decides whether float16 has enough range."""

    @abstractmethod
    def twin(self, chunk: Chunk) -> Encoded:
        """On NumPy. The features broadcast to (width, rows)."""

    @abstractmethod
    def cuda_type(self, source: Source) -> str:
        """Adds to `source` what its struct needs, and returns that type's name. sample.cuh describes such structs."""

    @property
    def tables(self) -> Sequence[Table]:
        """Its parameters, which are consecutive. `max_level` says how many of them are in use."""
        return ()

    def initial_values(self, seed: int) -> Iterator[Piece]:
        """Covers every parameter once."""
        return iter(())

    @property
    def corners(self) -> int:
        """The entries that a row reads in each table."""
        return 0

    @property
    def is_product(self) -> bool:
        """Whether it multiplies values, whose product may be too small for float16."""
        return False

    def leaves(self) -> Iterator[Encoding]:
        """Itself, or the encodings that it is made of."""
        yield self

    def encode(self, chunk: Chunk) -> Encoded:
        """The twin, with each table's equal share of the features multiplied by that level's weight."""
        features, pull = self.twin(chunk)
        features, n_levels = features.broadcast(self.width, chunk.rows), len(self.tables)
        if not n_levels or (by_level := chunk.level_weights(n_levels)) is None:
            return features, pull
        weights = by_level.repeat(self.width // n_levels, axis=0)
        return features * weights, lambda g: pull(g * weights)


@dataclass(frozen=True)
class Constant(Encoding):
    """Padding."""

    columns: int
    value: float

    @property
    def width(self) -> int:
        return self.columns

    @property
    def steepness(self) -> float:
        return 0.0

    def twin(self, chunk: Chunk) -> Encoded:
        values = np.full((self.width, chunk.rows), self.value, chunk.x.real.dtype)
        return Jet(chunk.x.ring, {0: values}), lambda g: None

    def cuda_type(self, source: Source) -> str:
        return source.template("fields/encodings/composite.cuh", "Constant", self.width, source.number(self.value))


check_formulas = one_of("clean", "tcnn", "tcnn_jit")


@dataclass(frozen=True, repr=False, kw_only=True)
class EncodingConfig(Config):
    """What a user writes. The two keys say which inputs an encoding reads inside a `Composite`."""

    _prefers_rows: ClassVar[bool] = True  # Whether tiny-cuda-nn stores its features sample by sample.

    n_dims_to_encode: int | None = setting(optional(integer(0, MAX_COLUMNS)), None)
    dims_to_encode_begin: int | None = setting(optional(integer(0, MAX_COLUMNS)), None)

    def _place(self, begin: int, n_dims: int, offset: int, row_major: bool) -> list[Encoding]:
        """What it computes, side by side, from `n_dims` inputs at `begin` and with its parameters at `offset`.

        It raises `ValueError` for a number of inputs that it cannot take. `row_major` is how tiny-cuda-nn would store
        the features, on which its OneBlob's values depend.
        """
        raise ValueError(f"{type(self).__name__} is not an encoding that cupynn can compute")

    def _padded(self, encodings: list[Encoding], columns: int) -> list[Encoding]:
        """With that many more columns."""
        return [*encodings, Constant(columns, 1.0)]

    @property
    def _alignment(self) -> int:
        """In a `Composite`, its first column is a multiple of this."""
        return 1


@dataclass(frozen=True, repr=False, kw_only=True)
class QuirkyConfig(EncodingConfig):
    """An encoding whose values in tiny-cuda-nn depart from its formula, in one way with JIT fusion and one without."""

    formulas: str = setting(check_formulas, "clean", extension=True)
