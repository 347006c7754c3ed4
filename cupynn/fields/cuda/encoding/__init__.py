"""Launches an encoding's kernels."""
