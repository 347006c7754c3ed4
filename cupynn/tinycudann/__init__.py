"""A drop-in for tiny-cuda-nn's PyTorch binding: `import cupynn.tinycudann as tcnn`."""

import sys

from cupynn.tinycudann import modules
from cupynn.tinycudann.modules import (
    Encoding,
    Network,
    NetworkWithInputEncoding,
    free_temporary_memory,
    supports_jit_fusion,
)

__all__ = ["Encoding", "Network", "NetworkWithInputEncoding", "free_temporary_memory", "install", "supports_jit_fusion"]


def install() -> None:
    """Makes `import tinycudann` give this package, in this process."""
    package = sys.modules[__name__]
    if (present := sys.modules.get("tinycudann")) not in (None, package):
        raise RuntimeError(f"another tinycudann is already imported ({present!r}); call install() before that import")
    sys.modules.update({"tinycudann": package, "tinycudann.modules": modules})
