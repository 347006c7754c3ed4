"""Lets the kernels use PyTorch's memory and streams."""

from __future__ import annotations

import warnings
from collections.abc import Sequence
from functools import cache, lru_cache
from typing import Any

import torch

from cupynn.runtime import discovery
from cupynn.runtime.device import Allocation, Gpu, Launch, Launcher, Shape
from cupynn.torch import internals

DTYPES = {
    name: getattr(torch, name)
    for name in ("bool", "uint8", "int32", "int64", "float16", "bfloat16", "float32", "float64")
}


class TorchQueue(Launcher):
    """A `Queue` whose memory is tensors, on the stream that is current for their device.

    PyTorch's allocator reuses memory in that stream's order, so scratch may be dropped once its kernels are queued.
    """

    address: Any = staticmethod(torch.Tensor.data_ptr)
    strides = staticmethod(torch.Tensor.stride)

    def __init__(self, gpu: Gpu, device: torch.device, stream: int) -> None:
        self.gpu, self.device, self.stream, self.limits = gpu, device, stream, gpu.limits

    def empty(self, shape: Shape, dtype: str) -> torch.Tensor:
        return torch.empty(shape, dtype=DTYPES[dtype], device=self.device)

    def zeros(self, shape: Shape, dtype: str) -> torch.Tensor:
        return torch.zeros(shape, dtype=DTYPES[dtype], device=self.device)

    def launch_all(self, launches: Sequence[Launch]) -> None:
        self.gpu.launch_all(launches, self.stream)


class _QuickQueue(TorchQueue):
    """For the current device. It goes straight to the allocator, in a third of the host time."""

    def empty(self, shape: Shape, dtype: str) -> torch.Tensor:
        return internals.empty_on_current_gpu(shape, (shape[1], 1) if len(shape) == 2 else (1,), DTYPES[dtype])

    def allocate(self, types: Sequence[tuple[Shape, str]], scratch_bytes: int) -> Allocation:
        empty = internals.empty_on_current_gpu
        tensors = [empty(shape, (shape[1], 1) if len(shape) == 2 else (1,), DTYPES[dtype]) for shape, dtype in types]
        scratch = empty((scratch_bytes,), (1,), torch.uint8) if scratch_bytes else None
        return tensors, scratch, [0 if scratch is None else self.address(scratch), *map(self.address, tensors)]


@lru_cache(maxsize=256)
def _on_stream(index: int, stream: int, is_current: bool) -> TorchQueue:
    return (_QuickQueue if is_current else TorchQueue)(discovery.gpu(index), torch.device("cuda", index), stream)


def current(tensor: torch.Tensor) -> TorchQueue | None:
    """The queue for this thread's work on `tensor`'s device, or None if that is NumPy's work."""
    if tensor.is_cuda:
        index = tensor.get_device()
        return _on_stream(index, internals.raw_stream(index), index == internals.current_gpu())
    if not tensor.is_cpu:
        raise ValueError(f"expected tensors on the CPU or a CUDA device, got {tensor.device}")
    return None


def default_device() -> torch.device:
    if torch.cuda.is_available():
        return torch.device("cuda", torch.cuda.current_device())
    warn_if_gpu_is_idle()
    return torch.device("cpu")


@cache  # So that the warning appears once.
def warn_if_gpu_is_idle() -> None:
    """For a module that is about to run on NumPy."""
    if not discovery.has_gpu():
        return
    if failure := discovery.driver().failure:
        cause = failure
    elif torch.cuda.is_available():
        cause = "the module is on the CPU; move it with .cuda()"
    elif torch.version.cuda is None:
        cause = f"PyTorch {torch.__version__} is built without CUDA; install a CUDA build of PyTorch"
    else:
        cause = f"PyTorch for CUDA {torch.version.cuda} cannot use the CUDA {discovery.driver().version} driver"
    message = f"cupynn is running on the CPU, although this machine has a GPU: {cause}"
    warnings.warn(message, stacklevel=2)
