"""A multiresolution grid as an `Encoding`."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import get_args, get_type_hints

import numpy as np

from cupynn.fields.calculus import pcg
from cupynn.fields.calculus.chunk import Chunk
from cupynn.fields.encodings.base import Encoded, Encoding, Piece, Table, pieces
from cupynn.fields.encodings.grid.cells import WEIGHTS, look_up
from cupynn.fields.encodings.grid.shape import GridShape, Level
from cupynn.runtime.kernel import ceil_div, round_up
from cupynn.runtime.source import Source, known

_TABLE_BOUND = np.float32(1e-4)
_HASHES = get_args(get_type_hints(GridShape)["hash"])
_NOTES = {"dense": "", "hashed": ", hashed", "first_entry": ", reads only its first entry"}


class Grid(GridShape, Encoding):
    name, lanes = "grid", 2

    @property
    def steepness(self) -> float:
        return max(level.scale for level in self.levels)

    @property
    def corners(self) -> int:
        return len(WEIGHTS[self.interpolation]) ** self.n_dims

    @property
    def tables(self) -> Sequence[Table]:
        return [
            Table(
                level.offset,
                (level.size, self.n_features),
                f"resolution {level.resolution:,}{_NOTES[level.addressing]}",
            )
            for level in self.levels
        ]

    def initial_values(self, seed: int) -> Iterator[Piece]:
        """tiny-cuda-nn's threads take four draws each, and write one to each quarter of the table."""
        first, count = self.levels[0].offset, self.n_features * sum(level.size for level in self.levels)
        quarter = round_up(ceil_div(count, 4), 128)
        for draw in range(4):
            for start, length in pieces(min(quarter, count - draw * quarter)):
                values = pcg.uniform(seed, first + 4 * start + draw, length, stride=4)
                values -= np.float32(0.5)  # Exact, so the product rounds once, as a fused multiply-add does.
                values *= 2 * _TABLE_BOUND
                yield first + draw * quarter + start, values

    def twin(self, chunk: Chunk) -> Encoded:
        return look_up(self, chunk)

    def cuda_type(self, source: Source) -> str:
        return source.template("fields/encodings/grid/grid.cuh", "Grid", self.cuda_settings(source))

    def cuda_settings(self, source: Source) -> str:
        """The struct that cell.cuh describes."""
        source.include("fields/encodings/grid/cell.cuh")
        levels = source.fresh_name("LEVELS")
        source.table("Level", levels, map(_level_row, self.levels))
        return source.settings(
            f"static constexpr Hash HASH = Hash::{known(self.hash, _HASHES)};",
            f"using Interpolation = interpolations::{known(self.interpolation, WEIGHTS)};",
            f"static constexpr int ALIGNMENT = table_alignment({self.n_features}, {self.levels[0].offset}LL);",
            f"static DEVICE Level level(int l) {{ return {levels}[l]; }}",
            BEGIN=self.begin,
            DIMS=self.n_dims,
            FEATURES=self.n_features,
            LEVELS=len(self.levels),
            STOCHASTIC=self.stochastic,
        )


def _level_row(level: Level) -> tuple[int, float, int, int, int, bool]:
    size = 1 if level.addressing == "first_entry" else level.size
    return level.offset, float(level.scale), level.resolution, size, (2**32 - 1) // size, level.addressing == "hashed"
