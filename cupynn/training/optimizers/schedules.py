"""Learning rates that change with the step count."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any, NamedTuple

from cupynn.common.config import Config, setting
from cupynn.training.settings import count, non_negative, positive_count


@dataclass(frozen=True, repr=False)
class CosineDecay(Config):
    """A learning rate that falls along half a cosine. Give it to an optimizer as its `learning_rate`.

    It counts the steps of its own optimizer, so skipped steps do not advance it.

    Args:
        initial: The rate at which the fall starts.
        final: The rate at which it ends, and then stays.
        steps: The number of steps until `final` is reached, `warmup` included.
        warmup: The number of steps at the start in which the rate rises linearly to `initial`. It is less than `steps`.

    Example:
        >>> trainer = cn.Trainer(cn.ones(()), lambda w: w**2, cn.Adam(cn.CosineDecay(0.1, 0.0, steps=4)))
        >>> losses = trainer.fit(2, progress=False)
        >>> round(trainer.learning_rate, 3)
        0.05
    """

    initial: float = setting(non_negative)
    final: float = setting(non_negative)
    steps: int = setting(positive_count)
    warmup: int = setting(count, 0)

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.warmup >= self.steps:
            raise ValueError(f"CosineDecay's warmup must be less than its steps, got {self.warmup} and {self.steps}")


LearningRate = float | CosineDecay


def learning_rate(name: str, value: Any) -> LearningRate:
    if isinstance(value, CosineDecay):
        return value
    if callable(value):
        raise ValueError(f"{name} must be a number or a CosineDecay; for other schedules, assign trainer.learning_rate")
    return non_negative(name, value)


class Schedule(NamedTuple):
    """One optimizer's factor in the rate of itself and of those nested in it. The twin of the struct in inspect.cu."""

    parent: int  # -1 for the outermost.
    period: int  # It takes one step in so many.
    initial: float = 1.0
    final: float = 1.0
    steps: int = 1
    warmup: int = 0
    decay_base: float = 1.0
    decay_start: int = 0
    decay_interval: int = 1
    decay_end: int = 0

    def with_rate(self, rate: LearningRate) -> Schedule:
        if isinstance(rate, CosineDecay):
            return self._replace(initial=rate.initial, final=rate.final, steps=rate.steps, warmup=rate.warmup)
        return self._replace(initial=rate, final=rate, steps=1, warmup=0)

    def factor(self, applied: int) -> float:
        """In the step that follows `applied` steps of the outermost optimizer."""
        done = applied // self.period
        if done < self.warmup:
            value = self.initial * (done + 1) / self.warmup
        else:
            progress = min((done - self.warmup) / (self.steps - self.warmup), 1)
            value = self.final + (self.initial - self.final) * (1 + math.cos(math.pi * progress)) / 2
        decaying = min(done, self.decay_end) - self.decay_start
        return value * self.decay_base ** (decaying // self.decay_interval + 1) if decaying >= 0 else value
