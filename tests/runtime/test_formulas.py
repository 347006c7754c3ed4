"""A formula gives exactly what its function would, or nothing."""

import math
import struct
from typing import NamedTuple

import numpy as np
import pytest

from cupynn.runtime import formulas
from cupynn.runtime.formulas import Formulas, derive
from cupynn.runtime.unknowns import applied


class Blocks(NamedTuple):
    count: int
    packed: bytes


def blocks(key, numbers):
    """It has every kind of operation, branches, and a loop."""
    (rows, *others), address = numbers
    count, share = min(-(-rows // key), 40), 1 / rows if rows else 0.5
    while count % 3:
        count += 1
    words = [address or 7, abs(5 - rows), (3 << rows.bit_length()) * math.prod(others), share]
    kinds = "".join("d" if isinstance(word, float) else "q" for word in words)
    return [Blocks(count, applied(struct.Struct(kinds).pack, words)), "few" if rows <= 9 else (rows != 100, 900 > rows)]


def test_every_answer_is_the_functions_own():
    rng, answered, cached = np.random.default_rng(0), 0, Formulas(blocks)
    for _ in range(3000):
        key, rows = int(rng.choice([7, 32])), int(rng.choice([0, 9, 100, *rng.integers(3000, size=20)]))
        numbers = (rows, *rng.integers(9, size=rng.choice([1, 1, 1, 1, 2])).tolist()), int(rng.integers(40))
        result = cached.get(key, numbers)
        answered += result is not None
        assert result is None or (result == blocks(key, numbers) and type(result[0]) is Blocks)
        assert cached(key, numbers) == blocks(key, numbers)
    assert 1500 < answered < 3000


@pytest.mark.parametrize(
    "leak",
    [
        *[int, float, hash, str, math.sqrt, np.float32, "{:d}".format],
        lambda n: len(range(n)),
        lambda n: "abcdefgh"[n],
        lambda n: {5: 1}.get(n, 0),
        lambda n: int(n == np.int64(5)),
        lambda n: int(np.int64(2) * n),
        lambda n: 1 if type(n) is int else 2,
        lambda n: slice(n),
    ],
)
def test_a_function_that_needs_the_value_gets_no_formula(leak):
    assert derive(lambda numbers: [leak(numbers[0])], (5,)) is None
    cached = Formulas(lambda key, numbers: [leak(numbers[0])])
    for n in list(range(8)) * 3:
        assert cached(None, (n,)) == [leak(n)]


def test_the_functions_own_error_is_raised():
    cached = Formulas(lambda key, numbers: [key // numbers[0]])
    for n in range(1, 20):
        assert cached(60, (n,)) == [60 // n]
    with pytest.raises(ZeroDivisionError):
        cached(60, (0,))


def test_what_is_kept_is_bounded(monkeypatch):
    monkeypatch.setattr(formulas, "MOST_KEYS", 3)
    cached = Formulas(lambda key, numbers: [sum(numbers)])
    for key in range(5):
        for length in range(1500):
            assert cached(key, (length,) * (length % 50)) == [length * (length % 50)]
    assert len(cached._known) <= 3
    for known in cached._known.values():
        assert len(known.formulas) == formulas.MOST_FORMULAS and len(known.results) <= formulas.MOST_RESULTS
