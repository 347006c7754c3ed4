"""Names the blocks of a model's flat parameters."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import NamedTuple

from cupynn.fields.spec.model import Grid, Level, Model, leaves


class Block(NamedTuple):
    offset: int
    shape: tuple[int, ...]

    @property
    def span(self) -> slice:
        return slice(self.offset, self.offset + math.prod(self.shape))


def grids(model: Model) -> list[Grid]:
    return [leaf for leaf in leaves(model.encoding) if isinstance(leaf, Grid)]


def named_levels(model: Model) -> Iterator[tuple[str, Grid, Level]]:
    for index, grid in enumerate(grids(model)):
        for number, level in enumerate(grid.levels):
            yield f"grid{index}.level{number}", grid, level


def blocks(model: Model) -> dict[str, Block]:
    """In the order of storage. The surplus rows of the last matrix, which nothing reads, are in no block."""
    found = {}
    layers = model.network.layers if model.network else ()
    for index, layer in enumerate(layers):
        kinds = {
            "weight": (layer.weights, (layer.n_out, layer.n_in)),
            "bias": (layer.bias, (layer.n_out,)),
            "skip": (layer.skip, (layer.n_out, layers[0].n_in)),
            "gain": (layer.gain, (layer.n_out,)),
        }
        for kind, (offset, shape) in kinds.items():
            if offset is not None:
                found[f"layer{index}.{kind}"] = Block(offset, shape)
    for name, grid, level in named_levels(model):
        found[name] = Block(level.offset, (level.size, grid.n_features))
    return dict(sorted(found.items(), key=lambda item: item[1].offset))
