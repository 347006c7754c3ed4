"""What every fit shares: its settings, its folder, checkpoints, Ctrl-C and the report."""

from __future__ import annotations

import hashlib
import json
import math
import signal
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

import cupynn as cn
from cupynn.apps.files import FitError, blaming, prepare_folder, read_bytes
from cupynn.apps.stopwatch import Stopwatch
from cupynn.autodiff.ops.inplace import assign
from cupynn.common import checks
from cupynn.common.files import PathLike, replacing
from cupynn.runtime.device import Device, Gpu
from cupynn.runtime.discovery import DeviceLike, resolve
from cupynn.training.parts import Parts
from cupynn.training.progress import progress_bar

FIELD, CHECKPOINT, PREVIEW, REPORT = "field.safetensors", "checkpoint.safetensors", "preview.png", "report.json"
VERSION = 1  # Of the report, and of what a fit adds to the metadata of its field and its checkpoint.
CHECKPOINT_SECONDS = 60
MOST_LOSSES = 1000  # Points on the loss curve.
MOST_STEPS = 2**31 - 1  # Those of a fit that only its seconds limit.

Schedule = Callable[[float], tuple[Any, ...]]  # From the share of the fit that is done to the next step's arguments.

_check_steps, _check_batch_size = checks.integer(1, MOST_STEPS), checks.integer(4, 2**24)


@dataclass(frozen=True)
class FitResult:
    """What the fits, such as `fit_sdf`, return.

    Args:
        field: The trained field, as saved in field.safetensors. Its `metadata` says how it relates to the input.
        report: What report.json holds: the field's metadata, the run's settings and times, and the fit's quality.

    Example:
        >>> from cupynn.apps import fit_image
        >>> result = fit_image(out="julia", steps=2, batch_size=64, device="cpu", progress=False)
        >>> result.field.metadata["channels"], result.report["steps"]
        (3, 2)
    """

    field: cn.Field
    report: dict[str, Any]


class Run:
    """One fit into one folder. A setting that is not given is the checkpoint's when resuming, and else None.

    `digest` identifies an input that is not one file. The checkpoint keeps `config` for the fit.
    """

    def __init__(
        self,
        kind: str,
        source: PathLike | None,
        out: PathLike,
        steps: int | None,
        batch_size: int | None,
        device: DeviceLike,
        resume: bool,
        *,
        seconds: float | None = None,
        digest: str | None = None,
    ) -> None:
        self._started = time.perf_counter()
        self.kind, self.source, self.folder, self._resume = kind, source, Path(out), resume
        try:
            self.steps = checks.optional(_check_steps)("the number of steps", steps)
            self.batch_size = checks.optional(_check_batch_size)("the batch size", batch_size)
            self.seconds = checks.optional(checks.positive)("the number of seconds", seconds)
            self.device = resolve(device)
        except (ValueError, RuntimeError) as error:
            raise FitError(str(error)) from error
        self.large = isinstance(self.device, Gpu)  # Which defaults apply. A resumed fit keeps its own on any device.
        self.config: dict[str, Any] | None = None
        self.losses: list[tuple[int, float]] = []
        self._digest = digest or _digest(source)
        self._spent = 0.0  # Seconds of training, with those before the checkpoint.
        self._interrupted = False
        self._summary: dict[str, Any] = {}
        if resume:
            self._recall()

    def _recall(self) -> None:
        path = self.folder / CHECKPOINT
        if not path.exists():
            raise FitError(f"{path}: there is no checkpoint to resume from")
        with blaming(path):
            saved = cn.Trainer.read_metadata(path)
            if saved.get("fit") != self.kind:
                raise ValueError(f"this is not a checkpoint of `cupynn fit {self.kind}`")
            if checks.integer(1, 2**31)("its version", saved.get("version")) > VERSION:
                raise ValueError("a newer version of cupynn wrote this checkpoint; upgrade cupynn")
            if saved.get("input_sha256") != self._digest:
                raise ValueError(f"this is the checkpoint of another input: {saved.get('input') or 'the built-in one'}")
            if not (is_limit_new := bool(self.steps or self.seconds)):
                self.steps = _check_steps("its steps", saved.get("steps"))
                self.seconds = checks.optional(checks.positive)("its seconds", saved.get("seconds"))
            self._spent = checks.real("its spent", saved.get("spent", 0))
            if is_limit_new and self.seconds and self.seconds <= self._spent:
                asked = f"the {self.seconds:g} s that were asked for are the total"
                raise ValueError(f"it has already trained for {self._spent:.3g} s, and {asked}")
            self.batch_size = self.batch_size or _check_batch_size("its batch_size", saved.get("batch_size"))
            self.large = checks.boolean("its large", saved.get("large"))
            try:
                self.config = None if saved["config"] is None else dict(saved["config"])
                self.losses = [(int(step), float(loss)) for step, loss in saved["losses"]]
            except (KeyError, TypeError, ValueError, OverflowError):
                raise ValueError("its config or its losses are damaged") from None

    def prepare(self, outputs: Sequence[str], steps: int, batch_size: int) -> tuple[int, int]:
        """Checks the folder, and settles the steps and the batch size, given their defaults."""
        prepare_folder(self.folder, [*outputs, FIELD, CHECKPOINT, PREVIEW, REPORT], self.source)
        self.steps, self.batch_size = (
            self.steps or (MOST_STEPS if self.seconds else steps),
            self.batch_size or batch_size,
        )
        return self.steps, self.batch_size

    @contextmanager
    def trained(
        self, trainer: cn.Trainer, metadata: dict[str, Any], progress: bool, schedule: Schedule | None = None
    ) -> Iterator[cn.Field]:
        """Trains, saves, and yields the field for the other outputs. A Ctrl-C is raised once they are written.

        A model of several parts is a dict, whose first part is that field. A fit with a `schedule` is timed.
        """
        with self._catching_interrupt(), _own_random_stream(self.device):
            with self.device.compiling_ahead():  # This lasts until a step is captured.
                self._train(trainer, progress, schedule)
            model = trainer.inference_model()
            field = next(iter(model.values())) if isinstance(model, dict) else model
            field.metadata = {**self._header(), **metadata}
            field.save(self.folder / FIELD, field.metadata)
            with self.device.compiling_ahead():
                yield field
        if self._interrupted:
            done = f"{trainer.steps:,}" + (f" of {self.steps:,}" if self.steps != MOST_STEPS else "")
            raise KeyboardInterrupt(f"Stopped after step {done}. The results so far are in {self.folder}")

    def _train(self, trainer: cn.Trainer, progress: bool, schedule: Schedule | None) -> None:
        assert self.steps is not None
        if self._resume:
            with blaming(self.folder / CHECKPOINT):
                trainer.load(self.folder / CHECKPOINT)
                if trainer.steps > self.steps:
                    raise ValueError(f"it is at step {trainer.steps:,}, past the {self.steps:,} that were asked for")
        first, began, spent = trainer.steps, time.perf_counter(), self._spent
        if schedule is None:
            trainer.fit(self.steps - first, self._batches(trainer), progress=progress)
        else:
            self._fit_on_schedule(trainer, progress, schedule)
        self.losses = self._curve(trainer)
        self._summary = {
            "device": str(self.device),
            "parameters": sum(array.size for array in Parts(trainer.model).arrays),
            "batch_size": self.batch_size,
            "first_step": first,
            "steps": trainer.steps,
            "skipped_steps": trainer.skipped_steps,
            "interrupted": self._interrupted and self._share_done(trainer) < 1,
            "training_seconds": round(self._spent - spent if schedule else time.perf_counter() - began, 3),
            "loss": self.losses[-1][1] if self.losses else None,
        }
        self._save(trainer, self.losses)

    def _fit_on_schedule(self, trainer: cn.Trainer, progress: bool, schedule: Schedule) -> None:
        assert self.steps is not None
        stopwatch = Stopwatch(self.device, self._spent)

        def describe() -> str:
            return f"step {trainer.steps:,}" + "".join(f", loss {loss:.4g}" for loss in trainer.history[-1:])

        def batches(advance: Callable[[], None]) -> Iterator[tuple[Any, ...]]:
            shown = 0
            for _ in self._batches(trainer):
                share = self._share_done(trainer)
                while shown < int(100 * share):
                    shown += 1
                    advance()
                if share == 1:
                    return
                yield schedule(share)
                stopwatch.note_step()
                self._spent = stopwatch.seconds

        with progress_bar(100, progress, describe, "%") as advance:
            trainer.fit(MOST_STEPS, batches(advance), progress=False)
            stopwatch.settle()
        self._spent = max(self._spent, stopwatch.seconds) if self._share_done(trainer) == 1 else stopwatch.seconds

    def _share_done(self, trainer: cn.Trainer) -> float:
        return min(1.0, max(trainer.steps / (self.steps or MOST_STEPS), self._spent / (self.seconds or math.inf)))

    def _batches(self, trainer: cn.Trainer) -> Iterator[tuple[()]]:
        """The loss draws its own, so these are empty. This is what runs between steps."""
        due = time.monotonic() + CHECKPOINT_SECONDS
        while not self._interrupted:
            yield ()
            if time.monotonic() >= due:
                self._save(trainer, self._curve(trainer))
                due = time.monotonic() + CHECKPOINT_SECONDS

    def _curve(self, trainer: cn.Trainer) -> list[tuple[int, float]]:
        """The earlier losses and this run's: the last, and those at multiples of a power of two."""
        history, last = trainer.history, trainer.steps
        first, stride = last - len(history), 1 << (last // MOST_LOSSES).bit_length()
        steps = [*range(first // stride * stride + stride, last, stride), last] if len(history) else []
        points = [*self.losses, *[(step, float(history[step - first - 1])) for step in steps]]
        return [(step, loss) for step, loss in points if (step % stride == 0 or step == last) and np.isfinite(loss)]

    def _save(self, trainer: cn.Trainer, losses: list[tuple[int, float]]) -> None:
        settings = {
            "steps": self.steps,
            "batch_size": self.batch_size,
            "large": self.large,
            "config": self.config,
            "seconds": self.seconds,
            "spent": self._spent,
        }
        trainer.save(self.folder / CHECKPOINT, {**self._header(), **settings, "losses": losses})

    def _header(self) -> dict[str, Any]:
        name = None if self.source is None else Path(self.source).name
        return {"fit": self.kind, "version": VERSION, "input": name, "input_sha256": self._digest}

    def report(self, field: cn.Field, **figures: Any) -> FitResult:
        seconds = round(time.perf_counter() - self._started, 3)
        report = {**field.metadata, "cupynn": cn.__version__, **self._summary, "seconds": seconds, **figures}
        text = json.dumps(report, indent=2)
        with replacing(self.folder / REPORT) as partial:
            partial.write_text(text + "\n", encoding="utf-8")
        return FitResult(field, json.loads(text))

    @contextmanager
    def _catching_interrupt(self) -> Iterator[None]:
        """The first Ctrl-C lets the step finish, so that the saved state is whole. A second one stops at once."""
        in_main_thread = threading.current_thread() is threading.main_thread()
        if not in_main_thread or signal.getsignal(signal.SIGINT) is not signal.default_int_handler:
            yield
            return

        def note(*_: object) -> None:
            self._interrupted = True
            signal.signal(signal.SIGINT, signal.default_int_handler)

        signal.signal(signal.SIGINT, note)
        try:
            yield
        finally:
            signal.signal(signal.SIGINT, signal.default_int_handler)


def _digest(source: PathLike | None) -> str | None:
    if source is None:
        return None
    with blaming(source):
        return hashlib.sha256(read_bytes(source)).hexdigest()


@contextmanager
def _own_random_stream(device: Device) -> Iterator[None]:
    """Checkpoints hold the default generator, so a fit draws from that: from seed 0, and leaving it as it was."""
    state = cn.random.default_generator(device).state
    before = state.numpy()
    assign(state, cn.random.Generator(0, device).state)
    try:
        yield
    finally:
        assign(state, cn.asarray(before, device=device))
