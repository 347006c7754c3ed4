"""tiny-cuda-nn's modules: its names, defaults, dtypes and exceptions, over the PyTorch bridge."""

from __future__ import annotations

import warnings
from collections.abc import Mapping
from typing import Any, NoReturn

import torch
from torch import Tensor

from cupynn.common import checks
from cupynn.fields.spec.model import Model
from cupynn.tinycudann import bindings as _C
from cupynn.tinycudann.bindings import free_temporary_memory, rtc_set_cache_dir
from cupynn.tinycudann.native import Config, NativeModule, Precision, describe_both, evaluate, wants_float32_outputs
from cupynn.torch import owners
from cupynn.torch.function import NO_TORCHSCRIPT
from cupynn.torch.queries import explain
from cupynn.torch.queue import DTYPES, default_device
from cupynn.torch.spec import initial_params, read

__all__ = ["Encoding", "Module", "Network", "NetworkWithInputEncoding", "null_tensor_like", "null_tensor_to_none"]
__all__ += ["free_temporary_memory", "rtc_set_cache_dir", "supports_jit_fusion"]

_PRECISIONS = {DTYPES[precision.value]: precision for precision in Precision}


def supports_jit_fusion() -> bool:
    """Says whether a module's `jit_fusion` may be set, which here it always may.

    Returns:
        True. Here `jit_fusion` chooses the formulas of tiny-cuda-nn's JIT, and has no bearing on speed.

    Example:
        >>> import cupynn.tinycudann as tcnn
        >>> tcnn.supports_jit_fusion()
        True
    """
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
        owners.enrol(self)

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
        """Evaluates the module. The result is differentiable in `x` and `params`, up to the fifth order.

        Args:
            x: The points, as a tensor of shape (..., n_input_dims). If it is on the CPU and the module on a GPU, it is
                copied there, with a warning.

        Returns:
            A tensor of shape (..., n_output_dims), with this module's `dtype`.

        Example:
            >>> import torch
            >>> import cupynn.tinycudann as tcnn
            >>> encoding = tcnn.Encoding(2, {"otype": "Identity", "scale": 2})
            >>> encoding(torch.tensor([[0.25, 0.5]], device=encoding.params.device)).tolist()
            [[0.5, 1.0]]
        """
        params = self.params
        if isinstance(x, Tensor):
            if x.is_cpu and params.is_cuda:
                warnings.warn("input must be a CUDA tensor, but isn't; copying it is slow", stacklevel=2)
                x = x.to(params.device)
            if not (x.is_floating_point() or x.is_complex()):
                x = x.float()
        return evaluate(self._spec, x, params, self)

    def explain(self) -> str:
        """Says in which precision, and with which kernels, each kind of pass runs on this device. It compiles nothing.

        Returns:
            A table to print. It gives the reason wherever a pass cannot take the fastest path.

        Example:
            >>> import cupynn.tinycudann as tcnn
            >>> tcnn.Network(2, 3, {"n_neurons": 16, "n_hidden_layers": 1}).explain().splitlines()[0].split()
            ['Pass', 'Precision', 'Path', 'Why']
        """
        return explain(self._spec, self.params)

    @property
    def _spec(self) -> str:
        plain, fused = self._specs
        return fused if self._jit_fusion else plain

    @property
    def jit_fusion(self) -> bool:
        """Whether to use the formulas of tiny-cuda-nn's JIT. Set it for a checkpoint that was trained with that JIT.

        It changes how SphericalHarmonics and Empty are padded, and some values of OneBlob. It has no bearing on speed.
        """
        return self._jit_fusion

    @jit_fusion.setter
    def jit_fusion(self, value: bool) -> None:
        self._jit_fusion = bool(value)

    @property
    def native_tcnn_module(self) -> NativeModule:
        """A stand-in for tiny-cuda-nn's C++ module, with `fwd`, `bwd`, `n_params`, `hyperparams` and the like."""
        return NativeModule(self, self.params.device)

    def __prepare_scriptable__(self) -> NoReturn:
        raise RuntimeError(NO_TORCHSCRIPT)

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        if "_specs" not in state:  # tiny-cuda-nn wrote this pickle.
            self._configure(wants_float32_outputs())
            if "precision" in state:
                self.precision = _PRECISIONS[self.dtype]
        owners.enrol(self)

    def extra_repr(self) -> str:
        """Describes the module for PyTorch's `repr`.

        Returns:
            Its sizes, seed, dtype and config, in one line.

        Example:
            >>> import cupynn.tinycudann as tcnn
            >>> tcnn.Encoding(2, {"otype": "Identity"}).extra_repr().split(", ")[:3]
            ['n_input_dims=2', 'n_output_dims=2', 'seed=1337']
        """
        names = "n_input_dims", "n_output_dims", "seed", "dtype"
        shown = [f"{name}={getattr(self, name)}" for name in names]
        return ", ".join([*shown, f"hyperparams={self.native_tcnn_module.hyperparams()}"])


class NetworkWithInputEncoding(Module):
    """An encoding feeding a network, as a PyTorch module with tiny-cuda-nn's arguments and checkpoints.

    Its one parameter, `params`, is flat and float32. Its outputs are float16, unless CUPYNN_FLOAT32_OUTPUTS is 1 in the
    environment. It starts on the GPU if there is one. A bad config raises `RuntimeError`.

    Args:
        n_input_dims: The number of inputs of each point.
        n_output_dims: The number of outputs.
        encoding_config: tiny-cuda-nn's dict for an encoding, whose "otype" names it. Unknown keys are ignored.
        network_config: tiny-cuda-nn's dict for a network, with "n_neurons", "n_hidden_layers", "activation" and
            "output_activation". Any width and depth work. Unknown keys are ignored.
        seed: Decides the initial parameters.

    Example:
        >>> import torch
        >>> import cupynn.tinycudann as tcnn
        >>> encoding = {"otype": "HashGrid", "n_levels": 2, "base_resolution": 4}
        >>> network = {"otype": "FullyFusedMLP", "n_neurons": 16, "n_hidden_layers": 1}
        >>> model = tcnn.NetworkWithInputEncoding(3, 1, encoding, network)
        >>> tuple(model(torch.rand(8, 3, device=model.params.device)).shape)
        (8, 1)
    """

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
    """A multilayer perceptron, as a PyTorch module with tiny-cuda-nn's arguments and checkpoints.

    Its one parameter, `params`, is flat and float32. Its outputs are float16, unless CUPYNN_FLOAT32_OUTPUTS is 1 in the
    environment. It starts on the GPU if there is one. A bad config raises `RuntimeError`.

    Args:
        n_input_dims: The number of inputs of each point.
        n_output_dims: The number of outputs.
        network_config: tiny-cuda-nn's dict for a network, with "n_neurons", "n_hidden_layers", "activation" and
            "output_activation". Any width and depth work. Unknown keys are ignored.
        seed: Decides the initial parameters.

    Example:
        >>> import torch
        >>> import cupynn.tinycudann as tcnn
        >>> network = tcnn.Network(2, 3, {"otype": "FullyFusedMLP", "n_neurons": 16, "n_hidden_layers": 1})
        >>> tuple(network(torch.rand(8, 2, device=network.params.device)).shape)
        (8, 3)
    """

    def __init__(self, n_input_dims: int, n_output_dims: int, network_config: Config, seed: int = 1337) -> None:
        super().__init__(seed, n_input_dims=n_input_dims, n_output_dims=n_output_dims, network_config=network_config)


class Encoding(Module):
    """An encoding, as a PyTorch module with tiny-cuda-nn's arguments and checkpoints.

    Its `n_output_dims` is the number of features, and its one parameter, `params`, is flat. It starts on the GPU if
    there is one. A bad config raises `RuntimeError`.

    Args:
        n_input_dims: The number of inputs of each point.
        encoding_config: tiny-cuda-nn's dict for an encoding, whose "otype" names it. Unknown keys are ignored.
        seed: Decides the initial parameters.
        dtype: That of the outputs: `torch.float16`, `bfloat16`, `float32` or `float64`. The default is float16, or
            float32 if CUPYNN_FLOAT32_OUTPUTS is 1 in the environment. `params` is float32, unless this is float64.

    Example:
        >>> import cupynn.tinycudann as tcnn
        >>> tcnn.Encoding(3, {"otype": "HashGrid", "n_levels": 2, "base_resolution": 4}).n_output_dims
        4
    """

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
