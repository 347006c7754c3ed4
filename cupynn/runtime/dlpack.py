"""Borrows and lends memory through DLPack, alike under every NumPy and CuPy that we support."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

from cupynn.runtime import capsules
from cupynn.runtime.device import CPU, Device, Memory
from cupynn.runtime.discovery import gpu

_CPU, _CUDA, _PINNED_HOST, _MANAGED = 1, 2, 3, 13
_NUMPY_HAS_VERSIONS = np.lib.NumpyVersion(np.__version__) >= "2.1.0"


class Borrowed(NamedTuple):
    memory: Memory  # It keeps its owner alive.
    device: Device
    is_bfloat16: bool = False  # Then `memory` holds the bits, as uint16.
    is_copy: bool = False


class _AsUnsigned:
    """Passes bfloat16 and bool on as unsigned integers. NumPy and CuPy lack the first, and NumPy 1.24 the second."""

    def __init__(self, producer: Any) -> None:
        self.producer, self.type_code = producer, None

    def __dlpack_device__(self) -> tuple[int, int]:
        return self.producer.__dlpack_device__()

    def __dlpack__(self, **options: Any) -> Any:
        capsule = self.producer.__dlpack__(**options)
        tensor = capsules.tensor(capsule)
        self.type_code = tensor.type_code
        if self.type_code in (capsules.BFLOAT, capsules.BOOL):
            tensor.type_code = capsules.UNSIGNED
        return capsule


def borrow(producer: Any) -> Borrowed:
    """A view of `producer`'s memory."""
    if isinstance(producer, np.ndarray):
        return Borrowed(producer, CPU)
    if not hasattr(producer, "__dlpack_device__"):
        raise TypeError(f"expected an array that supports DLPack, got {type(producer).__name__}")
    is_tensor = hasattr(producer, "resolve_neg")
    if is_tensor and producer.is_neg():  # DLPack has no flag for PyTorch's lazy negation, and would drop the sign.
        return borrow(producer.resolve_neg())._replace(is_copy=True)
    if is_tensor and str(producer.dtype) == "torch.bool":  # PyTorch 2.1 cannot export it.
        as_bytes = borrow(producer.view(producer.new_empty(0).byte().dtype))
        return as_bytes._replace(memory=as_bytes.memory.view(np.bool_))
    source, (kind, index) = _AsUnsigned(producer), producer.__dlpack_device__()
    device: Device = CPU
    if kind in (_CPU, _PINNED_HOST):
        memory = np.from_dlpack(source)
        # With an older PyTorch or NumPy, DLPack cannot say that a tensor is writable.
        if is_tensor and not memory.flags.writeable and source.type_code != capsules.BFLOAT:
            memory = producer.numpy()
    elif kind in (_CUDA, _MANAGED):
        device = gpu(index)
        from cupynn.runtime import cuda

        assert isinstance(device, cuda.Cuda)
        memory = device.share(producer) if cuda.is_memory(producer) else device.borrow(source)
    else:
        raise ValueError(f"expected an array on the CPU or a CUDA device, got DLPack device type {int(kind)}")
    if source.type_code == capsules.BOOL:
        memory = memory.view(np.bool_)
    return Borrowed(memory, device, source.type_code == capsules.BFLOAT)


def can_lend(memory: Memory, max_version: tuple[int, int] | None) -> bool:
    """Read-only memory needs DLPack 1.0 on both sides, since nothing older can tell the borrower not to write."""
    has_flags = _NUMPY_HAS_VERSIONS and max_version is not None and max_version[0] >= 1
    return has_flags or getattr(memory.flags, "writeable", True)


def lend(memory: Memory, stream: Any, max_version: tuple[int, int] | None, is_copy: bool) -> Any:
    """A capsule. The memory's own library orders the borrower's `stream` after the current one."""
    is_bool = memory.dtype == np.bool_
    export = (memory.view(np.uint8) if is_bool else memory).__dlpack__
    try:
        capsule = export(stream=stream, max_version=max_version)
    except TypeError:  # The library is older than DLPack 1.0. This is how the standard says to find that out.
        capsule = export(stream=stream)
    if is_bool:
        capsules.tensor(capsule).type_code = capsules.BOOL
    if is_copy:
        capsules.mark_copied(capsule)
    return capsule
