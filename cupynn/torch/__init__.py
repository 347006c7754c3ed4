"""Fields as PyTorch modules, and functions of cupynn's arrays as PyTorch functions."""

from cupynn.torch.arrays import wrap
from cupynn.torch.distributed import GradientReducer
from cupynn.torch.field import Field, load

__all__ = ["Field", "GradientReducer", "load", "wrap"]
