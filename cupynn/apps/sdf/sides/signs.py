"""Settles which items to turn over, given pairs that agree or disagree."""

from __future__ import annotations

import numpy as np


def agreeing(one: np.ndarray, other: np.ndarray, disagree: np.ndarray, sizes: np.ndarray) -> tuple[np.ndarray, ...]:
    """Whether to turn each item so that every pair agrees, and the connected group that it is in, counted from 0.

    Each group keeps the side that most of its size had.
    """
    from scipy.sparse import coo_array, csgraph

    count = len(sizes)
    # Node i is an item as it is, and i + count the item turned over. Sides that belong together are joined.
    rows = np.concatenate([one, one + count])
    columns = np.concatenate([other + count * disagree, other + count * ~disagree])
    graph = coo_array((np.ones(len(rows), bool), (rows, columns)), shape=(2 * count, 2 * count))
    sides, side = csgraph.connected_components(graph, directed=False)
    front, back = side[:count], side[count:]
    votes = np.bincount(front, sizes, sides)
    turn = (votes[back] > votes[front]) | ((votes[back] == votes[front]) & (back < front))
    group = np.minimum(front, back)
    return turn, (np.cumsum(np.bincount(group) > 0) - 1)[group]


def by_majority(one: np.ndarray, other: np.ndarray, votes: np.ndarray, count: int) -> tuple[np.ndarray, np.ndarray]:
    """Like `agreeing`, for pairs that may be wrong: a vote is positive if they agree, and larger the surer that is.

    In each round, every group joins the neighbour that it is surest of. Their votes add up along the whole border, so
    that one bad pair cannot turn a region over, as it can in a spanning tree.
    """
    from scipy.sparse import coo_array

    turned, group = np.zeros(count, bool), np.arange(count)
    while len(votes):
        groups = int(group.max()) + 1
        sums = coo_array((votes, (np.minimum(one, other), np.maximum(one, other))), shape=(groups, groups))
        sums = sums.tocsr().tocoo()
        one, other, votes = sums.row, sums.col, sums.data
        rank = np.empty(len(votes), np.intp)  # Without ties, the chosen pairs form no loop.
        order = np.argsort(abs(votes))
        rank[order] = np.arange(len(votes))
        best = np.full(groups, -1)
        for end in (one, other):
            np.maximum.at(best, end, rank)
        chosen = order[best[best >= 0]]
        turn, joined = agreeing(one[chosen], other[chosen], votes[chosen] < 0, np.bincount(group))
        turned, group = turned ^ turn[group], joined[group]
        apart = joined[one] != joined[other]
        votes = np.where(turn[one] == turn[other], votes, -votes)[apart]
        one, other = joined[one[apart]], joined[other[apart]]
    return turned, group
