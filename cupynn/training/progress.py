"""What `Trainer.fit` needs: a supply of batches, a record of losses, and a progress bar."""

from __future__ import annotations

import itertools
import time
import warnings
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

from cupynn.runtime.device import Device, Memory
from cupynn.training.optimizers.clock import PAGE_SIZE, Clock

Batches = tuple[Any, ...] | Callable[[int], Any] | Iterable[Any]
_REFRESH_SECONDS = 0.2


def supply(batches: Batches, first_step: int) -> Iterator[tuple[Any, ...]]:
    """The arguments of each step. A collection is gone through again and again; an iterator ends the supply."""
    if isinstance(batches, tuple):
        return itertools.repeat(batches)
    if callable(batches):
        return map(_as_arguments, map(batches, itertools.count(first_step)))
    if hasattr(batches, "shape") or isinstance(batches, str | dict) or not isinstance(batches, Iterable):
        raise TypeError(
            "batches must be a tuple of step's arguments, a function of the step number that returns one, or an "
            f"iterable of them, got {type(batches).__name__}"
        )
    return map(_as_arguments, _epochs(batches))


def _epochs(batches: Iterable[Any]) -> Iterator[Any]:
    found = True
    while found:
        found = False
        for batch in batches:
            found = True
            yield batch


def _as_arguments(batch: Any) -> tuple[Any, ...]:
    """A list is what PyTorch's DataLoader makes of a tuple. A named tuple is one argument."""
    return tuple(batch) if type(batch) in (tuple, list) else (batch,)


class History:
    """The losses of consecutive steps. They stay in the clock's pages until they are asked for."""

    def __init__(self, device: Device, dtype: np.dtype) -> None:
        self.device, self.dtype = device, dtype
        self._pages: list[Memory] = []
        self._cells: list[slice] = []

    def note_step(self, clock: Clock) -> None:
        cell = (clock.steps - 1) % PAGE_SIZE
        if self._pages and self._pages[-1] is clock.page:
            self._cells[-1] = slice(self._cells[-1].start, cell + 1)
        else:
            self._pages.append(clock.page)
            self._cells.append(slice(cell, cell + 1))

    def values(self) -> np.ndarray:
        parts = [self.device.download(page)[cells] for page, cells in zip(self._pages, self._cells, strict=False)]
        return np.concatenate([np.empty(0, self.dtype), *parts])


@contextmanager
def progress_bar(
    total: int, shown: bool, describe: Callable[[], str], unit: str = "step"
) -> Iterator[Callable[[], None]]:
    """Yields a function to call after each step. `describe` waits for the device, so it is called rarely."""
    if not shown:
        yield lambda: None
        return
    with warnings.catch_warnings():  # In a notebook without widgets, the text bar serves without complaint.
        warnings.filterwarnings("ignore", "IProgress not found")
        from tqdm.auto import tqdm

    done, due = 0, 0.0

    def refresh() -> None:
        bar.set_postfix_str(describe(), refresh=False)
        bar.update(done - bar.n)

    def advance() -> None:
        nonlocal done, due
        done += 1
        if time.monotonic() >= due:
            refresh()
            due = time.monotonic() + _REFRESH_SECONDS

    with tqdm(total=total, unit=unit, mininterval=0, miniters=0) as bar:
        yield advance
        if done:
            refresh()
