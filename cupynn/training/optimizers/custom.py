"""Updates that are written in array operations, and the optimizer with which users write their own."""

from __future__ import annotations

import math
from abc import abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import cupynn.autodiff as ad
from cupynn.autodiff import Array
from cupynn.autodiff.lazy import fusion
from cupynn.common import checks
from cupynn.common.config import setting
from cupynn.runtime.device import Gpu, Memory, Shape
from cupynn.training.optimizers import schedules
from cupynn.training.optimizers.base import Optimizer, register
from cupynn.training.optimizers.clock import StepState
from cupynn.training.optimizers.schedules import LearningRate
from cupynn.training.optimizers.spans import Group
from cupynn.training.optimizers.update import Build, Settings, Slot, Update


class Block(NamedTuple):
    weights: Array
    gradient: Array
    state: dict[str, Array]


class ArrayUpdate(Update[Settings]):
    """The same code serves both devices. A GPU computes every step, and keeps the results if the step goes ahead."""

    @abstractmethod
    def state_shapes(self, group: Group, shape: Shape) -> dict[str, Shape]: ...

    @abstractmethod
    def updated(self, block: Block, rate: Array, step: Array) -> Sequence[Array]:
        """The new weights, and then the new state."""

    def prepare(self, slot: Slot, build: Build) -> None:
        self.blocks = []
        for number, group in enumerate(self.span.groups):
            shape = (group.end - group.begin,) if group.shape is None else group.shape
            weights, gradient = (
                Array(memory[group.begin : group.begin + math.prod(shape)].reshape(shape), self.device)
                for memory in (self.span.weights, self.span.gradient)
            )
            state = {name: self._kept(f"{name}{number}", own) for name, own in self.state_shapes(group, shape).items()}
            self.blocks.append(Block(weights, gradient, state))

    def _kept(self, name: str, shape: Shape) -> Array:
        memory: Memory = self.keep(name, shape=(math.prod(shape),))
        return Array(memory.reshape(shape), self.device)

    def launch(self, gpu: Gpu) -> None:
        rate, count, due, step, spoiled = (Array(memory, gpu) for memory in self.clock.state_on_gpu(self.index))
        with fusion.deferred():
            self._apply(rate, count, (due != 0) & (step != spoiled))
        self.launch_elementwise(gpu, "discard", self.span)

    def compute(self, state: StepState) -> None:
        self._apply(ad.asarray(state.rate, "float64", self.device), ad.asarray(state.step, device=self.device), None)

    def _apply(self, rate: Array, step: Array, goes_ahead: Array | None) -> None:
        rate, step = rate.astype(self.span.dtype), step.astype(self.span.dtype)
        for block in self.blocks:
            olds = block.weights, *block.state.values()
            pairs = [
                (old, new) for old, new in zip(olds, self.updated(block, rate, step), strict=True) if new is not old
            ]
            # Each result is new memory, since one of them may be another's old array.
            news = [ad.copy(new) if goes_ahead is None else ad.where(goes_ahead, new, old) for old, new in pairs]
            for (old, _), new in zip(pairs, news, strict=True):
                old[...] = new


def _function(name: str, value: Any) -> Callable[..., Any]:
    if not callable(value):
        raise checks.refusal(name, "a function", value)
    return value


@dataclass(frozen=True, repr=False)
class Custom(Optimizer):
    """An optimizer of your own, written in array operations. It is captured, wrapped and checkpointed like the others.

    Args:
        update: A function `update(weights, gradient, state, rate, step)` that returns the new weights and the new
            state, and changes nothing in place. It is called for each block, such as a matrix, a bias, a grid's level
            or a plain array, in that block's shape. `state` is a tuple of arrays of that shape, which start as zeros.
            `rate` and `step`, which counts from 1, are arrays of shape ().
        n_states: The length of `state`.
        learning_rate: A number, or a `cupynn.CosineDecay`.

    Example:
        >>> def signed_momentum(weights, gradient, state, rate, step):
        ...     momentum = 0.9 * state[0] + gradient
        ...     return weights - rate * cn.sign(momentum), (momentum,)
        >>> w = cn.ones(())
        >>> loss = cn.Trainer(w, lambda w: w**2, cn.optimizers.Custom(signed_momentum, 1, 0.25)).step()
        >>> float(w)
        0.75
    """

    update: Callable[..., Any] = setting(_function)
    n_states: int = setting(checks.integer(0, 64), 0)
    learning_rate: LearningRate = setting(schedules.learning_rate, 1e-3)


class CustomUpdate(ArrayUpdate[Custom]):
    def state_shapes(self, group: Group, shape: Shape) -> dict[str, Shape]:
        return {f"state{number}_": shape for number in range(self.settings.n_states)}

    def updated(self, block: Block, rate: Array, step: Array) -> Sequence[Array]:
        state = tuple(block.state.values())
        given = block.weights, block.gradient, *state, rate, step
        writes = [array._writes[0] for array in given]
        result = self.settings.update(block.weights, block.gradient, state, rate, step)
        if writes != [array._writes[0] for array in given]:  # A GPU would make them in a skipped step too.
            raise ValueError("Custom's update must not write into its arguments; return new arrays instead")
        is_pair = isinstance(result, tuple | list) and len(result) == 2 and isinstance(result[1], tuple | list)
        if not is_pair or len(result[1]) != len(block.state):
            raise TypeError(f"Custom's update must return the weights and a tuple of {len(block.state)} state array(s)")
        for array in (result[0], *result[1]):
            if not isinstance(array, Array) or array.shape != block.weights.shape:
                found = array.shape if isinstance(array, Array) else type(array).__name__
                raise TypeError(
                    f"Custom's update must return cupynn arrays of shape {block.weights.shape}, got {found}"
                )
        return [result[0], *result[1]]


register(Custom, CustomUpdate)
