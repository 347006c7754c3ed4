"""How a request runs on arrays of given sizes and strides, wherever in memory they are.

Working out launches costs the host more time than small kernels take on the device. They depend only on sizes and
addresses, and in a loop the allocator hands out the same addresses again, so a plan remembers them. Where
the addresses keep changing, it derives a formula for them.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, NamedTuple

from cupynn.runtime.device import Launch, Launcher, Limits, Memory, Queue, Recurring, Shape
from cupynn.runtime.formulas import Formulas
from cupynn.runtime.kernel import ceil_div
from cupynn.runtime.unknowns import Refusal

MOST_REMEMBERED = 32  # Sets of addresses, for each plan.

# The members of `Addresses` in one flat tuple: the two flags, the residual, the scratch, the outputs and the inputs.
Places = tuple[Any, ...]


class Addresses(NamedTuple):
    """Of the arrays of one run. An empty array's address is 0."""

    inputs: Sequence[int]
    outputs: Sequence[int]
    scratch: int
    residual: int  # Or 0 without one.
    residual_is_filled: bool  # By an earlier run. Otherwise this run fills it.
    last_output_is_sink: bool  # Then the run adds to it.


class Outline(NamedTuple):
    """All that a plan may know of an input."""

    shape: Shape
    strides: Shape
    alignment: int


class Plan(ABC):
    """`outputs` has the shape and dtype of each output. A subclass says what else it needs, and makes the launches."""

    scratch_bytes = 0
    residual_bytes = 0  # Of what a run can leave for its derivatives, to save them work.
    residual_parts = 0  # How many parts that has. A run can read any residual that has at least as many.
    is_cheap = False  # To make again. Then it is kept only if its form recurs.

    def __init__(self, outputs: Sequence[tuple[Shape, str]]) -> None:
        self.outputs = outputs
        self.remembered: dict[Places, Recurring] = {}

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
        outputs, _scratch, addresses = queue.allocate(
            self.outputs if sink is None else self.outputs[:-1], self.scratch_bytes
        )
        if sink is not None:
            outputs.append(sink)
            addresses.append(queue.address(sink))
        is_filled = residual is not None and 0 < self.residual_parts <= residual.shape[0]
        keep_residual = keep_residual and self.residual_bytes > 0
        if not is_filled:
            parts = self.residual_parts
            residual = queue.empty((parts, ceil_div(self.residual_bytes, parts)), "uint8") if keep_residual else None
        places = is_filled, sink is not None, 0 if residual is None else queue.address(residual), *addresses, *inputs
        try:
            launches = self.remembered.get(places)
        except Refusal as refusal:  # A sketch's addresses are no keys.
            refusal.excuse()
            self.launch(queue, self._addresses(places))
        else:
            if launches is None:
                self.work_out(queue, places)
            else:
                queue.launch_all(launches)
        return outputs, residual if keep_residual else None

    def work_out(self, queue: Queue, places: Places) -> None:
        """Makes the launches for places that are not remembered."""
        launches = self._by_formula(queue, places)
        if launches is None:
            recorder = Recorder(queue.limits, queue)
            self.launch(recorder, self._addresses(places))
            if recorder.allocated:
                return
            launches = recorder.launches
        queue.launch_all(launches)
        if len(self.remembered) >= MOST_REMEMBERED:
            self.remembered.clear()
        self.remembered[places] = Recurring(launches)

    def _by_formula(self, queue: Queue, places: Places) -> list[Launch] | None:
        """Only a plan that runs again is worth one."""
        return _at_any_places.get((self, queue.limits, places[:2]), places[2:]) if self.remembered else None

    def _addresses(self, places: Places) -> Addresses:
        (is_filled, is_sink, residual, scratch), end = places[:4], 4 + len(self.outputs)
        return Addresses(places[end:], places[4:end], scratch, residual, is_filled, is_sink)

    def launches(self, limits: Limits, places: Places) -> list[Launch]:
        """For a formula. It raises for a plan that allocates while it launches."""
        recorder = Recorder(limits)
        self.launch(recorder, self._addresses(places))
        return recorder.launches


@Formulas
def _at_any_places(key: tuple[Plan, Limits, tuple[bool, bool]], addresses: tuple[int, ...]) -> list[Launch]:
    plan, limits, flags = key
    return plan.launches(limits, (*flags, *addresses))


class Recorder(Launcher):
    """A `Queue` that collects launches, so that their kernels compile side by side, and they can be repeated.

    Neither is possible once something has been allocated, so from then on it passes them on to `queue`. Without one it
    serves a formula, which cannot allocate, and whose arrays are `Outline`s.
    """

    def __init__(self, limits: Limits, queue: Any = None) -> None:
        self.queue, self.limits, self.allocated = queue, limits, False
        self.launches: list[Launch] = []

    def empty(self, shape: Shape, dtype: Any) -> Memory:
        self._stop_collecting()
        return self.queue.empty(shape, dtype)

    def zeros(self, shape: Shape, dtype: Any) -> Memory:
        self._stop_collecting()
        return self.queue.zeros(shape, dtype)

    def _stop_collecting(self) -> None:
        if self.queue is None:
            raise TypeError("a formula cannot allocate")
        if not self.allocated:
            self.allocated = True
            self.queue.launch_all(self.launches)

    def address(self, memory: Memory) -> int:
        return memory.alignment if self.queue is None else self.queue.address(memory)

    def strides(self, memory: Memory) -> Shape:
        return memory.strides if self.queue is None else self.queue.strides(memory)

    def launch_all(self, launches: Sequence[Launch]) -> None:
        if self.allocated:
            self.queue.launch_all(launches)
        else:
            self.launches += launches
