"""Times an Adam step on three physics losses, beside the same step in jitted JAX, after comparing the gradients.

Usage: python -m benchmarks.physics_steps
"""

from __future__ import annotations

import os
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np

import cupynn as cn
from benchmarks.measure import on_gpu
from cupynn.apps.bench.timing import Work, wall_times

TOLERANCE = 2e-2  # Between the two gradients. Either side may multiply with 11 bits.


def biharmonic(field: cn.Field, x: cn.Array) -> cn.Array:
    def second_derivative(axis: int) -> cn.Array:
        direction = cn.broadcast_to(cn.eye(2, dtype=x.dtype)[axis], x.shape)

        def slope(x: cn.Array) -> cn.Array:
            return cn.jvp(lambda x: field.value_grad_laplacian(x)[2], (x,), (direction,))[1]

        return cn.jvp(slope, (x,), (direction,))[1]

    return cn.mean((second_derivative(0) + second_derivative(1) - 1) ** 2)


def plate(field: cn.Field, x: cn.Array) -> cn.Array:
    """The energy that a solution of the biharmonic equation makes least."""
    u, _, hessian = field.value_grad_hessian(x)
    return cn.mean(cn.sum(hessian**2, axis=(1, 2)) / 2 - u[:, 0])


def allen_cahn(field: cn.Field, x: cn.Array) -> cn.Array:
    u, slope, u_xx = field.value_grad_laplacian(x, axes=[0])
    return cn.mean((slope[:, 1] - 1e-4 * u_xx + 5 * u[:, 0] ** 3 - 5 * u[:, 0]) ** 2)


class Problem(NamedTuple):
    loss: Callable[[cn.Field, cn.Array], cn.Array]
    width: int
    points: int


PROBLEMS = {
    "biharmonic": Problem(biharmonic, 64, 8192),
    "plate": Problem(plate, 64, 8192),
    "allen_cahn": Problem(allen_cahn, 256, 8192),
}
DEPTH = 4


def jax_loss(name: str, layers: Any, x: Any) -> Any:
    import jax
    import jax.numpy as jnp

    def u(x: Any) -> Any:
        for matrix, bias in layers[:-1]:
            x = jnp.tanh(x @ matrix.T + bias)
        return (x @ layers[-1][0].T + layers[-1][1])[:, 0]

    def along(function: Any, *axes: int) -> Any:
        for axis in axes:
            direction = jnp.broadcast_to(jnp.eye(2)[axis], x.shape)
            function = partial(lambda f, v, x: jax.jvp(f, (x,), (v,))[1], function, direction)
        return function(x)

    if name == "biharmonic":
        return jnp.mean((along(u, 0, 0, 0, 0) + 2 * along(u, 0, 0, 1, 1) + along(u, 1, 1, 1, 1) - 1) ** 2)
    if name == "plate":
        return jnp.mean((along(u, 0, 0) ** 2 + along(u, 1, 1) ** 2) / 2 + along(u, 0, 1) ** 2 - u(x))
    return jnp.mean((along(u, 1) - 1e-4 * along(u, 0, 0) + 5 * u(x) ** 3 - 5 * u(x)) ** 2)


def _layers(views: Any) -> list[tuple[np.ndarray, np.ndarray]]:
    """Without the columns that read padding."""
    found = [(views[f"layer{i}.weight"].numpy(), views[f"layer{i}.bias"].numpy()) for i in range(DEPTH + 1)]
    return [(found[0][0][:, :2], found[0][1]), *found[1:]]


def works(name: str) -> tuple[Work, Work]:
    """Ours and JAX's, from the same weights and points."""
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"
    import jax
    import optax
    from jax.flatten_util import ravel_pytree

    problem = PROBLEMS[name]
    field = cn.Field(2, 1, None, cn.MLP(problem.width, DEPTH, "Tanh", bias=True))
    field.views()["layer0.weight"][:, 2:] = 0
    points = np.random.default_rng(0).random((problem.points, 2), np.float32)
    x, (layers, their_x) = cn.asarray(points), jax.device_put((_layers(field.views()), points))
    adam, gradient = optax.adam(1e-4), jax.grad(partial(jax_loss, name))

    @jax.jit
    def update(layers: Any, moments: Any, x: Any) -> Any:
        found = gradient(layers, x)
        changes, moments = adam.update(found, moments)
        return optax.apply_updates(layers, changes), moments

    state = list(update(layers, adam.init(layers), their_x))
    theirs = ravel_pytree(state[1][0].mu)[0] / 0.1  # After one step, Adam's mean is a tenth of the gradient.
    ours = cn.grad(lambda params: problem.loss(field._bound(params), x))(field.params)
    error = np.linalg.norm(ravel_pytree(_layers(field._bound(ours).views()))[0] - theirs) / np.linalg.norm(theirs)
    if not error < TOLERANCE:
        raise RuntimeError(f"the gradients of {name} differ by {error:.1e}")

    def their_step() -> None:
        state[:] = update(*state, their_x)

    trainer = cn.Trainer(field, problem.loss, cn.Adam(1e-4))
    return on_gpu(partial(trainer.step, x)), Work(their_step, lambda: state[0][0][0].block_until_ready())


def main() -> None:
    print(f"{'loss':12} {'ms':>7} {'JAX, ms':>8} {'ratio':>6}")
    for name in PROBLEMS:
        ours, theirs = wall_times(*works(name))
        print(f"{name:12} {ours:7.3f} {theirs:8.3f} {theirs / ours:6.2f}", flush=True)


if __name__ == "__main__":
    main()
