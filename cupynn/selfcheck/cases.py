"""The cases. Between them they launch every kernel but nerfacc's, and take each path through a network."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

import cupynn as cn
from cupynn import render
from cupynn.autodiff.lazy.fusion import deferred
from cupynn.fields import strays
from cupynn.fields.calculus.numbers import REAL, Algebra
from cupynn.fields.cuda.mlp.paths import Path
from cupynn.fields.request import Request
from cupynn.fields.spec.config import EncodingLike
from cupynn.fields.spec.layout import build_model
from cupynn.runtime.device import Device, Gpu
from cupynn.selfcheck import passes
from cupynn.selfcheck.passes import TOLERANCES, Named
from cupynn.training import optimizers

EIKONAL, LAPLACIAN = Algebra(0, 1), Algebra(3, 0)
FLIPPED_RELUS = 0.1  # Rounding to float16 moves a few sums across zero, which changes those rows' gradients.

GRID = cn.HashGrid(n_levels=8, log2_hashmap_size=10, base_resolution=3, per_level_scale=1.5)
EVERY_ENCODING = cn.Composite(
    [
        cn.SphericalHarmonics(3, n_dims_to_encode=3),
        cn.Composite(
            [cn.Frequency(2, n_dims_to_encode=1), cn.OneBlob(4, n_dims_to_encode=1)], "Product", n_dims_to_encode=2
        ),
        cn.DenseGrid(n_levels=2, base_resolution=2, per_level_scale=2, interpolation="Cubic", n_dims_to_encode=2),
        cn.TriangleWave(2),
    ]
)


@dataclass(frozen=True)
class Case:
    name: str
    compute: Callable[[Device], Named]  # The same values on every device.
    tolerance: float  # For the relative error of each.


def _field(
    name: str,
    inputs: int,
    encoding: EncodingLike,
    network: cn.MLP,
    precision: str = "float16",
    algebra: Algebra = REAL,
    *,
    fastest: Path = "resident",
    batch: int = 1001,
    trains: bool = True,
    deterministic: bool = False,
    max_level: np.ndarray | None = None,
    bounds: tuple[float, list[float]] | None = None,
) -> Case:
    def compute(device: Device) -> Named:
        model = build_model(inputs, 3, encoding, network, precision, bounds)
        request = passes.training_pass(model, algebra) if trains else Request(model, algebra, y=(0,))
        operands = passes.random_operands(model, algebra, np.random.default_rng(0), batch)
        operands = passes.upload(device, replace(operands, deterministic=deterministic, max_level=max_level))
        queue = device if isinstance(device, Gpu) else None
        return passes.by_name(device, model, passes.run(queue, request, operands, fastest))

    has_kinks = network.activation == "ReLU" and trains and precision == "float16"
    return Case(f"{name}, {precision}", compute, FLIPPED_RELUS if has_kinks else TOLERANCES[precision])


def _arrays(device: Device) -> Named:
    generator = cn.random.Generator(1, device)
    x, weights = generator.uniform(0.5, 2, (301, 67)), generator.normal(size=(67, 45))
    rows = generator.integers(301, size=90)

    def function(x: cn.Array) -> cn.Array:
        return cn.mean(cn.tanh(cn.log(x)[rows] @ weights) ** 2)

    with deferred():
        found = {"gradient": cn.grad(function)(x), "max": cn.max(cn.sin(x) * x, axis=0), "integers": rows % 7}
    return {name: array.numpy() for name, array in found.items()}


def _sorts_and_factors(device: Device) -> Named:
    x = cn.random.Generator(2, device).integers(-99, 99, (131, 5, 5)) / 8
    line, positive = cn.copy(x.reshape(-1)), x @ x.mT + cn.eye(5, device=device)
    found = {"scan": cn.cumsum(line), "sort": cn.argsort(line), "search": cn.searchsorted(cn.sort(line), line)}
    line[[3, 77]] = 5
    found |= {"put": line, "cholesky": cn.linalg.cholesky(positive), "solve": cn.linalg.solve(positive, x)}
    found |= {"eigh": cn.linalg.eigvalsh(x), "qr": cn.linalg.qr(x).R, "svd": cn.linalg.svdvals(x)}
    return {name: array.numpy() for name, array in found.items()}


def _rendering(device: Device) -> Named:
    """The density is zero near the empty cells, so it does not matter where rounding puts a step on their walls."""
    rng, grid = np.random.default_rng(0), render.OccupancyGrid((-0.5, 0.5), 20, 2, device=device)
    distances = np.linalg.norm(np.indices((20, 20, 20)) - 9.5, axis=0) / 20
    grid.occupied[...] = cn.asarray(np.stack([distances < 0.6, distances < 0.35]), device=device)
    pose = np.eye(4)[:3] + np.outer([0.1, 0, 2], [0, 0, 0, 1])
    rays = render.Cameras([pose], (9, 7), 12.0, distortion=(-0.1, 0, 0, 0, 0.01, 0), device=device).rays(0)
    field = cn.Field(3, 3, None, _mlp(16, 1), "float32", device=device)
    field.params = passes.random_params(field._model, rng)

    def density(samples: render.Samples) -> cn.Array:
        return 150 * cn.maximum(0.5 - cn.linalg.norm(samples.positions, axis=1), 0)

    marched = render.march(rays, grid, 0.01, 5001, growth=1 / 150, jitter=False)
    samples = render.visible(marched, 4001, density=density(marched), stop=1e-7)

    def loss(params: cn.Array) -> cn.Array:
        values = field(samples.positions, params, count=samples.count)
        picture = render.composite(samples, values, density=density(samples) * cn.exp(values[:, 0] ** 2), stop=0)
        return cn.sum(picture.values**2 + picture.depth + render.distortion(samples, picture.weights))

    few = render.march(
        rays, render.OccupancyGrid((-1, 1), 1, device=device), 0.1, 501, near=1.5, jitter=False, max_samples=5
    )
    return {"gradient": cn.grad(loss)(field.params).numpy(), "first samples": few.positions.numpy()}


def _strays(device: Device) -> Named:
    points = cn.asarray(np.arange(3003, dtype=np.float32).reshape(1001, 3), device=device)
    intervals = (1, 1.0, 3001.0), (1, 1.5, 3001.0), (1, 1.0, 3000.5)
    return {"found": np.array([strays.search(points, [each]).item() for each in intervals], np.float32)}


def _meshing(device: Device) -> Named:
    """The function is rough and is worked out on the host, so every device meets the same hundreds of cases."""

    def rough(x: cn.Array) -> np.ndarray:
        return np.sin(1e3 * (x.numpy().astype(np.float64) ** 2 @ [1, 2, 3]))

    vertices, faces = cn.extract_mesh(rough, resolution=(13, 9, 37), level=0.1, bounds=(-1, [1, 2, 3]), device=device)
    return {"vertices": vertices, "corners": vertices[faces]}


def _training(name: str, optimizer: optimizers.Optimizer, encoding: EncodingLike = None) -> Case:
    """An encoding is trained alone, and otherwise a network. Most of the steps are replays of a graph."""

    def compute(device: Device) -> Named:
        rng, network = np.random.default_rng(0), None if encoding else cn.MLP(16, 1, "Tanh")
        field = cn.Field(3, None if encoding else 16, encoding, network, "float32", device=device)
        field.params = start = passes.random_params(field._model, rng)
        trainer = cn.Trainer(field, "L2", optimizer)
        for _ in range(6):
            trainer.step(*[cn.asarray(rng.random((301, width), np.float32), device=device) for width in (3, 16)])
        unaligned = cn.concat([cn.zeros(1, device=device), trainer.inference_model().params])[1:]
        values = field(rng.random((9, 3), np.float32), unaligned)
        return {"change of the weights": field.params.numpy() - start, "values afterwards": values.numpy()}

    return Case(name, compute, 1e-2)  # Dividing by a gradient's own size magnifies its rounding.


def _scaled_by_a_number(device: Device) -> Named:
    weights = cn.ones(5, device=device)
    trainer = cn.Trainer(weights, lambda w, scale: scale * cn.sum(w**2), optimizers.SGD(0.1))
    for scale in 0.5, 1.0, 2.0, float("nan"), 3.0:
        trainer.step(scale)
    return {"weights": weights.numpy()}


def _dense_bfgs(device: Device) -> Named:
    weights = cn.linspace(-1, 2, 301, dtype="float64", device=device)
    trainer = cn.Trainer(weights, lambda w: cn.sum(cn.cosh(w)), optimizers.BFGS())
    for _ in range(6):
        trainer.step()
    return {"weights": weights.numpy()}


def _mlp(width: int, depth: int, activation: str = "Tanh", *, skips: tuple[int, ...] = ()) -> cn.MLP:
    return cn.MLP(width, depth, activation, bias=True, skips=skips, weight_norm=bool(skips))


_ONE_LEVEL, _LEVELS = np.array([2.3], np.float32), np.linspace(0, 8, 1001, dtype=np.float32)[:, None]
_WAVES = cn.Composite([cn.Fourier(6, n_dims_to_encode=1), cn.Periodic(0.7, 2)])
_SPLIT = optimizers.Composite((optimizers.Novograd(1e-2), optimizers.SGD(0.1)), (256, 200))
CASES = (
    _field("inference, grid + 64x2", 3, GRID, cn.MLP(64, 2), trains=False),
    _field("training, grid + 64x2", 2, GRID, cn.MLP(64, 2), batch=2**15 + 1),
    _field("training, OneBlob + 128x5", 2, cn.OneBlob(32), cn.MLP(128, 5)),
    _field("training, 901 inputs", 901, None, _mlp(40, 1)),
    _field("training, 64x2", 20, None, _mlp(64, 2, "SiLU"), "bfloat16"),
    _field("training, 32x2", 200, None, _mlp(32, 2), "float32"),
    _field("training, every encoding", 8, EVERY_ENCODING, _mlp(20, 1, "SiLU"), "float64"),
    _field("eikonal, grid + 64x2", 3, GRID, _mlp(64, 2, "Softplus"), algebra=EIKONAL),
    _field("eikonal, deterministic", 3, GRID, _mlp(64, 2, "Softplus"), algebra=EIKONAL, deterministic=True),
    _field("eikonal, 256x3", 3, None, _mlp(256, 3), algebra=EIKONAL),
    _field("eikonal, skips + weight norm", 3, None, _mlp(144, 2, "Softplus", skips=(1,)), algebra=EIKONAL),
    _field("Laplacian, 64x3", 3, None, _mlp(64, 3), algebra=LAPLACIAN),
    _field("Laplacian, waves + 20x4", 2, _WAVES, _mlp(20, 4), "float64", Algebra(2, 0), bounds=(-1, [2, 3])),
    _field("third derivative, 24x2", 3, None, _mlp(24, 2, "Sine"), "float32", Algebra(0, 2)),
    _field("eikonal, planes + GELU", 3, cn.Planes((5, 9), 4), _mlp(32, 1, "GELU"), algebra=EIKONAL),
    _field("eikonal, a fading level", 3, GRID, _mlp(64, 2, "Softplus"), algebra=EIKONAL, max_level=_ONE_LEVEL),
    _field("eikonal, levels by point", 3, GRID, _mlp(64, 2, "Softplus"), algebra=EIKONAL, max_level=_LEVELS),
    Case("arrays and random numbers", _arrays, TOLERANCES["float32"]),
    Case("sorting and linear algebra", _sorts_and_factors, TOLERANCES["float32"]),
    Case("volume rendering", _rendering, TOLERANCES["float32"]),
    Case("points outside a grid", _strays, TOLERANCES["float32"]),
    Case("marching cubes", _meshing, 1e-12),
    _training("Adam on a grid", optimizers.EMA(optimizers.Adam(1e-2)), GRID),
    _training("Shampoo", optimizers.Lookahead(optimizers.Shampoo(1e-2), n_steps=4)),
    _training("Novograd and SGD", optimizers.Average(optimizers.Batched(_SPLIT, 2), 3)),
    Case("BFGS", _dense_bfgs, 1e-7),
    Case("a skipped step", _scaled_by_a_number, TOLERANCES["float32"]),
)
