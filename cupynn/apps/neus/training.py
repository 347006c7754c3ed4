"""The model and the steps of a surface's fit."""

from __future__ import annotations

import math
import warnings
from dataclasses import replace

import numpy as np

import cupynn as cn
from cupynn import render
from cupynn.apps.nerf import training as nerf
from cupynn.apps.neus.model import DEEP, Background, Surface, lengths
from cupynn.apps.scene.framing import Framing
from cupynn.apps.volume.layer import Layer, Parts
from cupynn.apps.volume.space import Space
from cupynn.apps.volume.training import PhotosIn, Recipe, Traced, Training
from cupynn.runtime.device import Device

# At the tables' rate, the network's first step would move the surface by as much as the sphere's radius.
GPU_RECIPE = replace(nerf.GPU_RECIPE, steps=20_000, rate=1e-2, network_share=0.25, warm_steps=300, marched=4, rays=0.25)
CPU_RECIPE = replace(
    nerf.CPU_RECIPE, steps=400, rate=1e-2, network_share=0.5, warm_steps=80, coarsest=8, batch_size=2**12 + 2**11
)

FEATURES = 13  # With the normal, they fill 16 of the colour field's inputs.
RADIUS, LEAST_RADIUS, ROOM_RADIUS = 0.3, 0.1, 0.45  # Of the sphere at the start.
CLEARANCE = 0.05  # Between that and a camera.
TABLE_WEIGHT = 0.1
FIRST_BLUR = 0.025
LEAST_BLUR = 0.1  # In cells of the finest level in use. A sharp surface could no longer grow what it still lacks.
STEP = 1.0  # In blurs.
FIRST_LEVELS, GROWING_SHARE = 2, 0.1  # The other levels fade in over that share of the fit.
EIKONAL = 0.001  # The weight of that loss at the samples, and again at random points.
OUTLINE = 0.01  # The weight of the cross-entropy of the opacity.
RANDOM_POINTS = 1 / 32  # Of a batch.
LEAST_CASCADES = 3  # Of a background.


class SurfaceTraining(Training):
    def __init__(self, framing: Framing, recipe: Recipe, photos_in: PhotosIn) -> None:
        space = nerf.space_of(replace(framing, levels=1, transparent=True), recipe)
        photos = photos_in(space)
        device = photos.cameras.poses.device
        self.surface = Surface(_new_parts(space, recipe, photos.cameras), space, space.grid(recipe.cells, device))
        self._cell_middles = cn.asarray(
            (np.indices((recipe.cells,) * 3).reshape(3, -1).T.copy() + 0.5) / recipe.cells, "float32", device
        )
        self._far_recipe = _background_recipe(recipe)
        is_alone = framing.transparent and framing.levels == 1
        self.background = None if is_alone else _new_background(framing, self._far_recipe, device)
        layers: list[Layer] = [self.surface, self.background] if self.background else [self.surface]
        super().__init__(layers, photos, recipe)

    def trace(self, parts: list[Parts], rays: render.Rays, alpha: cn.Array, coarseness: cn.Array) -> Traced:
        samples = self.samples(rays)
        picture, slopes = self.surface.shade(samples, parts[0])
        anywhere = cn.random.uniform(size=(math.ceil(RANDOM_POINTS * len(slopes)), 3), device=slopes.device)
        eikonal = cn.sum(cn.where(samples.used, (slopes - 1) ** 2, 0)) / cn.maximum(samples.count, 1).astype("float32")
        eikonal = eikonal + cn.mean((lengths(parts[0]["distance"].value_and_grad(anywhere)[1]) - 1) ** 2)
        near = Traced(picture.values, picture.opacity, picture.complete, samples.load, EIKONAL * eikonal)
        if self.background:
            return self._with_background(self.background, parts[1], near, rays, coarseness)
        return near._replace(penalty=near.penalty + OUTLINE * _cross_entropy(picture.opacity, alpha))

    def samples(self, rays: render.Rays) -> render.Samples:
        """Each ray's end at the first that is opaque. While the surface is blurred, long steps are enough."""
        surface, recipe = self.surface, self.recipe
        step_size = cn.maximum(STEP * surface.blur, surface.space.step_size)
        marched = surface.march(rays, step_size, round(recipe.marched * recipe.batch_size))
        is_deep = surface.distance(marched.positions, marched.count) < -DEEP * surface.blur
        return render.visible(marched, recipe.batch_size, alpha=is_deep.astype("float32"))

    def _with_background(
        self, background: Background, parts: Parts, near: Traced, rays: render.Rays, coarseness: cn.Array
    ) -> Traced:
        light = 1 - near.opacity
        is_lit = near.complete & (light > self.recipe.stop)
        origins = (rays.origins - 0.5) * background.space.inner_side + 0.5
        far = nerf.trace(background, parts, render.Rays(origins, rays.directions, is_lit), coarseness, self._far_recipe)
        return Traced(
            near.colours + light * far.colours,
            near.opacity + light * far.opacity,
            near.complete & (far.complete | ~is_lit),
            cn.maximum(near.load, far.load),
            near.penalty + cn.stop_gradient(light) * far.penalty,
        )

    def update(self, share: float) -> None:
        self._add_levels(share)
        surface = self.surface
        distances = abs(surface.distance(self._cell_middles)).reshape(surface.grid.occupied.shape)
        # A little over half of a cell's diagonal, since the slope is only about 1. The nearest cells stay in any case,
        # so that a surface which has vanished can grow again.
        surface.grid.occupied[...] = distances < cn.min(distances) + 1 / self.recipe.cells + DEEP * surface.blur
        if self.background:
            nerf.update_grid(self.background, self._far_recipe, self.trainer.steps, self.has_grid)

    def _add_levels(self, share: float) -> None:
        """A fit that is resumed with more time keeps the levels that it has."""
        field, log_blur, levels = self.surface.parts["distance"], self.surface.parts["log_blur"], self.recipe.levels
        wanted = FIRST_LEVELS + (levels - FIRST_LEVELS) * share / GROWING_SHARE
        field.max_level = min(max(field.max_level, wanted), levels)
        resolution = np.interp(field.max_level, (1, levels), np.log([self.recipe.coarsest, self.recipe.finest]))
        log_blur[...] = cn.maximum(log_blur, math.log(LEAST_BLUR) - float(resolution))


def _cross_entropy(opacity: cn.Array, alpha: cn.Array) -> cn.Array:
    """Unlike the colour's loss, it still pulls where a ray is nearly opaque, and so it opens holes."""
    return -alpha * cn.log(opacity + 1e-3) - (1 - alpha) * cn.log(1 - opacity + 1e-3)


def _sphere(cameras: render.Cameras) -> tuple[float, bool]:
    """Its radius, and whether it is inside out, as a room is. A camera in the solid could not see its way out."""
    distances = np.linalg.norm(cameras.poses.numpy()[:, :3, 3] - 0.5, axis=1)
    if distances.max() < ROOM_RADIUS - CLEARANCE:
        return ROOM_RADIUS, True
    if distances.min() < LEAST_RADIUS + CLEARANCE:
        warnings.warn(
            "some cameras stand in the middle of what the others look at, so the surface may come out wrong there; "
            "`cupynn fit nerf` suits such a scene better",
            stacklevel=6,
        )
    return float(np.clip(distances.min() - CLEARANCE, LEAST_RADIUS, RADIUS)), False


def _new_parts(space: Space, recipe: Recipe, cameras: render.Cameras) -> Parts:
    (radius, inside_out), device = _sphere(cameras), cameras.poses.device
    network = cn.MLP(
        recipe.neurons, 1, cn.Softplus(100), bias=True, init="sphere", sphere_radius=radius, inside_out=inside_out
    )
    distance = cn.Field(3, FEATURES, recipe.hash_grid(space, include_input=True), network, device=device)
    distance.max_level = FIRST_LEVELS
    # The sphere's network ignores the tables, which would then learn slowly. They start near zero, so it may read them.
    shape = recipe.neurons, recipe.levels * recipe.level_features
    weights = np.random.default_rng(0).normal(0, TABLE_WEIGHT, shape)
    distance.views()["layer0.weight"][:, : shape[1]] = cn.asarray(weights, "float32", device)
    log_blur = cn.full((1,), math.log(FIRST_BLUR), device=device)
    return {"distance": distance, "colour": recipe.colour_field(FEATURES + 3, device), "log_blur": log_blur}


def _background_recipe(recipe: Recipe) -> Recipe:
    """It need only explain the pixels beside the object, and must leave most of a step's time to that."""
    return replace(
        recipe,
        batch_size=recipe.batch_size // 2,
        finest=recipe.finest // 8,
        log2_table_size=recipe.log2_table_size - 1,
        cells=recipe.cells // 2,
        steps_across=recipe.steps_across // 4,
    )


def _new_background(framing: Framing, recipe: Recipe, device: Device) -> Background:
    space = nerf.space_of(replace(framing, levels=max(framing.levels, LEAST_CASCADES), transparent=False), recipe)
    return Background(nerf.new_parts(space, recipe, device), space, space.grid(recipe.cells, device))
