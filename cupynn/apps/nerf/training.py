"""The model and the steps of a radiance field's fit."""

from __future__ import annotations

import cupynn as cn
from cupynn import render
from cupynn.apps.nerf.model import RadianceField
from cupynn.apps.scene.framing import Framing
from cupynn.apps.volume.layer import Parts
from cupynn.apps.volume.space import Space
from cupynn.apps.volume.training import UPDATE_INTERVAL, PhotosIn, Recipe, Traced, Training
from cupynn.runtime.device import Device

FEATURES = 16  # That the density field hands to the colour field.
DISTORTION = 5e-3  # The weight of that loss, in a scene with a background.
FORGETTING = 4  # With one cascade, a cell's old value falls as the number of steps to the power of minus this.

GPU_RECIPE = Recipe(
    steps=10_000,
    rate=1.5e-2,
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
    rate=1.5e-2,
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


class RadianceTraining(Training):
    def __init__(self, framing: Framing, recipe: Recipe, photos_in: PhotosIn) -> None:
        space = space_of(framing, recipe)
        photos = photos_in(space)
        device = photos.cameras.poses.device
        grid = space.grid(recipe.cells, device, photos.cameras)
        self.model = RadianceField(new_parts(space, recipe, device), space, grid)
        super().__init__([self.model], photos, recipe)

    def trace(self, parts: list[Parts], rays: render.Rays, alpha: cn.Array, coarseness: cn.Array) -> Traced:
        return trace(self.model, parts[0], rays, coarseness, self.recipe)

    def update(self, share: float) -> None:
        update_grid(self.model, self.recipe, self.trainer.steps, self.has_grid)


def space_of(framing: Framing, recipe: Recipe) -> Space:
    growth = 0.0 if framing.transparent else 4 / recipe.steps_across
    side = float(framing.half_side) * 2**framing.levels
    return Space(tuple(framing.centre.tolist()), side, framing.levels, recipe.steps_across, growth)


def new_parts(space: Space, recipe: Recipe, device: Device) -> Parts:
    density = cn.Field(3, FEATURES, recipe.hash_grid(space), cn.MLP(recipe.neurons, 1), device=device)
    return {"density": density, "colour": recipe.colour_field(FEATURES, device)}


def trace(model: RadianceField, parts: Parts, rays: render.Rays, coarseness: cn.Array, recipe: Recipe) -> Traced:
    space = model.space
    marched = model.march(rays, space.step_size * coarseness, round(recipe.marched * recipe.batch_size))
    density = model.density(marched.positions, marched.count)
    samples = render.visible(marched, recipe.batch_size, density=density, stop=recipe.stop)
    density, colours = model.shade(samples, parts)
    if space.growth:
        density, colours = _damped(space, samples, density[:, None]), _damped(space, samples, colours)
    picture = render.composite(samples, colours, density=density)
    penalty = DISTORTION * render.distortion(_contracted(space, samples), picture.weights) if space.growth else 0
    return Traced(picture.values, picture.opacity, picture.complete, samples.load, penalty)


def _damped(space: Space, samples: render.Samples, values: cn.Array) -> cn.Array:
    """The same values, with less gradient near the cameras. Rays crowd there, and would grow clouds first."""
    share = cn.minimum(samples.t[:, None] / space.inner_side, 1) ** 2
    return share * values + (1 - share) * cn.stop_gradient(values)


def _contracted(space: Space, samples: render.Samples) -> render.Samples:
    """With distances from 0 to 1, so that the far background counts no more than what is near."""
    reach = samples.t + space.inner_side
    return samples._replace(t=samples.t / reach, step=samples.step * space.inner_side / reach**2)


def update_grid(model: RadianceField, recipe: Recipe, steps: int, has_grid: bool) -> None:
    """A checkpoint has no grid, and one point often misses a cell's thin surface, so a resumed fit takes more."""
    # The grid's memory grows: space must clear quickly at first, and thin things must not drop out later.
    decay = max(0.8, 1 - FORGETTING * UPDATE_INTERVAL / max(steps, 1))
    for _ in range(32 if steps and not has_grid else 1):
        model.grid.update(model.density, recipe.threshold / model.space.step_size, decay=decay)
