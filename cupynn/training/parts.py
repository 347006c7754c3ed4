"""The fields and arrays that a model is made of."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import numpy as np

from cupynn.autodiff import Array
from cupynn.common import trees
from cupynn.fields import widening
from cupynn.fields.field import Field
from cupynn.fields.spec.views import blocks, padding
from cupynn.runtime.device import Device, Gpu, Memory
from cupynn.training.optimizers.spans import Group, field_groups

Part = Field | Array


def parameters_of(part: Part) -> Array:
    return part.params if isinstance(part, Field) else part


def with_parameters(part: Part, parameters: Array) -> Part:
    return part._bound(parameters) if isinstance(part, Field) else parameters


class Parts:
    """A model is a field, an array, or dicts, lists and tuples of them. A part that appears twice is trained once."""

    def __init__(self, model: Any) -> None:
        self.model = model
        self.named: dict[str, Part] = {}
        self._leaves, self._layout = trees.flatten(model)
        for path, part in zip(trees.paths(self._layout), self._leaves, strict=True):
            self._note(path or "params", part)
        if not self.named:
            raise ValueError("the model has no parameters to train")
        self.arrays = [parameters_of(part) for part in self.named.values()]
        self.device: Device = self.arrays[0].device
        for name, array in zip(self.named, self.arrays, strict=True):
            self._check(name, array)
            array._is_parameter = True
        self._check_apart()
        self.fields = {name: part for name, part in self.named.items() if isinstance(part, Field)}
        self.deterministic = any(field.deterministic for field in self.fields.values())

    def _note(self, name: str, part: Any) -> None:
        if not isinstance(part, Field | Array):
            raise TypeError(
                f"a model is made of cupynn fields and arrays, but {name} is a {type(part).__name__}; "
                "cupynn.asarray makes an array"
            )
        if not any(part is known for known in self.named.values()):
            if name in self.named:
                raise ValueError(f"two parts of the model are called {name!r}")
            self.named[name] = part

    def _check(self, name: str, array: Array) -> None:
        if array.device is not self.device:
            raise ValueError(f"a model must be on one device, but {name} is on {array.device} and not on {self.device}")
        if array.dtype not in (np.float32, np.float64):
            raise TypeError(f"parameters must be float32 or float64, but {name} is {array.dtype}")
        flags = array.memory.flags
        if not (flags.c_contiguous and getattr(flags, "writeable", True)):
            raise ValueError(f"parameters are updated in place, so {name} must be contiguous and writable; pass a copy")

    def _check_apart(self) -> None:
        extents = sorted(
            (self._address(array.memory), array.memory.nbytes, name)
            for name, array in zip(self.named, self.arrays, strict=True)
            if array.size
        )
        for (start, size, name), (next_start, _, next_name) in pairwise(extents):
            if next_start < start + size:
                raise ValueError(f"the model's {name} and {next_name} share memory, which would be updated twice")

    def _address(self, memory: Memory) -> int:
        return self.device.address(memory) if isinstance(self.device, Gpu) else memory.ctypes.data

    def rounding(self) -> dict[str, Field]:
        """The fields that compute in 16 bits."""
        is_gpu = isinstance(self.device, Gpu)
        return {name: field for name, field in self.fields.items() if is_gpu and widening.rounds(field._model)}

    def flat(self) -> dict[str, tuple[Memory, tuple[Group, ...]]]:
        return {
            name: (
                array.memory.reshape(-1),
                field_groups(part._model)
                if isinstance(part, Field)
                else (Group("array", 0, array.size, shape=array.shape),),
            )
            for (name, part), array in zip(self.named.items(), self.arrays, strict=True)
        }

    def block_sizes(self) -> dict[str, int]:
        """By their full names, in order. Each of a field's reaches to the next."""
        sizes = {}
        for name, part in self.named.items():
            if not isinstance(part, Field):
                sizes[name] = part.size
                continue
            prefix = "" if part is self.model else f"{name}."
            names = [prefix + key for key, block in blocks(part._model).items() if all(block.shape)]
            sizes |= {key: group.end - group.begin for key, group in zip(names, field_groups(part._model), strict=True)}
        return sizes

    def padding(self) -> np.ndarray:
        """For each of all the parameters, whether it only pads a field's matrix."""
        parts = self.named.values()
        return np.concatenate([padding(p._model) if isinstance(p, Field) else np.zeros(p.size, bool) for p in parts])

    def bound(self, arrays: Sequence[Array]) -> Any:
        """The model, with `arrays` in place of its own."""
        parts = {
            id(part): with_parameters(part, array) for part, array in zip(self.named.values(), arrays, strict=True)
        }
        return trees.unflatten(self._layout, [parts[id(part)] for part in self._leaves])
