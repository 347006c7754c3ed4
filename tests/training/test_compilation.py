"""Every training kernel compiles for each architecture, and those of an ordinary step stay in registers."""

import numpy as np
import pytest

from cupynn.runtime.dry_run import DryRun
from cupynn.runtime.transfers import copy_many
from cupynn.training import optimizers
from cupynn.training.optimizers.nest import Nest
from cupynn.training.optimizers.spans import Group
from tests.host.nvrtc import compile_for, limits_for


def kernels_of(optimizer, dtype, capability):
    """One entry of each source file: compiling it compiles them all."""
    gpu = DryRun(limits_for(capability))
    nest = Nest(optimizer, gpu, {"field": (gpu.zeros((16,), dtype), (Group("network", 0, 16, 4),))})
    nest.clock.next_cell()
    copy_many(gpu, [(nest.buffers[0], nest.buffers[0])])
    nest.step(gpu.zeros((), dtype))
    return {kernel.file: kernel for kernel in gpu.launched}.values()


@pytest.mark.parametrize(("capability", "dtype"), [(75, "f4"), (80, "f8"), (80, "f4"), (90, "f4"), (120, "f4")])
def test_kernels_compile(capability, dtype):
    nested = optimizers.Adam(adabound=capability == 80), optimizers.Novograd(), optimizers.SGD()
    kernels = [*kernels_of(optimizers.Composite(nested, (8, 4, 4)), dtype, capability)]
    kernels += [kernel for kernel in kernels_of(optimizers.Shampoo(), dtype, capability) if "shampoo" in kernel.file]
    assert len(kernels) == 7
    for kernel in kernels:
        report = compile_for(kernel, capability)
        if kernel.entry in ("adam", "inspect") and np.dtype(dtype) == np.float32:
            assert report.spilled_bytes == 0, kernel.entry
