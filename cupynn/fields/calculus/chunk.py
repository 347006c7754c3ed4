"""What the encodings and the network share while they work on some rows of a batch."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass

import numpy as np

from cupynn.fields.calculus.jets import Jet

Memo = dict[Hashable, Sequence[np.ndarray]]
Pullback = Callable[[Jet], None]  # Takes the gradient in some features, and adds to the chunk's `dx` and `dparams`.


@dataclass
class Chunk:
    x: Jet  # (n_inputs, rows), mapped from the field's bounds to the unit cube.
    given_x: Jet  # In the user's units.
    factors: np.ndarray | None  # (n_inputs, 1): the slopes of that map. None is for a field without bounds.
    params: Jet
    max_level: np.ndarray | None  # One, or one for each row.
    first_row: int
    batch: int
    over_reals: bool
    dx: dict[int, np.ndarray]  # The wanted components, (n_inputs, rows) each. Encodings add to them.
    dparams: dict[int, np.ndarray]  # Likewise, but shared by all chunks.
    memo: Memo  # Real values from an earlier pass over these rows.
    keeps_memo: bool  # Whether a later pass will get what this one adds.

    @property
    def rows(self) -> int:
        return self.x.real.shape[1]

    def active_levels(self, n_levels: int) -> int:
        """How many have a weight that is not zero in some row. A NaN reaches them all."""
        if self.max_level is None:
            return n_levels
        return int(np.ceil(np.fmin(self.max_level, n_levels).max(initial=0)))

    def level_weights(self, n_levels: int) -> np.ndarray | None:
        """(n_levels, 1 or rows), or None if every active level has its full weight."""
        if self.max_level is None:
            return None
        weights = np.clip(self.max_level - np.arange(n_levels, dtype=self.max_level.dtype)[:, None], 0, 1)
        return None if (weights[: self.active_levels(n_levels)] == 1).all() else weights

    def remember(self, key: Hashable, compute: Callable[[], Sequence[np.ndarray]]) -> Sequence[np.ndarray]:
        """For arrays that depend only on the real parts of `x` and `params`."""
        if key not in self.memo:
            self.memo[key] = compute()
        return self.memo[key]

    def add_dx(self, begin: int, gradient: Jet) -> None:
        """`gradient` is (n, rows), in n inputs of `x` from `begin`."""
        if (factors := self.factors) is not None:
            gradient = gradient.map(lambda part: part * factors[begin : begin + len(part)])
        self.add_given_dx(begin, gradient)

    def add_given_dx(self, begin: int, gradient: Jet) -> None:
        """Likewise, in `given_x`."""
        for k, part in gradient.only(self.dx).parts.items():
            self.dx[k][begin : begin + len(part)] += part
