"""A surface that can be rendered as a volume, as in NeuS, and the radiance field behind it."""

from __future__ import annotations

from typing import NamedTuple

import cupynn as cn
from cupynn import render
from cupynn.apps.nerf.model import RadianceField
from cupynn.apps.volume.layer import Layer, Parts, Shader
from cupynn.apps.volume.space import Space

DEEP = 7.0  # Blurs inside the surface, where a thousandth of the light is left. A sample there is opaque.


class Shaded(NamedTuple):
    picture: render.Picture
    slopes: cn.Array  # The length of the distance's gradient at each sample.


class Surface(Layer):
    """One field's first output is the signed distance. The other reads its outputs, the normal and the harmonics.

    The share of light that reaches the distance f from outside is sigmoid(f / blur).
    """

    FIELDS, SCALARS = ("distance", "colour"), ("log_blur",)

    def __init__(self, parts: Parts, space: Space, grid: render.OccupancyGrid) -> None:
        super().__init__(parts, space, grid, parts["distance"].n_output_dims + 3)

    @property
    def blur(self) -> cn.Array:
        return cn.exp(self.parts["log_blur"])

    def distance(self, positions: cn.Array, count: cn.Array | None = None) -> cn.Array:
        """No gradient reaches the field from this."""
        return self.parts["distance"](positions, count=count)[:, 0]

    def shade(self, samples: render.Samples, parts: Parts) -> Shaded:
        features, gradient = parts["distance"].value_and_grad(samples.positions, count=samples.count)
        slopes = lengths(gradient)
        normals = gradient / slopes[:, None]
        sharpness = cn.exp(-parts["log_blur"])
        approach = cn.maximum(-cn.sum(normals * samples.rays.directions[samples.ray_indices], axis=1), 0)
        height, fall = sharpness * features[:, 0], sharpness * approach * samples.step / 2
        before, after = cn.sigmoid(height + fall), cn.sigmoid(height - fall)
        alpha = cn.where(height < -DEEP, 1, (before - after) / (before + 1e-6))
        return Shaded(render.composite(samples, self.colours(parts, samples, features, normals), alpha=alpha), slopes)

    def shader(self) -> Shader:
        return lambda samples: self.shade(samples, self.parts).picture


class Background(RadianceField):
    """Its first cascade is the surface's cube, and it is seen only behind that, so it cannot paint the object."""

    PREFIX = "background."

    def start(self, rays: render.Rays) -> cn.Array:
        walls = 0.5 + cn.where(rays.directions < 0, -0.5, 0.5) * self.space.inner_side
        speeds = cn.where(rays.directions == 0, 1e-20, rays.directions) / lengths(rays.directions)[:, None]
        return cn.maximum(cn.min((walls - rays.origins) / speeds, axis=1), self.space.near)


def lengths(vectors: cn.Array) -> cn.Array:
    """They are never zero, so they have a derivative, and can divide."""
    return cn.sqrt(cn.sum(vectors * vectors, axis=1) + 1e-12)
