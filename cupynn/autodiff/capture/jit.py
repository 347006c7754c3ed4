"""`jit`: any function, fused and replayed as a CUDA graph."""

from __future__ import annotations

import functools
import inspect
import threading
from collections.abc import Callable, Sequence
from typing import Any

from cupynn.autodiff import views
from cupynn.autodiff.array import Array
from cupynn.autodiff.capture.arguments import Arguments, DeviceState, Static
from cupynn.autodiff.capture.replay import Replayer, Wording
from cupynn.autodiff.capture.sketching import Results
from cupynn.autodiff.lazy import fusion
from cupynn.autodiff.ops import conversion, inplace
from cupynn.autodiff.tape import thread
from cupynn.common import trees
from cupynn.common.notices import Notices
from cupynn.runtime.device import CPU, CaptureError, Device, Gpu
from cupynn.runtime.discovery import resolve
from cupynn.runtime.transfers import copy_many

_WORDING = Wording("function", "call", "pass it as an argument", "leave out jit")
_STORED = (
    "the function stores a value in a dict or list among its arguments, but jit gave it a copy of that, so the caller "
    "will not see the value; return it, or write into the array with [...] ="
)


class _Jitted:
    def __init__(self, function: Callable[..., Any], positions: set[int], names: set[str]) -> None:
        self.function, self.positions, self.names = function, positions, names
        self.replayers: dict[Gpu, Replayer] = {}
        self.notices, self.lock = Notices(), threading.Lock()
        # Integers are mostly sizes and counts, and unlike floats they would mean something else in 64 bits.
        self.static_numbers: tuple[type, ...] = (int,)

    def __call__(self, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        if thread.traces or thread.runner or fusion.is_deferring():  # It becomes a part of what is running.
            return self.function(*args, **kwargs)
        if self.positions or self.names:
            args = [_static(x) if {at, at - len(args)} & self.positions else x for at, x in enumerate(args)]
            kwargs = {name: _static(x) if name in self.names else x for name, x in kwargs.items()}
        while True:
            arguments = Arguments(args, kwargs, self.static_numbers)
            try:
                arrays, layout = self._run(arguments)
                return trees.unflatten(layout, arrays)
            except CaptureError:
                if not arguments.numbers:
                    raise
                self.static_numbers = int, float  # The function may need one of them on the host.

    def _run(self, arguments: Arguments) -> Results:
        device = _device_of(arguments)
        work = functools.partial(self._work, device or CPU, arguments.arrays)
        if not isinstance(device, Gpu) or device.capturing:
            return work(*arguments.rebuilt(arguments.arrays, arguments.numbers))
        with self.lock:
            if device not in self.replayers:
                self.replayers[device] = Replayer(device, None, self.function, self.notices, _WORDING)
            replayer = self.replayers[device]
            if replayer.calls:
                results, is_replay = replayer.run(work, arguments, device.stream())
            else:
                with device.compiling_ahead([array.memory for array in arguments.arrays]):
                    results, is_replay = replayer.run(work, arguments, device.stream())
            if is_replay:
                return Results(_copies(device, results.arrays), results.layout)
            if any(array.device is not device for array in results.arrays):
                replayer.give_up(f"the function returns an array that is not on {device}")
            return results

    def _work(self, device: Device, originals: list[Array], args: list[Any], kwargs: dict[str, Any]) -> Results:
        given = _leaves(args, kwargs)
        pairs = zip(originals, [leaf for leaf in given if type(leaf) is Array], strict=True)
        moved = [(original, copy) for original, copy in pairs if original.device is not copy.device]
        with fusion.deferred():
            leaves, layout = trees.flatten(self.function(*args, **kwargs))
            results = Results([conversion.copied(conversion.as_array(leaf, device)) for leaf in leaves], layout)
        for original, copy in moved:  # A graph that writes to such a copy is never replayed.
            if copy._writes[0] and not (isinstance(device, Gpu) and device.capturing):
                inplace.assign(original, copy)
        if set(map(id, _leaves(args, kwargs))) - set(map(id, given + leaves)):
            self.notices.warn("stored", _STORED)
        return results


def _leaves(args: list[Any], kwargs: dict[str, Any]) -> list[Any]:
    return trees.flatten((args, kwargs), subclasses=False)[0]


def _static(value: Any) -> Static:
    try:
        hash(value)
    except TypeError:
        raise TypeError(f"a static argument must be hashable, got a {type(value).__name__}") from None
    return Static(value, type(value))


def _device_of(arguments: Arguments) -> Device | None:
    """Where the arguments are, or None if that is several places. NumPy's arrays go wherever the others are."""
    pairs = zip(arguments.arrays, arguments.are_foreign, strict=True)
    devices = {array.device for array, is_foreign in pairs if not (is_foreign and array.device is CPU)}
    if not devices:
        devices = {leaf[1].device for leaf in arguments.signature[1] if isinstance(leaf[-1], DeviceState)}
    return None if len(devices) > 1 else devices.pop() if devices else resolve(None)


def _copies(gpu: Gpu, arrays: Sequence[Array]) -> list[Array]:
    pairs = [(gpu.empty(array.shape, array.dtype), array.memory) for array in arrays]
    copy_many(gpu, pairs)
    return [Array(target, gpu) for target, _ in pairs]


def _positional_names(function: Callable[..., Any]) -> list[str]:
    parameters = inspect.signature(function).parameters.values()
    return [each.name for each in parameters if each.kind in (each.POSITIONAL_ONLY, each.POSITIONAL_OR_KEYWORD)]


def jit(
    function: Callable[..., Any], *, static_argnums: int | Sequence[int] = (), static_argnames: str | Sequence[str] = ()
) -> Callable[..., Any]:
    """Makes a function that gives the same results with far less time on the host.

    On a GPU, chains of elementwise operations become single kernels, and a call whose shapes recur is recorded as a
    CUDA graph. Most later calls replay that without running `function`, with the checks of a `Trainer`'s captured
    steps. So pass values that change as arguments, and do not read arrays on the host inside it. Calls whose sizes
    keep changing are replayed too, where that is possible.

    Args:
        function: Takes arrays, numbers, strings and fields, and returns arrays or numbers. Both may be nested in dicts,
            tuples and lists. Each value of a Python integer gets its own graph. One graph serves every value of a
            float, unless the function needs it on the host, as in a comparison with another number.
        static_argnums: The positions of hashable arguments to pass as they are, with a graph for each value.
        static_argnames: The names of such arguments.

    Returns:
        A function with the same arguments. Its results are new arrays, which later calls leave alone.

    Example:
        >>> step = cn.jit(lambda w, rate: w - rate * cn.grad(lambda w: cn.sum(w**2))(w))
        >>> step(cn.asarray([4.0, 8.0]), 0.25).tolist()
        [2.0, 4.0]
    """
    if not callable(function):
        raise TypeError(f"expected a function, got {type(function).__name__}")
    positions = set(views.as_integers(static_argnums))
    names = {static_argnames} if isinstance(static_argnames, str) else set(static_argnames)
    if positions or names:  # Either way of naming an argument covers both ways of passing it.
        both = [pair for pair in enumerate(_positional_names(function)) if pair[0] in positions or pair[1] in names]
        positions, names = positions | {at for at, _ in both}, names | {name for _, name in both}
    jitted = _Jitted(function, positions, names)

    @functools.wraps(function, updated=())
    def call(*args: Any, **kwargs: Any) -> Any:
        return jitted(args, kwargs)

    return call
