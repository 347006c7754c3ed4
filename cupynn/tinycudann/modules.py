"""tiny-cuda-nn's modules: its names, defaults, dtypes and exceptions, over the PyTorch bridge."""

from __future__ import annotations

import gc
import warnings
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from cupynn.fields import checks
from cupynn.fields.dicts import EXTENSIONS, parse_encoding, parse_network
from cupynn.tinycudann.native import NativeModule, Precision
from cupynn.torch.queries import query
from cupynn.torch.queue import default_device
from cupynn.torch.spec import DTYPES, Spec, describe, read

Config = Mapping[str, Any]

_PRECISIONS = {DTYPES[precision.value]: precision for precision in Precision}


def free_temporary_memory() -> None:
    """Returns unused memory to the driver. All that the modules use comes from PyTorch's allocator."""
    gc.collect()
    torch.cuda.empty_cache()


def supports_jit_fusion() -> bool:
    """Always true. Here `jit_fusion` chooses the formulas of tiny-cuda-nn's JIT, and has no bearing on speed."""
    return True


class Module(torch.nn.Module):
    """What the three modules share. `params` is the only entry of `state_dict`, and `loss_scale` has no effect."""

    n_input_dims: int
    n_output_dims: int

    def __init__(self, seed: int = 1337, dtype: torch.dtype = torch.float16, **arguments: Any) -> None:
        super().__init__()
        vars(self).update(arguments)
        self.seed, self.dtype = seed, dtype
        self.loss_scale = 128.0 if dtype == torch.float16 else 1.0
        self.params = torch.nn.Parameter(self._configure().initial_params(seed, default_device()))

    def _configure(self) -> Spec:
        """Reads the configs now, in both sets of formulas, because their owner may change them afterwards."""
        try:
            plain, fused = self._describe(), self._describe(formulas="tcnn_jit")
        except ValueError as error:
            raise RuntimeError(str(error)) from None
        self._specs, self._jit_fusion = (plain.text, fused.text), False
        self.n_input_dims, self.n_output_dims = plain.model.n_inputs, plain.model.n_outputs
        return plain

    def _describe(self, **extensions: str) -> Spec:
        encoding, network = self._config("encoding_config"), self._config("network_config")
        if encoding is not None and extensions:
            encoding = {**encoding, EXTENSIONS: {**extensions, **encoding.get(EXTENSIONS, {})}}
        return describe(
            self.n_input_dims,
            None if network is None else self.n_output_dims,
            parse_encoding(encoding, lenient=True),
            parse_network(network, lenient=True),
            _PRECISIONS[self.dtype].value,
            narrow_output=True,
        )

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
        try:
            return query("value", self._spec, x, params, None)
        except (TypeError, ValueError) as error:
            raise RuntimeError(str(error)) from error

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
        return NativeModule(read(self._spec), self.params.device, self._jit_fusion)

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        if "_specs" not in state:  # tiny-cuda-nn wrote this pickle.
            self._configure()

    def extra_repr(self) -> str:
        names = "n_input_dims", "n_output_dims", "seed", "dtype"
        shown = [f"{name}={getattr(self, name)}" for name in names]
        return ", ".join([*shown, f"hyperparams={self.native_tcnn_module.hyperparams()}"])


class NetworkWithInputEncoding(Module):
    """An encoding feeding a network, in one pass. Its outputs are float16."""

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
    """A network of any width and depth. Its outputs are float16."""

    def __init__(self, n_input_dims: int, n_output_dims: int, network_config: Config, seed: int = 1337) -> None:
        super().__init__(seed, n_input_dims=n_input_dims, n_output_dims=n_output_dims, network_config=network_config)


class Encoding(Module):
    """An encoding. Its outputs have `dtype`, by default float16; with float64, so do its parameters."""

    def __init__(
        self, n_input_dims: int, encoding_config: Config, seed: int = 1337, dtype: torch.dtype | None = None
    ) -> None:
        dtype = torch.float16 if dtype is None else dtype
        if not isinstance(dtype, torch.dtype) or dtype not in _PRECISIONS:
            raise checks.refusal("dtype", f"None or one of {', '.join(map(str, _PRECISIONS))}", dtype)
        super().__init__(
            seed, dtype, n_input_dims=n_input_dims, encoding_config=encoding_config, precision=_PRECISIONS[dtype]
        )
