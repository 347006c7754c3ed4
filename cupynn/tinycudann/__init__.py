"""A drop-in for tiny-cuda-nn's PyTorch binding: `import cupynn.tinycudann as tcnn`."""

import sys
from importlib.machinery import ModuleSpec
from importlib.util import module_from_spec

from cupynn.tinycudann import bindings, modules
from cupynn.tinycudann.modules import (
    Encoding,
    Network,
    NetworkWithInputEncoding,
    free_temporary_memory,
    supports_jit_fusion,
)

__all__ = ["Encoding", "Network", "NetworkWithInputEncoding", "free_temporary_memory", "install", "supports_jit_fusion"]

# tiny-cuda-nn builds one extension for each compute capability, and pickles name the one that wrote them.
_CAPABILITIES = 50, 52, 53, 60, 61, 62, 70, 72, 75, 80, 86, 87, 89, 90, 100, 101, 103, 110, 120, 121
_EXTENSIONS = "_C", *(f"_{capability}_C" for capability in _CAPABILITIES)


def install() -> None:
    """Makes `import tinycudann` give this package, in this process, and `tinycudann_bindings` its stand-in.

    Call it before anything imports `tinycudann`. If another package of that name is already imported, it raises
    `RuntimeError`.

    Example:
        >>> import cupynn.tinycudann
        >>> cupynn.tinycudann.install()
        >>> import tinycudann
        >>> tinycudann is cupynn.tinycudann
        True
    """
    package = sys.modules[__name__]
    if (present := sys.modules.get("tinycudann")) not in (None, package):
        raise RuntimeError(f"another tinycudann is already imported ({present!r}); call install() before that import")
    extensions = module_from_spec(ModuleSpec("tinycudann_bindings", None, is_package=True))
    vars(extensions).update(dict.fromkeys(_EXTENSIONS, bindings))
    sys.modules.update({"tinycudann": package, "tinycudann.modules": modules, "tinycudann_bindings": extensions})
    sys.modules.update({f"tinycudann_bindings.{name}": bindings for name in _EXTENSIONS})


def _replace(name: str) -> None:
    """For a module of one of those names, while it is being imported."""
    del sys.modules[name]
    install()
