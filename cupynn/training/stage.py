"""All that belongs to one optimizer in a run. Changing the optimizer begins a new stage."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import cupynn.autodiff as ad
from cupynn.autodiff import Array
from cupynn.autodiff.capture.frozen import Surroundings
from cupynn.autodiff.lazy import fusion
from cupynn.autodiff.ops.random import rewinding
from cupynn.common.notices import Notices
from cupynn.runtime.device import Gpu, Memory
from cupynn.training.losses import Loss
from cupynn.training.objectives import FunctionObjective, named_objective
from cupynn.training.optimizers.base import Optimizer
from cupynn.training.optimizers.custom import Custom
from cupynn.training.optimizers.named import ByName, placed
from cupynn.training.optimizers.nest import Nest
from cupynn.training.optimizers.quasi_newton import BFGS, QuasiNewton
from cupynn.training.optimizers.update import Update
from cupynn.training.optimizers.wrappers import Composite, Wrapper
from cupynn.training.parts import Parts
from cupynn.training.ranks import Reducer, SharedUpdate
from cupynn.training.rounding import Errors
from cupynn.training.search.dense_kernels import DenseSearch
from cupynn.training.search.line_search import LineSearch
from cupynn.training.terms import Terms

_SAME_LOSS = 1e-5  # Relative. A GPU may add up in another order.


class Stage:
    def __init__(
        self,
        optimizer: Optimizer,
        parts: Parts,
        loss: Loss | Callable[..., Any],
        terms: Terms | None,
        reducer: Reducer | None,
        clip_norm: float | None,
    ) -> None:
        self.optimizer, self.terms = optimizer, terms
        optimizer = placed(optimizer, parts.block_sizes())
        _check_nesting(optimizer)
        self.nest = nest = Nest(optimizer, parts.device, parts.flat())
        if clip_norm is not None:
            nest.before_update = lambda: _clip([Array(buffer, parts.device) for buffer in nest.buffers], clip_norm)
        self.objective = (
            named_objective(loss, parts, nest)
            if isinstance(loss, Loss)
            else FunctionObjective(terms.loss if terms else loss, parts, nest)
        )
        self.shared = None if reducer is None else SharedUpdate(reducer, nest, self.objective.total)
        self.search: LineSearch | None = None
        if isinstance(optimizer, QuasiNewton):
            if reducer is not None or clip_norm is not None:
                option = "clip_norm" if reducer is None else "a reducer"
                raise ValueError(f"{type(optimizer).__name__} does not work with {option}; use SOAP or Adam")
            if isinstance(optimizer, BFGS) and isinstance(parts.device, Gpu):
                self.search = DenseSearch(optimizer, nest, parts, self.objective.total)
            else:
                self.search = LineSearch(optimizer, nest, parts, self.objective.total)
        self.hooks = [each.after_step for each in nest.walk() if type(each).after_step is not Update.after_step]
        self.function = None if isinstance(loss, Loss) else loss
        updates = (slot.optimizer.update for slot in nest.slots if isinstance(slot.optimizer, Custom))
        self.watched = self.function or next(updates, None)  # The user's code, which may read values that change.
        self.in_loss = False
        self.needs_check = bool(self.search) and self.function is not None
        self.needs_preparing = True  # Whether `go_on` has no evaluation to start from.
        self._is_repeatable = True

    def work(self, args: list[Any], kwargs: dict[str, Any], errors: list[Errors] | None = None) -> None:
        """The part of a step that a graph can hold. With a list for its `errors`, it is compared with float32."""
        if self.search:
            self.search.begin(lambda: self._backward(args, kwargs))
            self._search(args, kwargs)
            return
        loss = self._backward(args, kwargs, errors)
        if self.shared:
            self.shared.keep(loss)
        else:
            self.nest.step(loss, clear_loss=loss is self.objective.total, alarm=self.objective.alarm)

    @property
    def can_go_on(self) -> bool:
        """Whether `go_on` may follow a step, if the program changes nothing in between."""
        return self.search is not None and self._is_repeatable and not self.search.draws

    def prepare(self, args: list[Any], kwargs: dict[str, Any]) -> None:
        """The evaluation that `go_on` starts from, where no step has left one. The two together do what `work` does."""
        assert self.search
        self.search.begin(lambda: self._trial(args, kwargs))

    def go_on(self, args: list[Any], kwargs: dict[str, Any]) -> None:
        """As `work`, but it starts from the last evaluation."""
        if self.terms:
            self.terms.take_from_last_trial()
        self._search(args, kwargs)

    def _search(self, args: list[Any], kwargs: dict[str, Any]) -> None:
        assert self.search
        is_accepted = self.search.step(lambda: self._trial(args, kwargs))
        if self.terms:
            self.terms.end_trial(is_accepted)

    def _backward(self, args: list[Any], kwargs: dict[str, Any], errors: list[Errors] | None = None) -> Memory:
        self.in_loss = True
        try:
            if errors is None:
                return self.objective.backward(args, kwargs)
            loss, found = self.objective.checked_backward(args, kwargs)
            errors.append(found)
            return loss
        finally:
            self.in_loss = False

    def check_repeatable(self, args: list[Any], kwargs: dict[str, Any], notices: Notices) -> None:
        """Runs the loss twice at the same weights, and waits for it. Only our own generators can be rewound."""
        surroundings, losses = Surroundings(self.function), []
        before = surroundings.host_random_state()
        for _ in range(2):
            with rewinding():
                losses.append(float(Array(self._backward(args, kwargs), self.nest.clock.device)))
        need = f"{type(self.optimizer).__name__} needs the same loss on each evaluation, but this one"
        advice = "use cupynn.random, or pass the points to step"
        if surroundings.host_random_state() != before:
            raise ValueError(f"{need} draws random numbers on the host; {advice}")
        self.needs_check = False
        if abs(losses[0] - losses[1]) > _SAME_LOSS * abs(losses[0]):
            self._is_repeatable = False
            found = f"gave {losses[0]:.7g} and then {losses[1]:.7g} for the same weights and arguments"
            notices.warn("unrepeatable", f"{need} {found}, so it will train badly. If it draws its points, {advice}")

    def _trial(self, args: list[Any], kwargs: dict[str, Any]) -> Memory:
        if not self.terms:
            return self._backward(args, kwargs)
        self.terms.in_trial = True
        try:
            return self._backward(args, kwargs)
        finally:
            self.terms.in_trial = False


def _check_nesting(outer: Optimizer) -> None:
    nested = (outer.nested,) if isinstance(outer, Wrapper) else outer.nested if isinstance(outer, Composite) else ()
    for inner in nested:
        if isinstance(inner, QuasiNewton):
            raise ValueError(
                f"{type(inner).__name__} trains the whole model, and cannot be nested in another optimizer"
            )
        if isinstance(inner, ByName):
            raise ValueError("ByName cannot be nested in a Composite, or in another ByName")
        _check_nesting(inner)


def _clip(gradients: list[Array], most: float) -> None:
    """The factor is never NaN. That would stay in the buffers' padding, which nothing clears, and spoil every step."""
    with fusion.deferred():
        norm = ad.sqrt(sum(ad.sum(each.astype("float64") ** 2) for each in gradients))
        factor = ad.where(norm > most, most / norm, 1)
        for gradient in gradients:
            gradient[...] = gradient * factor.astype(gradient.dtype)
