"""The names of tiny-cuda-nn's compiled extension, which programs import as `tinycudann_bindings._86_C` or `_C`."""

from __future__ import annotations

import enum
import gc
from collections.abc import Callable

import torch

from cupynn.runtime import disk_cache
from cupynn.tinycudann.native import Config, Formulas, NativeModule, Precision, describe_both

Fp32, Fp16 = Precision.Fp32, Precision.Fp16
LogSeverity = enum.Enum("LogSeverity", "Info Debug Warning Error Success", start=0)


def create_encoding(n_input_dims: int, encoding: Config, precision: Precision) -> NativeModule:
    return NativeModule(Formulas(describe_both(n_input_dims, None, encoding, None, precision)))


def create_network(n_input_dims: int, n_output_dims: int, network: Config) -> NativeModule:
    return NativeModule(Formulas(describe_both(n_input_dims, n_output_dims, None, network, Fp16)))


def create_network_with_input_encoding(
    n_input_dims: int, n_output_dims: int, encoding: Config, network: Config
) -> NativeModule:
    return NativeModule(Formulas(describe_both(n_input_dims, n_output_dims, encoding, network, Fp16)))


def preferred_precision() -> Precision:
    return Fp16


def default_loss_scale(precision: Precision) -> float:
    return 128.0 if precision is Fp16 else 1.0


def batch_size_granularity() -> int:
    """tiny-cuda-nn's, for programs that size their batches by it. Any size works here."""
    return 256


def has_networks() -> bool:
    return True


def supports_jit_fusion(device: int = -1) -> bool:
    return True


def free_temporary_memory() -> None:
    """Returns unused GPU memory to the driver. The modules allocate only through PyTorch, so this empties its cache.

    Example:
        >>> import cupynn.tinycudann as tcnn
        >>> tcnn.free_temporary_memory()
    """
    gc.collect()
    torch.cuda.empty_cache()


def rtc_set_cache_dir(dir: object) -> None:
    """Keeps compiled kernels in that folder from now on, or with an empty name, only in memory."""
    disk_cache.move(str(dir) if dir else None)


def rtc_set_include_dir(dir: str) -> None:
    """It has no effect, since the kernels include no header."""


def set_log_callback(callback: Callable[..., None]) -> None:
    """It has no effect. What cupynn has to say, it says as Python's warnings and exceptions."""
