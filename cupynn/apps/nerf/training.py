"""The model, the loss and the schedule of a radiance field's fit."""

from __future__ import annotations

import math
from dataclasses import dataclass

import cupynn as cn
from cupynn import render
from cupynn.apps.nerf.model import Fields, RadianceField, Space
from cupynn.apps.scene.framing import Framing

FEATURES = 16  # That the density field hands to the colour field.
FEWEST_RAYS = 16
RATE, LAST_RATE, HELD_SHARE = 1.5e-2, 1e-4, 0.5  # The rate falls after that share of the fit.
HUBER = 0.1  # The loss grows only linearly with an error above this.
DISTORTION = 5e-3  # The weight of that loss, in a scene with a background.
UPDATE_INTERVAL = 16  # Steps, for each of the occupancy grid's first three cascades.
FORGETTING = 4  # With one cascade, a cell's old value falls as the number of steps to the power of minus this.


@dataclass(frozen=True)
class Recipe:
    steps: int
    batch_size: int  # Samples that a step trains on.
    marched: float  # Samples that it may look at first, in batches.
    rays: float  # The most in a step, in batches.
    most_pixels: int  # Of all the photographs. More are scaled down, unless the user chooses the factor.
    levels: int
    level_features: int
    log2_table_size: int
    finest: int  # The hash grid's resolution across the first cascade.
    neurons: int
    colour_layers: int
    harmonics: int
    cells: int  # Along each side of the occupancy grid.
    threshold: float  # The alpha of a step, above which its cell is occupied.
    stop: float
    steps_across: int  # The diagonal of the first cascade.
    coarseness: float  # While space is still full, steps that are so many times longer let a batch hold more rays.
    coarse_steps: int  # Of the training, over which they shrink.


GPU_RECIPE = Recipe(
    steps=10_000,
    batch_size=2**18,
    marched=6,
    rays=0.5,
    most_pixels=2**29,
    levels=8,
    level_features=4,
    log2_table_size=19,
    finest=1024,
    neurons=64,
    colour_layers=2,
    harmonics=4,
    cells=128,
    threshold=0.01,
    stop=1e-4,
    steps_across=1024,
    coarseness=4,
    coarse_steps=500,
)
CPU_RECIPE = Recipe(
    steps=500,
    batch_size=2**13,
    marched=3,
    rays=0.25,
    most_pixels=2**21,
    levels=4,
    level_features=4,
    log2_table_size=16,
    finest=128,
    neurons=32,
    colour_layers=1,
    harmonics=2,
    cells=32,
    threshold=0.05,
    stop=1e-2,
    steps_across=128,
    coarseness=2,
    coarse_steps=200,
)


def space_of(framing: Framing, recipe: Recipe) -> Space:
    growth = 0.0 if framing.transparent else 4 / recipe.steps_across
    side = float(framing.half_side) * 2**framing.levels
    return Space(tuple(framing.centre.tolist()), side, framing.levels, recipe.steps_across, growth)


def new_model(space: Space, recipe: Recipe, cameras: render.Cameras) -> RadianceField:
    device = cameras.poses.device
    grid = cn.HashGrid(
        n_levels=recipe.levels,
        n_features_per_level=recipe.level_features,
        log2_hashmap_size=recipe.log2_table_size,
        max_resolution=round(recipe.finest / space.inner_side),
    )
    shader = cn.MLP(recipe.neurons, recipe.colour_layers, output_activation="Sigmoid")
    fields = {
        "density": cn.Field(3, FEATURES, grid, cn.MLP(recipe.neurons, 1), device=device),
        "colour": cn.Field(FEATURES + recipe.harmonics**2, 3, None, shader, device=device),
    }
    return RadianceField(fields, space, space.grid(recipe.cells, device, cameras))


class Training:
    def __init__(self, model: RadianceField, photos: render.Photos, recipe: Recipe) -> None:
        self.model, self.photos, self.recipe = model, photos, recipe
        self.most_rays = max(round(recipe.rays * recipe.batch_size), FEWEST_RAYS)
        # It stays on the device, where each step scales it so that the next one's samples fill the batch.
        self.n_rays = cn.full((1,), float(FEWEST_RAYS), device=model.device)
        optimizer = cn.Adam(RATE, beta2=0.99, epsilon=1e-15, l2_reg=0)
        # The model does not need float32, and compiling for the comparison would take longer than a short fit.
        self.trainer = cn.Trainer(model.fields, self._loss, optimizer, widen=False)
        self.has_grid, self._next_update, self._step_size = False, 0, model.space.step_size

    def _loss(self, fields: Fields, step_size: cn.Array) -> cn.Array:
        model, recipe = self.model, self.recipe
        # A field can match a changing background only by being empty where the photographs are, and opaque elsewhere.
        background = cn.random.uniform(size=(self.most_rays, 3), device=model.device)
        rays, target = self.photos.sample(self.most_rays, count=self.n_rays, background=background)
        marched = model.march(rays, step_size, round(recipe.marched * recipe.batch_size))
        density = model.density(marched.positions, marched.count)
        samples = render.visible(marched, recipe.batch_size, density=density, stop=recipe.stop)
        self.n_rays[...] = cn.clip(self.n_rays / samples.load, FEWEST_RAYS, self.most_rays)
        density, colours = model.shade(samples, fields)
        if model.space.growth:
            density, colours = self._damped(samples, density[:, None]), self._damped(samples, colours)
        picture = render.composite(samples, colours, density=density)
        error = abs(picture.values + (1 - picture.opacity) * background - target)
        losses = cn.where(error < HUBER, error**2, HUBER * (2 * error - HUBER))
        if model.space.growth:
            losses = losses + DISTORTION * render.distortion(self._contracted(samples), picture.weights)
        return cn.sum(picture.complete * losses) / (3 * cn.maximum(cn.sum(picture.complete.astype("float32")), 1))

    def _damped(self, samples: render.Samples, values: cn.Array) -> cn.Array:
        """The same values, with less gradient near the cameras. Rays crowd there, and would grow clouds first."""
        share = cn.minimum(samples.t[:, None] / self.model.space.inner_side, 1) ** 2
        return share * values + (1 - share) * cn.stop_gradient(values)

    def _contracted(self, samples: render.Samples) -> render.Samples:
        """With distances from 0 to 1, so that the far background counts no more than what is near."""
        reach = samples.t + self.model.space.inner_side
        return samples._replace(t=samples.t / reach, step=samples.step * self.model.space.inner_side / reach**2)

    def schedule(self, share: float) -> tuple[float]:
        """Prepares a step, and returns its arguments."""
        recipe, steps = self.recipe, self.trainer.steps
        if steps >= self._next_update:
            coarseness = recipe.coarseness ** max(0.0, 1 - steps / recipe.coarse_steps)
            self._step_size = self.model.space.step_size * coarseness
            fall = max(0.0, share - HELD_SHARE) / (1 - HELD_SHARE)
            self.trainer.learning_rate = LAST_RATE + (RATE - LAST_RATE) * (1 + math.cos(math.pi * fall)) / 2
            self.update_grid()
            most = UPDATE_INTERVAL * min(self.model.space.levels, 3)
            self._next_update = steps + min(max(steps // 8, 4), most)
        return (self._step_size,)

    def update_grid(self) -> None:
        """A checkpoint has no grid, and one point often misses a cell's thin surface, so a resumed fit takes more."""
        threshold = self.recipe.threshold / self.model.space.step_size
        steps = self.trainer.steps
        # The grid's memory grows: space must clear quickly at first, and thin things must not drop out later.
        decay = max(0.8, 1 - FORGETTING * UPDATE_INTERVAL / max(steps, 1))
        for _ in range(32 if steps and not self.has_grid else 1):
            self.model.grid.update(self.model.density, threshold, decay=decay)
        self.has_grid = True
