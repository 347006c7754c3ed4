"""tiny-cuda-nn's modules: its names, defaults, dtypes and exceptions, over the PyTorch bridge."""

from __future__ import annotations

import warnings
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from cupynn.common import checks
from cupynn.fields.spec.model import Model
from cupynn.tinycudann import bindings as _C
from cupynn.tinycudann.bindings import free_temporary_memory, rtc_set_cache_dir
from cupynn.tinycudann.native import Config, NativeModule, Precision, describe_both, evaluate, wants_float32_outputs
from cupynn.torch.queries import explain
from cupynn.torch.queue import DTYPES, default_device
from cupynn.torch.spec import initial_params, read

__all__ = ["Encoding", "Module", "Network", "NetworkWithInputEncoding", "null_tensor_like", "null_tensor_to_none"]
__all__ += ["free_temporary_memory", "rtc_set_cache_dir", "supports_jit_fusion"]

_PRECISIONS = {DTYPES[precision.value]: precision for precision in Precision}


def supports_jit_fusion() -> bool:
    """Always true. Here `jit_fusion` chooses the formulas of tiny-cuda-nn's JIT, and has no bearing on speed."""
    return _C.supports_jit_fusion()


class Module(torch.nn.Module):
    """What the three modules share. `params` is the only entry of `state_dict`, and `loss_scale` has no effect."""

    n_input_dims: int
    n_output_dims: int

    def __init__(self, seed: int = 1337, dtype: torch.dtype | None = None, **arguments: Any) -> None:
        super().__init__()
        vars(self).update(arguments)
        self.seed, self.dtype = seed, dtype or torch.float16
        self.loss_scale = _C.default_loss_scale(_PRECISIONS[self.dtype])
        model = self._configure(float32_outputs=dtype is None and wants_float32_outputs())
        self.params = torch.nn.Parameter(initial_params(model, seed, default_device()))

    def _configure(self, float32_outputs: bool) -> Model:
        try:
            encoding, network = self._config("encoding_config"), self._config("network_config")
        except ValueError as error:
            raise RuntimeError(str(error)) from None
        n_outputs = None if network is None else self.n_output_dims
        self._specs = describe_both(
            self.n_input_dims, n_outputs, encoding, network, _PRECISIONS[self.dtype], not float32_outputs
        )
        self._jit_fusion, plain = False, read(self._specs[0])
        self.n_input_dims, self.n_output_dims = plain.model.n_inputs, plain.model.n_outputs
        self.dtype = DTYPES[plain.output_dtype or plain.model.dtype]
        return plain.model

    def _config(self, key: str) -> Config | None:
        if key in vars(self) and not isinstance(vars(self)[key], Mapping):
            raise checks.refusal(key, "a dict", vars(self)[key])
        return vars(self).get(key)

    def forward(self, x: Tensor) -> Tensor:
        """Takes (..., n_input_dims) to (..., n_output_dims), of this module's `dtype`."""
        params = self.params
        if isinstance(x, Tensor):
            if x.is_cpu and params.is_cuda:
                warnings.warn("input must be a CUDA tensor, but isn't; copying it is slow", stacklevel=2)
                x = x.to(params.device)
            if not (x.is_floating_point() or x.is_complex()):
                x = x.float()
        return evaluate(self._spec, x, params, self)

    def explain(self) -> str:
        """A table of the precision and the kernels that each kind of pass uses on this device, with the reasons."""
        return explain(self._spec, self.params)

    @property
    def _spec(self) -> str:
        plain, fused = self._specs
        return fused if self._jit_fusion else plain

    @property
    def jit_fusion(self) -> bool:
        """Whether to use the formulas that a checkpoint trained under tiny-cuda-nn's JIT needs."""
        return self._jit_fusion

    @jit_fusion.setter
    def jit_fusion(self, value: bool) -> None:
        self._jit_fusion = bool(value)

    @property
    def native_tcnn_module(self) -> NativeModule:
        return NativeModule(self, self.params.device)

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        if "_specs" not in state:  # tiny-cuda-nn wrote this pickle.
            self._configure(wants_float32_outputs())
            if "precision" in state:
                self.precision = _PRECISIONS[self.dtype]

    def extra_repr(self) -> str:
        names = "n_input_dims", "n_output_dims", "seed", "dtype"
        shown = [f"{name}={getattr(self, name)}" for name in names]
        return ", ".join([*shown, f"hyperparams={self.native_tcnn_module.hyperparams()}"])


class NetworkWithInputEncoding(Module):
    """An encoding feeding a network. Its outputs are float16, unless CUPYNN_FLOAT32_OUTPUTS is 1."""

    def __init__(
        self, n_input_dims: int, n_output_dims: int, encoding_config: Config, network_config: Config, seed: int = 1337
    ) -> None:
        super().__init__(
            seed,
            n_input_dims=n_input_dims,
            n_output_dims=n_output_dims,
            encoding_config=encoding_config,
            network_config=network_config,
        )


class Network(Module):
    """A network of any width and depth. Its outputs are float16, unless CUPYNN_FLOAT32_OUTPUTS is 1."""

    def __init__(self, n_input_dims: int, n_output_dims: int, network_config: Config, seed: int = 1337) -> None:
        super().__init__(seed, n_input_dims=n_input_dims, n_output_dims=n_output_dims, network_config=network_config)


class Encoding(Module):
    """An encoding. Its outputs have `dtype`, by default float16; with float64, so do its parameters."""

    def __init__(
        self, n_input_dims: int, encoding_config: Config, seed: int = 1337, dtype: torch.dtype | None = None
    ) -> None:
        if dtype is not None and not (isinstance(dtype, torch.dtype) and dtype in _PRECISIONS):
            raise checks.refusal("dtype", f"None or one of {', '.join(map(str, _PRECISIONS))}", dtype)
        super().__init__(seed, dtype, n_input_dims=n_input_dims, encoding_config=encoding_config)
        self.precision = _PRECISIONS[self.dtype]


# The rest is private in tiny-cuda-nn, but its own scripts and programs modelled on them import it.


def _torch_precision(precision: Precision) -> torch.dtype:
    if not isinstance(precision, Precision):
        raise checks.refusal("precision", "a member of _C.Precision", precision)
    return DTYPES[precision.value]


def null_tensor_like(tensor: Tensor) -> Tensor:
    """What stands for an absent gradient: a tensor without axes."""
    return tensor.new_zeros(())


def null_tensor_to_none(tensor: Tensor) -> Tensor | None:
    return tensor if tensor.ndim else None


class _module_function:
    @staticmethod
    def apply(native: NativeModule, x: Tensor, params: Tensor, loss_scale: float) -> Tensor:
        """The values at the given parameters, differentiable as a module's are."""
        return native._values(x, params)


class _module_function_backward:
    @staticmethod
    def apply(ctx: Any, dy: Tensor, x: Tensor, params: Tensor, y: Tensor) -> tuple[Tensor, Tensor]:
        """The gradients in x and in params, themselves differentiable. Of `ctx` it needs `native_tcnn_module`."""
        dx, dparams = ctx.native_tcnn_module._pullback(x, params, dy)
        return null_tensor_like(x) if dx is None else dx, null_tensor_like(params) if dparams is None else dparams
