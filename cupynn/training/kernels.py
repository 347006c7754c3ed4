"""Specialises the kernels of kernels_cu/training."""

from __future__ import annotations

from functools import cache

import numpy as np

from cupynn.runtime.kernel import Kernel, c_type
from cupynn.runtime.transfers import THREADS


@cache
def specialise(file: str, entry: str, dtype: np.dtype, generated: str = "") -> Kernel:
    """The kernel `entry` of `file` on parameters of `dtype`."""
    header = f"using Real = {c_type(dtype)};\n{generated}"
    return Kernel(f"training/{file}", entry, header, THREADS, shared_bytes=THREADS // 32 * 8)
