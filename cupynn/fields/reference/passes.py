"""One pass over a batch, a chunk of rows at a time."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any

import numpy as np

from cupynn.fields.calculus.chunk import Chunk, Memo
from cupynn.fields.calculus.jets import Jet, ring_for
from cupynn.fields.calculus.numbers import REAL
from cupynn.fields.reference.network import Mlp
from cupynn.fields.request import Inputs, Request
from cupynn.fields.spec.model import Model

CHUNK_ELEMENTS = 2**17  # In a chunk's widest array: enough to hide Python's overhead, and still in cache.
RESIDUAL_BYTES = 40 * 2**20  # Chunks past this much are recomputed.
LONG_SUM = 2**15  # Rows. Adding more to one float32 entry, one at a time, can lose the third digit.


@dataclass(frozen=True)
class Residual:
    """The memos of the first chunks, by their first rows."""

    memos: dict[int, Memo]


def run(
    request: Request, inputs: Sequence[np.ndarray], residual: Any, keep_residual: bool, sink: np.ndarray | None
) -> tuple[list[np.ndarray], Residual | None]:
    """As `Primitive.twin`."""
    if request.loss:
        raise ValueError("a fused loss exists only in the kernels, not in the NumPy back end")
    _keep_freed_memory()
    earlier = residual.memos if isinstance(residual, Residual) else {}
    with np.errstate(all="ignore"):  # As on a GPU, a row that overflows shows it in its results.
        outputs, memos = _run(request, request.name_inputs(inputs), earlier, RESIDUAL_BYTES * keep_residual, sink)
    return outputs, Residual(memos) if keep_residual else None


@cache
def _keep_freed_memory() -> None:
    """Without this, a third of a training step goes to faulting the previous step's temporaries back in.

    glibc returns free memory to the system once it has twice the largest block freed so far, up to 32 MiB. Freeing
    one such block, untouched, raises that limit.
    """
    np.empty(31 * 2**20, np.uint8)


def _run(
    request: Request, inputs: Inputs, earlier: dict[int, Memo], room: int, sink: np.ndarray | None
) -> tuple[list[np.ndarray], dict[int, Memo]]:
    """`room` is the bytes of memos that it may keep."""
    model = request.model
    ring = ring_for(request.algebra, frozenset((0, *request.y, *request.dx, *request.dparams)))
    x, params = Jet.of(ring, inputs.x), Jet.of(ring, inputs.params)
    g = Jet.of(ring, inputs.g).only(ring_for(request.algebra, frozenset(request.dx + request.dparams)).components)
    batch = len(x.real)
    count = batch if inputs.count is None else min(inputs.count.item(), batch)

    y = {k: np.zeros((batch, model.n_outputs), model.dtype) for k in request.y}
    dx = {k: np.zeros((batch, model.n_inputs), model.dtype) for k in request.dx}
    dparams = {k: _accumulator(model, batch, sink) for k in request.dparams}
    mlp = Mlp(model.network, params, request.dparams) if model.network else None
    kept = {}

    step = _chunk_rows(model)
    for first in range(0, count, step):
        rows = slice(first, min(first + step, count))
        given_x = _columns(x[rows], model)
        unit_x, factors = _in_unit_cube(given_x, model)
        chunk = Chunk(
            x=unit_x,
            given_x=given_x,
            factors=factors,
            params=params,
            max_level=inputs.max_level[rows, 0] if request.levels_by_row else inputs.max_level,
            first_row=first,
            batch=batch,
            over_reals=request.algebra == REAL,
            dx={k: part[rows].T for k, part in dx.items()},
            dparams=dparams,
            memo=dict(earlier.get(first, {})),
            keeps_memo=room > 0,
        )
        for k, part in _run_chunk(request, mlp, chunk, _columns(g[rows], model)).parts.items():
            y[k][rows] = part.T
        if chunk.keeps_memo:
            kept[first] = chunk.memo
            room -= sum(array.nbytes for arrays in chunk.memo.values() for array in arrays)

    if mlp:
        mlp.add_gradients(dparams)
    return [*y.values(), *dx.values(), *[_deliver(total, model, sink) for total in dparams.values()]], kept


def _run_chunk(request: Request, mlp: Mlp | None, chunk: Chunk, g: Jet) -> Jet:
    """Adds to the chunk's gradients, and returns the wanted components of y."""
    y, pull_encoding = request.model.encoding.encode(chunk)
    needs_encoding = bool(request.dx) or (bool(request.dparams) and bool(request.model.trainable))
    if mlp:
        y, g = mlp.run(y, g, chunk, wants_y=bool(request.y), wants_input_gradient=needs_encoding)
    if g.parts and needs_encoding:
        pull_encoding(g)
    return y.only(request.y)


def _columns(number: Jet, model: Model) -> Jet:
    """Always a copy, so that a residual holds none of the caller's memory."""
    return number.map(lambda part: np.array(part.T, model.dtype, order="C"))


def _in_unit_cube(x: Jet, model: Model) -> tuple[Jet, np.ndarray | None]:
    """And the slopes of that map."""
    if model.bounds is None:
        return x, None
    origins, factors = np.array([model.bounds.origins, model.bounds.factors], model.dtype)[..., None]
    return (x + Jet(x.ring, {0: -origins})) * factors, factors


def _chunk_rows(model: Model) -> int:
    """The same for every pass over a model, so that they can share a residual."""
    widths = [layer.n_out for layer in model.network.layers] if model.network else []
    corners = [encoding.corners * len(encoding.tables) for encoding in model.trainable]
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
