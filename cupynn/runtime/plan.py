"""How a request runs on arrays of given sizes and strides, wherever in memory they are.

Working out launches costs the host more time than small kernels take on the device. They depend only on sizes and
addresses, and in a loop the allocator hands out the same addresses again, so a plan remembers them.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, NamedTuple

from cupynn.runtime.device import Launch, Launcher, Memory, Queue, Shape
from cupynn.runtime.kernel import ceil_div

MOST_REMEMBERED = 32  # Sets of addresses, for each plan.


class Addresses(NamedTuple):
    """Of the arrays of one run. An empty array's address is 0."""

    inputs: Sequence[int]
    outputs: Sequence[int]
    scratch: int
    residual: int  # Or 0 without one.
    residual_is_filled: bool  # By an earlier run. Otherwise this run fills it.
    last_output_is_sink: bool  # Then the run adds to it.


class Plan(ABC):
    """`outputs` has the shape and dtype of each output. A subclass says what else it needs, and makes the launches."""

    scratch_bytes = 0
    residual_bytes = 0  # Of what a run can leave for its derivatives, to save them work.
    residual_parts = 0  # How many parts that has. A run can read any residual that has at least as many.
    is_cheap = False  # To make again. Then it is kept only if its form recurs.

    def __init__(self, outputs: Sequence[tuple[Shape, str]]) -> None:
        self.outputs = outputs
        self._remembered: dict[tuple[int, ...], list[Launch]] = {}

    @abstractmethod
    def launch(self, queue: Queue, addresses: Addresses) -> None:
        """Its launches may depend on nothing but the plan and `addresses`."""

    def run(
        self,
        queue: Queue,
        inputs: Sequence[int],
        residual: Memory | None = None,
        keep_residual: bool = False,
        sink: Memory | None = None,
    ) -> tuple[list[Memory], Memory | None]:
        """Takes the addresses of the inputs. Returns the outputs, and a residual if one is wanted and there is one."""
        types = self.outputs if sink is None else self.outputs[:-1]
        outputs, _scratch, addresses = queue.allocate(types, self.scratch_bytes)
        if sink is not None:
            outputs.append(sink)
            addresses.append(queue.address(sink))
        is_filled = residual is not None and 0 < self.residual_parts <= len(residual)
        keep_residual = keep_residual and self.residual_bytes > 0
        if not is_filled:
            parts = self.residual_parts
            residual = queue.empty((parts, ceil_div(self.residual_bytes, parts)), "uint8") if keep_residual else None
        key = 0 if residual is None else queue.address(residual), is_filled, sink is not None, *addresses, *inputs
        launches = self._remembered.get(key)
        if launches is None:
            self._work_out(queue, key)
        else:
            queue.launch_all(launches)
        return outputs, residual if keep_residual else None

    def _work_out(self, queue: Queue, key: tuple[int, ...]) -> None:
        (residual, is_filled, is_sink, scratch), arrays = key[:4], key[4:]
        outputs, inputs, recorder = arrays[: len(self.outputs)], arrays[len(self.outputs) :], _Recorder(queue)
        self.launch(recorder, Addresses(inputs, outputs, scratch, residual, bool(is_filled), bool(is_sink)))
        if not recorder.allocated:
            queue.launch_all(recorder.launches)
            if len(self._remembered) >= MOST_REMEMBERED:
                self._remembered.clear()
            self._remembered[key] = recorder.launches


class _Recorder(Launcher):
    """A `Queue` that collects launches, so that their kernels compile side by side, and they can be repeated.

    Neither is possible once something has been allocated, so from then on it passes them on.
    """

    def __init__(self, queue: Queue) -> None:
        self.queue, self.limits, self.allocated = queue, queue.limits, False
        self.launches: list[Launch] = []

    def empty(self, shape: Shape, dtype: Any) -> Memory:
        self._stop_collecting()
        return self.queue.empty(shape, dtype)

    def zeros(self, shape: Shape, dtype: Any) -> Memory:
        self._stop_collecting()
        return self.queue.zeros(shape, dtype)

    def _stop_collecting(self) -> None:
        if not self.allocated:
            self.allocated = True
            self.queue.launch_all(self.launches)

    def address(self, memory: Memory) -> int:
        return self.queue.address(memory)

    def strides(self, memory: Memory) -> Shape:
        return self.queue.strides(memory)

    def launch_all(self, launches: Sequence[Launch]) -> None:
        if self.allocated:
            self.queue.launch_all(launches)
        else:
            self.launches += launches
