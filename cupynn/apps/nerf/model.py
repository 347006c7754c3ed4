"""A radiance field."""

from __future__ import annotations

import cupynn as cn
from cupynn import render
from cupynn.apps.nerf.merging import merged
from cupynn.apps.volume.layer import Layer, Parts, Shader
from cupynn.apps.volume.space import Space

_LARGEST_EXPONENT = 15.0  # Of a density. One step of that is opaque, and more could overflow.


class RadianceField(Layer):
    """One field's first output is the density's logarithm. The other reads its outputs and a direction's harmonics."""

    FIELDS = "density", "colour"

    def __init__(self, parts: Parts, space: Space, grid: render.OccupancyGrid) -> None:
        field = parts["density"]
        super().__init__(parts, space, grid, field.n_output_dims)
        # A network's outputs are padded to 16, so one with a single output has the same parameters, and writes less.
        self._probe = cn.Field._from_config(field._config() | {"n_output_dims": 1}, self.device, field.params)

    def density(self, positions: cn.Array, count: cn.Array | None = None) -> cn.Array:
        """No gradient reaches the fields from this."""
        return self._activated(self._probe(positions, self.parts["density"].params, count=count)[:, 0])

    def _activated(self, logarithm: cn.Array) -> cn.Array:
        return cn.exp(cn.minimum(logarithm, _LARGEST_EXPONENT)) / self.space.inner_side

    def shade(self, samples: render.Samples, parts: Parts) -> tuple[cn.Array, cn.Array]:
        """Each sample's density and colour."""
        features = parts["density"](samples.positions, count=samples.count)
        colours = self.colours(parts, samples, features)
        return self._activated(features[:, 0]), colours

    def shader(self) -> Shader:
        field = merged(self.parts["density"], self.parts["colour"], self.harmonics)

        def shade(samples: render.Samples) -> render.Picture:
            directions = ((samples.rays.directions + 1) / 2)[samples.ray_indices]
            outputs = field(cn.concat([samples.positions, directions], axis=1), count=samples.count)
            return render.composite(samples, cn.sigmoid(outputs[:, :3]), density=self._activated(outputs[:, 3]))

        return shade
