"""The snapshots of tiny-cuda-nn's own trainer: msgpack, with inference weights and perhaps optimizer state."""

from __future__ import annotations

import gzip
import io
import json
import zlib
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np

from cupynn.autodiff.ops.inplace import assign
from cupynn.common import checks
from cupynn.common.files import PathLike, replacing
from cupynn.fields.field import Field
from cupynn.runtime.device import Memory
from cupynn.training import settings
from cupynn.training.files.state import inference_parameters, overwrite
from cupynn.training.optimizers.adam import Adam
from cupynn.training.optimizers.custom import Custom
from cupynn.training.optimizers.nest import Nest
from cupynn.training.optimizers.novograd import Novograd
from cupynn.training.optimizers.quasi_newton import QuasiNewton
from cupynn.training.optimizers.sgd import SGD
from cupynn.training.optimizers.shampoo import Shampoo
from cupynn.training.optimizers.soap import SOAP
from cupynn.training.optimizers.update import Slot, Update
from cupynn.training.optimizers.wrappers import Average, Batched, Composite, ExponentialDecay
from cupynn.training.parts import Parts

_HALF, _FLOAT = np.dtype("<f2"), np.dtype("<f4")
_HALF_LOSS_SCALE = 128
_PARAMS_TYPES: dict[str, np.dtype] = {"__half": _HALF, "float": _FLOAT}
_RATE_KEYS = {Adam: "base_learning_rate", Novograd: "base_learning_rate", SGD: "learning_rate"}
_COUNTING = Adam, SGD, Novograd, Batched
_LAYER_MOMENTS, _GRADIENTS = "per_layer_second_moments", "averaged_gradients"
_MAX_BINARY_BYTES = 2**32 - 1
_GZIP = b"\x1f\x8b"
_MOST_OTHER_BYTES = 2**28  # Besides the weights and their state, as in a radiance field's cameras and occupancy.


def save(path: PathLike, parts: Parts, nest: Nest, with_optimizer: bool) -> None:
    import msgpack

    field = _only_field(parts, nest, with_optimizer)
    if 4 * field.n_params > _MAX_BINARY_BYTES:
        raise ValueError(f"msgpack cannot hold {field.n_params:,} parameters; use the field's own save")
    (weights,) = inference_parameters(parts, nest)
    snapshot = {
        "n_params": field.n_params,
        "params_type": "float",
        "params_binary": weights.numpy().astype(_FLOAT).tobytes(),
    }
    if with_optimizer:
        snapshot["optimizer"] = _Exporter(nest).export(nest.slots[0])
    with replacing(path) as partial:
        partial.write_bytes(msgpack.packb(snapshot))


def load(path: PathLike, parts: Parts, nest: Nest, with_optimizer: bool) -> None:
    """Reads and checks everything before it changes anything."""
    field, data = _only_field(parts, nest, with_optimizer=False), Path(path).read_bytes()
    importer = _Importer(nest)
    try:
        snapshot = _parse(_unpacked(data, _MOST_OTHER_BYTES + 64 * field.n_params))
        name = checks.optional(checks.one_of(*_PARAMS_TYPES))("params_type", snapshot.get("params_type"))
        weights = _values(snapshot, "params", field.n_params, _PARAMS_TYPES.get(name))
        if with_optimizer and "optimizer" in snapshot:
            importer.read_all(snapshot["optimizer"])
    except ValueError as error:
        raise ValueError(f"cannot load {path}: {error}") from None
    assign(field.params, weights)
    importer.apply()


def _only_field(parts: Parts, nest: Nest, with_optimizer: bool) -> Field:
    field, *others = parts.named.values()
    if others or not isinstance(field, Field):
        raise ValueError("a tiny-cuda-nn snapshot holds one field; for this model, use save and load")
    layers = field._model.network.layers if field._model.network else ()
    if any((layer.bias, layer.skip, layer.gain) != (None,) * 3 for layer in layers):
        raise ValueError(
            "a tiny-cuda-nn snapshot has no biases, skips or weight norm; for this field, use save and load"
        )
    for slot in nest.slots if with_optimizer else ():
        if isinstance(slot.optimizer, Shampoo | SOAP | Custom | QuasiNewton):
            name = type(slot.optimizer).__name__
            raise ValueError(f"a tiny-cuda-nn snapshot cannot hold {name}'s state; pass optimizer=False, or use save")
    return field


def _unpacked(data: bytes, most: int) -> bytes:
    """instant-ngp's .ingp files are compressed."""
    if not data.startswith(_GZIP):
        return data
    try:
        with gzip.open(io.BytesIO(data)) as file:
            data = file.read(most + 1)
    except (OSError, EOFError, zlib.error) as error:
        raise ValueError(f"it is cut off or damaged ({error})") from None
    if len(data) > most:
        raise ValueError(f"it unpacks to more than {most:,} bytes, so it holds a larger model, or a NeRF")
    return data


def _parse(data: bytes) -> dict[str, Any]:
    import msgpack

    if not data:
        raise ValueError("the file is empty")
    try:
        is_text = data.lstrip(b"\xef\xbb\xbf\xff\xfe\0 \t\r\n").startswith(b"{")
        snapshot = json.loads(data) if is_text else msgpack.unpackb(data)
    except (ValueError, TypeError, RecursionError, msgpack.UnpackException) as error:
        raise ValueError(f"it is cut off, or is not a tiny-cuda-nn snapshot ({str(error) or 'bad msgpack'})") from None
    if isinstance(snapshot, dict) and isinstance(snapshot.get("snapshot"), dict):  # instant-ngp's: a config around one.
        snapshot = snapshot["snapshot"]
        if str(snapshot.get("mode", "nerf" if "density_grid_binary" in snapshot else "")).lower() == "nerf":
            raise ValueError(
                "it is instant-ngp's snapshot of a NeRF, which has two networks; only one field can be loaded"
            )
    if not isinstance(snapshot, dict) or "params_binary" not in snapshot:
        raise ValueError("it is not a tiny-cuda-nn snapshot: it has no 'params_binary'")
    return snapshot


def _entry(node: Any, key: str) -> Any:
    if not isinstance(node, dict) or key not in node:
        raise ValueError(f"it lacks {key!r}")
    return node[key]


def _binary(node: Any, key: str) -> bytes:
    data = _entry(node, key)
    if isinstance(data, dict) and isinstance(data.get("bytes"), list):  # The form that it takes in JSON text.
        with suppress(TypeError, ValueError):
            data = bytes(data["bytes"])
    if not isinstance(data, bytes):
        raise checks.refusal(repr(key), "binary data", data)
    return data


def _values(node: Any, name: str, count: int, dtype: np.dtype | None) -> np.ndarray:
    """Without `dtype`, they are in tiny-cuda-nn's working precision, which their length gives away."""
    key = f"{name}_binary"
    data = _binary(node, key)
    if dtype is None:
        dtype = _FLOAT if len(data) == 4 * count else _HALF
    if len(data) != count * dtype.itemsize:
        raise ValueError(f"expected {count:,} values in {key!r}, but it has {len(data) / dtype.itemsize:,.10g}")
    values = np.frombuffer(data, dtype)
    if not np.isfinite(values).all():
        raise ValueError(f"{key!r} holds values that are not finite")
    return values


def _file_type(name: str) -> np.dtype | None:
    """Of a piece of state. None is the working precision."""
    return np.dtype("<u4") if name == "param_steps" else None if name.startswith("weights") else _FLOAT


def _n_matrices(update: Update[Any]) -> int:
    """tiny-cuda-nn's Novograd has second moments for these groups only. They come first."""
    return sum(group.kind == "network" for group in update.span.groups)


class _Translator:
    def __init__(self, nest: Nest) -> None:
        self.nest, self.clock = nest, nest.clock
        self.updates = {update.index: update for update in nest.walk() if update.state}

    def state(self, slot: Slot) -> dict[str, Memory]:
        return self.updates[slot.index].state if slot.index in self.updates else {}


class _Exporter(_Translator):
    """Writes what the usual, half-precision build of tiny-cuda-nn reads."""

    def __init__(self, nest: Nest) -> None:
        super().__init__(nest)
        self.applied = nest.applied_steps()

    def export(self, slot: Slot) -> dict[str, Any]:
        optimizer, schedule = slot.optimizer, self.clock.schedules[slot.index]
        node: dict[str, Any] = {}
        if isinstance(optimizer, _COUNTING):
            node["current_step"] = self.applied // schedule.period
        if type(optimizer) in _RATE_KEYS:
            node[_RATE_KEYS[type(optimizer)]] = self.clock.rate(slot.index, self.applied)
        if isinstance(optimizer, ExponentialDecay):
            # tiny-cuda-nn applies the decay that is due at the start of the next step by itself.
            before = self.applied - schedule.period
            node["learning_rate_factor"] = schedule.factor(before) if before >= 0 else 1.0
            node["learning_rate"] = self._undecayed(slot)
        if isinstance(optimizer, Composite):
            node["learning_rate_factor"] = self.clock.rate(slot.index, self.applied)
            node["base_learning_rates"] = [self._undecayed(child) for child in slot.children]
            node["nested"] = [self.export(child) for child in slot.children]
        elif slot.children:
            node["nested"] = self.export(slot.children[0])
        for name, memory in self.state(slot).items():
            node |= self._binaries(slot, name, self.clock.device.download(memory))
        return node

    def _undecayed(self, slot: Slot) -> float:
        return self.clock.schedules[slot.rated.index].factor(self.applied)

    def _binaries(self, slot: Slot, name: str, values: np.ndarray) -> dict[str, bytes]:
        binaries, dtype = {}, _file_type(name)
        with np.errstate(over="ignore"):
            if name == _LAYER_MOMENTS:
                values = values[: _n_matrices(self.updates[slot.index])]
            if name == _GRADIENTS:
                values = values * _HALF_LOSS_SCALE
                binaries[f"{name}_half_binary"] = values.astype(_HALF).tobytes()
            return {f"{name}_binary": values.astype(_HALF if dtype is None else dtype).tobytes(), **binaries}


class _Importer(_Translator):
    """What it has not read becomes zero. The learning rates stay those of the trainer's own optimizer."""

    def __init__(self, nest: Nest) -> None:
        super().__init__(nest)
        self.applied: int | None = None
        self.values: dict[tuple[int, str], np.ndarray] = {}

    def read_all(self, node: Any) -> None:
        try:
            self._read(self.nest.slots[0], node)
        except ValueError as error:
            name = type(self.nest.slots[0].optimizer).__name__
            raise ValueError(
                f"its optimizer does not fit this trainer's {name}: {error}; optimizer=False loads the weights alone"
            ) from None

    def _read(self, slot: Slot, node: Any) -> None:
        optimizer, period = slot.optimizer, self.clock.schedules[slot.index].period
        if isinstance(optimizer, Shampoo):
            raise ValueError("snapshots never hold Shampoo's state")
        if isinstance(optimizer, _COUNTING) and self.applied is None:
            self.applied = settings.count("current_step", _entry(node, "current_step")) * period
        if type(optimizer) in _RATE_KEYS:
            _entry(node, _RATE_KEYS[type(optimizer)])
        if slot.children:
            nested = _entry(node, "nested") if isinstance(optimizer, Composite) else [_entry(node, "nested")]
            if not isinstance(nested, list) or len(nested) != len(slot.children):
                raise checks.refusal("'nested'", f"a list of {len(slot.children)} optimizers", nested)
            for child, child_node in zip(slot.children, nested, strict=True):
                self._read(child, child_node)
        count = (self.applied or 0) // period
        for name, memory in self.state(slot).items():
            if (values := self._state(slot, node, name, memory.size, count)) is not None:
                self.values[slot.index, name] = values

    def _state(self, slot: Slot, node: Any, name: str, size: int, count: int) -> np.ndarray | None:
        optimizer = slot.optimizer
        if name == "param_steps" and "param_steps_binary" not in node:
            return None
        if name == _LAYER_MOMENTS:
            n_matrices = _n_matrices(self.updates[slot.index])
            return np.pad(_values(node, name, n_matrices, _FLOAT), (0, size - n_matrices))
        if isinstance(optimizer, Average) and name == "weights_average":  # Theirs is off by the initial weights.
            samples = _values(node, "weights_samples", size * optimizer.n_samples, None).reshape(-1, size)
            return samples.sum(axis=0, dtype=np.float64) / max(min(count, optimizer.n_samples), 1)
        if name == _GRADIENTS:
            if count % optimizer.batch_size_multiplier == 0:  # Theirs is cleared only when the next batch begins.
                return None
            is_half = len(_binary(node, f"{name}_half_binary")) < 4 * size
            return _values(node, name, size, _FLOAT) / (_HALF_LOSS_SCALE if is_half else 1)
        return _values(node, name, size, _file_type(name))

    def apply(self) -> None:
        for index, update in self.updates.items():
            for name, memory in update.state.items():
                values = self.values.get((index, name))
                overwrite(self.clock.device, memory, np.zeros(memory.shape, memory.dtype) if values is None else values)
        self.clock.set(self.applied or 0, 0)
