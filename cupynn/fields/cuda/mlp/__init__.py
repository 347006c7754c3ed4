"""Launches a network's kernels, on one of three paths."""
