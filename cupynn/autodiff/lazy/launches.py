"""The three ends of an expression: write it, reduce it, or add it at indices.

Launches are cached by their layouts, and come from formulas where the sizes keep changing.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import cache, lru_cache
from typing import Any, NamedTuple

import numpy as np

from cupynn.autodiff import views
from cupynn.autodiff.array import Array, stored
from cupynn.autodiff.lazy import layout
from cupynn.autodiff.lazy.expressions import Constant, Function, Reduction
from cupynn.autodiff.lazy.layout import QUAD, Axis, Placement
from cupynn.autodiff.lazy.program import Outline, Program, Step, source, word_of
from cupynn.runtime.arguments import Struct, as_word
from cupynn.runtime.device import Form, Gpu, Launch, Memory, Shape
from cupynn.runtime.formulas import Formulas
from cupynn.runtime.kernel import Kernel, c_type, ceil_div, power_of_two_from
from cupynn.runtime.unknowns import Refusal

THREADS = 256
_WARP = 32
_PLANS = 4096
_BLOCKS_PER_MULTIPROCESSOR = 4  # Enough loads in flight to fill the memory bus.
_QUADS_PER_LANE = 1  # A reduction is not split further than this.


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


def _inputs(operands: int, scalars: int) -> Struct:
    """`Inputs` in arrays/reader.cuh, left blank. C++ has no empty arrays, hence the spare scalar."""
    return Struct(arrays=[0] * operands, scalars=[0] * (scalars + 1))


@Formulas
def _map_launch(key: tuple[Any, ...], sizes: tuple[Shape, Sequence[Placement]]) -> Launch:
    (entry, steps, scalars, results, output), (shape, operands) = key, sizes
    axes = layout.collapsed(layout.axes_of(shape, operands))
    indexing, counts = _Indexing(layout.rank_for(axes), layout.needs_64_bits(axes)), (len(operands), scalars)
    quads, space = layout.space(axes, indexing.rank, len(operands), QUAD)
    kernel = _kernel(entry, steps, results, counts, indexing, output)
    return Launch.of(kernel, ceil_div(quads, THREADS), Struct(inputs=_inputs(*counts), space=space))


def _map_form(entry: str, outline: Outline, results: tuple[int, ...], shape: Shape, output: np.dtype) -> Form:
    steps, operands, scalars = outline
    return Form(_map_launch((entry, steps, scalars, results, output), (shape, operands)), len(operands) + scalars)


def _map(entry: str, program: Program, results: tuple[int, ...], shape: Shape, output: np.dtype) -> None:
    """The program's last operand is the target."""
    program.device.launch_all(_map_form(entry, program.outline(), results, shape, output).filled(program.words()))


@lru_cache(maxsize=_PLANS)
def _single_form(function: Function, dtype: np.dtype, *operands: tuple[Any, ...]) -> tuple[Shape, Form | None]:
    """An operand is a shape, a dtype, and strides unless it is a constant."""
    shape = views.common_shape(*[operand[0] for operand in operands])
    if 0 in shape:
        return shape, None
    steps: list[Step] = []
    placements: list[Placement] = []
    for sizes, kind, *strides in operands:
        steps.append(("load", kind, len(placements)) if strides else ("scalar", kind, len(steps) - len(placements)))
        placements += [(sizes, each, kind.itemsize) for each in strides]
    scalars = len(steps) - len(placements)
    steps.append(("apply", dtype, function, tuple(range(len(steps)))))
    placements.append(layout.in_c_order(shape, dtype.itemsize))
    return shape, _map_form("elementwise", (tuple(steps), tuple(placements), scalars), (len(operands),), shape, dtype)


def apply(device: Gpu, function: Function, operands: Sequence[Array], dtype: np.dtype) -> Array:
    """One function of stored arrays and constants, at once. Every eager operator comes here, and skips `Program`."""
    key: list[Any] = []
    addresses, scalars = [], []
    for operand in operands:
        if type(operand._pending) is Constant:
            key.append((operand.shape, operand.dtype))
            scalars.append(word_of(operand._pending))
        else:
            memory = operand.memory
            key.append((operand.shape, operand.dtype, memory.strides))
            addresses.append(device.address(memory))
    try:
        shape, form = _single_form(function, dtype, *key)
    except Refusal as refusal:  # As `cached` does, without its call.
        refusal.excuse()
        shape, form = _single_form.__wrapped__(function, dtype, *key)
    target = device.empty(shape, dtype)
    if form is not None:
        device.launch_all(form.filled([*addresses, device.address(target), *scalars]))
    return stored(target, shape, dtype, device)


def write(device: Gpu, target: Memory, array: Array) -> None:
    """Evaluates `array` into `target`. It may read `target` only at the element that it writes."""
    if target.size:
        program = Program(device)
        result = program.value(array)
        program.operand(target)
        _map("elementwise", program, (result,), target.shape, target.dtype)


def scatter(entry: str, device: Gpu, target: Memory, values: Array, indices: Sequence[Array]) -> None:
    """The kernel "scatter" adds the values, and "put" stores them."""
    if values.size:
        program = Program(device)
        result = program.value(values)
        _, offset = program.indexed(target, indices)
        _map(entry, program, (result, offset), values.shape, target.dtype)


def _power_of_two(at_least: int, at_most: int) -> int:
    return min(power_of_two_from(at_least), at_most)


def _closeness(axes: Sequence[Axis]) -> float:
    """The shortest step in memory between neighbours along the last of `axes`."""
    return min((abs(stride) for axis in axes[-1:] for stride in axis.strides if stride), default=np.inf)


@Formulas
def _reduce_launch(key: tuple[Any, ...], sizes: tuple[Shape, Sequence[Placement]]) -> tuple[Launch, Shape]:
    """And the blocks across the outputs, the blocks that share each output, and the outputs in a block."""
    (steps, scalars, result, over, output, reduction, blocks), (shape, operands) = key, sizes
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
    indexing, counts = _Indexing(rank, layout.needs_64_bits([*kept, *reduced])), (len(operands), scalars)
    kernel = _kernel("reduce", steps, (result,), counts, indexing, output, reduction)
    blanks: Any = {"output": 0, "partials": 0, "tickets": 0, "scale": 0.0, "inputs": _inputs(*counts)}
    arguments = Struct(**blanks, kept=outer, reduced=inner, lanes=lanes, lane_step=lane_step)
    return Launch.of(kernel, (groups, splits), arguments), (groups, splits, THREADS // lanes)


def reduce(
    device: Gpu, target: Memory, reduction: Reduction, array: Array, axes: tuple[int, ...], divisor: int
) -> None:
    """Reduces a non-empty `array` into contiguous memory."""
    program = Program(device)
    result = program.value(array)
    if not program.addresses:  # C++ has no empty arrays.
        program.operand(target.reshape(-1)[:1].reshape(()))
    blocks = _BLOCKS_PER_MULTIPROCESSOR * device.limits.multiprocessors
    steps, operands, scalars = program.outline()
    key = steps, scalars, result, axes, target.dtype, reduction.cuda, blocks
    launch, partials = _reduce_launch(key, (array.shape, operands))
    scratch = [device.empty(partials, np.int64), device.lasting_zeros(partials[0])] if partials[1] > 1 else []
    addresses = [device.address(memory) for memory in scratch] or [0, 0]
    words = [device.address(target), *addresses, as_word(1 / divisor), *program.words()]
    device.launch_all(Form(launch, len(words)).filled(words))
