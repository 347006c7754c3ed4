"""Checkpoints: everything that a run needs to go on exactly. docs/formats.md describes the file."""

from __future__ import annotations

import dataclasses
import json
import math
from collections.abc import Mapping
from typing import Any

from cupynn.autodiff.lazy.fusion import writable
from cupynn.autodiff.ops.random import default_generator
from cupynn.common import checks
from cupynn.common.files import PathLike
from cupynn.fields import files
from cupynn.fields.field import Field
from cupynn.runtime.device import Memory
from cupynn.training import settings
from cupynn.training.files.state import overwrite, stored_type
from cupynn.training.optimizers import schedules
from cupynn.training.optimizers.nest import Nest
from cupynn.training.optimizers.schedules import CosineDecay, LearningRate
from cupynn.training.parts import Part, Parts

KIND, VERSION = "checkpoint", 1


def save(
    path: PathLike, parts: Parts, nest: Nest, earlier: tuple[int, int], metadata: Mapping[str, Any] | None
) -> None:
    if not isinstance(metadata, Mapping | None):
        raise checks.refusal("metadata", "a dict", metadata)
    steps, skipped = nest.clock.read()
    rate = nest.assigned_rate
    header = {
        "model": _describe_model(parts),
        "max_levels": {name: field.max_level for name, field in _grids(parts).items()},
        "widened": [name for name, field in parts.fields.items() if field._is_widened],
        "optimizer": _describe_optimizer(nest),
        "learning_rate": dataclasses.asdict(rate) if isinstance(rate, CosineDecay) else rate,
        "steps": steps,
        "skipped_steps": skipped,
        "earlier_steps": earlier[0],
        "earlier_skipped_steps": earlier[1],
        "recent_losses": [loss if math.isfinite(loss) else None for loss in nest.clock.recent_losses().tolist()],
        "metadata": dict(metadata or {}),
    }
    tensors = {
        name: parts.device.download(memory).astype(stored_type(memory), copy=False)
        for name, memory in _tensors(parts, nest).items()
    }
    files.write(path, KIND, VERSION, header, tensors)


def read_metadata(path: PathLike) -> dict[str, Any]:
    with files.reading(path, KIND, VERSION) as contents:
        return contents.entry("metadata", dict)


def load(path: PathLike, parts: Parts, nest: Nest) -> tuple[dict[str, Any], tuple[int, int]]:
    """Reads and checks everything before it changes anything. Returns the metadata, and `earlier`."""
    targets = _tensors(parts, nest)
    with files.reading(path, KIND, VERSION) as contents:
        _check_same("model", contents.entry("model", dict), _describe_model(parts))
        _check_same("optimizer", contents.entry("optimizer", list), _describe_optimizer(nest))
        steps = settings.count("its steps", contents.entry("steps"))
        skipped = checks.integer(0, steps)("its skipped_steps", contents.entry("skipped_steps"))
        earlier = settings.count("its earlier_steps", contents.header.get("earlier_steps", 0))
        lost = checks.integer(0, earlier)("its earlier_skipped_steps", contents.header.get("earlier_skipped_steps", 0))
        rate = _parse_rate(contents.entry("learning_rate"))
        check_level = checks.optional(checks.max_level)
        levels = {
            name: check_level("max_level", contents.entry("max_levels", dict).get(name)) for name in _grids(parts)
        }
        metadata = contents.entry("metadata", dict)
        widened = contents.entry("widened", list) if "widened" in contents.header else []
        losses = contents.entry("recent_losses", list) if "recent_losses" in contents.header else []
        if not all(isinstance(loss, float | None) for loss in losses):
            raise checks.refusal("its recent_losses", "a list of floats and nulls", losses)
        tensors = {name: contents.tensor(name, memory.shape, stored_type(memory)) for name, memory in targets.items()}
        for name, field in _grids(parts).items():
            field.max_level = levels[name]
    for name, field in parts.fields.items():
        field._set_widened(name in widened)
    for array in parts.arrays:
        writable(array)
    for name, memory in targets.items():
        overwrite(parts.device, memory, tensors[name])
    nest.clock.set(steps, skipped, [math.nan if loss is None else loss for loss in losses])
    nest.assign_rate(rate)
    return metadata, (earlier, lost)


def _tensors(parts: Parts, nest: Nest) -> dict[str, Memory]:
    return {
        **{f"model.{name}": array.memory for name, array in zip(parts.named, parts.arrays, strict=True)},
        **{f"optimizer.{name}": memory for name, memory in nest.state().items()},
        "random": default_generator(parts.device).state.memory,
    }


def _grids(parts: Parts) -> dict[str, Field]:
    return {name: field for name, field in parts.fields.items() if field._max_level is not None}


def _describe_model(parts: Parts) -> dict[str, Any]:
    def describe(part: Part) -> dict[str, Any]:
        return part._config() if isinstance(part, Field) else {"shape": part.shape}

    return json.loads(json.dumps({name: describe(part) for name, part in parts.named.items()}))


def _describe_optimizer(nest: Nest) -> list[dict[str, Any]]:
    """What gives the state its meaning. Other settings may differ, so that a resumed run can be made longer."""
    return [
        {
            "otype": type(slot.optimizer).__name__,
            "parent": schedule.parent,
            "period": schedule.period,
            "params": [slot.begin, slot.end],
        }
        for slot, schedule in zip(nest.slots, nest.clock.schedules, strict=True)
    ]


def _check_same(where: str, stored: Any, own: Any) -> None:
    """Names the first difference. A field may go on at another precision, if its parameters keep their type."""
    if isinstance(stored, dict) and isinstance(own, dict):
        for key in {**stored, **own}:
            if key != "precision" or where == "model":
                _check_same(f"{where}.{key}", stored.get(key), own.get(key))
    elif isinstance(stored, list) and isinstance(own, list) and where == "optimizer":
        for index, (theirs, ours) in enumerate(zip([*stored, None], [*own, None], strict=False)):
            _check_same(f"{where}[{index}]", theirs, ours)
    elif stored != own:
        theirs, ours = ("missing" if value is None else json.dumps(value)[:80] for value in (stored, own))
        advice = "; assign that optimizer to trainer.optimizer first" * (where == "optimizer[0].otype")
        raise ValueError(
            f"it is from another kind of trainer: its {where} is {theirs}, and this one's is {ours}{advice}"
        )


def _parse_rate(stored: Any) -> LearningRate | None:
    if isinstance(stored, dict):
        return CosineDecay(*[stored.get(field.name) for field in dataclasses.fields(CosineDecay)])  # type: ignore[arg-type]
    return checks.optional(schedules.learning_rate)("its learning_rate", stored)
