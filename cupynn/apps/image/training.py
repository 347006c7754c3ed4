"""The model, the loss and the optimizer of an image fit."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

import cupynn as cn
from cupynn.apps.image.picture import Picture
from cupynn.apps.lattice import Lattice
from cupynn.runtime.device import Device
from cupynn.training.optimizers.base import Optimizer

Comparison = Callable[[cn.Array, cn.Array], cn.Array]  # Of a prediction with its target.
Model = tuple[cn.Field, Comparison, Optimizer]


@dataclass(frozen=True)
class Recipe:
    steps: int
    batch_size: int
    levels: int
    log2_table_size: int  # At most.
    neurons: int


GPU_RECIPE = Recipe(steps=2000, batch_size=2**18, levels=16, log2_table_size=20, neurons=64)
CPU_RECIPE = Recipe(steps=800, batch_size=2**13, levels=6, log2_table_size=18, neurons=32)


def default_model(picture: Picture, recipe: Recipe, device: Device) -> Model:
    """A grid whose finest level is finer than the pixels, since its vertices do not fall on their centres."""
    height, width, channels = picture.pixels.shape
    encoding = cn.HashGrid(
        n_levels=recipe.levels, max_resolution=max(2 * height, 2 * width, 32), log2_hashmap_size=recipe.log2_table_size
    )
    field = cn.Field(2, channels, encoding, cn.MLP(recipe.neurons, 2, "ReLU"), device=device)
    optimizer = cn.Adam(cn.CosineDecay(1e-2, 1e-4, recipe.steps), beta2=0.99, epsilon=1e-15, l2_reg=1e-6)
    return field, cn.losses.l2, optimizer


class ImageLoss:
    """Draws new positions on the device at each call, and compares the field with the bilinear picture there."""

    def __init__(self, picture: Picture, comparison: Comparison, batch_size: int, device: Device) -> None:
        self._pixels, self._white = Lattice(picture.pixels, device, centred=True), picture.white
        self._comparison, self._batch_size = comparison, batch_size

    def __call__(self, field: cn.Field) -> cn.Array:
        positions = cn.random.uniform(size=(self._batch_size, 2), dtype=np.float32, device=field.device)
        return self._comparison(field(positions), self._pixels.at([positions[:, 1:], positions[:, :1]]) / self._white)
