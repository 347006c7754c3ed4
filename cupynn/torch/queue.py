"""Lets the kernels use PyTorch's memory and streams."""

from __future__ import annotations

import torch

from cupynn.runtime import discovery
from cupynn.runtime.device import Blocks, Gpu, Shape
from cupynn.runtime.kernel import Argument, Kernel
from cupynn.torch.internals import raw_stream
from cupynn.torch.spec import DTYPES


class TorchQueue:
    """A `Queue` whose memory is tensors, on the stream that is current for their device.

    PyTorch's allocator reuses memory in that stream's order, so scratch may be dropped once its kernels are queued.
    """

    address = staticmethod(torch.Tensor.data_ptr)
    strides = staticmethod(torch.Tensor.stride)

    def __init__(self, gpu: Gpu, device: torch.device, stream: int) -> None:
        self.gpu, self.device, self.stream, self.limits = gpu, device, stream, gpu.limits

    def empty(self, shape: Shape, dtype: str) -> torch.Tensor:
        return torch.empty(shape, dtype=DTYPES[dtype], device=self.device)

    def zeros(self, shape: Shape, dtype: str) -> torch.Tensor:
        return torch.zeros(shape, dtype=DTYPES[dtype], device=self.device)

    def launch(self, kernel: Kernel, blocks: Blocks, *arguments: Argument) -> None:
        self.gpu.launch(kernel, blocks, *arguments, stream=self.stream)


def current(tensor: torch.Tensor) -> TorchQueue | None:
    """The queue for this thread's work on `tensor`'s device, or None if that is NumPy's work."""
    if tensor.is_cuda:
        device = tensor.device
        return TorchQueue(discovery.gpu(device.index), device, raw_stream(device.index))
    if not tensor.is_cpu:
        raise ValueError(f"expected tensors on the CPU or a CUDA device, got {tensor.device}")
    return None


def default_device() -> torch.device:
    return torch.device("cuda", torch.cuda.current_device()) if torch.cuda.is_available() else torch.device("cpu")
