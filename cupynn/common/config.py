"""The base of the frozen records that describe encodings, networks, losses and optimizers."""

from __future__ import annotations

import dataclasses
from dataclasses import dataclass
from typing import Any

from cupynn.common.checks import Check


def setting(check: Check, default: Any = dataclasses.MISSING, *, extension: bool = False) -> Any:
    """A field of a `Config`. An extension is a key that tiny-cuda-nn lacks; in a dict it sits under "cupynn"."""
    return dataclasses.field(default=default, metadata={"check": check, "extension": extension})


@dataclass(frozen=True, repr=False)
class Config:
    """It checks its values when it is made, and shows those that are not the defaults."""

    def __post_init__(self) -> None:
        for key in dataclasses.fields(self):
            value = key.metadata["check"](f"{type(self).__name__}'s {key.name}", getattr(self, key.name))
            object.__setattr__(self, key.name, value)

    def __repr__(self) -> str:
        keys = sorted(dataclasses.fields(self), key=lambda key: "dims_to_encode" in key.name)
        changed = [f"{key.name}={value!r}" for key in keys if (value := getattr(self, key.name)) != key.default]
        return f"{type(self).__name__}({', '.join(changed)})"
