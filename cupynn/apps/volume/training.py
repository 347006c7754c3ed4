"""A fit's steps: the rays that fill a batch, the loss on their colours, and the learning rate."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import cupynn as cn
from cupynn import render
from cupynn.apps.volume.layer import Layer, Parts
from cupynn.apps.volume.space import Space

FEWEST_RAYS = 16
LAST_RATE, HELD_SHARE = 1e-4, 0.5  # The rate falls after that share of the fit.
HUBER = 0.1  # The loss grows only linearly with an error above this.
UPDATE_INTERVAL = 16  # Steps, for each of the occupancy grid's first three cascades.

PhotosIn = Callable[[Space], render.Photos]


@dataclass(frozen=True)
class Recipe:
    steps: int
    rate: float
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
    coarsest: int = 16  # The hash grid's resolution across the last cascade.
    network_share: float = 1.0  # Of the rate, which the tables get whole.
    warm_steps: int = 1  # Over which the rate first rises.

    def hash_grid(self, space: Space, **options: Any) -> cn.HashGrid:
        return cn.HashGrid(
            n_levels=self.levels,
            n_features_per_level=self.level_features,
            log2_hashmap_size=self.log2_table_size,
            base_resolution=self.coarsest,
            max_resolution=round(self.finest / space.inner_side),
            **options,
        )

    def colour_field(self, n_other_inputs: int, device: Any) -> cn.Field:
        network = cn.MLP(self.neurons, self.colour_layers, output_activation="Sigmoid")
        return cn.Field(n_other_inputs + self.harmonics**2, 3, None, network, device=device)


class Traced(NamedTuple):
    """Of R rays, as in a `Picture`."""

    colours: cn.Array
    opacity: cn.Array
    complete: cn.Array
    load: cn.Array  # That of the fullest buffer.
    penalty: Any  # Added to each ray's loss.


class Training(ABC):
    def __init__(self, layers: Sequence[Layer], photos: render.Photos, recipe: Recipe) -> None:
        self.layers, self.photos, self.recipe = layers, photos, recipe
        self.most_rays = max(round(recipe.rays * recipe.batch_size), FEWEST_RAYS)
        # It stays on the device, where each step scales it so that the next one's samples fill the batch.
        self.n_rays = cn.full((1,), float(FEWEST_RAYS), device=layers[0].device)
        optimizer = cn.Adam(
            recipe.rate, beta2=0.99, epsilon=1e-15, l2_reg=0, non_matrix_learning_rate_factor=1 / recipe.network_share
        )
        model = {layer.PREFIX + name: part for layer in layers for name, part in layer.parts.items()}
        # The model does not need float32, and compiling for the comparison would take longer than a short fit.
        self.trainer = cn.Trainer(model, self._loss, optimizer, widen=False)
        self.has_grid, self._next_update, self._coarseness = False, 0, 1.0

    @abstractmethod
    def trace(self, parts: list[Parts], rays: render.Rays, alpha: cn.Array, coarseness: cn.Array) -> Traced:
        """With each layer's parts, and the photographs' alpha. Steps may be `coarseness` times longer than usual."""

    @abstractmethod
    def update(self, share: float) -> None:
        """What is done only every few steps, such as updating the occupancy grids."""

    def _loss(self, model: Parts, coarseness: cn.Array) -> cn.Array:
        # A field can match a changing background only by being empty where the photographs are, and opaque elsewhere.
        background = cn.random.uniform(size=(self.most_rays, 3), device=self.n_rays.device)
        rays, colours, alpha = self.photos._sample(self.most_rays, self.n_rays)
        parts = [{name: model[layer.PREFIX + name] for name in layer.parts} for layer in self.layers]
        traced = self.trace(parts, rays, alpha, coarseness)
        self.n_rays[...] = cn.clip(self.n_rays / traced.load, FEWEST_RAYS, self.most_rays)
        error = abs(traced.colours - colours + (alpha - traced.opacity) * background)
        losses = cn.where(error < HUBER, error**2, HUBER * (2 * error - HUBER)) + traced.penalty
        return cn.sum(traced.complete * losses) / (3 * cn.maximum(cn.sum(traced.complete.astype("float32")), 1))

    def schedule(self, share: float) -> tuple[float]:
        """Prepares a step, and returns its arguments."""
        recipe, steps = self.recipe, self.trainer.steps
        if steps >= self._next_update:
            self._coarseness = recipe.coarseness ** max(0.0, 1 - steps / recipe.coarse_steps)
            fall = max(0.0, share - HELD_SHARE) / (1 - HELD_SHARE)
            rate = LAST_RATE + (recipe.rate - LAST_RATE) * (1 + math.cos(math.pi * fall)) / 2
            self.trainer.learning_rate = rate * recipe.network_share * min(1, (steps + 1) / recipe.warm_steps)
            self.update(share)
            self.has_grid = True
            most = UPDATE_INTERVAL * min(self.layers[-1].space.levels, 3)
            self._next_update = steps + min(max(steps // 8, 4), most)
        return (float(self._coarseness),)
