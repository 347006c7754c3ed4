"""The kernel back end: plans a pass for a device, and launches the kernels of `kernels_cu/fields`."""

from cupynn.fields.cuda.passes import run

__all__ = ["run"]
