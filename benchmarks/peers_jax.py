"""Training on a Laplacian, with its forward rule written by hand and compiled by JAX."""

from __future__ import annotations

import os
from functools import partial
from itertools import pairwise
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

from benchmarks.peers import Unavailable
from cupynn.apps.bench.timing import Work
from cupynn.apps.bench.workloads import WORKLOADS

Layers = list[tuple[Any, Any]]  # Matrices of shape (inputs, outputs), and biases.


def laplacian(layers: Layers, x: Any, stacked: bool) -> Any:
    """Of a tanh MLP's first output. `stacked` sends the value and its derivatives through one product a layer."""
    (matrix, bias), *later = layers
    value, slopes = x @ matrix + bias, matrix[:, None, :]
    curvature: Any = 0
    for matrix, bias in later:
        value = jnp.tanh(value)
        derivative = 1 - value**2  # The second derivative is -2 tanh times this.
        curvature = derivative * (curvature - 2 * value * jnp.sum(slopes**2, axis=0))
        slopes = derivative * slopes
        if stacked:
            product = jnp.concatenate([value[None], curvature[None], slopes]) @ matrix
            value, curvature, slopes = product[0], product[1], product[2:]
        else:
            value, curvature, slopes = value @ matrix, curvature @ matrix, slopes @ matrix
        value += bias
    return jnp.asarray(curvature)[:, 0]


def loss(layers: Layers, x: Any, targets: Any, stacked: bool, dtype: Any = jnp.bfloat16) -> Any:
    layers, x = jax.tree.map(lambda array: array.astype(dtype), (layers, x))
    return jnp.mean((laplacian(layers, x, stacked) - targets[:, 0]) ** 2)


def training(name: str, stacked: bool) -> Work:
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"  # Or JAX takes most of the card when it first looks at it.
    if jax.default_backend() != "gpu":
        raise Unavailable("JAX has no GPU")
    workload, rng = WORKLOADS[name], np.random.default_rng(0)
    widths = [workload.n_inputs, *[workload.width] * workload.depth, workload.n_outputs]
    initial = [(rng.normal(0, n**-0.5, (n, m)).astype("f"), np.zeros(m, "f")) for n, m in pairwise(widths)]
    layers, (x, targets) = jax.device_put((initial, workload.data()))
    adam = optax.adam(1e-3, b2=0.99, eps=1e-15)

    @partial(jax.jit, donate_argnums=(0, 1))
    def update(layers: Layers, moments: Any, x: Any, targets: Any) -> tuple[Layers, Any]:
        changes, moments = adam.update(jax.grad(loss)(layers, x, targets, stacked), moments)
        return optax.apply_updates(layers, changes), moments

    state = [layers, adam.init(layers)]

    def step() -> None:
        state[:] = update(*state, x, targets)

    return Work(step, lambda: state[0][0][0].block_until_ready())
