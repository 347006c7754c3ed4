"""Whole jobs whose accuracy is near what 16 bits can give. Each trains a new field and returns its relative error."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

import cupynn as cn
from cupynn.selfcheck.passes import relative_error


@dataclass
class Problem:
    config: tuple
    loss: Callable | str
    batch: tuple
    rate: float
    steps: int
    points: np.ndarray
    exact: np.ndarray

    def trainer(self, precision="float16", seed=1337, deterministic=False, **options):
        cn.random.seed(seed)
        field = cn.Field(*self.config, precision, seed=seed, deterministic=deterministic)
        rate = cn.CosineDecay(self.rate, self.rate / 300, self.steps)
        return cn.Trainer(field, self.loss, cn.Adam(rate, epsilon=1e-15, l2_reg=0), **options)

    def solve(self, *args, **options):
        trainer = self.trainer(*args, **options)
        trainer.fit(self.steps, tuple(map(cn.asarray, self.batch)), progress=False)
        return trainer

    def error(self, trainer):
        return relative_error(trainer.model(self.points).numpy()[:, 0], self.exact)


def lattice(*axes):
    return np.stack(np.meshgrid(*axes), -1).reshape(-1, len(axes)).astype(np.float32)


def siren(encoding, x, values, rate, steps):
    config = x.shape[1], 1, encoding, cn.MLP(256, 3, cn.Sine(30), bias=True, init="siren")
    return Problem(config, "L2", (x, np.float32(values[:, None])), rate, steps, x, values)


def picture(steps=3000):
    from skimage import data, transform

    pixels = transform.resize(data.camera(), (128, 128), anti_aliasing=True)
    return siren(None, lattice(*[np.linspace(-1, 1, 128)] * 2), 2 * pixels.ravel() - 1, 3e-4, steps)


def sound(steps=3000):
    """A second of three plucked notes, at 48 kHz."""
    t = np.linspace(0, 1, 48_000)
    notes = [(0.0, 220), (0.3, 277), (0.6, 330)]
    wave = sum(
        np.sin(2 * np.pi * pitch * overtone * t) / overtone**2 * np.exp(-(((t - start - 0.2) / 0.15) ** 2))
        for start, pitch in notes
        for overtone in (1, 2, 3)
    )
    return siren(cn.Identity(100.0), lattice(2 * t - 1), wave / 2, 1e-4, steps)


def burgers(steps=20_000, width=64, depth=4):
    viscosity = 0.01 / np.pi

    def loss(field):
        x, t = cn.random.uniform(-1, 1, (8192,)), cn.random.uniform(0, 1, (8192,))
        u, slope, u_xx = field.value_grad_laplacian(cn.stack([x, t], axis=1), axes=(0,))
        residual = slope[:, 1] + u[:, 0] * slope[:, 0] - viscosity * u_xx
        start = field(cn.stack([x, 0 * t], axis=1))[:, 0] + cn.sin(np.pi * x)
        walls = field(cn.stack([cn.sign(x), t], axis=1))
        return cn.mean(residual**2) + cn.mean(start**2) + cn.mean(walls**2)

    points = lattice(np.linspace(-1, 1, 256), np.linspace(0, 0.99, 100))
    nodes, weights = np.polynomial.hermite.hermgauss(200)  # For the integrals of the Cole-Hopf solution.
    y = points[:, :1] - np.sqrt(4 * viscosity * points[:, 1:]) * nodes
    density = weights * np.exp(-np.cos(np.pi * y) / (2 * np.pi * viscosity))
    exact = -(np.sin(np.pi * y) * density).sum(-1) / density.sum(-1)
    return Problem((2, 1, None, cn.MLP(width, depth, "Tanh", bias=True)), loss, (), 3e-3, steps, points, exact)


def eikonal(steps=3000):
    def torus(xp, x):
        return xp.hypot(xp.hypot(x[:, 0] - 0.5, x[:, 1] - 0.5) - 0.25, x[:, 2] - 0.5) - 0.1

    def loss(field):
        x = cn.random.uniform(size=(2**15, 3))
        distance, normal = field.value_and_grad(x)
        slope = cn.linalg.norm(normal, axis=-1)
        return cn.mean((distance[:, 0] - torus(cn, x)) ** 2) + 1e-3 * cn.mean((slope - 1) ** 2)

    grid = cn.HashGrid(n_levels=8, log2_hashmap_size=16, base_resolution=4, max_resolution=64)
    points = np.random.default_rng(0).random((2**15, 3), np.float32)
    return Problem((3, 1, grid, cn.MLP(64, 2, "Softplus", bias=True)), loss, (), 1e-2, steps, points, torus(np, points))


def overfitted(steps=3000):
    """A grid with more entries than its picture has pixels."""
    problem = picture(steps)
    grid = cn.HashGrid(log2_hashmap_size=15, per_level_scale=1.5)
    x = problem.points / 2 + 0.5
    return replace(problem, config=(2, 1, grid, cn.MLP(64, 2)), batch=(x, problem.batch[1]), rate=1e-2, points=x)


def smooth_picture(steps=3000):
    x = lattice(*[np.linspace(-1, 1, 64)] * 2)
    return siren(None, x, np.sin(9 * x[:, 0] * x[:, 1]) * np.cos(5 * x[:, 0] + 2 * x[:, 1] ** 2), 1e-4, steps)
