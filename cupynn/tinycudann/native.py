"""What programs ask of tiny-cuda-nn's C++ objects: a module without parameters of its own."""

from __future__ import annotations

import copy
import enum
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import torch
from torch import Tensor

from cupynn.fields.request import Request
from cupynn.fields.spec.dicts import EXTENSIONS, parse_encoding, parse_network
from cupynn.fields.spec.layout import TILE
from cupynn.runtime.kernel import round_up
from cupynn.torch import internals, queue
from cupynn.torch.queries import module_query, query
from cupynn.torch.spec import describe, initial_params, read

Config = Mapping[str, Any]
Gradients = tuple[Tensor | None, ...]


class Precision(enum.Enum):
    Fp32 = "float32"
    Fp16 = "float16"
    Bf16 = "bfloat16"
    Fp64 = "float64"


class _PickledPrecision:
    """tiny-cuda-nn pickles its `Precision` as an empty object and a number. The module's dtype says the same."""

    def __setstate__(self, number: int) -> None:
        pass


def _new_precision(cls: type[Precision], *value: str) -> Any:
    return enum.Enum.__new__(cls, *value) if value else _PickledPrecision()


Precision.__new__ = staticmethod(_new_precision)  # type: ignore[assignment]


def wants_float32_outputs() -> bool:
    value = os.environ.get("CUPYNN_FLOAT32_OUTPUTS", "")
    if value not in ("", "0", "1"):
        raise RuntimeError(f"expected the environment variable CUPYNN_FLOAT32_OUTPUTS to be 0 or 1, got {value!r}")
    return value == "1"


def describe_both(
    n_input_dims: int,
    n_output_dims: int | None,
    encoding: Config | None,
    network: Config | None,
    precision: Precision,
    narrow_output: bool = True,
) -> tuple[str, str]:
    """The spec in tiny-cuda-nn's plain formulas and in its JIT's. Their owner may change the configs afterwards."""

    def text(encoding: Config | None) -> str:
        parts = parse_encoding(encoding, lenient=True), parse_network(network, lenient=True)
        return describe(n_input_dims, n_output_dims, *parts, precision.value, narrow_output=narrow_output)

    try:
        plain = text(encoding)
        if encoding is None:
            return plain, plain
        return plain, text({**encoding, EXTENSIONS: {"formulas": "tcnn_jit", **encoding.get(EXTENSIONS, {})}})
    except ValueError as error:
        raise RuntimeError(str(error)) from None


def evaluate(spec: str, x: Tensor, params: Tensor, module: torch.nn.Module | None = None) -> Tensor:
    """With tiny-cuda-nn's type of exception."""
    if isinstance(params, Tensor) and params.is_cpu and not internals.is_compiling():
        queue.warn_if_gpu_is_idle()
    try:
        if module is not None:
            return module_query(module, "value", spec, x, params, None)
        return query("value", spec, x, params, None)
    except (TypeError, ValueError) as error:
        raise RuntimeError(str(error)) from error


class HasFormulas(Protocol):
    _specs: tuple[str, str]
    _jit_fusion: bool


@dataclass
class Formulas:
    _specs: tuple[str, str]
    _jit_fusion: bool = False


class NativeModule:
    """It shares `jit_fusion` with its owner. Its outputs are as wide as the network's padded last matrix."""

    def __init__(self, owner: HasFormulas, device: torch.device | None = None) -> None:
        self._owner, self._device = owner, device

    @property
    def jit_fusion(self) -> bool:
        return self._owner._jit_fusion

    @jit_fusion.setter
    def jit_fusion(self, value: bool) -> None:
        self._owner._jit_fusion = bool(value)

    @property
    def _request(self) -> Request:
        return read(self._owner._specs[self.jit_fusion])

    def n_input_dims(self) -> int:
        return self._request.model.n_inputs

    def n_output_dims(self) -> int:
        model = self._request.model
        return round_up(model.n_outputs, TILE) if model.network else model.n_outputs

    def n_params(self) -> int:
        return self._request.model.n_params

    def output_precision(self) -> Precision:
        return Precision(self._request.output_dtype or self._request.model.dtype)

    def param_precision(self) -> Precision:
        return Precision(self._request.model.precision)

    def initial_params(self, seed: int) -> Tensor:
        return initial_params(self._request.model, seed, self._device or queue.default_device())

    def hyperparams(self) -> dict[str, Any]:
        """The config, with every default spelled out."""
        encoding, network = copy.deepcopy([self._request.model.config[key] for key in ("encoding", "network")])
        if network is None:
            return encoding
        return {"otype": "NetworkWithInputEncoding", "encoding": encoding, "network": network}

    def name(self) -> str:
        return self.hyperparams()["otype"]

    def _values(self, x: Tensor, params: Tensor) -> Tensor:
        """Recorded by autograd. The padding is zeros."""
        y = evaluate(self._owner._specs[self.jit_fusion], x, params)
        padding = self.n_output_dims() - y.shape[-1]
        return torch.nn.functional.pad(y, (0, padding)) if padding else y

    def _pullback(self, x: Tensor, params: Tensor, dy: Tensor) -> Gradients:
        """The gradients in x and in params. They are recorded too, unless autograd is off."""
        records = torch.is_grad_enabled()
        with torch.enable_grad():
            x, params = x.view_as(x), params.view_as(params)  # So that neither counts as a function of the other.
            return _gradients(self._values(x, params), (x, params), dy, records)

    @torch.no_grad()
    def fwd(self, x: Tensor, params: Tensor) -> tuple[object, Tensor]:
        """A context, which holds nothing here, and the values."""
        return object(), self._values(x, params)

    @torch.no_grad()
    def bwd(self, context: object, x: Tensor, params: Tensor, y: Tensor, dy: Tensor) -> Gradients:
        """The gradients in x and in params, or None for one that does not require a gradient."""
        return self._pullback(x, params, dy)

    def bwd_bwd_input(self, context: object, x: Tensor, params: Tensor, ddx: Tensor, dy: Tensor) -> Gradients:
        """From the gradient at the dx that `bwd` gave, to those in dy, in params and in x."""
        wanted = [tensor.requires_grad for tensor in (dy, params, x)]
        with torch.enable_grad():
            dy, params, x = (tensor.detach().requires_grad_() for tensor in (dy, params, x))
            (dx,) = _gradients(self._values(x, params), (x,), dy, True)
            assert dx is not None
            gradients = _gradients(dx, (dy, params, x), ddx, False)
        return tuple([gradient if is_wanted else None for gradient, is_wanted in zip(gradients, wanted, strict=True)])


def _gradients(output: Tensor, inputs: Sequence[Tensor], seed: Tensor, records: bool) -> Gradients:
    """None for each input that requires no gradient."""
    wanted = [tensor for tensor in inputs if tensor.requires_grad]
    found = iter(torch.autograd.grad(output, wanted, seed, create_graph=records) if wanted else ())
    return tuple([next(found) if tensor.requires_grad else None for tensor in inputs])
