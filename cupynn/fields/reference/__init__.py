"""The NumPy back end: the specification of the kernels, and what runs where there is no GPU.

Inside it the batch is the last axis of every array, so that NumPy's inner loops are long and contiguous.
"""

from cupynn.fields.reference.passes import run

__all__ = ["run"]
