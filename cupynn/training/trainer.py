"""`Trainer`: a model, a loss and an optimizer, stepped together."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import numpy as np

from cupynn.autodiff import Array
from cupynn.autodiff.lazy.fusion import writable
from cupynn.autodiff.ops.inplace import assign
from cupynn.common import checks
from cupynn.common.files import PathLike
from cupynn.common.notices import Notices
from cupynn.fields.spec.model import Model
from cupynn.runtime.device import Gpu, Memory
from cupynn.runtime.discovery import DeviceLike
from cupynn.training import health, settings
from cupynn.training.capture.arguments import Arguments
from cupynn.training.capture.replay import Replayer, run_eagerly
from cupynn.training.files import checkpoint, config, snapshot
from cupynn.training.files.state import inference_parameters
from cupynn.training.losses import named_loss
from cupynn.training.objectives import FunctionObjective, named_objective
from cupynn.training.optimizers import schedules
from cupynn.training.optimizers.adam import Adam
from cupynn.training.optimizers.base import Optimizer, as_optimizer
from cupynn.training.optimizers.nest import Nest
from cupynn.training.optimizers.schedules import LearningRate
from cupynn.training.parts import Parts
from cupynn.training.progress import Batches, History, progress_bar, supply
from cupynn.training.ranks import Reducer, SharedUpdate
from cupynn.training.rounding import Errors

_DEFAULT_OPTIMIZER = Adam()
_LONG_FIT = 32  # Steps. Two more recordings cost such a fit little.


class Trainer:
    """Trains a field, or a dict of fields and arrays, in place.

    `loss` is a function `loss(model, *args)` that returns a scalar, where `args` are those of `step`. It may also be
    one of `cupynn.losses`, or its name; then the model is one field, and `step` takes `x`, `target` and `pdf=None`.

    On a GPU, a step whose shapes recur is recorded as a CUDA graph and replayed, without running `loss` again.
    `capture=False` turns that off. With a `reducer`, several processes train one model on their mean gradient.

    Now and then a step of 16-bit fields is compared with float32. If rounding limits the training, they are widened to
    float32, with a warning. `widen=False` turns that off.
    """

    def __init__(
        self,
        model: Any,
        loss: Callable[..., Any] | str | Mapping[str, Any],
        optimizer: Optimizer | Mapping[str, Any] = _DEFAULT_OPTIMIZER,
        *,
        capture: bool = True,
        reducer: Reducer | None = None,
        widen: bool = True,
    ) -> None:
        if not isinstance(reducer, Reducer | None) or isinstance(reducer, type):
            raise TypeError(f"expected a reducer such as cupynn.torch.GradientReducer(), got {reducer!r}")
        self.capture, self.widen = capture, checks.boolean("widen", widen)
        self._model, self._parts = model, Parts(model)
        self._device = device = self._parts.device
        named = named_loss(loss)
        if reducer is not None:  # First, since some optimizers keep a copy of the initial weights.
            reducer.broadcast(self._parts.arrays)
        self._nest = Nest(as_optimizer("optimizer", optimizer), device, self._parts.flat())
        self._clock = self._nest.clock
        function: Any = None if named else loss
        self._objective = (
            named_objective(named, model, self._parts, self._nest)
            if named
            else FunctionObjective(function, self._parts, self._nest)
        )
        self._shared = None if reducer is None else SharedUpdate(reducer, self._nest, self._objective.total)
        # Numbers among the arguments take the narrowest type, so that they widen nothing that they meet.
        self._float_type = min((array.dtype for array in self._parts.arrays), key=lambda dtype: dtype.itemsize)
        self._notices = notices = Notices()
        self._replayer = Replayer(device, self._float_type, function, notices) if isinstance(device, Gpu) else None
        self._recorded_models: list[Model] = []
        self._skips = health.SkipWatch(self._clock, self._parts, function, notices)
        self._history = History(self._clock)
        self._in_loss = False
        self._unfinished = False  # Whether a step has failed, or was interrupted.

    @classmethod
    def from_config(
        cls,
        source: config.ConfigLike,
        n_input_dims: int,
        n_output_dims: int,
        *,
        seed: int = 1337,
        precision: str = "float16",
        deterministic: bool = False,
        device: DeviceLike = None,
        capture: bool = True,
        widen: bool = True,
    ) -> Trainer:
        """From a tiny-cuda-nn config: the path of a JSON file, or a dict. The new field is `trainer.model`."""
        parts = config.from_config(
            source,
            n_input_dims,
            n_output_dims,
            seed=seed,
            precision=precision,
            deterministic=deterministic,
            device=device,
        )
        return cls(*parts, capture=capture, widen=widen)

    def __repr__(self) -> str:
        n_params = sum(array.size for array in self._parts.arrays)
        return (
            f"<Trainer of {n_params:,} parameters on {self._device}, with {self.optimizer!r}, at step {self.steps:,}>"
        )

    def __reduce__(self) -> Any:
        raise TypeError("a Trainer cannot be pickled or copied; use its save and load")

    @property
    def model(self) -> Any:
        return self._model

    @property
    def optimizer(self) -> Optimizer:
        return self._nest.slots[0].optimizer

    @property
    def steps(self) -> int:
        """The steps taken so far, skipped ones included."""
        self._recover()
        return self._clock.steps

    @property
    def skipped_steps(self) -> int:
        """Those whose gradient was not finite, and which changed nothing. Reading this waits for the device."""
        return self._clock.read()[1]

    @property
    def learning_rate(self) -> float:
        """That of the next step. Reading it waits for the device. A number or a schedule may be assigned."""
        return self._nest.learning_rate()

    @learning_rate.setter
    def learning_rate(self, rate: LearningRate) -> None:
        self._nest.set_learning_rate(schedules.learning_rate("learning_rate", rate))

    @property
    def history(self) -> np.ndarray:
        """The loss at each step of the latest `fit`, even if that was interrupted."""
        return self._history.values()

    def step(self, /, *args: Any, **kwargs: Any) -> Array:
        """Takes one step, and returns the loss before it. It waits for the device only once in some hundred steps.

        Arrays of any library and Python numbers, also inside tuples, lists and dicts, reach the loss as arrays on the
        model's device.
        """
        arguments = Arguments(args, kwargs)
        self._recover()
        for array in self._parts.arrays:
            writable(array)  # A tape that still needs the old values will then say so.
        if health.is_look(self._clock.steps):
            return self._step_and_look(arguments)
        loss = self._step(arguments)
        if self._skips.is_waiting:
            self._skips.wait(arguments)
        return loss

    def _step(self, arguments: Arguments, errors: list[Errors] | None = None) -> Array:
        """With a list for its `errors`, the step is compared with float32."""
        self._unfinished = True
        loss = self._clock.next_cell()
        if errors is not None:
            run_eagerly(partial(self._work, errors=errors), arguments, self._device, self._float_type)
        elif self.capture and self._replayer:
            models = [field._model for field in self._parts.fields.values()]
            if models != self._recorded_models:  # This trainer or another has widened a field.
                self._replayer.forget(keep=0)
                self._recorded_models = models
            self._replayer.run(self._work, arguments)
        else:
            run_eagerly(self._work, arguments, self._device, self._float_type)
        if self._shared:
            self._shared.finish()
        self._clock.steps += 1
        self._unfinished = False
        return Array(loss, self._device)

    def _work(self, args: list[Any], kwargs: dict[str, Any], errors: list[Errors] | None = None) -> None:
        self._in_loss = True
        try:
            if errors is None:
                loss = self._objective.backward(args, kwargs)
            else:
                loss, found = self._objective.checked_backward(args, kwargs)
                errors.append(found)
        finally:
            self._in_loss = False
        if self._shared:
            self._shared.keep(loss)
        else:
            self._nest.step(loss, clear_loss=loss is self._objective.total)

    def _step_and_look(self, arguments: Arguments) -> Array:
        steps, skipped = self._clock.read()
        errors: list[Errors] = []
        is_checked = self.widen and self._parts.rounding() and health.is_check(steps, skipped, self._nest.decay_steps)
        loss = self._step(arguments, errors if is_checked else None)
        if errors and self._shared:
            errors = [errors[0].averaged(self._shared.reducer, self._device)]
        if errors and (complaint := errors[0].complaint()):
            self._widen(f"at step {steps:,} {complaint}")
        else:
            self._skips.look(arguments, skipped)
        return loss

    def _widen(self, reason: str) -> None:
        fields = self._parts.rounding().values()
        precisions = " and ".join(sorted({field.precision for field in fields}))
        for field in fields:
            field._set_widened(True)
        self._skips.restart(self.skipped_steps)
        self._notices.warn(
            "widened",
            f"the model goes on in float32 instead of {precisions}, which is slower, because {reason}. "
            'Give it precision="float32" from the start, or pass widen=False to Trainer to keep 16 bits',
        )

    def _recover(self) -> None:
        """After a step that ended early: drops its gradient, and asks the device whether it counted."""
        if not self._unfinished:
            return
        if self._in_loss:
            raise RuntimeError("a loss cannot use its trainer while a step is under way; pass what it needs to step")
        sums: list[Memory] = [*self._nest.buffers, self._objective.total]
        for memory in sums:
            if memory is not None:
                assign(Array(memory, self._device), 0)
        self._clock.set(*self._clock.read(), self._clock.recent_losses().tolist())
        self._unfinished = False

    def fit(self, steps: int, batches: Batches = (), *, progress: bool = True) -> np.ndarray:
        """Takes `steps` more steps, and returns the loss at each.

        `batches` gives the arguments of `step`: a tuple, for every step; a function of the step number; or an
        iterable, which is gone through as often as needed. An iterator that runs out ends the fit early.
        """
        steps = settings.count("steps", steps)
        arguments = itertools.islice(supply(batches, self.steps), steps)
        history = self._history = History(self._clock)

        def describe() -> str:
            skipped = self.skipped_steps
            return f"loss {float(loss):.4g}" + (f", {skipped:,} skipped" if skipped else "")

        with progress_bar(steps, progress, describe) as advance:
            args = None
            for number, args in enumerate(arguments, 1):
                if self._replayer and steps >= _LONG_FIT and number in (1, steps):  # Programs change values in between.
                    self._replayer.distrust()
                loss = self.step(*args)
                history.note_step()
                advance()
        if args is not None:
            self._skips.look(Arguments(tuple(args), {}))
        return history.values()

    def inference_model(self) -> Any:
        """A copy of the model with the weights that EMA, Average or Lookahead keep; without those, the current ones."""
        return self._parts.bound(inference_parameters(self._parts, self._nest))

    def save(self, path: PathLike, metadata: Mapping[str, Any] | None = None) -> None:
        """Writes all that `load` needs to go on exactly, and a JSON-able dict. A failure leaves the old file whole."""
        self._recover()
        checkpoint.save(path, self._parts, self._nest, metadata)

    def load(self, path: PathLike) -> dict[str, Any]:
        """Resumes from a checkpoint of the same model and kind of optimizer, from any device. Returns its metadata."""
        self._recover()
        metadata = checkpoint.load(path, self._parts, self._nest)
        self._skips.restart(self.skipped_steps)
        return metadata

    @staticmethod
    def read_metadata(path: PathLike) -> dict[str, Any]:
        """The metadata of a checkpoint, without loading the rest."""
        return checkpoint.read_metadata(path)

    def save_snapshot(self, path: PathLike, *, optimizer: bool = True) -> None:
        """Writes a tiny-cuda-nn snapshot: the inference weights of one field, and by default the optimizer's state."""
        self._recover()
        snapshot.save(path, self._parts, self._nest, optimizer)

    def load_snapshot(self, path: PathLike, *, optimizer: bool = True) -> None:
        """Reads a tiny-cuda-nn snapshot. Without its optimizer's state, the optimizer starts afresh."""
        self._recover()
        snapshot.load(path, self._parts, self._nest, optimizer)
