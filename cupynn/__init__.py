"""Neural fields as run-time-compiled CUDA kernels, with correct higher derivatives."""

import sys as _sys

from cupynn import _moved
from cupynn import autodiff as _autodiff
from cupynn._version import __version__
from cupynn.autodiff import *  # noqa: F403 (arrays, their functions and the transforms)
from cupynn.autodiff import __array_api_version__, __array_namespace_info__  # noqa: F401
from cupynn.autodiff.missing import refusal as _refusal
from cupynn.fields import encodings as _encodings
from cupynn.fields.encodings import *  # noqa: F403
from cupynn.fields.field import Field, load
from cupynn.fields.spec.config import MLP, Sine, Softplus
from cupynn.geometry.extract import extract_mesh
from cupynn.training import losses, optimizers
from cupynn.training.optimizers.adam import Adam
from cupynn.training.optimizers.schedules import CosineDecay
from cupynn.training.trainer import Trainer

__all__ = ["__version__"]
__all__ += _autodiff.__all__
__all__ += ["MLP", "Field", "Sine", "Softplus", "extract_mesh", "load"]
__all__ += _encodings.__all__
__all__ += ["Adam", "CosineDecay", "Trainer", "losses", "optimizers"]

__getattr__ = _refusal(__name__, __all__)

_moved.keep_old_paths(_sys.modules[__name__])
