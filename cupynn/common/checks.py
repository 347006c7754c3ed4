"""The limits of a field, and the checks that every value of a config passes.

A check takes a key and its value. It returns a plain Python number or one of a fixed set of names, so nothing else
can reach generated source.
"""

from __future__ import annotations

import difflib
import reprlib
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

MAX_COLUMNS = 16_384  # Inputs, encoded features, neurons of a layer, outputs.
MAX_HIDDEN_LAYERS = 128
MAX_LEVELS = 128
MAX_GRID_INPUTS = 7  # The hashes have seven primes.
MAX_RESOLUTION = 2**32 - 1
MAX_FREQUENCIES = 64
MAX_NESTING = 8
MAX_ENCODINGS = 256  # In one Composite, at any depth.
MAX_PARAMS = 2**34

Check = Callable[[str, Any], Any]

_FLOAT32_MAX = float(np.finfo(np.float32).max)
_FLOAT32_TINY = float(np.finfo(np.float32).tiny)


def refusal(key: str, allowed: str, value: object) -> ValueError:
    return ValueError(f"{key} must be {allowed}, got {reprlib.repr(value)}")


def nearest(word: object, known: Iterable[str]) -> str:
    """A suggestion to put after an unknown word, or nothing."""
    by_lower_case = {name.lower(): name for name in known}
    matches = difflib.get_close_matches(str(word)[:100].lower(), by_lower_case, n=1)
    return f" (did you mean {by_lower_case[matches[0]]!r}?)" if matches else ""


def plain(value: Any) -> Any:
    """A NumPy scalar as Python's."""
    return value.item() if isinstance(value, np.generic | np.ndarray) and value.ndim == 0 else value


def _is_number(value: object) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool)


def integer(low: int, high: int) -> Check:
    def check(key: str, value: Any) -> int:
        value = plain(value)
        if not (_is_number(value) and low <= value <= high and value == int(value)):
            raise refusal(key, f"an integer from {low:,} to {high:,}", value)
        return int(value)

    return check


def power_of_two(high: int) -> Check:
    allowed = [1 << exponent for exponent in range(high.bit_length())]

    def check(key: str, value: Any) -> int:
        value = plain(value)
        if not (_is_number(value) and value in allowed):
            raise refusal(key, f"a power of two: 1, 2, 4 ... {high}" if high > 8 else "1, 2, 4 or 8", value)
        return int(value)

    return check


def real(key: str, value: Any) -> float:
    value = plain(value)
    if not (_is_number(value) and abs(value) <= _FLOAT32_MAX):
        raise refusal(key, "a finite number in float32's range", value)
    return float(value)


def positive(key: str, value: Any) -> float:
    value = plain(value)
    if not (_is_number(value) and _FLOAT32_TINY <= value <= _FLOAT32_MAX):
        raise refusal(key, "a positive number in float32's range", value)
    return float(value)


def real_that(allowed: str, accepts: Callable[[float], bool]) -> Check:
    def check(key: str, value: Any) -> float:
        number = real(key, value)
        if not accepts(number):
            raise refusal(key, allowed, value)
        return number

    return check


def boolean(key: str, value: Any) -> bool:
    value = plain(value)
    if not isinstance(value, bool):
        raise refusal(key, "true or false", value)
    return value


def one_of(*names: str) -> Check:
    """Letter case and spaces do not matter: real configs say "relu" and "Leaky ReLU"."""
    by_spelling = {name.lower(): name for name in names}

    def check(key: str, value: Any) -> str:
        name = by_spelling.get(value.replace(" ", "").lower()) if isinstance(value, str) else None
        if name is None:
            raise ValueError(f"{refusal(key, 'one of ' + ', '.join(names), value)}{nearest(value, names)}")
        return name

    return check


def max_level(key: str, value: Any) -> float:
    """A whole number comes back as an int, which is what files have always held."""
    value = plain(value)
    if not (_is_number(value) and 0 <= value <= MAX_LEVELS):
        raise refusal(key, f"a number from 0 to {MAX_LEVELS}", value)
    return int(value) if value == int(value) else value


def optional(check: Check) -> Check:
    return lambda key, value: None if value is None else check(key, value)


share = real_that("from 0 to 1", lambda x: 0 <= x <= 1)
seed = integer(0, 2**64 - 1)
