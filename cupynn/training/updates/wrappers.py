"""The optimizers that work around others: the launches of elementwise.cu, and their twins."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

from cupynn.runtime.device import Gpu, Memory
from cupynn.training.clock import Turn
from cupynn.training.optimizers import EMA, Average, Batched, Composite, Lookahead
from cupynn.training.updates.base import Build, Settings, Source, Stage, Update, logarithm


class _Averaging(Update[Settings]):
    """Keeps weights of its own for inference."""

    consumes_gradient = False
    state_name: str

    def prepare(self, stage: Stage, build: Build) -> None:
        self.nested = [build(stage.children[0], self.span)]
        self.average = self.keep(self.state_name)

    def step(self) -> None:
        self.nested[0].step()
        super().step()

    def sources(self) -> list[Source]:
        return [Source(self.span, self.average, self.clock.schedules[self.index].period)]


class EmaUpdate(_Averaging[EMA]):
    state_name = "weights_ema"

    def _parts(self) -> Iterator[tuple[Source, Memory]]:
        """Each source, with `after` in this optimizer's own steps, and its share of the average."""
        period = self.clock.schedules[self.index].period
        for source in self.nested[0].sources():
            begin = source.span.start - self.span.start
            yield source._replace(after=source.after // period), self.average[begin : begin + source.span.size]

    def launch(self, gpu: Gpu) -> None:
        log_decay = logarithm(self.settings.decay)
        for (span, weights, after), average in self._parts():
            self.launch_elementwise(gpu, "ema", span, gpu.address(weights), after, gpu.address(average), log_decay)

    def compute(self, turn: Turn) -> None:
        share = (1 - self.settings.decay) / (1 - self.settings.decay**turn.step)
        for (span, weights, after), average in self._parts():
            average += share * ((weights if turn.step >= after else span.weights) - average)


class AverageUpdate(_Averaging[Average]):
    state_name = "weights_average"

    def prepare(self, stage: Stage, build: Build) -> None:
        super().prepare(stage, build)
        self.samples = self.keep("weights_samples", shape=(self.settings.n_samples, self.span.size))

    def launch(self, gpu: Gpu) -> None:
        state = map(gpu.address, (self.average, self.samples))
        self.launch_elementwise(gpu, "average", self.span, *state, self.settings.n_samples)

    def compute(self, turn: Turn) -> None:
        n_samples = self.settings.n_samples
        oldest = self.samples[turn.step % n_samples]
        replaced = oldest if turn.step > n_samples else self.average
        self.average += (self.span.weights - replaced) / min(turn.step, n_samples)
        oldest[...] = self.span.weights


class LookaheadUpdate(_Averaging[Lookahead]):
    state_name = "weights_lookahead"

    def step(self) -> None:
        Update.step(self)
        self.nested[0].step()

    def launch(self, gpu: Gpu) -> None:
        settings = self.settings
        self.launch_elementwise(
            gpu, "lookahead", self.span, gpu.address(self.average), settings.alpha, settings.n_steps
        )

    def compute(self, turn: Turn) -> None:
        if (turn.step - 1) % self.settings.n_steps == 0:
            self.average += (1 if turn.step == 1 else self.settings.alpha) * (self.span.weights - self.average)
            self.span.weights[...] = self.average


class BatchedUpdate(Update[Batched]):
    def prepare(self, stage: Stage, build: Build) -> None:
        self.sum = self.keep("averaged_gradients")
        self.share = 1 / self.settings.batch_size_multiplier
        self.nested = [build(stage.children[0], replace(self.span, gradient=self.sum))]

    def step(self) -> None:
        super().step()
        self.nested[0].step()

    def launch(self, gpu: Gpu) -> None:
        self.launch_elementwise(gpu, "batched", self.span, gpu.address(self.sum), self.share)

    def compute(self, turn: Turn) -> None:
        self.sum += self.share * self.span.gradient


class Untrained(Update[Composite]):
    """The parameters that a Composite leaves over. Only their gradient is cleared."""

    def launch(self, gpu: Gpu) -> None:
        self.launch_elementwise(gpu, "discard", self.span)

    def compute(self, turn: Turn) -> None:
        pass


class CompositeUpdate(Untrained):
    def prepare(self, stage: Stage, build: Build) -> None:
        for child in stage.children:
            if part := self.span.between(child.begin, child.end):
                self.nested.append(build(child, part))
        if rest := self.span.between(stage.children[-1].end, stage.end):
            self.nested.append(Untrained(stage, rest, self.clock, build))

    def step(self) -> None:
        for update in reversed(self.nested):
            update.step()
