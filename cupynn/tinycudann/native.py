"""What scripts ask of tiny-cuda-nn's C++ objects, apart from running them."""

from __future__ import annotations

import copy
import enum
from dataclasses import dataclass
from typing import Any

import torch

from cupynn.fields.layout import TILE
from cupynn.runtime.kernel import round_up
from cupynn.torch.spec import Spec


class Precision(enum.Enum):
    Fp32 = "float32"
    Fp16 = "float16"
    Bf16 = "bfloat16"
    Fp64 = "float64"


@dataclass(frozen=True)
class NativeModule:
    """A read-only description of a module."""

    _spec: Spec
    _device: torch.device
    jit_fusion: bool

    def n_input_dims(self) -> int:
        return self._spec.model.n_inputs

    def n_output_dims(self) -> int:
        """With a network, the rows of its last matrix."""
        model = self._spec.model
        return round_up(model.n_outputs, TILE) if model.network else model.n_outputs

    def n_params(self) -> int:
        return self._spec.model.n_params

    def output_precision(self) -> Precision:
        return Precision(self._spec.model.precision)

    param_precision = output_precision

    def initial_params(self, seed: int) -> torch.Tensor:
        return self._spec.initial_params(seed, self._device)

    def hyperparams(self) -> dict[str, Any]:
        """The config, with every default spelled out."""
        encoding, network = copy.deepcopy([self._spec.config[key] for key in ("encoding", "network")])
        if network is None:
            return encoding
        return {"otype": "NetworkWithInputEncoding", "encoding": encoding, "network": network}

    def name(self) -> str:
        return self.hyperparams()["otype"]
