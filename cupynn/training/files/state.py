"""Moves weights and optimizer state between the trainer's own memory and other arrays."""

from __future__ import annotations

import numpy as np

from cupynn.autodiff import Array
from cupynn.autodiff.ops.inplace import assign
from cupynn.runtime.device import Device, Memory
from cupynn.training.optimizers.nest import Nest
from cupynn.training.parts import Parts


def inference_parameters(parts: Parts, nest: Nest) -> list[Array]:
    """New arrays, shaped like those of `parts`."""
    device = parts.device
    copies = {
        name: device.empty(array.shape, array.dtype) for name, array in zip(parts.named, parts.arrays, strict=True)
    }
    sources = nest.sources()
    applied = nest.applied_steps() if any(source.after for source in sources) else 0
    for span, weights, after in sources:
        target = copies[span.name].reshape(-1)[span.start : span.start + span.size]
        assign(Array(target, device), Array(weights if applied >= after else span.weights, device))
    return [Array(copy, device) for copy in copies.values()]


def stored_type(memory: Memory) -> np.dtype:
    """Files hold 32-bit counters, whatever width the optimizer has chosen."""
    return np.dtype(np.uint32) if memory.dtype.kind == "u" else memory.dtype


def overwrite(device: Device, memory: Memory, values: np.ndarray) -> None:
    """In place, since recorded graphs know the address."""
    if memory.dtype.kind == "u":
        values = np.minimum(values, np.iinfo(memory.dtype).max)
    assign(Array(memory, device), np.asarray(values, memory.dtype).reshape(memory.shape))
