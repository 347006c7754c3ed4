"""Neural fields as run-time-compiled CUDA kernels, with correct derivatives of any order."""

from cupynn import autodiff as _autodiff
from cupynn._version import __version__
from cupynn.autodiff import *  # noqa: F403 (arrays, their functions and the transforms)

__all__ = ["__version__"]
__all__ += _autodiff.__all__
