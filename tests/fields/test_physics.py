"""Losses on derivatives train, at the default precision. Run with `-s` to see the figures.

Batches are drawn on the host, so every device sees the same ones, and each result is measured on other points.
"""

import numpy as np
import pytest

import cupynn as cn
from cupynn.runtime.device import CPU
from tests.golden import relative_error


def train(field, loss, draw_batch, *, steps, learning_rate):
    schedule = cn.CosineDecay(learning_rate, learning_rate / 100, steps)
    trainer = cn.Trainer(field, loss, cn.Adam(learning_rate=schedule, beta2=0.99, epsilon=1e-15, l2_reg=0))
    for _ in range(steps):
        trainer.step(*(np.asarray(array, np.float32) for array in draw_batch()))
    assert trainer.skipped_steps == 0


@pytest.mark.gpu
def test_an_eikonal_loss_on_the_first_of_257_outputs(gpu):
    network = cn.MLP(256, 8, cn.Softplus(beta=100), bias=True, skips=(4,))
    field, rng = cn.Field(39, 257, network=network, device=gpu), np.random.default_rng(0)
    mixing = rng.normal(0, 39**-0.5, (39, 256))

    def draw_batch(size=512):
        x = rng.uniform(-1, 1, (size, 39))
        return x, x @ mixing

    def loss(field, x, features):
        y, grad = field.value_and_grad(x)
        return cn.mean((cn.linalg.norm(grad, axis=-1) - 1) ** 2) + cn.mean((y[:, 1:] - features) ** 2)

    x, features = draw_batch(4096)

    def errors():
        y, grad = field.value_and_grad(x)
        return np.abs(np.linalg.norm(grad.numpy(), axis=-1) - 1).mean(), relative_error(y[:, 1:], features)

    before = errors()
    train(field, loss, draw_batch, steps=400, learning_rate=1e-3)
    after = errors()
    print(f"mean |‖∇f‖ - 1|: {before[0]:.4f} to {after[0]:.4f}; other outputs: {before[1]:.4f} to {after[1]:.4f}")
    assert before[0] > 0.5 and after[0] < 0.02 and after[1] < 0.25


@pytest.mark.gpu
def test_a_loss_on_the_second_derivative_of_a_wide_grid_model(gpu):
    """The loss sees only the first row of the Hessian, whose target comes from a coarser grid."""
    shared = {"base_resolution": 16, "per_level_scale": 1.2599210739135742, "interpolation": "Smoothstep"}
    grid = cn.HashGrid(n_levels=8, n_features_per_level=8, log2_hashmap_size=19, **shared)
    field, rng = cn.Field(2, 1, grid, cn.MLP(256, 3, "ReLU", bias=True), device=gpu), np.random.default_rng(0)
    teacher = cn.Field(2, encoding=cn.HashGrid(n_levels=1, n_features_per_level=1, **shared), device=CPU)
    teacher.params = rng.uniform(-0.1, 0.1, teacher.n_params)

    def hessian_row(field, x):
        return cn.grad(lambda x: cn.sum(field.value_and_grad(x)[1][:, 0]))(cn.asarray(x, cn.float32, field.device))

    def draw_batch(size=1024):
        x = rng.random((size, 2), np.float32)
        return x, hessian_row(teacher, x).numpy()

    def loss(field, x, target):
        return cn.mean((hessian_row(field, x) - target) ** 2)

    x, target = draw_batch(8192)
    before = relative_error(hessian_row(field, x), target)
    train(field, loss, draw_batch, steps=400, learning_rate=2e-3)
    after = relative_error(hessian_row(field, x), target)
    print(f"relative error of the second derivative: {before:.4f} to {after:.4f}")
    assert before > 0.9 and after < 0.12


def solve_poisson(field, *, steps, batch, learning_rate):
    """Δu = f in the unit square, with u given on its edges. Returns the relative L2 error of u."""
    rng = np.random.default_rng(0)

    def wave(x):
        return np.sin(np.pi * x[:, 0]) * np.sin(2 * np.pi * x[:, 1])

    def solution(x):
        return wave(x) + x[:, 0] * x[:, 1]

    def draw_batch():
        inside, edges = rng.random((batch, 2)), rng.random((2, batch // 8, 2))
        edges[0, :, 0], edges[1, :, 1] = rng.integers(2, size=(2, batch // 8))
        edges = edges.reshape(-1, 2)
        return inside, -5 * np.pi**2 * wave(inside), edges, solution(edges)

    def loss(field, inside, source, edges, boundary):
        residual = (field.value_grad_laplacian(inside)[2] - source) / (5 * np.pi**2)
        return cn.mean(residual**2) + 2 * cn.mean((field(edges)[:, 0] - boundary) ** 2)

    train(field, loss, draw_batch, steps=steps, learning_rate=learning_rate)
    x = rng.random((10_000, 2))
    error = relative_error(field(x)[:, 0], solution(x))
    print(f"relative error of the solution: {error:.5f}")
    return error


def siren(width, depth, device):
    return cn.Field(2, 1, network=cn.MLP(width, depth, cn.Sine(omega=10), bias=True, init="siren"), device=device)


@pytest.mark.gpu
def test_poisson_with_a_siren(gpu):
    assert solve_poisson(siren(64, 3, gpu), steps=2000, batch=1024, learning_rate=5e-4) < 0.01


@pytest.mark.gpu
def test_poisson_with_a_cubic_grid(gpu):
    grid = cn.DenseGrid(n_levels=4, base_resolution=4, per_level_scale=1.6, interpolation="Cubic")
    field = cn.Field(2, 1, grid, cn.MLP(64, 1, "Tanh", bias=True), device=gpu)
    assert solve_poisson(field, steps=2000, batch=1024, learning_rate=5e-3) < 0.01


def test_poisson_with_a_small_siren_on_numpy():
    assert solve_poisson(siren(32, 2, CPU), steps=700, batch=256, learning_rate=1e-3) < 0.01
