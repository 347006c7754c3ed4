"""`a += b` makes a new array. This warns where a NumPy user would have seen the old one change."""

from __future__ import annotations

import dis
import sys
import warnings
from collections.abc import Callable
from functools import lru_cache
from types import CodeType, FrameType
from typing import Any

from cupynn.autodiff.array import Array, ArrayLike
from cupynn.autodiff.lazy import fusion


class _Probe:
    def __init__(self) -> None:
        self._writes = [0]

    def __iadd__(self, other: object) -> Any:
        return sys.getrefcount(self), sys.getrefcount(self._writes)

    def __getitem__(self, key: int) -> _Probe:
        return _Probe()

    def __setitem__(self, key: int, counts: tuple[int, int]) -> None:
        self.counts = counts


def _references_of_a_temporary() -> tuple[int, int]:
    """To the view in `a[key] += b`, and to a counter of writes that no other array shares. Each Python has its own."""
    probe = _Probe()
    probe[0] += 0
    return probe.counts


_TEMPORARY, _UNSHARED = _references_of_a_temporary()


@lru_cache(maxsize=256)
def _assigns_params(code: CodeType, offset: int) -> bool:
    """Whether the statement is `field.params += b`, whose assignment writes."""
    stores = (step for step in dis.get_instructions(code) if step.offset > offset and step.opname.startswith("STORE"))
    store = next(stores, None)
    return store is not None and (store.opname, store.argval) == ("STORE_ATTR", "params")


def _warn(symbol: str, unchanged: str, frame: FrameType) -> None:
    if not (frame.f_globals.get("__name__", "").startswith("cupynn.") or _assigns_params(frame.f_code, frame.f_lasti)):
        message = f"unlike in NumPy, `a {symbol}= b` makes a new array, and leaves {unchanged} as it was"
        warnings.warn(f"{message}. Write `a[...] {symbol}= b` to change that, or else `a = a {symbol} b`", stacklevel=3)


def augmented(symbol: str, operator: Callable[[Array, ArrayLike], Array]) -> Callable[[Array, ArrayLike], Array]:
    def method(self: Array, other: ArrayLike) -> Array:
        if not self.traced and sys.getrefcount(self) > _TEMPORARY:
            if hasattr(self, "_is_parameter"):
                _warn(symbol, "the model whose parameters `a` was", sys._getframe(1))
            # Views share one counter. In a fused loss, pending expressions hold views that the program has dropped.
            elif sys.getrefcount(self._writes) > _UNSHARED and not fusion.is_deferring():
                _warn(symbol, "the array that `a` shared its memory with", sys._getframe(1))
        return operator(self, other)

    return method
