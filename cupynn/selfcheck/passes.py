"""One pass of a field on random operands of the size that training gives, with its results block by block."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from cupynn.fields import cuda, reference
from cupynn.fields.calculus.numbers import Algebra, Number
from cupynn.fields.cuda.mlp.paths import Path
from cupynn.fields.request import Request
from cupynn.fields.spec import views
from cupynn.fields.spec.model import Model
from cupynn.runtime.device import Device, Memory, Queue

Named = dict[str, np.ndarray]

TOLERANCES = {"float16": 1e-2, "bfloat16": 8e-2, "float32": 1e-4, "float64": 1e-10}


@dataclass
class Operands:
    """Each number has an entry for every part of its type. None is a zero."""

    x: Number[Memory]
    params: Number[Memory]
    g: Number[Memory] = ()
    max_level: Memory | None = None
    sink: Memory | None = None
    residual: Any = None
    keep_residual: bool = False
    deterministic: bool = False
    count: Memory | None = None


@dataclass
class Results:
    y: list[Memory]
    dx: list[Memory]
    dparams: list[Memory]
    residual: Any


def run(queue: Queue | None, request: Request, operands: Operands, fastest: Path = "resident") -> Results:
    """Without a tape, on the kernels or else on NumPy. The operands decide which inputs the request has."""
    numbers = operands.x, operands.params, operands.g if request.is_backward else ()
    x, params, g = (tuple(i for i, part in enumerate(number) if part is not None) for number in numbers)
    level, count = operands.max_level, operands.count
    request = replace(request, x=x, params=params, g=g, has_max_level=level is not None, has_count=count is not None)
    request = replace(request, levels_by_row=level is not None and level.ndim == 2)
    inputs = [part for number in (*numbers, [level, count]) for part in number if part is not None]
    options = operands.residual, operands.keep_residual, operands.sink
    if queue is None:
        outputs, residual = reference.run(request, inputs, *options)
    else:
        plan = cuda.plan(request, queue, inputs, operands.deterministic, fastest)
        outputs, residual = plan.run(queue, list(map(queue.address, inputs)), *options)
    n_y, n_by_rows = len(request.y), len(request.y) + len(request.dx)
    return Results(outputs[:n_y], outputs[n_y:n_by_rows], outputs[n_by_rows:], residual)


def random_params(model: Model, rng: np.random.Generator) -> np.ndarray:
    """Tables in ±0.5, and layers that keep their inputs' size."""
    params, network = rng.uniform(-0.5, 0.5, model.n_params), model.network
    for layer in network.layers if network else ():
        assert network
        activation = network.output_activation if layer is network.layers[-1] else network.activation
        size = {"Exponential": 0.3, "Sine": 1 / activation.parameter}.get(activation.name, 1.0)
        skipped = 0 if layer.skip is None else network.layers[0].n_in
        deviation = size / math.sqrt(layer.n_in + skipped)
        for offset, columns, mean, spread in [
            (layer.weights, layer.n_in, 0, deviation),
            (layer.skip, skipped, 0, deviation),
            (layer.bias, 1, 0, 0.2 * size),
            (layer.gain, 1, size, 0.2 * size),
        ]:
            if offset is not None:
                params[offset : offset + layer.n_out * columns] = rng.normal(mean, spread, layer.n_out * columns)
    return params.astype(model.dtype)


def random_points(model: Model, rng: np.random.Generator, batch: int) -> np.ndarray:
    """Mostly in the unit cube, and some a little outside it."""
    return rng.uniform(-0.05, 1.05, (batch, model.n_inputs)).astype(model.dtype)


def random_operands(
    model: Model,
    algebra: Algebra,
    rng: np.random.Generator,
    batch: int,
    *,
    real_params: bool = True,
    density: float = 1.0,
) -> Operands:
    """`density` is the chance that each part after the real one is present."""

    def number(real: np.ndarray, density: float = density) -> Number[np.ndarray]:
        rest = [rng.normal(0, 0.2, real.shape).astype(model.dtype) for _ in range(algebra.size - 1)]
        return [real, *[part if rng.random() < density else None for part in rest]]

    g = number(rng.normal(size=(batch, model.n_outputs)).astype(model.dtype))
    for index, part in enumerate(g):
        if part is not None and batch > 1:  # A column's sum is a bias's gradient, which must not cancel by chance.
            part += (0.2 if index else 1) / math.sqrt(batch) - part.mean(axis=0)
    params = number(random_params(model, rng), 0 if real_params else density)
    return Operands(number(random_points(model, rng, batch)), params, g)


def training_pass(model: Model, algebra: Algebra) -> Request:
    """All that a derivative with real parameters can ask for."""
    everything = tuple(range(algebra.size))
    return Request(model, algebra, everything, everything, everything[-1:])


def upload(device: Device, operands: Operands) -> Operands:
    def number(parts: Number[np.ndarray]) -> list[Memory | None]:
        return [None if part is None else device.upload(part) for part in parts]

    x, params, g = map(number, (operands.x, operands.params, operands.g))
    max_level, count = number([operands.max_level, operands.count])
    return replace(operands, x=x, params=params, g=g, max_level=max_level, count=count)


def in_blocks(model: Model, gradient: np.ndarray) -> Named:
    """Each matrix, bias and level apart. In one norm over them all, a small block could be wrong unnoticed."""
    found, unused = {}, np.ones(model.n_params, bool)
    for name, block in views.blocks(model).items():
        found[name], unused[block.span] = gradient[block.span], False
    return found | {"padding": gradient[unused]}


def by_name(device: Device, model: Model, results: Results) -> Named:
    """On the host, under names such as "y[0]" and "dparams[0] layer1.bias"."""
    found = {f"y[{index}]": device.download(part) for index, part in enumerate(results.y)}
    found |= {f"dx[{index}]": device.download(part) for index, part in enumerate(results.dx)}
    for index, part in enumerate(results.dparams):
        found |= {f"dparams[{index}] {name}": block for name, block in in_blocks(model, device.download(part)).items()}
    return found


def relative_error(actual: np.ndarray, expected: np.ndarray) -> float:
    """In the L2 norm. It is infinite for a NaN, and for anything but zeros where zeros are expected."""
    actual, expected = np.asarray(actual, np.float64), np.asarray(expected, np.float64)
    if actual.shape != expected.shape:
        raise ValueError(f"expected the shape {expected.shape}, got {actual.shape}")
    error, size = float(np.linalg.norm(actual - expected)), float(np.linalg.norm(expected))
    return 0.0 if error == 0 else error / size if size and math.isfinite(error) else math.inf


def errors(actual: Mapping[str, np.ndarray], expected: Mapping[str, np.ndarray]) -> dict[str, float]:
    return {name: relative_error(actual[name], expected[name]) for name in expected}
