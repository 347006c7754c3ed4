"""The kernel back end: plans a request for a device, with the kernels of `kernels_cu/fields`."""

from cupynn.fields.cuda.plans import plan

__all__ = ["plan"]
