"""The named terms that a loss returns beside its value. They stay on the device until they are asked for."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

import cupynn.autodiff as ad
from cupynn.autodiff import Array
from cupynn.runtime.device import Device

_PAGE_SIZE = 1024  # Steps.


class Terms:
    def __init__(self, loss: Callable[..., Any], device: Device) -> None:
        self._loss, self._device = loss, device
        self.names: tuple[str, ...] | None = None
        self.in_trial = False  # A line search's trial is not the step's own evaluation.
        self._latest = self._next = ad.zeros(0, device=device)  # A captured step writes here, and its trial there.
        self.begin_history()

    def loss(self, *args: Any, **kwargs: Any) -> Any:
        """The value alone."""
        result = self._loss(*args, **kwargs)
        if not (isinstance(result, tuple | list) and len(result) == 2 and isinstance(result[1], Mapping)):
            raise TypeError("with has_aux=True, the loss must return its value and a dict of named scalars")
        self._note(result[1])
        return result[0]

    def _note(self, terms: Mapping[str, Any]) -> None:
        values = {name: ad.asarray(ad.stop_gradient(term), "float64", self._device) for name, term in terms.items()}
        for name, value in values.items():
            if value.shape != ():
                raise TypeError(f"the loss's term {name!r} must be a scalar, got an array of shape {value.shape}")
        if self.names is None:
            self.names = tuple(terms)
            self._latest, self._next = (ad.zeros(len(terms), dtype="float64", device=self._device) for _ in range(2))
        if set(terms) != set(self.names):
            raise ValueError(f"the loss must always return the same terms, got {list(terms)} after {list(self.names)}")
        if terms:
            (self._next if self.in_trial else self._latest)[...] = ad.stack([values[name] for name in self.names])

    def end_trial(self, is_accepted: Array) -> None:
        self._next[...] = ad.where(is_accepted, self._next, self._latest)

    def take_from_last_trial(self) -> None:
        """In place of a step's own evaluation."""
        self._latest[...] = self._next

    def latest(self) -> dict[str, Array]:
        """New arrays."""
        return dict(zip(self.names or (), ad.copy(self._latest), strict=True))

    def described(self) -> str:
        """It waits for the device."""
        return "".join(
            f", {name} {value:.3g}" for name, value in zip(self.names or (), self._latest.numpy(), strict=True)
        )

    def begin_history(self) -> None:
        self._pages: list[Array] = []
        self._count = 0

    def note_step(self) -> None:
        if self._count == _PAGE_SIZE * len(self._pages):
            self._pages.append(ad.zeros((_PAGE_SIZE, len(self._latest)), dtype="float64", device=self._device))
        self._pages[-1][self._count % _PAGE_SIZE] = self._latest
        self._count += 1

    def history(self) -> dict[str, np.ndarray]:
        rows = np.concatenate([np.empty((0, len(self._latest))), *[page.numpy() for page in self._pages]])
        return dict(zip(self.names or (), rows[: self._count].T, strict=True))
