"""The optimizers, with tiny-cuda-nn's names and defaults where it has them. They hold no state: a `Trainer` does.

*Matrix* parameters are a network's. *Non-matrix* ones are an encoding's tables, and plain arrays.
"""

from cupynn.training.optimizers.adam import Adam
from cupynn.training.optimizers.base import Optimizer
from cupynn.training.optimizers.custom import Custom
from cupynn.training.optimizers.named import ByName
from cupynn.training.optimizers.novograd import Novograd
from cupynn.training.optimizers.quasi_newton import BFGS, LBFGS
from cupynn.training.optimizers.sgd import SGD
from cupynn.training.optimizers.shampoo import Shampoo
from cupynn.training.optimizers.soap import SOAP
from cupynn.training.optimizers.wrappers import EMA, Average, Batched, Composite, ExponentialDecay, Lookahead

__all__ = [
    "BFGS",
    "LBFGS",
    "SOAP",
    "ByName",
    "Custom",
    "EMA",
    "SGD",
    "Adam",
    "Average",
    "Batched",
    "Composite",
    "ExponentialDecay",
    "Lookahead",
    "Novograd",
    "Optimizer",
    "Shampoo",
]
