"""Fields as PyTorch modules, their optimizer, and functions of cupynn's arrays as PyTorch functions."""

from cupynn.torch.arrays import wrap
from cupynn.torch.distributed import GradientReducer
from cupynn.torch.field import Field, load
from cupynn.torch.optimizer import Adam

__all__ = ["Adam", "Field", "GradientReducer", "load", "wrap"]
