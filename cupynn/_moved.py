"""Pickles name the module that a class or a function was in. These modules have since been moved or split."""

from __future__ import annotations

import sys
from types import ModuleType

_GONE = ["fields.config", "training.schedules"]
_GONE += [f"autodiff.{name}" for name in ("creation", "elementwise", "indexing", "reductions", "shapes")]


def keep_old_paths(package: ModuleType) -> None:
    """All that was public in them is in `package` itself, or in its `random`."""
    homes = dict.fromkeys(_GONE, package) | {"autodiff.random": package.random}
    sys.modules.update({f"cupynn.{path}": home for path, home in homes.items()})
