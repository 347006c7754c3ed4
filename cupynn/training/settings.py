"""Checks for the fields of the optimizers' and schedules' dataclasses."""

from __future__ import annotations

from typing import Any

from cupynn.common import checks
from cupynn.common.checks import Check

count = checks.integer(0, 2**53)  # Counts reach the device as doubles.
positive_count = checks.integer(1, 2**53)


non_negative = checks.real_that("0 or more", lambda x: x >= 0)
below_one = checks.real_that("at least 0 and less than 1", lambda x: 0 <= x < 1)
fraction = checks.real_that("more than 0 and at most 1", lambda x: 0 < x <= 1)


def each(check: Check) -> Check:
    def check_all(key: str, values: Any) -> tuple[Any, ...]:
        if not isinstance(values, list | tuple) or not values:
            raise checks.refusal(key, "a list that is not empty", values)
        return tuple(check(f"{key}[{index}]", value) for index, value in enumerate(values))

    return check_all
