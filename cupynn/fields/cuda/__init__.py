"""The kernel back end: plans a pass for a device, and launches the kernels of `kernels_cu/fields`."""

from cupynn.fields.cuda.job import Job
from cupynn.fields.cuda.passes import prepare, run

__all__ = ["Job", "prepare", "run"]
