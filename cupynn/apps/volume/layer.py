"""The parts of a scene's model, which are drawn one in front of another, and their file."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import asdict
from typing import Any, ClassVar

import numpy as np

import cupynn as cn
from cupynn import render
from cupynn.apps.volume.space import Space, checked_space
from cupynn.common.files import PathLike
from cupynn.fields import files
from cupynn.runtime.device import Device

Parts = dict[str, Any]  # Fields, and arrays of one value, by name.
Shader = Callable[[render.Samples], render.Picture]

RADIANCE = "radiance.safetensors"
_FORMAT, _VERSION = "radiance field", 1


class Layer(ABC):
    """It has a `colour` field, whose last inputs are a direction's harmonics."""

    PREFIX: ClassVar[str] = ""  # Of its names in a file.
    FIELDS: ClassVar[tuple[str, ...]]
    SCALARS: ClassVar[tuple[str, ...]] = ()

    def __init__(self, parts: Parts, space: Space, grid: render.OccupancyGrid, n_other_inputs: int) -> None:
        self.parts, self.space, self.grid = parts, space, grid
        self.device: Device = parts["colour"].device
        self.harmonics = cn.SphericalHarmonics(math.isqrt(parts["colour"].n_input_dims - n_other_inputs))
        self._encode = cn.Field(3, None, self.harmonics, device=self.device)

    @abstractmethod
    def shader(self) -> Shader:
        """For drawing the layer as it is now."""

    def start(self, rays: render.Rays) -> Any:
        """The distance from which each ray is sampled."""
        return self.space.near

    def march(self, rays: render.Rays, step_size: Any, capacity: int, **options: Any) -> render.Samples:
        options["near"] = options["near"] if "near" in options else self.start(rays)
        return render.march(rays, self.grid, step_size, capacity, growth=self.space.growth, **options)

    def encoded(self, directions: cn.Array) -> cn.Array:
        return self._encode((directions + 1) / 2)

    def colours(self, parts: Parts, samples: render.Samples, *inputs: cn.Array) -> cn.Array:
        harmonics = self.encoded(samples.rays.directions)[samples.ray_indices]  # Once for each ray.
        return parts["colour"](cn.concat([*inputs, harmonics], axis=1), count=samples.count)


def save(path: PathLike, layers: Sequence[Layer], metadata: dict[str, Any]) -> None:
    header: dict[str, Any] = {"metadata": metadata}
    tensors: dict[str, np.ndarray] = {}
    for layer in layers:
        parts, occupied = layer.parts, layer.grid.occupied.numpy()
        entries = {name: parts[name]._config() for name in layer.FIELDS}
        entries |= {"space": asdict(layer.space), "resolution": occupied.shape[1]}
        entries["max_level"] = parts[layer.FIELDS[0]].max_level
        arrays = {name: parts[name].params.numpy() for name in layer.FIELDS} | {"occupied": np.packbits(occupied)}
        arrays |= {name: parts[name].numpy() for name in layer.SCALARS}
        header |= {layer.PREFIX + name: entry for name, entry in entries.items()}
        tensors |= {layer.PREFIX + name: array for name, array in arrays.items()}
    files.write(path, _FORMAT, _VERSION, header, tensors)


def load(path: PathLike, kinds: Sequence[Any], device: Device) -> tuple[list[Layer], dict[str, Any]]:
    """The layers of those kinds that the file has, and its metadata."""
    with files.reading(path, _FORMAT, _VERSION) as contents:
        present = [kind for kind in kinds if kind.PREFIX + kind.FIELDS[0] in contents.header]
        return [_read(contents, kind, device) for kind in present or kinds[:1]], contents.entry("metadata", dict)


def _read(contents: files.Contents, kind: Any, device: Device) -> Layer:
    prefix = kind.PREFIX
    parts: Parts = {name: cn.Field._unplaced(contents.entry(prefix + name)) for name in kind.FIELDS}
    for name, field in parts.items():
        field._adopt(device, contents.tensor(prefix + name, (field.n_params,), field._dtype))
    parts[kind.FIELDS[0]].max_level = contents.header.get(prefix + "max_level")
    for name in kind.SCALARS:
        parts[name] = cn.asarray(contents.tensor(prefix + name, (1,), np.float32), device=device)
    space = checked_space(contents.entry(prefix + "space", dict))
    grid = space.grid(contents.entry(prefix + "resolution", int), device)
    shape, cells = grid.occupied.shape, grid.occupied.size
    bits = np.unpackbits(contents.tensor(prefix + "occupied", ((cells + 7) // 8,), np.uint8), count=cells)
    grid.occupied[...] = cn.asarray(bits.reshape(shape).astype(bool), device=device)
    return kind(parts, space, grid)
