"""Runs primitive array operations, and fuses those that are pending into kernels."""
