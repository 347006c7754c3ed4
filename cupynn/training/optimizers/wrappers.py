"""The optimizers that work around others: the launches of elementwise.cu, and their twins."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace

from cupynn.common import checks
from cupynn.common.config import setting
from cupynn.runtime.device import Gpu, Memory
from cupynn.training.optimizers import schedules
from cupynn.training.optimizers.adam import Adam
from cupynn.training.optimizers.base import Optimizer, as_optimizer, register
from cupynn.training.optimizers.clock import StepState
from cupynn.training.optimizers.schedules import LearningRate
from cupynn.training.optimizers.update import Build, InferenceWeights, Settings, Slot, Update, logarithm
from cupynn.training.settings import below_one, count, each, fraction, positive_count


@dataclass(frozen=True, repr=False)
class Wrapper(Optimizer):
    """An optimizer that works around one other."""

    nested: Optimizer = setting(as_optimizer, Adam())


@dataclass(frozen=True, repr=False)
class EMA(Wrapper):
    """Wraps an optimizer, and keeps a debiased exponential average of the weights for `Trainer.inference_model`.

    The average has no effect on the training itself.

    Args:
        nested: The optimizer that takes the steps, or tiny-cuda-nn's dict for it.
        decay: The factor by which the older weights count less at each step, from 0 to below 1.

    Example:
        >>> w = cn.ones(())
        >>> trainer = cn.Trainer(w, lambda w: w**2, cn.optimizers.EMA(cn.optimizers.SGD(0.25), decay=0.5))
        >>> losses = trainer.fit(2, progress=False)  # w becomes 0.5, then 0.25.
        >>> round(float(trainer.inference_model()), 3)
        0.333
    """

    decay: float = setting(below_one, 0.99)


@dataclass(frozen=True, repr=False)
class Average(Wrapper):
    """Wraps an optimizer, and keeps the mean of the latest weights for `Trainer.inference_model`.

    The mean has no effect on the training itself.

    Args:
        nested: The optimizer that takes the steps, or tiny-cuda-nn's dict for it.
        n_samples: How many of the latest steps the mean covers, up to 65,536. Each costs a copy of the parameters.

    Example:
        >>> w = cn.ones(())
        >>> trainer = cn.Trainer(w, lambda w: w**2, cn.optimizers.Average(cn.optimizers.SGD(0.25), n_samples=2))
        >>> losses = trainer.fit(2, progress=False)  # w becomes 0.5, then 0.25.
        >>> round(float(trainer.inference_model()), 3)
        0.375
    """

    n_samples: int = setting(checks.integer(1, 2**16), 128)


@dataclass(frozen=True, repr=False)
class Batched(Wrapper):
    """Wraps an optimizer, and steps it once for several gradients, with their mean. That acts as a larger batch.

    Args:
        nested: The optimizer that takes the steps, or tiny-cuda-nn's dict for it.
        batch_size_multiplier: How many calls of `Trainer.step` make one step of `nested`.

    Example:
        >>> optimizer = cn.optimizers.Batched(cn.optimizers.SGD(0.25), batch_size_multiplier=2)
        >>> losses = cn.Trainer(cn.ones(()), lambda w: w**2, optimizer).fit(4, progress=False)
        >>> [round(loss, 3) for loss in losses.tolist()]
        [1.0, 1.0, 0.25, 0.25]
    """

    batch_size_multiplier: int = setting(positive_count, 16)


@dataclass(frozen=True, repr=False)
class Lookahead(Wrapper):
    """Wraps an optimizer, and keeps slow weights that follow its fast ones. `Trainer.inference_model` uses the slow.

    Every `n_steps` steps, the slow weights move part of the way to the fast weights, which restart from there.

    Args:
        nested: The optimizer that takes the steps, or tiny-cuda-nn's dict for it.
        alpha: The part of the way that the slow weights move, from 0 to 1.
        n_steps: The number of steps between those moves.

    Example:
        >>> optimizer = cn.optimizers.Lookahead(cn.optimizers.SGD(0.25), alpha=0.5, n_steps=2)
        >>> trainer = cn.Trainer(cn.ones(()), lambda w: w**2, optimizer)
        >>> losses = trainer.fit(3, progress=False)  # Two steps reach 0.25, and the slow weight goes halfway there.
        >>> round(float(trainer.inference_model()), 3)
        0.625
    """

    alpha: float = setting(fraction, 0.5)
    n_steps: int = setting(positive_count, 16)


@dataclass(frozen=True, repr=False)
class ExponentialDecay(Wrapper):
    """Wraps an optimizer, and lowers its learning rate by a factor at regular intervals.

    Args:
        nested: The optimizer that takes the steps, or tiny-cuda-nn's dict for it.
        decay_base: The factor, from 0 to 1.
        decay_start: The number of steps after which the factor is first applied.
        decay_interval: The number of steps after which it is applied again.
        decay_end: The number of steps after which the rate stays as it is.

    Example:
        >>> optimizer = cn.optimizers.ExponentialDecay(cn.Adam(0.1), decay_base=0.5, decay_start=2, decay_interval=10)
        >>> trainer = cn.Trainer(cn.ones(()), lambda w: w**2, optimizer)
        >>> losses = trainer.fit(2, progress=False)
        >>> round(trainer.learning_rate, 3)
        0.05
    """

    decay_base: float = setting(fraction, 0.1)
    decay_start: int = setting(count, 10_000)
    decay_interval: int = setting(positive_count, 10_000)
    decay_end: int = setting(count, 10_000_000)


@dataclass(frozen=True, repr=False)
class Composite(Optimizer):
    """Gives consecutive runs of the model's parameters to different optimizers.

    The runs follow the order of the model's fields and arrays, and within a field that of `params`. Any parameters that
    are left over are not trained.

    Args:
        nested: A list of optimizers.
        n_params_to_optimize: A list with the number of parameters that each of them trains.
        learning_rate: A number, or a `cupynn.CosineDecay`, that multiplies all their rates. It is the one that
            `Trainer.learning_rate` reads and sets.

    Example:
        >>> w = cn.ones(3)
        >>> optimizer = cn.optimizers.Composite([cn.Adam(0.1), cn.optimizers.SGD(0.25)], [1, 1])
        >>> loss = cn.Trainer(w, lambda w: cn.sum(w**2), optimizer).step()
        >>> [round(value, 3) for value in w.numpy().tolist()]
        [0.9, 0.5, 1.0]
    """

    nested: tuple[Optimizer, ...] = setting(each(as_optimizer))
    n_params_to_optimize: tuple[int, ...] = setting(each(count))
    learning_rate: LearningRate = setting(schedules.learning_rate, 1.0)

    def __post_init__(self) -> None:
        super().__post_init__()
        if len(self.nested) != len(self.n_params_to_optimize):
            raise ValueError(
                f"Composite has {len(self.nested)} nested optimizers, but {len(self.n_params_to_optimize)} "
                "entries in n_params_to_optimize"
            )


class _Averaging(Update[Settings]):
    """Keeps weights of its own for inference."""

    consumes_gradient = False
    state_name: str

    def prepare(self, slot: Slot, build: Build) -> None:
        self.nested = [build(slot.children[0], self.span)]
        self.average = self.keep(self.state_name)

    def step(self) -> None:
        self.nested[0].step()
        super().step()

    def sources(self) -> list[InferenceWeights]:
        return [InferenceWeights(self.span, self.average, self.clock.schedules[self.index].period)]


class EmaUpdate(_Averaging[EMA]):
    state_name = "weights_ema"

    def _parts(self) -> Iterator[tuple[InferenceWeights, Memory]]:
        """Each source, with `after` in this optimizer's own steps, and its share of the average."""
        period = self.clock.schedules[self.index].period
        for source in self.nested[0].sources():
            begin = source.span.start - self.span.start
            yield source._replace(after=source.after // period), self.average[begin : begin + source.span.size]

    def launch(self, gpu: Gpu) -> None:
        log_decay = logarithm(self.settings.decay)
        for (span, weights, after), average in self._parts():
            self.launch_elementwise(
                gpu,
                "ema",
                span,
                source=gpu.address(weights),
                after=after,
                average=gpu.address(average),
                log_decay=log_decay,
            )

    def compute(self, state: StepState) -> None:
        share = (1 - self.settings.decay) / (1 - self.settings.decay**state.step)
        for (span, weights, after), average in self._parts():
            average += share * ((weights if state.step >= after else span.weights) - average)


class AverageUpdate(_Averaging[Average]):
    state_name = "weights_average"

    def prepare(self, slot: Slot, build: Build) -> None:
        super().prepare(slot, build)
        self.samples = self.keep("weights_samples", shape=(self.settings.n_samples, self.span.size))

    def launch(self, gpu: Gpu) -> None:
        average, samples = map(gpu.address, (self.average, self.samples))
        self.launch_elementwise(
            gpu, "average", self.span, average=average, samples=samples, n_samples=self.settings.n_samples
        )

    def compute(self, state: StepState) -> None:
        n_samples = self.settings.n_samples
        oldest = self.samples[state.step % n_samples]
        replaced = oldest if state.step > n_samples else self.average
        self.average += (self.span.weights - replaced) / min(state.step, n_samples)
        oldest[...] = self.span.weights


class LookaheadUpdate(_Averaging[Lookahead]):
    state_name = "weights_lookahead"

    def step(self) -> None:
        Update.step(self)
        self.nested[0].step()

    def launch(self, gpu: Gpu) -> None:
        settings = self.settings
        self.launch_elementwise(
            gpu, "lookahead", self.span, slow=gpu.address(self.average), alpha=settings.alpha, n_steps=settings.n_steps
        )

    def compute(self, state: StepState) -> None:
        if (state.step - 1) % self.settings.n_steps == 0:
            self.average += (1 if state.step == 1 else self.settings.alpha) * (self.span.weights - self.average)
            self.span.weights[...] = self.average


class BatchedUpdate(Update[Batched]):
    def prepare(self, slot: Slot, build: Build) -> None:
        self.sum = self.keep("averaged_gradients")
        self.share = 1 / self.settings.batch_size_multiplier
        self.nested = [build(slot.children[0], replace(self.span, gradient=self.sum))]

    def step(self) -> None:
        super().step()
        self.nested[0].step()

    def launch(self, gpu: Gpu) -> None:
        self.launch_elementwise(gpu, "batched", self.span, sum=gpu.address(self.sum), share=self.share)

    def compute(self, state: StepState) -> None:
        self.sum += self.share * self.span.gradient


class Untrained(Update[Composite]):
    """The parameters that a Composite leaves over. Only their gradient is cleared."""

    def launch(self, gpu: Gpu) -> None:
        self.launch_elementwise(gpu, "discard", self.span)

    def compute(self, state: StepState) -> None:
        pass


class CompositeUpdate(Untrained):
    def prepare(self, slot: Slot, build: Build) -> None:
        for child in slot.children:
            if part := self.span.between(child.begin, child.end):
                self.nested.append(build(child, part))
        if rest := self.span.between(slot.children[-1].end, slot.end):
            self.nested.append(Untrained(slot, rest, self.clock, build))

    def step(self) -> None:
        for update in reversed(self.nested):
            update.step()


register(EMA, EmaUpdate)
register(Average, AverageUpdate)
register(Batched, BatchedUpdate)
register(Lookahead, LookaheadUpdate)
register(ExponentialDecay, None)
register(Composite, CompositeUpdate)
