"""One pass over a batch, a chunk of rows at a time."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cache

import numpy as np

from cupynn.fields.calculus.jets import Jet, ring_for
from cupynn.fields.calculus.numbers import REAL
from cupynn.fields.call import Operands, Pass, Results
from cupynn.fields.reference.chunk import Chunk, Memo
from cupynn.fields.reference.encodings import encode
from cupynn.fields.reference.grid import n_corners
from cupynn.fields.reference.network import Mlp
from cupynn.fields.spec.model import Model
from cupynn.fields.spec.views import grids

CHUNK_ELEMENTS = 2**17  # In a chunk's widest array: enough to hide Python's overhead, and still in cache.
RESIDUAL_BYTES = 40 * 2**20  # Chunks past this much are recomputed.
LONG_SUM = 2**15  # Rows. Adding more to one float32 entry, one at a time, can lose the third digit.


@dataclass(frozen=True)
class Residual:
    """The memos of the first chunks, by their first rows."""

    memos: dict[int, Memo]


def run(pass_: Pass, operands: Operands) -> Results:
    if pass_.output_dtype is not None or operands.loss is not None:
        raise ValueError("half outputs and fused losses exist only in the kernels, not in the NumPy back end")
    _keep_freed_memory()
    with np.errstate(all="ignore"):  # As on a GPU, a row that overflows shows it in its results.
        return _run(pass_, operands)


@cache
def _keep_freed_memory() -> None:
    """Without this, a third of a training step goes to faulting the previous step's temporaries back in.

    glibc returns free memory to the system once it has twice the largest block freed so far, up to 32 MiB. Freeing
    one such block, untouched, raises that limit.
    """
    np.empty(31 * 2**20, np.uint8)


def _run(pass_: Pass, operands: Operands) -> Results:
    model = pass_.model
    ring = ring_for(pass_.algebra, frozenset((0, *pass_.y, *pass_.dx, *pass_.dparams)))
    x, params = Jet.of(ring, operands.x), Jet.of(ring, operands.params)
    g = Jet.of(ring, operands.g).only(ring_for(pass_.algebra, frozenset(pass_.dx + pass_.dparams)).components)
    batch = len(x.real)

    y = {k: np.zeros((batch, model.n_outputs), model.dtype) for k in pass_.y}
    dx = {k: np.zeros((batch, model.n_inputs), model.dtype) for k in pass_.dx}
    dparams = {k: _accumulator(model, batch, operands.sink) for k in pass_.dparams}
    mlp = Mlp(model.network, params, pass_.dparams) if model.network else None
    earlier = operands.residual.memos if isinstance(operands.residual, Residual) else {}
    kept, room = {}, RESIDUAL_BYTES if operands.keep_residual else 0

    step = _chunk_rows(model)
    for first in range(0, batch, step):
        rows = slice(first, first + step)
        chunk = Chunk(
            x=_columns(x[rows], model),
            params=params,
            max_level=None if operands.max_level is None else operands.max_level.item(),
            first_row=first,
            batch=batch,
            over_reals=pass_.algebra == REAL,
            dx={k: part[rows].T for k, part in dx.items()},
            dparams=dparams,
            memo=dict(earlier.get(first, {})),
            keeps_memo=room > 0,
        )
        for k, part in _run_chunk(pass_, mlp, chunk, _columns(g[rows], model)).parts.items():
            y[k][rows] = part.T
        if chunk.keeps_memo:
            kept[first] = chunk.memo
            room -= sum(array.nbytes for arrays in chunk.memo.values() for array in arrays)

    if mlp:
        mlp.add_gradients(dparams)
    return Results(
        [y[k] for k in pass_.y],
        [dx[k] for k in pass_.dx],
        [_deliver(dparams[k], model, operands.sink) for k in pass_.dparams],
        Residual(kept) if operands.keep_residual else None,
    )


def _run_chunk(pass_: Pass, mlp: Mlp | None, chunk: Chunk, g: Jet) -> Jet:
    """Adds to the chunk's gradients, and returns the wanted components of y."""
    y, pull_encoding = encode(pass_.model.encoding, chunk)
    needs_encoding = bool(pass_.dx) or (bool(pass_.dparams) and bool(grids(pass_.model)))
    if mlp:
        y, g = mlp.run(y, g, chunk, wants_y=bool(pass_.y), wants_input_gradient=needs_encoding)
    if g.parts and needs_encoding:
        pull_encoding(g)
    return y.only(pass_.y)


def _columns(number: Jet, model: Model) -> Jet:
    """Always a copy, so that a residual holds none of the caller's memory."""
    return number.map(lambda part: np.array(part.T, model.dtype, order="C"))


def _chunk_rows(model: Model) -> int:
    """The same for every pass over a model, so that they can share a residual."""
    widths = [layer.n_out for layer in model.network.layers] if model.network else []
    corners = [n_corners(grid) * len(grid.levels) for grid in grids(model)]
    widest = max(16, model.encoding.width, *widths, *corners)
    fewest = min(256, 8 * CHUNK_ELEMENTS // widest)  # A wide model leaves the cache before it takes short loops.
    return max(CHUNK_ELEMENTS // widest, fewest, 1)


def _accumulator(model: Model, batch: int, sink: np.ndarray | None) -> np.ndarray:
    """Long sums are taken in float64, unless visiting the whole table would cost more than the pass."""
    if batch > LONG_SUM and model.n_params <= 32 * batch:
        return np.zeros(model.n_params, np.float64)
    return np.zeros(model.n_params, model.dtype) if sink is None else sink


def _deliver(total: np.ndarray, model: Model, sink: np.ndarray | None) -> np.ndarray:
    if sink is None:
        return total.astype(model.dtype, copy=False)
    if total is not sink:
        sink += total
    return sink
