"""Lets the `cupynn.Trainer`s of several processes share their gradients through `torch.distributed`."""

from __future__ import annotations

import zlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from cupynn.autodiff.array import Array
from cupynn.autodiff.lazy import fusion
from cupynn.autodiff.ops import conversion


class GradientReducer:
    """Lets several processes train one model. Give one to the `cupynn.Trainer` of every rank, as its `reducer`.

    The ranks start from the weights of the first, and each step uses the mean of their gradients. Every rank must take
    the same number of steps, and should draw its own data, as after `cupynn.random.seed(rank)`.

    Args:
        group: A process group of `torch.distributed`, which must be initialised. By default that of all ranks.

    Example:
        This group has one rank. Under `torchrun`, call `init_process_group("nccl")` instead.

        >>> import torch.distributed as dist
        >>> from cupynn.torch import GradientReducer
        >>> dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
        >>> trainer = cn.Trainer(cn.ones(()), lambda w: w**2, reducer=GradientReducer())
        >>> float(trainer.step())
        1.0
        >>> dist.destroy_process_group()
    """

    def __init__(self, group: dist.ProcessGroup | None = None) -> None:
        if not (dist.is_available() and dist.is_initialized()):
            raise RuntimeError("call torch.distributed.init_process_group before making a GradientReducer")
        self._group: Any = dist.group.WORLD if group is None else group
        if dist.get_rank(self._group) < 0:
            raise ValueError("this process is not a member of the reducer's group")
        self._size = dist.get_world_size(self._group)
        self._has_nccl = "nccl" in str(dist.get_backend(self._group))

    def broadcast(self, arrays: Sequence[Array]) -> None:
        """Overwrites the arrays with those of the first rank."""
        with _as_tensors(arrays) as tensors:
            self._check_alike(tensors)
            for tensor in tensors:
                dist.broadcast(tensor, dist.get_global_rank(self._group, 0), self._group)

    def average(self, arrays: Sequence[Array]) -> None:
        """Overwrites the arrays with their mean over the ranks."""
        with _as_tensors(arrays) as tensors:
            for tensor in tensors:
                if self._has_nccl and tensor.is_cuda:
                    dist.all_reduce(tensor, dist.ReduceOp.AVG, self._group)
                else:
                    dist.all_reduce(tensor, dist.ReduceOp.SUM, self._group)
                    tensor.div_(self._size)

    def _check_alike(self, tensors: Sequence[Tensor]) -> None:
        """A collective over unequal tensors would hang, abort, or mix up parameters."""
        layout = ", ".join(f"{tensor.dtype}{list(tensor.shape)}" for tensor in tensors)
        checksum = zlib.crc32(layout.encode())
        extremes = torch.tensor([checksum, -checksum], device=tensors[0].device)
        dist.all_reduce(extremes, dist.ReduceOp.MAX, self._group)
        if extremes.sum().item():
            raise ValueError(f"the ranks must train the same model, but only some have the parameters {layout}")


@contextmanager
def _as_tensors(arrays: Sequence[Array]) -> Iterator[list[Tensor]]:
    """Tensors over the same memory. Crossing by DLPack makes the receiver's stream wait for the sender's."""
    for array in arrays:
        fusion.writable(array)
    tensors = [torch.from_dlpack(array) for array in arrays if array.size]
    if not tensors:
        raise ValueError("there are no parameters to share among the ranks")
    with torch.cuda.device(tensors[0].device) if tensors[0].is_cuda else nullcontext():
        yield tensors
        conversion.from_dlpack(tensors[0])
