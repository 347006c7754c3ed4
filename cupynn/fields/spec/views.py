"""Names the blocks of a model's flat parameters."""

from __future__ import annotations

import math
from collections import Counter
from typing import NamedTuple

import numpy as np

from cupynn.fields.encodings.base import Table
from cupynn.fields.spec import columns
from cupynn.fields.spec.model import Model


class Block(NamedTuple):
    offset: int
    shape: tuple[int, ...]

    @property
    def span(self) -> slice:
        return slice(self.offset, self.offset + math.prod(self.shape))


def tables(model: Model) -> dict[str, Table]:
    """Encodings of each kind are numbered from 0."""
    found: dict[str, Table] = {}
    counts = Counter[str]()
    for encoding in model.trainable:
        prefix = f"{encoding.name}{counts[encoding.name]}"
        found |= {f"{prefix}.level{number}": table for number, table in enumerate(encoding.tables)}
        counts[encoding.name] += 1
    return found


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
    found |= {name: Block(table.offset, table.shape) for name, table in tables(model).items()}
    return dict(sorted(found.items(), key=lambda item: item[1].offset))


def padding(model: Model) -> np.ndarray:
    """Which parameters add nothing to what the others can express.

    They are the last matrix's surplus rows, and, where the first layer has a bias, its weights of constant inputs.
    """
    found = np.ones(model.n_params, bool)
    for block in blocks(model).values():
        found[block.span] = False
    if model.network and (first := model.network.layers[0]).bias is not None:
        found[blocks(model)["layer0.weight"].span] = np.tile(columns.padding(model.encoding), first.n_out)
    return found
