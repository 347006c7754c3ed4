"""`Trainer`: a model, a loss and an optimizer, stepped together."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import numpy as np

from cupynn.autodiff import Array
from cupynn.autodiff.array import stored
from cupynn.autodiff.capture.arguments import Arguments
from cupynn.autodiff.capture.replay import Replayer, Wording, run_eagerly
from cupynn.autodiff.lazy.fusion import note_writes
from cupynn.autodiff.ops.inplace import assign
from cupynn.common import checks
from cupynn.common.files import PathLike
from cupynn.common.notices import Notices
from cupynn.runtime.device import Gpu, Memory
from cupynn.runtime.discovery import DeviceLike
from cupynn.training import health, settings
from cupynn.training.files import checkpoint, config, snapshot
from cupynn.training.files.state import inference_parameters
from cupynn.training.losses import Loss, named_loss
from cupynn.training.optimizers import schedules
from cupynn.training.optimizers.adam import Adam
from cupynn.training.optimizers.base import Optimizer, as_optimizer
from cupynn.training.optimizers.schedules import LearningRate
from cupynn.training.parts import Parts
from cupynn.training.progress import Batches, History, progress_bar, supply
from cupynn.training.ranks import Reducer
from cupynn.training.rounding import Errors
from cupynn.training.stage import Stage
from cupynn.training.terms import Terms

_DEFAULT_OPTIMIZER = Adam()
_WORDING = Wording("loss", "step", "pass it to step", "set capture=False")
_LONG_FIT = 32  # Steps. Two more recordings cost such a fit little.


class Trainer:
    """Trains fields and arrays in place, on the GPU or the CPU.

    A step whose gradient is not finite is skipped: it changes no weight, and counts in `skipped_steps`.

    Args:
        model: A field, an array, or dicts, lists and tuples of them, all on one device. Arrays must be contiguous, and
            float32 or float64.
        loss: A function `loss(model, *args, **kwargs)` that returns a scalar array, where the arguments after `model`
            are those of `step`. It must compute with the model that it is given, which carries the gradient.
            It may also be one of `cupynn.losses`, or its name, such as "L2". The model is then one field, and `step`
            takes `x`, `target` and `pdf=None`.
        optimizer: One of `cupynn.optimizers`, or tiny-cuda-nn's dict for one.
        capture: On a GPU, a step whose shapes recur is recorded as a CUDA graph, and most later steps replay that
            without running `loss`. So pass values that change to `step`, and do not read arrays on the host inside
            `loss`. Steps whose sizes keep changing are replayed too, where that is possible. False runs `loss` at every
            step, which is slower. It can be assigned later.
        reducer: A `cupynn.torch.GradientReducer`, with which several processes train one model on their mean gradient.
        widen: Now and then, a step of 16-bit fields is compared with float32. If rounding limits the training, the
            fields go on in float32, with a warning. False turns that off. It can be assigned later.
        has_aux: Whether `loss` returns its value and a dict of named scalars. They show in the progress bar and in
            `aux_history`, and `step` returns them too.
        clip_norm: A gradient whose length, over all the parameters, is above this is scaled down to it.

    Example:
        >>> field = cn.Field(2, 1, network=cn.MLP(16, 1))
        >>> def loss(field, x):
        ...     return cn.mean((field(x) - 5 * x[:, :1]) ** 2)
        >>> trainer = cn.Trainer(field, loss, cn.Adam(1e-2))
        >>> losses = trainer.fit(10, (cn.random.uniform(size=(64, 2)),), progress=False)
        >>> bool(losses[-1] < losses[0])
        True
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
        has_aux: bool = False,
        clip_norm: float | None = None,
    ) -> None:
        if not isinstance(reducer, Reducer | None) or isinstance(reducer, type):
            raise TypeError(f"expected a reducer such as cupynn.torch.GradientReducer(), got {reducer!r}")
        self.capture, self.widen = capture, checks.boolean("widen", widen)
        self._model, self._parts = model, Parts(model)
        self._device = self._parts.device
        function: Any = named_loss(loss) or loss
        if checks.boolean("has_aux", has_aux) and isinstance(function, Loss):
            raise TypeError("has_aux=True needs a loss of your own, which returns the named terms")
        self._terms = Terms(function, self._device) if has_aux else None
        clip_norm = checks.optional(checks.positive)("clip_norm", clip_norm)
        if reducer is not None:  # First, since some optimizers keep a copy of the initial weights.
            reducer.broadcast(self._parts.arrays)
        self._new_stage = partial(
            Stage, parts=self._parts, loss=function, terms=self._terms, reducer=reducer, clip_norm=clip_norm
        )
        # Numbers among the arguments take the narrowest type, so that they widen nothing that they meet.
        self._float_type = min((array.dtype for array in self._parts.arrays), key=lambda dtype: dtype.itemsize)
        self._notices = Notices()
        self._earlier = 0, 0  # The steps of earlier optimizers, and those of them that were skipped.
        self._unfinished = False  # Whether a step has failed, or was interrupted.
        self._begin(optimizer)
        self._history = History(self._device, self._clock.dtype)

    def _begin(self, optimizer: Optimizer | Mapping[str, Any]) -> None:
        """A failure changes nothing."""
        stage = self._new_stage(as_optimizer("optimizer", optimizer))
        self._widen_for(stage)
        self._stage, self._nest, self._clock = stage, stage.nest, stage.nest.clock
        self._replayer = self._new_replayer()
        self._trial_replayer = self._new_replayer(trusts=True) if stage.search else None  # For `Stage.go_on`.
        self._skips = health.SkipWatch(self._clock, self._parts, stage.function, self._notices)
        self._notices.given.discard("stalled")
        self._is_cold = True  # Whether the next step is likely to need new kernels.

    def _new_replayer(self, trusts: bool = False) -> Replayer | None:
        if not isinstance(self._device, Gpu):
            return None
        return Replayer(self._device, self._float_type, self._stage.watched, self._notices, _WORDING, trusts)

    def _widen_for(self, stage: Stage) -> None:
        if not (stage.search and self._parts.rounding()):
            return
        reason = f"the line search of {type(stage.optimizer).__name__} cannot work in 16 bits"
        if not self.widen:
            raise ValueError(f'{reason}; give the fields precision="float64" or "float32", or pass widen=True')
        self._widen(reason, 'Give it precision="float64" from the start, to reach the smallest errors')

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
        instant_ngp: bool = False,
    ) -> Trainer:
        """Makes a field and its trainer from a tiny-cuda-nn config.

        Args:
            source: A dict with "encoding", "network", "loss" and "optimizer", or the path of a JSON file with one.
            n_input_dims: The number of coordinates of a point.
            n_output_dims: The number of outputs.
            seed: Decides the initial parameters, which are those that tiny-cuda-nn's trainer starts with.
            precision: "float16", "bfloat16", "float32" or "float64", as for `Field`.
            deterministic: Gives every step the same bits on every run, as for `Field`.
            device: "cpu", "cuda" or "cuda:N". By default the GPU if there is one, else the CPU.
            capture: Whether steps on a GPU are replayed as CUDA graphs, as for `Trainer`.
            widen: Whether a 16-bit field may go on in float32 when rounding limits it, as for `Trainer`.
            instant_ngp: Whether a grid without `per_level_scale` ends at resolution 2,048, as in instant-ngp. By
                default its scale is 2, unless `source` is a file that only instant-ngp could read.

        Returns:
            A `Trainer` whose `model` is the new field, and whose `step` takes `x`, `target` and `pdf=None`.

        Example:
            >>> config = {
            ...     "encoding": {"otype": "OneBlob", "n_bins": 8},
            ...     "network": {"otype": "FullyFusedMLP", "n_neurons": 16, "n_hidden_layers": 1},
            ...     "loss": {"otype": "L2"},
            ...     "optimizer": {"otype": "Adam", "learning_rate": 1e-2},
            ... }
            >>> trainer = cn.Trainer.from_config(config, n_input_dims=2, n_output_dims=3)
            >>> trainer.model.n_output_dims, trainer.learning_rate
            (3, 0.01)
        """
        parts = config.from_config(
            source,
            n_input_dims,
            n_output_dims,
            seed=seed,
            precision=precision,
            deterministic=deterministic,
            device=device,
            instant_ngp=instant_ngp,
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
        """The model that was given, which the steps change in place."""
        return self._model

    @property
    def optimizer(self) -> Optimizer:
        """The optimizer's settings, as given. A dict has become the optimizer that it describes.

        Assign another to go on with that. Its state and its schedule start afresh, and `steps` counts on.
        """
        return self._stage.optimizer

    @optimizer.setter
    def optimizer(self, optimizer: Optimizer | Mapping[str, Any]) -> None:
        earlier = self.steps, self.skipped_steps
        self._begin(optimizer)
        self._earlier = earlier

    @property
    def steps(self) -> int:
        """The steps taken so far, skipped ones included."""
        self._recover()
        return self._earlier[0] + self._clock.steps

    @property
    def skipped_steps(self) -> int:
        """How many steps changed nothing, because their gradient was not finite. Reading it waits for the GPU."""
        return self._earlier[1] + self._clock.read()[1]

    @property
    def learning_rate(self) -> float:
        """The learning rate of the next step. Reading it waits for the GPU.

        Assign a number or a `CosineDecay` between steps to change it. Captured steps follow the new rate.
        """
        return self._nest.learning_rate()

    @learning_rate.setter
    def learning_rate(self, rate: LearningRate) -> None:
        self._nest.set_learning_rate(schedules.learning_rate("learning_rate", rate))

    @property
    def history(self) -> np.ndarray:
        """The loss at each step of the latest `fit`, as a NumPy array, even if that fit was interrupted."""
        return self._history.values()

    @property
    def aux_history(self) -> dict[str, np.ndarray]:
        """With `has_aux`, each named term at each step of the latest `fit`, as NumPy arrays."""
        return self._terms.history() if self._terms else {}

    def step(self, /, *args: Any, **kwargs: Any) -> Any:
        """Takes one step. It waits for the GPU only in a few early steps, and then once in 250.

        Args:
            *args, **kwargs: What the loss takes after the model. Arrays of any library and Python numbers, also inside
                tuples, lists and dicts, reach the loss as arrays on the model's device. A named loss takes `x` of shape
                (..., n_input_dims), `target` of shape (..., n_output_dims), and optionally a `pdf`.

        Returns:
            The loss before the step, as a new array of shape (). Turning it into a float waits for the GPU.
            With `has_aux`, it comes in a pair with the dict of named terms.

        Example:
            >>> trainer = cn.Trainer(cn.Field(2, 1, network=cn.MLP(16, 1)), "L2")
            >>> x = cn.random.uniform(size=(64, 2))
            >>> loss = trainer.step(x, x[:, :1])
            >>> loss.shape, trainer.steps
            ((), 1)
        """
        loss = self._advance(Arguments(args, kwargs))
        return (loss, self._terms.latest()) if self._terms else loss

    _plain_step = step

    def _advance(self, arguments: Arguments, goes_on: bool = False) -> Array:
        """`goes_on` says that the last step's evaluation still holds, unless the stage `needs_preparing`."""
        if self._unfinished:
            self._recover()
        if self._stage.search:
            self._widen_for(self._stage)  # Loading a checkpoint may have brought 16 bits back.
        note_writes(self._parts.arrays)  # A tape that still needs the old values will then say so.
        if health.is_look(self._clock.steps):
            return self._step_and_look(arguments, goes_on)
        loss = (self._cold_step if self._is_cold else self._step)(arguments, goes_on=goes_on)
        if self._skips.is_waiting:
            self._skips.wait(arguments)
        return loss

    def _step(self, arguments: Arguments, errors: list[Errors] | None = None, *, goes_on: bool = False) -> Array:
        """With a list for its `errors`, the step is compared with float32."""
        self._unfinished = True
        loss, stage = self._clock.next_cell(), self._stage
        if stage.needs_check:
            check = partial(stage.check_repeatable, notices=self._notices)
            run_eagerly(check, arguments, self._device, self._float_type)
        if goes_on and stage.needs_preparing:
            run_eagerly(stage.prepare, arguments, self._device, self._float_type)
        work, replayer = (stage.go_on, self._trial_replayer) if goes_on else (stage.work, self._replayer)
        if errors is not None:
            run_eagerly(partial(stage.work, errors=errors), arguments, self._device, self._float_type)
        elif self.capture and replayer:
            replayer.run(work, arguments)
        else:
            run_eagerly(work, arguments, self._device, self._float_type)
        if stage.shared:
            stage.shared.finish()
        self._clock.steps += 1
        self._unfinished = False
        for hook in stage.hooks:
            hook()
        return stored(loss, (), self._clock.dtype, self._device)

    def _cold_step(self, arguments: Arguments, errors: list[Errors] | None = None, *, goes_on: bool = False) -> Array:
        with self._device.compiling_ahead([array.memory for array in arguments.arrays]):
            loss = self._step(arguments, errors, goes_on=goes_on)
            self._unfinished = True  # Its launches may still wait for the compiler.
        self._unfinished = self._is_cold = False
        return loss

    def _step_and_look(self, arguments: Arguments, goes_on: bool) -> Array:
        steps, skipped = self._clock.read()
        errors: list[Errors] = []
        is_checked = self.widen and self._parts.rounding() and health.is_check(steps, skipped, self._nest.decay_steps)
        step = self._cold_step if self._is_cold or is_checked else self._step
        loss = step(arguments, errors if is_checked else None, goes_on=goes_on)
        if errors and (shared := self._stage.shared):
            errors = [errors[0].averaged(shared.reducer, self._device)]
        if errors and (complaint := errors[0].complaint()):
            advice = 'Give it precision="float32" from the start, or pass widen=False to Trainer to keep 16 bits'
            self._skips.restart(self._clock.read()[1])
            self._widen(f"at step {self._earlier[0] + steps:,} {complaint}", advice)
        else:
            self._look(arguments, skipped)
        return loss

    def _look(self, arguments: Arguments, skipped_before: int | None = None) -> None:
        self._skips.look(arguments, skipped_before)
        if self._stage.search and self._stage.search.is_stalled:
            self._notices.warn(
                "stalled",
                f"by step {self.steps:,}, {type(self.optimizer).__name__} can make no more progress on this loss; the "
                "best weights are in place. New points, or float64 in place of float32, may let it go on",
            )

    def _widen(self, reason: str, advice: str) -> None:
        fields = self._parts.rounding().values()
        precisions = " and ".join(sorted({field.precision for field in fields}))
        for field in fields:
            field._set_widened(True)
        self._is_cold = True
        self._notices.warn(
            "widened",
            f"the model goes on in float32 instead of {precisions}, which is slower, because {reason}. {advice}",
        )

    def _recover(self) -> None:
        """After a step that ended early: drops its gradient, and asks the device whether it counted."""
        if not self._unfinished:
            return
        if self._stage.in_loss:
            raise RuntimeError("a loss cannot use its trainer while a step is under way; pass what it needs to step")
        sums: list[Memory] = [*self._nest.buffers, self._stage.objective.total]
        for memory in sums:
            if memory is not None:
                assign(Array(memory, self._device), 0)
        self._clock.set(*self._clock.read(), self._clock.recent_losses().tolist())
        self._unfinished = False

    def fit(self, steps: int, batches: Batches = (), *, progress: bool = True) -> np.ndarray:
        """Takes many steps. After Ctrl-C, the losses so far are in `history`, and the trainer can go on.

        Args:
            steps: How many more steps to take.
            batches: Gives the arguments of each `step`. A tuple is used for every step. A function is called with the
                number of steps so far, and returns such a tuple. A list or a data loader gives one tuple for each step,
                and starts again at its end. An iterator that runs out ends the fit early.
            progress: Whether to show a progress bar.

        Returns:
            The loss before each step, as a NumPy array of shape (steps,), or shorter if the fit ended early.

        Example:
            >>> def batch(step):
            ...     x = cn.random.uniform(size=(64, 2))
            ...     return x, x[:, :1]
            >>> cn.Trainer(cn.Field(2, 1, network=cn.MLP(16, 1)), "L2").fit(3, batch, progress=False).shape
            (3,)
        """
        steps = settings.count("steps", steps)
        arguments = itertools.islice(supply(batches, self.steps), steps)
        history = self._history = History(self._device, self._clock.dtype)
        if terms := self._terms:
            terms.begin_history()

        def describe() -> str:
            skipped = self.skipped_steps
            return f"loss {float(loss):.4g}{terms.described() if terms else ''}" + (
                f", {skipped:,} skipped" if skipped else ""
            )

        with progress_bar(steps, progress, describe) as advance:
            args = None
            for number, args in enumerate(arguments, 1):
                loss = self._step_of_fit(args, number, steps, isinstance(batches, tuple))
                history.note_step(self._clock)
                if terms:
                    terms.note_step()
                advance()
        if args is not None:
            self._look(Arguments(tuple(args), {}))
        return history.values()

    def _step_of_fit(self, args: tuple[Any, ...], number: int, steps: int, repeats_arguments: bool) -> Array:
        is_long = steps >= _LONG_FIT
        if is_long and number in (1, steps):  # Programs change values in between.
            for replayer in filter(None, (self._replayer, self._trial_replayer)):
                replayer.distrust()
        if self.step != self._plain_step:  # The program has replaced it, and its own may do anything.
            result = self.step(*args)
            return result[0] if self._terms else result
        # None of the program's own code runs between these steps, so a line search's last evaluation still holds.
        self._stage.needs_preparing = number == 1
        return self._advance(Arguments(args, {}), goes_on=is_long and repeats_arguments and self._stage.can_go_on)

    def inference_model(self) -> Any:
        """Makes a copy of the model to evaluate or save. Later steps do not change its weights.

        Returns:
            A model of the same structure, with the weights that `EMA`, `Average` or `Lookahead` keep, or without those
            optimizers the current ones. Its fields share `max_level` with the model's.

        Example:
            >>> field = cn.Field(2, 1, network=cn.MLP(16, 1))
            >>> trainer = cn.Trainer(field, "L2", cn.optimizers.EMA(cn.Adam()))
            >>> x = cn.random.uniform(size=(64, 2))
            >>> loss = trainer.step(x, x[:, :1])
            >>> trainer.inference_model()(x).shape
            (64, 1)
        """
        return self._parts.bound(inference_parameters(self._parts, self._nest))

    def save(self, path: PathLike, metadata: Mapping[str, Any] | None = None) -> None:
        """Writes a checkpoint, from which `load` goes on exactly. A failure leaves an older file at `path` whole.

        It holds the weights, the optimizer's state, the step counts and the state of `cupynn.random`'s default
        generator.

        Args:
            path: The file to write, such as "run.safetensors".
            metadata: A dict of your own that JSON can hold. `load` and `read_metadata` return it.

        Example:
            >>> trainer = cn.Trainer(cn.ones(()), lambda w: w**2)
            >>> trainer.save("run.safetensors", {"scene": "gear"})
            >>> trainer.load("run.safetensors")
            {'scene': 'gear'}
        """
        self._recover()
        checkpoint.save(path, self._parts, self._nest, self._earlier, metadata)

    def load(self, path: PathLike) -> dict[str, Any]:
        """Resumes from a checkpoint, by overwriting the weights and the training state. A failure changes nothing.

        This trainer must have the same model and the same kinds of optimizer as the one that saved. Its device and the
        optimizers' settings may differ. The state of `cupynn.random`'s default generator is restored too.

        Args:
            path: A file that `Trainer.save` wrote.

        Returns:
            The checkpoint's metadata.

        Example:
            >>> first = cn.Trainer(cn.ones(()), lambda w: w**2, cn.Adam(0.1))
            >>> loss = first.step()
            >>> first.save("run.safetensors")
            >>> resumed = cn.Trainer(cn.ones(()), lambda w: w**2, cn.Adam(0.1))
            >>> metadata = resumed.load("run.safetensors")
            >>> resumed.steps, round(float(resumed.model), 3)
            (1, 0.9)
        """
        self._recover()
        metadata, self._earlier = checkpoint.load(path, self._parts, self._nest)
        self._skips.restart(self._clock.read()[1])
        return metadata

    @staticmethod
    def read_metadata(path: PathLike) -> dict[str, Any]:
        """Reads a checkpoint's metadata, without a trainer and without loading the rest.

        Args:
            path: A file that `Trainer.save` wrote.

        Returns:
            The dict that was given to `save`.

        Example:
            >>> cn.Trainer(cn.ones(()), lambda w: w**2).save("run.safetensors", {"scene": "gear"})
            >>> cn.Trainer.read_metadata("run.safetensors")
            {'scene': 'gear'}
        """
        return checkpoint.read_metadata(path)

    def save_snapshot(self, path: PathLike, *, optimizer: bool = True) -> None:
        """Writes a snapshot for tiny-cuda-nn's trainer, with the weights of `inference_model`.

        The model must be one field without biases, skips or weight norm. To resume in cupynn, use `save` instead.

        Args:
            path: The msgpack file to write.
            optimizer: Whether to include the optimizer's state.

        Example:
            >>> from pathlib import Path
            >>> cn.Trainer(cn.Field(2, 1, network=cn.MLP(16, 1)), "L2").save_snapshot("model.msgpack", optimizer=False)
            >>> Path("model.msgpack").exists()
            True
        """
        self._recover()
        snapshot.save(path, self._parts, self._nest, optimizer)

    def load_snapshot(self, path: PathLike, *, optimizer: bool = True) -> None:
        """Overwrites the model's weights with those in a snapshot of tiny-cuda-nn's trainer.

        A snapshot holds no config, so the model must be one field that was built from the same config.

        Args:
            path: The snapshot, as msgpack or JSON text; or instant-ngp's, such as an .ingp file, if it holds one field.
            optimizer: Whether to take the optimizer's state too. If not, or if the snapshot has none, the optimizer
                starts afresh. The learning rate stays this trainer's own.

        Example:
            >>> first, second = (cn.Field(2, 1, network=cn.MLP(16, 1), seed=seed) for seed in (1, 2))
            >>> cn.Trainer(first, "L2").save_snapshot("model.msgpack")
            >>> cn.Trainer(second, "L2").load_snapshot("model.msgpack")
            >>> np.allclose(first.params.numpy(), second.params.numpy(), atol=1e-3)
            True
        """
        self._recover()
        snapshot.load(path, self._parts, self._nest, optimizer)
        self._earlier = 0, 0
