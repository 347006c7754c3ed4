"""The model, the loss and the optimizer of a surface fit."""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np

import cupynn as cn
from cupynn.apps.lattice import Lattice
from cupynn.apps.sdf.geometry import dot
from cupynn.apps.sdf.guide import rough_distance
from cupynn.apps.sdf.shape import Shape
from cupynn.runtime.device import Device

DISTANCE_WEIGHT, SLOPE_WEIGHT = 10.0, 0.1
NEAR = 0.02  # The spread of the samples beside the surface.
_CELLS_TO_A_WALL, _FINEST_MESH = 2, 512
_SMOOTH_OMEGA, _SMOOTH_RATE, _SMOOTH_SLOPE_WEIGHT = 4.0, 2e-3, 0.5


@dataclass(frozen=True)
class Recipe:
    steps: int
    batch_size: int  # Half on the surface, a quarter near it, and a quarter anywhere.
    learning_rate: float
    levels: int
    resolution: int  # Of the finest level.
    neurons: int
    guide_cells: int
    mesh_side: int  # Samples along each axis for marching cubes.
    log2_table_size: int = 19
    smooth: bool = False


GPU_RECIPE = Recipe(
    2000, 2**15, learning_rate=5e-3, levels=8, resolution=256, neurons=64, guide_cells=128, mesh_side=256
)
CPU_RECIPE = Recipe(1000, 2**12, learning_rate=1e-2, levels=5, resolution=64, neurons=32, guide_cells=64, mesh_side=128)


def doublings(shape: Shape, recipe: Recipe) -> int:
    """How often the recipe's lattices must be doubled to hold the shape's slender walls."""
    # A slab's back is known from the guide alone, so it needs more cells than a wall with points on both sides.
    walls = np.where(shape.skin.thickness == 0, shape.thickness / 2, shape.thickness)[shape.slender]
    in_cells, count = walls * recipe.mesh_side, len(shape.points)
    if np.sum(in_cells < 1) < 5e-4 * count and np.sum(in_cells < _CELLS_TO_A_WALL) < 0.005 * count:
        return 0  # A few claws or ears that are a cell thick are not worth a slower fit.
    cells = min(_CELLS_TO_A_WALL / np.quantile(walls, 0.1), _FINEST_MESH)
    return int(np.clip(np.ceil(np.log2(cells / recipe.mesh_side)), 0, 2))


def doubled(recipe: Recipe, times: int) -> Recipe:
    """With a finer grid and guide. The mesh is refined only near the surface, so its side stays."""
    if not times:
        return recipe
    return replace(
        recipe,
        levels=recipe.levels + times,
        resolution=recipe.resolution << times,
        guide_cells=min(recipe.guide_cells << times, 256),
        # The optimizer goes through the whole table at each step, so that must not dwarf the batch.
        log2_table_size=min(recipe.log2_table_size, recipe.batch_size.bit_length() + 4),
    )


class SurfaceLoss:
    """Draws a new batch on the device at each call: between the points of a fixed pool, fine levels grow blobs.

    Rows of all three kinds go through the same operations, and constant columns tell them apart. A step is then a
    few wide kernels, with nothing to join or split. `table` has the rows of targets to draw from.
    """

    def __init__(
        self, table: np.ndarray, guide: np.ndarray, batch_size: int, device: Device, smooth: bool = False
    ) -> None:
        counts = [batch_size - 2 * (batch_size // 4), batch_size // 4, batch_size // 4]
        kind = np.repeat([0, 1, 2], counts)[:, None]
        # Each row draws from its own stretch of points, which are in spatial order. That covers the surface evenly,
        # and puts neighbouring rows in the same cells.
        order = np.argsort(_z_order(table[:, :3]))
        stretch = np.repeat([len(order) / count for count in counts], counts)
        self._cloud = cn.asarray(table[order], np.float32, device)
        self._stretch = cn.asarray(stretch, np.float32, device)
        self._start = cn.asarray(np.concatenate([np.arange(count) for count in counts]) * stretch, np.float32, device)
        self._on_surface, self._anywhere = cn.asarray(kind == 0, device=device), cn.asarray(kind == 2, device=device)
        self._spread = cn.asarray(NEAR * (kind == 1), np.float32, device)
        self._slope_weight = _SMOOTH_SLOPE_WEIGHT if smooth else SLOPE_WEIGHT
        self._guide, self._generator = Lattice(guide[..., None], device), cn.random.default_generator(device)

    def draw(self) -> tuple[cn.Array, cn.Array]:
        """Points, and the rest of their rows of targets, which are zero off the surface."""
        shape = (len(self._start), 3)
        uniform, noise = self._generator.uniform(size=shape), self._generator.normal(size=shape)
        index = cn.minimum(self._start + self._stretch * uniform[:, 0], len(self._cloud) - 1)
        rows = self._cloud[index.astype(np.int32)]
        points = cn.where(self._anywhere, uniform, cn.clip(rows[:, :3] + self._spread * noise, 0, 1))
        return points, cn.where(self._on_surface, rows[:, 3:], 0)

    def __call__(self, field: cn.Field) -> cn.Array:
        points, targets = self.draw()
        normals, known = (targets[:, :3], targets[:, 3:]) if targets.shape[1] > 3 else (targets, 0)
        value, slope = field.value_and_grad(points)
        # By now the points are in memory, so the look-up's kernel does not work them out again for each corner.
        distances = cn.where(self._on_surface, known, self._guide.at([points[:, axis, None] for axis in range(3)]))
        length = cn.linalg.norm(slope - normals, axis=1, keepdims=True)
        slope_error = cn.where(self._on_surface, length, cn.square(length - 1))
        # The sum of two means, each over half of the rows.
        return cn.sum((DISTANCE_WEIGHT * abs(value - distances) + self._slope_weight * slope_error) * (2 / len(points)))


def target_rows(shape: Shape) -> np.ndarray:
    """Rows of a point and its normal; and, if the shape has slender walls, its signed distance.

    The guide is too coarse for the inside of such a wall, so points in it and beside it are added. There are enough of
    them for a small part to be drawn often.
    """
    surface = np.hstack([shape.points, shape.normals])
    if not shape.slender.any():
        return surface
    rng, slender = np.random.default_rng(0), np.flatnonzero(shape.slender)
    rows = rng.choice(slender, max(len(slender), min(len(surface) // 8, 20 * len(slender))))
    heights = shape.thickness[rows, None] * rng.uniform(-0.45, 0.45, (len(rows), 1))
    added = np.hstack([shape.points[rows] + heights * shape.normals[rows], shape.normals[rows], heights])
    return np.vstack([np.pad(surface, [(0, 0), (0, 1)]), added, _past_rims(shape, slender, rng)])


def _past_rims(shape: Shape, slender: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Targets on and just outside the rims of the walls. A rim has so little area that it would otherwise fray."""
    from scipy.spatial import KDTree

    others = np.flatnonzero(~shape.slender)
    tree, reach = KDTree(shape.points[slender], balanced_tree=False), shape.thickness[slender].max()
    gaps, nearest = tree.query(shape.points[others], distance_upper_bound=reach, workers=-1)
    others, walls = others[np.isfinite(gaps)], slender[nearest[np.isfinite(gaps)]]
    depths = dot(shape.points[walls] - shape.points[others], shape.normals[walls]) / shape.thickness[walls]
    rims = np.flatnonzero((depths > 0) & (depths < 1) & (abs(dot(shape.normals[others], shape.normals[walls])) < 0.5))
    chosen = rng.choice(rims, min(len(shape.points) // 8, 20 * len(rims)))
    heights = shape.thickness[walls[chosen], None] * np.maximum(rng.uniform(-0.25, 1.5, (len(chosen), 1)), 0)
    points, normals = shape.points[others[chosen]], shape.normals[others[chosen]]
    return np.hstack([points + heights * normals, normals, heights])


def _z_order(points: np.ndarray, bits: int = 8) -> np.ndarray:
    """Keys that are close for points that are, made by interleaving the bits of their cells."""
    spread = sum(((np.arange(2**bits) >> bit) & 1) << 3 * bit for bit in range(bits))
    return np.take(spread, (points * 2**bits).astype(np.intp)) @ [1, 2, 4]


def _field(recipe: Recipe, device: Device) -> cn.Field:
    if recipe.smooth:  # A grid is linear within its cells, so all its curvature lies on their walls.
        network = cn.MLP(64, 3, cn.Sine(omega=_SMOOTH_OMEGA), bias=True, init="siren")
        return cn.Field(3, 1, cn.Identity(scale=2.0, offset=-1.0), network, precision="float32", device=device)
    encoding = cn.HashGrid(
        n_levels=recipe.levels,
        base_resolution=8,
        max_resolution=recipe.resolution,
        log2_hashmap_size=recipe.log2_table_size,
    )
    return cn.Field(3, 1, encoding, cn.MLP(recipe.neurons, 2, cn.Softplus(beta=10)), device=device)


def build_trainer(shape: Shape, recipe: Recipe, device: Device) -> cn.Trainer:
    """Its `step` takes no arguments, and draws from the device's default generator."""
    return _trainer(target_rows(shape), rough_distance(shape, recipe.guide_cells), recipe, device)


def stand_in_trainer(recipe: Recipe, device: Device) -> cn.Trainer:
    """It needs no shape, and has the kernels of `build_trainer` for a shape without slender walls."""
    return _trainer(np.zeros((recipe.batch_size, 6)), np.zeros((33, 33, 33), np.float32), recipe, device)


def _trainer(table: np.ndarray, guide: np.ndarray, recipe: Recipe, device: Device) -> cn.Trainer:
    field = _field(recipe, device)
    loss = SurfaceLoss(table, guide, recipe.batch_size, device, recipe.smooth)
    first_rate = _SMOOTH_RATE if recipe.smooth else recipe.learning_rate
    rate = cn.CosineDecay(first_rate, first_rate / 100, recipe.steps)
    # This model does not need float32, and compiling for the comparison would take longer than its fit.
    return cn.Trainer(field, loss, cn.Adam(rate, beta2=0.99, epsilon=1e-15, l2_reg=0), widen=False)
