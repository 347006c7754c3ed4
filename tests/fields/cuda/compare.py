"""Runs one pass on the kernels and on NumPy."""

from dataclasses import replace

import numpy as np

from cupynn.fields import cuda, reference
from cupynn.fields.call import Operands, Pass
from tests.fields.random_models import random_params, random_points

TOLERANCES = {"float16": 1e-2, "bfloat16": 8e-2, "float32": 1e-4, "float64": 1e-10}


def random_operands(model, algebra, rng, batch, *, real_params=True, density=1.0):
    def number(real, density=density):
        rest = [rng.normal(0, 0.2, real.shape).astype(model.dtype) for _ in range(algebra.size - 1)]
        return [real] + [part if rng.random() < density else None for part in rest]

    g = number(rng.normal(size=(batch, model.n_outputs)).astype(model.dtype))
    params = number(random_params(model, rng), 0 if real_params else density)
    return Operands(number(random_points(model, rng, batch)), params, g)


def training_pass(model, algebra):
    """All that a derivative with real parameters can ask for."""
    everything = tuple(range(algebra.size))
    return Pass(model, algebra, everything, everything, everything[-1:])


def upload(gpu, operands):
    def number(parts):
        return [None if part is None else gpu.upload(part) for part in parts]

    (max_level,) = number([operands.max_level])
    return replace(
        operands, x=number(operands.x), params=number(operands.params), g=number(operands.g), max_level=max_level
    )


def flat(results):
    return {
        f"{name}[{index}]": part for name in ("y", "dx", "dparams") for index, part in enumerate(getattr(results, name))
    }


def on_kernels(gpu, pass_, operands, path="resident"):
    return {name: gpu.download(part) for name, part in flat(cuda.run(gpu, pass_, upload(gpu, operands), path)).items()}


def relative_error(actual, expected):
    actual, expected = np.asarray(actual, np.float64), np.asarray(expected, np.float64)
    assert actual.shape == expected.shape
    error = np.linalg.norm(actual - expected)
    return error and error / np.linalg.norm(expected)


def assert_close(actual, expected, tolerance):
    errors = {name: relative_error(actual[name], expected[name]) for name in expected}
    assert all(error <= tolerance for error in errors.values()), errors


def assert_matches_numpy(gpu, pass_, operands, path="resident"):
    expected = flat(reference.run(pass_, operands))
    assert_close(on_kernels(gpu, pass_, operands, path), expected, TOLERANCES[pass_.model.precision])
