"""The three ends of an expression: write it, reduce it, or add it at indices. Plans are cached by their layouts."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cache, lru_cache
from typing import Any, NamedTuple

import numpy as np

from cupynn.autodiff.array import Array
from cupynn.autodiff.lazy import layout
from cupynn.autodiff.lazy.expressions import Reduction
from cupynn.autodiff.lazy.layout import QUAD, Axis, Placement
from cupynn.autodiff.lazy.program import Program, Step, source
from cupynn.runtime.arguments import Struct
from cupynn.runtime.device import Gpu, Memory, Shape
from cupynn.runtime.kernel import Kernel, c_type, ceil_div, power_of_two_from

THREADS = 256
_WARP = 32
_PLANS = 4096
_BLOCKS_PER_MULTIPROCESSOR = 4  # Enough loads in flight to fill the memory bus.
_QUADS_PER_LANE = 2  # A reduction is not split further than this.


class _Indexing(NamedTuple):
    """What a kernel knows about its layout at compile time."""

    rank: int
    wide: bool


@cache
def _kernel(
    entry: str,
    steps: tuple[Step, ...],
    results: tuple[int, ...],
    counts: tuple[int, int],
    indexing: _Indexing,
    output: np.dtype,
    reduction: str = "",
) -> Kernel:
    generated = source(steps, results, OPERANDS=counts[0], SCALARS=counts[1], RANK=indexing.rank, WIDE=indexing.wide)
    generated += f"using Output = {c_type(output)};\n"
    if not reduction:
        return Kernel(f"arrays/{entry}.cu", entry, generated, THREADS)
    generated += f"using Reduction = {reduction}<Output>;\n"
    return Kernel(f"arrays/{entry}.cu", entry, generated, THREADS, shared_bytes=8 * (THREADS + 1))


@lru_cache(maxsize=_PLANS)
def _map_plan(shape: Shape, operands: tuple[Placement, ...]) -> tuple[_Indexing, int, Struct]:
    axes = layout.collapsed(layout.axes_of(shape, operands))
    rank = layout.rank_for(axes)
    return _Indexing(rank, layout.needs_64_bits(axes)), *layout.space(axes, rank, len(operands), QUAD)


def _map(entry: str, program: Program, results: tuple[int, ...], shape: Shape, output: np.dtype) -> None:
    """The program's last operand is the target."""
    indexing, quads, space = _map_plan(shape, tuple(program.placements))
    kernel = _kernel(
        entry, tuple(program.steps), results, (len(program.addresses), len(program.scalars)), indexing, output
    )
    program.device.launch(kernel, ceil_div(quads, THREADS), inputs=program.inputs(), space=space)


def write(device: Gpu, target: Memory, array: Array) -> None:
    """Evaluates `array` into `target`. It may read `target` only at the element that it writes."""
    if target.size:
        program = Program(device)
        result = program.value(array)
        program.operand(target)
        _map("elementwise", program, (result,), target.shape, target.dtype)


def scatter_add(device: Gpu, target: Memory, values: Array, indices: Sequence[Array]) -> None:
    if values.size:
        program = Program(device)
        result = program.value(values)
        _, offset = program.indexed(target, indices)
        _map("scatter", program, (result, offset), values.shape, target.dtype)


class _ReducePlan(NamedTuple):
    indexing: _Indexing
    groups: int  # Blocks across the outputs.
    splits: int  # Blocks that share each output.
    columns: int  # Outputs in a block.
    arguments: dict[str, Struct | int]


def _power_of_two(at_least: int, at_most: int) -> int:
    return min(power_of_two_from(at_least), at_most)


def _closeness(axes: Sequence[Axis]) -> float:
    """The shortest step in memory between neighbours along the last of `axes`."""
    return min((abs(stride) for axis in axes[-1:] for stride in axis.strides if stride), default=np.inf)


@lru_cache(maxsize=_PLANS)
def _reduce_plan(shape: Shape, over: tuple[int, ...], operands: tuple[Placement, ...], blocks: int) -> _ReducePlan:
    axes = layout.axes_of(shape, operands)
    kept = layout.collapsed([axis for position, axis in enumerate(axes) if position not in over])
    reduced = layout.collapsed(
        sorted([axes[position] for position in over], key=lambda axis: -max(map(abs, axis.strides)))
    )
    rank = layout.rank_for(kept, reduced)
    outputs, outer = layout.space(kept, rank, len(operands), 1)
    quads, inner = layout.space(reduced, rank, len(operands), QUAD)
    # Neighbouring threads go the way that memory does, so that their loads coalesce.
    if _closeness(reduced) <= _closeness(kept):
        lanes, lane_step = _power_of_two(quads, _WARP if outputs * _WARP >= blocks * THREADS else THREADS), 1
    else:
        lanes = 1 if outputs >= blocks * THREADS else _power_of_two(quads, THREADS // _power_of_two(outputs, _WARP))
        lane_step = THREADS // lanes
    groups = ceil_div(outputs, THREADS // lanes)
    splits = max(1, min(blocks // groups, quads // (lanes * _QUADS_PER_LANE)))
    indexing = _Indexing(rank, layout.needs_64_bits([*kept, *reduced]))
    arguments: Any = {"kept": outer, "reduced": inner, "lanes": lanes, "lane_step": lane_step}
    return _ReducePlan(indexing, groups, splits, THREADS // lanes, arguments)


def _tickets(device: Gpu, count: int) -> Memory:
    """Zeros, which the kernel leaves as zeros. So a graph keeps its own, and no replay has to clear them."""
    return device.upload(np.zeros(count, np.int32)) if device.capturing else device.zeros((count,), np.int32)


def reduce(
    device: Gpu, target: Memory, reduction: Reduction, array: Array, axes: tuple[int, ...], divisor: int
) -> None:
    """Reduces a non-empty `array` into contiguous memory."""
    program = Program(device)
    result = program.value(array)
    if not program.addresses:  # C++ has no empty arrays.
        program.operand(target.reshape(-1)[:1].reshape(()))
    blocks = _BLOCKS_PER_MULTIPROCESSOR * device.limits.multiprocessors
    plan = _reduce_plan(array.shape, axes, tuple(program.placements), blocks)
    counts = len(program.addresses), len(program.scalars)
    kernel = _kernel("reduce", tuple(program.steps), (result,), counts, plan.indexing, target.dtype, reduction.cuda)
    scratch = []
    if plan.splits > 1:
        scratch = [device.empty((plan.groups, plan.splits, plan.columns), np.int64), _tickets(device, plan.groups)]
    partials, tickets = [device.address(memory) for memory in scratch] or [0, 0]
    device.launch(
        kernel,
        (plan.groups, plan.splits),
        inputs=program.inputs(),
        **plan.arguments,
        output=device.address(target),
        partials=partials,
        tickets=tickets,
        scale=1 / divisor,
    )
