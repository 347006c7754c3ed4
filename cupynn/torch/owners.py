"""Finds the module that a parameter belongs to. An optimizer gets only tensors, and a copy of one loses any mark."""

from __future__ import annotations

from weakref import WeakValueDictionary

import torch

_modules: WeakValueDictionary[int, torch.nn.Module] = WeakValueDictionary()


def enrol(module: torch.nn.Module) -> None:
    """For each module with `params` and a `_spec`, whether it is new, copied or unpickled."""
    _modules[id(module)] = module


def spec_of(params: torch.Tensor) -> str | None:
    """None for an ordinary parameter."""
    for reference in _modules.valuerefs():
        module = reference()
        if module is not None and module._parameters.get("params") is params:
            return str(module._spec)
    return None
