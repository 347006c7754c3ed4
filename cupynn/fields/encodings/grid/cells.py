"""A grid on NumPy. Arrays here are (…, levels, rows): the levels are looked up together."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial, reduce

import numpy as np

from cupynn.fields.calculus import pcg
from cupynn.fields.calculus.chunk import Chunk, Pullback
from cupynn.fields.calculus.jets import Jet, Series, concatenate, polynomial
from cupynn.fields.encodings.grid.addressing import SEED, parameter_indices
from cupynn.fields.encodings.grid.positions import locate
from cupynn.fields.encodings.grid.shape import GridShape, Level
from cupynn.runtime.kernel import round_up

# Each row is the weight of one vertex along an axis, as coefficients of 1, t, t², t³.
WEIGHTS = {
    "Nearest": np.array([[1]]),
    "Linear": np.array([[1, -1], [0, 1]]),
    "Smoothstep": np.array([[1, 0, -3, 2], [0, 0, 3, -2]]),
    "Cubic": np.array([[1, -3, 3, -1], [4, 0, -6, 3], [1, 3, 3, -3], [0, 0, 0, 1]]) / 6,
}


def look_up(node: GridShape, chunk: Chunk) -> tuple[Jet, Pullback]:
    levels = node.levels[: chunk.active_levels(len(node.levels))]
    ring, active = chunk.x.ring, len(levels) * node.n_features
    unused = Jet(ring, {0: np.zeros((node.width - active, chunk.rows), chunk.x.real.dtype)})
    if not levels:
        return unused, lambda g: None
    cells = Cells(node, levels, chunk)

    def pull(g: Jet) -> None:
        g = g[:active].reshape(len(levels), node.n_features, chunk.rows).map(lambda part: part.swapaxes(0, 1))
        if chunk.dparams:
            cells.scatter(g)
        if chunk.dx and node.interpolation != "Nearest":
            cells.pull_to_inputs(g)

    features = cells.interpolate().map(lambda part: part.swapaxes(0, 1)).reshape(active, chunk.rows)
    return concatenate(ring, [features, unused] if active < node.width else [features]), pull


class Cells:
    """The cell that each row falls in at each level: its corners' places in the table, values and weights."""

    def __init__(self, node: GridShape, levels: Sequence[Level], chunk: Chunk) -> None:
        self._node, self._levels, self._chunk = node, levels, chunk
        x = chunk.x[node.begin : node.begin + node.n_dims, None]
        self._scales = np.array([level.scale for level in levels], x.real.dtype)[:, None]
        fraction, self._indices, values = chunk.remember(id(node), lambda: self._look_up(x.real))
        self._values = Jet(x.ring, {0: values}) + chunk.params.nilpotent.map(
            partial(self._gather, indices=self._indices)
        )

        coefficients = WEIGHTS[node.interpolation].T[:, :, None, None]
        offset = x.nilpotent * self._scales
        self._axes = [Series(polynomial(coefficients, fraction[d]), offset[d]) for d in range(node.n_dims)]
        shape = (len(WEIGHTS[node.interpolation]), len(levels), chunk.rows)
        self._axis_weights = [axis.value().broadcast(*shape) for axis in self._axes]
        self._prefixes = [self._axis_weights[0]]  # The weights of the corners of the first 1, 2, … axes.
        for weights in self._axis_weights[1:]:
            self._prefixes.append((self._prefixes[-1][:, None] * weights).reshape(-1, *shape[1:]))

    def _look_up(self, x: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        cell, fraction = locate(self._scales, x)
        side = len(WEIGHTS[self._node.interpolation])
        steps = (np.arange(side) - (side - 1) // 2).astype(np.uint32)  # Centred on the cell; -1 wraps around.
        indices = parameter_indices(self._node, self._levels, cell[:, None] + steps[:, None, None])
        return fraction, indices, self._gather(self._chunk.params.real, indices)

    def _gather(self, params: np.ndarray, indices: np.ndarray) -> np.ndarray:
        """(features, corners, levels, rows)"""
        values = np.empty((self._node.n_features, *indices.shape), params.dtype)
        for feature, plane in enumerate(values):
            params[feature:].take(indices, out=plane, mode="wrap")  # The default mode would buffer `out`.
        return values

    def interpolate(self) -> Jet:
        """(features, levels, rows)"""
        return self._values.product(self._prefixes[-1], partial(np.einsum, "fclr,clr->flr"))

    def scatter(self, g: Jet) -> None:
        is_stochastic = self._node.stochastic and self._node.interpolation in ("Linear", "Smoothstep")
        if is_stochastic and self._chunk.over_reals:
            indices, terms = np.take_along_axis(self._indices, self._draw_corners()[None], 0), g
        else:
            indices, terms = self._indices, g[:, None].product(self._prefixes[-1], np.multiply, self._chunk.dparams)
        for k, part in terms.parts.items():
            total = self._chunk.dparams[k]
            for feature, plane in enumerate(part):  # np.bincount is slower, even on tables that fit the cache.
                np.add.at(total[feature:], indices.ravel(), plane.astype(total.dtype, copy=False).ravel())

    def _draw_corners(self) -> np.ndarray:
        """As in tiny-cuda-nn, one draw serves every axis, and its place depends on the batch padded to 256 rows."""
        chunk = self._chunk
        stride = round_up(chunk.batch, 256)
        starts = [chunk.first_row + stride * level for level in range(len(self._levels))]
        draws = np.array([pcg.uniform(SEED, start, chunk.rows) for start in starts])
        return reduce(lambda corner, weights: 2 * corner + (draws < weights.real[1]), self._axis_weights, np.array(0))

    def pull_to_inputs(self, g: Jet) -> None:
        """Takes the axes off the corners' weights again, last first."""
        d_prefix = g.product(self._values, partial(np.einsum, "flr,fclr->clr"))
        for d in reversed(range(self._node.n_dims)):
            d_weights = d_prefix
            if d:
                pairs = d_prefix.reshape(-1, *self._axis_weights[d].real.shape)
                d_weights = pairs.product(self._prefixes[d - 1], partial(np.einsum, "pvlr,plr->vlr"))
                d_prefix = pairs.product(self._axis_weights[d], partial(np.einsum, "pvlr,vlr->plr"))
            d_fraction = d_weights.product(self._axes[d].slope(), np.multiply, self._chunk.dx).sum(0)
            self._chunk.add_dx(self._node.begin + d, (d_fraction * self._scales).sum(0, keepdims=True))
