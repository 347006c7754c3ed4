"""A radiance field, its place in the world, and its file."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from typing import Any

import numpy as np

import cupynn as cn
from cupynn import render
from cupynn.apps.scene.frames import Frame
from cupynn.common import checks
from cupynn.common.files import PathLike
from cupynn.fields import files
from cupynn.render.occupancy import MOST_LEVELS
from cupynn.runtime.device import Device

Fields = dict[str, cn.Field]  # "density" and "colour".

_FORMAT, _VERSION = "radiance field", 1
_LARGEST_EXPONENT = 15.0  # Of a density. One step of that is opaque, and more could overflow.


@dataclass(frozen=True)
class Space:
    """The fields read the unit cube, which is the last cascade. Cameras are moved into it, and lengths are its own."""

    centre: tuple[float, ...]  # In the world.
    side: float  # Of the last cascade, in the world's units.
    levels: int
    steps_across: float  # The diagonal of the first cascade.
    growth: float

    @property
    def inner_side(self) -> float:
        return 2.0 ** (1 - self.levels)

    @property
    def step_size(self) -> float:
        return self.inner_side * math.sqrt(3) / self.steps_across

    @property
    def near(self) -> float:
        """Only one camera sees what is just before it, and would paint its own picture there."""
        return self.inner_side / 10

    def grid(self, resolution: int, device: Device, cameras: render.Cameras | None = None) -> render.OccupancyGrid:
        bounds = 0.5 - self.inner_side / 2, 0.5 + self.inner_side / 2
        return render.OccupancyGrid(bounds, resolution, self.levels, cameras=cameras, device=device)

    def cameras(self, frames: Sequence[Frame], device: Device) -> render.Cameras:
        poses, sizes = np.array([frame.pose for frame in frames]), np.array([frame.size for frame in frames])
        poses[:, :, 3] = (poses[:, :, 3] - self.centre) / self.side + 0.5
        focal, centre = (sizes * [getattr(frame, name) for frame in frames] for name in ("focal", "centre"))
        distortion, fisheye = [frame.distortion for frame in frames], [frame.fisheye for frame in frames]
        return render.Cameras(poses, sizes, focal, centre, distortion, fisheye, device=device)


class RadianceField:
    """One field's first output is the density's logarithm. The other reads its outputs and a direction's harmonics."""

    def __init__(self, fields: Fields, space: Space, grid: render.OccupancyGrid) -> None:
        self.fields, self.space, self.grid = fields, space, grid
        field = fields["density"]
        self.device = field.device
        self.harmonics = cn.SphericalHarmonics(math.isqrt(fields["colour"].n_input_dims - field.n_output_dims))
        self._encode = cn.Field(3, None, self.harmonics, device=field.device)
        # A network's outputs are padded to 16, so one with a single output has the same parameters, and writes less.
        self._probe = cn.Field._from_config(field._config() | {"n_output_dims": 1}, field.device, field.params)

    def density(self, positions: cn.Array, count: cn.Array | None = None) -> cn.Array:
        """No gradient reaches the fields from this."""
        return self.activated(self._probe(positions, self.fields["density"].params, count=count)[:, 0])

    def activated(self, logarithm: cn.Array) -> cn.Array:
        return cn.exp(cn.minimum(logarithm, _LARGEST_EXPONENT)) / self.space.inner_side

    def shade(self, samples: render.Samples, fields: Fields) -> tuple[cn.Array, cn.Array]:
        """Each sample's density and colour."""
        features = fields["density"](samples.positions, count=samples.count)
        harmonics = self._encode((samples.rays.directions + 1) / 2)[samples.ray_indices]  # Once for each ray.
        colours = fields["colour"](cn.concat([features, harmonics], axis=1), count=samples.count)
        return self.activated(features[:, 0]), colours

    def march(self, rays: render.Rays, step_size: Any, capacity: int, **options: Any) -> render.Samples:
        options = {"near": self.space.near} | options
        return render.march(rays, self.grid, step_size, capacity, growth=self.space.growth, **options)

    def save(self, path: PathLike, metadata: dict[str, Any]) -> None:
        header = {name: field._config() for name, field in self.fields.items()}
        header |= {"space": asdict(self.space), "metadata": metadata}
        tensors = {name: field.params.numpy() for name, field in self.fields.items()}
        tensors["occupied"] = np.packbits(self.grid.occupied.numpy())
        files.write(path, _FORMAT, _VERSION, header | {"resolution": self.grid.occupied.shape[1]}, tensors)


def load(path: PathLike, device: Device) -> tuple[RadianceField, dict[str, Any]]:
    """The model and its metadata."""
    with files.reading(path, _FORMAT, _VERSION) as contents:
        fields = {name: cn.Field._unplaced(contents.entry(name)) for name in ("density", "colour")}
        for name, field in fields.items():
            field._adopt(device, contents.tensor(name, (field.n_params,), field._dtype))
        space = _checked_space(contents.entry("space", dict))
        grid = space.grid(contents.entry("resolution", int), device)
        shape, cells = grid.occupied.shape, grid.occupied.size
        bits = np.unpackbits(contents.tensor("occupied", ((cells + 7) // 8,), np.uint8), count=cells)
        grid.occupied[...] = cn.asarray(bits.reshape(shape).astype(bool), device=device)
        return RadianceField(fields, space, grid), contents.entry("metadata", dict)


def _checked_space(entries: dict[str, Any]) -> Space:
    centre = entries.get("centre")
    if not isinstance(centre, list) or len(centre) != 3:
        raise checks.refusal("its centre", "three numbers", centre)
    side, steps_across = (checks.positive(f"its {key}", entries.get(key)) for key in ("side", "steps_across"))
    levels, growth = (
        checks.integer(1, MOST_LEVELS)("its levels", entries.get("levels")),
        checks.real("its growth", entries.get("growth")),
    )
    return Space(tuple(checks.real("its centre", each) for each in centre), side, levels, steps_across, growth)
