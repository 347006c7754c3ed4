"""Looks at a run now and then, for skipped steps and for rounding that limits it.

A look waits for the device. What it does depends only on the step number and on what a checkpoint holds, so ranks
agree, and a resumed run does what an unbroken one would.
"""

from __future__ import annotations

import inspect
from collections.abc import Callable
from itertools import starmap
from typing import Any

import numpy as np

from cupynn.autodiff import Array
from cupynn.autodiff.capture.arguments import Arguments
from cupynn.common import trees
from cupynn.common.notices import Notices
from cupynn.training.optimizers.clock import Clock
from cupynn.training.parts import Parts

LOOK_INTERVAL = 250
_EARLY_LOOKS = (16, 32, 64, 128)
_EARLY_CHECKS = (500, 1000, 2000)
# A check costs as much as 10 large steps or 50 small ones. A constant learning rate seldom lets a run get as far as
# the rounding, so such a run is checked less often.
_CHECK_INTERVAL, _INTERVAL_AT_A_CONSTANT_RATE = 1000, 4000
_CHECKS_IN_A_DECAY = 10
_MANY_SKIPPED = 4
_IN_THE_LOSS = "in the loss for data that is not finite, a root or a norm at zero, a logarithm, or an overflow"


def is_look(steps: int) -> bool:
    return (steps > 0 and steps % LOOK_INTERVAL == 0) or steps in _EARLY_LOOKS


def is_check(steps: int, skipped: int, decay_steps: float) -> bool:
    """Whether a look also compares the step with float32. An overflow may be why steps are skipped.

    Under a short decay of the learning rate checks come sooner, while the rate is still large enough to gain by one.
    """
    interval = _INTERVAL_AT_A_CONSTANT_RATE
    if steps < decay_steps:
        looks = min(decay_steps / _CHECKS_IN_A_DECAY, _CHECK_INTERVAL) // LOOK_INTERVAL
        interval = max(int(looks), 1) * LOOK_INTERVAL
    return steps % interval == 0 or steps in _EARLY_CHECKS or skipped >= _MANY_SKIPPED


class SkipWatch:
    """Warns when steps keep being skipped. `loss` is None for a named loss."""

    def __init__(self, clock: Clock, parts: Parts, loss: Callable[..., Any] | None, notices: Notices) -> None:
        self.clock, self.parts, self.loss, self.notices = clock, parts, loss, notices
        self.restart(0)

    def restart(self, skipped: int) -> None:
        """So many steps were skipped for reasons that no longer hold."""
        self.excused = self.seen = skipped
        self.is_waiting = False  # For the next skipped step, whose arguments may show the cause.

    def look(self, arguments: Arguments, skipped_before: int | None = None) -> None:
        """After the step with these arguments. Without the count before that step, this is the run's last look."""
        if "skipped" in self.notices.given:
            return
        steps, skipped = self.clock.read()
        is_new, self.seen = skipped > self.seen or self.is_waiting, skipped
        self.is_waiting = is_new and skipped - self.excused >= min(_MANY_SKIPPED, steps)
        if self.is_waiting and skipped_before is None:
            self._warn(arguments, steps, skipped, f"look in the earlier steps' arguments, and {_IN_THE_LOSS}")
        elif self.is_waiting and skipped != skipped_before:
            self._warn(arguments, steps, skipped)

    def wait(self, arguments: Arguments) -> None:
        """After each step while `is_waiting`."""
        steps, skipped = self.clock.read()
        if skipped > self.seen:
            self._warn(arguments, steps, skipped)
        elif is_look(steps):
            self.is_waiting = False

    def _warn(self, arguments: Arguments, steps: int, skipped: int, advice: str = f"look {_IN_THE_LOSS}") -> None:
        self.is_waiting = False
        weights = zip([f"the model's {name}" for name in self.parts.named], self.parts.arrays, strict=True)
        faults = filter(None, starmap(_fault, [*self._named(arguments).items(), *weights]))
        cause = next(faults, f"the latest step's arguments and weights are finite, so {advice}")
        self.notices.warn(
            "skipped", f"{skipped:,} of {steps:,} steps were skipped, because their gradient was not finite: {cause}"
        )

    def _named(self, arguments: Arguments) -> dict[str, Any]:
        args, kwargs = arguments.rebuilt(arguments.arrays, arguments.numbers)
        names = ["x", "target", "pdf"] if self.loss is None else _positional_names(self.loss)[1:]
        names += [f"number {position + 1}" for position in range(len(names), len(args))]
        given = dict(zip(names, args, strict=False)) | kwargs
        leaves, layout = trees.flatten(given)
        return {f"the argument {path}": leaf for path, leaf in zip(trees.paths(layout), leaves, strict=True)}


def _positional_names(function: Callable[..., Any]) -> list[str]:
    try:
        parameters = inspect.signature(function).parameters.values()
    except ValueError:
        return []
    return [each.name for each in parameters if each.kind in (each.POSITIONAL_ONLY, each.POSITIONAL_OR_KEYWORD)]


def _fault(name: str, value: Any) -> str | None:
    if not isinstance(value, Array | float):
        return None
    values = np.asarray(value)
    wrong = ~np.isfinite(values)
    if not wrong.any():
        return None
    first = tuple(map(int, np.unravel_index(wrong.argmax(), wrong.shape)))
    where = f" at {list(first)}, and {wrong.sum():,} of its {wrong.size:,} values are not finite" if first else ""
    return f"{name} is {values[first]}{where}"
